"""What both hypervisors are given, and what they give back."""

import asyncio
import platform
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stockade.cell.allocation import Allocation
from stockade.engine.cgroups import Cgroup
from stockade.spec.policy.microvm import HypervisorName

TAP = "cell0"
GUEST_MAC = "02:53:7a:de:00:02"
ARM = platform.machine() == "aarch64"

_KERNEL_ARGUMENTS = (
    "quiet", "panic=-1", "oops=panic", "random.trust_cpu=on", "audit=0", "cryptomgr.notests",
    # As on a large host, a program may reserve more than its budget, and meets the budget only by using it.
    "sysctl.vm.overcommit_memory=1",
    # A capture takes the scratch disk without asking the guest, so writes should not wait long in its memory.
    "sysctl.vm.dirty_expire_centisecs=200", "sysctl.vm.dirty_writeback_centisecs=100",
)  # fmt: skip


@dataclass(frozen=True)
class Disk:
    path: Path
    writable: bool = False


@dataclass(frozen=True)
class Machine:
    kernel: Path
    uncompressed_kernel: Path
    initramfs: Path
    disks: tuple[Disk, ...]  # the guest sees them in this order
    memory_mib: int
    cpus: int
    network_namespace: int | None  # holds the tap; without one, the machine has no NIC
    arguments: tuple[str, ...] = ()

    def command_line(self, *own: str) -> str:
        return " ".join((*_KERNEL_ARGUMENTS, *own, *self.arguments))

    def largest_file(self) -> int:
        """The hypervisor's limit on a file's size, so that a broken one cannot fill the host's disk."""
        return max([64 << 20, *(disk.path.stat().st_size for disk in self.disks if disk.writable)])


@dataclass(frozen=True)
class Started:
    process: asyncio.subprocess.Process  # its output is the guest's console and the hypervisor's own complaints
    connect: Callable[[], Awaitable[socket.socket]]  # gives the host's end of the engine's channel


class Hypervisor(Protocol):
    name: HypervisorName
    version: str
    kvm: bool
    max_disks: int
    max_cpus: int
    overhead_mib: int  # what it needs beyond the guest's memory

    async def start(
        self, allocation: Allocation, cgroup: Cgroup, machine: Machine, stack: AsyncExitStack
    ) -> Started: ...


def hypervisor_uid(allocation: Allocation) -> int:
    return allocation.id_base + 65536


def device_path(position: int) -> str:
    return f"/dev/vd{chr(ord('a') + position)}"
