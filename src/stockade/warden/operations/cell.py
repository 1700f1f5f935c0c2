"""A cell lasts as long as the request that opened it. Each command and file transfer is a request of its own."""

import asyncio
from collections.abc import AsyncIterable
from typing import Any

from stockade.cell import commands
from stockade.cell.cell import Cell
from stockade.cell.channel import Stream
from stockade.cell.config import CellConfig
from stockade.cell.waiting import cancel_and_wait
from stockade.engine.framing import Kind, Message, pack
from stockade.errors import CellDiedError, InputError
from stockade.spec.cell.cell import GUEST
from stockade.warden.call import Call
from stockade.warden.run import LiveRun
from stockade.warden.warden import Warden
from stockade.wire.cells import (
    CellEnded,
    CloseCell,
    Exec,
    Exited,
    InService,
    ListCells,
    LiveCell,
    LiveCells,
    OpenCell,
    ReadFile,
    WriteFile,
)
from stockade.wire.message import Done


@OpenCell.handler
async def open_cell(warden: Warden, call: Call, asked: OpenCell) -> CellEnded:
    warden.require_in_use(call.caller)
    run = warden.find_run(asked.run, call.caller)
    cell_config = run.cell_config(asked.spec, asked.labels)
    has_copies = any(mount.kind == "copy" for service in asked.spec.services for mount in service.mounts)
    cell_config.keep = asked.keep
    return await hold(run, cell_config, call.body() if has_copies else None, call)


async def hold(run: LiveRun, cell_config: CellConfig, copies: AsyncIterable[bytes] | None, call: Call) -> CellEnded:
    lease = asyncio.create_task(run.hold_cell(cell_config, copies, call))
    run.leases.add(lease)
    try:
        with run.store.holding(cell_config.images.values()):
            await asyncio.wait([lease])
    finally:
        await cancel_and_wait(lease)
        run.leases.remove(lease)
    if lease.cancelled():
        raise CellDiedError(f"Run {run.id} has been closed, and its cells with it.")
    return CellEnded(summary=lease.result())


@CloseCell.handler
async def close(warden: Warden, call: Call, asked: CloseCell) -> Done:
    run, cell = warden.find_cell(asked.cell, call.caller)
    cell.cell_config.keep |= asked.keep
    if asked.fault:
        cell.fail(asked.fault)
    elif run.run_supervisor.supervisors[cell.id].state != "stopped":  # a stop ends it, once its disk is captured
        await cell.close()
    return Done()


@Exec.handler
async def execute(warden: Warden, call: Call, asked: Exec) -> Exited:
    run, cell, service = target(warden, call, asked)
    request = cell.cell_config.process(service, asked.user, asked.cwd, dict(asked.env)) | {"arguments": asked.command}
    if size := asked.terminal:
        request["terminal"] = size.model_dump()
    fields = {"service": service, "argv": asked.command, "user": request["user"], "cwd": request["directory"]}
    await run.run_supervisor.before_command(cell, "command", fields | ({"terminal": True} if size else {}))

    def pass_sizes_on(stream: Stream) -> None:
        call.on_resize = lambda size: stream.send(Kind.NOTE, pack(size.model_dump()))

    body = call.body() if asked.input else None
    status = await commands.execute(
        cell,
        request,
        call.send,
        body=body,
        timeout_s=asked.timeout_s,
        is_attached=asked.attached,
        on_open=pass_sizes_on,
    )
    run.run_supervisor.after_command(cell)
    return Exited(status=status)


@ReadFile.handler
async def read(warden: Warden, call: Call, asked: ReadFile) -> Done:
    run, cell, service = target(warden, call, asked)
    await run.run_supervisor.before_command(cell, "command.read", {"service": service, "path": asked.path})
    await commands.read_file(cell, _file_request(cell, service, asked), asked.limit, call.send)
    run.run_supervisor.after_command(cell)
    return Done()


@WriteFile.handler
async def write(warden: Warden, call: Call, asked: WriteFile) -> Done:
    run, cell, service = target(warden, call, asked)
    await run.run_supervisor.before_command(cell, "command.write", {"service": service, "path": asked.path})
    await commands.write_file(cell, _file_request(cell, service, asked), call.body(), asked.mode)
    return Done()


@ListCells.handler
async def list_cells(warden: Warden, call: Call, asked: ListCells) -> LiveCells:
    cells = [_describe(run, cell) for run in warden.runs.values() for cell in run.cells.values()]
    return LiveCells(cells=cells, queued=warden.memory.waiting)


def _describe(run: LiveRun, cell: Cell) -> LiveCell:
    usage = cell.usage()
    return LiveCell(
        cell=cell.id,
        run=run.id,
        uid=run.uid,
        **cell.labels.model_dump(),
        isolation=cell.isolation,
        state=run.run_supervisor.supervisors[cell.id].state if cell.ready else "starting",
        services=list(cell.cell_config.services),
        age_seconds=asyncio.get_running_loop().time() - cell.started,
        memory_bytes=int(usage["memory_bytes"]),
        cpu_seconds=usage["cpu_seconds"],
        disk_bytes=int(usage["disk_bytes"]),
    )


def _file_request(cell: Cell, service: str, asked: ReadFile | WriteFile) -> Message:
    return cell.cell_config.process(service, asked.user) | {"arguments": [asked.path], "environment": {}}


def target(warden: Warden, call: Call, asked: InService[Any]) -> tuple[LiveRun, Cell, str]:
    run, cell = warden.find_cell(asked.cell, call.caller)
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
