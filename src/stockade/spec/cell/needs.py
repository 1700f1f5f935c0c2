"""What a cell needs of its host. A warden reserves it, and a client of a cluster requests it."""

import math

from stockade.errors import InputError
from stockade.spec.cell.cell import CellSpec, Labels
from stockade.spec.cell.gvisor_limits import reasons_to_move
from stockade.spec.policy.budgets import Budgets
from stockade.spec.policy.microvm import MICROVM_ISOLATIONS, Isolation, overridden_isolation
from stockade.spec.policy.policy import Policy

# What is set aside for a service that states no need. Most use far less than their cap, and reserving every cap would
# leave a host nearly empty.
USUAL_SERVICE_BYTES, USUAL_SERVICE_CPUS = 256 << 20, 0.1
TRANSLATION_CACHE_MIB = 256
_QEMU_OVERHEAD_MIB = 128
_GUEST_OVERHEAD_MIB = 192  # its kernel and the engine


def isolation_of(spec: CellSpec, labels: Labels, policy: Policy, usual: Isolation) -> Isolation:
    """`usual` is the run's."""
    overridden = overridden_isolation(policy.overrides, labels, spec)
    return overridden or ("vm" if reasons_to_move(spec, policy, usual) else usual)


def reservation(spec: CellSpec, cap: int, stated: bool) -> int:
    """A budget that a policy states is reserved in full; otherwise, what the services ask for."""
    return cap if stated else min(cap, sum(service.memory or USUAL_SERVICE_BYTES for service in spec.services))


def memory_needed(spec: CellSpec, policy: Policy, isolation: Isolation, stated: bool) -> int:
    overhead = most_overhead(policy.budgets, allow_emulation=policy.allow_emulation)
    return reservation(spec, policy.budgets.memory, stated) + overhead * (isolation in MICROVM_ISOLATIONS)


def cpus_needed(spec: CellSpec, cap: float, stated: bool) -> float:
    return cap if stated else min(cap, sum(service.cpus or USUAL_SERVICE_CPUS for service in spec.services))


def guest_memory_mib(budgets: Budgets) -> int:
    """Enough that the services meet their budget, which is enforced inside, before the guest runs out."""
    return math.ceil(budgets.memory / 2**20 * 1.03) + _GUEST_OVERHEAD_MIB  # the kernel's page tables take their share


def qemu_overhead_mib(*, emulated: bool) -> int:
    return _QEMU_OVERHEAD_MIB + (TRANSLATION_CACHE_MIB if emulated else 0)


def most_overhead(budgets: Budgets, *, allow_emulation: bool) -> int:
    """The bytes that a microVM may take beyond its cell's budget, whichever hypervisor it gets. QEMU is the larger."""
    return ((guest_memory_mib(budgets) + qemu_overhead_mib(emulated=allow_emulation)) << 20) - budgets.memory


def cells_at_once(policy: Policy) -> int:
    """How many cells may live at once. Each is counted at its full allowance, so the run's totals cannot be passed."""
    cell, run = policy.budgets, policy.budgets.run
    for name in ("processes", "disk"):
        if getattr(cell, name) > getattr(run, name):
            raise InputError(
                f"`budgets.{name}` is more than `budgets.run.{name}`, so no cell could start.",
                "Lower the first, or raise the second.",
            )
    return min(run.cells, run.processes // cell.processes, run.disk // cell.disk)
