"""One connection carries all of a client's requests, each as a numbered stream. It closes with the last of them.

It waits on bare descriptors, since anyio's own streams log an error if they are cancelled just as they become ready.
"""

import asyncio
import contextlib
import contextvars
import json
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Protocol, TypeVar

import anyio
import sniffio

from stockade.client import heartbeat
from stockade.client.transport import Link, Transport
from stockade.engine.framing import CHUNK_BYTES, HEADER, Kind, ProtocolError, decode_header, encode, pack
from stockade.errors import HostError, StockadeError
from stockade.wire.failures import Failure, WardenGoneError
from stockade.wire.message import Reply
from stockade.wire.version import BEAT, BEATS, Hello, mismatch

Said = TypeVar("Said", bound=Reply)
_GREETING_PATIENCE_S = 150  # a host may have to start its warden first
_LINGER_S = 10  # a link is slow to make, so it outlasts its last request by about this
_MAX_UNSENT_BYTES = 64 << 20
_MOST_DIGITS = 100
_pumps: set[asyncio.Task[None]] = set()  # asyncio keeps only a weak reference to a task


class Stream(Protocol):
    def deliver(self, kind: Kind, payload: bytes) -> None: ...

    def finish(self, outcome: Exception) -> None: ...


def _bounded(digits: str) -> int:
    """Sizes are divided and added to floats, which a number without a bound would overflow."""
    if len(digits) > _MOST_DIGITS:
        raise ValueError
    return int(digits)


def decode(model: type[Said], payload: bytes) -> Said:
    try:
        return model.model_validate(json.loads(payload, parse_int=_bounded))
    except (ValueError, RecursionError):
        raise ProtocolError(f"a malformed {model.__name__}") from None


def broken(error: ProtocolError) -> HostError:
    return HostError(f"The warden sent {error}.", "Run the same release of Stockade at both ends.")


