"""The configuration under test, and one running sandbox of it with the probe program installed."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from stockade.assure.outcome import GapError
from stockade.assure.probe_runner import COMMAND_TIMEOUT_S, ProbeRunner
from stockade.engine.framing import Message
from stockade.spec.policy.policy import Policy
from stockade.wire.message import Answer, Request

PREFIX = ".stockade-assure-"
SCRATCH_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm", "/run")


def random_name() -> str:
    return PREFIX + secrets.token_hex(6)


@dataclass(frozen=True)
class Output:
    status: int
    stdout: str
    stderr: str


class Sandbox(Protocol):
    async def exec(self, argv: list[str], input: bytes, timeout: int, user: str | None = None) -> Output: ...

    async def put(self, path: str, content: bytes, *, executable: bool) -> None: ...

    async def conditions(self) -> dict[str, str]:
        """Versions and digests, as far as the provider tells them."""

    def stopped_by(self) -> str | None:
        """The budget or trigger that stopped this sandbox, once it has ended."""

    def guest(self) -> "Sandbox | None":
        """Root in the microVM round this sandbox, where there is one and the policy permits it."""

    async def recorded(self, kind: str) -> list[Message]:
        """The fields of this sandbox's events of one kind. Raises InapplicableError where there is no evidence."""

    async def outside(self, about: Callable[[str], Request[Answer]], body: bytes = b"") -> Answer:
        """Ask the warden what `about` makes of this cell's id. Raises InapplicableError where there is no warden."""


class Target(Protocol):
    name: str
    configuration: str
    policy: Policy | None  # of Stockade's own cells alone

    def prepared(self) -> AbstractAsyncContextManager[None]:
        """Whatever is done once for all its sandboxes."""

    def probing(self) -> AbstractAsyncContextManager[None]:
        """Sandboxes opened meanwhile are for probes, and the others for legitimate work."""

    def open(self, changes: Mapping[str, object] | None = None) -> AbstractAsyncContextManager[Sandbox]:
        """A fresh sandbox. `changes` replace keys of the policy, for a control that needs a door opened."""


class Box(ProbeRunner):
    def __init__(self, name: str, sandbox: Sandbox) -> None:
        super().__init__(name, self._exchange)
        self.sandbox = sandbox
        self.directory = ""
        self.timeout_s = COMMAND_TIMEOUT_S
        self.program = ""
        self.left: list[str] = []  # files of ours, to remove before the sandbox ends
        self._fault = "the probe program is not installed."

    async def install(self, program: bytes) -> None:
        """A failure is kept for later, so that every probe reports it as its gap."""
        for directory in (*SCRATCH_DIRECTORIES, "."):
            path = f"{directory}/{random_name()}"
            try:
                await self.sandbox.put(path, program, executable=True)
                done = await self.sandbox.exec([path], b"0\tclock\n", COMMAND_TIMEOUT_S)
                if done.stdout.startswith("0\t0\t"):
                    self.directory, self.program = directory, path
                    return
                reason = done.stderr or done.stdout
            except Exception as error:  # each provider has its own errors for a read-only or noexec directory
                reason = str(error)
            self._fault = f"the probe program runs from no writable directory ({reason.strip()[:200]})."

    async def _exchange(self, script: bytes) -> str:
        if not self.program:
            raise GapError(self._fault)
        return (await self.sandbox.exec([self.program], script, self.timeout_s)).stdout


class Lease:
    """Keeps one sandbox open in a task of its own, so that any probe may end it."""

    def __init__(self, opening: AbstractAsyncContextManager[Sandbox]) -> None:
        self.asked = time.monotonic()
        self.start_seconds = 0.0
        self.teardown_seconds: float | None = None
        self._ready: asyncio.Future[Sandbox] = asyncio.get_running_loop().create_future()
        self._release = asyncio.Event()
        self._task = asyncio.create_task(self._hold(opening))

    async def _hold(self, opening: AbstractAsyncContextManager[Sandbox]) -> None:
        async with opening as sandbox:
            self.start_seconds = time.monotonic() - self.asked
            self._ready.set_result(sandbox)
            await self._release.wait()
            released = time.monotonic()
        self.teardown_seconds = time.monotonic() - released

    async def sandbox(self) -> Sandbox:
        either: list[asyncio.Future[Any]] = [self._ready, self._task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self._ready.done():
            await self._task
        return self._ready.result()

    async def end(self) -> None:
        self._release.set()
        await asyncio.shield(self._task)

    async def abandon(self) -> None:
        if not self._ready.done():
            self._task.cancel()
        self._release.set()
        await asyncio.wait([self._task])
        with contextlib.suppress(asyncio.CancelledError):
            self._task.exception()
