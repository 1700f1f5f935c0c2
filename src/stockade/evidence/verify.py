"""Checks a run's folder against its seal, in one pass and constant memory."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from stockade.errors import InputError
from stockade.evidence.folder import CAPTURES, EVENTS, MAX_LINE_BYTES, SEAL
from stockade.evidence.seal import Seal, first_link, read_public_key, read_seal

_ENDING = len(',"hash":""}\n') + 64


@dataclass(frozen=True)
class Verification:
    state: Literal["whole", "broken", "unsealed"]
    problem: str | None = None
    run: str | None = None
    events: int = 0
    head: str | None = None
    key: str | None = None  # who signed. Unless a key was given to check, anyone may have
    signed: int = 0  # how many of the events the seal vouches for


class _BrokenError(Exception):
    pass


def verify(folder: Path, key: Path | None = None, head: str | None = None, run: str | None = None) -> Verification:
    """`key` is the public key that must have signed. `head` is a hash, kept elsewhere, that must be in the chain.

    `run` is the run that the folder must hold.
    """
    expected = read_public_key(key) if key else None
    found = Verification("broken")
    try:
        try:
            seal = read_seal(_regular(folder / SEAL))
        except ValueError as error:
            raise _BrokenError(f"{SEAL} was changed: {error}.") from None
        found = replace(found, run=seal.run, key=seal.key)
        if expected not in (None, seal.key):
            raise _BrokenError(f"The seal was signed by another key than {key}.")
        if run not in (None, seal.run):
            raise _BrokenError(f"This is the record of run {seal.run}, in the place of {run}.")
        events, last = _follow(folder / EVENTS, seal, head)
        _check_captures(folder / CAPTURES, seal)
    except _BrokenError as error:
        return replace(found, problem=str(error))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}.", "Read it as root or as the user who ran it.") from None
    found = replace(found, events=events, head=last, signed=seal.events)
    if seal.sealed:
        return replace(found, state="whole")
    cause = f"Events were lost ({seal.failure})" if seal.failure else "The run is still going, or its warden crashed"
    return replace(found, state="unsealed", problem=f"{cause}. {seal.events} of {events} events are signed.")


def next_link(link: bytes, line: bytes) -> bytes | None:
    """The hash that a line ends in, if it follows from `link`."""
    following = hashlib.sha256(link + line[:-_ENDING]).hexdigest().encode()
    return following if line[-_ENDING:] == b',"hash":"%s"}\n' % following else None


def _regular(path: Path) -> Path:
    if not path.is_file():
        raise _BrokenError(f"{path.name} was removed.")
    return path


def _follow(path: Path, seal: Seal, wanted: str | None) -> tuple[int, str]:
    link, count = first_link(seal.run).encode(), 0
    if not seal.sealed and not seal.events and not path.exists():
        return 0, link.decode()
    sought, signed = wanted.encode(errors="replace") if wanted else None, seal.events
    with _regular(path).open("rb") as file:
        while line := file.readline(MAX_LINE_BYTES):
            if count >= signed and seal.sealed:
                raise _BrokenError(f"{EVENTS} goes on after line {count}, where it was sealed.")
            if not (following := next_link(link, line)):
                if count >= signed and not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES:
                    break  # the crash came in the middle of a write
                raise _BrokenError(f"{EVENTS}, line {count + 1}: edited, cut short, moved, or after a removed line.")
            link, count = following, count + 1
            if count == signed and link.decode() != seal.head:
                raise _BrokenError(f"{EVENTS} was rewritten: line {count} is not the one that was signed.")
            if link == sought:
                sought = None
    if count < signed:
        raise _BrokenError(f"{EVENTS} was cut short: {signed} events were signed, and {count} are left.")
    if sought:
        raise _BrokenError(f"No record has the hash {wanted}.")
    return count, link.decode()


def _check_captures(folder: Path, seal: Seal) -> None:
    present = {path.name: path for path in folder.iterdir()} if folder.is_dir() else {}
    for name, digest in seal.captures.items():
        if name not in present:
            raise _BrokenError(f"{CAPTURES}/{name} was removed.")
        with _regular(present.pop(name)).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                raise _BrokenError(f"{CAPTURES}/{name} was changed.")
    if present and seal.sealed:
        raise _BrokenError(f"{CAPTURES}/{min(present)} was added after the seal.")
