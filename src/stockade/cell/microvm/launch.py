"""Starts an engine inside a microVM of its own, for the `nested` and `vm` isolations."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Awaitable
from pathlib import Path

from stockade.cell.allocation import Allocation
from stockade.cell.init_binary import init_binary
from stockade.cell.launch import EngineSpec, Launch, Layout
from stockade.cell.microvm import initramfs
from stockade.cell.microvm.console import Console
from stockade.cell.microvm.hypervisor import TAP, Disk, Hypervisor, Machine, Started, device_path, hypervisor_uid
from stockade.cell.microvm.root_disk import current_root
from stockade.cell.microvm.sizes import guest_cpus
from stockade.cell.microvm.store import GuestStore
from stockade.cell.microvm.tap import open_tap
from stockade.cell.runtimes import RUNSC_FLAGS
from stockade.cell.storage import packs
from stockade.cell.waiting import in_thread
from stockade.engine.guest import GREETING, READY, SEED_BYTES
from stockade.engine.network import ip
from stockade.errors import CellDiedError
from stockade.spec.cell.needs import guest_memory_mib
from stockade.spec.policy.microvm import EMULATION_SLOWNESS

OWN_DISKS = 3  # root, modules and scratch, in the order that init.sh expects
_GUEST_ID_BASE = 1 << 20
_HYPERVISOR_THREADS = 256


class BootTimeoutError(CellDiedError):
    pass


async def launch(
    hypervisor: Hypervisor,
    allocation: Allocation,
    engine_spec: EngineSpec,
    outer_network: int,
    scratch: Awaitable[Path],
    stack: contextlib.AsyncExitStack,
) -> Launch:
    store, settings = GuestStore(allocation.home), engine_spec.microvm
    root, kernel = current_root(store, allocation.tools), store.kernel(settings.kernel)
    init = await asyncio.to_thread(init_binary, allocation.home)
    boot_archive = await asyncio.to_thread(
        initramfs.initramfs, store, root, kernel, settings.kernel, init, allocation.tools.tree
    )
    await in_thread(lambda: _make_link(outer_network, hypervisor_uid(allocation)))
    own_disks = Disk(store.blob(root.disk)), Disk(store.blob(kernel.modules_disk)), Disk(await scratch, writable=True)
    kept = [Disk(engine_spec.kept)] if engine_spec.kept else []
    cache = [Disk(engine_spec.cache, writable=True)] if engine_spec.cache else []
    groups = packs.group(engine_spec.disks, hypervisor.max_disks - OWN_DISKS - len(kept + cache))
    layer_disks = [Disk(await packs.disk_of(layers, allocation)) for layers in groups]
    machine = Machine(
        kernel=store.blob(kernel.image),
        uncompressed_kernel=store.blob(kernel.uncompressed),
        initramfs=boot_archive,
        disks=(*own_disks, *layer_disks, *kept, *cache),
        memory_mib=guest_memory_mib(engine_spec.budgets),
        cpus=guest_cpus(engine_spec.budgets, hypervisor.max_cpus),
        network_namespace=outer_network,
        arguments=(f"stockade_runtimes={','.join(engine_spec.runtimes)}",),
    )
    cgroup = allocation.cgroup.child(
        "hypervisor",
        memory=(machine.memory_mib + hypervisor.overhead_mib) << 20,
        processes=_HYPERVISOR_THREADS,
        cpus=max(engine_spec.budgets.cpus, 1),  # a smaller share is applied inside, or the boot itself would crawl
    )
    started = await hypervisor.start(allocation, cgroup, machine, stack)
    assert started.process.stdout
    console = Console()
    following = asyncio.create_task(console.follow(started.process.stdout))
    stack.callback(following.cancel)

    def last_words() -> str:
        return explain(hypervisor.name, started.process.returncode, console, out_of_memory=bool(cgroup.oom_kills()))

    channel = await _await_engine(started, following, settings.boot_timeout)
    if channel is None:
        raise _boot_error(following.done(), last_words(), console, settings.boot_timeout)
    devices = {device_path(number): layers for number, layers in enumerate(groups, OWN_DISKS)}
    packed = {device: layers for device, layers in devices.items() if len(layers) > 1}
    places = {
        layer: f"{device}{number}" if device in packed else device
        for device, layers in devices.items()
        for number, layer in enumerate(layers, 1)
    }
    layout = Layout(
        init=initramfs.GUEST_INIT_BINARY,
        scratch=device_path(OWN_DISKS - 1),
        layers=[places[layer] for layer in engine_spec.disks],
        packs={device: [layer.stat().st_size for layer in layers] for device, layers in packed.items()},
        cgroup="/",
        runtimes={name: runtime_command(name, hypervisor) for name in engine_spec.runtimes},
        id_base=_GUEST_ID_BASE,
        guest=True,
        kept=device_path(len(machine.disks) - 1 - len(cache)) if kept else None,
        cache=device_path(len(machine.disks) - 1) if cache else None,
    )
    facts = {
        "runtimes": {name: root.packages[name] for name in engine_spec.runtimes},
        "emulated": not hypervisor.kvm,
        "monitor": {"name": hypervisor.name, "version": hypervisor.version},
        "guest": {
            "root": f"sha256:{root.disk}",
            "kernel": f"sha256:{kernel.image}",
            "kernel_name": settings.kernel,
            "kernel_origin": kernel.origin,
        },
    }
    slowness = 1 if hypervisor.kvm else EMULATION_SLOWNESS
    return Launch(
        channel, layout, cgroup, facts, last_words, started.process, slowness, settings.hang_timeout, console.ending
    )


def explain(hypervisor: str, status: int | None, console: Console, *, out_of_memory: bool) -> str:
    """What the host saw comes first. The console is the guest's own account."""
    if out_of_memory:
        return f"its hypervisor ({hypervisor}) went over its memory limit and was killed"
    if status is not None and (status < 0 or status > 128):
        number = -status if status < 0 else status - 128  # bubblewrap passes a signal on as a shell does
        if number in set(signal.Signals) and not (hypervisor == "firecracker" and status >= 148):
            return f"its hypervisor ({hypervisor}) was killed by {signal.Signals(number).name}"
    said = console.ending()
    if console.ran_out_of_memory():
        return f"its guest ran out of memory{said}"
    if console.panicked():
        return f"its guest's kernel panicked{said}"
    if status:
        return f"its hypervisor ({hypervisor}) failed with status {status}{said}"
    return f"its guest {'closed the channel' if status is None else 'shut itself down'}{said}"


