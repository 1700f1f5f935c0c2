"""Reads stored layers without mounting them: one as a tar again, or the names in some folders of a whole image."""

import os
import stat
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from stockade.images.jailed.erofs import Disk, Inode
from stockade.images.jailed.to_disk import OPAQUE, WHITEOUT, XATTR

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
_MAX_LINKS = 40


def _is_whiteout(inode: Inode) -> bool:
    return stat.S_ISCHR(inode.mode) and not inode.address


def _is_opaque(inode: Inode) -> bool:
    return inode.attributes().get("trusted.overlay.opaque") == b"y"


def _target(link: Inode) -> str:
    return os.fsdecode(b"".join(link.content()))


def to_tar(disk: Path, archive: Path) -> None:
    first_names: dict[int, str] = {}
    waiting = sorted(Disk(disk).root.children().items(), reverse=True)
    with archive.open("wb", buffering=1 << 20) as output:

        def write(header: tarfile.TarInfo) -> None:
            output.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))

        while waiting:
            path, inode = waiting.pop()
            if _is_whiteout(inode):
                folder, slash, name = path.rpartition("/")
                write(tarfile.TarInfo(folder + slash + WHITEOUT + name))
            elif stat.S_IFMT(inode.mode) in _TYPES:
                write(header := _header(path, inode, first_names.setdefault(inode.number, path)))
                if header.isreg():
                    output.writelines(inode.content())
                    output.write(bytes(-inode.size % tarfile.BLOCKSIZE))
                elif header.isdir():
                    if _is_opaque(inode):
                        write(tarfile.TarInfo(f"{path}/{OPAQUE}"))
                    waiting += sorted(((f"{path}/{name}", x) for name, x in inode.children().items()), reverse=True)
        output.write(bytes(2 * tarfile.BLOCKSIZE))


def _header(path: str, inode: Inode, first_name: str) -> tarfile.TarInfo:
    header = tarfile.TarInfo(path)
    header.mode, header.uid, header.gid, header.mtime = stat.S_IMODE(inode.mode), inode.uid, inode.gid, inode.mtime
    header.pax_headers = {
        XATTR + name: value.decode(errors="surrogateescape")
        for name, value in sorted(inode.attributes().items())
        if not name.startswith("trusted.")
    }
    if first_name != path:
        header.type, header.linkname = tarfile.LNKTYPE, first_name
        return header
    header.type = _TYPES[stat.S_IFMT(inode.mode)]
    header.size = inode.size if header.isreg() else 0
    header.linkname = _target(inode) if header.issym() else ""
    return header


def names_in(disks: Sequence[Path], folders: Iterable[str]) -> set[str]:
    """`disks` come bottom first, and are read as overlayfs would show them."""
    root = _merge([Disk(path).root for path in reversed(disks)])
    return {name for folder in folders for name in _listing(root, folder)}


def _merge(folders: list[Inode]) -> dict[str, list[Inode]]:
    """For each name in a folder of several layers, the inodes that make it up. Both are top first."""
    found: dict[str, list[Inode]] = {}
    settled = set()
    for folder in folders:
        for name, inode in folder.children().items():
            if name in settled:
                continue
            if stat.S_ISDIR(inode.mode) or not (name in found or _is_whiteout(inode)):
                found.setdefault(name, []).append(inode)
            if not stat.S_ISDIR(inode.mode) or _is_opaque(inode):
                settled.add(name)
    return found


def _listing(root: dict[str, list[Inode]], path: str) -> Iterable[str]:
    trail, waiting, links = [root], path.split("/")[::-1], 0
    while waiting:
        if (part := waiting.pop()) == "..":
            trail = trail[:-1] or [root]
        elif part not in ("", "."):
            inodes = trail[-1].get(part)
            if inodes and stat.S_ISDIR(inodes[0].mode):
                trail.append(_merge(inodes))
            elif inodes and stat.S_ISLNK(inodes[0].mode) and (links := links + 1) <= _MAX_LINKS:
                waiting += (target := _target(inodes[0])).split("/")[::-1]
                trail = [root] if target.startswith("/") else trail
            else:
                return ()
    return trail[-1]
