"""One running service: commands and files go through its init, and its end is noticed and explained."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable

from stockade.engine import bundle
from stockade.engine.cgroups import Cgroup
from stockade.engine.container import Container
from stockade.engine.framing import Kind, Message, ProtocolError
from stockade.engine.launcher import Launcher
from stockade.engine.memory import Memory
from stockade.engine.output import Output
from stockade.engine.streams import EngineError, Stream
from stockade.engine.worker import KILL_COMMANDS, MAIN, WORK, Worker, WorkerLostError, WorkerStuckError

_LOG_TAIL_BYTES = 2000
# A command waits for a restart, so the longest pause is well within the time that its kill may take.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 5.0
_KILLED = 137
_LOOKS_AT_A_KILL = 5


class Service:
    def __init__(
        self,
        name: str,
        container: Container,
        cgroup: Cgroup,
        memory: Memory,
        grace_s: float,
        announce: Callable[[Message], None],
    ) -> None:
        self._name, self._container, self.cgroup, self._grace_s = name, container, cgroup, grace_s
        self._memory, self._announce = memory, announce
        self._launcher: Launcher | None = None  # only where there is a main process
        self._changing = threading.Condition()  # held to replace the container or its init
        self._general_kills = 0
        self._ending = threading.Lock()
        self._ended = threading.Event()
        self._end: Message = {}
        self.output = Output(name, announce)
        self._output_reader: threading.Thread | None = None
        self._oom_kills = 0

    def begin(self, main: Message | None, launcher: Launcher | None) -> None:
        """Returns once the main process runs. When that ends for good, so does the service, as under Docker."""
        if main:
            self._launcher = launcher
            self._start_main(main)
        threading.Thread(target=self._live, args=(main,), daemon=True).start()

    def perform(self, operation: str, request: Message, stream: Stream) -> Message:
        try:
            return self._perform(operation, request, stream)
        except EngineError as error:
            # An init that was being killed took the request with it. Input cannot be given twice.
            if not error.details.get("never_began") or request.get("input"):
                raise
        return self._perform(operation, request, stream)

    def _perform(self, operation: str, request: Message, stream: Stream) -> Message:
        container = self._serving()
        if operation == "exec":
            self._memory.refresh()
        with contextlib.closing(Worker(container.control, WORK)) as worker:
            stream.on_note = worker.resize
            worker.ask(operation, request)
            worker.feed(stream.input() if request.get("input") else None)
            if operation != "exec":
                return self._answer(worker, stream.send, stream.cancel_event)
            return self._await_command(container, worker, stream) | {"out_of_memory": self._newly_out_of_memory()}

    def _await_command(self, container: Container, worker: Worker, stream: Stream) -> Message:
        answer, general_kills = {}, self._general_kills
        try:
            answer = self._answer(worker, stream.send, stream.cancel_event)
            if answer.get("code") == _KILLED:
                self.report_any_end()
            return answer
        finally:
            # `kill_commands` takes the workers too, and checks for itself.
            if worker.pid and worker.was_cancelled and "code" not in answer:
                self._check_kill(
                    container, lambda: self._general_kills > general_kills or container.table.is_childless(worker.pid)
                )

    def kill_commands(self) -> None:
        self._general_kills += 1
        with contextlib.suppress(EngineError):  # the other services come next
            container = self._serving()
            with (
                contextlib.closing(Worker(container.control, KILL_COMMANDS)) as worker,
                contextlib.suppress(EngineError),
            ):
                worker.feed(None)
                self._answer(worker, lambda kind, payload: None)
            # What descended from an init that was killed can no longer be told from the main process's own.
            self._check_kill(
                container, lambda: not container.has_lost_init and container.table.is_childless(container.init)
            )

    def _check_kill(self, container: Container, is_complete: Callable[[], bool]) -> None:
        """Init can be hindered or taken over, so its word is not enough. Raises if the service has ended."""
        for _ in range(_LOOKS_AT_A_KILL):
            if not self._ended.is_set() and (container.has_ended() or is_complete()):
                return
            self._ended.wait(self._grace_s / 5 / _LOOKS_AT_A_KILL)
        self._finish("unkillable")
        raise EngineError("the service has ended", ended=self._end)

    def report_any_end(self) -> None:
        """A command can fail of a fault a moment before the service is seen to end, and be the cell's last."""
        with self._ending:
            fault = not self._ended.is_set() and self._container.fault()
        if fault:
            self._finish("died", fault=fault)

    def _watch(self, container: Container) -> None:
        container.await_trouble()
        self.report_any_end()

    def _serving(self) -> Container:
        """The container, once it has an init that takes requests. Raises if the service ends instead."""
        with self._changing:
            while not self._ended.is_set():
                container = self._container
                if not container.init_is_gone():
                    return container
                if self._launcher and not container.has_ended():
                    with contextlib.suppress(EngineError):
                        self._launcher.replace_init(container, self._grace_s)
                        return container
                # Most likely the container is ending, and `_live` is about to say what follows.
                if not self._changing.wait(self._grace_s) and container is self._container:
                    self._finish("died")
        raise EngineError("the service has ended", ended=self._end)

    def _start_main(self, main: Message) -> None:
        source, feeder = os.pipe()
        reader, output = os.pipe()
        for pipe in (source, output):
            os.fchmod(pipe, 0o666)  # so that any user can open /dev/stdout
        self._output_reader = self.output.follow(reader)
        with contextlib.closing(Worker(self._container.control, MAIN, (source, output))) as worker:
            os.close(source)
            os.close(output)
            if main["stdin_open"]:
                self._container.endless_input = feeder
            else:
                os.close(feeder)
            reaper = [bundle.INIT, "reap"] if main["init"] else []
            worker.ask("exec", main | {"arguments": [*reaper, *main["arguments"]]})
            worker.feed(None)
            try:
                _, failure = worker.answer(lambda kind, payload: None, None, self._grace_s, self.cgroup.frozen)
            except (WorkerLostError, ProtocolError):  # the exec closes the channel
                self._container.init = worker.pid or self._container.init
            else:
                [(step, code)] = failure.items()
                self._finish("main failed", step=step, errno=code)

    def _live(self, main: Message | None) -> None:
        for restarts in itertools.count():
            threading.Thread(target=self._watch, args=(self._container,), daemon=True).start()
            code = self._container.wait()
            with self._changing:
                if not main or self._container.fault():
                    self._finish("died")
                elif (
                    main["restart"] not in ("always", "on-failure" if code else None)
                    or restarts == main["max_restarts"]
                ):
                    self._finish("exited", code=code)
                elif not self._ended.is_set():
                    self._announce({"restarted": self._name, "code": code})
                    self._restart(main, min(_FIRST_PAUSE_S * 2 ** min(restarts, 10), _LONGEST_PAUSE_S))
                self._changing.notify_all()
            if self._ended.is_set():
                return

    def _restart(self, main: Message, pause_s: float) -> None:
        assert self._launcher
        with self._ending:  # what this kills is no fault
            self._kill()
            self._container.forget_processes()
        time.sleep(pause_s)
        try:
            self._container = self._launcher.start_after(self._container)
        except (EngineError, OSError) as error:
            self._finish("died", fault=f"it could not be restarted: {error}")
        else:
            self._start_main(main)

    def _answer(
        self, worker: Worker, output: Callable[[Kind, bytes], None], cancel_event: int | None = None
    ) -> Message:
        try:
            kind, answer = worker.answer(output, cancel_event, self._grace_s, self.cgroup.frozen)
        except WorkerStuckError:
            self._finish("unkillable")
        except ProtocolError:
            self._finish("garbled")
        except WorkerLostError:
            # A dying service loses its workers a moment before its init.
            if not self._ended.wait(self._grace_s / 10):
                self._serving()
                details = {"never_began": worker.never_began, "out_of_memory": self._newly_out_of_memory()}
                raise EngineError("the worker was killed", step="lost", **details) from None
        else:
            if kind is Kind.RESULT:
                return answer
            [(step, code)] = answer.items()
            raise EngineError("the worker failed", step=step, errno=code)
        raise EngineError("the service has ended", ended=self._end)

    def _newly_out_of_memory(self) -> str | None:
        before, self._oom_kills = self._oom_kills, self._memory.kills()
        return self._memory.limit_met() if self._oom_kills > before else None

    def _finish(self, cause: str, **details: object) -> None:
        """Kill the service from outside, by cgroup, whatever its init does."""
        with self._ending:
            if self._ended.is_set():
                return
            is_killed = cause == "died" or details.get("code") == _KILLED
            self._end = {
                "out_of_memory": self._memory.limit_met() if is_killed and self._memory.kills() else None,
                "out_of_processes": self.cgroup.refused_forks() > 0,
                "fault": self._container.fault(),
                **details,
                "cause": cause,
            }
            self._kill()
            self._end["log"] = self.output.last(_LOG_TAIL_BYTES)
            self.output.flush()
            self._announce({"ended": self._name, "how": self._end})
            self._ended.set()

    def _kill(self) -> None:
        deadline = time.monotonic() + self._grace_s
        while self.cgroup.pids() and time.monotonic() < deadline:
            self.cgroup.kill()
            time.sleep(0.005)
        if self._output_reader:
            self._output_reader.join(self._grace_s / 10)
