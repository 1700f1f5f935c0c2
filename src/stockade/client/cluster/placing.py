"""Kubernetes picks each cell's node. This only tells it which nodes to leave out, and says why a cell is waiting."""

import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import anyio

from stockade.client.cluster.nodes import Node, nodes_of
from stockade.client.cluster.seats import Seat, Seats
from stockade.client.known_hosts import say
from stockade.client.remote import lease_seconds
from stockade.client.warden import ask
from stockade.errors import HostError, StockadeError
from stockade.spec.hosts import ClusterAddress
from stockade.spec.policy.microvm import MICROVM_ISOLATIONS, Isolation
from stockade.spec.policy.policy import Policy
from stockade.spec.quantities import show_size
from stockade.wire.guest import CheckGuest

T = TypeVar("T")
_LOOK_EVERY_S = 2.0
_LASTING_S = 300.0  # after which a person may have put the node right
_MOST_MISSES = 30  # looks at which no node answers


class UnfitError(HostError):
    """Why a node gets no cell: none at all, or none of that `isolation`. It is not lasting if the node may be back."""

    def __init__(
        self, message: str, fix: str | None = None, is_lasting: bool = True, isolation: Isolation | None = None
    ) -> None:
        super().__init__(message, fix)
        self.is_lasting, self.isolation = is_lasting, isolation
        self.until = anyio.current_time() + (_LASTING_S if is_lasting else lease_seconds())


async def require_isolation(node: Node, isolation: Isolation, policy: Policy) -> None:
    if isolation not in MICROVM_ISOLATIONS:
        return
    guest, wanted = await ask(CheckGuest(), home=node), policy.microvm
    usable = [each for name, each in guest.monitors.items() if wanted.monitor in ("auto", name)]
    if guest.problem:
        reason, fix = guest.problem.message, guest.problem.fix
    elif wanted.kernel not in guest.kernels:
        reason, fix = f"It has no kernel `{wanted.kernel}`.", "Run `stockade guest add-kernel` for each node."
    elif any(each.kvm for each in usable) or (policy.allow_emulation and wanted.monitor != "firecracker"):
        return
    else:
        reason, fix = "No guest boots with KVM there.", "Add nodes that have KVM, or name another isolation."
    raise UnfitError(f"It cannot give `{isolation}`. {reason}", fix, isolation=isolation)


class Placing:
    def __init__(self, cluster: ClusterAddress, seats: Seats) -> None:
        self._cluster, self._seats = cluster, seats
        self._unfit: dict[tuple[Node, Isolation | None], UnfitError] = {}
        self._ready: set[Node] = set()
        self._listed_at, self._listing = -math.inf, anyio.Lock()
        self._said: set[str] = set()
        self.stop: StockadeError | None = None
        self.is_closed = False

    async def place(
        self, isolation: Isolation, memory: int, cpus: float, start_on: Callable[[Node], Awaitable[T]]
    ) -> tuple[T, Node, Seat]:
        """If `start_on` raises UnfitError, the cell is placed again. The caller gives the seat up."""
        needs, misses = f"A `{isolation}` cell of {show_size(memory)} and {cpus:g} CPUs", itertools.count(1)

        def waiting(reason: str) -> None:
            self.raise_any_stop()
            self._say(f"{needs} is waiting for Kubernetes: {reason}")

        while True:
            self.raise_any_stop()
            avoided = self._avoided(isolation)
            seat = await self._seats.take(memory, cpus, [str(node.address.node) for node in avoided], waiting)
            try:
                if node := await self._node_of(seat, isolation, set(avoided), waiting, misses):
                    return await start_on(node), node, seat
            except UnfitError:
                pass
            except BaseException:
                self._seats.give_up(seat)
                raise
            self._seats.give_up(seat)

    def require_fit(self, node: Node, isolation: Isolation) -> None:
        if error := self._avoided(isolation).get(node):
            raise error.with_traceback(None)

    def pass_over(self, node: Node, error: UnfitError) -> UnfitError:
        self._unfit[node, error.isolation] = error
        self._say(f"{node.name} is passed over. {error.message}")
        return error

    def refuse(self, error: StockadeError) -> None:
        self.stop = self.stop or error

    def close(self, error: StockadeError) -> None:
        self.is_closed = True
        self.refuse(error)

    def raise_any_stop(self) -> None:
        if self.stop:
            raise self.stop.with_traceback(None)

    async def _node_of(
        self,
        seat: Seat,
        isolation: Isolation,
        avoided: set[Node],
        waiting: Callable[[str], None],
        misses: Iterator[int],
    ) -> Node | None:
        """None if the seat should be taken anew."""
        while True:
            with anyio.move_on_after(_LOOK_EVERY_S):
                while not (seat.node or seat.lost):
                    await seat.changed.wait()
                if seat.lost:
                    waiting(f"its pod was lost ({seat.lost})")
                    await anyio.sleep_forever()
                return Node(self._cluster.at(seat.node))
            self.raise_any_stop()
            await self._require_a_node(isolation, misses)
            if seat.lost or not avoided <= self._avoided(isolation).keys():
                return None
            if seat.waiting:
                waiting(seat.waiting)

    async def _require_a_node(self, isolation: Isolation, misses: Iterator[int]) -> None:
        """A cell waits for room for as long as it takes, but not for a node that will never take it."""
        async with self._listing:
            if anyio.current_time() > self._listed_at + _LOOK_EVERY_S:
                self._ready = set()
                with contextlib.suppress(HostError):
                    self._ready = {node for node, is_ready in (await nodes_of(self._cluster)).items() if is_ready}
                self._listed_at = anyio.current_time()
        unfit = self._avoided(isolation)
        if self._ready - unfit.keys():
            return
        may_return = [unfit[node] for node in self._ready if not unfit[node].is_lasting]
        if (self._ready and not may_return) or next(misses) > _MOST_MISSES:
            reasons = " ".join(f"{node.address.node}: {error.message}" for node, error in list(unfit.items())[:10])
            fix = next((error.fix for error in unfit.values() if error.fix), "See `stockade hosts`.")
            said = reasons or "None is ready, or Kubernetes does not answer."
            raise HostError(f"No node of {self._cluster.name} can take a `{isolation}` cell. {said}", fix)
        for error in may_return:  # there is nowhere else to go, so they are tried again now
            error.until = 0

    def _avoided(self, isolation: Isolation) -> dict[Node, UnfitError]:
        now, unfit = anyio.current_time(), self._unfit.items()
        return {node: error for (node, only), error in unfit if only in (None, isolation) and error.until > now}

    def _say(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            say(notice)
