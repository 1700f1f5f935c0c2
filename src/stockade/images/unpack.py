"""Turns archives into layers, and layers back into tars. Each step has a jail of its own, and root hashes between them.

So a layer's diff id is what the warden found, and a layer that subverts its jail can spoil no disk but its own.
"""

import asyncio
import contextlib
import errno
import hashlib
import os
from collections.abc import AsyncIterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import NonNegativeInt, RootModel

from stockade.errors import InputError
from stockade.images import reader_jail
from stockade.images.archive import Archive, Extent
from stockade.images.jailed.compression import MAGIC_NUMBERS
from stockade.images.reader_jail import JailResources, UnreadableError
from stockade.images.store import Layer
from stockade.spec.cell.manifests import MAX_DOCUMENT_BYTES, read_document
from stockade.spec.quantities import show_size

_NO_ROOM = (errno.EFBIG, errno.ENOSPC, errno.EDQUOT)


class _Index(RootModel[dict[str, tuple[NonNegativeInt, NonNegativeInt]]]):
    """Where each file of an archive lies."""


class _Names(RootModel[frozenset[str]]):
    pass


@dataclass(frozen=True)
class Unpacked:
    layers: tuple[Layer, ...]
    disks: tuple[Path, ...]  # of the layers that are new, for `Store.add`
    docker_config: dict[str, Any]
    verified: tuple[str, ...] = ()  # the digests of the manifests that this content was checked against


async def unpack(
    resources: JailResources,
    chunks: AsyncIterable[bytes],
    origin: str,
    disk_bytes: int,
    *,
    is_tree: bool = False,
    known: Mapping[str, Layer] | None = None,
) -> Unpacked:
    """A layer whose diff id is `known` is not read, and the archive need not hold it."""
    layers, disks = dict(known or {}), []
    with _explained(origin, disk_bytes):
        archive = await _receive(resources, chunks, disk_bytes)
        image = None
        if not is_tree:
            listing = await reader_jail.run(resources, ["index"], [archive], MAX_DOCUMENT_BYTES)
            image = Archive(archive, read_document(_Index, listing.read_bytes(), origin).root, origin).image()
        if image is None:
            layer, disk = await _to_disk(resources, archive, await _diff_id(archive), disk_bytes, "tree")
            return Unpacked((layer,), (disk,), {})
        room = disk_bytes
        for number, (diff_id, extent) in enumerate(image.layers, 1):
            if diff_id in layers:
                continue
            if not extent or not extent[1]:
                raise InputError(
                    f"{origin} lacks its layer {number}, {diff_id}, and none of your images has it.",
                    "Pull or save the image again.",
                )
            tar = await _extract(resources, archive, extent, room)
            if await _diff_id(tar) != diff_id:
                raise InputError(f"{origin}: layer {number} does not match its digest.", "Pull or save it again.")
            layers[diff_id], disk = await _to_disk(resources, tar, diff_id, room, "layer")
            disks.append(disk)
            room -= disk.stat().st_size
        archive.unlink()
    ordered = tuple(layers[diff_id] for diff_id, _ in image.layers)
    return Unpacked(ordered, tuple(disks), image.docker_config, image.manifests)


async def unpack_layer(
    resources: JailResources, chunks: AsyncIterable[bytes], origin: str, disk_bytes: int
) -> tuple[Layer, Path]:
    """One OCI layer's tar, compressed or not."""
    with _explained(origin, disk_bytes):
        tar = await _receive(resources, chunks, disk_bytes)
        return await _to_disk(resources, tar, await _diff_id(tar), disk_bytes, "layer")


