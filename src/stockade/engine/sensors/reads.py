"""The `reads` sensor: marks on the canaries and forbidden files themselves, in the kernel below the runtime.

A mark follows the file through links and renames. It waits for a read, not an open, because gVisor opens every file
that a program merely looks up.
"""

import contextlib
import functools
import glob
import os
import posixpath
from typing import NamedTuple

from stockade.engine.linux import chrooted, open_inside
from stockade.engine.sensors import fanotify
from stockade.engine.sensors.kernel import pids_of
from stockade.engine.sensors.report import Report, named_by, text
from stockade.engine.sensors.tree import Tree

MAX_MARKS = 4096  # for each service
_FOLDER = fanotify.ACCESS | fanotify.ON_DIRECTORY | fanotify.ON_CHILDREN


class _Place(NamedTuple):
    tree: Tree
    path: str


class Reads:
    def __init__(self, report: Report, account: int) -> None:
        self._report = report
        self._group = fanotify.Group(0, account)
        self._places: dict[tuple[int, int], _Place] = {}
        self._folders: dict[str, list[_Place]] = {}  # by their last name
        self.under_runc: set[str] = set()  # elsewhere the reader is gVisor, whose pid says nothing

    def follow(self, tree: Tree) -> None:
        limit = len(self._places) + MAX_MARKS
        patterns = [*self._report.canaries, *self._report.forbidden.patterns]
        for target, directory in tree.parts.items():
            if target in self._report.forbidden:
                inside = [*(tree.locate(path)[2] for path in self._report.canaries), "/"]
            else:
                inside = [inner for mount, _, inner in map(tree.locate, patterns) if mount == target]
            if directory and inside:
                chrooted(directory, functools.partial(self._mark_all, tree, target, inside, limit))
        if len(self._places) >= limit:
            reason = f"the forbidden paths hold over {MAX_MARKS} folders, and the rest are watched only by name"
            self._report.add("sensor.lost", "reads", tree.service, reason=reason)

    def _mark_all(self, tree: Tree, target: str, patterns: list[str], limit: int) -> None:
        for pattern in patterns:
            for found in [pattern] if os.path.exists(pattern) else glob.iglob(pattern, include_hidden=True):
                inside = (folder for folder, _, _ in os.walk(found)) if os.path.isdir(found) else [found]
                for inner in inside:
                    if len(self._places) >= limit:
                        return
                    with contextlib.suppress(FileNotFoundError):  # a link to nothing
                        self._mark(_Place(tree, posixpath.normpath(posixpath.join(target, inner[1:]))), inner)

    def _mark(self, place: _Place, inner: str) -> None:
        is_folder = os.path.isdir(inner)
        self._group.mark(inner, _FOLDER if is_folder else fanotify.ACCESS)
        self._places.setdefault(_identity(os.stat(inner)), place)
        if is_folder:
            name = posixpath.basename(os.path.realpath(inner)) or posixpath.basename(place.path)
            self._folders.setdefault(name, []).append(place)

    def fileno(self) -> int:
        return self._group.fd

    def close(self) -> None:
        self._group.close()

    def drain(self) -> None:
        # Each notice arrives as an open descriptor, so few are taken at once.
        for notice in self._group.notices(bytes_at_once=2048, reads=16):
            if notice.fd < 0:
                self._report.dropped("reads", None, fanotify.OVERFLOWED)
                continue
            try:
                if notice.pid != os.getpid():
                    self._read(notice)
            finally:
                os.close(notice.fd)

    def _read(self, notice: fanotify.Notice) -> None:
        identity = _identity(os.fstat(notice.fd))
        place = self._places.get(identity) or self._child(notice.fd, identity)
        if place is None:
            self._report.dropped("reads", None, "a file was read in a forbidden folder that has been renamed")
            return
        service, path, pid = place.tree.service, text(os.fsencode(place.path)), None
        if service in self.under_runc:
            with contextlib.suppress(OSError, IndexError):  # it has ended
                pid = pids_of(notice.pid)[1]
        if path in self._report.canaries:
            self._report.touched("canary.read", "reads", service, path, named=False, pid=pid)
        if path in self._report.forbidden:
            self._report.touched("file.open", "reads", service, path, named=False, pid=pid, write=False, allowed=True)

    def _child(self, fd: int, identity: tuple[int, int]) -> _Place | None:
        """A file in a marked folder. Its path is as the runtime mounted it, so only the last two names are of use."""
        try:
            folder, name = posixpath.split(named_by(fd))
        except OSError:
            return None
        places = [
            _Place(tree, posixpath.join(path, name)) for tree, path in self._folders.get(posixpath.basename(folder), [])
        ]
        return next((place for place in places if _identity_at(place) == identity), places[0] if places else None)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _identity_at(place: _Place) -> tuple[int, int] | None:
    _, directory, inner = place.tree.locate(place.path)
    try:
        fd = open_inside(directory, inner, os.O_PATH) if directory else None
    except OSError:
        return None
    if fd is None:
        return None
    try:
        return _identity(os.fstat(fd))
    finally:
        os.close(fd)
