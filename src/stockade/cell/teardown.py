"""Destroys an allocation, then looks for survivors by other means than those that destroyed it."""

import contextlib
import errno
import os
import shutil
import time
from pathlib import Path
from typing import Any

from stockade.cell.allocation import IDS_PER_ALLOCATION, Allocation

# The kernel releases a loop device a moment after its last user has gone.
_SETTLE_S = 10


def destroy(allocation: Allocation) -> dict[str, Any]:
    """Try every step, whatever fails, and return the verdict. It is safe to repeat."""
    failures = []
    try:
        allocation.cgroup.destroy()
    except OSError as error:
        failures.append(f"cgroup: {error}")
    try:
        # Removing a tree with a mount in it would reach into whatever is mounted there.
        if allocation.directory.exists() and not _mounts(allocation):
            shutil.rmtree(allocation.directory)
    except OSError as error:
        failures.append(f"directory: {error}")
    deadline = time.monotonic() + (0 if failures else _SETTLE_S)
    try:
        while (found := survivors(allocation)) and time.monotonic() < deadline:
            time.sleep(0.005)
    except OSError as error:
        return unverified(*failures, f"the search for survivors: {error}")
    return {"verified": not found, "survivors": found, "failures": failures}


def unverified(*failures: str) -> dict[str, Any]:
    return {"verified": False, "survivors": [], "failures": list(failures)}


def survivors(allocation: Allocation) -> list[str]:
    found = [*_processes(allocation), *_mounts(allocation), *_loop_devices(allocation)]
    found += [f"cgroup {path}" for path in allocation.cgroup.existing()]
    return [*found, f"directory {allocation.directory}"] if allocation.directory.exists() else found


def _processes(allocation: Allocation) -> list[str]:
    """Ask every process on the host where it belongs, and who owns it, in case one has left the cgroup."""
    found = []
    ids = range(allocation.id_base, allocation.id_base + IDS_PER_ALLOCATION) if allocation.id_base else range(0)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            ours = allocation.id.encode() in _read(f"/proc/{pid}/cgroup") or os.stat(f"/proc/{pid}").st_uid in ids
            if ours and _read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1] not in b"ZX":
                found.append(f"process {pid}")
    return found


def _mounts(allocation: Allocation) -> list[str]:
    lines = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    return [f"mount {line.split()[4]}" for line in lines if allocation.id in line]


def _loop_devices(allocation: Allocation) -> list[str]:
    found = []
    for name in os.listdir("/sys/block"):
        try:
            if allocation.id.encode() in _read(f"/sys/block/{name}/loop/backing_file"):
                found.append(f"loop device {name}")
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV, errno.ENXIO):  # not a loop device, or no longer one
                raise
    return found


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 8192)
    finally:
        os.close(descriptor)
