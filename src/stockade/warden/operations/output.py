"""What a cell's services have written, while it lives and afterwards."""

import asyncio
import base64

from stockade.cell.cell import Cell
from stockade.cell.output import Tail
from stockade.cell.waiting import cancel_and_wait
from stockade.errors import InputError
from stockade.warden.call import Call
from stockade.warden.kept_output import KEPT_DAYS
from stockade.warden.warden import Warden
from stockade.wire.output import OutputRead, ReadOutput, Written


@ReadOutput.handler
async def read(warden: Warden, call: Call, asked: ReadOutput) -> OutputRead:
    runs = (run for run in warden.runs.values() if call.caller.may_use(run.uid))
    cell = next((run.cells[asked.cell] for run in runs if asked.cell in run.cells), None)
    tails = cell.output.tails if cell else warden.remains.output.find(asked.cell, call.caller)
    if tails is None:
        raise InputError(
            f"You have no cell {asked.cell}, live or ended within {KEPT_DAYS} days.",
            "`stockade ps` lists live cells, and a sample's metadata names its own under `stockade.cell`.",
        )
    if asked.service is not None:
        if asked.service not in tails:
            fix = f"Name one of: {', '.join(tails)}."
            raise InputError(f"Cell {asked.cell} has no service `{asked.service}`.", fix)
        tails = {asked.service: tails[asked.service]}
    positions = {name: asked.positions.get(name, 0) for name in tails}
    while cell and asked.wait and not cell.ended.is_set():
        if any(tail.written > positions[name] for name, tail in tails.items()):
            break
        await _more(cell)
    services = {name: _since(tail, positions[name]) for name, tail in tails.items()}
    return OutputRead(live=cell is not None and not cell.ended.is_set(), services=services)


async def _more(cell: Cell) -> None:
    either = [asyncio.create_task(event.wait()) for event in (cell.output.grown, cell.ended)]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait(*either)


def _since(tail: Tail, position: int) -> Written:
    lost, data = tail.since(position)
    return Written(lost=lost, data=base64.b64encode(data).decode(), position=tail.written)
