"""A bundle as a file: a zip whose sealed manifest lists all else in it, but for signatures and timestamps."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from stockade.errors import InputError
from stockade.programme.gates.records import MAX_RECORD_BYTES, Opened, Packed, parse_record, writing

MANIFEST, PAGE = "manifest.json", "gate.html"
RECORDS, RESULTS, EVIDENCE = "records", "results", "evidence"
TIMESTAMP_SUFFIX = ".tsr"  # after the name of what it is a timestamp of
MAX_SIGNATURES, _MAX_SIGNATURE_BYTES = 100, 1 << 16
_SIGNATURE = re.compile(r"signatures/[0-9a-f]{16}\.sig")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError, RuntimeError)


class DamagedBundleError(Exception):
    pass


def signature_name(fingerprint: str) -> str:
    return f"signatures/{hashlib.sha256(fingerprint.encode()).hexdigest()[:16]}.sig"


class Archive:
    """Reads no more of a member than its reader expects, whatever the zip says of it."""

    def __init__(self, path: Path, zipped: zipfile.ZipFile) -> None:
        self.path, self._zipped = path, zipped
        entries = zipped.infolist()
        self.names = {each.filename for each in entries if each.file_size or not each.filename.endswith("/")}
        if min((each.header_offset for each in entries), default=0):  # another program could open that instead
            raise DamagedBundleError("something was put before its start")
        if len({*zipped.namelist()}) < len(zipped.namelist()):  # a person could be shown the other one
            raise DamagedBundleError("it holds two files of one name")
        if MANIFEST not in self.names:
            raise DamagedBundleError(f"it has no {MANIFEST}")
        self.signatures = sorted(filter(_SIGNATURE.fullmatch, self.names))
        if len(self.signatures) > MAX_SIGNATURES:
            raise DamagedBundleError(f"it holds more than {MAX_SIGNATURES} signatures")
        self.stamped = [name for name in (MANIFEST, *self.signatures) if name + TIMESTAMP_SUFFIX in self.names]
        self.manifest_bytes = self.read(MANIFEST, MAX_RECORD_BYTES)

    @property
    def signatures_and_timestamps(self) -> set[str]:
        return {*self.signatures, *(name + TIMESTAMP_SUFFIX for name in self.stamped)}

    def manifest(self, key: str) -> Opened:
        return parse_record(self.manifest_bytes, key, self.path)

    def read(self, name: str, limit: int = _MAX_SIGNATURE_BYTES) -> bytes:
        return b"".join(self.chunks(name, limit))

    def chunks(self, name: str, limit: int) -> Iterator[bytes]:
        entry = self._zipped.getinfo(name)
        # The other methods inflate without a bound.
        if entry.file_size > limit or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DamagedBundleError(f"{name} is larger than it should be, or packed in another way")
        try:
            with self._zipped.open(entry) as member:
                yield from iter(lambda: member.read(1 << 20), b"")
        except _DAMAGE:
            raise DamagedBundleError(f"{name} cannot be unpacked") from None

    def unpack(self, name: str, packed: Packed, folder: Path) -> bool:
        """Whether it is as the manifest says. If not, nothing is left of it."""
        path, digest = folder / name, hashlib.sha256()
        with writing(path):
            with contextlib.suppress(DamagedBundleError), path.open("wb") as file:
                for chunk in self.chunks(name, packed.size_bytes):
                    digest.update(chunk)
                    file.write(chunk)
                if f"sha256:{digest.hexdigest()}" == packed.digest:
                    return True
            path.unlink()
        return False


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise InputError(f"{path}: not a file that you can read.", "Give what `stockade evidence bundle` wrote.")
    try:
        zipped = zipfile.ZipFile(path)
    except _DAMAGE:
        raise DamagedBundleError("it is not a zip file, or was cut short") from None
    with zipped:
        yield Archive(path, zipped)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[zipfile.ZipFile]:
    """The zip takes the place of `path` only once it is complete. It holds transcripts, so only its owner reads it."""
    with writing(path):
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
        try:
            with open(descriptor, "wb") as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
                yield zipped
            if path.exists():
                shutil.copymode(path, draft)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)


def pack(zipped: zipfile.ZipFile, name: str, chunks: Iterator[bytes]) -> Packed:
    digest, size = hashlib.sha256(), 0
    with zipped.open(name, "w", force_zip64=True) as member:
        for chunk in chunks:
            digest.update(chunk)
            size += member.write(chunk)
    return Packed(digest=f"sha256:{digest.hexdigest()}", size_bytes=size)


def rewrite(archive: Archive, files: Mapping[str, Packed], changes: Mapping[str, bytes | None]) -> None:
    """Add, replace or, with None, remove some signatures and timestamps."""
    with drafting(archive.path) as zipped:
        zipped.writestr(MANIFEST, archive.manifest_bytes)
        for name, packed in files.items():
            pack(zipped, name, archive.chunks(name, packed.size_bytes))
        for name, content in (
            {name: archive.read(name) for name in sorted(archive.signatures_and_timestamps)} | {**changes}
        ).items():
            if content is not None:
                zipped.writestr(name, content)
