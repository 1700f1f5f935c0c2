"""Chooses which images to give up, and says how much of an image's room is its own."""

import time
from collections import Counter
from dataclasses import dataclass

from stockade.images.store import Image, Store, size_of
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.cell.image import canonical


@dataclass(frozen=True)
class Pruned:
    images: list[Image]
    freed_bytes: int
    kept_bytes: int


def own_sizes(images: list[Image]) -> list[int]:
    """For each image, the size of the layers that no different image has."""
    users = Counter(disk for disks in {image.digest: image.disks for image in images}.values() for disk in disks)
    return [size_of(disk for disk in image.disks if users[disk] == 1) for image in images]


def prune(store: Store, unused_for_s: float | None, keep_bytes: int | None, *, dry_run: bool) -> Pruned:
    """Remove the user's images, least lately used first. Root's prune covers every user's.

    What a cell is using stays. So do the default image and the targets of aliases, which no pull may bring back.
    """
    stores = {owner: Store(store.home, owner) for owner in {store.owner, *store.owners()}}
    images = [image for owner, each in stores.items() for image in each.images() if image.owner == owner]
    users = Counter(disk for image in images for disk in image.disks)
    mine = [image for image in images if store.owner in (0, image.owner)]
    # A member is measured by the layers that only their own names keep.
    counted = users.keys() - {disk for image in images if store.owner not in (0, image.owner) for disk in image.disks}
    kept = before = size_of(counted)
    needed = set()
    for each in stores.values():
        for target in (canonical(DEFAULT_IMAGE), *each.aliases().values()):
            needed |= {(each.owner, target), (0, target)}

    chosen = []
    for image in sorted(mine, key=store.last_used):
        if store.is_in_use(image) or needed & {(image.owner, image.reference), (image.owner, image.digest)}:
            continue
        is_old = unused_for_s is not None and time.time() - store.last_used(image) > unused_for_s
        if is_old or (keep_bytes is not None and kept > keep_bytes):
            chosen.append(image)
            users.subtract(image.disks)
            kept -= size_of(disk for disk in image.disks if not users[disk] and disk in counted)
    if dry_run:
        return Pruned(chosen, before - kept, kept)
    for image in chosen:
        stores[image.owner].forget([image.reference])
    return Pruned(chosen, store.sweep() + store.drop_packs(), kept)
