"""A service's memory: how much its processes get, what they are told of it, and who was killed for it."""

from pathlib import Path

from stockade.engine.cgroups import Cgroup
from stockade.engine.runtimes import Runtime


def limits(runtime: str, asked: int, budget: int) -> tuple[int, int]:
    """What the service's processes may hold, and the limit of its cgroup.

    gVisor needs memory of its own, and must kill a process before the host would kill the sandbox.
    """
    spare = min((64 << 20) + asked // 32, budget // 2) if runtime == "runsc" else 0
    return min(asked, budget - spare), min(asked + spare, budget)


class Memory:
    def __init__(
        self, cgroup: Cgroup, runtime: Runtime | None = None, usable: int = 0, is_own_limit: bool = False
    ) -> None:
        """`is_own_limit` says that the task, and not the cell's budget, is what sets `usable`."""
        self._cgroup, self._runtime, self._usable, self._is_own_limit = cgroup, runtime, usable, is_own_limit
        self._meminfo: Path | None = None

    def kills(self) -> int:
        return self._cgroup.oom_kills() + (self._runtime.oom_kills() if self._runtime else 0)

    def limit_met(self) -> str:
        """Whose limit it was, once something has been killed."""
        is_met = self._cgroup.has_met_memory_limit() or (self._runtime and self._runtime.oom_kills())
        return "service" if self._is_own_limit and is_met else "cell"

    def show_in(self, meminfo: Path) -> None:
        """Under runc, /proc/meminfo would describe the whole machine. This file goes over it."""
        self._meminfo = meminfo
        meminfo.touch()
        self.refresh()

    def refresh(self) -> None:
        if not self._meminfo:
            return
        used, cached = self._cgroup.memory_in_use()
        free = max(self._usable - used, 0)
        sizes = {"MemTotal": self._usable, "MemFree": free, "MemAvailable": free + cached, "Buffers": 0}
        sizes |= {"Cached": cached, "Active": max(used - cached, 0), "Inactive": cached}
        sizes |= dict.fromkeys(("SwapCached", "SwapTotal", "SwapFree", "Dirty", "Shmem", "Slab", "SReclaimable"), 0)
        # Each line keeps its length, so a reader never finds the file cut short.
        with self._meminfo.open("r+") as file:
            file.write("".join(f"{name + ':':16}{size >> 10:12} kB\n" for name, size in sizes.items()))
