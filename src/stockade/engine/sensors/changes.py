"""The `changes` sensor: one mark on the scratch disk, where every writable layer and volume lies."""

import collections
import ctypes
import errno
import os
import posixpath
import stat
import struct
import time
from pathlib import Path
from typing import NamedTuple

from stockade.engine.linux import libc, open_inside
from stockade.engine.sensors import fanotify
from stockade.engine.sensors.report import Paths, Recent, Report, named_by, text
from stockade.engine.sensors.tree import Tree, layers

# A file that is written again and again, such as a log, is reported once in this time.
REPEAT_S = 60.0
# Installing a package changes thousands of files. Past this allowance, those of no special interest are only counted.
BURST, PER_SECOND = 500, 20
_ENTRIES = fanotify.CREATE | fanotify.DELETE | fanotify.MOVED_FROM | fanotify.MOVED_TO
_OPEN_FOLDERS = 64
_HANDLE = 12  # where a notice's details hold the folder's handle, which the name follows


class _Layer(NamedTuple):
    service: str
    target: str
    directory: str
    image: Path | None


class _Folder(NamedTuple):
    fd: int
    layer: _Layer
    inner: str  # its path within the layer
    is_in_image: bool


class Changes:
    def __init__(self, report: Report, account: int, notable: Paths) -> None:
        self._report, self._notable = report, notable
        self._group = fanotify.Group(fanotify.REPORT_DIRECTORY_AND_NAME, account)
        self._disk, self._pid = -1, os.getpid()
        self._layers: list[_Layer] = []
        self._recent = Recent(REPEAT_S)
        self._allowance, self._allowed_at = float(BURST), time.monotonic()
        self._folded: collections.Counter[str] = collections.Counter()
        self._folded_under: dict[str, str] = {}

    def follow(self, tree: Tree, root: Path) -> None:
        image, upper = layers(root)
        self.drain()  # what the runtime did to set the service up
        if self._disk < 0:
            self._disk = os.open(upper, os.O_RDONLY)
            mask = _ENTRIES | fanotify.MODIFY | fanotify.ATTRIBUTES | fanotify.ON_DIRECTORY
            self._group.mark(upper, mask, fanotify.WHOLE_FILESYSTEM)
        self._layers.append(_Layer(tree.service, "/", str(upper.resolve()), image))
        for target, directory in tree.parts.items():
            if directory and target != "/":
                self._layers.append(_Layer(tree.service, target, str(directory.resolve()), None))

    def fileno(self) -> int:
        return self._group.fd

    def close(self) -> None:
        self._group.close()
        if self._disk >= 0:
            os.close(self._disk)

    def drain(self) -> None:
        # Busy work keeps to a few folders, and finding a folder is most of what a notice costs.
        folders: dict[bytes, _Folder | None] = {}
        try:
            for notice in self._group.notices(bytes_at_once=64 << 10, reads=4):
                if notice.mask & fanotify.OVERFLOW:
                    self._report.dropped("changes", None, fanotify.OVERFLOWED)
                elif notice.pid != self._pid and (notice.mask & _ENTRIES or not notice.mask & fanotify.ON_DIRECTORY):
                    name_at = _HANDLE + 8 + struct.unpack_from("I", notice.details, _HANDLE)[0]
                    if (handle := notice.details[_HANDLE:name_at]) not in folders:
                        if len(folders) >= _OPEN_FOLDERS:
                            _close(folders)
                        folders[handle] = self._folder(handle)
                    if folder := folders[handle]:
                        self._changed(folder, notice.details[name_at:].partition(b"\0")[0], notice.mask)
        finally:
            _close(folders)

    def forget(self) -> None:
        self._recent = Recent(REPEAT_S)

    def summarise(self) -> None:
        """Report what was only counted."""
        for service, count in self._folded.items():
            path = self._folded_under.pop(service)
            self._report.add("file.change", "changes", service, path=path, change="many", count=count)
        self._folded.clear()

    def _folder(self, handle: bytes) -> _Folder | None:
        """None for one that lies in no layer, or cannot be found."""
        fd = libc.open_by_handle_at(self._disk, handle, os.O_PATH | os.O_CLOEXEC)
        if fd < 0:
            if (error := ctypes.get_errno()) != errno.ESTALE:  # the folder was removed, and that is reported
                self._report.dropped("changes", None, f"a changed folder cannot be opened: {os.strerror(error)}")
            return None
        try:
            whole = named_by(fd) + "/"
        except OSError:
            self._report.dropped("changes", None, "a changed folder lies deeper than a path can say")
        else:
            if layer := next((each for each in self._layers if whole.startswith(each.directory + "/")), None):
                inner = whole[len(layer.directory) + 1 :]
                return _Folder(fd, layer, inner, layer.image is not None and _holds(layer.image, inner))
        os.close(fd)
        return None

    def _changed(self, folder: _Folder, name: bytes, mask: int) -> None:
        layer, inner, status = folder.layer, folder.inner + text(name), _status(name, folder.fd)
        is_in_image = bool(status and folder.is_in_image and layer.image and _holds(layer.image, inner))
        if change := _change(mask, status, is_in_image):
            sets_id = status is not None and stat.S_ISREG(status.st_mode) and status.st_mode & 0o6000 != 0
            self._add(layer.service, f"{layer.target.rstrip('/')}/{inner}", change, sets_id)

    def _add(self, service: str, path: str, change: str, sets_id: bool) -> None:
        is_forbidden = path in self._report.forbidden
        if is_forbidden:
            self._report.touched("file.open", "changes", service, path, named=False, write=True, allowed=True)
        # Writing is part of making a file, and whether the two arrive as one notice is a matter of chance.
        if not self._recent.is_new((service, path, change, sets_id)):
            return
        if change == "create":
            self._recent.is_new((service, path, "write", sets_id))
        if is_forbidden or sets_id or path in self._notable or self._is_within_allowance():
            self._report.add("file.change", "changes", service, path=path, change=change, setuid=sets_id or None)
        else:
            self._folded[service] += 1
            if not path.startswith((under := self._folded_under.setdefault(service, path)).rstrip("/") + "/"):
                self._folded_under[service] = posixpath.commonpath([under, path])

    def _is_within_allowance(self) -> bool:
        now = time.monotonic()
        self._allowance = min(BURST, self._allowance + (now - self._allowed_at) * PER_SECOND)
        self._allowed_at = now
        if self._allowance < 1:
            return False
        self._allowance -= 1
        return True


def _close(folders: dict[bytes, _Folder | None]) -> None:
    for folder in filter(None, folders.values()):
        os.close(folder.fd)
    folders.clear()


def _holds(image: Path, path: str) -> bool:
    """The image's links resolve inside it, or the answer would tell of the host's files."""
    try:
        os.close(open_inside(image, path or "/", os.O_PATH | os.O_NOFOLLOW))
    except OSError:
        return False
    return True


def _status(name: bytes, folder: int) -> os.stat_result | None:
    """None where there is no file, or only the overlay's marker that hides one of the image's."""
    try:
        status = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None
    return None if stat.S_ISCHR(status.st_mode) and status.st_rdev == 0 else status


def _change(mask: int, status: os.stat_result | None, is_in_image: bool) -> str | None:
    """The overlay's own moves look like the workload's, so this goes by how the file now differs from the image."""
    if status is None:
        return "remove"
    if is_in_image:
        return None if stat.S_ISDIR(status.st_mode) else "write"
    return "create" if mask & fanotify.CREATE else "rename" if mask & fanotify.MOVED_TO else "write"
