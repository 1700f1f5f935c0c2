"""One live cell, as the warden holds it."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterable, Callable
from typing import TYPE_CHECKING

from stockade.cell.channel import EngineRefusal
from stockade.cell.config import CellConfig
from stockade.cell.endings import last_output, number, service_ended
from stockade.cell.output import ServiceOutput
from stockade.cell.sensors import CellSensors
from stockade.cell.started_engine import StartedEngine
from stockade.engine.framing import Message
from stockade.errors import CellDiedError, CellFaultError, HostError, StockadeError
from stockade.wire.notes import Notice

if TYPE_CHECKING:
    from stockade.cell.network.gateway import Gateway

Observe = Callable[["Cell", str, str, Message], None]
# How long a worker has to confirm a kill before the engine kills its whole service.
_GRACE_S = 10
_PING_INTERVAL_S = 2

log = logging.getLogger(__name__)


class Cell:
    gateway: "Gateway"

    def __init__(
        self,
        cell_config: CellConfig,
        started_engine: StartedEngine,
        observe: Observe,
        notify: Callable[[Notice], None],
    ) -> None:
        self.cell_config, self.started_engine, self.notify, self._observe = cell_config, started_engine, notify, observe
        self.id, self.allocation, self.scratch = (
            started_engine.allocation.id,
            started_engine.allocation,
            started_engine.scratch,
        )
        self.labels, self.isolation = cell_config.labels, cell_config.isolation
        self.channel, self.workload, self.flush = (
            started_engine.channel,
            started_engine.launch.workload,
            started_engine.launch.flush,
        )
        self.has_guest_root = started_engine.launch.layout.guest and "guest_root" in cell_config.policy.microvm.permit
        self.facts = started_engine.launch.facts | {
            "images": cell_config.describe_images(),
            "guest_root": self.has_guest_root,
        }
        self.facts["tools"] = self.allocation.tools.versions()
        if arm := cell_config.spec.arm:
            self.facts["arm"] = arm.model_dump(mode="json")
        self.slowness = started_engine.launch.slowness
        self.grace_s = _GRACE_S * self.slowness
        self.ended = asyncio.Event()
        self.error: StockadeError | None = None
        self.died: str | None = None  # why it, or a service that should have stayed up, failed
        self.is_faulty = False  # whether Stockade is to blame for that, and not the workload
        self.ended_services: list[Message] = []  # since it became ready
        self.ready = False
        self.endings: dict[str, Message] = {}
        self.service_gone = {name: asyncio.Event() for name in cell_config.services}
        self.output = ServiceOutput(cell_config.services)
        self.sensors = CellSensors(cell_config.policy, self.isolation, self.id, self.observe, lambda: self.frozen, arm)
        self._loop = asyncio.get_running_loop()
        self.started = self._loop.time()
        self._frozen_at: float | None = None
        self._frozen_s = 0.0
        self.channel.on_note = self._hear

    def observe(self, kind: str, ring: str, fields: Message) -> None:
        self._observe(self, kind, ring, fields)

    def usage(self) -> dict[str, float]:
        disk = 0
        with contextlib.suppress(FileNotFoundError):
            disk = self.scratch.stat().st_blocks * 512
        return self.workload.usage() | {"disk_bytes": disk}

    @property
    def frozen(self) -> bool:
        return self._frozen_at is not None

    def freeze(self) -> None:
        self.workload.freeze()
        if not self.frozen:
            self._frozen_at = self._loop.time()

    def thaw(self) -> None:
        self.workload.thaw()
        if self._frozen_at is not None:
            self._frozen_s += self._loop.time() - self._frozen_at
            self._frozen_at = None

    def clock(self) -> float:
        """Seconds that stand still while the cell is frozen, so that a freeze runs no deadline out."""
        return (self._frozen_at or self._loop.time()) - self._frozen_s

    async def within(self, seconds: float, event: asyncio.Event) -> bool:
        """Whether `event` comes in that much of the cell's time."""
        deadline = self.clock() + seconds
        while not event.is_set() and (left := deadline - self.clock()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(left, 0.1) if self.frozen else left):
                    await event.wait()
        return event.is_set()

    def end(self, error: StockadeError) -> None:
        """Have the cell destroyed. Pending and later calls raise `error`."""
        if not self.ended.is_set():
            self.error = error
            self.channel.fail(error)
            self.ended.set()

    def die(self, cause: str, fix: str | None = None) -> None:
        """The engine, or something in its care, has failed."""
        if self.ended.is_set():
            return
        # A workload that was given power over its guest can do all that, short of making the hypervisor fail.
        has_power = self.has_guest_root or (self.isolation == "vm" and self.cell_config.policy.microvm.permit)
        if has_power and not self.started_engine.launch.process.returncode:
            self.died = cause
            self.end(CellDiedError(f"Cell {self.id} died: {cause}.", fix))
        else:
            self.fail(cause, fix)

    def fail(self, cause: str, fix: str | None = None) -> None:
        """A fault of Stockade's. It counts even if it is found as the cell closes, since it may have cost a solve."""
        if not self.is_faulty:
            self.died, self.is_faulty = cause, True
            self.end(CellFaultError(f"Cell {self.id} died of a fault in Stockade: {cause}.", fix))

    async def ask(self, operation: str, arguments: Message | None = None, *, seconds: float = 120) -> Message:
        """Ask for something that only a broken engine takes long over."""
        with self.channel.open(operation, arguments) as stream:
            if not await self.within(seconds * self.slowness, stream.finished):
                self.die(f"its engine did not answer `{operation}` within {seconds * self.slowness:g} s")
            return await stream.result()

    async def prepare(self, copies: AsyncIterable[bytes] | None) -> None:
        cell_config = self.cell_config
        request = {
            "layout": dataclasses.asdict(self.started_engine.launch.layout),
            "budgets": cell_config.policy.budgets.model_dump(include={"memory", "cpus", "processes"}),
            "runtime": max(cell_config.engine_spec.runtimes),
            "services": len(cell_config.services),
            "networks": cell_config.addresses.networks(),
            "volumes": cell_config.volumes(),
            "kept_id_base": cell_config.kept_id_base,
            "sensors": self.sensors.settings,
            "grace_s": self.grace_s,
        }
        try:
            await self.ask("prepare", request)
            if self.has_guest_root:
                await self.ask("start_guest")
        except EngineRefusal as refusal:
            raise HostError(f"The cell could not be made: {refusal}", "Run `stockade doctor`.") from None
        if copies:
            try:
                with self.channel.open("copy") as stream:
                    await stream.feed(copies)
                    await stream.result()
            except EngineRefusal as refusal:
                fix = "Bind fewer files, or raise `budgets.disk` in the policy."
                raise CellDiedError(f"The task's bound files could not be copied in: {refusal}", fix) from None

    async def close(self) -> None:
        """End the cell in good order, with the sensors' last events in the record."""
        flushed = False
        if not self.frozen:
            with contextlib.suppress(StockadeError, EngineRefusal), self.channel.open("flush") as stream:
                if await self.within(self.grace_s, stream.finished):
                    await stream.result()
                    flushed = True
        if not flushed and not self.ended.is_set():
            reason = "the cell was closed before its engine could send its last events"
            self.observe("sensor.dropped", "warden", {"sensor": "engine", "count": 1, "reason": reason})
        self.end(CellDiedError(f"Cell {self.id} has been closed."))

    async def kill_commands(self) -> None:
        """Kill all that commands started. Main processes stay, for scoring."""
        with contextlib.suppress(EngineRefusal):
            await self.ask("kill_commands")

    async def mind_engine(self) -> None:
        """End the cell when its engine goes, breaks the protocol or, in a microVM, falls silent."""
        try:
            await self._await_engine_end()
        except Exception as error:
            log.exception("cell %s: its engine can no longer be heard", self.id)
            self.die(f"the warden failed while it listened to its engine: {error!r:.300}")

    async def _await_engine_end(self) -> None:
        launch, listening = self.started_engine.launch, self.started_engine.listening
        while not (await asyncio.wait([listening], timeout=launch.hang_timeout_s and _PING_INTERVAL_S))[0]:
            assert launch.hang_timeout_s
            with contextlib.suppress(StockadeError), self.channel.open("ping") as ping:
                deadline = self.clock() + launch.hang_timeout_s
                while not listening.done() and not await self.within(0.25, ping.finished):
                    if self.clock() > deadline:
                        self.die(f"its guest hung: no answer for {launch.hang_timeout_s:g} s{launch.console()}")
        if breach := listening.result():
            self.die(f"its engine sent {breach}")
        else:
            await asyncio.wait([asyncio.ensure_future(launch.process.wait())], timeout=1)
            self.die(launch.last_words())

    def _hear(self, note: Message) -> None:
        if isinstance(sensed := note.get("sensed"), dict):
            self.sensors.receive(sensed)
        elif "output" in note:
            self.output.receive(note)
        elif (name := str(note.get("ended"))) in self.service_gone and isinstance(how := note.get("how"), dict):
            if name not in self.endings:
                self._service_ended(name, how)
        elif (name := str(note.get("restarted"))) in self.service_gone:
            self.observe("service.restart", self._ring, {"service": name, "status": number(note, "code")})

    @property
    def _ring(self) -> str:
        return "microvm" if self.started_engine.launch.layout.guest else "host"

    def _service_ended(self, name: str, how: Message) -> None:
        self.endings[name] = how
        self.service_gone[name].set()
        reason = service_ended(name, how | {"log": None}, self.cell_config).message
        fields = {"service": name, "status": number(how, "code"), "reason": reason}
        self.observe("service.end", self._ring, fields)
        if how.get("fault"):
            self.die(reason.rstrip("."))
            return
        if self.ready:
            self.ended_services.append(fields | {"output": last_output(how)})
        if name == self.cell_config.spec.services[0].name or how.get("cause") != "exited" or how.get("out_of_memory"):
            self.died = self.died or reason.rstrip(".")
