"""Runs a script where an image can harm nothing: as an unprivileged user, on a disk of fixed size, with no network.

The jail sees the tools' /usr, read-only, and nothing of the host.
"""

import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stockade.errors import HostError
from stockade.images.reader_jail import Workplace
from stockade.tools.tree import PATH, Tree

MAX_REPLY_BYTES = 1 << 20
_TAIL_BYTES = 4000
_HERE = Path(__file__).parent
_STAGED_TREE = Tree(Path("/run/tools"))  # where the launcher shows it

Listener = Callable[[bytes], Awaitable[None]]


@dataclass(frozen=True)
class Job:
    script: str  # a file of this package
    disk_bytes: int
    arguments: Sequence[str] = ()
    bases: Sequence[Sequence[Path]] = ()  # the disks of stored images, copied to /work/base-N.tar
    texts: dict[str, str] = field(default_factory=dict)  # files in /job
    shared: dict[str, Path] = field(default_factory=dict)  # host folders shown in /job, read-only
    connect: Sequence[str] = ()  # a command that root runs to give a link to the network namespace of {pid}
    memory_file_bytes: int = 0  # the limit on a file's size also binds the one in which gVisor keeps its memory


@dataclass(frozen=True)
class Outcome:
    status: int
    reply: bytes  # its standard output
    complaint: str  # the end of its standard error
    output: Path  # what it wrote to /output


async def run(place: Workplace, job: Job, source: AsyncIterable[bytes], listener: Listener | None = None) -> Outcome:
    folder = place.directory / job.script
    folder.mkdir()
    (folder / "job.json").write_text(json.dumps(_orders(job, place)))
    process = await place.spawn([sys.executable, "-I", "-S", str(_HERE / "launcher.py"), str(folder / "job.json")])
    assert process.stdin and process.stdout and process.stderr
    readers = asyncio.gather(
        _tail(process.stdout, MAX_REPLY_BYTES, None), _tail(process.stderr, _TAIL_BYTES, listener), process.wait()
    )
    try:
        await _feed(process.stdin, source)
        reply, complaint, status = await readers
    finally:
        readers.cancel()
    (folder / "scratch.ext4").unlink(missing_ok=True)
    text = complaint.decode(errors="replace").strip()
    if (folder / "failed").exists() and not out_of_room(text):
        raise HostError(f"An image's jail could not be made:\n{text}", "Run `stockade doctor`.")
    return Outcome(status, reply, text, folder / "stage/output")


def out_of_room(complaint: str) -> bool:
    return any(
        words in complaint.lower() for words in ("no space left", "file size limit", "file too large", "wrote only")
    )


def _orders(job: Job, place: Workplace) -> dict[str, Any]:
    argv = [f"{_STAGED_TREE.bin}/bwrap", "--die-with-parent", "--new-session", "--unshare-pid", "--unshare-ipc"]
    argv += ["--unshare-uts", "--unshare-cgroup-try", "--hostname", "build", "--cap-add", "ALL"]
    argv += _STAGED_TREE.system_arguments()
    argv += ["--proc", "/proc", "--dev", "/dev", "--dir", "/etc", "--dir", "/run", "--dir", "/tmp"]
    argv += ["--bind", "/run/work", "/work", "--ro-bind", "/run/job", "/job", "--bind", "/run/output", "/output"]
    argv += ["--chdir", "/work", "--clearenv", "--setenv", "PATH", PATH, "--setenv", "HOME", "/work"]
    argv += ["--setenv", "TMPDIR", "/work", "bash", "-euo", "pipefail", f"/job/{job.script}", *job.arguments]
    return {
        "argv": argv,
        "tools": str(place.tools.tree.folder),
        "id_base": place.id_base,
        "disk_bytes": job.disk_bytes,
        "file_bytes": job.disk_bytes + job.memory_file_bytes,
        "bases": [list(map(str, disks)) for disks in job.bases],
        "texts": job.texts | {script.name: script.read_text() for script in _HERE.glob("*.sh")},
        "shared": {name: str(path) for name, path in job.shared.items()},
        "connect": list(job.connect),
    }


async def _feed(pipe: asyncio.StreamWriter, source: AsyncIterable[bytes]) -> None:
    # A script that stops reading has failed, and its own words say why.
    with contextlib.closing(pipe), contextlib.suppress(BrokenPipeError, ConnectionResetError):
        async for chunk in source:
            pipe.write(chunk)
            await pipe.drain()


async def _tail(pipe: asyncio.StreamReader, keep_bytes: int, listener: Listener | None) -> bytes:
    kept = b""
    while chunk := await pipe.read(1 << 16):
        kept = (kept + chunk)[-keep_bytes:]
        if listener:
            await listener(chunk)
    return kept
