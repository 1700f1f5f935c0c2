"""Tells a runtime that was struck from outside, or crashed, from a service that its workload ended."""

import contextlib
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
    is_exiting: bool
    status: int  # as `wait` will give it, from the moment that the process is doomed


class RuntimeProcesses:
    """What a runtime leaves running: gVisor's sandbox and gofer, or the container's init under runc.

    The engine adopts them and never reaps them, so their ids stay theirs and their statuses stay readable.
    """

    def __init__(self, runtime: str, pid: int, cgroup: Cgroup, capabilities: frozenset[str]) -> None:
        self._runtime, self._pid, self._cgroup = runtime, pid, cgroup
        self._names: dict[int, str] = {}
        if runtime == "runsc":
            adopted = (each for each in cgroup.pids() if (state := _state(each)) and state.parent == os.getpid())
            self._names = {pid: "sandbox"} | {each: "gofer" for each in adopted if each != pid}
        elif "SYS_PTRACE" not in capabilities:  # with which the workload can do anything to init
            self._names = {pid: "init"}

    def watch(self) -> list[int]:
        """A descriptor for each of gVisor's first processes, readable once it ends. The caller closes them.

        Among them are the stubs that run init. If one is killed, gVisor later ends just as if the workload had done it.
        """
        descriptors = []
        for pid in self._cgroup.pids() if self._runtime == "runsc" else ():
            with contextlib.suppress(ProcessLookupError):
                descriptors.append(os.pidfd_open(pid))
        return descriptors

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
        return "one of its sandbox's stubs was killed" if self._runtime == "runsc" and self._lost_a_stub() else None

    def _lost_a_stub(self) -> bool:
        """A stub runs a process of the workload, which dies with it. gVisor reuses stubs, and ends no sound one."""
        states = {int(pid): state for pid in os.listdir("/proc") if pid.isdigit() and (state := _state(int(pid)))}
        parents = {self._pid, *(pid for pid, state in states.items() if state.parent == self._pid)}
        if not any(state.parent in parents and state.is_exiting and state.status for state in states.values()):
            return False
        sandbox = _state(self._pid)  # read last, since its own end takes every stub along
        return bool(sandbox and not sandbox.is_exiting and not sandbox.status)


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
    return _State(int(fields[1]), fields[0] == b"T", bool(int(fields[6]) & _PF_EXITING), int(fields[49]))
