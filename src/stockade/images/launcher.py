"""Root's part of a jail, run as a script: mount a fresh scratch disk, become an unprivileged user, start bubblewrap.

Bubblewrap alone maps one user, and an image has many, so the user namespace is made here.
"""

import ctypes
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
USERS = 65536
STAGE = "/run"  # the jail's user cannot walk to the allocation, so what it needs is shown here, in this namespace only
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _run(*argv: str | Path) -> None:
    subprocess.run(argv, check=True, stdin=subprocess.DEVNULL, stdout=sys.stderr)


def _export(disks: list[str], archive: str) -> None:
    """The jail's user can neither mount a stored disk nor own its files, so it gets a copy."""
    folders = [tempfile.mkdtemp(prefix="", dir=".") for _ in range(max(len(disks), 1) + 1)]
    for disk, folder in zip(reversed(disks), folders, strict=False):
        _run("mount", "-t", "erofs", "-o", "loop,ro,nosuid,nodev,noexec", disk, folder)
    _run("mount", "-t", "overlay", "-o", "ro,lowerdir=" + ":".join(map(os.path.basename, folders)), "overlay", "base")
    _run("tar", "-cf", archive, "-C", "base", "--numeric-owner", "--xattrs", ".")
    _run("umount", "base")


def _stage(job: dict[str, Any]) -> None:
    owner = job["id_base"]
    with open("scratch.ext4", "xb") as scratch:
        scratch.truncate(job["disk_bytes"])
    options = f"nodiscard,lazy_itable_init=1,root_owner={owner}:{owner}"
    _run("mkfs.ext4", "-q", "-m0", "-b4096", "-I256", "-O", "^has_journal", "-E", options, "scratch.ext4")
    for folder in ("stage/work", "stage/job", "stage/tools", "base"):
        os.makedirs(folder)
    _run("mount", "-t", "ext4", "-o", "loop,nodev,noatime,nobarrier,noinit_itable", "scratch.ext4", "stage/work")
    for number, disks in enumerate(job["bases"]):
        _export(disks, f"stage/work/base-{number}.tar")
    for name, text in job["texts"].items():
        Path("stage/job", name).parent.mkdir(exist_ok=True)
        Path("stage/job", name).write_text(text, encoding="utf-8")
    for name, path in job["shared"].items():
        (point := Path("stage/job", name)).mkdir()
        _run("mount", "--bind", path, point)
    _run("mount", "--bind", job["tools"], "stage/tools")
    Path("stage/output").touch()
    os.chown("stage/output", owner, owner)
    _run("mount", "--no-mtab", "--rbind", "stage", STAGE)


def main(job_file: Path) -> NoReturn:
    job = json.loads(job_file.read_bytes())
    os.chdir(job_file.parent)
    os.umask(0o022)
    _check(_libc.unshare(CLONE_NEWNS))
    _run("mount", "--make-rprivate", "/")
    _stage(job)
    os.chdir("/")
    resource.setrlimit(resource.RLIMIT_FSIZE, (job["file_bytes"],) * 2)  # the output lies off the scratch

    unshared, mapped = os.pipe(), os.pipe()
    if child := os.fork():
        os.close(unshared[1])
        os.read(unshared[0], 1)
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{child}/{name}").write_text(f"0 {job['id_base']} {USERS}\n")
        if job["connect"]:
            _run(*(word.replace("{pid}", str(child)) for word in job["connect"]))
        os.write(mapped[1], b"!")
        # This process stays root, and so keeps the signal that ends it with the warden. The jail ends with it.
        sys.exit(abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
    os.close(mapped[1])
    _check(_libc.unshare(CLONE_NEWUSER | CLONE_NEWNET))
    os.write(unshared[1], b"!")
    if not os.read(mapped[0], 1):
        sys.exit(1)
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    os.execv(job["argv"][0], job["argv"])


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except (OSError, subprocess.CalledProcessError) as error:
        Path(sys.argv[1]).with_name("failed").touch()
        sys.exit(str(error))
