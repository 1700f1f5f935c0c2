"""A listener on this host's loopback, which the drill and the doctor let a cell reach through its gateway."""

import contextlib
from collections.abc import AsyncIterator

import anyio
from anyio.abc import SocketAttribute, SocketStream

from stockade.host.steps import first_error

DECOY = "decoy.stockade-drill.test"


@contextlib.asynccontextmanager
async def listening_decoy() -> AsyncIterator[int]:
    """Gives its port. It answers anything with status 204."""
    with first_error():
        async with await anyio.create_tcp_listener(local_host="127.0.0.1") as decoy, anyio.create_task_group() as group:
            group.start_soon(decoy.serve, _answer)
            yield decoy.extra(SocketAttribute.local_port)
            group.cancel_scope.cancel()


def egress_to_decoy(port: int) -> dict[str, object]:
    return {"allow": [f"{DECOY}:{port}"], "hosts": {DECOY: "127.0.0.1"}}


async def _answer(stream: SocketStream) -> None:
    async with stream:
        with contextlib.suppress(anyio.EndOfStream, anyio.BrokenResourceError):
            await stream.receive()
            await stream.send(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
