"""Copies a part of a file out, without whatever compression it has."""

import bz2
import gzip
import io
import lzma
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

_CHUNK_BYTES = 1 << 20
_ZSTD = (b"\x28\xb5\x2f\xfd", *(bytes([first]) + b"\x2a\x4d\x18" for first in range(0x50, 0x60)))
_OPENERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b\x08": gzip.open, b"\xfd7zXZ\0": lzma.open}
_OPENERS |= {b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)}
MAGIC_NUMBERS = (*_ZSTD, *_OPENERS)


class _Part(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, size: int) -> None:
        self._file, self._left = file, size

    def read(self, size: int = _CHUNK_BYTES, /) -> bytes:
        chunk = self._file.read(min(size, self._left))
        self._left -= len(chunk)
        return chunk


def extract(archive: Path, offset: int, size: int, output: Path) -> None:
    with archive.open("rb") as file, output.open("wb") as target:
        file.seek(offset)
        head = file.read(min(size, 16))
        file.seek(offset)
        part = _Part(file, size)
        if head.startswith(_ZSTD):
            argv = ["zstd", "-dcq", "--long=30", "--no-sparse"]
            with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=target, restore_signals=False) as zstd:
                _copy(part, zstd.stdin)
            if zstd.returncode:
                raise ValueError("its zstd stream could not be read to the end")
        else:
            _copy(next((opener(part) for magic, opener in _OPENERS.items() if head.startswith(magic)), part), target)


def _copy(source: Any, target: Any) -> None:
    while chunk := source.read(_CHUNK_BYTES):
        target.write(chunk)
