"""Runs the builder under an engine, as a cell's services are run: on the host, or in a microVM."""

import asyncio
import base64
import contextlib
import dataclasses
from collections.abc import AsyncIterable, Awaitable, Callable, Collection
from pathlib import Path

from stockade.cell.build_allocation import over_budget
from stockade.cell.channel import EngineRefusal
from stockade.cell.launch import EngineSpec
from stockade.cell.started_engine import StartedEngine
from stockade.cell.waiting import cancel_and_wait
from stockade.engine.framing import Kind, Message
from stockade.engine.network import GATEWAY
from stockade.errors import CellDiedError, HostError, InputError, StockadeError
from stockade.images.build import MAX_REPORT_BYTES
from stockade.images.store import Image
from stockade.spec.policy.microvm import MICROVM_ISOLATIONS, Isolation
from stockade.spec.policy.policy import Policy
from stockade.spec.quantities import show_size
from stockade.tools.installed import Tools

_SCRATCH_BYTES = 64 << 20  # all that a build writes goes to its cache disk
_GRACE_S = 10
_FILES = {"/etc/resolv.conf": f"nameserver {GATEWAY[0]}\n", "/etc/hosts": "127.0.0.1 localhost builder\n"}


def step_runtime(policy: Policy) -> str:
    return "runsc" if policy.build.isolation == "gvisor" else "runc"


def step_isolation(policy: Policy, of_cells: Isolation) -> Isolation:
    """`build.isolation` names the inner ring. Where cells have a microVM round theirs, so do the steps."""
    if of_cells not in MICROVM_ISOLATIONS:
        return policy.build.isolation
    return "nested" if policy.build.isolation == "gvisor" else "vm"


def engine_spec(
    policy: Policy, isolation: Isolation, tools: Tools, bases: Collection[Image], cache: Path
) -> EngineSpec:
    return EngineSpec(
        isolation=isolation,
        task="a build",
        disks=(tools.builder_disk, *dict.fromkeys(disk for base in bases for disk in base.disks)),
        runtimes=tuple(sorted({"runc", step_runtime(policy)})),
        budgets=policy.build.budgets.model_copy(update={"disk": _SCRATCH_BYTES}),
        microvm=policy.microvm,
        allow_emulation=policy.allow_emulation,
        cache=cache,
    )


class BuilderRun:
    def __init__(self, engine: StartedEngine, spec: EngineSpec, policy: Policy, origin: str) -> None:
        self._engine, self._spec, self._policy, self._origin = engine, spec, policy, origin
        self._budgets, self._grace_s = policy.build.budgets, _GRACE_S * engine.launch.slowness
        self._ending: Message | None = None
        self.last_words = b""
        self.output = engine.allocation.directory / "built"
        engine.listening.add_done_callback(self._lose_engine)

    @property
    def left_cache_whole(self) -> bool:
        return self._ending is not None

    async def run(
        self, bases: Collection[Image], body: AsyncIterable[bytes], progress: Callable[[bytes], Awaitable[None]]
    ) -> None:
        request = {
            "layout": dataclasses.asdict(self._engine.launch.layout),
            "budgets": self._budgets.model_dump(include={"memory", "cpus", "processes"}),
            "runtime": step_runtime(self._policy),
            "layers": [0],
            "bases": {
                base.digest.removeprefix("sha256:"): [self._spec.disks.index(disk) for disk in base.disks]
                for base in bases
            },
            "files": {
                path: {"content": base64.b64encode(text.encode()).decode(), "mode": 0o644, "uid": 0, "gid": 0}
                for path, text in _FILES.items()
            },
            "grace_s": self._grace_s,
        }
        try:
            await self._engine.channel.ask("prepare_build", request)
            try:
                await self._build(body, progress)
            finally:
                await self._finish()
        except EngineRefusal as refusal:
            raise HostError(f"A build's jail could not be made: {refusal}", "Run `stockade doctor`.") from None

    def spent_budget(self) -> InputError | None:
        what, ending = f"The build of {self._origin}", self._ending or {}
        if ending.get("out_of_memory"):
            return over_budget(what, "memory", f"{show_size(self._budgets.memory)} of memory")
        if ending.get("out_of_processes"):
            return over_budget(what, "processes", f"{self._budgets.processes} processes")
        return None

    def out_of_room(self) -> InputError:
        return InputError(
            f"The build of {self._origin} ran out of room; its limit is {show_size(self._budgets.disk)}.",
            "Raise `build.budgets.disk` in the policy, and check that the host's disk has room.",
        )

    async def _build(self, body: AsyncIterable[bytes], progress: Callable[[bytes], Awaitable[None]]) -> None:
        with self.output.open("xb", buffering=0) as file, self._engine.channel.open("build") as stream:

            async def take(chunk: bytes, kind: Kind) -> None:
                if kind is Kind.STDERR:
                    self.last_words = (self.last_words + chunk)[-2000:]
                    await progress(chunk)
                elif file.tell() + len(chunk) > self._budgets.disk + MAX_REPORT_BYTES:
                    raise self.out_of_room()
                else:
                    if file.tell() <= MAX_REPORT_BYTES < file.tell() + len(chunk):  # or the last step would seem stuck
                        await progress(b"\nSTEP [last] Storing the new layers\n")
                    try:
                        await asyncio.to_thread(file.write, chunk)
                    except OSError:
                        raise self.out_of_room() from None

            feeding = asyncio.create_task(stream.feed(body))
            try:
                await stream.result(take)
            finally:
                await cancel_and_wait(feeding)

    async def _finish(self) -> None:
        """Even after a time-out or a Ctrl-C, so that the steps which were done are kept."""
        with contextlib.suppress(TimeoutError, StockadeError, EngineRefusal):
            async with asyncio.timeout(2 * self._grace_s):
                self._ending = await self._engine.channel.ask("finish_build")

    def _lose_engine(self, listening: "asyncio.Task[str | None]") -> None:
        if not listening.cancelled():
            cause = f"its engine sent {breach}" if (breach := listening.result()) else self._engine.launch.last_words()
            self._engine.channel.fail(CellDiedError(f"The build of {self._origin} died: {cause}."))
