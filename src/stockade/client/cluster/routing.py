"""Which of a cluster's nodes a request goes to. One that fits no rule here is refused."""

from collections.abc import Iterable
from typing import Any

from stockade.client.cluster.images import image_node
from stockade.client.cluster.nodes import Node, nodes_of, on_each
from stockade.client.transport import needs_one_node
from stockade.client.unreached import note_unreached
from stockade.client.warden import ask
from stockade.errors import HostError, InputError, StockadeError
from stockade.spec.hosts import ClusterAddress
from stockade.wire import images
from stockade.wire.builds import OfRecipe
from stockade.wire.cells import ListCells
from stockade.wire.host import DescribeHost, Ping, Sweep
from stockade.wire.kept import ListKept, RemoveKept
from stockade.wire.message import Answer, Request
from stockade.wire.orders import Order, SendOwed, Thaw
from stockade.wire.spread import Locate

_TO_ALL = (Order, ListCells, ListKept, RemoveKept, Sweep, SendOwed, images.PruneImages)
_TO_IMAGE_NODE = (
    *(images.OfImage, images.ImportImage, images.FindMissingLayers, images.NameImage, images.AliasImage),
    *(images.ListImages, OfRecipe, DescribeHost, Ping),
)
_LOOKING_S, _WORKING_S = 20, 1800
_cells: dict[tuple[str, str], Node] = {}  # by the cluster's name and the cell's id


def note_cell(cell: str, node: Node) -> None:
    """A node chooses its cells' ids, and must not be sent what is meant for another's."""
    if (first := _cells.setdefault((node.address.at(None).name, cell), node)).name != node.name:
        raise HostError(f"Both {first.name} and {node.name} claim the cell {cell}.", "Distrust one of them.")


async def node_of(cell: str, cluster: ClusterAddress) -> Node:
    if (cluster.name, cell) not in _cells:
        found, failed = await _ask_within(_LOOKING_S, Locate(names=[cell]), await nodes_of(cluster))
        for node in (node for node, located in found.items() if cell in located.names):
            note_cell(cell, node)
        if (cluster.name, cell) not in _cells:
            raise _unknown(cell, cluster, failed)
    return _cells[cluster.name, cell]


async def node_for(request: Request[Any], cluster: ClusterAddress) -> Node:
    if isinstance(request, _TO_IMAGE_NODE):
        return await image_node(cluster)
    if isinstance(cell := getattr(request, "cell", None), str):
        return await node_of(cell, cluster)
    raise needs_one_node(cluster)


def goes_to_all(request: Request[Any]) -> bool:
    return isinstance(request, _TO_ALL)


async def ask_all(request: Request[Answer], cluster: ClusterAddress) -> Answer:
    """The replies as one: their lists joined, and their numbers added."""
    joined: dict[str, Any] = {}
    for reply in (await ask_each(request, cluster)).values():
        for key, value in reply:
            if key in joined:
                value = joined[key] | value if isinstance(value, dict) else joined[key] + value
            joined[key] = value
    return request.reply_type()(**joined)


async def ask_each(request: Request[Answer], cluster: ClusterAddress) -> dict[Node, Answer]:
    """A node that is out of use is asked too. One that is not reached holds up no other, and is never passed over."""
    nodes = list(await nodes_of(cluster.for_root() if isinstance(request, Thaw) else cluster))
    silent: dict[Node, StockadeError] = {}
    if isinstance(request, Order) and request.names and not request.all:
        found, silent = await _ask_within(_LOOKING_S, Locate(names=request.names), nodes)
        if unknown := set(request.names).difference(request.may_be_over, *(each.names for each in found.values())):
            raise _unknown(min(unknown), cluster, silent)
        # To name one part of a run is to name them all.
        names = list({*request.names, *(spread for each in found.values() for spread in each.spread)})
        request, nodes = request.model_copy(update={"names": names, "may_be_over": names}), list(found)
    patience_s = _LOOKING_S if isinstance(request, ListCells | ListKept) else _WORKING_S
    replies, failed = await _ask_within(patience_s, request, nodes)
    if not replies:
        raise next(iter((failed | silent).values()))
    note_unreached({node.name: error.message for node, error in (failed | silent).items()})
    return replies


async def _ask_within(
    seconds: float, request: Request[Answer], nodes: Iterable[Node]
) -> tuple[dict[Node, Answer], dict[Node, StockadeError]]:
    return await on_each(nodes, lambda node: ask(request, home=node), seconds)


def _unknown(name: str, cluster: ClusterAddress, failed: dict[Node, StockadeError]) -> StockadeError:
    if failed:
        reasons = " ".join(error.message for error in list(failed.values())[:5])
        return HostError(f"No node that answered has a cell or run called {name}. {reasons}", "See `stockade hosts`.")
    return InputError(f"No node of {cluster.name} has a cell or run called {name}.", "`stockade ps` lists them.")
