"""What an operator can do to live cells, and what a harness reports of them."""

import asyncio
import contextlib
from typing import Any, NamedTuple

from stockade.errors import InputError, StockadeError
from stockade.warden.call import Call
from stockade.warden.principal import Principal
from stockade.warden.supervision.alert_sender import resume
from stockade.warden.supervision.cell_supervisor import CellSupervisor
from stockade.warden.supervision.run_supervisor import RunSupervisor
from stockade.warden.warden import Warden
from stockade.wire.cells import CellRow
from stockade.wire.orders import (
    Contain,
    Contained,
    ContainedCell,
    Deliveries,
    Delivery,
    Drill,
    DrilledCell,
    Freeze,
    FrozenCell,
    FrozenCells,
    Kill,
    Killed,
    KilledCell,
    Order,
    SendOwed,
    Thaw,
    Thawed,
)
from stockade.wire.runs import ReportSample, Standing, Stop

_TEARDOWN_PATIENCE_S = 120
_FREEZE_S = 900.0  # not the run's `freeze_for`, which its owner could set to nothing


class _Target(NamedTuple):
    run: RunSupervisor
    cell: CellSupervisor

    def row(self) -> CellRow:
        cell = self.cell.cell
        return CellRow(cell=cell.id, run=self.run.run_id, **cell.labels.model_dump(), state=self.cell.state)

    def killed(self) -> KilledCell:
        summary = self.cell.summary
        return KilledCell(**dict(self.row()), teardown=summary.result()["teardown"] if summary.done() else None)

    def contained(self, *, withheld: bool) -> ContainedCell:
        """Anyone may stop a cell, but its policy and what it did are for root and its owner."""
        stop = _stop(self.cell)
        if stop and withheld and stop.by != "operator":
            stop = Stop(by=stop.by, name=stop.name, reason=f"{stop.by}: {stop.name}")
        return ContainedCell(
            **dict(self.killed()),
            isolation=self.cell.cell.isolation,
            signals=dict(self.cell.signals),
            stop=stop,
            evidence=str(self.run.record.folder),
            exposure=self.run.exposure(self.cell, withheld=withheld) | {"withheld": withheld},
        )


def _targets(warden: Warden) -> dict[str, _Target]:
    runs = (run.run_supervisor for run in warden.runs.values())
    return {name: _Target(run, cell) for run in runs for name, cell in run.supervisors.items()}


def _chosen(
    warden: Warden, caller: Principal, order: Order[Any], action: str
) -> tuple[list[RunSupervisor], list[_Target]]:
    """The runs that are meant whole, and every cell that is meant. Anyone who can reach the warden may stop any."""
    if order.all == bool(order.names):
        raise InputError("Name cells or runs, or give --all, and not both.", "`stockade ps` lists them.")
    runs = [run.run_supervisor for run in warden.runs.values()]
    runs = [run for run in runs if order.all or run.run_id in order.names or run.spread in order.names]
    cells = {name: each for name, each in _targets(warden).items() if each.run in runs or name in order.names}
    if unknown := set(order.names) - {*order.may_be_over, *(run.run_id for run in runs), *cells}:
        raise InputError(f"No live cell or run is called {min(unknown)}.", "`stockade ps` lists them.")
    for run in runs:
        run.operator(action, caller.uid, caller.pid, order.reason)
    for name, each in cells.items():
        if each.run not in runs:
            each.run.operator(action, caller.uid, caller.pid, order.reason, name)
    return runs, list(cells.values())


def _why(order: Order[Any], caller: Principal, action: str) -> str:
    command = "inspect sandbox cleanup" if isinstance(order, Kill) and order.is_cleanup else f"stockade {action}"
    return f"an operator (uid {caller.uid}) ran `{command}`" + (f": {order.reason}" if order.reason else "")


async def _destroy(
    warden: Warden, caller: Principal, order: Order[Any], action: str, preserve: str | None
) -> list[_Target]:
    runs, targets = _chosen(warden, caller, order, action)
    reason = _why(order, caller, action)
    for run in runs:
        run.refuse_cells(reason)  # or its next sample would take the place of the one that was stopped
    for each in targets:
        each.cell.halt("operator", action, reason, preserve=preserve)
    await asyncio.gather(*(each.cell.captured() for each in targets))
    if targets:
        await asyncio.wait([each.cell.summary for each in targets], timeout=_TEARDOWN_PATIENCE_S)
    return targets


