"""The `trace` sensor: the receiving end of gVisor's remote sink, one socket for each sandbox.

Message and field numbers are those of pkg/sentry/seccheck/points/*.proto. A sandbox that was broken into could send
anything, so a packet that does not parse is counted as a drop, and no more.
"""

import collections
import contextlib
import errno
import functools
import json
import os
import posixpath
import re
import resource
import socket
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stockade.engine.linux import borrow
from stockade.engine.sensors import calls
from stockade.engine.sensors.processes import MAX_PROCESSES, Actor, Call, Processes
from stockade.engine.sensors.protobuf import Message
from stockade.engine.sensors.refusals import ATTACHES, UNDER_GVISOR, Refusals, calls_of
from stockade.engine.sensors.report import Report, Source, text

MAX_PACKET_BYTES = 256 << 10
# An exec's record holds its whole command line and environment, and one that the socket cannot hold is dropped.
_SOCKET_BYTES = 2200 << 10  # which the kernel doubles
_SO_SNDBUFFORCE = 32
MAX_PACKETS_AT_ONCE = 8192  # more than the socket holds
_BUSY_PACKETS = 1024
_MAX_ASKED = 1024
MAX_ARGV_BYTES = 4096
MAX_ARGUMENTS = 64
HEADER = struct.Struct("=HHI")  # its own size, the message's type, how many were dropped so far
_HANDSHAKE = b"\x08\x01"  # version 1
CLONE, EXEC, EXIT, RAW, OPEN, CONNECT, EXEC_ASKED, LIMIT, CHROOT, BIND = 2, 3, 4, 6, 7, 10, 11, 16, 21, 24
# An exec's environment follows its command line. It can hold secrets, and is never read.
_LAST_FIELDS = {EXEC: 3, EXEC_ASKED: 6}
_UNSENT = "gVisor could not send a record: its socket stayed full for two seconds, or the record was too long for it"
_AT_FDCWD = 2**64 - 100
_SPELLED_BYTE = re.compile(rb"\0([89a-f][0-9a-f])")  # see tools/gvisor_trace.go


def session(endpoint: str, watches_paths: bool) -> dict[str, Any]:
    """What runsc's --pod-init-config takes."""
    who = ["group_id", "credentials"]
    points: list[dict[str, Any]] = [
        {"name": "sentry/clone", "context_fields": who},
        {"name": "sentry/execve", "context_fields": [*who, "cwd"]},
        {"name": "sentry/exit_notify_parent", "context_fields": who},
        {"name": "syscall/execve/enter", "context_fields": [*who, "cwd"]},
        {"name": "syscall/prlimit64/exit", "context_fields": who},
        {"name": "syscall/bind/exit", "context_fields": who},
        {"name": "syscall/chroot/exit", "context_fields": who},
    ]
    for name in (*calls.EXECS, *calls.FIRST_CALLS):
        if name in calls.NUMBERS:
            points.append({"name": f"syscall/sysno/{calls.NUMBERS[name]}/enter", "context_fields": who})
    for name in (*calls.USER_CHANGES, *calls.GROUP_CHANGES, *calls.CREATIONS):
        if name in calls.NUMBERS and name not in ("bind", "chroot"):
            # Some releases fill in a raw exit with the fields that were asked of the entry, so both have to be on.
            for side in ("enter", "exit"):
                points.append({"name": f"syscall/sysno/{calls.NUMBERS[name]}/{side}", "context_fields": who})
    for name in (*calls.SPAWNS, *calls_of(UNDER_GVISOR)):
        if name in calls.NUMBERS:
            fields = [] if name in calls.SPAWNS else who
            points.append({"name": f"syscall/sysno/{calls.NUMBERS[name]}/exit", "context_fields": fields})
    if watches_paths:
        points.append({"name": "syscall/connect/exit", "context_fields": who})
        for name in {"open", "creat", "openat"} & calls.NUMBERS.keys():
            optional = ["fd_path"] if name == "openat" else []
            points.append(
                {"name": f"syscall/{name}/exit", "context_fields": [*who, "cwd"], "optional_fields": optional}
            )
    # With the socket full, the calling task waits up to about two seconds before gVisor drops its record.
    sink = {"endpoint": endpoint, "retries": 400, "backoff": "250us", "backoff_max": "5ms"}
    return {"trace_session": {"name": "Default", "points": points, "sinks": [{"name": "remote", "config": sink}]}}


