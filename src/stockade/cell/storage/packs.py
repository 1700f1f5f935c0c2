"""Fits any number of layers into the few disks that a microVM takes.

The largest go as they are. The rest are copied end to end into packs, of which the guest makes partitions.
"""

import asyncio
import hashlib
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

from stockade.cell.allocation import Allocation
from stockade.cell.waiting import in_thread
from stockade.errors import HostError

MAX_PARTITIONS = 255  # Linux's limit for one disk
_KEPT_PACKS = 8
_packing: "weakref.WeakValueDictionary[Path, asyncio.Lock]" = weakref.WeakValueDictionary()


def group(layers: Sequence[Path], slots: int) -> list[list[Path]]:
    """The layers of each disk. A group of one is that layer's own file."""
    if len(layers) <= slots:
        return [[layer] for layer in layers]
    packs = -((slots - len(layers)) // (MAX_PARTITIONS - 1))
    by_size = sorted(layers, key=lambda layer: (-layer.stat().st_size, layer))
    small = by_size[slots - packs :]
    return [[layer] for layer in by_size[: slots - packs]] + [small[number::packs] for number in range(packs)]


async def disk_of(layers: Sequence[Path], allocation: Allocation) -> Path:
    """The latest packs are kept for the next cell. Each cell has a link of its own, so any may go at any time."""
    if len(layers) == 1:
        return layers[0]
    key = hashlib.sha256(" ".join(layer.name for layer in layers).encode()).hexdigest()
    kept, own = allocation.home.images / "packs" / key, allocation.directory / f"pack-{key}"
    async with _packing.setdefault(kept, asyncio.Lock()):
        try:
            os.link(kept, own)
            os.utime(own)
        except FileNotFoundError:
            await in_thread(lambda: _join(layers, own))
            kept.parent.mkdir(exist_ok=True)
            os.link(own, kept)
            for old in sorted(kept.parent.iterdir(), key=os.path.getmtime)[:-_KEPT_PACKS]:
                old.unlink()
    return own


def _join(layers: Sequence[Path], pack: Path) -> None:
    try:
        with pack.open("xb") as target:
            for layer in layers:
                with layer.open("rb") as source:
                    # On XFS and Btrfs this shares blocks, and copies nothing.
                    while os.copy_file_range(source.fileno(), target.fileno(), 1 << 30):
                        pass
            os.fchmod(target.fileno(), 0o444)
            os.fsync(target.fileno())
    except OSError as error:
        fix = "Make room on the host's disk, for instance with `stockade image prune`."
        raise HostError(f"A microVM's layers could not be packed: {error.strerror}.", fix) from None
