"""A node's warden, which is reached by `kubectl exec` into its door: an unprivileged pod that sees only its socket."""

import math
import os
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import anyio

from stockade.client.cluster.kubernetes import CHART_FIX, ROLE_LABEL, Pod, Pods, api_of
from stockade.client.remote import RELAY, Remote, lease_seconds
from stockade.client.warden import connection_to
from stockade.errors import HostError, StockadeError
from stockade.spec.hosts import ClusterAddress
from stockade.wire.failures import WardenGoneError

T = TypeVar("T")
_LONGEST_DIAL_S = 30


@dataclass(frozen=True)
class Node(Remote):
    address: ClusterAddress

    async def command(self) -> list[str]:
        if not (found := await _doors(self.address, fieldSelector=f"spec.nodeName={self.address.node}")):
            raise HostError(f"{self.name} has no door.", "`stockade hosts` lists the cluster's nodes.")
        where = f"--context={self.address.context}", f"--namespace={self.address.doors_namespace}"
        return ["kubectl", *where, "exec", "--stdin", "--container=door", found[0].metadata.name, "--", *RELAY]

    def environment(self) -> dict[str, str]:
        """All of it, since a cloud's login plug-in may read any variable, and `kubectl exec` sends none on."""
        return dict(os.environ)

    def failure(self, status: int, said: str) -> HostError:
        fix = CHART_FIX if "Forbidden" in said else "See that the node is ready, and that its door and warden run."
        return HostError(f"Cannot reach {self.name}: {said or f'kubectl ended with status {status}.'}", fix)

    async def dial(self) -> None:
        """A lost node can look ready for a minute, and the others must not wait as long as one host is waited for."""
        with anyio.move_on_after(patience_s := min(_LONGEST_DIAL_S, 10 + lease_seconds())):
            await connection_to(self)
            return
        raise WardenGoneError(f"{self.name} did not answer in {patience_s:g} s.")


async def nodes_of(cluster: ClusterAddress) -> dict[Node, bool]:
    """Each that has a door, in the order of their names, and whether Kubernetes takes that door to be ready."""
    found = {pod.spec.node_name: pod.status.condition("Ready", "True") for pod in await _doors(cluster)}
    if not (names := sorted(filter(None, found))):
        raise HostError(f"No node of {cluster} has a warden.", "Install Stockade's chart, and label nodes as it asks.")
    return {Node(cluster.at(name)): bool(found[name]) for name in names}


async def _doors(cluster: ClusterAddress, **query: str) -> list[Pod]:
    path = f"/api/v1/namespaces/{cluster.doors_namespace}/pods"
    pods = await api_of(cluster).call("GET", path, Pods, labelSelector=f"{ROLE_LABEL}=door", **query)
    return sorted(pods.items, key=lambda pod: bool(pod.metadata.deletion_timestamp))


async def on_each(
    nodes: Iterable[Node], work: Callable[[Node], Awaitable[T]], patience_s: float = math.inf
) -> tuple[dict[Node, T], dict[Node, StockadeError]]:
    """All at once. It gives what each came to, in their order, and what kept the rest from it.

    `patience_s` is for a node that goes on beating and never answers.
    """
    nodes, done, failed = list(nodes), dict[Node, T](), dict[Node, StockadeError]()

    async def attempt(node: Node) -> None:
        try:
            await node.dial()
            with anyio.move_on_after(patience_s):
                done[node] = await work(node)
                return
            raise HostError(f"{node.name} did not answer in {patience_s:g} s.")
        except StockadeError as error:
            failed[node] = error

    async with anyio.create_task_group() as group:
        for node in nodes:
            group.start_soon(attempt, node)
    return {node: done[node] for node in nodes if node in done}, failed
