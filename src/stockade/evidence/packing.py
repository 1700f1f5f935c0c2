"""Many events in one record, for the thousands of processes of a compile, a fuzzer or a brute-force loop.

Nothing is left out. The record's `events` is Base64 of zlib of JSON lines, each `[ms, kind, ring, fields]`, where
`ms` counts from the line before, and the first from the record's `since_ns`.
"""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Iterator

from stockade.evidence.events import KINDS, Event, Fields
from stockade.evidence.minimise import is_minimal, minimise

PACKED, BRIEF = "packed", "process.brief"
FORK, EXEC, EXIT = "process.fork", "process.exec", "process.exit"
FULL_BYTES = 256 << 10  # before compression
MAX_BYTES = 1 << 20  # that a reader unpacks of one record
_NS_IN_MS = 10**6

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def spelled_out(kind: str, fields: Fields) -> Iterator[tuple[str, Fields]]:
    """A list of processes that did nothing but begin and end stands for a fork and an exit of each.

    An exec that says `forked` stands for its fork too, and one with a `status` for its exit.
    """
    if kind == BRIEF:
        shared = {name: value for name, value in fields.items() if name not in ("ended", "parent")}
        for pid, status in zip(fields["ended"][::2], fields["ended"][1::2], strict=True):
            yield FORK, shared | {"pid": pid, "parent": fields.get("parent")}
            yield EXIT, shared | {"pid": pid, "status": status}
    elif kind == EXEC:
        shared = {name: fields[name] for name in ("service", "pid", "uid", "sensor") if name in fields}
        if "forked" in fields:
            yield FORK, shared | {"parent": fields.get("parent")}
        yield kind, {name: value for name, value in fields.items() if name not in ("forked", "status")}
        if "status" in fields:
            yield EXIT, shared | {"status": fields["status"]}
    else:
        yield kind, fields


def counts_of(kind: str, fields: Fields) -> dict[str, int]:
    """How many events of each kind `spelled_out` would give."""
    if kind == BRIEF:
        return dict.fromkeys((FORK, EXIT), len(fields["ended"]) // 2)
    counts = {kind: 1}
    if kind == EXEC and "forked" in fields:
        counts[FORK] = 1
    if kind == EXEC and "status" in fields:
        counts[EXIT] = 1
    return counts


class Pack:
    def __init__(self, since_ns: int) -> None:
        self.since_ns = since_ns
        self._elapsed_ms = 0
        self._lines = bytearray()
        self._counts: Counter[str] = Counter()

    def is_full(self, room_bytes: int) -> bool:
        return len(self._lines) >= min(FULL_BYTES, room_bytes)

    def add(self, time_ns: int, kind: str, ring: str, fields: Fields) -> None:
        """`fields` are as a sensor reported them, and are minimised here."""
        elapsed_ms = (time_ns - self.since_ns) // _NS_IN_MS
        head = (elapsed_ms - self._elapsed_ms, kind, ring)
        if not is_minimal(line := _encode((*head, fields))):
            # A list of brief processes holds only numbers. Cutting it short would lose processes.
            whole = {"ended": fields["ended"]} if kind == BRIEF else {}
            line = _encode((*head, minimise(fields | dict.fromkeys(whole)) | whole))
        self._lines += (line + "\n").encode()
        self._elapsed_ms = elapsed_ms
        for name, count in counts_of(kind, fields).items():
            self._counts[name] += count

    def fields(self) -> Fields:
        events = base64.b64encode(zlib.compress(self._lines)).decode()
        return {"counts": dict(self._counts), "since_ns": self.since_ns, "events": events}


def unpack(record: Event) -> list[Event]:
    """Each has its own time, and the record's `seq` and `hash`. Raises ValueError for what no warden wrote."""
    try:
        reader = zlib.decompressobj()
        lines = reader.decompress(base64.b64decode(record.fields["events"]), MAX_BYTES)
        time_ns, events = record.fields["since_ns"], []
        for ms, kind, ring, fields in map(json.loads, lines.splitlines()):
            time_ns += ms * _NS_IN_MS
            is_timed = type(time_ns) is int and 0 <= time_ns < 2**63
            if not (is_timed and isinstance(kind, str) and isinstance(ring, str) and isinstance(fields, dict)):
                raise ValueError("a packed line that is no event")
            for name, each in spelled_out(kind, fields):
                risk = KINDS[name].risk if name in KINDS else record.risk
                events.append(Event(record.seq, time_ns, record.cell, name, ring, risk, each, record.hash))
    except (zlib.error, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"a packed record that does not open: {error}") from None
    if not reader.eof:
        raise ValueError("a packed record that is cut short or too long")
    return events
