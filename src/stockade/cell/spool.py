"""Holds a command's output on disk while its client is not reading, so that the command need not wait."""

import asyncio
import contextlib
import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import IO, Self

from stockade.cell.channel import Output
from stockade.cell.deadline import Deadline
from stockade.cell.waiting import cancel_and_wait
from stockade.engine.framing import HEADER, Kind, encode

MAX_BYTES = 64 << 20  # for all of a cell's commands together
# A client that takes a chunk in this time is there, and only slower than the command. If such waits paused the
# deadline, a command could put its time-out off by flooding.
_PROMPT_S = 0.25

_held: Counter[Path] = Counter()


class Spool:
    """Leaving it hands over what it holds, unless the request was cancelled."""

    def __init__(self, directory: Path, output: Output, deadline: Deadline) -> None:
        self._directory, self._output, self._deadline = directory, output, deadline
        self._file: IO[bytes] | None = None
        self._length = 0
        self._sending: asyncio.Task[None] | None = None
        self._moved = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._sending:
            try:
                if kind is not asyncio.CancelledError:
                    await self._sending
            finally:
                await cancel_and_wait(self._sending)

    async def put(self, chunk: bytes, kind: Kind) -> None:
        while self._sending and not self._sending.done():
            if not self._length and await self._moves_promptly():
                continue
            if not self._sending.done() and self._hold(encode(kind, 0, chunk)):
                return
            while not self._sending.done():
                if not await self._moves_promptly():
                    with self._deadline.paused():
                        await self._moved.wait()
        if self._sending:
            self._sending.result()
        self._sending = asyncio.create_task(self._send(chunk, kind))

    async def _moves_promptly(self) -> bool:
        self._moved.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROMPT_S):
                await self._moved.wait()
        return self._moved.is_set()

    def _hold(self, frame: bytes) -> bool:
        """Whether there was room, within the cap and on the disk."""
        with contextlib.suppress(OSError):
            if _held[self._directory] + len(frame) <= MAX_BYTES:
                self._file = self._file or tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
                if os.pwrite(self._file.fileno(), frame, self._length) == len(frame):
                    self._length += len(frame)
                    _held[self._directory] += len(frame)
                    return True
        return False

    async def _send(self, chunk: bytes, kind: Kind) -> None:
        try:
            await self._output(chunk, kind)
            position = 0
            while self._file and position < self._length:
                self._moved.set()
                number, _, length = HEADER.unpack(os.pread(self._file.fileno(), HEADER.size, position))
                await self._output(os.pread(self._file.fileno(), length, position + HEADER.size), Kind(number))
                position += HEADER.size + length
        finally:
            self._moved.set()
            if self._file:
                self._file.close()
                _held[self._directory] -= self._length
                if not _held[self._directory]:
                    del _held[self._directory]
                self._file, self._length = None, 0
