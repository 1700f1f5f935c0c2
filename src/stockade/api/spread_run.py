"""A run on a cluster. Each node that gets a cell has a part of it, which is a run with a chain of its own."""

import contextlib
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import anyio

from stockade.api.cell import Cell
from stockade.api.run import OnNotice, Run, UncheckedHostError
from stockade.client.cluster.images import CellImages, image_node
from stockade.client.cluster.nodes import Node, on_each
from stockade.client.cluster.placing import Placing, UnfitError, require_isolation
from stockade.client.cluster.routing import node_of, note_cell
from stockade.client.cluster.seats import Seat, Seats
from stockade.client.cluster.sharing import Sharing
from stockade.client.connection import in_background
from stockade.client.known_hosts import KeyChangedError, KnownHost, OutOfUseError, meet, meet_for_work
from stockade.client.warden import ask
from stockade.engine.framing import Message
from stockade.errors import CellStoppedError, HostError, InputError, StockadeError
from stockade.evidence.events import Event
from stockade.spec.cell.cell import CellSpec, Labels
from stockade.spec.cell.needs import cells_at_once, cpus_needed, isolation_of, memory_needed
from stockade.spec.host_note import identity_of
from stockade.spec.hosts import ClusterAddress
from stockade.spec.policy.microvm import Isolation
from stockade.spec.policy.policy import Policy
from stockade.wire.cells import CloseCell
from stockade.wire.failures import WardenGoneError
from stockade.wire.orders import Contain, Kill
from stockade.wire.spread import SPREAD_KEY

_OPERATORS_TURN_S = 3  # in which their own command reaches the other nodes, and gets those cells for its report
_COMPLETING_S = 20


