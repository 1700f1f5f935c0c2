"""One node pulls and builds a user's images. The client carries each to the nodes that need it, since none trusts
another."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence

import anyio
from anyio.lowlevel import RunVar

from stockade.client.cluster.nodes import Node, nodes_of, on_each
from stockade.client.known_hosts import KnownHost, meet_for_work, say
from stockade.client.warden import Lease, ask, begin, take_lease
from stockade.errors import HostError, StockadeError
from stockade.evidence.seal import replace_file
from stockade.spec.cell.cell import CellSpec
from stockade.spec.host_note import ClusterNote, cluster_note_path, noted_image_node
from stockade.spec.hosts import ClusterAddress
from stockade.spec.policy.build import BuildBudgets
from stockade.wire.copies import PIECE, DescribeOriginal, ExportLayer, ImportCopy, Original, Wanted
from stockade.wire.failures import WardenGoneError
from stockade.wire.guest import CheckGuest
from stockade.wire.images import StoredImage

_CHOOSING_S = 120  # which may include a trial boot
_chosen: RunVar[dict[ClusterAddress, Node]] = RunVar("chosen")
_turns: RunVar[defaultdict[ClusterAddress, anyio.Lock]] = RunVar("turns")  # to choose in a cluster, or send to a node


async def image_node(cluster: ClusterAddress) -> Node:
    """The same from one command to the next, for as long as it is there and in use."""
    if (chosen := _chosen.get(None)) is None:
        _chosen.set(chosen := {})
    async with _turn(cluster):
        if (node := chosen.pop(cluster, None)) and not KnownHost(node.name).held():
            with contextlib.suppress(HostError):
                await node.dial()
                return chosen.setdefault(cluster, node)
        return chosen.setdefault(cluster, await _choose(cluster))


async def _choose(cluster: ClusterAddress) -> Node:
    nodes, usual = await nodes_of(cluster), (noted := noted_image_node(cluster)) and Node(noted)
    failed: dict[Node, StockadeError] = {}
    if usual and usual in nodes:
        met, failed = await on_each([usual], meet_for_work, _CHOOSING_S)
        if met:
            return usual

    async def has_kvm(node: Node) -> bool:
        await meet_for_work(node)
        return bool((await ask(CheckGuest(), home=node)).monitor)

    # A build needs a microVM where its cell would get one.
    ready = (node for node, is_ready in nodes.items() if is_ready and node not in failed)
    fit, unfit = await on_each(ready, has_kvm, _CHOOSING_S)
    if not fit:
        errors = list((failed | unfit).values())
        reasons = " ".join(error.message for error in errors[:5]) or "None of their doors is ready."
        raise HostError(f"No node of {cluster} can be used. {reasons}", errors[0].fix if errors else None)
    node = max(fit, key=fit.__getitem__)
    if usual:
        reason = failed[usual].message if failed else f"{usual.name} has left the cluster."
        say(f"{reason} {node.name} takes its place for images, and lacks those that were imported or aliased there.")
    if usual not in nodes or KnownHost(usual.name).held():
        (path := cluster_note_path(cluster)).parent.mkdir(exist_ok=True)
        replace_file(path, ClusterNote(image_node=str(node.address.node)).model_dump_json().encode(), 0o600)
    return node


class CellImages:
    """Those of one cell, as the image node had them when they were stocked."""

    def __init__(self, spec: CellSpec, source: Node, originals: dict[str, Original]) -> None:
        self._spec, self._source, self._originals = spec, source, originals

    @classmethod
    async def of(cls, spec: CellSpec, address: ClusterAddress) -> "CellImages":
        source = Node(address) if address.node else await image_node(address)
        names = dict.fromkeys(service.image for service in spec.services)
        return cls(spec, source, {name: await ask(DescribeOriginal(reference=name), home=source) for name in names})

    async def send_to(self, node: Node, budgets: BuildBudgets) -> CellSpec:
        """The cell's description, with its images as that node names them."""
        if node == self._source:
            return self._spec
        if KnownHost(self._source.name).held():
            raise WardenGoneError(f"{self._source.name} is out of use, so no other node gets its images.")
        copies = {name: await self._copy(original, node, budgets) for name, original in self._originals.items()}
        services = (service.model_copy(update={"image": copies[service.image]}) for service in self._spec.services)
        return self._spec.model_copy(update={"services": tuple(services)})

    async def _copy(self, original: Original, node: Node, budgets: BuildBudgets) -> str:
        asked = ImportCopy(original=original, origin=f"{original.reference} from {self._source.name}", budgets=budgets)
        lease = await take_lease(asked, node)
        if not lease.ready.disks:
            return await self._finish(lease, original)
        lease.exchange.close()
        async with _turn(node.address):  # or cells that start together would each send the same layers
            return await self._finish(await take_lease(asked, node), original)

    async def _finish(self, lease: Lease[Wanted, StoredImage], original: Original) -> str:
        with contextlib.closing(lease.exchange):
            # A node gets nothing else of the image node's by asking for it.
            wanted = [disk for disk in dict.fromkeys(lease.ready.disks) if disk in original.disks]
            async with contextlib.aclosing(self._tars(original.reference, wanted)) as tars:
                await lease.exchange.send_body(tars)
            return (await lease.exchange.reply()).reference

    async def _tars(self, reference: str, disks: Sequence[str]) -> AsyncGenerator[bytes, None]:
        for disk in disks:
            try:
                await self._source.dial()
            except HostError as error:  # the cell's start is tried again, with another image node
                raise WardenGoneError(error.message) from None
            with contextlib.closing(await begin(ExportLayer(reference=reference, disk=disk), self._source)) as export:
                async with contextlib.aclosing(export.output()) as output:
                    async for _, chunk in output:
                        yield PIECE.pack(len(chunk)) + chunk
                await export.reply()
            yield PIECE.pack(0)


def _turn(address: ClusterAddress) -> anyio.Lock:
    if (turns := _turns.get(None)) is None:
        _turns.set(turns := defaultdict(anyio.Lock))
    return turns[address]
