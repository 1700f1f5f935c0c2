"""A build's only way out: one link to a gateway of its own, as a cell has."""

import contextlib
import os
from collections.abc import AsyncIterator

from stockade.cell.allocation import Allocation
from stockade.cell.network.gateway import Observe, RunState, attach
from stockade.cell.started_engine import new_outer_network
from stockade.images.build import Link
from stockade.spec.policy.policy import Policy

# Run in the gateway's namespace. The jail gives its own end, `uplink`, its addresses.
_CONNECT = """
ip link add cell0 type veth peer name uplink netns {pid}
ip address add 169.254.77.1/30 dev cell0
ip link set cell0 up
[ ! -d /proc/sys/net/ipv6 ] || ip address add fd53:7ade::1/64 dev cell0 nodad || true
"""


@contextlib.asynccontextmanager
async def gateway_link(allocation: Allocation, policy: Policy, observe: Observe) -> AsyncIterator[Link]:
    with contextlib.closing(RunState(policy, allocation.home)) as state, contextlib.ExitStack() as stack:
        outer = new_outer_network()
        stack.callback(os.close, outer)
        async with attach(allocation, outer, state, observe=observe) as gateway:
            connect = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{outer}", "sh", "-ec", _CONNECT]
            yield Link(connect, gateway.environment, {path: text.decode() for path, text in gateway.files.items()})
