"""The record that a host is out of use. The host keeps one, and so does each client, since the host may have fallen."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import Field

from stockade.evidence.seal import replace_file
from stockade.spec.document import Frozen
from stockade.spec.home import Home
from stockade.spec.records import read_record

MAX_REASON = 500


class Hold(Frozen):
    version: Literal[1] = 1
    since: str = Field(max_length=40)
    reason: str = Field(max_length=MAX_REASON)


def read_hold(home: Home) -> Hold | None:
    return read_record(_path(home), Hold)


def place_hold(home: Home, reason: str) -> bool:
    """Whether it is new. The first reason is the one that is kept."""
    if _path(home).exists():
        return False
    since, text = datetime.now(UTC).isoformat(timespec="seconds"), reason.encode(errors="replace").decode()
    replace_file(_path(home), Hold(since=since, reason=text[:MAX_REASON]).model_dump_json().encode(), 0o644)
    return True


def clear_hold(home: Home) -> None:
    _path(home).unlink(missing_ok=True)


def _path(home: Home) -> Path:
    return home.path / "out-of-use.json"
