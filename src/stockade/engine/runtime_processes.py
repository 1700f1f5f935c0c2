"""Tells a runtime that was struck from outside, or crashed, from a service that its workload ended."""

import os
import resource
import signal
from pathlib import Path
from typing import NamedTuple

from stockade.engine.cgroups import Cgroup

_PF_EXITING = 0x4
_GO_PANIC = 2  # init never exits with this, and gVisor otherwise passes init's status on


class _State(NamedTuple):
    parent: int
    is_stopped: bool
    status: int | None  # as `wait` gives it, from the moment that the process begins to end


class RuntimeProcesses:
    """What a runtime leaves running: gVisor's sandbox and gofer, or the container's init under runc.

    The engine adopts them and never reaps them, so their ids stay theirs and their statuses stay readable.
    """

    def __init__(self, runtime: str, pid: int, cgroup: Cgroup, capabilities: frozenset[str]) -> None:
        self._runtime, self._cgroup = runtime, cgroup
        self._names: dict[int, str] = {}
        if runtime == "runsc":
            adopted = (each for each in cgroup.pids() if (state := _state(each)) and state.parent == os.getpid())
            self._names = {pid: "sandbox"} | {each: "gofer" for each in adopted if each != pid}
        elif "SYS_PTRACE" not in capabilities:  # with which the workload can do anything to init
            self._names = {pid: "init"}

    def fault(self) -> str | None:
        """What befell them that no workload can do. Ask before killing the service."""
        # These budgets bind the runtime too, and it is the workload that spends them.
        if self._cgroup.oom_kills() or (self._runtime == "runsc" and self._cgroup.refused_forks()):
            return None
        for pid, name in self._names.items():
            if not (state := _state(pid)):
                continue
            if state.is_stopped:
                return f"its {name} was suspended"
            if state.status and (how := _unnatural_end(name, pid, state.status)):
                return f"its {name} {how}"
        return None


def _unnatural_end(name: str, pid: int, status: int) -> str | None:
    if name == "init":
        # The workload can make init exit or crash. It can send no SIGKILL, but a limit on init's CPU time would.
        limits = (resource.prlimit(pid, each)[1] for each in (resource.RLIMIT_CPU, resource.RLIMIT_RTTIME))
        is_from_outside = status == signal.SIGKILL and set(limits) == {resource.RLIM_INFINITY}
        return f"was killed by signal {status}" if is_from_outside else None
    if os.WIFSIGNALED(status):
        return f"was killed by signal {os.WTERMSIG(status)}"
    if name == "gofer" or os.WEXITSTATUS(status) == _GO_PANIC:
        return f"crashed with status {os.WEXITSTATUS(status)}"
    return None


def _state(pid: int) -> _State | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return _State(int(fields[1]), fields[0] == b"T", int(fields[49]) if int(fields[6]) & _PF_EXITING else None)
