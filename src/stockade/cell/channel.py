"""The warden's end of an engine's channel. The engine may be a guest's by now, so nothing that it sends is believed.

Lengths are checked before anything is read, a stream may be only one window ahead of its reader, and a breach of the
protocol ends the channel. Deadlines are the caller's, and run on the host.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator

from stockade.engine.framing import (
    CHUNK_BYTES,
    CREDIT,
    HEADER,
    WINDOW_BYTES,
    Kind,
    Message,
    ProtocolError,
    decode_header,
    encode,
    pack,
    unpack,
)

Output = Callable[[bytes, Kind], Awaitable[None]]
_MESSAGES = (Kind.NOTE, Kind.RESULT, Kind.ERROR)
_FRAMES_IN_A_TURN, _TURN_S = 32, 0.005
# Honest JSON decodes in a moment, but a frame of nested lists takes tens of milliseconds.
_REST_PER_DECODING = 9


class EngineRefusal(Exception):
    """The engine answered with an error. `details` are its own words."""

    def __init__(self, details: Message) -> None:
        super().__init__(str(details.get("message"))[:2000])
        self.details = details


class Stream:
    def __init__(self, channel: "Channel", number: int) -> None:
        self._channel, self._number = channel, number
        self._unread = {Kind.DATA: bytearray(), Kind.STDERR: bytearray()}
        self._their_credit = self._our_credit = WINDOW_BYTES
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._outcome: Message | Exception = {}
        self.finished = asyncio.Event()

    def send(self, kind: Kind, payload: bytes = b"") -> None:
        if not self.finished.is_set():
            self._channel.writer.write(encode(kind, self._number, payload))

    async def feed(self, body: AsyncIterable[bytes]) -> int:
        """Returns how many bytes the body held."""
        total = 0
        async for chunk in body:
            while self._our_credit < len(chunk) and not self.finished.is_set():
                self._writable.clear()
                await self._writable.wait()
            self._our_credit -= len(chunk)
            total += len(chunk)
            self.send(Kind.DATA, chunk)
            with contextlib.suppress(ConnectionError):
                await self._channel.writer.drain()
        self.send(Kind.END)
        return total

    async def result(self, output: Output | None = None) -> Message:
        """Hand all output over, then give the answer."""
        while not self.finished.is_set() or any(self._unread.values()):
            await self._readable.wait()
            self._readable.clear()
            for kind, unread in self._unread.items():
                while chunk := bytes(unread[:CHUNK_BYTES]):
                    del unread[: len(chunk)]
                    if output:
                        await output(chunk, kind)
                    self._their_credit += len(chunk)
                    self.send(Kind.CREDIT, CREDIT.pack(len(chunk)))
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def deliver(self, kind: Kind, payload: bytes, message: Message) -> None:
        if kind in self._unread:
            self._their_credit -= len(payload)
            if self._their_credit < 0:
                raise ProtocolError("more output than there was room for")
            self._unread[kind] += payload
            self._readable.set()
        elif kind is Kind.CREDIT and len(payload) == CREDIT.size:
            self._our_credit = min(WINDOW_BYTES, self._our_credit + CREDIT.unpack(payload)[0])
            self._writable.set()
        elif kind in (Kind.RESULT, Kind.ERROR):
            self.finish(message if kind is Kind.RESULT else EngineRefusal(message))
        else:
            raise ProtocolError(f"an unexpected {kind.name} frame")

    def finish(self, outcome: Message | Exception) -> None:
        if not self.finished.is_set():
            self._outcome = outcome
            for event in (self.finished, self._readable, self._writable):
                event.set()


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._streams: dict[int, Stream] = {}
        self._last_number = 0
        self._failure: Exception | None = None
        self.on_note: Callable[[Message], None] = lambda note: None

    @contextlib.contextmanager
    def open(self, operation: str, arguments: Message | None = None, *, is_last: bool = False) -> Iterator[Stream]:
        """Leaving before the answer has come cancels the request. One that `is_last` may follow `fail`."""
        if self._failure and not is_last:
            raise self._failure
        number = self._last_number = self._last_number + 1
        stream = self._streams[number] = Stream(self, number)
        try:
            stream.send(Kind.OPEN, pack({"op": operation, **(arguments or {})}))
            yield stream
        finally:
            stream.send(Kind.CANCEL)
            del self._streams[number]

    async def ask(self, operation: str, arguments: Message | None = None) -> Message:
        with self.open(operation, arguments) as stream:
            return await stream.result()

    def fail(self, error: Exception) -> None:
        """Raise `error` in every request, pending or to come."""
        self._failure = self._failure or error
        for stream in self._streams.values():
            stream.finish(self._failure)

    async def listen(self) -> str | None:
        """Read until the channel ends. Returns how the engine broke the protocol, or None if it only hung up."""
        try:
            while True:
                await asyncio.sleep(await self._take_turn())
        except ProtocolError as error:
            return str(error)
        except (EOFError, OSError):
            return None

    async def _take_turn(self) -> float:
        """Returns how long to rest. Reading from a full buffer never yields, and other cells are waiting."""
        busy_s = 0.0
        for _ in range(_FRAMES_IN_A_TURN):
            kind, number, length = decode_header(await self._reader.readexactly(HEADER.size), CHUNK_BYTES)
            payload = await self._reader.readexactly(length)
            began = time.thread_time()
            message = unpack(payload) if kind in _MESSAGES else {}
            decoding_s = time.thread_time() - began
            self._deliver(kind, number, payload, message)
            busy_s += time.thread_time() - began
            if busy_s > _TURN_S:
                return decoding_s * _REST_PER_DECODING
        return 0

    def _deliver(self, kind: Kind, number: int, payload: bytes, message: Message) -> None:
        if number == 0 and kind is Kind.NOTE:
            self.on_note(message)
        elif not 0 < number <= self._last_number:
            raise ProtocolError(f"a frame for stream {number}, which was never opened")
        elif stream := self._streams.get(number):
            stream.deliver(kind, payload, message)
