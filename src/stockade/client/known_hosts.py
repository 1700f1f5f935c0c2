"""What this user knows of another host: its pinned key, its account of itself, and whether it is out of use."""

import contextlib
import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import anyio

from stockade.client.remote import Remote
from stockade.client.transport import image_place
from stockade.client.warden import ask
from stockade.errors import HostError, InputError, StockadeError
from stockade.evidence.holds import Hold, clear_hold, place_hold, read_hold
from stockade.evidence.seal import public_key_path, read_public_key, replace_file, spelled_public_key
from stockade.spec.document import parse
from stockade.spec.host_note import HostNote, note_path
from stockade.spec.hosts import kept_home, named_address
from stockade.spec.text import printable
from stockade.wire.host import DescribeHost, HoldHost, HostFacts


class KeyChangedError(HostError):
    """A host shows another key than the one that is pinned."""


class OutOfUseError(HostError):
    """Until a person clears it."""


class KnownHost:
    def __init__(self, name: str) -> None:
        self.name, self.home = name, kept_home(name)

    def key(self) -> str | None:
        return read_public_key(path) if (path := public_key_path(self.home)).exists() else None

    def pin(self, key: str) -> None:
        with self._writing():
            replace_file(public_key_path(self.home), spelled_public_key(key), 0o644)

    def held(self) -> Hold | None:
        return read_hold(self.home)

    def hold(self, reason: str) -> None:
        with self._writing():
            if place_hold(self.home, reason):
                say(f"{self.name} is now out of use: {reason}.")

    def clear(self) -> None:
        with self._writing():
            clear_hold(self.home)

    def refusal(self, reason: str) -> HostError:
        fix = f"Find out what happened. If the host is sound, run `stockade hosts clear {self.name}`."
        return OutOfUseError(f"{self.name} is out of use: {reason}.", fix)

    def require_in_use(self) -> None:
        if held := self.held():
            raise self.refusal(held.reason)

    def note(self, address: str, facts: HostFacts) -> None:
        stated = {"address": address, "key": facts.key, "configuration": facts.configuration(), "version": 1}
        stated |= {"machine": facts.machine, "ceiling": facts.ceiling}
        stated |= {"is_ceiling_hidden": facts.ceiling is None and facts.ceiling_digest is not None}
        try:
            note = parse(HostNote, stated, f"The host policy of {self.name}")
        except InputError as error:
            raise HostError(error.message, "Upgrade Stockade where this command runs.") from None
        with self._writing():
            text = json.dumps(note.model_dump(mode="json", exclude_unset=True))
            replace_file(note_path(self.name), text.encode(), 0o600, durable=False)

    def make_folder(self) -> None:
        self.home.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.make_folder()
            yield
        except OSError as error:
            fix = "Set XDG_STATE_HOME to a folder that you can write to."
            raise HostError(f"Cannot write in {self.home.path}: {error.strerror}.", fix) from None


async def meet(remote: Remote) -> HostFacts:
    """Ask a host what it is. Its key is pinned the first time, and any other is refused from then on."""
    known, facts = KnownHost(remote.name), await ask(DescribeHost(), home=remote)
    if (pinned := known.key()) is None:
        known.pin(facts.key)
        say(f"{remote.name} is new here. Its evidence key {facts.key} is now pinned.")
    elif pinned != facts.key:
        raise KeyChangedError(
            f"{remote.name} now signs its evidence with the key {facts.key}, and {pinned} is pinned.",
            f"If you know why it changed, run `stockade hosts pin {remote.name} --key evidence.pub` with its new one.",
        )
    known.note(str(remote), facts)
    return facts


def refresh_note() -> None:
    """Call before reading a policy as the named host would. If it is out of reach, what it last said serves."""

    async def refresh() -> None:
        if isinstance(remote := await image_place(), Remote):
            await meet(remote)

    if named_address():
        try:
            with ThreadPoolExecutor(1) as thread:  # Inspect loads a task inside its own event loop
                thread.submit(anyio.run, refresh).result()
        except HostError as error:
            say(f"{error.message} Going by what it last said of itself.")


async def meet_for_work(remote: Remote) -> HostFacts:
    """As `meet`, but a host that is out of use is refused, whether it says so itself or not."""
    (known := KnownHost(remote.name)).require_in_use()
    facts = await meet(remote)
    if facts.held:
        raise known.refusal(facts.held.reason)
    return facts


async def share_hold(remote: Remote) -> None:
    """Tell a host that this user has taken it out of use, so that it refuses other clients too."""
    if held := KnownHost(remote.name).held():
        with contextlib.suppress(StockadeError):
            await ask(HoldHost(reason=held.reason), home=remote)


def say(notice: str) -> None:
    print(f"stockade: {printable(notice)}", file=sys.stderr)
