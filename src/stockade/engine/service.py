"""One running service: commands and files go through its init, and its end is noticed and explained."""

import contextlib
import itertools
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator

from stockade.engine.cgroups import Cgroup
from stockade.engine.framing import Kind, Message, ProtocolError
from stockade.engine.output import Output
from stockade.engine.process_table import INIT, ProcessTable
from stockade.engine.runtime_processes import RuntimeProcesses
from stockade.engine.streams import EngineError, Stream
from stockade.engine.worker import KILL_COMMANDS, MAIN, WORK, Worker, WorkerLostError, WorkerStuckError

_LOG_TAIL_BYTES = 2000
_RESTART_PAUSE_S = 0.5
_KILLED = 137
_LOOKS_AT_A_KILL = 5


class Service:
    def __init__(
        self,
        name: str,
        control: socket.socket,
        cgroup: Cgroup,
        table: ProcessTable,
        grace_s: float,
        announce: Callable[[Message], None],
        runtime: RuntimeProcesses | None = None,
    ) -> None:
        self._name, self._control, self._cgroup, self._grace_s = name, control, cgroup, grace_s
        self._table, self._announce, self._runtime = table, announce, runtime
        self._main: Worker | None = None
        self._general_kills = 0
        self._ending = threading.Lock()
        self._ended = threading.Event()
        self._end: Message = {}
        self.output = Output(name, announce)
        self._oom_kills = 0
        threading.Thread(target=self._await_init, args=(runtime.watch() if runtime else [],), daemon=True).start()

    def perform(self, operation: str, request: Message, stream: Stream) -> Message:
        with contextlib.closing(Worker(self._control, WORK)) as worker:
            stream.on_note = worker.resize
            worker.ask(operation, request)
            worker.feed(stream.input() if request.get("input") else None)
            if operation != "exec":
                return self._answer(worker, stream.send, stream.cancel_event)
            return self._await_command(worker, stream) | {"out_of_memory": self._newly_out_of_memory()}

    def _await_command(self, worker: Worker, stream: Stream) -> Message:
        answer, general_kills = {}, self._general_kills
        try:
            answer = self._answer(worker, stream.send, stream.cancel_event)
            if answer.get("code") == _KILLED:
                self.report_any_end()
            return answer
        finally:
            # `kill_commands` takes the workers too, and checks for itself.
            if worker.pid and worker.was_cancelled and "code" not in answer:
                self._check_kill(lambda: self._general_kills > general_kills or self._table.is_childless(worker.pid))

    def kill_commands(self) -> None:
        self._general_kills += 1
        with contextlib.closing(Worker(self._control, KILL_COMMANDS)) as worker, contextlib.suppress(EngineError):
            worker.feed(None)
            self._answer(worker, lambda kind, payload: None)
        with contextlib.suppress(EngineError):  # the other services come next
            self._check_kill(lambda: self._table.is_childless(INIT, spared=self._main.pid if self._main else None))

    def _check_kill(self, is_complete: Callable[[], bool]) -> None:
        """Init can be hindered or taken over, so its word is not enough. Raises if the service has ended."""
        for _ in range(_LOOKS_AT_A_KILL):  # a main process that is restarting has not given its pid yet
            if not self._ended.is_set() and is_complete():
                return
            self._ended.wait(self._grace_s / 5 / _LOOKS_AT_A_KILL)
        self._finish("unkillable")
        raise EngineError("the service has ended", ended=self._end)

    def report_any_end(self) -> None:
        """A command can fail of a fault a moment before the service is seen to end, and be the cell's last."""
        with self._ending:
            fault = not self._ended.is_set() and self._fault()
        if fault:
            self._finish("died", fault=fault)

    def start_main(self, request: Message) -> None:
        """Returns once the main process runs. When that ends for good, so does the service, as under Docker."""
        started = threading.Event()
        threading.Thread(target=self._keep_main, args=(request, started), daemon=True).start()
        started.wait()

    def _keep_main(self, request: Message, started: threading.Event) -> None:
        try:
            for restarts in itertools.count():
                with contextlib.closing(Worker(self._control, MAIN)) as worker:
                    self._main, worker.on_start = worker, started.set
                    worker.ask("exec", request)
                    worker.feed(self._endless_input() if request["stdin_open"] else None)
                    code = self._answer(worker, self.output.add).get("code", _KILLED)
                wanted = request["restart"] == "always" or (request["restart"] == "on-failure" and code)
                if not wanted or restarts == request["max_restarts"]:
                    self._finish("exited", code=code)
                    return
                self._announce({"restarted": self._name, "code": code})
                time.sleep(_RESTART_PAUSE_S)
        except EngineError as error:
            self._finish("main failed", **error.details)
        finally:
            started.set()

    def _endless_input(self) -> Iterator[bytes]:
        self._ended.wait()
        yield b""

    def _answer(
        self, worker: Worker, output: Callable[[Kind, bytes], None], cancel_event: int | None = None
    ) -> Message:
        try:
            kind, answer = worker.answer(output, cancel_event, self._grace_s, self._cgroup.frozen)
        except WorkerStuckError:
            self._finish("unkillable")
        except ProtocolError:
            self._finish("garbled")
        except WorkerLostError:
            # A dying service loses its workers a moment before its init.
            if not self._ended.wait(self._grace_s / 10):
                raise EngineError(
                    "the worker was killed", step="lost", out_of_memory=self._newly_out_of_memory()
                ) from None
        else:
            if kind is Kind.RESULT:
                return answer
            [(step, code)] = answer.items()
            raise EngineError("the worker failed", step=step, errno=code)
        raise EngineError("the service has ended", ended=self._end)

    def _fault(self) -> str | None:
        return self._runtime.fault() if self._runtime else None

    def _await_init(self, watched: list[int]) -> None:
        poll = select.poll()
        for descriptor in (self._control.fileno(), *watched):
            poll.register(descriptor, select.POLLIN)
        poll.poll()
        for descriptor in watched:
            os.close(descriptor)
        self.report_any_end()
        with contextlib.suppress(OSError):
            self._control.recv(1)
        self._finish("died")

    def _newly_out_of_memory(self) -> bool:
        before, self._oom_kills = self._oom_kills, self._cgroup.oom_kills()
        return self._oom_kills > before

    def _finish(self, cause: str, **details: object) -> None:
        """Kill the service from outside, by cgroup, whatever its init does."""
        with self._ending:
            if self._ended.is_set():
                return
            self._end = {
                "out_of_memory": self._cgroup.oom_kills() > 0 and (cause == "died" or details.get("code") == _KILLED),
                "out_of_processes": self._cgroup.refused_forks() > 0,
                "fault": self._fault(),
                **details,
                "cause": cause,
                "log": self.output.last(_LOG_TAIL_BYTES),
            }
            deadline = time.monotonic() + self._grace_s
            while self._cgroup.pids() and time.monotonic() < deadline:
                self._cgroup.kill()
                time.sleep(0.005)
            self.output.flush()
            self._announce({"ended": self._name, "how": self._end})
            self._ended.set()
