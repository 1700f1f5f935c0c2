"""Serves the stocked packages as static files. There is no upstream: what is not in the folder does not exist."""

import asyncio
import os
import re
from urllib.parse import unquote

import h11

from stockade.gateway.flow import Flow
from stockade.gateway.http import Peer, head_bytes
from stockade.gateway.rules import MIRROR_ROOT, Refusal
from stockade.gateway.streams import CHUNK_BYTES

_PATH = re.compile(r"(?:/[A-Za-z0-9][A-Za-z0-9._+~%!:-]{0,250}){1,8}")


def locate(target: str) -> str | None:
    """The file for a request. No part of it starts with a dot, so it cannot leave the folder."""
    path = unquote(target)
    path += "index.html" if path.endswith("/") else ""
    return MIRROR_ROOT + path if _PATH.fullmatch(path) else None


def _subject(target: str) -> dict[str, str | None]:
    parts = unquote(target[:2048], errors="surrogateescape").strip("/").split("/")
    ecosystem = "debian" if parts[0] == "debian" else "python" if len(parts) > 1 else None
    index = ecosystem == "debian" and len(parts) == 2 and not parts[1].endswith(".deb")
    return {"ecosystem": ecosystem, "package": parts[-1] if ecosystem and not index else None, "path": target[:2048]}


async def answer(flow: Flow, cell: Peer, request: h11.Request) -> None:
    if request.method not in (b"GET", b"HEAD"):
        raise Refusal("the mirror is read-only", 405)
    if not isinstance(await cell.next(), h11.EndOfMessage):
        raise Refusal("the mirror takes no request body", 400)
    flow.recorded = True
    flow.kept.feed(head_bytes(request))
    target = request.target.decode()
    file = locate(target)
    found = file is not None and os.path.isfile(file)
    if found or target not in flow.state.settings.expected_absent:
        flow.state.reporter.event("mirror.request", found=found, **_subject(target))
    if not file or not found:
        return await cell.say(request, 404, "This is not stocked in Stockade's mirror.\n")
    with open(file, "rb", buffering=0) as stocked:
        kind = "text/html" if file.endswith(".html") else "application/octet-stream"
        await cell.start_response(200, [("Content-Type", kind)], os.fstat(stocked.fileno()).st_size)
        while request.method == b"GET" and (data := stocked.read(CHUNK_BYTES)):
            await cell.send(h11.Data(data))
            await asyncio.sleep(0)  # a fast reader never makes this task wait
    return await cell.send(h11.EndOfMessage())
