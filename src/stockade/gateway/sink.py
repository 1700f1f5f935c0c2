"""Plays the internet: answers for any name, records what was sent, and replays recorded responses."""

import functools
import hashlib
import json
import os
from typing import Any

import h11

from stockade.gateway.flow import Flow
from stockade.gateway.http import Peer, head_bytes
from stockade.gateway.streams import CHUNK_BYTES

RECORDED_BODY_BYTES = 2048
RECORDED_HEAD_BYTES = 4096


class Recordings:
    """Reads the file that the warden wrote: bodies, then an index of them, then the index's offset."""

    def __init__(self, descriptor: int) -> None:
        end = os.fstat(descriptor).st_size - 8
        start = int.from_bytes(os.pread(descriptor, 8, end))
        self._waiting: dict[str, list[dict[str, Any]]] = json.loads(os.pread(descriptor, end - start, start))

    def take(self, method: str, url: str) -> dict[str, Any] | None:
        """A request's recorded responses come in their order, and the last one repeats."""
        if not (responses := self._waiting.get(f"{method} {url}")):
            return None
        return responses.pop(0) if len(responses) > 1 else responses[0]


_recordings = functools.cache(Recordings)


async def answer(flow: Flow, cell: Peer, request: h11.Request) -> None:
    flow.state.charge_request()
    head = b"\n".join(b"%s: %s" % pair for pair in request.headers.raw_items())
    method, path = request.method.decode(), request.target.decode()
    descriptor = flow.state.settings.recordings
    url = f"{'https' if flow.tls else 'http'}://{flow.name}:{flow.port}{path}"
    response = None if descriptor is None else _recordings(descriptor).take(method, url)
    digest, start, size = hashlib.sha256(), b"", 0
    try:
        flow.charge(head_bytes(request))
        async for data in cell.body():
            flow.charge(data)
            digest.update(data)
            start, size = start + data[: RECORDED_BODY_BYTES - len(start)], size + len(data)
    finally:
        flow.event(
            "net.request",
            method=method[:32],
            path=path[:2048],
            allowed=True,
            outside=False,
            sink=True,
            tls=flow.tls,
            replayed=response is not None,
            headers=head[:RECORDED_HEAD_BYTES].decode(errors="surrogateescape"),
            body=start.decode(errors="surrogateescape"),
            body_bytes=size,
            body_sha256=digest.hexdigest(),
        )
    if descriptor is None or response is None:
        return await cell.say(request, 200, "OK\n")
    await cell.start_response(response["status"], response["headers"], response["length"])
    offset, end = response["offset"], response["offset"] + response["length"]
    while offset < end and method != "HEAD" and response["status"] not in (204, 304):
        await cell.send(h11.Data(os.pread(descriptor, min(CHUNK_BYTES, end - offset), offset)))
        offset += CHUNK_BYTES
    return await cell.send(h11.EndOfMessage())
