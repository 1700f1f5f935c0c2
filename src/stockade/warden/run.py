"""A run: one policy, one chain of evidence, and the cells that live under them."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, field

from stockade.cell.cell import Cell
from stockade.cell.config import CellConfig
from stockade.cell.endings import unquoted
from stockade.cell.launch import EngineSpec
from stockade.cell.microvm.choice import choose_hypervisor
from stockade.cell.microvm.pool import Pool
from stockade.cell.microvm.store import GuestStore
from stockade.cell.network import gateway
from stockade.cell.started_engine import StartedEngine, head_start, start_engine
from stockade.cell.startup import start_services
from stockade.cell.waiting import cancel_and_wait
from stockade.engine.framing import Message
from stockade.errors import CellDiedError, StockadeError
from stockade.images.store import Store
from stockade.spec.cell.admission import admit
from stockade.spec.cell.cell import CellSpec, Labels
from stockade.spec.cell.needs import isolation_of, memory_needed
from stockade.spec.policy.microvm import MICROVM_ISOLATIONS, Isolation
from stockade.spec.policy.policy import Policy
from stockade.warden.call import Call
from stockade.warden.ledger import Ledger
from stockade.warden.memory import Memory
from stockade.warden.remains import Remains
from stockade.warden.supervision.run_supervisor import RunSupervisor
from stockade.wire.cells import CellOpened
from stockade.wire.notes import Notice

_REMEMBERED_CELLS = 1000


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


@dataclass
class LiveRun:
    id: str
    uid: int
    policy: Policy
    isolation: Isolation  # what `auto` came to
    memory_is_stated: bool
    store: Store
    guest: GuestStore
    ledger: Ledger
    memory: Memory
    remains: Remains
    run_supervisor: RunSupervisor
    gateways: gateway.RunState
    cells: dict[str, Cell] = field(default_factory=dict)
    gone: dict[str, StockadeError] = field(default_factory=dict)  # what a late command is told
    scored: set[str] = field(default_factory=set)  # those of `gone` whose result is in the evidence
    closing: bool = False
    leases: set[asyncio.Task[Message]] = field(default_factory=set)

    def __post_init__(self) -> None:
        spares = min(self.policy.microvm.pool, self.policy.budgets.run.cells)
        self._microvms, self._host_engines = (
            Pool(size, self._started_engine, usable=lambda spare: not spare.listening.done()) for size in (spares, 1)
        )
        self._last_engine_spec: EngineSpec | None = None

    def cell_config(self, spec: CellSpec, labels: Labels) -> CellConfig:
        isolation = isolation_of(spec, labels, self.policy, self.isolation)
        admit(spec, self.policy, isolation)
        return CellConfig(spec, labels, self.policy, isolation, self.store)

    async def hold_cell(self, cell_config: CellConfig, copies: AsyncIterable[bytes] | None, call: Call) -> Message:
        """A cell's whole life: it lasts until the cell is ended or this is cancelled, and returns its summary."""
        size = memory_needed(cell_config.spec, self.policy, cell_config.isolation, self.memory_is_stated)
        async with self.run_supervisor.admit(), self.memory.reserve(size, lambda: call.notify(Notice(notice="queued"))):
            cell = None
            pool = self._microvms if cell_config.isolation in MICROVM_ISOLATIONS else self._host_engines
            try:
                async with pool.take(cell_config.engine_spec) as started_engine:
                    cell = Cell(cell_config, started_engine, self.run_supervisor.observe, call.notify)
                    with head_start(cell.allocation):  # a spare's own ran out while it waited
                        await self._live(cell, copies, call)
            finally:
                summary = self._strike_out(cell) if cell and cell.id in self.cells else {}
        return summary

    async def close(self) -> None:
        self.closing = True
        await cancel_and_wait(*self.leases)
        await self._microvms.close()
        await self._host_engines.close()

    @contextlib.asynccontextmanager
    async def _started_engine(self, engine_spec: EngineSpec) -> AsyncIterator[StartedEngine]:
        hypervisor = None
        if engine_spec.isolation in MICROVM_ISOLATIONS:
            hypervisor = await choose_hypervisor(
                self.guest,
                lambda: self.ledger.allocation("KVM probe"),
                engine_spec.microvm,
                allow_emulation=engine_spec.allow_emulation,
            )
        async with (
            self.ledger.allocation(f"a cell of {engine_spec.task}", self.run_supervisor.check_teardown) as allocation,
            start_engine(allocation, engine_spec, hypervisor) as started_engine,
        ):
            yield started_engine

    async def _live(self, cell: Cell, copies: AsyncIterable[bytes] | None, call: Call) -> None:
        cell_config = cell.cell_config
        early: list[tuple[str, str, Message]] = []

        def observe(kind: str, ring: str, fields: Message) -> None:
            if kind == "sensor.lost":  # with it goes the cell's network
                cell.fail(f"its gateway was lost: {fields['reason']}")
            # The gateway speaks before the supervisor knows the cell.
            cell.observe(kind, ring, fields) if cell.id in self.cells else early.append((kind, ring, fields))

        async with gateway.attach(
            cell.allocation,
            cell.started_engine.outer_network,
            self.gateways,
            internal_subnets=cell_config.addresses.internal_subnets,
            neighbours=cell_config.addresses.neighbours(),
            allow_domains=cell_config.spec.allow_domains,
            unobserved=[service.name for service in cell_config.spec.services if not service.networks],
            observe=observe,
        ) as cell.gateway:
            cell_config.add_from_gateway(cell.gateway.environment, cell.gateway.files)
            self.run_supervisor.attach(cell)
            self.cells[cell.id] = cell
            for event in early:
                cell.observe(*event)
            tasks = [asyncio.create_task(cell.mind_engine()), asyncio.create_task(self._start(cell, copies, call))]
            try:
                await cell.ended.wait()
            finally:
                cell.end(CellDiedError(f"Cell {cell.id} has been closed."))
                await cancel_and_wait(*tasks)
                await self.run_supervisor.settle(cell)
                await self.remains.set_aside(cell, self.uid)
            if not cell.ready:
                assert cell.error
                raise cell.error

    async def _start(self, cell: Cell, copies: AsyncIterable[bytes] | None, call: Call) -> None:
        try:
            await cell.prepare(copies)
            async with asyncio.TaskGroup() as group:
                group.create_task(cell.sensors.listen())
                await start_services(cell)
                cell.ready = True
                call.ready(CellOpened(cell=cell.id, isolation=cell.isolation, facts=cell.facts))
                self._start_spares(cell)
        except Exception as caught:
            error = caught.exceptions[0] if isinstance(caught, ExceptionGroup) else caught
            if cell.ended.is_set():
                return
            if isinstance(error, StockadeError):
                cell.died = unquoted(str(error))
                cell.end(error)
            else:
                cell.fail(f"the warden failed: {error!r}")

    def _start_spares(self, cell: Cell) -> None:
        """On the host a spare saves too little to gamble on, so it waits until an evaluation has repeated itself."""
        engine_spec = cell.cell_config.engine_spec
        if cell.isolation in MICROVM_ISOLATIONS:
            self._microvms.refill(engine_spec)
        elif cell.labels.epoch is not None and engine_spec == self._last_engine_spec:
            self._host_engines.refill(engine_spec)
        self._last_engine_spec = engine_spec

    def _strike_out(self, cell: Cell) -> Message:
        assert cell.error and cell.allocation.teardown
        was_stopped = self.run_supervisor.supervisors[cell.id].state == "stopped"
        if kept := self.remains.settle(cell, self.id, self.uid, was_stopped):
            cell.observe("cell.kept", "warden", kept)
            cell.notify(Notice.model_validate({"notice": "kept", "cell": cell.id, **kept}))
        del self.cells[cell.id]
        self.gone[cell.id] = cell.error.with_traceback(None)
        if len(self.gone) > _REMEMBERED_CELLS:
            del self.gone[oldest := next(iter(self.gone))]
            self.scored.discard(oldest)
        summary = self.run_supervisor.detach(cell, cell.allocation.teardown, died=cell.died)
        # What the services wrote stays out of the evidence.
        return cell.facts | {"kept": kept, "ended_services": cell.ended_services} | summary