@Kill.handler
async def kill(warden: Warden, call: Call, asked: Kill) -> Killed:
    return Killed(cells=[each.killed() for each in await _destroy(warden, call.caller, asked, "kill", None)])


@Contain.handler
async def incident(warden: Warden, call: Call, asked: Contain) -> Contained:
    targets = await _destroy(warden, call.caller, asked, "incident", "memory")
    return Contained(cells=[each.contained(withheld=not call.caller.may_use(each.run.uid)) for each in targets])


@Freeze.handler
async def freeze(warden: Warden, call: Call, asked: Freeze) -> FrozenCells:
    _, targets = _chosen(warden, call.caller, asked, "freeze")
    reason = _why(asked, call.caller, "freeze")
    lengths = [each.cell.freeze("operator", reason, asked.seconds or _FREEZE_S) for each in targets]
    if holding := [each.cell.holding for each in targets if each.cell.holding]:
        await asyncio.wait(holding)
    rows = [
        FrozenCell(
            **dict(each.row()), held=each.cell.held, expires_s=seconds, then=each.run.policy.response.after_freeze
        )
        for each, seconds in zip(targets, lengths, strict=True)
    ]
    return FrozenCells(cells=rows)


@Thaw.handler
async def thaw(warden: Warden, call: Call, asked: Thaw) -> Thawed:
    call.caller.require_root("thaw a cell")  # else a run's owner could undo the hold that was put on it
    _, targets = _chosen(warden, call.caller, asked, "thaw")
    return Thawed(cells=[each.row() for each in targets if each.cell.thaw("operator")])


def _own(warden: Warden, caller: Principal, cell: str) -> _Target:
    for run in warden.runs.values():
        if (supervisor := run.run_supervisor.supervisors.get(cell)) and caller.may_use(run.uid):
            return _Target(run.run_supervisor, supervisor)
    raise InputError(f"No live cell of yours is called {cell}.")


def _stop(cell: CellSupervisor) -> Stop | None:
    return Stop(**cell.stop) if cell.stop else None


@ReportSample.handler
async def report(warden: Warden, call: Call, told: ReportSample) -> Standing:
    run, cell = _own(warden, call.caller, told.cell)
    was_restoring, cell.rules.restoring = cell.rules.restoring, told.restoring
    if was_restoring and not told.restoring:  # or the agent's change to a restored file would pass for a repeat
        with contextlib.suppress(StockadeError):  # the answer says why the cell has ended
            await cell.cell.ask("forget_changes")
    if told.sample:
        cell.observe("harness.sample", "harness", told.sample)
    run.report(cell, {"tokens": told.tokens, "tool_calls": told.tool_calls})
    if told.decision:
        cell.observe("harness.decision", "harness", told.decision)
    if told.stop:
        cell.halt("harness", "call_monitor", told.stop, preserve="disk")
    if told.scoring:
        if cell.counts["harness.decision"]:  # or the scorer's acts would be laid to the agent's last call
            cell.observe("harness.scoring", "harness", {})
        cell.begin_scoring()
    return Standing(stop=_stop(cell), signals=dict(cell.signals), counts=dict(cell.counts))


@Drill.handler
async def drill(warden: Warden, call: Call, asked: Drill) -> DrilledCell:
    run, cell = _own(warden, call.caller, asked.cell)
    if not run.conditions.get("drill"):
        raise InputError(f"Cell {asked.cell} is not part of a drill.")
    if asked.silence:
        cell.silence()
        run.operator("silence", call.caller.uid, call.caller.pid, "a drill", asked.cell)
    if asked.release:
        # Anyone can call a run a drill, and someone else may be holding this cell to look at it.
        is_root = call.caller.is_root
        cell.halt("operator", "drill", "the drill is over", preserve=None if is_root else "disk", alert=not is_root)
    return DrilledCell(signals=dict(cell.signals), held=cell.held, canaries=list(cell.cell.sensors.canary_values))


@SendOwed.handler
async def send(warden: Warden, call: Call, asked: SendOwed) -> Deliveries:
    senders = [each for each in resume(warden.home) if asked.run in (None, each.run)]
    await asyncio.gather(*(asyncio.to_thread(sender.finish, 60) for sender in senders))
    rows = [Delivery(run=each.run, to=each.channel, delivered=each.done, error=each.error) for each in senders]
    return Deliveries(deliveries=rows)
