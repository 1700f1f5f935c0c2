"""What was asked of a whole cluster and missed some nodes must never pass for done."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from stockade.errors import HostError

_noted: ContextVar[dict[str, str]] = ContextVar("unreached")


@contextlib.contextmanager
def noting_unreached() -> Iterator[dict[str, str]]:
    """Within this, the other nodes' answers are given, and the caller must say which were missed, and why."""
    noted: dict[str, str] = {}
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def note_unreached(reasons: Mapping[str, str]) -> None:
    if (noted := _noted.get(None)) is not None:
        noted.update(reasons)
    elif reasons:
        raise HostError(f"This was done on every node but {', '.join(reasons)}. {next(iter(reasons.values()))}")
