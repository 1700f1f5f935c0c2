"""Hands records to a syslog collector or a webhook. Returning means that the other end took them."""

import contextlib
import http.client
import json
import socket
import ssl
from collections.abc import Iterator
from datetime import UTC, datetime
from urllib.parse import urlsplit

from stockade.evidence.events import FORMAT

TIMEOUT_S = 10
PART_BYTES = 7000  # rsyslog cuts a message at 8 KiB by default
_LOG_AUDIT, _WARNING, _INFO = 13 * 8, 4, 6


def is_alert(line: bytes) -> bool:
    """Guest text cannot pass for this: inside a JSON string, its quotes are escaped."""
    return b'"fields":{"alert":true' in line


def send_syslog(url: str, run: str, lines: list[bytes]) -> None:
    """RFC 5424 messages, octet-counted, on a connection of their own.

    Syslog has no acknowledgement. But a collector that closes in good order, after we have, has read all that we sent.
    """
    parts = urlsplit(url)
    with contextlib.ExitStack() as stack:
        address = (parts.hostname, parts.port or (6514 if parts.scheme == "tls" else 514))
        link = stack.enter_context(socket.create_connection(address, TIMEOUT_S))
        if parts.scheme == "tls":
            link = stack.enter_context(ssl.create_default_context().wrap_socket(link, server_hostname=parts.hostname))
        link.sendall(b"".join(b"%d %s" % (len(message), message) for message in _messages(run, lines)))
        if isinstance(link, ssl.SSLSocket):
            with contextlib.suppress(ssl.SSLEOFError):
                link.unwrap()
        else:
            link.shutdown(socket.SHUT_WR)
            if link.recv(1):
                raise OSError("it answered, which a syslog collector never does")
            if failure := link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(failure, "it closed before reading")


def _messages(run: str, lines: list[bytes]) -> Iterator[bytes]:
    origin = f"{datetime.now(UTC).isoformat()} {socket.gethostname()} stockade {run}".encode()
    for line in lines:
        line = line.rstrip(b"\n")
        priority = _LOG_AUDIT + (_WARNING if is_alert(line) else _INFO)
        for start in range(0, len(line), PART_BYTES):
            name = b"more" if start else b"event" if line.startswith(b'{"v"') else b"seal"
            yield b"<%d>1 %s %s - %s" % (priority, origin, name, line[start : start + PART_BYTES])


def send_webhook(url: str, run: str, line: bytes, *, drill: bool) -> int:
    """Returns the record's number. Redirects are not followed."""
    event = json.loads(line)
    fields = event["fields"]
    # Chat services read markup in `text`, so it holds only words of ours.
    what = " ".join(str(fields[key]) for key in ("trigger", "action", "budget", "by", "name") if key in fields)
    text = f"Stockade{' drill' if drill else ''}: {event['kind']} {what} (cell {event['cell']}, run {run})"
    identity = f"{run}:{event['hash'][:16]}"
    body = {"v": FORMAT, "id": identity, "text": text, "drill": drill, "host": socket.gethostname(), "run": run}
    parts = urlsplit(url)
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(connect(parts.netloc, timeout=TIMEOUT_S)) as connection:
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        headers = {"Content-Type": "application/json", "Idempotency-Key": identity}
        try:
            connection.request("POST", target, json.dumps(body | {"event": event}).encode(), headers)
            status = connection.getresponse().status
        except http.client.HTTPException as error:
            raise OSError(f"its answer was not HTTP ({type(error).__name__})") from None
    if not 200 <= status < 300:
        raise OSError(f"it answered {status}")
    return int(event["seq"])
