"""Reads the uncompressed EROFS disks that the store holds.

erofs-utils can only extract one, which loses owners and attributes unless it has privileges. The layout is that of
Linux's fs/erofs/erofs_fs.h.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

_MAGIC = 0xE0F5E1E2
_SUPERBLOCK = struct.Struct("<I8xBxH8xQ8xII")
_COMPACT, _EXTENDED = struct.Struct("<HHH2xI4xI4xHH4x"), struct.Struct("<HHH2xQI4xIIQ24x")
_ENTRY = struct.Struct("<QH2x")
_PLAIN, _INLINE = 0, 2
_PREFIXES = {1: "user.", 2: "system.posix_acl_access", 3: "system.posix_acl_default", 4: "trusted.", 6: "security."}


class Disk:
    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDONLY)
        magic, bits, root, self.time, inodes, attributes = _SUPERBLOCK.unpack(self.read(1024, _SUPERBLOCK.size))
        if magic != _MAGIC:
            raise ValueError("it is not an EROFS disk")
        self.block = 1 << bits
        self.inodes, self.attributes = inodes << bits, attributes << bits
        self.root = Inode(self, root)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file, size, offset)


class Inode:
    def __init__(self, disk: Disk, number: int) -> None:
        self._disk, self.number = disk, number
        raw = disk.read(start := disk.inodes + 32 * number, _EXTENDED.size)
        layout = _EXTENDED if raw[0] & 1 else _COMPACT
        form, count, self.mode, self.size, self.address, self.uid, self.gid, *time = layout.unpack_from(raw)
        self.mtime = time[0] if time else disk.time
        self._storage = form >> 1 & 7
        self._attributes = start + (64 if raw[0] & 1 else 32)
        self._tail = self._attributes + (8 + 4 * count if count else 0)

    def content(self, chunk_bytes: int = 1 << 20) -> Iterator[bytes]:
        if self.size and self._storage not in (_PLAIN, _INLINE):
            raise ValueError("it holds a compressed or chunked file")
        block = self._disk.block
        whole = self.size if self._storage == _PLAIN else max(self.size - 1, 0) // block * block
        for done in range(0, whole, chunk_bytes):
            yield self._disk.read(self.address * block + done, min(chunk_bytes, whole - done))
        if whole < self.size:
            yield self._disk.read(self._tail, self.size - whole)

    def children(self) -> dict[str, "Inode"]:
        found = {}
        for block in self.content(self._disk.block):
            entries = list(_ENTRY.iter_unpack(block[: _ENTRY.unpack_from(block)[1]]))
            for (number, start), (_, end) in zip(entries, [*entries[1:], (0, len(block))], strict=True):
                if (name := os.fsdecode(block[start:end].partition(b"\0")[0])) not in (".", ".."):
                    found[name] = Inode(self._disk, number)
        return found

    def attributes(self) -> dict[str, bytes]:
        if not (raw := self._disk.read(self._attributes, self._tail - self._attributes)):
            return {}
        places = [self._disk.attributes + 4 * each for each in struct.unpack_from(f"<{raw[4]}I", raw, 12)]
        offset = 12 + 4 * len(places)
        while offset < len(raw):
            places.append(self._attributes + offset)
            offset += (4 + sum(struct.unpack_from("<BxH", raw, offset)) + 3) & ~3
        found = {}
        for place in places:
            name_size, prefix, value_size = struct.unpack("<BBH", self._disk.read(place, 4))
            entry = self._disk.read(place + 4, name_size + value_size)
            found[_PREFIXES[prefix] + os.fsdecode(entry[:name_size])] = entry[name_size:]
        return found
