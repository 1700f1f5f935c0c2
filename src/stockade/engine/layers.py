"""The read-only layers of a cell's images. Each is mounted once, however many services have it."""

import fcntl
import os
import struct
import threading
from array import array
from collections.abc import Sequence
from pathlib import Path

from stockade.engine import linux

_BLKPG, _ADD_PARTITION = 0x1269, 1


class Layers:
    """Their paths are short, since all of an image's must fit in the one page that holds a mount's options."""

    def __init__(self, workspace: Path, devices: Sequence[str], packs: dict[str, list[int]]) -> None:
        self._plain, self._shifted, self._empty = (workspace / name for name in ("layer", "shifted", "empty"))
        self._shifting = threading.Lock()
        for folder in (self._plain, self._shifted, self._empty):
            folder.mkdir()
        for device, sizes in packs.items():
            _partition(device, sizes)
        for number, device in enumerate(devices):
            (target := self._plain / str(number)).mkdir()
            linux.mount(device, target, "erofs", linux.MS_RDONLY | linux.MS_NODEV)

    def show(self, image: Sequence[int], target: Path) -> None:
        """Mount an image, which is its layers' numbers from the bottom up, read-only and with its own ids."""
        if image:
            # Without a writable layer, overlayfs wants at least two.
            options = f"lowerdir={self.stack(image, None)}:{self._empty}"
            linux.mount("overlay", target, "overlay", linux.MS_RDONLY | linux.MS_NODEV, options)
        else:
            linux.mount(self._empty, target, flags=linux.MS_BIND)

    def stack(self, image: Sequence[int], user_namespace: int | None) -> str:
        """overlayfs's `lowerdir`. All the user namespaces of a cell map the same ids, so any of them will do."""
        folder = self._plain if user_namespace is None else self._shifted
        with self._shifting:
            for name in map(str, image):
                if user_namespace is not None and not (folder / name).exists():
                    (folder / name).mkdir()
                    linux.bind_with_ids(self._plain / name, folder / name, user_namespace)
        return ":".join(f"{folder}/{number}" for number in reversed(image)) or str(self._empty)


def _partition(device: str, sizes: Sequence[int]) -> None:
    descriptor, start = os.open(device, os.O_RDONLY), 0
    try:
        for number, size in enumerate(sizes, 1):
            extent = array("B", struct.pack("qqi132x", start, size, number))  # struct blkpg_partition
            fcntl.ioctl(
                descriptor, _BLKPG, struct.pack("iiiP", _ADD_PARTITION, 0, len(extent), extent.buffer_info()[0])
            )
            start += size
    finally:
        os.close(descriptor)