def _boot_error(ended: bool, last_words: str, console: Console, timeout_s: float) -> CellDiedError:
    if ended:
        return CellDiedError(f"The microVM did not boot: {last_words}.", "Run `stockade guest status`.")
    return BootTimeoutError(
        f"The microVM did not boot within {timeout_s:g} s; the console ends: {console.last_words() or 'nothing'}.",
        "Run fewer samples at once, or raise `microvm.boot_timeout` in the policy.",
    )


def _make_link(namespace: int, owner: int) -> None:
    os.close(open_tap(namespace, owner))
    ip([f"link set {TAP} up"], namespace=namespace)  # a hypervisor spins on a tap that is down


async def _await_engine(started: Started, console: asyncio.Task[None], timeout_s: float) -> socket.socket | None:
    """The engine's channel, unless the hypervisor ends or the time runs out first."""
    greeting = asyncio.create_task(_greet(started))
    try:
        await asyncio.wait([greeting, console], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if greeting.done() and (channel := greeting.result()):
            return channel
        if greeting.done() or console.done():  # let the hypervisor finish saying why
            await asyncio.wait([console, asyncio.ensure_future(started.process.wait())], timeout=2)
        return None
    finally:
        greeting.cancel()


async def _greet(started: Started) -> socket.socket | None:
    loop, channel = asyncio.get_running_loop(), await started.connect()
    channel.setblocking(False)
    with contextlib.suppress(ConnectionError):
        if await loop.sock_recv(channel, len(READY)) == READY:
            await loop.sock_sendall(channel, GREETING.pack(os.urandom(SEED_BYTES), time.time_ns()))
            return channel
    return None


def runtime_command(name: str, hypervisor: Hypervisor) -> list[str]:
    if name == "runc":
        return [name]
    return [name, *RUNSC_FLAGS, *(() if hypervisor.kvm else ("--platform=ptrace",))]  # the faster one under emulation
