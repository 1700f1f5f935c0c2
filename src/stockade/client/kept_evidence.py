"""Follows a run on another host, so that its evidence is on this machine as soon as it is written."""

import contextlib
import fcntl
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import anyio

from stockade.client.connection import in_background
from stockade.client.evidence_copy import EvidenceCopy, ForgedError
from stockade.client.known_hosts import KnownHost, meet, meet_for_work, share_hold
from stockade.client.remote import Remote, lease_seconds
from stockade.client.transport import image_place
from stockade.client.warden import ask, begin
from stockade.engine.framing import Message
from stockade.errors import HostError, StockadeError
from stockade.evidence.breaches import Alarm
from stockade.evidence.events import Event
from stockade.evidence.folder import read_events
from stockade.evidence.minimise import ROOMY, minimise
from stockade.wire.evidence import FollowEvents, ReadCapture, ReadSeal
from stockade.wire.failures import WardenGoneError

_SEAL_EVERY_S = 0.5
_CLIENTS_OWN = ("follows", "drill", "plan", "gates")  # conditions that a host must not add
_cut_short: dict[str, list[str]] = {}  # runs, by the name of their host


class KeptEvidence:
    """The copy of one run of one host. `folder` reads as the warden's own would.

    If the copy cannot be kept, `on_failure` is told, and should end the run.
    """

    def __init__(
        self, remote: Remote, run: str, on_failure: Callable[[StockadeError], object] = lambda error: None
    ) -> None:
        self._remote, self._run, self._on_failure = remote, run, on_failure
        self._host, self._alarm = KnownHost(remote.name), Alarm()
        self.folder = self._host.home.evidence / run
        self._changed = anyio.Event()
        self._events_ended = self._is_over = False
        self._failure: StockadeError | None = None
        self._following = anyio.CancelScope()
        self._arrived_bytes = 0
        self.on_event: Callable[[Event], object] = lambda event: None

    def start(self) -> None:
        """Follow a run that has just opened."""
        self._open(is_new=True)
        in_background(self._follow)

    async def begin(self, conditions: Message) -> None:
        """As `start`, but it returns once the host has signed with the pinned key, and recorded `conditions`."""
        self.start()
        try:
            await self._until(lambda: self._copy.seal is not None and self._copy.events > 0)
            self._require_recorded(minimise(conditions, **ROOMY))
        except BaseException:
            self._following.cancel()
            raise

    def _require_recorded(self, asked: Message) -> None:
        """A reader takes the conditions for this client's own word, and opens the folder that `follows` names."""
        first = next(read_events(self.folder), None)
        stated = first.fields.get("conditions") if first and first.kind == "run.start" else None
        ours = {*asked, *_CLIENTS_OWN} - {"[more]"}  # which would count the warden's own too
        if not isinstance(stated, dict) or any(stated.get(key) != asked.get(key) for key in ours):
            raise HostError(
                f"{self._remote.name} did not record the conditions of run {self._run} as they were given.",
                "Run the same release of Stockade at both ends. If you do, distrust that host.",
            )

    async def fetch(self, *, wait: bool) -> None:
        """Add what the copy lacks, unless another process follows the run. `wait` lasts until the run has ended."""
        raw = await self._read_seal()  # first, so that no folder is made for a run that the host does not have
        if not self._open(is_new=False):
            return
        try:
            await self._take_events(wait=wait)
            await self._take_seal(await self._read_seal() if wait else raw)
        except (ForgedError, OSError) as error:
            raise self._explained(error) from None
        finally:
            os.close(self._lock)

    async def complete_earlier(self) -> None:
        """This host has since sealed the runs whose link this process lost, and is in reach again."""
        for run in _cut_short.pop(self._remote.name, ()):
            with contextlib.suppress(StockadeError), anyio.move_on_after(2 * lease_seconds()):
                await KeptEvidence(self._remote, run).fetch(wait=True)

    def _open(self, *, is_new: bool) -> bool:
        """Whether this is the only writer."""
        try:
            with contextlib.ExitStack() as unless_open:
                self._host.make_folder()
                self.folder.parent.mkdir(exist_ok=True)
                self.folder.mkdir(exist_ok=not is_new)  # or a host could name an old run, and write into its copy
                self._lock = os.open(self.folder, os.O_RDONLY)
                unless_open.callback(os.close, self._lock)
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._copy = EvidenceCopy(self.folder, self._host.key() or "", self._see)
                if self._copy.events:  # the first holds the policy, against which the rest are judged
                    self._alarm.raised_by(next(read_events(self.folder)))
                unless_open.pop_all()
        except (OSError, ValueError, ForgedError) as error:
            if isinstance(error, BlockingIOError) and not is_new:
                return False
            raise self._unkept(error) from None
        return True

    async def account_of(self, summary: Message) -> Message:
        """A cell's summary, once its events are here. It then names this copy, and no path of the host's choosing."""
        await self._until(lambda: self._copy.events >= summary["head"]["events"])
        await share_hold(self._remote)
        summary = {key: value for key, value in summary.items() if key != "earlier"}  # which names folders to read
        return summary | {"run": self._run, "evidence": str(self.folder), "host": self._remote.name}

    async def finish(self) -> None:
        """Wait for the rest of a run that has ended, with its last seal and its captures."""
        await self._until(lambda: self._is_over and not self._failure)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """A host that goes on answering, and holds its evidence back, is given twice the lease's time."""
        while not condition():
            if self._failure:
                raise self._failure
            before = self._arrived_bytes
            with anyio.move_on_after(2 * lease_seconds()):
                while not (condition() or self._is_over) and before == self._arrived_bytes:
                    await self._changed.wait()
            if not condition() and not self._failure and before == self._arrived_bytes:
                self._fail(HostError(f"{self._remote.name} has not sent the evidence of run {self._run}."))

    async def _follow(self) -> None:
        try:
            with self._following:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._take_events)
                    group.start_soon(self._take_seals)
        except ExceptionGroup as errors:
            self._fail(self._explained(errors.exceptions[0]))
        finally:
            os.close(self._lock)
            self._is_over = True
            self._wake()

    async def _take_events(self, *, wait: bool = True) -> None:
        def add(chunk: bytes) -> None:
            self._copy.add(chunk)
            self._wake(len(chunk))

        with contextlib.closing(
            await begin(FollowEvents(run=self._run, offset=self._copy.size, wait=wait), self._remote)
        ) as stream:
            await stream.reply(add)
        self._events_ended = True
        self._wake()

    async def _take_seals(self) -> None:
        while True:
            is_last = self._events_ended
            await self._take_seal(await self._read_seal())
            if is_last:
                return
            due = anyio.current_time() + _SEAL_EVERY_S
            with anyio.CancelScope(deadline=due):
                while not self._events_ended:
                    await self._changed.wait()
            while not self._events_ended and self._copy.seal and self._copy.seal.events >= self._copy.events:
                await self._changed.wait()

    async def _read_seal(self) -> bytes:
        return (await ask(ReadSeal(run=self._run), home=self._remote)).text.encode(errors="replace")

    async def _take_seal(self, raw: bytes) -> None:
        if (seal := self._copy.read_seal(raw)) == self._copy.seal:
            return
        for name in self._copy.lacks(seal):
            with self._copy.capture(name, seal) as write:
                asked = ReadCapture(run=self._run, name=name)
                await ask(asked, home=self._remote, on_data=lambda chunk: self._wake(write(chunk)))
        while self._copy.events < seal.events and not self._events_ended:
            await self._changed.wait()
        self._copy.keep_seal(seal, raw)
        self._wake()

    def _see(self, event: Event) -> None:
        self.on_event(event)
        if reason := self._alarm.raised_by(event):
            self._host.hold(f"in run {self._run}, {reason}")

    def _explained(self, error: Exception) -> StockadeError:
        if isinstance(error, ForgedError):
            self._host.hold(reason := f"in run {self._run}, it sent {error}")
            return self._host.refusal(reason)
        return error if isinstance(error, StockadeError) else self._unkept(error)

    def _unkept(self, error: Exception) -> HostError:
        cause = getattr(error, "strerror", None) or error
        fix = "Free some space there, or set XDG_STATE_HOME to a folder that you can write to."
        return HostError(f"The evidence of {self._remote.name} cannot be kept in {self.folder}: {cause}.", fix)

    def _fail(self, error: StockadeError) -> None:
        if not self._failure:
            self._failure = error
            if isinstance(error, WardenGoneError):
                _cut_short.setdefault(self._remote.name, []).append(self._run)
            self._following.cancel()
            self._on_failure(error)

    def _wake(self, arrived_bytes: int = 0) -> None:
        self._arrived_bytes += arrived_bytes
        self._changed, waiting = anyio.Event(), self._changed
        waiting.set()


async def fetch_run(remote: Remote, run: str) -> Path:
    """The folder of this machine's copy, brought up to what the host has now."""
    await meet(remote)
    await (kept := KeptEvidence(remote, run)).fetch(wait=False)
    return kept.folder


@contextlib.asynccontextmanager
async def keeping_evidence() -> AsyncIterator[Callable[[str], None] | None]:
    """Gives `on_run` for a request that opens a run of its own. On this machine there is nothing to copy."""
    if not isinstance(remote := await image_place(), Remote):
        yield None
        return
    await meet_for_work(remote)
    followed: list[KeptEvidence] = []

    def follow(run: str) -> None:
        if not followed:
            (kept := KeptEvidence(remote, run)).start()
            followed.append(kept)

    try:
        yield follow
    finally:
        for kept in followed:
            await kept.finish()
