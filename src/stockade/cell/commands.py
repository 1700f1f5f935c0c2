"""Commands, file transfers and connections in a live cell. Their deadlines run here, outside every ring."""

import asyncio
import errno
import math
import os
from collections.abc import AsyncIterable, Callable

from stockade.cell.cell import Cell
from stockade.cell.channel import EngineRefusal, Output, Stream
from stockade.cell.deadline import Deadline
from stockade.cell.endings import memory_limit, number, service_ended, start_failure
from stockade.cell.spool import Spool
from stockade.cell.waiting import cancel_and_wait
from stockade.engine.framing import Kind, Message
from stockade.errors import CellDiedError, CommandTimeoutError, InputError, OutputLimitError
from stockade.spec.quantities import show_size
from stockade.wire.failures import GuestFileError

FILE_TIMEOUT_S = 300


async def execute(
    cell: Cell,
    request: Message,
    output: Output,
    *,
    body: AsyncIterable[bytes] | None = None,
    timeout_s: float | None = None,
    is_attached: bool = False,
    on_open: Callable[[Stream], None] = lambda stream: None,
) -> int:
    """Returns the status. As in a shell, a command that cannot start has a status too, and says why on stderr.

    An attached command keeps the pace of a terminal or a pipeline, and its time-out runs while it waits for them.
    """
    program = request["arguments"][0]
    deadline = Deadline(cell.clock, math.inf if timeout_s is None else timeout_s)
    try:
        if is_attached:
            answer, _ = await _perform(cell, "exec", request, output, body, deadline, on_open)
        else:
            async with Spool(cell.allocation.directory, output, deadline) as spool:
                body = body and deadline.paused_for(body)
                answer, _ = await _perform(cell, "exec", request, spool.put, body, deadline, on_open)
    except EngineRefusal as refusal:
        answer = refusal.details
        step, code = answer.get("step"), number(answer, "errno")
        if step == "program" and code == errno.EACCES:
            raise GuestFileError(errno.EACCES, program) from None
        status = 137 if step == "lost" else 127 if (step, code) == ("program", errno.ENOENT) else 126
        who = f" as {request['user']}" if step in ("user", "switch") else ""
        where = f" in {request['directory']}" if step == "directory" else ""
        remark = f"stockade: cannot run the command{who}{where}: {start_failure(answer, program)}\n"
        if step == "lost":
            remark = "stockade: the process that watched this command was killed, so its status is unknown\n"
        await output(remark.encode(errors="surrogateescape"), Kind.STDERR)
    else:
        if (given := number(answer, "code")) is None:
            raise CellDiedError(f"Cell {cell.id} gave no status for the command.")
        status = given
    if answer.get("out_of_memory"):
        limit, _ = memory_limit(request["service"], answer, cell.cell_config)
        await output(f"stockade: a process ran out of memory and was killed ({limit})\n".encode(), Kind.STDERR)
    return status


async def read_file(cell: Cell, request: Message, limit: int, output: Output) -> None:
    received, deadline = 0, Deadline(cell.clock, FILE_TIMEOUT_S)

    async def counted(chunk: bytes, kind: Kind) -> None:
        nonlocal received
        received += len(chunk)
        if received > limit:
            raise _too_large(request, limit)
        with deadline.paused():
            await output(chunk, Kind.DATA)

    try:
        answer, _ = await _perform(cell, "read", request | {"read_limit": limit}, counted, None, deadline)
    except EngineRefusal as refusal:
        raise (
            _too_large(request, limit) if refusal.details.get("step") == "limit" else _file_error(request, refusal)
        ) from None
    _check_length(request, answer, received)


async def write_file(cell: Cell, request: Message, body: AsyncIterable[bytes], mode: int | None) -> None:
    request = request | ({} if mode is None else {"file_mode": mode})
    deadline = Deadline(cell.clock, FILE_TIMEOUT_S)
    try:
        answer, sent = await _perform(cell, "write", request, None, deadline.paused_for(body), deadline)
    except EngineRefusal as refusal:
        raise _file_error(request, refusal) from None
    _check_length(request, answer, sent)