class SpreadRun(Run):
    """Its id, evidence, isolation and policy are those of its first part, which is on the image node."""

    def __init__(self, first: Run, node: Node, machine: str, asked: Policy, conditions: Message) -> None:
        self.id, self.isolation, self.notices, self.evidence = first.id, first.isolation, first.notices, first.evidence
        self._home, self._host, self._policy, self._checks = node, first._host, first._policy, ()
        self._cluster, self._machine, self._asked, self._conditions = node.address.at(None), machine, asked, conditions
        self._held_policy = first._lease.ready.policy
        self._parts: dict[Node, Run] = {}
        self._all_parts: list[Run] = []
        self._opening: defaultdict[Node, anyio.Lock] = defaultdict(anyio.Lock)
        self._able: set[tuple[Node, Isolation]] = set()
        self._on_part: Callable[[Run], object] = lambda part: None
        self._seats, self._sharing = Seats(self._cluster, conditions[SPREAD_KEY]), Sharing()
        self._placing = Placing(self._cluster, self._seats)
        self._room = anyio.Semaphore(cells_at_once(self._policy))

    @classmethod
    async def _spread(cls, cluster: ClusterAddress, policy: Policy, conditions: Message) -> "SpreadRun":
        node, conditions = await image_node(cluster), conditions | {SPREAD_KEY: f"spread-{secrets.token_hex(6)}"}
        machine = (await meet(node)).machine
        run = cls(first := await Run._open(policy, conditions, node), node, machine, policy, conditions)
        try:
            await run._adopt(first, node)
            await run._seats.open()
        except BaseException:
            with contextlib.suppress(StockadeError):
                await run._close()
            raise
        return run

    @property
    def _is_over(self) -> bool:
        """It outlives any of its parts, and so do its budgets."""
        return False

    def _for_each_part(self, listener: Callable[[Run], object]) -> None:
        self._on_part = listener
        for part in self._all_parts:
            listener(part)

    def _part_of(self, cell: Cell) -> Run:
        return next(part for part in self._all_parts if part._kept is cell._kept)

    async def _start(
        self,
        spec: CellSpec,
        copies: Mapping[str, Path] | Path | None = None,
        labels: Labels | None = None,
        on_notice: OnNotice | None = None,
        keep: bool = False,
    ) -> Cell:
        isolation = isolation_of(spec, labels or Labels(), self._policy, self._parts_isolation)
        stated = self._asked.budgets.model_fields_set
        memory = memory_needed(spec, self._policy, isolation, "memory" in stated)
        cpus = cpus_needed(spec, self._policy.budgets.cpus, "cpus" in stated)
        images = await CellImages.of(spec, self._cluster)

        async def start_on(node: Node) -> Cell:
            part = await self._part_on(node, isolation)
            try:
                placed = await images.send_to(node, self._policy.build.budgets)
                self._placing.raise_any_stop()
                return await part._start(placed, copies, labels, on_notice, keep)
            except HostError:
                await self._part_on(node, isolation, look_again=True)
                raise

        await self._room.acquire()
        try:
            cell, node, seat = await self._placing.place(isolation, memory, cpus, start_on)
        except BaseException:
            self._room.release()
            raise
        in_background(lambda: self._mind(cell, seat))
        try:
            note_cell(cell.id, node)
            if (given := cell.facts["isolation"]) != isolation:
                raise HostError(f"{node.name} gave cell {cell.id} the isolation `{given}` in place of `{isolation}`.")
        except HostError:
            cell._lease.exchange.close()
            raise
        return cell

    @property
    def _parts_isolation(self) -> Isolation:
        return self._all_parts[0]._lease.ready.isolation

    async def _mind(self, cell: Cell, seat: Seat) -> None:
        """A cell and its seat end together, whichever goes first."""

        async def end_with_seat() -> None:
            while not seat.lost:
                await seat.changed.wait()
            with contextlib.suppress(StockadeError):
                fault = f"Kubernetes took its seat on {seat.node} away ({seat.lost})"[:500]
                await ask(CloseCell(cell=cell.id, fault=fault), home=cell._home)

        async with anyio.create_task_group() as group:
            group.start_soon(end_with_seat)
            while not cell._lease.exchange.finished:
                await cell._lease.exchange.changed()
            group.cancel_scope.cancel()
        self._seats.give_up(seat)
        self._room.release()

    async def _reopen(self, ended: str, services: Sequence[str]) -> Cell:
        """The disk is on one node, so there is nothing to place."""
        node = await node_of(ended, self._cluster)
        cell = await (await self._part_on(node, self._parts_isolation))._reopen(ended, services)
        note_cell(cell.id, node)
        return cell

    async def _part_on(self, node: Node, isolation: Isolation, *, look_again: bool = False) -> Run:
        """Raises UnfitError if the cell must go elsewhere."""
        async with self._opening[node]:
            self._placing.require_fit(node, isolation)  # or each cell in line would wait for a lost node in its turn
            try:
                KnownHost(node.name).require_in_use()
                if not (part := self._parts.get(node)) or part._is_over:
                    part = await self._open_part(node)
                elif look_again:
                    await meet_for_work(node)
                if (node, isolation) not in self._able:
                    await require_isolation(node, isolation, self._policy)
                    self._able.add((node, isolation))
                return part
            except UnfitError as error:
                raise self._placing.pass_over(node, error) from None
            except (HostError, InputError) as error:
                is_lasting = isinstance(error, InputError | KeyChangedError | OutOfUseError | UncheckedHostError)
                raise self._placing.pass_over(node, UnfitError(error.message, error.fix, is_lasting)) from None

    async def _open_part(self, node: Node) -> Run:
        await node.dial()
        facts = await meet_for_work(node)
        self._require_checked(node, identity_of(facts.key, facts.configuration()))  # before it gets a policy's secrets
        if facts.machine != self._machine:
            raise UnfitError(f"Its processor is {facts.machine}, and the images are for {self._machine}.")
        part = await Run._open(self._asked, self._conditions, node)
        try:
            self._require_checked(node, part._host)
            if part.isolation != self.isolation:  # or scores would depend on where a sample fell
                fix = "Name the isolation in the policy."
                raise UnfitError(f"`auto` comes to `{part.isolation}` there, and the run has `{self.isolation}`.", fix)
            if part._lease.ready.policy != self._held_policy:
                fix = "Give every node the same host-policy.yaml."
                raise UnfitError("Its host policy leaves the run another policy than the first node's does.", fix)
            await self._adopt(part, node)
        except BaseException:
            with contextlib.suppress(StockadeError):
                await part._close()
            raise
        return part

    async def _adopt(self, part: Run, node: Node) -> None:
        def ended(outcome: object) -> None:
            if isinstance(outcome, StockadeError) and self._parts.get(node) is part and not self._placing.is_closed:
                self._placing.pass_over(node, UnfitError(outcome.message, outcome.fix, is_lasting=False))

        def unshared(error: StockadeError) -> None:
            if not self._placing.is_closed:
                part._lease.exchange.hang_up(WardenGoneError(f"{node.name} fell out of the run: {error.message}"))

        assert part._kept
        part._kept.on_event = self._see
        self._all_parts.append(part)
        await self._sharing.join(node, part.id, unshared)
        self._parts[node] = part
        part._lease.exchange.when_finished(ended)
        self._on_part(part)

    def _see(self, event: Event) -> None:
        """An operator who stops one part has stopped the run, even on nodes that it has yet to reach."""
        action, spread = event.fields.get("action"), [self._conditions[SPREAD_KEY]]
        if event.kind != "operator" or event.cell or action not in ("kill", "incident") or self._placing.stop:
            return
        reason = f"an operator ran `stockade {action}`"
        self._placing.refuse(CellStoppedError(f"Run {self.id} was stopped: {reason}."))
        order = (Kill if action == "kill" else Contain)(names=spread, may_be_over=spread, reason="on another node")

        async def pass_on() -> None:
            await anyio.sleep(_OPERATORS_TURN_S)
            live = [node for node, part in self._parts.items() if not part._is_over]
            await on_each(live, lambda node: ask(order, home=node))

        in_background(pass_on)

    async def _close(self) -> None:
        self._placing.close(WardenGoneError(f"Run {self.id} has been closed."))
        errors: list[Exception] = []

        async def close(part: Run) -> None:
            assert part._kept
            try:
                if not part._is_over:
                    return await part._close()
                with anyio.move_on_after(_COMPLETING_S):  # its samples have said that it was lost
                    await part._kept.complete_earlier()
            except (StockadeError, TimeoutError) as error:
                errors.append(error)

        try:
            async with anyio.create_task_group() as group:
                for part in self._all_parts:
                    group.start_soon(close, part)
        finally:
            with anyio.CancelScope(shield=True):
                await self._seats.close()
        if errors:
            raise errors[0]
