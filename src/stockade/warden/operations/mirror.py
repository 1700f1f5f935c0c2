"""Operations on package mirrors. The client fetches the packages; the warden gets their bytes and hashes."""

import asyncio
import contextlib
from pathlib import Path

from stockade.errors import InputError
from stockade.images.mirror import damage, read_manifest, receive
from stockade.spec.policy.mirror import mirrors_folder
from stockade.spec.records import read_each
from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.message import Done
from stockade.wire.mirrors import (
    Damage,
    ListMirrors,
    MayStockMirror,
    MirrorContents,
    MirrorRow,
    Mirrors,
    RemoveMirror,
    ShowMirror,
    StockMirror,
    VerifyMirror,
)


def _stocked(warden: Warden, name: str) -> Path:
    if not (folder := mirrors_folder(warden.home) / name).is_dir():
        raise InputError(f"No mirror is called `{name}`.", "See `stockade mirror list`.")
    return folder


def _check_unused(warden: Warden, name: str) -> None:
    for run_id, run in warden.runs.items():
        if run.policy.mirror and run.policy.mirror.name == name:
            raise InputError(f"Run {run_id} is using the mirror `{name}`.", "Let it end, or stock another name.")


@MayStockMirror.handler
async def may_stock(warden: Warden, call: Call, asked: MayStockMirror) -> Done:
    call.caller.require_root("stock a mirror")
    _check_unused(warden, asked.name)
    return Done()


@StockMirror.handler
async def stock(warden: Warden, call: Call, asked: StockMirror) -> Done:
    call.caller.require_root("stock a mirror")
    _check_unused(warden, asked.name)
    folder = mirrors_folder(warden.home) / asked.name
    async with warden.ledger.allocation(f"the mirror {asked.name}") as allocation:
        await receive(allocation.directory / "new", asked.manifest, call.body())
        _check_unused(warden, asked.name)
        folder.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            folder.rename(allocation.directory / "old")
        (allocation.directory / "new").rename(folder)
    return Done()


@ShowMirror.handler
async def show(warden: Warden, call: Call, asked: ShowMirror) -> MirrorContents:
    return MirrorContents(manifest=read_manifest(_stocked(warden, asked.name)))


@ListMirrors.handler
async def list_(warden: Warden, call: Call, asked: ListMirrors) -> Mirrors:
    manifests, unreadable = read_each(mirrors_folder(warden.home).glob("*"), read_manifest)
    rows = [
        MirrorRow(
            name=folder.name,
            stocked=manifest.stocked.isoformat(),
            packages=len(manifest.packages),
            size_bytes=sum(package.size_bytes for package in manifest.packages),
            scanners=manifest.scanners,
        )
        for folder, manifest in manifests.items()
    ]
    return Mirrors(mirrors=rows, unreadable=unreadable)


@VerifyMirror.handler
async def verify(warden: Warden, call: Call, asked: VerifyMirror) -> Damage:
    return Damage(problems=await asyncio.to_thread(damage, _stocked(warden, asked.name)))


@RemoveMirror.handler
async def remove(warden: Warden, call: Call, asked: RemoveMirror) -> Done:
    call.caller.require_root("remove a mirror")
    name = asked.name
    _check_unused(warden, name)
    async with warden.ledger.allocation(f"the mirror {name}") as allocation:
        _stocked(warden, name).rename(allocation.directory / "old")
    return Done()
