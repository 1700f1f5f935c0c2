"""Lends an allocation to the jails in which images are unpacked, within a build's budgets."""

import asyncio
import contextlib
import subprocess
from collections.abc import AsyncIterator, Sequence

from stockade.cell.allocation import Allocation
from stockade.errors import InputError
from stockade.spec.policy.budgets import Budgets
from stockade.spec.quantities import show_size


class BuildAllocation:
    def __init__(self, allocation: Allocation, budgets: Budgets) -> None:
        self.directory, self.id_base, self.tools = allocation.directory, allocation.id_base, allocation.tools
        self._allocation = allocation
        self.cgroup = allocation.cgroup.child(
            "jail", memory=budgets.memory, processes=budgets.processes, cpus=budgets.cpus
        )

    async def spawn(self, argv: Sequence[str], pass_fds: Sequence[int] = ()) -> asyncio.subprocess.Process:
        pipe = subprocess.PIPE
        return await self._allocation.spawn(argv, self.cgroup, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=pass_fds)


def over_budget(what: str, budget: str, amount: str) -> InputError:
    return InputError(f"{what} passed its limit of {amount}.", f"Raise `build.budgets.{budget}` in the policy.")


@contextlib.asynccontextmanager
async def within_budgets(allocation: Allocation, budgets: Budgets, what: str) -> AsyncIterator[BuildAllocation]:
    """A job that fails because it met a budget says so, whatever its tools made of it."""
    resources = BuildAllocation(allocation, budgets)
    try:
        async with asyncio.timeout(budgets.wall_clock):
            yield resources
    except TimeoutError:
        raise over_budget(what, "wall_clock", f"{budgets.wall_clock:g} s") from None
    except InputError:
        if resources.cgroup.oom_kills():
            raise over_budget(what, "memory", f"{show_size(budgets.memory)} of memory") from None
        if resources.cgroup.refused_forks():
            raise over_budget(what, "processes", f"{budgets.processes} processes") from None
        raise