class Connection:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        for descriptor in (transport.incoming, transport.outgoing):
            os.set_blocking(descriptor, False)
        self._received, self._unsent = bytearray(), bytearray()
        self._backed_up = anyio.Event()
        self._streams: dict[int, Stream] = {}
        self._last_number = 0
        self._pumping = anyio.CancelScope()
        self._writing = threading.Lock()  # the heartbeat writes too
        self._silent_beats = 0
        self._failure: StockadeError | None = None
        self.closed = False

    @classmethod
    async def greet(cls, transport: Transport) -> "Connection":
        connection = cls(transport)
        try:
            await (connection._greet_far(transport.link) if transport.link else connection._greet(Hello.ours()))
        except BaseException as error:
            transport.close()
            if isinstance(error, ProtocolError):
                raise broken(error) from None
            raise
        in_background(connection._pump)
        return connection

    async def _greet(self, ours: Hello) -> None:
        self.send(Kind.NOTE, 0, pack(ours.as_json()))
        kind, _, payload = await self._next_frame()
        if kind is Kind.ERROR:
            raise decode(Failure, payload).model_copy(update={"errno": None}).as_error()
        if refusal := mismatch(ours, decode(Hello, payload)):
            raise refusal

    async def _greet_far(self, link: Link) -> None:
        try:
            with anyio.move_on_after(_GREETING_PATIENCE_S):
                return await self._greet(Hello.ours(link.lease_s))
        except WardenGoneError as gone:
            raise await anyio.to_thread.run_sync(link.failure) or gone from None
        except ProtocolError:
            fix = "See that its login scripts print nothing, and that any forced command is `stockade serve --stdio`."
            raise HostError(f"What {link.name} sent is not a warden's greeting.", fix) from None
        except StockadeError as error:
            raise HostError(f"{link.name}: {error.message}", error.fix) from None
        raise HostError(f"{link.name} did not answer in {_GREETING_PATIENCE_S} s.", "Run `stockade doctor` on it.")

    def hang_up(self, failure: StockadeError) -> None:
        """Every request ends with this, and the warden destroys what they held."""
        self._failure, self.closed = self._failure or failure, True
        self._pumping.cancel()

    @property
    def is_backed_up(self) -> bool:
        """Credit is the warden's word, and one that reads nothing could grant it without end."""
        return len(self._unsent) > _MAX_UNSENT_BYTES

    def add(self, stream: Stream) -> int:
        self._last_number += 1
        self._streams[self._last_number] = stream
        return self._last_number

    def remove(self, number: int) -> None:
        if self._streams.pop(number, None) and not self._streams and not self._transport.link:
            self.closed = True
            self._pumping.cancel()

    def send(self, kind: Kind, number: int, payload: bytes = b"") -> None:
        """It never waits, so no cancellation can leave half a frame. Each stream's window bounds what piles up."""
        if not self.closed:
            with self._writing:
                self._unsent += encode(kind, number, payload)
            if not self._backed_up.is_set() and not self._write_some():
                self._backed_up.set()

    def _write_some(self) -> bool:
        """Whether all has gone."""
        with self._writing:
            try:
                while self._unsent:
                    del self._unsent[: os.write(self._transport.outgoing, self._unsent)]
            except BlockingIOError:
                return False
            except OSError:  # the warden has hung up, and its reason may still be there to read
                self._unsent.clear()
        return True

    def _beat(self) -> None:
        with self._writing:
            self._unsent += b"" if self._unsent else BEAT
        self._write_some()

    async def _mind(self, link: Link) -> None:
        """It counts beats and not seconds, so that a stall of this process is not held against the host."""
        heartbeat.start(self._beat, interval_s := link.lease_s / BEATS)
        idle_s, last_number = 0.0, self._last_number
        while self._silent_beats <= BEATS and idle_s < _LINGER_S:
            self._silent_beats += 1
            await anyio.sleep(interval_s)
            idle_s = 0 if self._streams or last_number != self._last_number else idle_s + interval_s
            last_number = self._last_number
        self.hang_up(WardenGoneError(f"{link.name} was silent for {link.lease_s:g} s, so its cells are lost."))

    async def _write_backlog(self) -> None:
        while True:
            await self._backed_up.wait()
            while not self._write_some():
                await anyio.wait_writable(self._transport.outgoing)
            self._backed_up = anyio.Event()

    async def _next_frame(self) -> tuple[Kind, int, bytes]:
        await self._read_up_to(HEADER.size)
        kind, number, length = decode_header(bytes(self._received[: HEADER.size]))
        await self._read_up_to(end := HEADER.size + length)
        payload = bytes(self._received[HEADER.size : end])
        del self._received[:end]
        return kind, number, payload

    async def _read_up_to(self, length: int) -> None:
        while len(self._received) < length:
            await anyio.wait_readable(self._transport.incoming)
            try:
                part = os.read(self._transport.incoming, CHUNK_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                part = b""
            if not part:
                raise WardenGoneError
            self._received += part
            self._silent_beats = 0

    async def _pump(self) -> None:
        link = self._transport.link
        try:
            with self._pumping:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._write_backlog)
                    if link:
                        group.start_soon(self._mind, link)
                    try:
                        with contextlib.suppress(WardenGoneError):
                            await self._deliver()
                    except ProtocolError as error:
                        self._failure = broken(error)
                    self.closed = True
                    group.cancel_scope.cancel()
        finally:
            self.closed = True
            heartbeat.stop(self._beat)
            self._transport.close()
            lost = link and WardenGoneError(f"The link to {link.name} or its warden has gone, and its cells with it.")
            for stream in list(self._streams.values()):
                stream.finish(self._failure or lost or WardenGoneError())

    async def _deliver(self) -> None:
        while True:
            kind, number, payload = await self._next_frame()
            if stream := self._streams.get(number):
                stream.deliver(kind, payload)


def in_background(work: Callable[[], Coroutine[None, None, None]]) -> None:
    """Inspect opens a cell in one call and closes it in another, so no task group can span a connection's life."""
    if sniffio.current_async_library() == "trio":
        import trio

        trio.lowlevel.spawn_system_task(work)
    else:
        _pumps.add(task := asyncio.create_task(work(), context=contextvars.Context()))
        task.add_done_callback(_pumps.discard)
