"""The jail in which an image's content is parsed: no privileges, no network, few system calls, one file to write.

It sees the tools' /usr and its inputs, read-only, and nothing else of the host. Nothing is mounted from a disk for it.
"""

import asyncio
import errno
import fcntl
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from stockade.errors import HostError
from stockade.images import jailed
from stockade.tools import seccomp
from stockade.tools.installed import Tools
from stockade.tools.tree import PATH

_START = "import sys; sys.path.append('/packages'); from stockade.images.jailed.main import main; main()"
_STARTED = b"jailed\n"
_TAIL_BYTES = 2000
_REFUSED = (
    *seccomp.RISKY_CALLS,
    *seccomp.NEW_USER_NAMESPACES,
    *seccomp.refuse("ioctl", error=errno.ENOTTY),
    *seccomp.refuse("socket", "socketpair", "ptrace", "process_vm_readv", "process_vm_writev", "setns", "unshare"),
    *seccomp.refuse("mount", "fsopen", "open_tree", "splice", "vmsplice", "mq_open", "msgget", "semget", "shmget"),
    # With FALLOC_FL_KEEP_SIZE it would take room past the limit on a file's size.
    *seccomp.refuse("fallocate", error=errno.EOPNOTSUPP),
)


class JailResources(Protocol):
    """A folder, a block of user ids and a cgroup that are removed afterwards, even if the warden is killed."""

    @property
    def directory(self) -> Path: ...

    @property
    def id_base(self) -> int: ...

    @property
    def tools(self) -> Tools: ...

    async def spawn(self, argv: Sequence[str], pass_fds: Sequence[int] = ()) -> asyncio.subprocess.Process:
        """Start a process with pipes for its three streams."""


class UnreadableError(Exception):
    """The job failed on its input. The argument is its own account of why."""


def new_file(resources: JailResources) -> Path:
    (path := resources.directory / secrets.token_hex(8)).touch()
    path.chmod(0o444)
    return path


async def run(resources: JailResources, job: Sequence[str], inputs: Sequence[Path], max_bytes: int) -> Path:
    """Run one job of `images.jailed.main`, and return the file that it wrote, which nothing can change any more."""
    return await finish(*await start(resources, job, inputs, max_bytes))


async def start(
    resources: JailResources, job: Sequence[str], inputs: Sequence[Path], max_bytes: int
) -> tuple[asyncio.subprocess.Process, Path]:
    """The job `to-disk` reads nothing until `finish` is called."""
    output = new_file(resources)
    os.chown(output, resources.id_base, resources.id_base)
    output.chmod(0o600)
    return await start_python(resources, ["-c", _START, *job], inputs, output, max_bytes), output


async def finish(process: asyncio.subprocess.Process, output: Path) -> Path:
    assert process.stdin and process.stderr
    process.stdin.close()
    first, rest = await process.stderr.read(len(_STARTED)), b""
    while chunk := await process.stderr.read(1 << 16):
        rest = (rest + chunk)[-_TAIL_BYTES:]
    status = await process.wait()
    if first != _STARTED:
        said = (first + rest).decode(errors="replace").strip()
        raise HostError(f"An image's jail could not be made:\n{said}", "Run `stockade doctor`.")
    if status:
        raise UnreadableError(rest.decode(errors="replace").strip() or f"its reader ended with status {status}")
    os.chown(output, 0, 0)
    output.chmod(0o444)
    while _has_writer(output):  # bubblewrap ends a moment before the last of the jail's processes
        await asyncio.sleep(0.01)
    return output


def _has_writer(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return error.errno == errno.EAGAIN
    return False


async def start_python(
    resources: JailResources, arguments: Sequence[str], inputs: Sequence[Path], output: Path, max_bytes: int
) -> asyncio.subprocess.Process:
    rules = seccomp.memory_file(await asyncio.to_thread(seccomp.compile_filter, resources.tools.tree, _REFUSED))
    try:
        return await resources.spawn([*_argv(resources, rules, inputs, output, max_bytes), *arguments], [rules])
    finally:
        os.close(rules)


def _argv(resources: JailResources, rules: int, inputs: Sequence[Path], output: Path, max_bytes: int) -> list[str]:
    argv = ["prlimit", f"--fsize={max(max_bytes, 0)}", "bwrap", "--die-with-parent", "--new-session", "--unshare-pid"]
    argv += ["--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try", "--hostname", "jail"]
    argv += [*resources.tools.tree.system_arguments(), "--size", str(1 << 20), "--perms", "1777", "--tmpfs", "/tmp"]
    # bubblewrap would make missing parents that only root can enter.
    for folder in ("/input", "/packages", "/packages/stockade", "/packages/stockade/images"):
        argv += ["--dir", folder]
    argv += ["--ro-bind", str(Path(jailed.__file__).parent), "/packages/stockade/images/jailed"]
    argv += [word for number, path in enumerate(inputs) for word in ("--ro-bind", str(path), f"/input/{number}")]
    argv += ["--bind", str(output), "/output", "--remount-ro", "/", "--chdir", "/", "--seccomp", str(rules)]
    argv += ["--clearenv", "--setenv", "PATH", PATH, "--setenv", "LANG", "C.UTF-8"]
    argv += [
        "setpriv",
        f"--reuid={resources.id_base}",
        f"--regid={resources.id_base}",
        "--clear-groups",
        "--no-new-privs",
    ]
    return [*argv, "--inh-caps=-all", "--bounding-set=-all", "/usr/bin/python3", "-I", "-S", "-B"]
