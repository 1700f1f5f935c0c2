"""The `kernel` sensor: processes of runc's containers, as the kernel that runs them sees them."""

import contextlib
import os
from pathlib import Path

from stockade.engine.ids import inside
from stockade.engine.sensors import calls, programs
from stockade.engine.sensors.bpf import Ring, Table
from stockade.engine.sensors.processes import Actor, Call, Processes
from stockade.engine.sensors.refusals import Refusals
from stockade.engine.sensors.report import Report, text

RING_BYTES = 2 << 20
MAX_SERVICES = 64
MAX_ARGUMENTS = 64


def pids_of(pid: int) -> list[int]:
    """A process's number in the engine's PID namespace, and in each one below."""
    line = Path(f"/proc/{pid}/status").read_bytes().partition(b"\nNSpid:")[2].partition(b"\n")[0]
    return [int(number) for number in line.split()]


class _Service:
    def __init__(self, processes: Processes, id_base: int) -> None:
        self.processes, self.id_base, self.dropped = processes, id_base, 0


class Kernel:
    def __init__(self, report: Report, layout: dict[str, int]) -> None:
        self._report = report
        self._services: dict[int, _Service] = {}
        with contextlib.ExitStack() as stack:
            self._namespaces = stack.enter_context(contextlib.closing(Table(MAX_SERVICES)))
            self._ring = stack.enter_context(contextlib.closing(Ring(RING_BYTES)))
            for name, program in programs.programs(layout, self._namespaces, self._ring, report.words).items():
                stack.callback(os.close, program.attach(name))
            self._resources = stack.pop_all()

    def follow(self, service: str, init: int, refusals: Refusals) -> None:
        namespace = os.stat(f"/proc/{init}/ns/pid").st_ino
        if namespace in self._services:
            raise OSError(f"it shares its PID namespace with {self._services[namespace].processes.service}")
        pids = pids_of(init)
        id_base = int(Path(f"/proc/{init}/uid_map").read_text().split()[1])
        processes = Processes(self._report, "kernel", service, refusals, pids[-1], shares_pids=len(pids) == 1)
        self._services[namespace] = _Service(processes, id_base)
        self._namespaces[namespace] = 0

    def forget(self, service: str) -> None:
        for namespace in [key for key, each in self._services.items() if each.processes.service == service]:
            del self._services[namespace], self._namespaces[namespace]

    def adopt(self, service: str, init: int) -> None:
        for each in self._services.values():
            if each.processes.service == service:
                each.processes.adopt(init)

    def fileno(self) -> int:
        return self._ring.fd

    def close(self) -> None:
        self._resources.close()

    def drain(self) -> None:
        for record in self._ring.records():
            self._interpret(record)
        for namespace, service in self._services.items():
            service.processes.announce()
            if count := self._namespaces[namespace] - service.dropped:
                reason = "the kernel's buffer filled before the engine could read it"
                self._report.dropped("kernel", service.processes.service, reason, count)
                service.dropped += count

    def _interpret(self, record: bytes) -> None:
        head = programs.HEAD.unpack_from(record)
        kind, namespace, pid, number, value = head[0], head[1], head[2], head[7], head[9]
        memory = record[programs.HEAD.size :]
        name = calls.NAMES[number] if kind == programs.CALL else ""
        if name in calls.OPENS and not self._report.may_name_watched_path(memory):
            return
        service = self._services[namespace]
        processes = service.processes
        if processes.is_foreign(pid):
            return
        base = service.id_base
        actor = Actor(
            pid, inside(head[3], base), inside(head[4], base), inside(head[5], base), inside(head[6], base), head[8]
        )
        if kind == programs.FORK:
            processes.forked(actor, value)
        elif kind == programs.EXIT:
            processes.exited(actor, value)
        elif kind == programs.EXEC:
            argv = text(memory[programs.PATH_BYTES :][:value]).removesuffix("\0").split("\0")
            fills_path = memory.index(b"\0") == programs.PATH_BYTES - 1
            clipped = value > programs.ARGV_BYTES or len(argv) > MAX_ARGUMENTS or fills_path
            processes.executed(actor, _string(memory), argv[:MAX_ARGUMENTS], clipped=clipped or None)
        else:
            _returned(processes, actor, name, head[10:], value, memory)


def _returned(
    processes: Processes, actor: Actor, name: str, arguments: tuple[int, ...], result: int, memory: bytes
) -> None:
    error = max(-result, 0)
    if name in calls.OPENS:
        flags = os.O_WRONLY if name == "creat" else arguments[1 if name == "open" else 2]
        processes.opened(actor, _string(memory), flags, error)
    elif name in ("clone", "clone3"):
        if result:  # the child returns from the call too
            processes.called(actor, Call("clone", arguments, error))
    else:
        # What lies past an address's length is left over from an older record.
        length = arguments[2] & 0xFFFFFFFF if name in ("bind", "connect") else None
        processes.called(actor, Call(name, arguments, error, memory[:length]))


def _string(memory: bytes) -> str:
    return text(memory.partition(b"\0")[0])
