"""The client's copy of one run's evidence. It only ever grows, and takes nothing that does not check."""

import contextlib
import hashlib
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from stockade.errors import HostError, InputError
from stockade.evidence.events import Event
from stockade.evidence.folder import CAPTURES, EVENTS, MAX_LINE_BYTES, SEAL, events_in
from stockade.evidence.seal import Seal, first_link, parse_seal, read_seal, replace_file
from stockade.evidence.verify import next_link
from stockade.spec.quantities import show_size
from stockade.spec.versions import NewerFormatError
from stockade.wire.evidence import CAPTURE_NAME

MAX_RUN_BYTES = 256 << 30
KEEP_FREE_BYTES = 256 << 20
_LOOK_AT_DISK_EVERY_BYTES = 1 << 20


class ForgedError(Exception):
    """The host sent what no honest warden sends. The text completes "it sent ..."."""


class EvidenceCopy:
    """`key` must sign its seals. A folder that already holds part of the run is carried on."""

    def __init__(self, folder: Path, key: str, on_event: Callable[[Event], object]) -> None:
        self.folder, self._run, self._key, self._on_event = folder, folder.name, key, on_event
        self.events = self.size = self._unlooked = 0
        self._link = first_link(self._run).encode()
        self._partial = bytearray()
        self._signed = (0, 0, self._link)  # the events, bytes and hash up to which a seal has been compared
        self.seal: Seal | None = read_seal(folder / SEAL) if (folder / SEAL).exists() else None
        self._captured_bytes = sum(path.stat().st_size for path in (folder / CAPTURES).glob("*"))
        with (folder / EVENTS).open("a+b") as file:
            file.seek(0)
            while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                self._take(line)
            file.truncate(self.size)  # a line that this client's own crash cut short

    def add(self, chunk: bytes) -> None:
        self._make_room(len(chunk))
        self._partial += chunk
        if b"\n" in chunk:
            *lines, rest = bytes(self._partial).split(b"\n")
            self._partial[:] = rest
            with (self.folder / EVENTS).open("ab") as file:
                for line in lines:
                    if self.seal and self.seal.sealed:
                        raise ForgedError("an event after its seal")
                    events = self._take(line + b"\n")
                    file.write(line + b"\n")
                    for event in events:
                        self._on_event(event)
        if len(self._partial) >= MAX_LINE_BYTES:
            raise ForgedError("an event of more than 1 MiB")

    def read_seal(self, raw: bytes) -> Seal:
        try:
            seal = parse_seal(raw, f"the seal of run {self._run}")
        except ValueError as error:
            raise ForgedError(f"a seal that does not check ({error})") from None
        if seal.key != self._key or seal.run != self._run:
            raise ForgedError("a seal of another key or another run")
        before = self.seal
        if before and (seal.events < before.events or not before.captures.items() <= seal.captures.items()):
            raise ForgedError("a seal that takes back what an earlier one signed")
        if before and before.sealed and seal != before:
            raise ForgedError("a second seal for a run that was sealed")
        if not all(re.fullmatch(CAPTURE_NAME, name) and isinstance(each, str) for name, each in seal.captures.items()):
            raise ForgedError("a capture whose name is not a plain one")
        return seal

    def lacks(self, seal: Seal) -> list[str]:
        """The captures that must be here before this seal is."""
        return [name for name in seal.captures if not (self.seal and name in self.seal.captures)]

    @contextlib.contextmanager
    def capture(self, name: str, seal: Seal) -> Iterator[Callable[[bytes], int]]:
        (self.folder / CAPTURES).mkdir(exist_ok=True)
        draft, digest = self.folder / f".draft-{name}", hashlib.sha256()

        def write(chunk: bytes) -> int:
            self._make_room(len(chunk))
            self._captured_bytes += file.write(chunk)
            digest.update(chunk)
            return len(chunk)

        try:
            with draft.open("wb") as file:
                yield write
            if digest.hexdigest() != seal.captures[name]:
                raise ForgedError(f"a capture, {name}, that is not the one that it signed")
            draft.replace(self.folder / CAPTURES / name)
        finally:
            draft.unlink(missing_ok=True)

    def keep_seal(self, seal: Seal, raw: bytes) -> None:
        """Call once the events and captures that it covers are here."""
        count, offset, link = self._signed
        with (self.folder / EVENTS).open("rb") as file:
            file.seek(offset)
            while count < seal.events and (line := file.readline()):
                count, link = count + 1, line[-67:-3]
            self._signed = count, file.tell(), link
        if (count, link.decode()) != (seal.events, seal.head) or (seal.sealed and count != self.events):
            raise ForgedError("a seal over other events than those that it had sent")
        replace_file(self.folder / SEAL, raw, 0o644, durable=False)
        self.seal = seal

    def _take(self, line: bytes) -> list[Event]:
        if len(line) > MAX_LINE_BYTES or not (link := next_link(self._link, line)):
            raise ForgedError(f"an event that does not follow from the {self.events} before it")
        try:
            events = events_in(line, f"Event {self.events} of run {self._run}")
        except NewerFormatError:
            raise
        except InputError:
            raise ForgedError("a line that is no event") from None
        self._link, self.events, self.size = link, self.events + 1, self.size + len(line)
        return events

    def _make_room(self, length: int) -> None:
        if self.size + self._captured_bytes + length > MAX_RUN_BYTES:
            raise HostError(f"The evidence of run {self._run} is larger than {show_size(MAX_RUN_BYTES)}.")
        self._unlooked += length
        if self._unlooked >= _LOOK_AT_DISK_EVERY_BYTES:
            self._unlooked = 0
            if shutil.disk_usage(self.folder).free < KEEP_FREE_BYTES:
                raise OSError(0, f"less than {show_size(KEEP_FREE_BYTES)} is free")
