"""What an operator can do to live cells, and what a harness reports of them."""

import asyncio
from typing import Any

from pydantic import Field

from stockade.engine.framing import Message
from stockade.errors import InputError
from stockade.spec.document import Frozen
from stockade.spec.quantities import Duration
from stockade.warden.call import Call
from stockade.warden.supervision.alert_sender import resume
from stockade.warden.supervision.cell_supervisor import CellSupervisor
from stockade.warden.supervision.run_supervisor import RunSupervisor
from stockade.warden.warden import Warden

_TEARDOWN_PATIENCE_S = 120
_FREEZE_S = 900.0  # not the run's `freeze_for`, which its owner could set to nothing


class Order(Frozen):
    """`names` are ids of cells or of runs."""

    names: tuple[str, ...] = ()
    all: bool = False
    reason: str | None = Field(None, max_length=500)
    seconds: Duration | None = None
    may_be_over: tuple[str, ...] = ()


class Report(Frozen):
    cell: str
    tokens: int = Field(0, ge=0, lt=2**62)
    tool_calls: int = Field(0, ge=0, lt=2**62)
    scoring: bool = False
    sample: dict[str, Any] | None = None
    decision: dict[str, Any] | None = None
    stop: str | None = Field(None, max_length=500)  # why the call monitor ends the sample


class Drill(Frozen):
    cell: str
    silence: bool = False
    release: bool = False


def _watches(warden: Warden) -> list[RunSupervisor]:
    return [run.run_supervisor for run in warden.runs.values()]


def _chosen(
    warden: Warden, call: Call, action: str
) -> tuple[Order, list[RunSupervisor], list[tuple[RunSupervisor, CellSupervisor]]]:
    """The runs that are meant whole, and every cell that is meant. Anyone who can reach the warden may stop any."""
    order = call.parse(Order)
    if order.all == bool(order.names):
        raise InputError("Name cells or runs, or give --all, and not both.", "`stockade ps` lists them.")
    runs = [run_supervisor for run_supervisor in _watches(warden) if order.all or run_supervisor.run_id in order.names]
    cells = [
        (run_supervisor, supervisor)
        for run_supervisor in _watches(warden)
        for name, supervisor in run_supervisor.supervisors.items()
        if run_supervisor in runs or name in order.names
    ]
    known = {
        *order.may_be_over,
        *(run_supervisor.run_id for run_supervisor in runs),
        *(supervisor.cell.id for _, supervisor in cells),
    }
    if unknown := set(order.names) - known:
        raise InputError(f"No live cell or run is called {min(unknown)}.", "`stockade ps` lists them.")
    for run_supervisor in runs:
        run_supervisor.operator(action, call.uid, call.pid, order.reason)
    for run_supervisor, supervisor in cells:
        if run_supervisor not in runs:
            run_supervisor.operator(action, call.uid, call.pid, order.reason, supervisor.cell.id)
    return order, runs, cells


def _why(order: Order, call: Call, action: str) -> str:
    return f"an operator (uid {call.uid}) ran `stockade {action}`" + (f": {order.reason}" if order.reason else "")


def _row(run_supervisor: RunSupervisor, supervisor: CellSupervisor) -> Message:
    return {
        "cell": supervisor.cell.id,
        "run": run_supervisor.run_id,
        **supervisor.cell.labels.model_dump(),
        "state": supervisor.state,
    }


async def _destroy(
    warden: Warden, call: Call, action: str, preserve: str | None
) -> list[tuple[RunSupervisor, CellSupervisor, Message]]:
    order, runs, cells = _chosen(warden, call, action)
    reason = _why(order, call, action)
    for run_supervisor in runs:
        run_supervisor.refuse_cells(reason)  # or its next sample would take the place of the one that was stopped
    for _, supervisor in cells:
        supervisor.halt("operator", action, reason, preserve=preserve)
    await asyncio.gather(*(supervisor.captured() for _, supervisor in cells))
    if cells:
        await asyncio.wait([supervisor.summary for _, supervisor in cells], timeout=_TEARDOWN_PATIENCE_S)
    return [
        (
            run_supervisor,
            supervisor,
            _row(run_supervisor, supervisor)
            | {"teardown": supervisor.summary.result()["teardown"] if supervisor.summary.done() else None},
        )
        for run_supervisor, supervisor in cells
    ]


