"""One client's connection, over any pair of byte streams. Each request on it runs as a task of its own."""

import asyncio
import functools
import importlib
import itertools
import logging
import pkgutil

from stockade.cell.waiting import cancel_and_wait, cancel_once
from stockade.engine.framing import HEADER, MAX_MESSAGE_BYTES, Kind, Message, ProtocolError, decode_header, pack, unpack
from stockade.errors import HostError, InputError, StockadeError
from stockade.spec.document import parse
from stockade.warden import operations
from stockade.warden.call import Call
from stockade.warden.principal import Principal
from stockade.warden.warden import Warden
from stockade.wire.failures import Failure, GuestFileError, WardenGoneError
from stockade.wire.message import Handler, Reply
from stockade.wire.version import BEAT, BEATS, UPGRADE_WARDEN

MAX_CALLS = 10_000
_FRAMES_IN_A_TURN = 32
_MAX_UNSENT_BYTES = 64 << 20

log = logging.getLogger(__name__)


@functools.cache
def handlers() -> dict[str, Handler]:
    names = (f"{operations.__name__}.{module.name}" for module in pkgutil.iter_modules(operations.__path__))
    found = (each for name in names for each in vars(importlib.import_module(name)).values())
    return {each.request.__name__: each for each in found if isinstance(each, Handler)}


async def read_frame(reader: asyncio.StreamReader) -> tuple[Kind, int, bytes]:
    kind, number, length = decode_header(await reader.readexactly(HEADER.size))
    return kind, number, await reader.readexactly(length)


class Session:
    def __init__(
        self, warden: Warden, caller: Principal, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._warden, self._caller, self._reader, self._writer = warden, caller, reader, writer
        self._calls: dict[int, tuple[Call, asyncio.Task[Reply]]] = {}
        self._last_number = self._silent_beats = 0

    async def serve(self, lease_s: float | None = None) -> None:
        """Until the client hangs up, breaks the protocol or is silent for `lease_s`. All that it holds ends with it."""
        beating = [asyncio.create_task(self._beat(lease_s))] if lease_s else []
        try:
            for count in itertools.count(1):
                self._take(*await read_frame(self._reader))
                self._silent_beats = 0
                if count % _FRAMES_IN_A_TURN == 0:  # reading from a full buffer never yields
                    await asyncio.sleep(0)
                if self._writer.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
                    await self._writer.drain()  # a client that reads no replies may not go on asking
        finally:
            await cancel_and_wait(*beating, *(task for _, task in self._calls.values()))

    async def _beat(self, lease_s: float) -> None:
        """It counts beats and not seconds, so that a stall of this host is not held against the client."""
        while self._silent_beats <= BEATS:
            self._silent_beats += 1
            self._writer.write(BEAT)
            await asyncio.sleep(lease_s / BEATS)
        log.warning("a client of uid %d was silent for %g s, so its cells are destroyed", self._caller.uid, lease_s)
        self._writer.transport.abort()

    def _take(self, kind: Kind, number: int, payload: bytes) -> None:
        if kind is Kind.OPEN:
            if number <= self._last_number:
                raise ProtocolError("a request out of turn")
            self._last_number, call = number, Call(self._caller, number, self._writer)
            task = asyncio.create_task(self._answer(call, unpack(payload), crowded=len(self._calls) >= MAX_CALLS))
            self._calls[number] = (call, task)
            task.add_done_callback(functools.partial(self._finish, number))
        elif number in self._calls:  # else it has just ended, and the client will hear so
            call, task = self._calls[number]
            if kind is Kind.CANCEL:
                cancel_once(task)
            else:
                call.deliver(kind, payload)

    async def _answer(self, call: Call, opening: Message, crowded: bool) -> Reply:
        name = str(opening.get("op"))[:100]
        try:
            if crowded:
                raise InputError(f"More than {MAX_CALLS} requests are under way.", "Run fewer samples at once.")
            if not (handler := handlers().get(name)):
                raise HostError(f"The warden does not know the request `{name}`.", UPGRADE_WARDEN)
            asked = parse(handler.request, opening.get("arguments"), "the request")
            return await handler.function(self._warden, call, asked)
        except (StockadeError, GuestFileError) as error:
            return Failure.of(error)
        except Exception as error:
            if not (self._writer.is_closing() and isinstance(error, ConnectionError)):
                log.exception("%s failed", name)
            fix = f"Run `stockade doctor`, and see {self._warden.home.log}."
            return Failure.of(HostError(f"The warden failed at {name}: {error!r}.", fix))

    def _finish(self, number: int, task: asyncio.Task[Reply]) -> None:
        """Every request gets an answer, however it ended, since the connection stays open."""
        call, _ = self._calls.pop(number)
        reply = Failure.of(WardenGoneError()) if task.cancelled() else task.result()
        if len(payload := pack(reply.as_json())) > MAX_MESSAGE_BYTES:
            reply = Failure.of(HostError("The warden's answer is larger than 8 MiB.", "Ask about less at once."))
            payload = pack(reply.as_json())
        call.write(Kind.ERROR if isinstance(reply, Failure) else Kind.RESULT, payload)
