"""Tells a runtime that was struck from outside, or crashed, from a service that its workload ended."""

import contextlib
import os
import resource
import select
import signal
from typing import NamedTuple

from stockade.engine.cgroups import Cgroup
from stockade.engine.process_table import stat_fields
from stockade.engine.runtimes import Runtime

_PF_EXITING, _PF_SIGNALED = 0x4, 0x400


class _State(NamedTuple):
    parent: int
    is_stopped: bool
    is_exiting: bool
    status: int  # as `wait` will give it, from the moment that the process is doomed


class RuntimeProcesses:
    """What a runtime leaves running: gVisor's sandbox and gofer, or the container's PID 1 under runc.

    The engine adopts them and reaps them only for a restart, so their ids stay theirs and their statuses stay readable.
    """

    def __init__(self, runtime: Runtime, pid: int, cgroup: Cgroup, shares_pids: bool) -> None:
        self._runtime, self._pid, self._cgroup = runtime, pid, cgroup
        self._names: dict[int, str] = {}
        if runtime.name == "runsc":
            adopted = (each for each in cgroup.pids() if (state := _state(each)) and state.parent == os.getpid())
            self._names = {pid: "sandbox"} | {each: "gofer" for each in adopted if each != pid}
        elif not shares_pids:  # only a namespace's PID 1 is safe from signals
            self._names = {pid: "init"}
        self.pids = tuple(self._names)

    def await_an_end(self) -> None:
        """Returns once one of gVisor's first processes ends, and at once under runc.

        Among them are the stubs that run init and the main process. If one is killed, gVisor later ends just as if the
        workload had done it.
        """
        for timeout_ms in (1000, None) if self._runtime.name == "runsc" else ():  # the main process is still starting
            with contextlib.ExitStack() as stack:
                poll = select.poll()
                for pid in {self._pid, *self._cgroup.pids()}:
                    with contextlib.suppress(ProcessLookupError):
                        stack.callback(os.close, descriptor := os.pidfd_open(pid))
                        poll.register(descriptor, select.POLLIN)
                if poll.poll(timeout_ms):
                    return

    def fault(self) -> str | None:
        """What befell them that no workload can do. Ask before killing the service."""
        # These budgets bind the runtime too, and it is the workload that spends them.
        if self._cgroup.oom_kills() or (self._runtime.name == "runsc" and self._cgroup.refused_forks()):
            return None
        for pid, name in self._names.items():
            if not (state := _state(pid)):
                continue
            if state.is_stopped:
                return f"its {name} was suspended"
            if state.status and (how := _unnatural_end(name, pid, state.status, self._runtime)):
                return f"its {name} {how}"
        return (
            "one of its sandbox's stubs was killed" if self._runtime.name == "runsc" and self._lost_a_stub() else None
        )

    def _lost_a_stub(self) -> bool:
        """A stub runs a process of the workload, which dies with it. gVisor reuses stubs, and ends no sound one."""
        states = {int(pid): state for pid in os.listdir("/proc") if pid.isdigit() and (state := _state(int(pid)))}
        parents = {self._pid, *(pid for pid, state in states.items() if state.parent == self._pid)}
        if not any(state.parent in parents and state.is_exiting and state.status for state in states.values()):
            return False
        sandbox = _state(self._pid)  # read last, since its own end takes every stub along
        return bool(sandbox and not sandbox.is_exiting and not sandbox.status)


def _unnatural_end(name: str, pid: int, status: int, runtime: Runtime) -> str | None:
    if name == "init":
        # The workload can make PID 1 exit or crash. It can send no SIGKILL, but a limit on its CPU time would.
        limits = (resource.prlimit(pid, each)[1] for each in (resource.RLIMIT_CPU, resource.RLIMIT_RTTIME))
        is_from_outside = status == signal.SIGKILL and set(limits) == {resource.RLIM_INFINITY}
        return f"was killed by signal {status}" if is_from_outside else None
    if os.WIFSIGNALED(status):
        return f"was killed by signal {os.WTERMSIG(status)}"
    if name == "gofer" or runtime.has_panicked():  # otherwise the sandbox passes on its PID 1's status
        return f"crashed with status {os.WEXITSTATUS(status)}"
    return None


def _state(pid: int) -> _State | None:
    try:
        fields = stat_fields(pid)
    except (FileNotFoundError, ProcessLookupError):
        return None
    # When another thread ends the process with status 0, a busy host may show only a SIGKILL that waits for this one.
    is_exiting = int(fields[6]) & (_PF_EXITING | _PF_SIGNALED) or int(fields[28]) >> (signal.SIGKILL - 1) & 1
    return _State(int(fields[1]), fields[0] == b"T", bool(is_exiting), int(fields[49]))
