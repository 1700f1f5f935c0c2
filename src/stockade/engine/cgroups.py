"""Control groups, v1 and v2, behind one class."""

import contextlib
import errno
import functools
import os
import select
import shlex
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

_MOUNT = Path("/sys/fs/cgroup")
_V1_CONTROLLERS = ("memory", "pids", "cpu", "cpuacct", "freezer")
_V2_CONTROLLERS = ("memory", "pids", "cpu")
_CPU_PERIOD_US = 100_000
_EXIT_PATIENCE_S = 0.1  # before the group is killed again


@functools.cache
def version() -> int:
    return 2 if (_MOUNT / "cgroup.controllers").exists() else 1


def missing_controllers() -> list[str]:
    if version() == 2:
        return sorted(set(_V2_CONTROLLERS) - set((_MOUNT / "cgroup.controllers").read_text().split()))
    return [name for name in _V1_CONTROLLERS if not (_MOUNT / name / "tasks").exists()]


class Cgroup:
    """A group holds processes or children, never both, since v2 allows no other shape."""

    def __init__(self, path: str) -> None:
        self.path = path

    def directory(self, controller: str) -> Path:
        return (_MOUNT if version() == 2 else _MOUNT / controller) / self.path.lstrip("/")

    def child(
        self, name: str, *, memory: int | None = None, processes: int | None = None, cpus: float | None = None
    ) -> "Cgroup":
        """Make the child group, or set new limits on it."""
        child = Cgroup(f"{self.path.rstrip('/')}/{name}")
        if version() == 2:
            self._write("memory", "cgroup.subtree_control", " ".join(f"+{name}" for name in _V2_CONTROLLERS))
        for directory in child._managed():
            directory.mkdir(exist_ok=True)
        if memory is not None:
            child._limit_memory(memory)
        if processes is not None:
            child._write("pids", "pids.max", processes)
        if cpus is not None:
            quota = max(1000, round(cpus * _CPU_PERIOD_US))
            child._write("cpu", "cpu.max" if version() == 2 else "cpu.cfs_quota_us", quota)
        return child

    def weigh(self, times: int) -> None:
        """Give this group that many times a sibling's share of a busy processor, up to 100."""
        self._write("cpu", *(("cpu.weight", 100 * times) if version() == 2 else ("cpu.shares", 1024 * times)))

    def enter(self, argv: Sequence[str]) -> list[str]:
        """A command line that joins this group and becomes `argv`, so that no child is ever outside it."""
        # Moving one thread spares the kernel's global lock, which costs milliseconds. The shell has only one.
        file = "cgroup.procs" if version() == 2 else "tasks"
        joins = "".join(f"echo 0 >{shlex.quote(str(directory / file))} && " for directory in self._managed())
        return ["/bin/sh", "-c", joins + 'exec "$@"', "sh", *argv]

    def pids(self) -> set[int]:
        found: set[int] = set()
        for directory in _subtree(self.directory("freezer")):
            with _unless_gone():
                found.update(map(int, (directory / "cgroup.procs").read_text().split()))
        return found - {0}

    def freeze(self) -> None:
        self._write("freezer", *(("cgroup.freeze", 1) if version() == 2 else ("freezer.state", "FROZEN")))

    def thaw(self) -> None:
        self._write("freezer", *(("cgroup.freeze", 0) if version() == 2 else ("freezer.state", "THAWED")))

    def frozen(self) -> bool:
        """Whether every process has really stopped, which can be a moment after `freeze`."""
        if version() == 2:
            return self._counter("freezer", "cgroup.events", "frozen") == 1
        return (self.directory("freezer") / "freezer.state").read_text().strip() == "FROZEN"

    def kill(self) -> None:
        """Send SIGKILL to every process in this group and below it."""
        with _unless_gone():
            if version() == 2:
                self._write("freezer", "cgroup.kill", 1)
                return
            for pid in self.pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            # Under v1 a frozen process dies only once it is thawed.
            for directory in _subtree(self.directory("freezer")):
                with _unless_gone():
                    (directory / "freezer.state").write_text("THAWED")

    def destroy(self, timeout_s: float = 20) -> None:
        """Kill all that is inside and remove the group, from hierarchies that a runtime added it to as well."""
        deadline = time.monotonic() + timeout_s
        while True:
            self.kill()
            _await_exits(self.pids())
            try:
                for root in self.existing():
                    for directory in reversed(_subtree(root)):
                        with _unless_gone():
                            directory.rmdir()
                return
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise
            time.sleep(0.003)  # one was forked meanwhile, or its last thread is still leaving

    def existing(self) -> list[Path]:
        roots = [_MOUNT] if version() == 2 else [root for root in _MOUNT.iterdir() if not root.is_symlink()]
        return [path for root in roots if (path := root / self.path.lstrip("/")).is_dir()]

    def usage(self) -> dict[str, float]:
        if version() == 2:
            memory = self._counter("memory", "memory.current")
            cpu_s = self._counter("cpu", "cpu.stat", "usage_usec") / 1e6
        else:
            memory = self._counter("memory", "memory.usage_in_bytes")
            cpu_s = self._counter("cpuacct", "cpuacct.usage") / 1e9
        return {"memory_bytes": memory, "cpu_seconds": cpu_s, "host_threads": self._counter("pids", "pids.current")}

    def processor_times(self) -> tuple[float, float]:
        """Seconds in programs' own code, and in the kernel."""
        if version() == 2:
            user, system = (self._counter("cpu", "cpu.stat", f"{key}_usec") / 1e6 for key in ("user", "system"))
        else:
            ticks = os.sysconf("SC_CLK_TCK")
            user, system = (self._counter("cpuacct", "cpuacct.stat", key) / ticks for key in ("user", "system"))
        return user, system

    def oom_kills(self) -> int:
        if version() == 2:
            return self._counter("memory", "memory.events", "oom_kill")
        return self._counted_below("memory", "memory.oom_control", "oom_kill")

    def has_met_memory_limit(self) -> bool:
        """Its own, and not that of a group above it."""
        if version() == 2:
            return self._counter("memory", "memory.events.local", "max") > 0
        return any(self._counter("memory", file) for file in ("memory.failcnt", "memory.memsw.failcnt"))

    def memory_in_use(self) -> tuple[int, int]:
        """All that is charged to it, and the part that is a cache of files."""
        total, prefix = ("memory.current", "") if version() == 2 else ("memory.usage_in_bytes", "total_")
        cached = sum(self._counter("memory", "memory.stat", f"{prefix}{kind}_file") for kind in ("active", "inactive"))
        return self._counter("memory", total), cached

    def refused_forks(self) -> int:
        return self._counted_below("pids", "pids.events", "max")

    def _counted_below(self, controller: str, file: str, key: str) -> int:
        return sum(_counter(directory / file, key) for directory in _subtree(self.directory(controller)))

    def _limit_memory(self, size: int) -> None:
        self._write("memory", "memory.max" if version() == 2 else "memory.limit_in_bytes", size)
        swap, value = ("memory.swap.max", 0) if version() == 2 else ("memory.memsw.limit_in_bytes", size)
        if (self.directory("memory") / swap).exists():
            self._write("memory", swap, value)

    def _managed(self) -> list[Path]:
        return list(dict.fromkeys(self.directory(controller) for controller in _V1_CONTROLLERS))

    def _write(self, controller: str, file: str, value: object) -> None:
        (self.directory(controller) / file).write_text(str(value))

    def _counter(self, controller: str, file: str, key: str | None = None) -> int:
        return _counter(self.directory(controller) / file, key)


def _await_exits(pids: set[int]) -> None:
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    for pid in pids:
        with contextlib.suppress(OSError), open(os.pidfd_open(pid), "rb", buffering=0) as process:
            exit_of = select.poll()
            exit_of.register(process, select.POLLIN)
            if not exit_of.poll(max(0, deadline - time.monotonic()) * 1000):
                return


def _counter(file: Path, key: str | None) -> int:
    with _unless_gone():
        words = file.read_text().split()
        return int(words[words.index(key) + 1 if key else 0])
    return 0


def _subtree(root: Path) -> list[Path]:
    return [Path(directory) for directory, _, _ in os.walk(root)]


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise
