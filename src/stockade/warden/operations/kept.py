"""Listing, opening and removing the disks that were kept of ended cells."""

import functools
import logging

from stockade.cell.config import CellConfig
from stockade.cell.waiting import in_thread
from stockade.errors import InputError
from stockade.images.store import Store
from stockade.spec.cell.admission import admit
from stockade.warden.call import Call
from stockade.warden.kept_disks import Kept
from stockade.warden.operations.cell import hold
from stockade.warden.warden import Warden
from stockade.wire.cells import CellEnded
from stockade.wire.kept import FindKept, FoundKept, KeptRow, KeptRows, ListKept, OpenKept, RemoveKept

log = logging.getLogger(__name__)


@ListKept.handler
async def list_kept(warden: Warden, call: Call, asked: ListKept) -> KeptRows:
    return KeptRows(kept=[_row(each) for each in warden.remains.disks.records() if call.caller.may_use(each.uid)])


@FindKept.handler
async def find(warden: Warden, call: Call, asked: FindKept) -> FoundKept:
    record = warden.remains.disks.find(asked.cell, call.caller)
    return FoundKept(row=_row(record), policy=record.policy, whole=record.whole) if record else FoundKept()


@RemoveKept.handler
async def remove(warden: Warden, call: Call, asked: RemoveKept) -> KeptRows:
    disks = warden.remains.disks
    if asked.cell is None:
        records = [each for each in disks.records() if each.uid == call.caller.uid]
    else:
        records = [record] if (record := disks.find(asked.cell, call.caller)) else []
    for each in records:
        await in_thread(functools.partial(disks.remove, each.cell))
        log.info("uid %s removed the disk of cell %s", call.caller.uid, each.cell)
    await in_thread(warden.remains.expire)
    return KeptRows(kept=[_row(each) for each in records])


@OpenKept.handler
async def open_kept(warden: Warden, call: Call, asked: OpenKept) -> CellEnded:
    run = warden.find_run(asked.run, call.caller)
    if not (record := warden.remains.disks.find(asked.cell, call.caller)):
        raise InputError(f"You have no kept disk of cell {asked.cell}.", "`stockade ps --kept` lists them.")
    # The first keeps a disk that a guest's kernel wrote away from the host's.
    if run.isolation != record.isolation or run.policy.egress.allow or run.policy.mirror:
        raise InputError(
            f"The disk of cell {record.cell} opens only under `{record.isolation}`, with no egress and no mirror.",
            f"Run `stockade shell {record.cell}`.",
        )
    store = Store(warden.home, record.uid)  # root may be opening it, and the images may be its owner's
    if gone := [service.name for service in record.spec.services if not store.find(service.image)]:
        raise InputError(
            f"The disk of cell {record.cell} holds only changes to images, and that of `{gone[0]}` has left the store.",
            "Pull or import the same image again.",
        )
    admit(record.spec, run.policy, record.isolation)
    # The old canaries are still there, and a new one would be refused their paths.
    policy = run.policy.model_copy(update={"canaries": ()})
    cell_config = CellConfig(record.spec, record.labels, policy, record.isolation, store)
    cell_config.open_on(warden.remains.disks.disk(record.cell), record.id_base)
    return await hold(run, cell_config, None, call)


def _row(record: Kept) -> KeptRow:
    stated = record.model_dump(mode="json", include={"cell", "run", "uid", "isolation", "disk_bytes", "expires"})
    return KeptRow(**stated, **record.labels.model_dump(), services=[each.name for each in record.spec.services])
