"""A way to a warden. The connection needs nothing of it but a pair of byte streams."""

import contextlib
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass

import anyio

from stockade.client.launcher import connect, dial
from stockade.client.remote import Carrier, Remote, lease_seconds
from stockade.client.ssh import SshHost
from stockade.errors import HostError, InputError
from stockade.spec.home import Home
from stockade.spec.hosts import Address, ClusterAddress, SshAddress, named_address, named_cluster

# Where a warden is: at a home on this machine, or on another host.
WardenLocation = Home | Remote


@dataclass(frozen=True)
class Link:
    """A transport to another host can fail without closing, and before there is a warden to say why."""

    name: str
    lease_s: float
    failure: Callable[[], HostError | None]


@dataclass(frozen=True)
class Transport:
    """Two descriptors, which may be one socket or the ends of two pipes."""

    incoming: int
    outgoing: int
    close: Callable[[], None]
    link: Link | None = None


def remote_at(address: Address) -> Remote:
    if isinstance(address, SshAddress):
        return SshHost(address)
    if not address.node:
        raise needs_one_node(address)
    from stockade.client.cluster.nodes import Node  # which is built on this, and slow to load

    return Node(address)


def needs_one_node(cluster: ClusterAddress) -> InputError:
    fix = f"Name one as {cluster}:NODE, or as {cluster.for_root()}:NODE to be root there. `stockade hosts` lists them."
    return InputError(f"This is done on one node at a time, and {cluster} is a whole cluster.", fix)


def chosen_warden() -> WardenLocation:
    """The host that STOCKADE_HOST names, or else this machine. A whole cluster is refused."""
    return remote_at(address) if (address := named_address()) else Home.from_environment()


async def image_place() -> WardenLocation:
    """Where images are pulled and built."""
    if not (cluster := named_cluster()):
        return chosen_warden()
    from stockade.client.cluster.images import image_node

    return await image_node(cluster)


async def reach(location: WardenLocation) -> Transport:
    if isinstance(location, Remote):
        lease_s, carrier = lease_seconds(), Carrier(location, await location.command())
        return Transport(
            carrier.incoming, carrier.outgoing, carrier.close, Link(location.name, lease_s, carrier.failure)
        )
    connected = await _dial(location)
    return Transport(connected.fileno(), connected.fileno(), connected.close)


async def _dial(home: Home) -> socket.socket:
    if sys.platform != "linux":
        fix = "Set STOCKADE_HOST=ssh://HOST or k8s://CONTEXT/NAMESPACE. "
        fix += "`report`, `audit` and `select` work without."
        raise HostError("Cells need a Linux host.", fix)
    with contextlib.suppress(OSError):
        return connect(home)
    return await anyio.to_thread.run_sync(dial, home)
