"""Starts a cell's services in the order that `depends_on` asks, and waits until they are healthy."""

import asyncio
import re

from stockade.cell.cell import Cell
from stockade.cell.channel import EngineRefusal
from stockade.cell.commands import execute
from stockade.cell.endings import quoted, service_ended
from stockade.engine.framing import Kind
from stockade.errors import CellDiedError, CommandTimeoutError, StockadeError
from stockade.spec.cell.cell import Healthcheck, Service
from stockade.spec.text import printable
from stockade.wire.failures import GuestFileError

_DOCKERS_START_INTERVAL_S = 5
# A task's author fitted its health check to Docker, and a server such as Java's starts more slowly under gVisor.
_GVISORS_SLOWNESS = 3
_DOCKERS_DELAY_S, _LONGEST_COMPUTING_S = 1, 3
_DOES_NOTHING = re.compile(r"(?:(?:/[\w/]*)?(?:ba)?sh -c )?(?:/[\w/]*)?(?:sleep|tail) [\w ./-]+")


async def start_services(cell: Cell) -> None:
    services = cell.cell_config.services
    reached = {name: {"started": asyncio.Event(), "healthy": asyncio.Event()} for name in services}
    awaited = {pair for each in services.values() for pair in each.depends_on.items()}
    one_shot = {name for name in services if (name, "completed") in awaited and (name, "healthy") not in awaited}

    async def bring_up(service: Service) -> None:
        for name, wanted in service.depends_on.items():
            await (_completed(cell, name) if wanted == "completed" else reached[name][wanted].wait())
        request = cell.cell_config.start_request(service)
        try:
            await cell.ask("start", request)
        except EngineRefusal as refusal:
            raise CellDiedError(f"Service `{service.name}` could not start: {refusal}") from None
        reached[service.name]["started"].set()
        if (check := cell.cell_config.healthcheck(service)) and service.name not in one_shot:
            await _healthy(cell, service, check)
        # After a health check too, since it may not cover every server.
        if (main := request["main"]) and not _DOES_NOTHING.fullmatch(" ".join(main["arguments"])):
            await _give_head_start(cell, service.name)
        reached[service.name]["healthy"].set()

    try:
        async with asyncio.TaskGroup() as group:
            for service in services.values():
                group.create_task(bring_up(service))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    for name, how in cell.endings.items():
        if how.get("code") != 0 or name == next(iter(services)):
            raise _ended(cell, name)


def _ended(cell: Cell, name: str) -> StockadeError:
    return service_ended(name, cell.endings[name], cell.cell_config)


async def _completed(cell: Cell, name: str) -> None:
    await cell.service_gone[name].wait()
    if cell.endings[name].get("code") != 0:
        raise _ended(cell, name)


async def _give_head_start(cell: Cell, name: str) -> None:
    """It may sleep for as long as Docker lets it. Computing is waited for apart, since gVisor is slower at a start."""
    request = {"service": name, "seconds": _LONGEST_COMPUTING_S * cell.slowness}
    await cell.ask("head_start", request)
    await cell.within(_DOCKERS_DELAY_S, cell.service_gone[name])
    await cell.ask("head_start", request)


async def _healthy(cell: Cell, service: Service, check: Healthcheck) -> None:
    """Keeps to Docker's pace: an early check can leave a mark, such as an error that a cache then keeps."""
    name, started, failures = service.name, cell.clock(), 0
    slowness = cell.slowness * (_GVISORS_SLOWNESS if cell.cell_config.runtime(service) == "runsc" else 1)
    counts_from = started + check.start_period_s * slowness
    request = cell.cell_config.process(name) | {"arguments": check.test}
    said = b""

    async def keep(chunk: bytes, kind: Kind) -> None:
        nonlocal said
        said = (said + chunk)[-500:]

    while failures < check.retries * slowness:
        pause = _DOCKERS_START_INTERVAL_S if cell.clock() - started < check.start_period_s else check.interval_s
        await cell.within(pause, cell.service_gone[name])
        said, began = b"", cell.clock()
        try:
            if await execute(cell, request, keep, timeout_s=check.timeout_s * slowness) == 0:
                return
        except (CommandTimeoutError, GuestFileError) as error:
            said = str(error).encode()
        if began >= counts_from:
            failures += 1
    await cell.ask("flush")
    last = cell.output.tails[name].kept[-1000:].decode(errors="replace").strip()
    raise CellDiedError(
        f"Service `{name}` did not become healthy in {cell.clock() - started:.0f} s. Its check said: "
        f"{printable(said.decode(errors='replace').strip(), lines=True) or 'nothing'}.{quoted(last)}",
        f"Mend the service or its `healthcheck`, or give it more `retries`. `stockade logs {cell.id} --service {name}` "
        "shows what it wrote.",
    )
