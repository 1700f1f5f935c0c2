"""A build's context: the files that it gets, their digest, and the tar in which they travel."""

import errno
import functools
import hashlib
import os
import posixpath
import re
import stat
import sys
import tarfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stockade.engine.framing import CHUNK_BYTES
from stockade.errors import InputError
from stockade.inputs.dockerfile.needs import EVERYTHING
from stockade.inputs.dockerfile.selection import Ignored, Reads
from stockade.spec.files import read_text
from stockade.spec.quantities import show_size

MAX_FILES = 500_000
_KEPT_ATTRIBUTE = re.compile(r"user\.(?!overlay\.)|security\.capability$|system\.posix_acl_")
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


class ContextChangedError(InputError):
    """A file is no longer as it was listed."""


class Entry(NamedTuple):
    name: str
    mode: int
    size: int
    modified_ns: int
    changed_ns: int
    link: str  # a symbolic link's target, or the earlier name of the same file
    attributes: tuple[tuple[str, bytes], ...] = ()  # the extended ones


def list_context(
    context: Path, dockerfile: Path | None, max_bytes: int, reads: Collection[str] = EVERYTHING
) -> list[Entry]:
    """Only what the Dockerfile `reads`, so that logs which are written beside it cause no new build.

    A link is listed as a link, so nothing outside the folder is ever read.
    """
    if not reads:
        return []
    own = [Path(f"{dockerfile}.dockerignore")] if dockerfile else []
    ignore = next(filter(Path.exists, [*own, context / ".dockerignore"]), None)
    rules = Ignored(read_text(ignore) if ignore else "", ignore)
    fix = "Name what the build does not need in .dockerignore"
    entries: list[Entry] = []
    waiting, total, wanted = [""], 0, Reads(reads)
    passed: dict[str, Entry] = {}  # ignored folders, which are sent after all if something below them is kept
    first_names: dict[tuple[int, int], str] = {}
    try:
        while waiting:
            folder = waiting.pop()
            for found in sorted(os.scandir(context / folder), key=lambda found: found.name):
                if wanted.leads_to_one(name := posixpath.join(folder, found.name)):
                    if found.is_symlink():  # BuildKit follows it, to anywhere in the context
                        return list_context(context, dockerfile, max_bytes)
                elif not wanted.lies_in_one(name):
                    continue
                status = found.stat(follow_symlinks=False)
                entry = Entry(name, status.st_mode, 0, status.st_mtime_ns, status.st_ctime_ns, "")
                ignored = name in rules
                if stat.S_ISDIR(entry.mode) and (not ignored or rules.may_keep_below(name)):
                    waiting.append(name)
                    entry = entry._replace(attributes=_attributes(found.path))
                    passed |= {name: entry} if ignored else {}
                if ignored or stat.S_IFMT(entry.mode) not in _TYPES:
                    continue
                if found.is_symlink():
                    entry = entry._replace(link=os.readlink(found.path))
                elif stat.S_ISREG(entry.mode):
                    first = first_names.setdefault((status.st_dev, status.st_ino), name)
                    entry = entry._replace(size=status.st_size) if first == name else entry._replace(link=first)
                    entry = entry._replace(attributes=_attributes(found.path))
                entries += [passed.pop(above) for above in list(passed) if name.startswith(f"{above}/")]
                entries.append(entry)
                if (total := total + entry.size) > max_bytes:
                    limit = show_size(max_bytes)
                    raise InputError(f"{context} holds more than {limit}.", f"{fix}, or raise `build.budgets.disk`.")
                if len(entries) > MAX_FILES:
                    raise InputError(f"{context} holds more than {MAX_FILES} files.", f"{fix}.")
    except OSError as error:
        raise _unreadable(error) from None
    return entries


def _attributes(path: str) -> tuple[tuple[str, bytes], ...]:
    """Those that an image can hold. The others, such as SELinux's label, mean something only on this machine."""
    if sys.platform != "linux":
        return ()
    try:
        names = [name for name in os.listxattr(path, follow_symlinks=False) if _KEPT_ATTRIBUTE.match(name)]
        return tuple((name, os.getxattr(path, name, follow_symlinks=False)) for name in sorted(names))
    except OSError as error:
        if error.errno in (errno.ENOTSUP, errno.ENODATA):
            return ()
        raise


@functools.lru_cache(maxsize=256)
def context_digest(context: Path, entries: tuple[Entry, ...]) -> str:
    """Of all but times and owners. The entries hold each file's times, so files are read again only once changed."""
    digest = hashlib.sha256()
    for entry in entries:
        digest.update(ascii((entry.name, entry.mode, entry.size, entry.link, *entry.attributes)).encode())
        for chunk in _content(context, entry):
            digest.update(chunk)
    return digest.hexdigest()


def pack_context(context: Path, entries: Sequence[Entry], folder: str) -> Iterator[bytes]:
    """A tar without its end, so that one context can follow another."""
    for entry in [Entry("", stat.S_IFDIR | 0o755, 0, 0, 0, ""), *entries]:
        header = tarfile.TarInfo(f"{folder}/{entry.name}")
        header.mode, header.size, header.mtime = stat.S_IMODE(entry.mode), entry.size, entry.modified_ns // 10**9
        header.type, header.linkname = _TYPES[stat.S_IFMT(entry.mode)], entry.link
        if entry.link and header.isreg():
            header.type, header.linkname = tarfile.LNKTYPE, f"{folder}/{entry.link}"
        header.pax_headers = {
            f"SCHILY.xattr.{name}": value.decode(errors="surrogateescape") for name, value in entry.attributes
        }
        yield header.tobuf(tarfile.PAX_FORMAT if entry.attributes else tarfile.GNU_FORMAT, "utf-8")
        yield from _content(context, entry)
        yield bytes(-entry.size % tarfile.BLOCKSIZE)


def _content(context: Path, entry: Entry) -> Iterator[bytes]:
    if not stat.S_ISREG(entry.mode) or entry.link:
        return
    try:
        with (context / entry.name).open("rb") as file:
            left = entry.size
            while chunk := file.read(min(left, CHUNK_BYTES)):
                left -= len(chunk)
                yield chunk
            if left or os.fstat(file.fileno()).st_mtime_ns != entry.modified_ns:
                raise _changed(context / entry.name)
    except FileNotFoundError:
        raise _changed(context / entry.name) from None
    except OSError as error:
        raise _unreadable(error) from None


def _changed(path: Path) -> ContextChangedError:
    return ContextChangedError(f"{path} changed while the build was reading it.", "Name it in .dockerignore.")


def _unreadable(error: OSError) -> InputError:
    return InputError(f"{error.filename}: {error.strerror}.", "Make it readable, or name it in .dockerignore.")
