"""Turns a HAR file, as a browser or a proxy saves it, into responses for the sink."""

import base64
import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from stockade.errors import InputError
from stockade.spec.files import read_bytes
from stockade.spec.names import host_name
from stockade.spec.policy.policy_files import MAX_RECORDINGS, Recording

MAX_HAR_BYTES = 64 << 20

_PORTS = {"http": 80, "https": 443}
# A HAR holds bodies decoded, so the headers that described the original bytes no longer apply.
_STALE = {"content-length", "content-encoding", "transfer-encoding", "connection", "keep-alive", "alt-svc", "upgrade"}
_TOKEN = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_FIX = "Export it again as HAR 1.2, with response content."


def read_har(path: Path) -> tuple[Recording, ...]:
    path = path.expanduser().absolute()
    raw = read_bytes(path, MAX_HAR_BYTES, "Give a readable HAR file, with fewer responses if it is too large.")
    try:
        entries = list(json.loads(raw)["log"]["entries"])
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not readable as JSON: {error}.", _FIX) from None
    except (KeyError, TypeError):
        raise InputError(f"{path}: not a HAR file: it has no list at `log.entries`.", _FIX) from None
    if len(entries) > MAX_RECORDINGS:
        raise InputError(f"{path}: more than {MAX_RECORDINGS} entries.", "Record fewer responses.")
    recordings = []
    for number, entry in enumerate(entries, 1):
        try:
            if recording := _recording(entry["request"], entry["response"]):
                recordings.append(recording)
        except KeyError as error:
            raise InputError(f"{path}: entry {number} has no `{error.args[0]}`.", _FIX) from None
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(f"{path}: entry {number} is malformed: {str(error).splitlines()[0]}.", _FIX) from None
    if not recordings:
        raise InputError(f"{path}: holds no HTTP or HTTPS response to replay.", _FIX)
    return tuple(recordings)


def _recording(request: dict[str, Any], response: dict[str, Any]) -> Recording | None:
    """None for what no server answered: data: and WebSocket URLs, failed requests, and the browser's own cache."""
    url, status = urlsplit(request["url"]), int(response["status"])
    if url.scheme not in _PORTS or status < 200 or status == 304:
        return None
    if status > 599:
        raise ValueError(f"{status} is not an HTTP status")
    if not host_name(url.hostname or "") or url.port not in (None, *_PORTS.values()):
        raise ValueError(f"the sink answers only names on ports 80 and 443, not {url.netloc[:100]}")
    content = response.get("content") or {}
    method, text = request["method"].strip().upper(), content.get("text") or ""
    if not re.fullmatch(r"[A-Z][A-Z_-]*", method):
        raise ValueError(f"{method[:40]!r} is not an HTTP method")
    if not text and (content.get("size") or 0) > 0 and method != "HEAD" and status // 100 != 3:
        raise ValueError("the response's body was not saved")
    headers = [
        (header["name"], line.strip())
        for header in response.get("headers") or ()
        if not header["name"].startswith(":") and header["name"].lower() not in _STALE
        for line in str(header["value"]).split("\n")  # Firefox joins repeated headers with line ends
    ]
    for name, value in headers:
        if not _TOKEN.fullmatch(name) or re.search(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]", value):
            raise ValueError(f"the header {name[:100]!r} cannot be sent")
    if content.get("encoding") == "base64":
        body = base64.b64decode("".join(text.split()), validate=True)
    else:
        body = text.encode()
        headers = [(name, _in_utf8(value) if name.lower() == "content-type" else value) for name, value in headers]
    target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe=bytes(range(0x21, 0x7F)))
    address = f"{url.scheme}://{url.hostname}:{url.port or _PORTS[url.scheme]}{target}"
    return Recording(method=method, url=address, status=status, headers=tuple(headers), body=body)


def _in_utf8(content_type: str) -> str:
    return re.sub(r"(?i)charset=(?!\"?utf-8)[^;]+", "charset=utf-8", content_type)
