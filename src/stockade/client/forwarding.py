"""Listens on the caller's loopback, and carries each connection to a cell's port as a request of its own."""

import contextlib
import os
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import anyio
from anyio.abc import SocketAttribute, SocketListener, SocketStream

from stockade.client.warden import begin, take_lease
from stockade.errors import InputError, StockadeError
from stockade.wire.ports import Connect, OpenForward

_LOOPBACK = "127.0.0.1"
_HUNG_UP = (anyio.BrokenResourceError, anyio.ClosedResourceError)

Say = Callable[[str], None]


async def forward(cell: str, service: str, port: int, local_port: int, on_listening: Say, on_failure: Say) -> None:
    """Returns once the cell has ended."""
    asked = Connect(cell=cell, service=service, port=port)

    async def serve(connection: SocketStream) -> None:
        async with connection:
            try:
                _refuse_others(connection)
                await _carry(connection, asked)
            except* StockadeError as errors:
                on_failure(str(errors.exceptions[0]))
            except* (*_HUNG_UP, anyio.TypedAttributeLookupError):
                pass

    async with await _listen(local_port) as listener:
        held = await take_lease(OpenForward(cell=cell, service=service, port=port))
        with contextlib.closing(held.exchange):
            on_listening(f"{_LOOPBACK}:{listener.extra(SocketAttribute.local_port)}")
            async with anyio.create_task_group() as group:
                group.start_soon(listener.serve, serve)
                while not held.exchange.finished:
                    await held.exchange.changed()
                group.cancel_scope.cancel()
            await held.exchange.reply()


async def _listen(port: int) -> SocketListener:
    try:
        [listener] = (await anyio.create_tcp_listener(local_host=_LOOPBACK, local_port=port)).listeners
    except OSError as error:
        fix = "Give another --port, or none."
        raise InputError(f"Cannot listen on {_LOOPBACK}:{port}: {error.strerror}.", fix) from None
    assert isinstance(listener, SocketListener)
    return listener


async def _carry(connection: SocketStream, asked: Connect) -> None:
    async def inward() -> AsyncIterator[bytes]:
        async for chunk in connection:
            yield chunk

    with contextlib.closing(await begin(asked)) as exchange:
        async with anyio.create_task_group() as group:
            group.start_soon(exchange.send_body, inward())
            async with contextlib.aclosing(exchange.output()) as output:
                async for _, chunk in output:
                    await connection.send(chunk)
            group.cancel_scope.cancel()
        await exchange.reply()


def _refuse_others(connection: SocketStream) -> None:
    """Loopback is open to every user of this machine, and a cell is its owner's. Only Linux says who has connected."""
    if sys.platform != "linux":
        return
    ends = [connection.extra(SocketAttribute.remote_address), connection.extra(SocketAttribute.local_address)]
    wanted = [_as_listed(end[0], int(end[1])) for end in ends]
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            # A socket that its process has already closed has no inode, and is listed as root's.
            is_theirs = [end[-len(wanted[0]) :] for end in fields[1:3]] == wanted and fields[9] != "0"
            if is_theirs and int(fields[7]) in (0, os.geteuid()):
                return
    raise InputError("A connection was refused, since it is not one of your own.")


def _as_listed(address: str, port: int) -> str:
    return f"{int.from_bytes(map(int, address.split('.')), sys.byteorder):08X}:{port:04X}"