class Listener:
    """Takes one connection, which runsc makes before the sandbox exists."""

    def __init__(
        self, report: Report, service: str, refusals: Refusals, directory: Path, follow: Callable[[Source], None]
    ) -> None:
        self._report, self._service, self._refusals, self._follow = report, service, refusals, follow
        self.sink: Sink | None = None
        self._directory = os.open(directory, os.O_PATH)
        # A socket's path may be no longer than 107 bytes, and the directory's own can be.
        self._endpoint = f"/proc/{os.getpid()}/fd/{self._directory}/trace.sock"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        (directory / "trace.sock").unlink(missing_ok=True)  # from before a restart
        self._socket.bind(self._endpoint)
        os.chmod(self._endpoint, 0o600)
        self._socket.listen(1)
        self.config = directory / "trace.json"
        self.config.write_text(json.dumps(session(self._endpoint, report.watches_paths)))

    def fileno(self) -> int:
        return self._socket.fileno()

    def drain(self) -> None:
        connection, _ = self._socket.accept()
        connection.send(_HANDSHAKE)
        self.sink = Sink(self._report, self._service, self._refusals, connection)
        self._follow(self.sink)
        raise EOFError

    def close(self) -> None:
        self._socket.close()
        os.close(self._directory)


class Sink:
    def __init__(self, report: Report, service: str, refusals: Refusals, connection: socket.socket) -> None:
        self._report, self.service, self._connection = report, service, connection
        connection.setblocking(False)
        self.processes = Processes(report, "trace", service, refusals)
        self._buffer = memoryview(bytearray(MAX_PACKET_BYTES))
        self.is_busy = False  # whether the socket could fill, and hold the sandbox up, in the time of a usual wait
        self._greeted = False
        self._dropped_by_gvisor = 0
        self._dropped: collections.Counter[str] = collections.Counter()  # by cause
        self._asked: dict[int, tuple[Actor, bytes]] = {}  # the file that each process last asked to run, until it does
        self._attaching: dict[int, int] = {}  # the process that each tracer asked for, until it acts on it
        self._undescribed: set[int] = set()  # processes whose latest call of exec has brought no command line

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def widen(self, pid: int, process: int) -> None:
        """Enlarge the sandbox's end of the socket, for which runsc has no setting. Without it, drops are counted."""
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(link).startswith("socket:"):
                    with socket.socket(fileno=borrow(process, int(link.name))) as theirs:
                        if theirs.getpeername() == self._connection.getsockname():
                            theirs.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _SOCKET_BYTES)
                            return

    def drain(self) -> None:
        try:
            for count in range(MAX_PACKETS_AT_ONCE):
                self.is_busy = count > _BUSY_PACKETS
                if not (length := self._connection.recv_into(self._buffer)):
                    for pid in list(self._asked):  # gVisor does not report the exit of PID 1
                        self._give_up_on_exec(pid)
                    raise EOFError
                if self._greeted:
                    self._receive(bytes(self._buffer[:length]))
                self._greeted = True
        except BlockingIOError:
            pass
        finally:
            self.processes.announce()
            for reason, dropped in self._dropped.items():
                self._report.dropped("trace", self.service, reason, dropped)
            self._dropped.clear()

    def _receive(self, packet: bytes) -> None:
        try:
            header_size, kind, dropped = HEADER.unpack_from(packet)
            # Tasks send side by side, so the running count can arrive out of order.
            if dropped > self._dropped_by_gvisor:
                self._dropped[_UNSENT] += dropped - self._dropped_by_gvisor
                self._dropped_by_gvisor = dropped
            if kind not in (OPEN, CONNECT) or self._report.may_name_watched_path(packet):
                is_cut = kind in _LAST_FIELDS and len(packet) == MAX_PACKET_BYTES
                self._interpret(kind, Message(packet[header_size:], _LAST_FIELDS.get(kind, 8), is_cut))
        except (ValueError, struct.error):
            self._dropped["gVisor sent a record that is too long or does not parse"] += 1

    def _interpret(self, kind: int, message: Message) -> None:
        actor, cwd = _context(message.string(1))
        if kind == CLONE:
            if not message.number(6) & calls.CLONE_THREAD:
                self.processes.forked(actor, message.number(4))
                self.processes.called(actor, Call("clone", [message.number(6)], 0))
        elif kind == EXEC_ASKED:
            self._give_up_on_exec(actor.pid)
            if len(self._asked) < _MAX_ASKED:
                self._asked[actor.pid] = actor, posixpath.join(cwd, _raw(message.string(6)))[:MAX_ARGV_BYTES]
        elif kind == EXEC:
            self._asked.pop(actor.pid, None)
            self._executed(actor, message, cwd)
        elif kind == EXIT:
            self._give_up_on_exec(actor.pid)
            if self._attaching.pop(actor.pid, None):
                self.processes.not_attached(actor)
            self._undescribed.discard(actor.pid)
            self.processes.exited(actor, message.number(2))
        elif kind == OPEN:
            start = cwd if message.number(4) == _AT_FDCWD else _raw(message.string(5))
            path = text(posixpath.join(start, _raw(message.string(6))))
            self.processes.opened(actor, path, message.number(7), _error(message))
        elif kind in (BIND, CONNECT):
            name = "bind" if kind == BIND else "connect"
            self.processes.called(actor, Call(name, [message.number(4)], _error(message), message.string(6)))
        elif kind == LIMIT:
            if message.number(5) == resource.RLIMIT_CORE and message.strings(6) and not _error(message):
                self.processes.limited_cores(actor, message.number(4), message.message(6).number(1))
        elif kind == CHROOT:
            self.processes.called(actor, Call("chroot", [0], _error(message), _raw(message.string(4))))
        elif kind == RAW and (name := calls.NAMES.get(message.number(4), "")):
            if name in calls.EXECS:
                if len(self._undescribed) < MAX_PROCESSES:
                    self._undescribed.add(actor.pid)
            elif name in calls.FIRST_CALLS:
                self._started(actor)
            elif name in calls.SPAWNS:
                # The host's cgroup counts gVisor's threads, so it is gVisor that holds a service to its processes.
                if _error(message) == errno.EAGAIN:
                    self._report.once("resource.limit", "trace", self.service, "processes", resource="processes")
            elif message.strings(2):  # the call's exit
                call = Call(name, [message.number(n) for n in range(5, 9)], _error(message))
                if name == "ptrace" and not call.error:
                    self._traced(actor, *call.arguments[:2])
                self.processes.called(actor, call)

    def _traced(self, actor: Actor, request: int, target: int) -> None:
        """An attach also returns 0 whatever follows. One that worked shows in the next request that does."""
        if request in ATTACHES and len(self._attaching) < _MAX_ASKED:
            self._attaching[actor.pid] = target
        elif self._attaching.get(actor.pid) == target:
            del self._attaching[actor.pid]

    def _give_up_on_exec(self, pid: int) -> None:
        """The call returns 0 whatever follows, so a failure shows only in that the process asks again or ends."""
        if asked := self._asked.pop(pid, None):
            actor, path = asked
            self.processes.not_executed(actor, text(path))

    def _executed(self, actor: Actor, message: Message, cwd: bytes) -> None:
        whole = b"\0".join(_raw(each[: 4 * MAX_ARGV_BYTES]) for each in message.strings(3)[: MAX_ARGUMENTS + 1])
        argv = text(whole[:MAX_ARGV_BYTES]).split("\0")
        clipped = len(whole) > MAX_ARGV_BYTES or len(argv) > MAX_ARGUMENTS
        self._undescribed.discard(actor.pid)
        path, folder = (text(each[:MAX_ARGV_BYTES]) for each in (_raw(message.string(2)), cwd))
        self.processes.executed(actor, path, argv[:MAX_ARGUMENTS], cwd=folder, clipped=clipped or None)

    def _started(self, actor: Actor) -> None:
        """A user's own gVisor discards, uncounted, a record whose strings are not UTF-8. A raw call holds no string.

        The raw exec returns 0 before the program is even looked for, so only the new program's own first call tells
        an exec that was discarded from one that failed.
        """
        if actor.pid in self._undescribed:
            self._undescribed.remove(actor.pid)
            self.processes.executed(actor, None, None, unreadable=True)
            self._dropped["this runsc discards a command line that is not UTF-8, as the pinned one does not"] += 1
        else:
            self.processes.started(actor)


@functools.lru_cache(maxsize=16)
def _context(context: bytes) -> tuple[Actor, bytes]:
    """Who acted, and in which folder. Each process says the same several times."""
    message = Message(context)
    ids = message.message(7).number
    actor = Actor(message.number(4), uid=ids(2), gid=ids(5), real_uid=ids(1), real_gid=ids(4))
    return actor, _raw(message.string(8))


def _raw(string: bytes) -> bytes:
    return _SPELLED_BYTE.sub(lambda match: bytes([int(match[1], 16)]), string) if 0 in string else string


def _error(message: Message) -> int:
    return message.message(2).number(2)
