"""Joins this process's own streams, or its terminal, to a command in a cell."""

import contextlib
import os
import signal
import sys
import termios
import tty
from collections.abc import AsyncIterator, Iterator

import anyio

from stockade.client.connection import Connection
from stockade.engine.framing import CHUNK_BYTES, Kind, Message, pack


async def attach(arguments: Message, *, terminal: bool) -> int:
    """Run a `cell.exec` and return its status. Output passes as it is: the caller asked for exactly these bytes."""
    arguments = arguments | {"input": True, "terminal": _window_size() if terminal else None}
    connection = await Connection.open("cell.exec", arguments)
    try:
        with _raw_mode() if terminal else contextlib.nullcontext():
            async with anyio.create_task_group() as group:
                sending = anyio.Lock()
                group.start_soon(_send_input, connection, sending)
                if terminal:
                    group.start_soon(_send_window_sizes, connection, sending)
                answer = await connection.result(None, lambda chunk: _write(1, chunk), lambda chunk: _write(2, chunk))
                group.cancel_scope.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        await connection.close()
    return int(answer["status"])


async def _send_input(connection: Connection, sending: anyio.Lock) -> None:
    async for chunk in _input():
        async with sending:
            await connection.send(Kind.DATA, chunk)
    async with sending:
        await connection.send(Kind.END)


async def _input() -> AsyncIterator[bytes]:
    while sys.stdin:
        with contextlib.suppress(PermissionError):  # a regular file cannot be waited for, and need not be
            await anyio.wait_readable(0)
        if not (chunk := os.read(0, CHUNK_BYTES)):
            return
        yield chunk


async def _send_window_sizes(connection: Connection, sending: anyio.Lock) -> None:
    with anyio.open_signal_receiver(signal.SIGWINCH) as changes:
        async for _ in changes:
            async with sending:
                await connection.send(Kind.NOTE, pack(_window_size()))


def _window_size() -> Message:
    rows, columns = termios.tcgetwinsize(0)
    return {"rows": rows, "columns": columns}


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
