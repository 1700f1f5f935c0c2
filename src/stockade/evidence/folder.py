"""Reads a run's folder. Reading checks nothing: `verify` says whether to believe it."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from stockade.errors import InputError
from stockade.evidence.events import FORMAT, Event
from stockade.evidence.packing import PACKED, unpack
from stockade.spec.files import open_regular
from stockade.spec.home import Home
from stockade.spec.hosts import kept_homes
from stockade.spec.versions import NewerFormatError, is_newer

EVENTS, SEAL, CAPTURES = "events.jsonl", "seal.json", "captures"
MAX_LINE_BYTES = 1 << 20


def find_run(name: str | Path, home: Home) -> Path:
    """The folder that `name` means: a path to it or to its events or seal, or a run's id."""
    path = Path(name)
    if path.name in (EVENTS, SEAL) and path.parent.is_dir():
        return path.parent
    homes = [home, *kept_homes().values()]
    for folder in (path, *(each.evidence / path for each in homes)):
        if (folder / EVENTS).exists() or (folder / SEAL).exists() or any(_is_listed(folder, each) for each in homes):
            return folder
    raise InputError(
        f"{name}: not a run's evidence, since no {EVENTS} or {SEAL} is there.",
        "Give a run's folder, or an id from `stockade evidence list`.",
    )


def check_folders(folders: Sequence[Path]) -> None:
    """Those that --evidence names."""
    for folder in folders:
        if not os.path.isdir(folder):
            raise InputError(f"--evidence {folder}: no such folder.", "Give a run's folder, or the one above it.")


def _is_listed(folder: Path, home: Home) -> bool:
    return folder.is_dir() and folder.resolve().parent == home.evidence.resolve()


def read_events(folder: Path) -> Iterator[Event]:
    """Every event, packed ones too, in constant memory. A last line that a crash cut short is left out."""
    path = folder / EVENTS
    try:
        with open_regular(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                if line.endswith(b"\n") or len(line) == MAX_LINE_BYTES:
                    yield from events_in(line, f"{path}, line {number}")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.", "Read it as root or as the user who ran it.") from None


def events_in(line: bytes, source: str) -> list[Event]:
    try:
        record = json.loads(line)
        if (version := record.pop("v")) != FORMAT:
            raise NewerFormatError(source, version) if is_newer(version) else ValueError
        event = Event(**record)
        texts = (event.cell or "", event.kind, event.ring, event.risk, event.hash)
        numbered = all(isinstance(number, int) and 0 <= number < 2**63 for number in (event.seq, event.time_ns))
        if numbered and all(isinstance(text, str) for text in texts) and isinstance(event.fields, dict):
            return unpack(event) if event.kind == PACKED else [event]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise InputError(f"{source}: not an evidence record.", "Run `stockade evidence verify` on the folder.")
