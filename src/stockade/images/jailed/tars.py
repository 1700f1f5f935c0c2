"""Reads a tar's members, and notices one that was cut short, which `tarfile` takes for its end."""

import os
import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path

_CUT_SHORT = "Unexpected EOF: the tar is cut short"
_MAX_IMAGE_MEMBERS = 10_000


def opened(path: Path) -> tarfile.TarFile:
    try:
        return tarfile.TarFile(path, encoding="utf-8")
    except tarfile.ReadError as error:
        with path.open("rb") as file:
            began = b"ustar" in file.read(tarfile.BLOCKSIZE)[257:262]
        raise ValueError(_CUT_SHORT if began else f"it does not look like a tar ({error})") from None


def members(tar: tarfile.TarFile, *, needs_end: bool) -> Iterator[tarfile.TarInfo]:
    """Some builders write no end marker. That is harmless where a digest has shown the tar to be whole."""
    file = tar.fileobj.fileno()  # type: ignore[attr-defined]
    size = os.fstat(file).st_size
    try:
        member = tar.next()
        while member:
            if member.isreg() and not member.issparse() and member.offset_data + member.size > size:
                raise ValueError(_CUT_SHORT)
            yield member
            member = tar.next() if tar.offset < size else None
    except tarfile.ReadError as error:
        raise ValueError(f"the tar is cut short or damaged ({error})") from None
    end = os.pread(file, tarfile.BLOCKSIZE, tar.offset)
    if len(end) < tarfile.BLOCKSIZE and (needs_end or any(end)):
        raise ValueError(_CUT_SHORT)
    if any(end):
        raise ValueError(f"the tar is cut short or damaged at byte {tar.offset}")


def index(archive: Path) -> dict[str, tuple[int, int]]:
    """The offset and size of each file, or nothing once the archive is too deep or too long to be an image's."""
    files, links = {}, {}
    with opened(archive) as tar:
        for count, member in enumerate(members(tar, needs_end=True)):
            name = posixpath.normpath(member.name)
            if name.count("/") > 2 or count > _MAX_IMAGE_MEMBERS:
                return {}
            if member.isreg():
                files[name] = (member.offset_data, member.size)
            elif member.issym() or member.islnk():  # as `docker save` writes a layer that is repeated
                folder = posixpath.dirname(name) if member.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(folder, member.linkname))
    return files | {name: files[target] for name, target in links.items() if target in files}
