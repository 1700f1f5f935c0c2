"""A service's files as the engine reaches them: its root, and the volumes that will be mounted over it."""

import errno
import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from stockade.engine.host_mounts import unescaped
from stockade.engine.linux import chrooted


class Tree(NamedTuple):
    service: str
    id_base: int
    parts: Mapping[str, Path | None]  # by mount point, "/" included; None for a tmpfs, which the engine cannot reach

    def locate(self, path: str) -> tuple[str, Path | None, str]:
        """The mount point that holds a path, that mount's directory, and the path within it."""
        target = max((each for each in self.parts if f"{path}/".startswith(each.rstrip("/") + "/")), key=len)
        return target, self.parts[target], "/" + path.removeprefix(target).lstrip("/")

    def plant(self, path: str, content: bytes) -> None:
        target, directory, inner = self.locate(path)
        try:
            if directory is None:
                raise OSError(errno.EROFS, f"{target} is a tmpfs, which starts empty")
            chrooted(directory, lambda: _write(inner, content))
        except OSError as error:
            reason = "a file of the task's is already there" if error.errno == errno.EEXIST else error.strerror
            raise OSError(
                f"The canary {path} cannot be planted in {self.service}: {reason}. "
                "Choose another path, or watch this one with `forbidden.paths`."
            ) from None


def _write(path: str, content: bytes) -> None:
    """Whatever is made takes the owner of the folder that holds it, as though that user had saved it."""
    if os.path.isfile(path) and os.path.getsize(path) == len(content) and Path(path).read_bytes() == content:
        return  # in a volume that another service shares
    folder = posixpath.dirname(path)
    missing = []
    while not os.path.lexists(folder):
        missing.append(folder)
        folder = posixpath.dirname(folder)
    owner = os.stat(folder)
    for folder in reversed(missing):
        os.mkdir(folder)
        os.chmod(folder, 0o755)
        os.chown(folder, owner.st_uid, owner.st_gid)
    with open(path, "xb") as file:
        os.fchmod(file.fileno(), 0o644)
        os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
        file.write(content)


def layers(root: Path) -> tuple[Path, Path]:
    """The image, which the engine shows beside the overlay at `root`, and that overlay's writable directory."""
    for line in reversed(Path("/proc/self/mountinfo").read_bytes().splitlines()):
        fields = line.split(b" ")
        if fields[-3] == b"overlay" and unescaped(fields[4]) == root.resolve():
            options = dict(option.partition(b"=")[::2] for option in fields[-1].split(b","))
            return root.with_name("image"), unescaped(options[b"upperdir"])
    raise OSError(f"{root} is not an overlay")
