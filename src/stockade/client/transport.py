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
from stockade.errors import HostError
from stockade.spec.home import Home
from stockade.spec.hosts import SshAddress, named_address

# Where a warden is: at a home on this machine, or on another host.
Place = Home | Remote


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


def remote_at(address: SshAddress) -> Remote:
    return SshHost(address)


def chosen_place() -> Place:
    """The host that STOCKADE_HOST names, or else this machine."""
    return remote_at(address) if (address := named_address()) else Home.from_environment()


async def reach(place: Place) -> Transport:
    if isinstance(place, Remote):
        lease_s, carrier = lease_seconds(), Carrier(place)
        return Transport(carrier.incoming, carrier.outgoing, carrier.close, Link(place.name, lease_s, carrier.failure))
    connected = await _dial(place)
    return Transport(connected.fileno(), connected.fileno(), connected.close)


async def _dial(home: Home) -> socket.socket:
    if sys.platform != "linux":
        fix = "Set STOCKADE_HOST=ssh://HOST to use one. `report`, `audit` and `select` work without."
        raise HostError("Cells need a Linux host.", fix)
    with contextlib.suppress(OSError):
        return connect(home)
    return await anyio.to_thread.run_sync(dial, home)
