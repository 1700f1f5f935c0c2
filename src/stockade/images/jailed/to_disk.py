"""Turns one layer's tar into an EROFS disk that overlayfs can stack.

The tar is first applied to an empty tree, as Docker's overlay2 does. mkfs.erofs then gets that tree as a plain tar in
sorted order, so the same files always give the same disk, and no layer can set one of overlayfs's own attributes.
"""

import contextlib
import errno
import os
import resource
import shutil
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from stockade.images.jailed.tars import members, opened

WHITEOUT, OPAQUE, XATTR = ".wh.", ".wh..wh..opq", "SCHILY.xattr."
_KEPT_XATTRS = tuple(XATTR + start for start in ("user.", "security.capability", "system.posix_acl_"))
_MAX_ID, _MAX_NAME_BYTES, _MAX_PATH_BYTES, _MAX_LINKS = (1 << 31) - 2, 255, 4000, 40
# With these options it writes each file as it arrives, and needs no room but the disk itself.
_MKFS = ("mkfs.erofs", "--quiet", "--tar=f", "--aufs", "--sort=none", "-Enoinline_data", "-b4096", "-Uclear")


class _Node:
    __slots__ = ("children", "member", "written_as")

    def __init__(self, member: tarfile.TarInfo) -> None:
        self.member = member
        self.children: dict[str, _Node] = {}
        self.written_as = ""


def _implied_folder() -> _Node:
    member = tarfile.TarInfo()
    member.type, member.mode = tarfile.DIRTYPE, 0o755
    return _Node(member)


def to_disk(archive: Path, disk: Path, *, needs_end: bool) -> None:
    root = _implied_folder()
    with opened(archive) as tar:
        room = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        for member in members(tar, needs_end=needs_end):
            if (room := room - member.size) < 0:  # a sparse file can be any size
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
            _apply(root, member)
        if needs_end and not root.children:
            raise ValueError("the archive is empty")
        with open("/tmp/complaint", "w+", errors="replace") as complaint:
            # SIGXFSZ stays ignored, since it tries a file of 2 TB before it does without one.
            mkfs = subprocess.Popen(
                [*_MKFS, disk],
                stdin=subprocess.PIPE,
                stdout=complaint,
                stderr=complaint,
                env=os.environ | {"SOURCE_DATE_EPOCH": "4102444800"},
                restore_signals=False,
                bufsize=1 << 20,
            )
            assert mkfs.stdin
            with contextlib.suppress(BrokenPipeError), mkfs.stdin:
                _write(tar, root, mkfs.stdin)
            mkfs.wait()
            complaint.seek(0)
            # It reports a write that failed, but may still exit with 0.
            if (said := complaint.read(2000).strip()) or mkfs.returncode:
                raise ValueError(f"mkfs.erofs failed: {said}")


def _apply(root: _Node, member: tarfile.TarInfo) -> None:
    *folders, name = _parts(member.name) or [""]
    is_bookkeeping = any(part.startswith(WHITEOUT) for part in folders) or (name[:8] == ".wh..wh." and name != OPAQUE)
    if not name or is_bookkeeping or member.ischr() or member.isblk():  # a cell has its own /dev
        return
    if not (0 <= member.uid <= _MAX_ID and 0 <= member.gid <= _MAX_ID):
        raise ValueError(f"the file {member.name!r:.200}, whose owner is above {_MAX_ID}")
    if "\0" in member.name + member.linkname or len(os.fsencode(member.linkname)) > _MAX_PATH_BYTES:
        raise ValueError(f"{member.name!r:.200} has a name or a target that no file can have")
    siblings = _folder(root, folders).children
    if name.startswith(WHITEOUT):
        if name.removeprefix(WHITEOUT) not in ("", ".", ".."):
            siblings[name] = _Node(tarfile.TarInfo())
    elif member.islnk():
        *folders, last = _parts(member.linkname) or [""]
        target = _folder(root, folders).children.get(last)
        if target is None or target.member.isdir():
            raise ValueError(f"{member.name!r:.200} is a hard link to {member.linkname!r:.200}, which its layer lacks")
        siblings[name] = target
    elif member.isdir() and name in siblings and siblings[name].member.isdir():
        siblings[name].member = member
    elif member.isreg() or member.isdir() or member.issym() or member.isfifo():
        siblings[name] = _Node(member)


def _parts(path: str) -> list[str]:
    return [part for part in os.path.normpath("/" + path).split("/") if part]


def _folder(root: _Node, parts: list[str]) -> _Node:
    """Makes what is missing. The layer's own links are followed, and never lead above its root."""
    trail, waiting, links = [root], parts[::-1], 0
    while waiting:
        if (part := waiting.pop()) == "..":
            trail = trail[:-1] or [root]
        elif part not in ("", "."):
            node = trail[-1].children.get(part) or trail[-1].children.setdefault(part, _implied_folder())
            if node.member.isdir():
                trail.append(node)
            elif node.member.issym() and (links := links + 1) <= _MAX_LINKS:
                waiting += node.member.linkname.split("/")[::-1]
                trail = [root] if node.member.linkname.startswith("/") else trail
            else:
                raise ValueError(f"{'/'.join(parts)!r:.200} holds files, but is not a folder")
    return trail[-1]


def _walk(root: _Node) -> Iterator[tuple[str, _Node]]:
    waiting = [(".", root)]
    while waiting:
        path, node = waiting.pop()
        yield path, node
        children = node.children
        for name in [name for name in children if WHITEOUT + name in children]:
            # A whiteout hides only what lies below its layer.
            marker = children.pop(WHITEOUT + name)
            if children[name].member.isdir():
                children[name].children[OPAQUE] = marker
        for name in sorted(children, reverse=True):
            if len(os.fsencode(name.removeprefix(WHITEOUT))) > _MAX_NAME_BYTES:
                raise ValueError(f"the name {name!r:.100} is longer than {_MAX_NAME_BYTES} bytes")
            if len(os.fsencode(whole := f"{path}/{name}")) > _MAX_PATH_BYTES:
                raise ValueError(f"the path {whole!r:.100} is longer than {_MAX_PATH_BYTES} bytes")
            waiting.append((whole, children[name]))


def _write(tar: tarfile.TarFile, root: _Node, output: IO[bytes]) -> None:
    for path, node in _walk(root):
        given, header = node.member, tarfile.TarInfo(path)
        if node.written_as:
            header.type, header.linkname = tarfile.LNKTYPE, node.written_as
        else:
            node.written_as = path
            header.type, header.size = (tarfile.REGTYPE, given.size) if given.isreg() else (given.type, 0)
            header.mode = 0o777 if given.issym() else given.mode & 0o7777
            header.uid, header.gid = given.uid, given.gid
            header.mtime, header.linkname = min(max(int(given.mtime), 0), 1 << 32), given.linkname
            header.pax_headers = dict(sorted(x for x in given.pax_headers.items() if x[0].startswith(_KEPT_XATTRS)))
        output.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        if header.size and (content := tar.extractfile(given)):
            shutil.copyfileobj(content, output, 1 << 20)
            output.write(bytes(-header.size % tarfile.BLOCKSIZE))
    output.write(bytes(2 * tarfile.BLOCKSIZE))
