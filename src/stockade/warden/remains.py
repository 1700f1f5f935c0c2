"""What is kept of a cell once it has ended: its services' output and, if that is wanted, its disk."""

import asyncio
import contextlib
import logging
from datetime import UTC, datetime, timedelta
from typing import Any

from stockade.cell.cell import Cell
from stockade.cell.channel import EngineRefusal
from stockade.cell.sealed import sealed_policy, sealed_spec
from stockade.cell.waiting import cancel_and_wait, in_thread
from stockade.engine.framing import Message
from stockade.errors import CellStoppedError, StockadeError
from stockade.spec.home import Home
from stockade.spec.policy.host_policy import read_host_policy
from stockade.spec.quantities import show_size
from stockade.warden.kept_disks import Kept, KeptDisks
from stockade.warden.kept_output import KeptOutput

_EXPIRY_INTERVAL_S = 60
_STILL_S = 30

log = logging.getLogger(__name__)


class _NotKeptError(Exception):
    pass


class Remains:
    def __init__(self, home: Home) -> None:
        self._home = home
        self.output, self.disks = KeptOutput(home), KeptDisks(home)
        self._whole: set[str] = set()

    async def expire_for_ever(self) -> None:
        while True:
            try:
                await in_thread(self.expire)
            except (OSError, StockadeError) as error:
                log.error("what has expired could not be removed: %s", error)
            await asyncio.sleep(_EXPIRY_INTERVAL_S)

    def expire(self) -> None:
        self.output.expire()
        for cell in self.disks.expired():
            self.disks.remove(cell)
            log.info("the disk of cell %s has expired", cell)

    async def set_aside(self, cell: Cell, uid: int) -> None:
        """Call between a cell's end and its teardown, and `settle` after that."""
        self.output.add(cell.id, uid, cell.output.tails)
        if _is_wanted(cell) and not _objection(cell, cell.frozen):
            try:
                self.disks.hold(cell.id, cell.scratch)
            except OSError as error:
                log.error("the disk of cell %s could not be kept: %s", cell.id, error)
                return
            cell.gateway.close_egress()  # writing out takes a while, and no trigger acts any more
            if await _write_out(cell):
                self._whole.add(cell.id)

    def settle(self, cell: Cell, run: str, uid: int, was_stopped: bool) -> Message | None:
        """The fields of the `cell.kept` event, if keeping was wanted."""
        if not _is_wanted(cell):
            return None
        try:
            if objection := _objection(cell, was_stopped):
                raise _NotKeptError(objection)
            record = self._record(cell, run, uid)
            self.disks.add(record)
        except (_NotKeptError, StockadeError, OSError) as error:
            asyncio.get_running_loop().run_in_executor(None, self.disks.remove, cell.id)
            return {"kept": False, "reason": str(error)}
        finally:
            self._whole.discard(cell.id)
        told = record.model_dump(mode="json", include={"uid", "whole", "disk_bytes", "expires"})
        return {"kept": True, "services": list(cell.cell_config.services), **told}

    def _record(self, cell: Cell, run: str, uid: int) -> Kept:
        if not (cell.allocation.teardown or {}).get("verified"):
            raise _NotKeptError("its destruction is not verified, so something may still write to it")
        size, keep = self.disks.disk(cell.id).stat().st_blocks * 512, cell.cell_config.policy.keep
        records, host = self.disks.records(), read_host_policy(self._home)
        if size + sum(each.disk_bytes for each in records if each.uid == uid) > keep.total:
            raise _NotKeptError(f"its {show_size(size)} would take your kept disks past `keep.total`")
        bounded = host and "total" in host.keep.model_fields_set
        if host and bounded and size + sum(each.disk_bytes for each in records) > host.keep.total:
            raise _NotKeptError(f"its {show_size(size)} would take this host's kept disks past its `keep.total`")
        return Kept(
            cell=cell.id,
            run=run,
            uid=uid,
            labels=cell.labels,
            isolation=cell.isolation,
            spec=sealed_spec(cell.cell_config),
            policy=sealed_policy(cell.cell_config),
            id_base=cell.started_engine.launch.layout.id_base,
            whole=cell.id in self._whole,
            disk_bytes=size,
            expires=(datetime.now(UTC) + timedelta(seconds=keep.expiry + 1)).replace(microsecond=0),
        )


def _is_wanted(cell: Cell) -> bool:
    if cell.died or isinstance(cell.error, CellStoppedError):
        return cell.cell_config.keep or cell.cell_config.policy.keep.disks == "failed"
    return cell.cell_config.keep and cell.ready


def _objection(cell: Cell, was_stopped: bool) -> str | None:
    if cell.cell_config.policy.keep.disks == "never":
        return "`keep.disks` is `never`, in the run's policy or the host's"
    # Its owner must not get back what an operator or a trigger took away.
    return "the cell was stopped" if was_stopped else None


async def _write_out(cell: Cell) -> bool:
    """Whether the disk is whole. A guest's word on that decides only what its owner is told."""
    if not cell.started_engine.launch.layout.guest:
        # The kernel would do this as the engine's mounts go, but teardown does not wait that long for them.
        with contextlib.suppress(OSError):
            cell.workload.freeze()
            await in_thread(cell.flush)
        return True
    with contextlib.suppress(EngineRefusal), cell.channel.open("still", is_last=True) as stream:
        answered = asyncio.create_task(stream.finished.wait())
        either: list[asyncio.Future[Any]] = [answered, cell.started_engine.listening]
        try:
            await asyncio.wait(either, timeout=_STILL_S * cell.slowness, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_and_wait(answered)
        if stream.finished.is_set():
            await stream.result()
            return True
    return False
