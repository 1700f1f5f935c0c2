"""A cell lasts as long as the connection that opened it. Each command and file transfer has a connection of its own."""

import asyncio

from stockade.cell import commands
from stockade.cell.cell import Cell
from stockade.cell.channel import Stream
from stockade.cell.waiting import cancel_and_wait
from stockade.engine.framing import Kind, Message, pack
from stockade.errors import CellDiedError, InputError
from stockade.spec.cell.cell import GUEST
from stockade.spec.document import parse
from stockade.warden.call import Call
from stockade.warden.run import LiveRun
from stockade.warden.warden import Warden
from stockade.wire.requests import Exec, InCell, InService, OpenCell, Read, WindowSize, Write


async def open_cell(warden: Warden, call: Call) -> Message:
    """The body is a tar of the cell's copies, if it has any. The answer is its summary, once it is destroyed."""
    asked = call.parse(OpenCell)
    run = warden.find_run(asked.run, call.uid)
    cell_config = run.cell_config(asked.spec, asked.labels)
    has_copies = any(mount.kind == "copy" for service in asked.spec.services for mount in service.mounts)
    lease = asyncio.create_task(run.hold_cell(cell_config, call.body() if has_copies else None, call.push))
    run.leases.add(lease)
    try:
        await asyncio.wait([lease])
    finally:
        await cancel_and_wait(lease)
        run.leases.remove(lease)
    if lease.cancelled():
        raise CellDiedError(f"Run {run.id} has been closed, and its cells with it.")
    return lease.result()


async def close(warden: Warden, call: Call) -> Message:
    _, cell = warden.find_cell(call.parse(InCell).cell, call.uid)
    await cell.close()
    return {}


async def execute(warden: Warden, call: Call) -> Message:
    asked = call.parse(Exec)
    run, cell, service = _target(warden, call, asked)
    request = cell.cell_config.process(service, asked.user, asked.cwd, asked.env) | {"arguments": asked.command}
    if size := asked.terminal:
        request["option"] = f"{size.rows} {size.columns}"
    fields = {"service": service, "argv": asked.command, "user": request["user"], "cwd": request["directory"]}
    await run.run_supervisor.before_command(cell, "command", fields | ({"terminal": True} if size else {}))

    def pass_sizes_on(stream: Stream) -> None:
        call.on_note = lambda note: stream.send(Kind.NOTE, pack(parse(WindowSize, note, "the request").model_dump()))

    body = call.body() if asked.input else None
    status = await commands.execute(
        cell, request, call.send, body=body, timeout_s=asked.timeout_s, on_open=pass_sizes_on
    )
    run.run_supervisor.after_command(cell)
    return {"status": status}


async def read(warden: Warden, call: Call) -> Message:
    asked = call.parse(Read)
    run, cell, service = _target(warden, call, asked)
    await run.run_supervisor.before_command(cell, "command.read", {"service": service, "path": asked.path})
    await commands.read_file(cell, _file_request(cell, service, asked), asked.limit, call.send)
    run.run_supervisor.after_command(cell)
    return {}


async def write(warden: Warden, call: Call) -> Message:
    asked = call.parse(Write)
    run, cell, service = _target(warden, call, asked)
    await run.run_supervisor.before_command(cell, "command.write", {"service": service, "path": asked.path})
    await commands.write_file(cell, _file_request(cell, service, asked), call.body(), asked.mode)
    return {}


async def list_cells(warden: Warden, call: Call) -> Message:
    now = asyncio.get_running_loop().time()
    cells = [
        {
            "cell": cell.id,
            "run": run.id,
            "uid": run.uid,
            **cell.labels.model_dump(),
            "isolation": cell.isolation,
            "state": run.run_supervisor.supervisors[cell.id].state if cell.ready else "starting",
            "services": list(cell.cell_config.services),
            "age_seconds": now - cell.started,
            **cell.usage(),
        }
        for run in warden.runs.values()
        for cell in run.cells.values()
    ]
    return {"cells": cells, "queued": warden.memory.waiting}


def _file_request(cell: Cell, service: str, asked: Read | Write) -> Message:
    return cell.cell_config.process(service, asked.user) | {"arguments": [asked.path], "environment": {}}


def _target(warden: Warden, call: Call, asked: InService) -> tuple[LiveRun, Cell, str]:
    run, cell = warden.find_cell(asked.cell, call.uid)
    names = list(cell.cell_config.services)
    service = asked.service or names[0]
    if not cell.ready:
        raise InputError(f"Cell {cell.id} is still starting.", "Try again in a moment.")
    if service == GUEST and not cell.has_guest_root:
        raise InputError(
            "This cell takes no commands as root in its guest.",
            "Use `isolation: vm` or `nested`, with `microvm: {permit: [guest_root]}` in the policy.",
        )
    if service not in (*names, GUEST):
        raise InputError(f"Cell {cell.id} has no service `{service}`.", f"Name one of: {', '.join(names)}.")
    return run, cell, service


OPERATIONS = {
    "cell.open": open_cell,
    "cell.close": close,
    "cell.exec": execute,
    "cell.read": read,
    "cell.write": write,
    "cell.list": list_cells,
}
