"""Which hypervisor boots a cell. KVM is tested by booting a guest: /dev/kvm can open and still not work."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Literal

from stockade.cell.allocation import Allocation
from stockade.cell.launch import EngineSpec
from stockade.cell.microvm.firecracker import Firecracker
from stockade.cell.microvm.hypervisor import Hypervisor
from stockade.cell.microvm.launch import BootTimeoutError
from stockade.cell.microvm.qemu import Qemu
from stockade.cell.microvm.root_disk import current_root
from stockade.cell.microvm.store import GuestStore
from stockade.cell.started_engine import start_engine
from stockade.errors import HostError, StockadeError
from stockade.spec.document import Frozen
from stockade.spec.policy.budgets import Budgets
from stockade.spec.policy.microvm import STOCK_KERNEL, HypervisorName, Isolation, MicroVM
from stockade.tools.installed import Tools, installed_tools

PROBE_TIMEOUT_S = 12.0  # where KVM does not work, a set-up waits this long
HYPERVISORS: tuple[HypervisorName, ...] = ("firecracker", "qemu")  # in order of preference
KVM_DEVICE = Path("/dev/kvm")

Allocate = Callable[[], AbstractAsyncContextManager[Allocation]]

_KVM_FIX = (
    "Turn on virtualisation in the firmware, or use a bare-metal or nested-virtualisation instance, then run "
    "`sudo stockade guest probe`. For development only, set `allow_emulation: true` in the policy."
)
_FIRST_RETRY_S = 600
_probing = asyncio.Lock()


class Probe(Frozen):
    version: Literal[1] = 1
    conditions: str  # the answer stands no longer than this boot of the host, this hypervisor and this guest
    failure: str | None
    failures_in_a_row: int
    when: float

    def stands(self, conditions: str) -> bool:
        """A busy host can miss the deadline, so a failure is tried again, ever more rarely."""
        lifetime_s = _FIRST_RETRY_S * 6 ** (self.failures_in_a_row - 1)
        return conditions == self.conditions and (self.failure is None or 0 <= time.time() - self.when < lifetime_s)


def installed(name: HypervisorName, tools: Tools) -> Hypervisor:
    return Firecracker(tools) if name == "firecracker" else Qemu(tools, kvm=True)


async def choose_hypervisor(
    store: GuestStore, allocate: Allocate, settings: MicroVM, *, allow_emulation: bool
) -> Hypervisor:
    """The first hypervisor that works. Emulation comes last, and only by consent."""
    tools = installed_tools(store.home)
    current_root(store, tools)
    store.kernel(settings.kernel)
    failures = []
    for name in HYPERVISORS if settings.monitor == "auto" else (settings.monitor,):
        try:
            hypervisor = installed(name, tools)
        except HostError:
            if name == "firecracker" and settings.monitor == "auto":
                continue
            raise
        if (failure := await kvm_failure(store, allocate, hypervisor)) is None:
            return hypervisor
        failures.append(failure)
    reasons = "; ".join(dict.fromkeys(failures))
    if settings.monitor == "firecracker":
        raise HostError(f"Firecracker needs KVM, and {reasons}.", "Remove `microvm.monitor` from the policy.")
    if not allow_emulation:
        raise HostError(f"A microVM needs KVM, and {reasons}.", _KVM_FIX)
    return Qemu(tools, kvm=False)


async def auto_isolation(store: GuestStore, allocate: Allocate, settings: MicroVM) -> tuple[Isolation, list[str]]:
    """What `auto` comes to, and notices of whatever stronger thing was passed over."""
    tools = installed_tools(store.home)
    try:
        hypervisor = await choose_hypervisor(store, allocate, settings, allow_emulation=False)
    except HostError as error:
        # A kernel or hypervisor that the policy names is a wish for a microVM, and must not end in something weaker.
        if settings.kernel != STOCK_KERNEL or settings.monitor != "auto":
            raise
        return "gvisor", [f"`auto` gives `gvisor`, with no microVM. {error.message} See `stockade guest status`."]
    if hypervisor.name == "qemu" and settings.monitor == "auto" and "firecracker" in tools.parts:
        reason = f"{await kvm_failure(store, allocate, Firecracker(tools))}."
        return "nested", [f"QEMU is used in place of the Firecracker that is installed: {reason}"]
    return "nested", []


async def kvm_failure(
    store: GuestStore,
    allocate: Allocate,
    hypervisor: Hypervisor,
    *,
    afresh: bool = False,
    timeout_s: float = PROBE_TIMEOUT_S,
) -> str | None:
    """Why no guest boots under `hypervisor` with KVM, or None when one does."""
    if not KVM_DEVICE.exists():
        return f"this host has no {KVM_DEVICE}"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    conditions = f"{boot} {hypervisor.version} {store.kernel(STOCK_KERNEL).image} {store.root().disk}"
    async with _probing:
        try:
            probe = store.load(f"probe-{hypervisor.name}", Probe)
        except HostError:  # it only saves a boot
            probe = None
        if afresh or probe is None or not probe.stands(conditions):
            earlier = probe.failures_in_a_row if probe and probe.conditions == conditions and not afresh else 0
            async with allocate() as allocation:
                failure = await boot_failure(store, allocation, hypervisor, timeout_s)
            in_a_row = earlier + 1 if failure else 0
            probe = Probe(conditions=conditions, failure=failure, failures_in_a_row=in_a_row, when=time.time())
            store.save(f"probe-{hypervisor.name}", probe)
    return probe.failure


async def boot_failure(
    store: GuestStore, allocation: Allocation, hypervisor: Hypervisor, timeout_s: float
) -> str | None:
    """Start a guest as a cell's is started, with its jail, network, disks and channel, and hear from its engine."""
    engine_spec = EngineSpec(
        isolation="vm",
        task="KVM probe",
        disks=(store.blob(store.root().disk),),  # any read-only disk can stand in for an image
        runtimes=("runc",),
        budgets=Budgets(memory=64 << 20, disk=64 << 20, cpus=1),
        microvm=MicroVM(boot_timeout=timeout_s),
        allow_emulation=False,
    )
    try:
        async with start_engine(allocation, engine_spec, hypervisor) as started_engine, asyncio.timeout(timeout_s):
            await started_engine.channel.ask("ping")
    except (TimeoutError, BootTimeoutError):
        return f"no guest booted under {hypervisor.name} within {timeout_s:g} s"
    except StockadeError as error:
        return f"{hypervisor.name} could not boot a guest ({error.message.rstrip('.')})"
    return None
