"""A new mount namespace starts with a copy of every mount of the host's, and a copy keeps its disk busy."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from stockade.engine import linux

_KEPT_WHOLE = ("/dev", "/etc", "/proc", "/sys")
_SYSTEM = ("/bin/sh", "/lib", "/lib64", "/tmp", "/usr/lib", "/usr/lib64")


def drop_unrelated(needed: Iterable[str]) -> None:
    """Unmount all that neither the system, nor Python, nor one of the `needed` paths lies on."""
    if b"stockade-cell" not in Path("/proc/1/cmdline").read_bytes():
        raise SystemExit("The engine runs only in the namespaces that the warden makes for it.")
    kept = {step for path in (*_KEPT_WHOLE, *_SYSTEM, *sys.path, __file__, *needed) for step in _steps(Path(path))}
    lines = Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]
    # Parents go first and take their children along, so that no path is followed into a dead network disk.
    for point in sorted(unescaped(line.split(b" ")[4]) for line in lines):
        if point not in kept and not any(map(point.is_relative_to, _KEPT_WHOLE)):
            with contextlib.suppress(OSError):  # it went with its parent
                linux.unmount(point)


def unescaped(field: bytes) -> Path:
    """A path as mountinfo writes it."""
    return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)))


def _steps(path: Path) -> Iterator[Path]:
    """All that the kernel passes on its way to `path`."""
    for step in (path, *path.parents):
        yield Path(os.path.realpath(step))
        if step.is_symlink() and step.exists():
            yield from _steps(step.parent.resolve() / os.readlink(step))
