"""Both ends of an image's copy between two hosts. The same files always give the same disk, so each is checked."""

import asyncio
from collections.abc import AsyncIterator

from stockade.cell.build_allocation import within_budgets
from stockade.engine.framing import CHUNK_BYTES
from stockade.errors import HostError, InputError
from stockade.images.store import Record, Store
from stockade.images.unpack import export_layer, unpack_layer
from stockade.spec.digests import digest_of
from stockade.spec.policy.build import BuildBudgets, BuildPolicy
from stockade.spec.policy.policy import Policy
from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.copies import PIECE, DescribeOriginal, ExportLayer, ImportCopy, Original, Wanted
from stockade.wire.images import StoredImage
from stockade.wire.message import Done

# Never the original's own name: a build that is found by its name must be one that this host made.
COPIES = "stockade/copy"


@DescribeOriginal.handler
async def describe(warden: Warden, call: Call, asked: DescribeOriginal) -> Original:
    image = Store(warden.home, call.caller.uid).resolve(asked.reference)
    return Original(
        reference=image.reference,
        disks=[layer.disk_sha256 for layer in image.record.layers],
        docker_config=image.record.docker_config,
        substitutions=image.substitutions,
    )


@ExportLayer.handler
async def export(warden: Warden, call: Call, asked: ExportLayer) -> Done:
    store = Store(warden.home, call.caller.uid)
    image = store.resolve(asked.reference)
    if not (layer := next((each for each in image.record.layers if each.disk_sha256 == asked.disk), None)):
        raise InputError(f"The image {image.reference} changed while it was copied.", "Run again.")
    with store.holding(layers=[layer]):
        async with (
            warden.ledger.allocation(f"a layer of {image.reference}") as allocation,
            within_budgets(allocation, BuildBudgets(), f"Reading a layer of {image.reference}") as place,
        ):
            with (await export_layer(place, store.disk(layer))).open("rb") as tar:
                while chunk := await asyncio.to_thread(tar.read, 4 * CHUNK_BYTES):
                    await call.send(chunk)
    return Done()


@ImportCopy.handler
async def import_(warden: Warden, call: Call, asked: ImportCopy) -> StoredImage:
    store, original, what = Store(warden.home, call.caller.uid), asked.original, f"The copy of {asked.origin}"
    name = f"{COPIES}:{digest_of(original.as_json())[-40:]}"
    if image := store.find(name):
        call.ready(Wanted(disks=[]))
        return StoredImage(**image.describe())
    budgets = warden.limit(Policy(build=BuildPolicy(budgets=asked.budgets)))[0].build.budgets
    held = (layer for image in store.images() for layer in image.record.layers if store.disk(layer).exists())
    layers = {layer.disk_sha256: layer for layer in held}
    wanted = [disk for disk in dict.fromkeys(original.disks) if disk not in layers]
    with store.holding(layers=layers.values()):
        call.ready(Wanted(disks=wanted))
        async with warden.ledger.allocation(what) as allocation, within_budgets(allocation, budgets, what) as place:
            tars, disks, room = _Tars(call.body()), [], budgets.disk
            for disk in wanted:
                layers[disk], path = await unpack_layer(place, tars.next(), what, room)
                if layers[disk].disk_sha256 != disk:
                    fix = "See that every node has the same release and tools. If they do, distrust the first node."
                    raise HostError(f"{what} has a layer that is not the original's.", fix)
                disks.append(path)
                room -= path.stat().st_size
            record = Record(
                name=name,
                copy_of=original.reference,
                layers=tuple(layers[disk] for disk in original.disks),
                docker_config=original.docker_config,
                origin=asked.origin,
                substitutions=original.substitutions,
            )
            return StoredImage(**store.add(record, disks).describe())


class _Tars:
    def __init__(self, body: AsyncIterator[bytes]) -> None:
        self._body, self._unread = body, bytearray()

    async def next(self) -> AsyncIterator[bytes]:
        while left := PIECE.unpack(await self._take(PIECE.size))[0]:
            while left:
                yield (piece := await self._take(min(left, CHUNK_BYTES)))
                left -= len(piece)

    async def _take(self, length: int) -> bytes:
        while len(self._unread) < length:
            if not (chunk := await anext(self._body, b"")):
                raise InputError("The copy of an image was cut short.", "Run again.")
            self._unread += chunk
        taken = bytes(self._unread[:length])
        del self._unread[:length]
        return taken
