"""How large a cell's microVM is."""

import math
import os

from stockade.spec.policy.budgets import Budgets

TRANSLATION_CACHE_MIB = 256
MAX_CPUS = 32
_QEMU_OVERHEAD_MIB = 128
_GUEST_OVERHEAD_MIB = 192  # its kernel and the engine


def guest_memory_mib(budgets: Budgets) -> int:
    """Enough that the services meet their budget, which is enforced inside, before the guest runs out."""
    return math.ceil(budgets.memory / 2**20 * 1.03) + _GUEST_OVERHEAD_MIB  # the kernel's page tables take their share


def guest_cpus(budgets: Budgets, most: int) -> int:
    return min(math.ceil(budgets.cpus), len(os.sched_getaffinity(0)), most)


def qemu_overhead_mib(*, emulated: bool) -> int:
    return _QEMU_OVERHEAD_MIB + (TRANSLATION_CACHE_MIB if emulated else 0)


def most_overhead(budgets: Budgets, *, allow_emulation: bool) -> int:
    """The bytes that a microVM may take beyond its cell's budget, whichever hypervisor it gets. QEMU is the larger."""
    return ((guest_memory_mib(budgets) + qemu_overhead_mib(emulated=allow_emulation)) << 20) - budgets.memory
