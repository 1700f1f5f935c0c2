"""Operations on package mirrors. The client fetches the packages; the warden gets their bytes and hashes."""

import asyncio
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from stockade.engine.framing import Message
from stockade.errors import InputError
from stockade.images.mirror import damage, read_manifest, receive
from stockade.spec.document import Frozen
from stockade.spec.mirror_manifest import Manifest
from stockade.spec.policy.mirror import MirrorName, mirrors_folder
from stockade.spec.records import read_each
from stockade.warden.call import Call

if TYPE_CHECKING:
    from stockade.warden.warden import Warden


class _Named(Frozen):
    name: MirrorName


class _Stock(_Named):
    manifest: Manifest


def _stocked(warden: "Warden", name: str) -> Path:
    if not (folder := mirrors_folder(warden.home) / name).is_dir():
        raise InputError(f"No mirror is called `{name}`.", "See `stockade mirror list`.")
    return folder


def _check_unused(warden: "Warden", name: str) -> None:
    for run_id, run in warden.runs.items():
        if run.policy.mirror and run.policy.mirror.name == name:
            raise InputError(f"Run {run_id} is using the mirror `{name}`.", "Let it end, or stock another name.")


async def may_stock(warden: "Warden", call: Call) -> Message:
    """So that a refusal comes before the downloads."""
    call.require_root("stock a mirror")
    _check_unused(warden, call.parse(_Named).name)
    return {}


async def stock(warden: "Warden", call: Call) -> Message:
    call.require_root("stock a mirror")
    asked = call.parse(_Stock)
    _check_unused(warden, asked.name)
    folder = mirrors_folder(warden.home) / asked.name
    async with warden.ledger.allocation(f"the mirror {asked.name}") as allocation:
        await receive(allocation.directory / "new", asked.manifest, call.body())
        _check_unused(warden, asked.name)
        folder.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            folder.rename(allocation.directory / "old")
        (allocation.directory / "new").rename(folder)
    return {}


async def show(warden: "Warden", call: Call) -> Message:
    return read_manifest(_stocked(warden, call.parse(_Named).name)).model_dump(mode="json")


async def list_(warden: "Warden", call: Call) -> Message:
    manifests, unreadable = read_each(mirrors_folder(warden.home).glob("*"), read_manifest)
    return {
        "mirrors": [
            {
                "name": folder.name,
                "stocked": manifest.stocked.isoformat(),
                "packages": len(manifest.packages),
                "size_bytes": sum(package.size_bytes for package in manifest.packages),
                "scanners": manifest.scanners,
            }
            for folder, manifest in manifests.items()
        ],
        "unreadable": unreadable,
    }


async def verify(warden: "Warden", call: Call) -> Message:
    return {"problems": await asyncio.to_thread(damage, _stocked(warden, call.parse(_Named).name))}


async def remove(warden: "Warden", call: Call) -> Message:
    call.require_root("remove a mirror")
    name = call.parse(_Named).name
    _check_unused(warden, name)
    async with warden.ledger.allocation(f"the mirror {name}") as allocation:
        _stocked(warden, name).rename(allocation.directory / "old")
    return {"removed": name}


OPERATIONS = {
    "mirror.may_stock": may_stock,
    "mirror.stock": stock,
    "mirror.show": show,
    "mirror.list": list_,
    "mirror.verify": verify,
    "mirror.remove": remove,
}
