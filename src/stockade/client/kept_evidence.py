"""Follows a run on another host, so that its evidence is on this machine as soon as it is written."""

import contextlib
from collections.abc import Callable

import anyio

from stockade.client.connection import in_background
from stockade.client.evidence_copy import EvidenceCopy, ForgedError
from stockade.client.known_hosts import KnownHost, share_hold
from stockade.client.remote import Remote, lease_seconds
from stockade.client.warden import ask, begin
from stockade.engine.framing import Message
from stockade.errors import HostError, StockadeError
from stockade.evidence.breaches import Alarm
from stockade.evidence.events import Event
from stockade.evidence.folder import read_events
from stockade.wire.evidence import FollowEvents, ReadCapture, ReadSeal

_SEAL_EVERY_S = 0.5


class KeptEvidence:
    """The copy of one run of one host. `folder` reads as the warden's own would.

    If the copy cannot be kept, `on_failure` is told, and should end the run.
    """

    def __init__(self, remote: Remote, run: str, on_failure: Callable[[StockadeError], object]) -> None:
        self._remote, self._run, self._on_failure = remote, run, on_failure
        self._host, self._alarm = KnownHost(remote.name), Alarm()
        self.folder = self._host.home.evidence / run
        self._changed = anyio.Event()
        self._events_ended = self._is_over = False
        self._failure: StockadeError | None = None
        self._following = anyio.CancelScope()
        self._arrived_bytes = 0

    async def begin(self, *, resume: bool = False) -> None:
        """Returns once the host has shown that it holds the pinned key."""
        try:
            self._host.make_folder()
            self.folder.parent.mkdir(exist_ok=True)
            self.folder.mkdir(exist_ok=resume)  # or a host could name an old run, and write into its copy
            self._copy = EvidenceCopy(self.folder, self._host.key() or "", self._see)
            if self._copy.events:  # it holds the policy, against which the rest are judged
                self._alarm.raised_by(next(read_events(self.folder)))
        except (OSError, ValueError, ForgedError) as error:
            raise self._unkept(error) from None
        in_background(self._follow)
        try:
            await self._until(lambda: self._copy.seal is not None)
        except BaseException:
            self.abandon()
            raise

    async def account_of(self, summary: Message) -> Message:
        """A cell's summary, once its events are here. It then names this copy, and no path of the host's choosing."""
        await self._until(lambda: self._copy.events >= summary["head"]["events"])
        await share_hold(self._remote)
        return summary | {"run": self._run, "evidence": str(self.folder), "host": self._remote.name}

    async def finish(self) -> None:
        """Wait for the rest of a run that has ended, with its last seal and its captures."""
        await self._until(lambda: self._is_over and not self._failure)

    def abandon(self) -> None:
        self._following.cancel()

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
            self._is_over = True
            self._wake()

    async def _take_events(self) -> None:
        def add(chunk: bytes) -> None:
            self._copy.add(chunk)
            self._wake(len(chunk))

        with contextlib.closing(
            await begin(FollowEvents(run=self._run, offset=self._copy.size), self._remote)
        ) as stream:
            await stream.reply(add)
        self._events_ended = True
        self._wake()

    async def _take_seals(self) -> None:
        while True:
            is_last = self._events_ended
            await self._take_seal()
            if is_last:
                return
            due = anyio.current_time() + _SEAL_EVERY_S
            with anyio.CancelScope(deadline=due):
                while not self._events_ended:
                    await self._changed.wait()
            while not self._events_ended and self._copy.seal and self._copy.seal.events >= self._copy.events:
                await self._changed.wait()

    async def _take_seal(self) -> None:
        raw = (await ask(ReadSeal(run=self._run), home=self._remote)).text.encode(errors="replace")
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
            self._following.cancel()
            self._on_failure(error)

    def _wake(self, arrived_bytes: int = 0) -> None:
        self._arrived_bytes += arrived_bytes
        self._changed, waiting = anyio.Event(), self._changed
        waiting.set()
