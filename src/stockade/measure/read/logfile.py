"""Reads Inspect's two log formats a sample at a time, decoding only the fields that are asked for.

Inspect's own reader builds every message of every event, and importing it takes longer than most reports.
"""

import codecs
import itertools
import json
import mmap
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import zstandard

MAX_SAMPLE_BYTES = 2 << 30
_ZSTANDARD = 93
_HEADER_KEYS = ("status", "eval", "plan", "results")
_SAMPLES_IN_MEMORY = 64

Sample = TypeVar("Sample", bound=msgspec.Struct)
Value = TypeVar("Value")


class DamagedError(Exception):
    """A file is cut short or corrupt."""


class ForeignError(Exception):
    """A file is whole, but is not a log."""


_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, zstandard.ZstdError, struct.error, msgspec.MsgspecError),
    *(OSError, EOFError, TypeError, ValueError, RuntimeError),
)


def read_log(path: Path, into: type[Sample]) -> Iterator[dict[str, Any] | Sample]:
    """Yield the header, and then each sample decoded into that type."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
        yield from _archive(path, into) if zipped or path.suffix.lower() == ".eval" else _document(path, into)
    except _DAMAGE as error:
        raise DamagedError(getattr(error, "strerror", None) or f"{error!s:.200}") from error


def _archive(path: Path, into: type[Sample]) -> Iterator[dict[str, Any] | Sample]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        # A name written twice was superseded by its later entry.
        members = {member.filename: member for member in archive.infolist()}
        unpacker = zstandard.ZstdDecompressor()

        def read(name: str) -> bytes:
            member = members[name]
            if member.file_size > MAX_SAMPLE_BYTES:
                raise ValueError(f"{name} is larger than the limit of 2 GiB")
            if member.compress_type != _ZSTANDARD:
                with archive.open(member) as opened:
                    return opened.read(member.file_size + 1)
            # Python's zipfile reads Zstandard only from 3.14.
            file.seek(member.header_offset + 26)
            file.seek(sum(struct.unpack("<2H", file.read(4))), 1)
            packed = file.read(min(member.compress_size, MAX_SAMPLE_BYTES))
            data = unpacker.stream_reader(packed, read_across_frames=True).read(member.file_size)
            if zlib.crc32(data) != member.CRC:
                raise ValueError(f"bad checksum for {name}")
            return data

        header = next((name for name in ("header.json", "_journal/start.json") if name in members), None)
        if header is None:
            raise ValueError("it has no header")
        yield _decode(read(header), dict[str, Any])
        chunks: dict[str, list[tuple[int, str]]] = {}
        for name in members:
            if chunk := re.fullmatch(r"(samples/.*_epoch_\d+/[a-z]+)/(\d+)\.json", name):
                chunks.setdefault(chunk[1], []).append((int(chunk[2]), name))
        for name in members:
            if re.fullmatch(r"samples/.*_epoch_\d+\.json", name, re.DOTALL):
                yield _decode(read(name), into)
            elif shell := re.fullmatch(r"(samples/.*_epoch_\d+)/sample\.json", name):
                sample = _decode(read(name), dict[str, Any])
                for part in ("messages", "events", "attachments"):
                    names = [name for _, name in sorted(chunks.get(f"{shell[1]}/{part}", []))]
                    sample[part] = [item for name in names for item in _decode(read(name), list[Any])]
                sample["attachments"] = {str(index): text for index, text in enumerate(sample["attachments"])}
                if f"{shell[1]}/metadata.json" in members:
                    sample["metadata"] = _decode(read(f"{shell[1]}/metadata.json"), dict[str, Any])
                yield msgspec.convert(sample, into)


def _decode(data: bytes, into: type[Value]) -> Value:
    try:
        return msgspec.json.decode(data, type=into)
    except msgspec.DecodeError:
        # Inspect writes NaN for an unscored sample, which is not JSON.
        return msgspec.convert(json.loads(data), into)


def _document(path: Path, into: type[Sample]) -> Iterator[dict[str, Any] | Sample]:
    """The file is mapped, and its samples stay slices of it until their turn comes."""
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    passed = itertools.count(1)

    def release_pages(_: object) -> None:
        if next(passed) % _SAMPLES_IN_MEMORY == 0 and hasattr(mmap, "MADV_DONTNEED"):
            mapped.madvise(mmap.MADV_DONTNEED)

    fields = [(name, msgspec.Raw, None) for name in into.__struct_fields__]
    slices = msgspec.defstruct("Slices", fields, omit_defaults=True, namespace={"__post_init__": release_pages})
    outline: list[Any] = [(key, Any, None) for key in _HEADER_KEYS]
    outline.append(("samples", list[slices] | None, None))  # type: ignore[valid-type]
    text = memoryview(mapped)[3 * (mapped[:3] == codecs.BOM_UTF8) :]
    try:
        log = msgspec.structs.asdict(msgspec.json.decode(text, type=msgspec.defstruct("Log", outline)))
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            raise ValueError("it ends too soon") from None
        # As in `_decode`. Inspect's own reader also holds the whole of a log that has a NaN.
        log = json.loads(bytes(text))
    if not isinstance(log, dict) or log.get("eval") is None:
        raise ForeignError
    yield {key: log[key] for key in _HEADER_KEYS if log.get(key) is not None}
    for sample in log.get("samples") or ():
        yield (
            msgspec.convert(sample, into) if isinstance(sample, dict) else _decode(msgspec.json.encode(sample), into)
        )
        release_pages(sample)
