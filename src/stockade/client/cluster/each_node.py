"""Work that speaks for one host, such as assurance, is done on each node that an address names."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from stockade.client.cluster.kubernetes import ApiError
from stockade.client.cluster.nodes import Node, nodes_of, on_each
from stockade.client.unreached import note_unreached
from stockade.spec.hosts import ClusterAddress

T = TypeVar("T")
_PATIENCE_S = 2 * 3600  # for assurance under emulation


async def on_each_node(address: ClusterAddress, work: Callable[[Node], Awaitable[T]]) -> dict[str, T]:
    """By the nodes' names. One that fails holds up no other, and is noted as left out."""
    nodes = [Node(address)] if address.node else await nodes_of(address)
    done, failed = await on_each(nodes, work, _PATIENCE_S)
    if not done:
        raise next(iter(failed.values()))
    note_unreached({node.name: error.message for node, error in failed.items()})
    return {node.name: outcome for node, outcome in done.items()}


async def as_root_if_allowed(address: ClusterAddress) -> ClusterAddress:
    """Only root plants decoys, and a plan names the users' doors."""
    try:
        await nodes_of(address.for_root().at(None))
    except ApiError as error:
        if error.status != 403:
            raise
        return address
    return address.for_root()
