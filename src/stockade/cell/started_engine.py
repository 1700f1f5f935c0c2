"""A started engine: an allocation with its outer network, its scratch disk and a running engine, but no service yet."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from stockade.cell import host_engine
from stockade.cell.allocation import Allocation
from stockade.cell.channel import Channel
from stockade.cell.launch import EngineSpec, Launch
from stockade.cell.microvm import launch as microvm
from stockade.cell.microvm.hypervisor import Hypervisor
from stockade.cell.storage.scratch import make_scratch
from stockade.cell.waiting import cancel_and_wait, closed_with, in_thread
from stockade.engine import linux, network

# A new cell goes ahead of its neighbours for the processor, or its start would slow with their number.
# The lead is short, so that no workload can starve the others with it.
_HEAD_START_WEIGHT, _HEAD_START_S = 100, 1.0


@dataclass(frozen=True)
class StartedEngine:
    allocation: Allocation
    outer_network: int  # holds `cell0` and the gateway's listeners, and no other link
    scratch: Path
    launch: Launch
    channel: Channel
    listening: asyncio.Task[str | None]  # done once the engine has gone; see `Channel.listen`


@contextlib.contextmanager
def head_start(allocation: Allocation) -> Iterator[None]:
    allocation.cgroup.weigh(_HEAD_START_WEIGHT)
    timer = asyncio.get_running_loop().call_later(_HEAD_START_S, allocation.cgroup.weigh, 1)
    try:
        yield
    finally:
        timer.cancel()


def new_outer_network() -> int:
    namespace = linux.new_network()
    linux.in_network(namespace, lambda: network.tune(forwarding=False))
    return namespace


def address_outer_link(namespace: int) -> None:
    """Once `cell0` exists, give it the gateway's addresses and route every answer back through it."""
    commands = network.address_link("cell0", network.with_prefixes(network.GATEWAY), network.UPLINK)
    network.ip(commands, namespace=namespace)


@contextlib.asynccontextmanager
async def start_engine(
    allocation: Allocation, engine_spec: EngineSpec, hypervisor: Hypervisor | None
) -> AsyncIterator[StartedEngine]:
    """With a `hypervisor`, in a microVM. Leaving lets go of what the warden holds; teardown kills what runs."""
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(head_start(allocation))
        scratch = asyncio.create_task(make_scratch(allocation, engine_spec.budgets.disk))
        stack.push_async_callback(cancel_and_wait, scratch)
        outer = await in_thread(lambda: closed_with(stack, new_outer_network()))
        launch = functools.partial(microvm.launch, hypervisor) if hypervisor else host_engine.launch
        launched = await launch(allocation, engine_spec, outer, scratch, stack)
        await in_thread(lambda: address_outer_link(outer))
        reader, writer = await asyncio.open_unix_connection(sock=launched.channel.dup(), limit=1 << 20)
        stack.callback(writer.transport.abort)
        channel = Channel(reader, writer)
        listening = asyncio.create_task(channel.listen())
        stack.push_async_callback(cancel_and_wait, listening)
        yield StartedEngine(allocation, outer, await scratch, launched, channel, listening)