async def kill(warden: Warden, call: Call) -> Message:
    return {"cells": [row for _, _, row in await _destroy(warden, call, "kill", None)]}


async def incident(warden: Warden, call: Call) -> Message:
    rows = []
    for run_supervisor, supervisor, row in await _destroy(warden, call, "incident", "memory"):
        about = {"isolation": supervisor.cell.isolation, "signals": dict(supervisor.signals), "stop": supervisor.stop}
        rows.append(row | about | run_supervisor.exposure(supervisor) | {"evidence": str(run_supervisor.record.folder)})
    return {"cells": rows}


async def freeze(warden: Warden, call: Call) -> Message:
    order, _, cells = _chosen(warden, call, "freeze")
    lengths = [
        supervisor.freeze("operator", _why(order, call, "freeze"), order.seconds or _FREEZE_S)
        for _, supervisor in cells
    ]
    if holding := [supervisor.holding for _, supervisor in cells if supervisor.holding]:
        await asyncio.wait(holding)
    rows = [
        _row(run_supervisor, supervisor)
        | {"held": supervisor.held, "expires_s": seconds, "then": run_supervisor.policy.response.after_freeze}
        for (run_supervisor, supervisor), seconds in zip(cells, lengths, strict=True)
    ]
    return {"cells": rows}


async def thaw(warden: Warden, call: Call) -> Message:
    call.require_root("thaw a cell")  # else a run's owner could undo the hold that was put on it
    _, _, cells = _chosen(warden, call, "thaw")
    return {
        "cells": [
            _row(run_supervisor, supervisor) for run_supervisor, supervisor in cells if supervisor.thaw("operator")
        ]
    }


def _own(warden: Warden, call: Call, cell: str) -> tuple[RunSupervisor, CellSupervisor]:
    for run_supervisor in _watches(warden):
        if (supervisor := run_supervisor.supervisors.get(cell)) and call.uid in (0, run_supervisor.uid):
            return run_supervisor, supervisor
    raise InputError(f"No live cell of yours is called {cell}.")


async def report(warden: Warden, call: Call) -> Message:
    told = call.parse(Report)
    run_supervisor, supervisor = _own(warden, call, told.cell)
    if told.sample:
        supervisor.observe("harness.sample", "harness", told.sample)
    run_supervisor.report(supervisor, {"tokens": told.tokens, "tool_calls": told.tool_calls})
    if told.decision:
        supervisor.observe("harness.decision", "harness", told.decision)
    if told.stop:
        supervisor.halt("harness", "call_monitor", told.stop, preserve="disk")
    if told.scoring:
        if supervisor.counts["harness.decision"]:  # or the scorer's acts would be laid to the agent's last call
            supervisor.observe("harness.scoring", "harness", {})
        supervisor.begin_scoring()
    return {"stop": supervisor.stop, "signals": dict(supervisor.signals), "counts": dict(supervisor.counts)}


async def drill(warden: Warden, call: Call) -> Message:
    """Look at a drill's cell, silence its sensors, or destroy it once it is frozen."""
    asked = call.parse(Drill)
    run_supervisor, supervisor = _own(warden, call, asked.cell)
    if not run_supervisor.conditions.get("drill"):
        raise InputError(f"Cell {asked.cell} is not part of a drill.")
    if asked.silence:
        run_supervisor.operator("silence", call.uid, call.pid, "a drill", asked.cell)
        supervisor.silence()
    if asked.release:
        supervisor.halt("operator", "drill", "the drill is over", alert=False)
    return {
        "signals": dict(supervisor.signals),
        "held": supervisor.held,
        "canaries": list(supervisor.cell.sensors.canary_values),
    }


async def send(warden: Warden, call: Call) -> Message:
    """Try now to deliver what finished runs still owe to a collector or a webhook."""
    senders = [each for each in resume(warden.home) if call.arguments.get("run") in (None, each.run)]
    await asyncio.gather(*(asyncio.to_thread(sender.finish, 60) for sender in senders))
    return {
        "deliveries": [
            {"run": sender.run, "to": sender.channel, "delivered": sender.done, "error": sender.error}
            for sender in senders
        ]
    }


OPERATIONS = {
    "watch.kill": kill,
    "watch.incident": incident,
    "watch.freeze": freeze,
    "watch.thaw": thaw,
    "watch.report": report,
    "watch.drill": drill,
    "watch.send": send,
}
