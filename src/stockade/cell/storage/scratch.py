"""Makes a cell's scratch disk: a sparse file whose size is the disk budget."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

from stockade.cell.allocation import Allocation

_FEATURES = "^has_journal,^resize_inode,sparse_super2"
_OPTIONS = "lazy_itable_init=1,nodiscard,num_backup_sb=0"


async def make_scratch(allocation: Allocation, size: int) -> Path:
    return await make_file_system(allocation, allocation.directory / "scratch.ext4", size)


async def make_file_system(allocation: Allocation, path: Path, size: int) -> Path:
    # mkfs ends with an fsync, which on a busy disk takes longer than the rest of a cell's start. In memory it is free.
    with open(os.memfd_create("scratch"), "rb") as memory, path.open("xb") as file:
        source = memory.fileno()
        os.ftruncate(source, size)
        argv = [
            "mkfs.ext4",
            "-qF",
            "-m0",
            "-b4096",
            "-i8192",
            "-O",
            _FEATURES,
            "-E",
            _OPTIONS,
            f"/proc/self/fd/{source}",
        ]
        await allocation.run(argv, pass_fds=[source])
        file.truncate(size)
        for start, end in data_extents(source):
            os.pwrite(file.fileno(), os.pread(source, end - start, start), start)
    return path


def data_extents(descriptor: int) -> Iterator[tuple[int, int]]:
    """The start and end of each part of a sparse file that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end
