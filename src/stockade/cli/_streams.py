"""Joins this process's own streams, or its terminal, to a command in a cell."""

import contextlib
import os
import signal
import sys
import termios
import tty
from collections.abc import AsyncIterator, Iterator

import anyio

from stockade.client.exchange import Exchange
from stockade.client.warden import begin
from stockade.engine.framing import CHUNK_BYTES
from stockade.wire.cells import Exec, Exited
from stockade.wire.notes import WindowSize


async def attach(asked: Exec, *, terminal: bool) -> int:
    """Run the command and return its status. Output passes as it is: the caller asked for exactly these bytes."""
    joined = {"input": True, "attached": True, "terminal": _window_size() if terminal else None}
    exchange = await begin(asked.model_copy(update=joined))
    try:
        with contextlib.closing(exchange), _raw_mode() if terminal else contextlib.nullcontext():
            async with anyio.create_task_group() as group:
                group.start_soon(exchange.send_body, _input())
                if terminal:
                    group.start_soon(_send_window_sizes, exchange)
                exited = await exchange.reply(lambda chunk: _write(1, chunk), lambda chunk: _write(2, chunk))
                group.cancel_scope.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return exited.status


async def _input() -> AsyncIterator[bytes]:
    while sys.stdin:
        with contextlib.suppress(PermissionError):  # a regular file cannot be waited for, and need not be
            await anyio.wait_readable(0)
        if not (chunk := os.read(0, CHUNK_BYTES)):
            return
        yield chunk


async def _send_window_sizes(exchange: Exchange[Exited]) -> None:
    with anyio.open_signal_receiver(signal.SIGWINCH) as changes:
        async for _ in changes:
            exchange.resize(_window_size())


def _window_size() -> WindowSize:
    rows, columns = termios.tcgetwinsize(0)
    return WindowSize(rows=rows, columns=columns)


def _write(descriptor: int, chunk: bytes) -> None:
    with open(descriptor, "wb", closefd=False) as stream:
        stream.write(chunk)


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0)
    try:
        yield
    finally:
        # What the guest made the terminal answer must not be left as input for the operator's own shell.
        termios.tcsetattr(0, termios.TCSAFLUSH, before)
