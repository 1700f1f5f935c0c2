"""One request under way, as its handler sees it: the caller, the body coming in, and output and notes going out."""

import asyncio
from collections.abc import AsyncIterator, Callable

from pydantic import ValidationError

from stockade.engine.framing import CHUNK_BYTES, CREDIT, WINDOW_BYTES, Kind, ProtocolError, encode, pack, unpack
from stockade.warden.principal import Principal
from stockade.wire.message import Reply
from stockade.wire.notes import Note, Notice, WindowSize


class Call:
    """A handler is cancelled when its client gives up or hangs up, so a request that stays open is a lease."""

    def __init__(self, caller: Principal, number: int, writer: asyncio.StreamWriter) -> None:
        self.caller, self._number, self._writer = caller, number, writer
        self.on_resize: Callable[[WindowSize], None] = lambda size: None
        self._unread = bytearray()
        self._their_credit = self._our_credit = WINDOW_BYTES
        self._ends = 0  # the first closes the body, and a second gives a lease back
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    async def body(self) -> AsyncIterator[bytes]:
        while self._unread or not self._ends:
            if chunk := bytes(self._unread[:CHUNK_BYTES]):
                del self._unread[: len(chunk)]
                self._their_credit += len(chunk)
                if not self._ends:
                    self.write(Kind.CREDIT, CREDIT.pack(len(chunk)))
                yield chunk
            else:
                await _next(self._readable)

    async def end_of_lease(self) -> None:
        while self._ends < 2:
            await _next(self._readable)

    async def send(self, payload: bytes, kind: Kind = Kind.DATA) -> None:
        """Send output, once the client has room for it."""
        for start in range(0, len(payload), CHUNK_BYTES):
            chunk = payload[start : start + CHUNK_BYTES]
            while self._our_credit < len(chunk):
                await _next(self._writable)
            self._our_credit -= len(chunk)
            self.write(kind, chunk)
            await self._writer.drain()

    def progress(self, text: str) -> None:
        self._note(Note(progress=text))

    def notify(self, notice: Notice) -> None:
        self._note(Note(notice=notice))

    def opened_run(self, run: str) -> None:
        self._note(Note(run=run))

    def ready(self, opened: Reply) -> None:
        self._note(Note(ready=opened.as_json()))

    def _note(self, note: Note) -> None:
        """Notes are few, so none waits for a slow client."""
        self.write(Kind.NOTE, pack(note.as_json()))

    def write(self, kind: Kind, payload: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(kind, self._number, payload))

    def deliver(self, kind: Kind, payload: bytes) -> None:
        if kind is Kind.DATA and not self._ends and len(payload) <= self._their_credit:
            self._their_credit -= len(payload)
            self._unread += payload
            self._readable.set()
        elif kind is Kind.END:
            self._ends += 1
            self._readable.set()
        elif kind is Kind.CREDIT and len(payload) == CREDIT.size:
            self._our_credit = min(WINDOW_BYTES, self._our_credit + CREDIT.unpack(payload)[0])
            self._writable.set()
        elif kind is Kind.NOTE:
            try:
                self.on_resize(WindowSize.model_validate(unpack(payload)))
            except ValidationError:
                raise ProtocolError("a note that is no window size") from None
        else:
            raise ProtocolError(f"an unexpected {kind.name} frame")


async def _next(event: asyncio.Event) -> None:
    event.clear()
    await event.wait()