@dataclass(frozen=True)
class WaitingJail:
    """A jail for one layer's plain tar. Starting takes longer than a small layer does, so it can be done ahead."""

    tar: Path
    process: asyncio.subprocess.Process
    output: Path
    disk_bytes: int

    @classmethod
    async def start(cls, resources: JailResources, disk_bytes: int) -> Self:
        tar = reader_jail.new_file(resources)
        return cls(tar, *await reader_jail.start(resources, ["to-disk", "layer"], [tar], disk_bytes), disk_bytes)

    async def unpack(self, chunks: AsyncIterable[bytes], origin: str) -> tuple[Layer, Path]:
        with _explained(origin, self.disk_bytes):
            await _write(self.tar, chunks, self.disk_bytes)
            diff_id = await _diff_id(self.tar)
            return await _as_layer(await reader_jail.finish(self.process, self.output), self.tar, diff_id)

    def dismiss(self) -> None:
        """An unused jail then finds no tar, and ends."""
        assert self.process.stdin
        self.process.stdin.close()


async def export_layer(resources: JailResources, disk: Path) -> Path:
    """A stored disk as an OCI layer's plain tar. It is the same every time, but does not hash to the diff id."""
    limit = 64 * disk.stat().st_size + (1 << 20)  # a header is many times the size of an inode
    with _explained(f"The stored layer {disk.name}", limit):
        return await reader_jail.run(resources, ["to-tar"], [disk], limit)


async def names_in(
    resources: JailResources, disks: Sequence[Path], folders: Sequence[str], origin: str
) -> frozenset[str]:
    """The names of the files in these folders of an image."""
    with _explained(origin, 2 * MAX_DOCUMENT_BYTES):
        listing = await reader_jail.run(resources, ["names", *folders], disks, 2 * MAX_DOCUMENT_BYTES)
    return read_document(_Names, listing.read_bytes(), origin).root


async def _receive(resources: JailResources, chunks: AsyncIterable[bytes], disk_bytes: int) -> Path:
    """The stream as a file, without any compression round the whole of it."""
    path = reader_jail.new_file(resources)
    size = await _write(path, chunks, disk_bytes)
    with path.open("rb") as file:
        if not file.read(16).startswith(MAGIC_NUMBERS):
            return path
    plain = await _extract(resources, path, (0, size), disk_bytes)
    path.unlink()
    return plain


async def _write(path: Path, chunks: AsyncIterable[bytes], disk_bytes: int) -> int:
    with path.open("wb") as file:
        async for chunk in chunks:
            if file.tell() + len(chunk) > disk_bytes:
                raise OSError(errno.EFBIG, "")
            await asyncio.to_thread(file.write, chunk)
        return file.tell()


async def _extract(resources: JailResources, archive: Path, extent: Extent, room: int) -> Path:
    return await reader_jail.run(resources, ["extract", *map(str, extent)], [archive], room)


async def _to_disk(resources: JailResources, tar: Path, diff_id: str, room: int, kind: str) -> tuple[Layer, Path]:
    return await _as_layer(await reader_jail.run(resources, ["to-disk", kind], [tar], room), tar, diff_id)


async def _as_layer(disk: Path, tar: Path, diff_id: str) -> tuple[Layer, Path]:
    await asyncio.to_thread(tar.unlink)
    layer = Layer(diff_id=diff_id, disk_sha256=await asyncio.to_thread(_sha256, disk, sync=True))
    return layer, disk.rename(disk.with_name(layer.file_name))


async def _diff_id(tar: Path) -> str:
    return f"sha256:{await asyncio.to_thread(_sha256, tar)}"


def _sha256(path: Path, *, sync: bool = False) -> str:
    with path.open("rb") as file:
        if sync:
            os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _explained(origin: str, disk_bytes: int) -> Iterator[None]:
    no_room = InputError(
        f"{origin} does not unpack within {show_size(disk_bytes)}.",
        "Raise `build.budgets.disk` in the policy, and check that the host's disk has room.",
    )
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise no_room from None
        raise
    except UnreadableError as error:
        if any(os.strerror(code) in str(error) for code in _NO_ROOM):
            raise no_room from None
        detail = "\n".join(str(error).splitlines()[-4:])
        if "whose owner is above" in detail:
            raise InputError(f"{origin} has {detail}.", "Give it a lower user id.") from None
        raise InputError(
            f"{origin} could not be unpacked:\n{detail}",
            "Give a whole root directory, a tar of one, or an OCI or Docker archive that holds one image.",
        ) from None
