"""One connection carries all of a client's requests, each as a numbered stream. It closes with the last of them.

It waits on bare descriptors, since anyio's own streams log an error if they are cancelled just as they become ready.
"""

import asyncio
import contextlib
import contextvars
import os
from collections.abc import Callable, Coroutine
from typing import Protocol, TypeVar

import anyio
import sniffio
from pydantic import ValidationError

from stockade.client.transport import Transport
from stockade.engine.framing import CHUNK_BYTES, HEADER, Kind, ProtocolError, decode_header, encode, pack, unpack
from stockade.errors import HostError
from stockade.wire.failures import Failure, WardenGoneError
from stockade.wire.message import Reply
from stockade.wire.version import Hello, mismatch

Said = TypeVar("Said", bound=Reply)
_pumps: set[asyncio.Task[None]] = set()  # asyncio keeps only a weak reference to a task


class Stream(Protocol):
    def deliver(self, kind: Kind, payload: bytes) -> None: ...

    def finish(self, outcome: Exception) -> None: ...


def decode(model: type[Said], payload: bytes) -> Said:
    try:
        return model.model_validate(unpack(payload))
    except ValidationError:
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
        self.closed = False

    @classmethod
    async def greet(cls, transport: Transport) -> "Connection":
        connection = cls(transport)
        try:
            connection.send(Kind.NOTE, 0, pack(Hello.ours().as_json()))
            kind, _, payload = await connection._next_frame()
            if kind is Kind.ERROR:
                raise decode(Failure, payload).as_error()
            if refusal := mismatch(Hello.ours(), decode(Hello, payload)):
                raise refusal
        except BaseException as error:
            transport.close()
            if isinstance(error, ProtocolError):
                raise broken(error) from None
            raise
        _in_background(connection._pump)
        return connection

    def add(self, stream: Stream) -> int:
        self._last_number += 1
        self._streams[self._last_number] = stream
        return self._last_number

    def remove(self, number: int) -> None:
        if self._streams.pop(number, None) and not self._streams:
            self.closed = True
            self._pumping.cancel()

    def send(self, kind: Kind, number: int, payload: bytes = b"") -> None:
        """It never waits, so no cancellation can leave half a frame. Each stream's window bounds what piles up."""
        if not self.closed:
            self._unsent += encode(kind, number, payload)
            if not self._backed_up.is_set() and not self._write_some():
                self._backed_up.set()

    def _write_some(self) -> bool:
        """Whether all has gone."""
        try:
            while self._unsent:
                del self._unsent[: os.write(self._transport.outgoing, self._unsent)]
        except BlockingIOError:
            return False
        except OSError:  # the warden has hung up, and its reason may still be there to read
            self._unsent.clear()
        return True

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

    async def _pump(self) -> None:
        failure: HostError = WardenGoneError()
        try:
            with self._pumping:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._write_backlog)
                    try:
                        with contextlib.suppress(WardenGoneError):
                            await self._deliver()
                    except ProtocolError as error:
                        failure = broken(error)
                    self.closed = True
                    group.cancel_scope.cancel()
        finally:
            self.closed = True
            self._transport.close()
            for stream in list(self._streams.values()):
                stream.finish(failure)

    async def _deliver(self) -> None:
        while True:
            kind, number, payload = await self._next_frame()
            if stream := self._streams.get(number):
                stream.deliver(kind, payload)


def _in_background(work: Callable[[], Coroutine[None, None, None]]) -> None:
    """Inspect opens a cell in one call and closes it in another, so no task group can span a connection's life."""
    if sniffio.current_async_library() == "trio":
        import trio

        trio.lowlevel.spawn_system_task(work)
    else:
        _pumps.add(task := asyncio.create_task(work(), context=contextvars.Context()))
        task.add_done_callback(_pumps.discard)
