"""One life of a service, from its runtime's start until its PID 1 ends. A restart makes another."""

import contextlib
import functools
import os
import select
import socket
import threading

from stockade.engine.process_table import ProcessTable, list_in_gvisor, list_in_kernel
from stockade.engine.runtime_processes import RuntimeProcesses
from stockade.engine.runtimes import Runtime
from stockade.engine.sensors.kernel import pids_of
from stockade.engine.streams import EngineError


class Container:
    """`runtime` is None for the init that runs in a microVM outside every container."""

    def __init__(
        self, control: socket.socket, pid: int, runtime: Runtime | None, processes: RuntimeProcesses | None
    ) -> None:
        if control.recv(1) != b"R":
            raise EngineError(f"its init did not start: {runtime.complaint() if runtime else ''}")
        self.control, self._runtime, self._processes = control, runtime, processes
        self._started = [pid]
        self._is_gvisor = runtime is not None and runtime.name == "runsc"
        self.init = self._inner(pid) if not self._is_gvisor else 1  # its pid, as the service sees it
        self.has_lost_init = False
        self.endless_input: int | None = None  # the far end of the main process's input, which is never written
        self._status: int | None = None
        self._adopted = {pid, *(processes.pids if processes else ())}
        self.table = ProcessTable(
            functools.partial(list_in_gvisor, runtime.ps_argv())
            if runtime and self._is_gvisor
            else functools.partial(list_in_kernel, self._started)
        )

    def fault(self) -> str | None:
        return self._processes.fault() if self._processes else None

    def await_trouble(self) -> None:
        if self._processes:
            self._processes.await_an_end()

    def wait(self) -> int:
        """The status of its PID 1, which gVisor passes on as its own."""
        ended = os.waitid(os.P_PID, self._started[0], os.WEXITED | os.WNOWAIT)
        assert ended
        self._status = ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status
        return self._status

    def has_ended(self) -> bool:
        return self._status is not None

    def forget_processes(self) -> None:
        """From now on nothing that befalls them is a fault."""
        self._processes = None

    def reap(self) -> None:
        """Once nothing of it runs. Until then its dead processes keep their ids, and count against its budget."""
        self.control.close()
        if self.endless_input is not None:
            os.close(self.endless_input)
        for pid in self._adopted:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def init_is_gone(self) -> bool:
        poll = select.poll()
        poll.register(self.control, select.POLLIN)  # init never writes there again, so this is its hang-up
        return bool(poll.poll(0))

    def replace_init(self, timeout_s: float) -> int:
        """Beside a main process, init is a process like any other, and `kill -9 -1` takes it too."""
        if not self._runtime:
            raise EngineError("there is no runtime")
        self.has_lost_init = True
        control, far = socket.socketpair()
        with far:
            pid = self._runtime.run_init_again(far, timeout_s)
        if not self._is_gvisor:
            self._started.append(pid)
            with contextlib.suppress(OSError):
                os.sched_setaffinity(pid, os.sched_getaffinity(self._started[0]))
            # PID 1 cannot finish dying while a process of its namespace is unreaped.
            threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()
        control.settimeout(timeout_s)
        try:
            if control.recv(1) != b"R":
                raise ConnectionError
            self.init = pid if self._is_gvisor else self._inner(pid)
        except OSError:
            control.close()
            raise EngineError("its init did not start again") from None
        control.settimeout(None)
        self.control = control
        return self.init

    @staticmethod
    def _inner(pid: int) -> int:
        return pids_of(pid)[-1]
