"""One side of an HTTP/1.1 conversation. h11 parses every message, and writes it anew for the other side."""

import http
from collections.abc import AsyncIterator, Iterable

import h11

from stockade.gateway.rules import Refusal
from stockade.gateway.streams import Stream
from stockade.spec.names import host_name, port_number

MAX_HEAD_BYTES = 32 << 10

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te", b"upgrade", b"expect"}


class Peer:
    def __init__(self, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)

    async def next(self) -> h11.Event:
        while not isinstance(event := self.http.next_event(), h11.Event):
            self.http.receive_data(await self.stream.receive())
        return event

    async def body(self) -> AsyncIterator[bytes]:
        """Trailers are dropped: they are headers that come after the check."""
        if self.http.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self.next(), h11.Data):
            yield event.data

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join([part for event in events for part in self.http.send_with_data_passthrough(event) or ()]):
            await self.stream.send(data)

    async def start_response(self, status: int, headers: Iterable[tuple[str, str]], length: int) -> None:
        sized = [] if status in (204, 304) else [("Content-Length", str(length))]
        phrase = next((known.phrase for known in http.HTTPStatus if known == status), "")
        encoded = [(name.encode(), value.encode()) for name, value in (*headers, *sized)]
        await self.send(h11.Response(status_code=status, reason=phrase, headers=encoded))

    async def say(self, request: h11.Request | None, status: int, text: str, *headers: tuple[str, str]) -> None:
        body = text.encode(errors="surrogateescape")
        await self.start_response(status, [("Content-Type", "text/plain; charset=utf-8"), *headers], len(body))
        await self.send(h11.Data(b"" if request and request.method == b"HEAD" else body), h11.EndOfMessage())

    def next_cycle(self) -> bool:
        """Whether the connection can carry another request."""
        if reusable := self.http.our_state is h11.DONE and self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return reusable


def header(message: h11.Request | h11.Response, name: bytes) -> bytes | None:
    return next((value for key, value in message.headers if key == name), None)


def end_to_end(message: h11.Request | h11.Response, without: Iterable[bytes] = ()) -> Headers:
    dropped = _HOP_BY_HOP.union(without)
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


def head_bytes(request: h11.Request) -> bytes:
    lines = b"".join(b"%s: %s\r\n" % pair for pair in request.headers.raw_items())
    return b"%s %s HTTP/1.1\r\n%s\r\n" % (request.method, request.target, lines)


def check_request(request: h11.Request, name: str, port: int) -> None:
    """Refuse a request that a server could take to be for another host, or could frame in another way."""
    if len(head_bytes(request)) > MAX_HEAD_BYTES:
        raise Refusal("an oversized HTTP request head", 431)
    if request.http_version not in (b"1.0", b"1.1"):
        raise Refusal("an HTTP version other than 1.0 and 1.1", 505)
    if request.method.upper() == b"CONNECT" or not request.target.startswith(b"/"):
        raise Refusal("a proxy request, which would choose its own destination")
    if header(request, b"transfer-encoding") and (
        header(request, b"content-length") is not None or request.http_version == b"1.0"
    ):
        raise Refusal("an HTTP request with ambiguous framing", 400)
    host = (header(request, b"host") or b"").decode("ascii", "surrogateescape")
    host_text, colon, port_text = host.partition(":")
    if host_name(host_text) != name or (colon and port_number(port_text) != port):
        raise Refusal(f"HTTP for another host, {host[:253] or 'unnamed'}")
