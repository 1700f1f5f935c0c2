"""Connections from a cell's owner to one of its ports. Each is made from inside the service, by its init."""

from collections.abc import AsyncIterator

from stockade.cell import commands
from stockade.engine.framing import Kind
from stockade.warden.call import Call
from stockade.warden.operations.cell import target
from stockade.warden.warden import Warden
from stockade.wire.cells import InService
from stockade.wire.message import Done
from stockade.wire.ports import Connect, OpenForward


@OpenForward.handler
async def open_forward(warden: Warden, call: Call, asked: OpenForward) -> Done:
    _, cell, service = target(warden, call, InService(cell=asked.cell, service=asked.service))
    fields = {"service": service, "port": asked.port, "uid": call.caller.uid, "pid": call.caller.pid}
    cell.observe("forward.open", "warden", fields)
    call.ready(Done())
    await cell.ended.wait()
    return Done()


@Connect.handler
async def connect(warden: Warden, call: Call, asked: Connect) -> Done:
    """As a command, it is in the record before it begins and waits out a freeze. It uses none of the agent's budget."""
    run, cell, service = target(warden, call, asked)
    supervisor = run.run_supervisor.supervisors[cell.id]
    fields = {"service": service, "port": asked.port, "uid": call.caller.uid}
    await supervisor.ready()
    supervisor.check()
    cell.observe("forward.connect", "warden", fields)
    supervisor.check()
    moved = {"bytes_in": 0, "bytes_out": 0}

    async def inward() -> AsyncIterator[bytes]:
        async for chunk in call.body():
            moved["bytes_in"] += len(chunk)
            yield chunk

    async def outward(chunk: bytes, kind: Kind) -> None:
        moved["bytes_out"] += len(chunk)
        await call.send(chunk)

    try:
        await commands.connect(cell, service, asked.port, inward(), outward)
    finally:
        cell.observe("forward.close", "warden", fields | moved)
    return Done()
