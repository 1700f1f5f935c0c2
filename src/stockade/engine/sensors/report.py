"""Where every sensor puts what it saw, until the next batch leaves for the warden."""

import fnmatch
import os
import posixpath
import re
import time
from collections.abc import Hashable, Iterable
from typing import Any, Protocol

MAX_REMEMBERED = 4096
# Opening a file and reading it are seen by different sensors, and are one act.
SAME_ACT_S = 1.0


class Source(Protocol):
    """A descriptor that becomes readable when a sensor has news."""

    def fileno(self) -> int: ...

    def drain(self) -> None:
        """Report a bounded amount of what is waiting, without blocking. EOFError says that no more will come."""

    def close(self) -> None: ...


def text(raw: bytes) -> str:
    """Whatever is not UTF-8 travels as lone surrogates, which JSON carries and the warden spells out."""
    return raw.decode(errors="surrogateescape")


def named_by(fd: int) -> str:
    """The path of an open file, even of one that has been removed or whose own name ends as though it had."""
    path = text(os.readlink(b"/proc/self/fd/%d" % fd))
    return path.removesuffix(" (deleted)") if path.endswith(" (deleted)") and not os.fstat(fd).st_nlink else path


class Paths:
    """Patterns that each cover a path and all below it, as in a policy."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = list(patterns)
        forms = [form for pattern in self.patterns for form in (pattern, pattern.rstrip("/") + "/*")]
        self._expression = re.compile("|".join(map(fnmatch.translate, forms)) or "(?!)")

    def __contains__(self, path: str) -> bool:
        return path in self.patterns or self._expression.match(path) is not None


class Recent:
    """Remembers a bounded number of keys for a while."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._times: dict[Hashable, float] = {}

    def is_new(self, key: Hashable) -> bool:
        now = time.monotonic()
        if key in self._times and now - self._times[key] < self._seconds:
            return False
        if len(self._times) >= MAX_REMEMBERED:
            self._times.clear()
        self._times[key] = now
        return True


class Report:
    def __init__(self, canaries: Iterable[str], forbidden: Iterable[str], walls: Iterable[str] = ()) -> None:
        self.walls = {posixpath.basename(path): path for path in walls}  # by their last name
        self.canaries = frozenset(canaries)
        self.forbidden = Paths(forbidden)
        self.watches_paths = bool(self.canaries or self.forbidden.patterns)
        self._events: list[dict[str, Any]] = []
        self._recent = Recent(SAME_ACT_S)
        self._said: set[Hashable] = set()
        # Nearly every open is of no interest. One search of its raw bytes spares decoding it.
        words = [max(re.split(r"\[.*\]|[/*?]", path), key=len) for path in (*self.canaries, *self.forbidden.patterns)]
        self.words = [word.encode(errors="surrogateescape") for word in (*words, *self.walls)]
        self.may_name_watched_path = re.compile(b"|".join(map(re.escape, self.words))).search

    def add(self, kind: str, sensor: str, service: str | None, **fields: Any) -> dict[str, Any]:
        """The event, which may be added to until `take`."""
        event = {"kind": kind, "sensor": sensor, "service": service, **fields}
        self._events.append({name: value for name, value in event.items() if value is not None})
        return self._events[-1]

    def dropped(self, sensor: str, service: str | None, reason: str, count: int = 1) -> None:
        self.add("sensor.dropped", sensor, service, count=count, reason=reason)

    def once(self, kind: str, sensor: str, service: str, key: Hashable, **fields: Any) -> None:
        """What a loop could meet without end, and is worth saying one time."""
        if (kind, service, key) not in self._said and len(self._said) < MAX_REMEMBERED:
            self._said.add((kind, service, key))
            self.add(kind, sensor, service, **fields)

    def touched(self, kind: str, sensor: str, service: str, path: str, *, named: bool, **fields: Any) -> None:
        """A canary or a forbidden path. `named` is for the call that opened it, which also tells who did."""
        act = (kind, service, path, bool(fields.get("write")))
        is_new = self._recent.is_new(act)
        if self._recent.is_new((act, fields.get("pid"), fields.get("allowed"))) if named else is_new:
            self.add(kind, sensor, service, path=path, **fields)

    def take(self) -> list[dict[str, Any]]:
        events, self._events = self._events, []
        return events
