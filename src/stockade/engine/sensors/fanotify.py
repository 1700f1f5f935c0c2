"""The kernel's file notifications, which name the file itself whatever path led to it."""

import ctypes
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stockade.engine.linux import checked, in_own_thread, libc, syscall
from stockade.engine.sensors import calls

ACCESS, MODIFY, ATTRIBUTES, MOVED_FROM, MOVED_TO, CREATE, DELETE = 1, 2, 4, 0x40, 0x80, 0x100, 0x200
OVERFLOW, ON_CHILDREN, ON_DIRECTORY = 0x4000, 0x8000000, 0x40000000
REPORT_DIRECTORY_AND_NAME = 0xC00
WHOLE_FILESYSTEM = 0x100
OVERFLOWED = "the kernel's queue of notices about files filled before the engine could read it"
_CLOSE_ON_EXEC, _NON_BLOCKING, _ADD = 1, 2, 1
_AT_FDCWD = -100
_SET_SECUREBITS, _NO_SETUID_FIXUP = 28, 4
_METADATA = struct.Struct("IBBHQii")


class Notice(NamedTuple):
    mask: int
    fd: int
    pid: int
    details: bytes


class Group:
    def __init__(self, flags: int, account: int) -> None:
        """The kernel allows 128 groups to each user, root included, so each cell's count against a user of its own."""

        def make() -> int:
            checked(libc.prctl(_SET_SECUREBITS, _NO_SETUID_FIXUP, 0, 0, 0), "keep capabilities")
            # The C library's wrapper would change every thread.
            syscall("setresuid", calls.NUMBERS["setresuid"], -1, account, -1)
            files = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
            return checked(libc.fanotify_init(flags | _CLOSE_ON_EXEC | _NON_BLOCKING, files), "fanotify")

        self.fd = in_own_thread(make)

    def mark(self, path: str | Path, mask: int, flags: int = 0) -> None:
        result = libc.fanotify_mark(self.fd, _ADD | flags, ctypes.c_uint64(mask), _AT_FDCWD, os.fsencode(path))
        checked(result, f"watch {path}")

    def notices(self, bytes_at_once: int, reads: int) -> Iterator[Notice]:
        for _ in range(reads):
            try:
                data = os.read(self.fd, bytes_at_once)
            except BlockingIOError:
                return
            except OSError:  # the kernel could not open one notice's file, and has let that notice go
                yield Notice(OVERFLOW, -1, 0, b"")
                continue
            at = 0
            while at < len(data):
                length, _, _, head, mask, fd, pid = _METADATA.unpack_from(data, at)
                yield Notice(mask, fd, pid, data[at + head : at + length])
                at += length

    def close(self) -> None:
        os.close(self.fd)
