"""Files as block devices. Each detaches by itself when its last user goes, even if the warden is killed."""

import asyncio
import contextlib
import errno
import fcntl
import os
import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

_GET_FREE, _CONFIGURE = 0x4C82, 0x4C0A
_READ_ONLY, _AUTOCLEAR = 1, 4
_CONFIG = struct.Struct("I56xI240x")  # struct loop_config: the file's descriptor, and the flags

# Cells of one image share a device, and so the kernel's cache of its files.
_attached: dict[Path, tuple[int, str]] = {}
_users: Counter[Path] = Counter()


@contextlib.contextmanager
def loop_device(file: Path, *, read_only: bool) -> Iterator[str]:
    if file not in _attached:
        _attached[file] = _attach(file, read_only)
    _users[file] += 1
    try:
        yield _attached[file][1]
    finally:
        _users[file] -= 1
        if not _users[file]:
            del _users[file]
            # The last close waits for the device's queue to drain.
            asyncio.get_running_loop().run_in_executor(None, os.close, _attached.pop(file)[0])


def _attach(file: Path, read_only: bool) -> tuple[int, str]:
    mode = "rb" if read_only else "r+b"
    with file.open(mode) as backing, open("/dev/loop-control", "rb") as control:
        while True:
            name = f"/dev/loop{fcntl.ioctl(control, _GET_FREE)}"
            device = -1
            try:
                device = os.open(name, os.O_RDONLY if read_only else os.O_RDWR)
                fcntl.ioctl(device, _CONFIGURE, _CONFIG.pack(backing.fileno(), _AUTOCLEAR | _READ_ONLY * read_only))
                return device, name
            except OSError as error:
                if device >= 0:
                    os.close(device)
                if error.errno not in (errno.EBUSY, errno.ENXIO):  # another process took it first
                    raise
