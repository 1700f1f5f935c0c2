"""The one way to ask something of a warden. The request's type decides the reply's."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic

import anyio
from anyio.lowlevel import RunVar

from stockade.client.connection import Connection, broken, decode
from stockade.client.exchange import Body, Exchange, OnBytes, OnNote
from stockade.client.model_keys import KeyScreen
from stockade.client.remote import Remote
from stockade.client.transport import WardenLocation, chosen_warden, reach
from stockade.engine.framing import MAX_MESSAGE_BYTES, ProtocolError, pack
from stockade.errors import InputError
from stockade.spec.hosts import named_cluster
from stockade.wire.failures import WardenGoneError
from stockade.wire.message import Answer, LeaseRequest, Ready, Request
from stockade.wire.notes import Note, Notice

_GREETINGS = 8


@dataclass
class _Line:
    dialling: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    connection: Connection | None = None


_lines: RunVar[dict[WardenLocation, _Line]] = RunVar("lines")  # a connection belongs to the event loop that opened it


async def ask(
    request: Request[Answer],
    *,
    home: WardenLocation | None = None,
    body: Body | None = None,
    on_progress: Callable[[str], object] | None = None,
    on_data: OnBytes = None,
    on_stderr: OnBytes = None,
    on_run: Callable[[str], object] | None = None,
) -> Answer:
    def hear(note: Note) -> None:
        if on_progress and note.progress is not None:
            on_progress(note.progress)
        if on_run and note.run:
            on_run(note.run)

    if not home and (cluster := named_cluster()):
        from stockade.client.cluster import routing  # which is built on this, and slow to load

        if routing.goes_to_all(request):
            return await routing.ask_all(request, cluster)
    with contextlib.closing(await begin(request, home, hear)) as exchange:
        if body is None:
            return await exchange.reply(on_data, on_stderr)
        # The reply is read while the body is sent, since a command may write before it has read all its input.
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(exchange.send_body, body)
                reply = await exchange.reply(on_data, on_stderr)
                group.cancel_scope.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return reply


def ask_now(
    request: Request[Answer], *, body: Body | None = None, on_progress: Callable[[str], object] | None = None
) -> Answer:
    """`ask`, for a caller with no event loop."""
    return anyio.run(lambda: ask(request, body=body, on_progress=on_progress))


@dataclass(frozen=True)
class Lease(Generic[Ready, Answer]):
    """What a `LeaseRequest` opened. It lives until the exchange ends, or is closed."""

    ready: Ready
    exchange: Exchange[Answer]


async def take_lease(
    request: LeaseRequest[Ready, Answer],
    home: WardenLocation | None = None,
    body: Body | None = None,
    on_notice: Callable[[Notice], object] | None = None,
) -> Lease[Ready, Answer]:
    opened: list[Ready] = []

    def hear(note: Note) -> None:
        if note.ready is not None and not opened:
            try:
                opened.append(decode(request.ready_type(), pack(note.ready)))
            except ProtocolError as error:
                raise broken(error) from None
        elif on_notice and note.notice:
            on_notice(note.notice)

    exchange = await begin(request, home, hear)
    try:
        if body is not None:
            await exchange.send_body(body)
        while not opened and not exchange.finished:
            await exchange.changed()
        if not opened:
            await exchange.reply()
            raise broken(ProtocolError("a reply before anything was open"))
    except BaseException:
        exchange.close()
        raise
    return Lease(opened[0], exchange)


async def begin(
    request: Request[Answer], home: WardenLocation | None = None, on_note: OnNote = None
) -> Exchange[Answer]:
    """For a caller that feeds the request itself, and closes it."""
    opening = pack({"op": type(request).__name__, "arguments": request.as_json()})
    if len(opening) > MAX_MESSAGE_BYTES:
        raise InputError("The request is larger than 8 MiB.", "Pass large data as input or as a file.")
    if not home and (cluster := named_cluster()):
        from stockade.client.cluster import routing

        home = await routing.node_for(request, cluster)
    home = home or chosen_warden()
    if screen := KeyScreen(home.name).check if isinstance(home, Remote) else None:
        screen(opening)
    return Exchange(await connection_to(home), opening, request.reply_type(), on_note, screen)


async def connection_to(home: WardenLocation) -> Connection:
    if (lines := _lines.get(None)) is None:
        _lines.set(lines := defaultdict(_Line))
    async with (line := lines[home]).dialling:
        if line.connection is None or line.connection.closed:
            line.connection = await _connect(home)
        return line.connection


async def _connect(home: WardenLocation) -> Connection:
    # A warden that is leaving hangs up in place of its greeting, and the next try starts a new one.
    for attempt in range(_GREETINGS):
        transport = await reach(home)
        with contextlib.suppress(WardenGoneError):
            return await Connection.greet(transport)
        await anyio.sleep(0.05 * attempt)
    raise WardenGoneError
