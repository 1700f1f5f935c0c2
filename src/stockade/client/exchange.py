"""One request under way: its body going out, and its output, notes and reply coming back."""

import contextlib
import contextvars
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from typing import Generic

import anyio

from stockade.client.connection import Connection, decode
from stockade.engine.framing import CHUNK_BYTES, CREDIT, WINDOW_BYTES, Kind, ProtocolError, pack
from stockade.errors import StockadeError
from stockade.wire.failures import Failure, WardenGoneError
from stockade.wire.message import Answer
from stockade.wire.notes import Note, WindowSize

Body = Iterable[bytes] | AsyncIterable[bytes]
OnBytes = Callable[[bytes], object] | None
OnNote = Callable[[Note], object] | None
_CRUMBS = 1024


class Exchange(Generic[Answer]):
    """Closing it before the reply has come cancels the request."""

    def __init__(
        self, connection: Connection, opening: bytes, reply_type: type[Answer], on_note: OnNote, screen: OnBytes = None
    ) -> None:
        self._screen = screen
        self._connection, self._reply_type, self._on_note = connection, reply_type, on_note
        self._context = contextvars.copy_context()  # a note is heard as part of the sample that asked
        self._unread: deque[tuple[Kind, bytes]] = deque()
        self._our_credit = self._their_credit = WINDOW_BYTES
        self._taken = 0
        self._changed = anyio.Event()
        self._outcome: Answer | Exception | None = None
        self._on_finish: Callable[[Answer | Exception], object] = lambda outcome: None
        self._number = connection.add(self)
        self._send(Kind.OPEN, opening)

    @property
    def finished(self) -> bool:
        return self._outcome is not None

    def when_finished(self, listener: Callable[[Answer | Exception], object]) -> None:
        """`listener` gets the reply, or the error in its place. It must not raise."""
        self._on_finish = listener
        if self._outcome is not None:
            listener(self._outcome)

    async def changed(self) -> None:
        """Wait for the next thing that the warden says of this request."""
        if self._changed.is_set():
            self._changed = anyio.Event()
        await self._changed.wait()

    async def send_body(self, body: Body) -> None:
        if isinstance(body, AsyncIterable):
            async for piece in body:
                if not await self.send(piece):
                    return
        else:
            for piece in body:
                if not await self.send(piece):
                    return
        self.end()

    def end(self) -> None:
        self._send(Kind.END)

    def resize(self, size: WindowSize) -> None:
        self._send(Kind.NOTE, pack(size.model_dump()))

    async def output(self) -> AsyncGenerator[tuple[Kind, bytes], None]:
        """For a reader that may have to wait. The warden stays no more than a window ahead of it."""
        while self._unread or self._outcome is None:
            if not self._unread:
                await self.changed()
                continue
            kind, payload = self._unread.popleft()
            self._grant(len(payload))
            yield kind, payload

    async def reply(self, on_data: OnBytes = None, on_stderr: OnBytes = None) -> Answer:
        """Hand all output over, then give the reply."""
        async with contextlib.aclosing(self.output()) as output:
            async for kind, payload in output:
                if listener := on_data if kind is Kind.DATA else on_stderr:
                    listener(payload)
        assert self._outcome is not None
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def close(self) -> None:
        self._send(Kind.CANCEL)
        self.finish(WardenGoneError())

    def hang_up(self, failure: StockadeError) -> None:
        """End this request and every other on its connection, if it is still under way."""
        if not self.finished:
            self._connection.hang_up(failure)

    def deliver(self, kind: Kind, payload: bytes) -> None:
        if kind in (Kind.DATA, Kind.STDERR) and 0 < len(payload) <= self._their_credit:
            self._their_credit -= len(payload)
            self._keep(kind, payload)
        elif kind is Kind.CREDIT and len(payload) == CREDIT.size:
            self._our_credit = min(WINDOW_BYTES, self._our_credit + CREDIT.unpack(payload)[0])
        elif kind is Kind.NOTE:
            self._hear(decode(Note, payload))
        elif kind is Kind.RESULT:
            self.finish(decode(self._reply_type, payload))
        elif kind is Kind.ERROR:
            self.finish(decode(Failure, payload).as_error())
        else:
            raise ProtocolError(f"an unexpected {kind.name} frame of {len(payload)} bytes")
        self._changed.set()

    def finish(self, outcome: Answer | Exception) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self._connection.remove(self._number)
            self._context.copy().run(self._on_finish, outcome)
            self._changed.set()

    def _keep(self, kind: Kind, payload: bytes) -> None:
        """Crumbs that pile up are joined, or a window of single bytes would cost a hundred times its size."""
        for back in (-1, -2) if len(self._unread) > _CRUMBS else ():
            if self._unread[back][0] is kind:
                if len(self._unread[back][1]) < _CRUMBS:
                    self._unread[back] = (kind, self._unread[back][1] + payload)
                    return
                break
        self._unread.append((kind, payload))

    def _hear(self, note: Note) -> None:
        try:
            if self._on_note:
                self._context.run(self._on_note, note)
        except Exception as error:  # the caller's own code, which must not end the other requests
            self._send(Kind.CANCEL)
            self.finish(error)

    async def send(self, piece: bytes) -> bool:
        """One piece of the body. Returns whether more is wanted."""
        if self._screen:
            self._screen(piece)
        for start in range(0, len(piece), CHUNK_BYTES):
            chunk = piece[start : start + CHUNK_BYTES]
            await anyio.lowlevel.checkpoint()
            while self._our_credit < len(chunk) and not self.finished:
                await self.changed()
            while self._connection.is_backed_up and not self.finished:
                await anyio.sleep(0.05)
            self._our_credit -= len(chunk)
            self._send(Kind.DATA, chunk)
        return not self.finished

    def _grant(self, length: int) -> None:
        self._taken += length
        if self._taken >= CHUNK_BYTES:  # most output is small, and needs no answer
            self._their_credit += self._taken
            self._send(Kind.CREDIT, CREDIT.pack(self._taken))
            self._taken = 0

    def _send(self, kind: Kind, payload: bytes = b"") -> None:
        if not self.finished:
            self._connection.send(kind, self._number, payload)