async def connect(cell: Cell, service: str, port: int, body: AsyncIterable[bytes], output: Output) -> None:
    """The service's own addresses come before its loopback, where a server may trust its caller more."""
    known = cell.cell_config.services.get(service)
    links = cell.cell_config.addresses.links(known) if known else []
    addresses = [*(link["addresses"][0].partition("/")[0] for link in links), "127.0.0.1", "::1"]
    request = {"service": service, "user": "", "directory": "/", "arguments": [str(port), *addresses]}
    try:
        await _perform(cell, "connect", request, output, body, Deadline(cell.clock, math.inf))
    except EngineRefusal as refusal:
        if refusal.details.get("step") != "lost":
            reason = os.strerror(number(refusal.details, "errno") or errno.EIO)
            fix = f"`stockade logs {cell.id}` may say why nothing listens there."
            raise InputError(f"Cannot connect to port {port} of `{service}`: {reason}.", fix) from None


async def _perform(
    cell: Cell,
    operation: str,
    request: Message,
    output: Output | None,
    body: AsyncIterable[bytes] | None,
    deadline: Deadline,
    on_open: Callable[[Stream], None] = lambda stream: None,
) -> tuple[Message, int | None]:
    """Returns the answer, and the body's length if all of it was sent."""
    service, budgets = request["service"], cell.cell_config.policy.budgets
    if service in cell.endings and not cell.ended.is_set():
        raise service_ended(service, cell.endings[service], cell.cell_config)
    expired = asyncio.Event()
    with cell.channel.open(operation, request | {"input": body is not None}) as stream:
        on_open(stream)
        feeding = asyncio.create_task(stream.feed(body)) if body else None
        timing = asyncio.create_task(_enforce(cell, stream, deadline, expired)) if deadline.seconds < math.inf else None
        try:
            answer = await stream.result(output)
        except EngineRefusal as refusal:
            if isinstance(how := refusal.details.get("ended"), dict):
                raise service_ended(service, how, cell.cell_config) from None
            if refusal.details.get("step") == "start" and number(refusal.details, "errno") == errno.EAGAIN:
                raise CellDiedError(
                    f"Service `{service}` can start nothing: it is at its limit of {budgets.processes} processes.",
                    "Raise `budgets.processes` in the policy.",
                ) from None
            if "step" not in refusal.details:
                cell.die(f"its engine failed in a request to `{service}`: {refusal}")
                assert cell.error
                raise cell.error from None
            if not expired.is_set() or refusal.details["step"] == "lost":  # nobody saw a lost command killed
                raise
            answer = {"killed": True}
        finally:
            sent = feeding.result() if feeding and feeding.done() else None
            await cancel_and_wait(*filter(None, (feeding, timing)))
    # One that ended by itself just as the time ran out has not been killed, and nor have its daemons.
    if expired.is_set() and "killed" in answer:
        what = "The command" if operation == "exec" else f"The transfer of {request['arguments'][0]}"
        raise CommandTimeoutError(f"{what} ran past its time-out of {deadline.seconds:g} s, and was killed.")
    return answer, sent


async def _enforce(cell: Cell, stream: Stream, deadline: Deadline, expired: asyncio.Event) -> None:
    """Three steps, each from further out: the worker kills the tree, the engine the service, the warden the cell."""
    while (left := deadline.left()) > 0:
        if await cell.within(max(left, 0.01), stream.finished):
            return
    expired.set()
    stream.send(Kind.CANCEL)
    if not await cell.within(3 * cell.grace_s, stream.finished):
        cell.die("a command ran past its time-out, and nothing inside the cell would kill it")


def _too_large(request: Message, limit: int) -> OutputLimitError:
    return OutputLimitError(f"{request['arguments'][0]} is larger than the limit of {show_size(limit)}.")


def _file_error(request: Message, refusal: EngineRefusal) -> GuestFileError:
    path = request["arguments"][0]
    if refusal.details.get("step") == "user":
        return GuestFileError(errno.EPERM, f"{path} (there is no user {request['user']})")
    if refusal.details.get("step") == "stream":
        return GuestFileError(errno.EINVAL, f"{path} (it is not a regular file)")
    return GuestFileError(number(refusal.details, "errno") or errno.EIO, path)


def _check_length(request: Message, answer: Message, length: int | None) -> None:
    if length is None or answer.get("bytes") != length:
        raise GuestFileError(errno.EIO, request["arguments"][0])
