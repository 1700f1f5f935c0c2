"""Copies what a frozen cell holds into its run's evidence. Only bytes are copied: nothing is mounted or parsed."""

import contextlib
import errno
import gzip
import hashlib
import json
import os
import shutil
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from stockade.evidence.events import Fields
from stockade.evidence.minimise import minimise
from stockade.spec.versions import VERSION

KEEP_FREE_BYTES = 256 << 20  # a capture must not fill the disk that other cells' evidence needs
MEMORY_SECONDS = 120  # a workload can map the same pages any number of times
_PIECE = 1 << 20

Extent = tuple[int, int]  # offset and length


def capture(folder: Path, name: str, write: Callable[[BinaryIO], None]) -> Fields:
    """The fields of a `capture` event. One that failed has `error` and leaves no file."""
    path = folder / name
    try:
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
        with path.open("xb+") as file:
            os.fchmod(file.fileno(), 0o644)
            write(file)
            size = file.tell()
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            os.fdatasync(file.fileno())
    except OSError as error:
        with contextlib.suppress(OSError):
            path.unlink()
        return {"file": name, "error": error.strerror or str(error)}
    return {"file": name, "bytes": size, "sha256": digest}


def write_processes(file: BinaryIO, pids: Iterable[int], known: Fields) -> None:
    """The host's view of the cell's processes, beside what the warden knows of the cell."""
    processes = []
    for pid in sorted(pids):
        with contextlib.suppress(OSError):
            proc = Path(f"/proc/{pid}")
            status = dict(
                line.partition(":\t")[::2] for line in (proc / "status").read_text(errors="replace").splitlines()
            )
            with (proc / "cmdline").open("rb") as command:
                argv = command.read(4096).rstrip(b"\0").split(b"\0")
            opened = []
            for descriptor in sorted(os.listdir(proc / "fd"), key=int)[:64]:
                with contextlib.suppress(OSError):
                    opened.append(os.readlink(proc / "fd" / descriptor))
            wanted = {key.lower(): status.get(key) for key in ("Name", "State", "PPid", "NSpid", "Uid", "VmRSS")}
            processes.append(minimise({"pid": pid, **wanted, "argv": argv, "open": opened}, characters=8000))
    file.write(json.dumps({"version": VERSION, **known, "host_processes": processes}, indent=1).encode() + b"\n")


def write_disk(file: BinaryIO, disk: Path, flush: Callable[[], object]) -> None:
    flush()
    with disk.open("rb", buffering=0) as source, _archive(file) as archive:
        _add_sparse(archive, file, disk.name, source.fileno(), list(_data_in(source.fileno())))


def write_memory(file: BinaryIO, pids: Iterable[int]) -> None:
    """Each process's writable pages that are in use, at their own addresses, and each memory file that it holds.

    gVisor keeps its guest's memory in such a file, and QEMU in pages of its own.
    """
    seen: set[int] = set()
    deadline = time.monotonic() + MEMORY_SECONDS
    with open(os.memfd_create("sample"), "rb") as sample:
        memory_files = os.fstat(sample.fileno()).st_dev  # a name proves nothing: a workload can give it to a FIFO
    with _archive(file) as archive:
        for pid in sorted(pids):
            proc = Path(f"/proc/{pid}")
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                maps = (proc / "maps").read_bytes()
                _add(archive, tarfile.TarInfo(f"{pid}/maps"), len(maps), [maps])
                with (proc / "mem").open("rb", buffering=0) as memory:
                    for start, extents in _pages_in_use(proc):
                        if time.monotonic() > deadline:
                            _add(archive, tarfile.TarInfo("INCOMPLETE"), 0, [])
                            return
                        _add_sparse(archive, file, f"{pid}/{start:x}", memory.fileno(), extents, start)
                for link in (proc / "fd").iterdir():
                    if (found := link.stat()).st_dev == memory_files and found.st_ino not in seen:
                        seen.add(found.st_ino)
                        with link.open("rb", buffering=0) as held:
                            extents = list(_data_in(held.fileno()))
                            _add_sparse(archive, file, f"{pid}/memfd-{link.name}", held.fileno(), extents)


def _pages_in_use(proc: Path) -> Iterator[tuple[int, list[Extent]]]:
    page = os.sysconf("SC_PAGE_SIZE")
    regions: list[tuple[int, int]] = []
    region = None
    for line in (proc / "smaps").read_bytes().splitlines():
        words = line.split()
        if not words[0].endswith(b":"):
            start, end = (int(edge, 16) for edge in words[0].split(b"-"))
            region = (start, end) if words[1][:2] == b"rw" and b"/memfd:" not in line else None
        elif words[0] == b"Rss:" and region and int(words[1]):
            regions.append(region)
    with (proc / "pagemap").open("rb", buffering=0) as pagemap:
        for start, end in regions:
            extents: list[Extent] = []
            # A reservation can be far larger than any memory; its start is where allocators put things.
            for first in range(start, min(end, start + (64 << 30)), _PIECE * page):
                entries = os.pread(pagemap.fileno(), 8 * min(_PIECE, (end - first) // page), first // page * 8)
                present = entries[7::8].translate(bytes(128) + b"\1" * 128)
                at = 0
                while (at := present.find(1, at)) >= 0:
                    after = present.find(0, at) % (len(present) + 1)
                    extents.append((first - start + at * page, (after - at) * page))
                    at = after
            yield start, extents


def _data_in(descriptor: int) -> Iterator[Extent]:
    offset, size = 0, os.fstat(descriptor).st_size
    while offset < size:
        try:
            start = os.lseek(descriptor, offset, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        offset = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, offset - start
    yield size, 0


@contextlib.contextmanager
def _archive(file: BinaryIO) -> Iterator[gzip.GzipFile]:
    with gzip.GzipFile("", "wb", 1, file) as archive:
        yield archive
        archive.write(bytes(2 * tarfile.BLOCKSIZE))


def _add(archive: gzip.GzipFile, member: tarfile.TarInfo, size: int, pieces: Iterable[bytes]) -> None:
    member.size = size
    archive.write(member.tobuf(tarfile.PAX_FORMAT))
    for piece in pieces:
        archive.write(piece)
    archive.write(bytes(-size % tarfile.BLOCKSIZE))


def _add_sparse(
    archive: gzip.GzipFile, file: BinaryIO, name: str, source: int, extents: list[Extent], base: int = 0
) -> None:
    """A member in tar's sparse form, which `tarfile` reads but cannot write. A mostly empty disk then takes no time."""
    if not extents:
        return
    index = "".join(f"{number}\n" for number in (len(extents), *(n for extent in extents for n in extent))).encode()
    index += bytes(-len(index) % tarfile.BLOCKSIZE)
    member = tarfile.TarInfo(f"sparse/{name}")
    sparse = {"major": "1", "minor": "0", "name": name, "realsize": str(sum(extents[-1]))}
    member.pax_headers = {f"GNU.sparse.{key}": value for key, value in sparse.items()}

    def pieces() -> Iterator[bytes]:
        yield index
        for start, length in extents:
            for offset in range(start, start + length, _PIECE):
                if shutil.disk_usage(file.name).free < KEEP_FREE_BYTES:
                    raise OSError(errno.ENOSPC, "too little disk space is left")
                size = min(_PIECE, start + length - offset)
                piece = b""
                with contextlib.suppress(*[OSError] if base else []):  # a device's pages cannot be read
                    piece = os.pread(source, size, base + offset)
                yield piece.ljust(size, b"\0")

    _add(archive, member, len(index) + sum(length for _, length in extents), pieces())
