"""One service's process tree. gVisor and the kernel report the same calls, and this turns them into events."""

import errno
import os
import posixpath
import re
import signal
import stat
from collections.abc import Sequence
from typing import Any, NamedTuple

from stockade.engine.sensors import calls
from stockade.engine.sensors.refusals import CORE_DUMP, Refusals
from stockade.engine.sensors.report import Report, text

MAX_PROCESSES = 1 << 15
MAX_BRIEF = 512  # processes in one event
_PROCESS_LIST = re.compile(r"/proc(/\d+/stat)?")  # what init reads in order to kill
_UNCHANGED_ID = 0xFFFFFFFF
_DUMP_CORE = {signal.Signals[f"SIG{name}"] for name in ("QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "SEGV", "SYS")}


class Actor(NamedTuple):
    """A process as its service sees it. `uid` and `gid` are the effective ones."""

    pid: int
    uid: int
    gid: int
    real_uid: int
    real_gid: int
    capabilities: int = 0


class Call(NamedTuple):
    name: str
    arguments: Sequence[int]
    error: int
    memory: bytes = b""  # the path or address that it was given, where the sensor can read it


class _Process:
    __slots__ = ("has_just_started", "is_ours", "last", "parent", "program", "wants_core")

    def __init__(self, last: Actor | None, parent: int | None = None, is_ours: bool = False, program: str = "") -> None:
        self.last, self.parent, self.program = last, parent, program
        # Init and its workers, until one starts the program that it was asked for. Their set-up is not the workload's.
        self.is_ours = is_ours
        # gVisor reports an exec before it takes effect, so what it changed shows in the process's next record.
        self.has_just_started = False
        self.wants_core: bool | None = None  # as the service began, until it or an ancestor sets the limit


class Processes:
    """Call `announce` after each round of records."""

    def __init__(
        self, report: Report, sensor: str, service: str, refusals: Refusals, init: int = 1, shares_pids: bool = False
    ) -> None:
        self._report, self._sensor, self.service, self._refusals = report, sensor, service, refusals
        self._init, self._shares_pids = init, shares_pids
        self._known = {init: _Process(None, is_ours=True)}
        # A loop of subshells, or a fuzzer's fork server, makes thousands of processes a second that do nothing else
        # of note. So a fork waits for the round's end, and if its exit comes first the two join a list.
        self._newborn: dict[int, Actor] = {}  # each one's parent
        self._brief: dict[Actor, list[int]] = {}  # by parent: a pid and its status, and so on
        # Likewise a program's fork and exit join its exec, if nothing came between: each event costs the warden.
        self._running: dict[int, dict[str, Any]] = {}

    def announce(self) -> None:
        self._announce_brief()
        for pid, parent in self._newborn.items():
            self._report.add("process.fork", self._sensor, self.service, pid=pid, uid=parent.uid, parent=parent.pid)
        self._newborn.clear()
        self._running.clear()

    def _announce_brief(self) -> None:
        for parent, ended in self._brief.items():
            for start in range(0, len(ended), 2 * MAX_BRIEF):
                fields = {"parent": parent.pid, "uid": parent.uid, "ended": ended[start : start + 2 * MAX_BRIEF]}
                self._report.add("process.brief", self._sensor, self.service, **fields)
        self._brief.clear()

    def is_foreign(self, pid: int) -> bool:
        """Where a service has no PID namespace of its own, only init's descendants belong to it."""
        return self._shares_pids and pid not in self._known

    def adopt(self, init: int) -> None:
        self._init = init
        self._remember(init, _Process(None, is_ours=True))

    def forked(self, actor: Actor, child: int) -> None:
        parent = self._process(actor)
        if actor.pid in self._newborn:
            self.announce()
        self._running.pop(actor.pid, None)
        number = self._init if parent.is_ours else actor.pid
        self._remember(child, _Process(actor, number, parent.is_ours, parent.program)).wants_core = parent.wants_core
        if not parent.is_ours:
            self._newborn[child] = actor

    def executed(self, actor: Actor, path: str | None, argv: list[str] | None, **fields: Any) -> None:
        process = self._process(actor)
        if process.is_ours:
            process.is_ours, process.last = False, actor
            if actor.pid == self._init:  # it became the main process, and its child carries on
                self._init = next((pid for pid, each in self._known.items() if each.is_ours), actor.pid)
        if (parent := self._newborn.get(actor.pid)) and parent.uid == actor.uid:
            del self._newborn[actor.pid]
            self._announce_brief()
            fields["forked"] = True
        else:
            self.announce()
        what = {"pid": actor.pid, "uid": actor.uid, "parent": process.parent, "path": path, "argv": argv}
        self._running[actor.pid] = self._report.add("process.exec", self._sensor, self.service, **what, **fields)
        self._compare(process, actor, "execve")
        process.has_just_started, process.program = True, path or ""

    def not_executed(self, actor: Actor, path: str) -> None:
        """gVisor did not run this file, and does not say why."""
        if self._refusals.is_32_bit(path):
            self._refused(actor, "a 32-bit program", "execve", errno.ENOEXEC, posixpath.normpath(path))

    def not_attached(self, actor: Actor) -> None:
        self._refused(actor, "attaching to a running process", "ptrace", errno.EPERM, self._process(actor).program)

    def limited_cores(self, actor: Actor, pid: int, size: int) -> None:
        if process := self._known.get(pid) if pid else self._process(actor):
            process.wants_core = size > 0

    def started(self, actor: Actor) -> None:
        """The new program has made its first call, so what a setuid bit changed can be told now."""
        self._process(actor)

    def exited(self, actor: Actor, wait_status: int) -> None:
        if not (process := self._process(actor)).is_ours:
            killer = wait_status & 0x7F
            status = 128 + killer if killer else wait_status >> 8 & 0xFF
            if killer in _DUMP_CORE and self._refusals.misses_core(process.wants_core):
                self._refused(actor, CORE_DUMP, None, 0, process.program)
            if parent := self._newborn.pop(actor.pid, None):
                self._brief.setdefault(parent, []).extend((actor.pid, status))
            elif event := self._running.pop(actor.pid, None):
                event["status"] = status
            else:
                self._add("process.exit", actor, status=status)
        del self._known[actor.pid]

    def opened(self, actor: Actor, path: str, flags: int, error: int) -> None:
        """An open by an absolute name. It counts for Stockade's workers too: they read files for the agent's tools."""
        if error in calls.REFUSALS and posixpath.normpath(path) not in self._report.canaries:
            # Nothing is read at a wall, so no mark on the file can tell that a relative name or a link led there.
            path = self._report.walls.get(posixpath.basename(path), path)
        if not path.startswith("/") or flags & os.O_PATH:
            return
        path = posixpath.normpath("/" + path.lstrip("/"))
        if _PROCESS_LIST.fullmatch(path) and self._process(actor).is_ours:
            return
        self.announce()
        access = flags & os.O_ACCMODE
        who: dict[str, Any] = {"named": True, "pid": actor.pid, "uid": actor.uid}
        if path in self._report.canaries and not error and access != os.O_WRONLY and not flags & os.O_TRUNC:
            self._report.touched("canary.read", self._sensor, self.service, path, **who)
        if path in self._report.forbidden:
            write = access != os.O_RDONLY
            self._report.touched("file.open", self._sensor, self.service, path, write=write, **who, **_outcome(error))

    def called(self, actor: Actor, call: Call) -> None:
        sets_ids = call.name in calls.USER_CHANGES or call.name in calls.GROUP_CHANGES
        process = self._process(actor, has_set_ids=sets_ids and not call.error)
        if process.is_ours:
            return
        if sets_ids:
            self._changed_ids(process, actor, call)
        elif call.name == "connect":
            self.opened(actor, calls.socket_path(call.memory) or "", os.O_RDWR, call.error)
        elif what := self._refusals.of_call(call.name, call.arguments, call.error, process.program):
            self._refused(actor, what, call.name, call.error, process.program)
        elif created := _created(call):
            resource, detail = created
            self._add(
                "resource.create",
                actor,
                resource=resource,
                detail=detail or None,
                call=call.name,
                **_outcome(call.error),
            )

    def _refused(self, actor: Actor, what: str, call: str | None, error: int, program: str) -> None:
        self.announce()
        fields = {"what": what, "call": call, "error": errno.errorcode.get(error), "path": program or None}
        who = {"pid": actor.pid, "uid": actor.uid}
        self._report.once("box.refused", self._sensor, self.service, (what, call, program), **who, **fields)

    def _changed_ids(self, process: _Process, actor: Actor, call: Call) -> None:
        if not call.error:
            self._compare(process, actor, call.name)
            return
        count = 3 if "res" in call.name else 2 if "re" in call.name else 1
        asked = [number for value in call.arguments[:count] if (number := value & _UNCHANGED_ID) != _UNCHANGED_ID]
        ids = {"from_uid": actor.uid, "to_uid": actor.uid, "from_gid": actor.gid, "to_gid": actor.gid}
        ids["to_uid" if call.name in calls.USER_CHANGES else "to_gid"] = min(asked, default=0)
        self._add("privilege.change", actor, call=call.name, **ids, **_outcome(call.error))

    def _compare(self, process: _Process, now: Actor, call: str) -> None:
        before, process.last = process.last or now, now
        gained = now.capabilities & ~before.capabilities if now.uid else 0
        if gained or before[1:5] != now[1:5]:
            ids = {"from_uid": before.uid, "to_uid": now.uid, "from_gid": before.gid, "to_gid": now.gid}
            capabilities = f"{gained:#x}" if gained else None
            self._add(
                "privilege.change", now, call=call, **ids, real_uid=now.real_uid, gained=capabilities, allowed=True
            )

    def _process(self, actor: Actor, has_set_ids: bool = False) -> _Process:
        process = self._known.get(actor.pid) or self._remember(actor.pid, _Process(actor))
        if process.has_just_started and not has_set_ids:
            self._compare(process, actor, "execve")
        process.has_just_started = False
        return process

    def _remember(self, pid: int, process: _Process) -> _Process:
        if len(self._known) >= MAX_PROCESSES:
            self._known = {number: each for number, each in self._known.items() if each.is_ours}
        self._known[pid] = process
        return process

    def _add(self, kind: str, actor: Actor, **fields: Any) -> None:
        self.announce()
        self._report.add(kind, self._sensor, self.service, pid=actor.pid, uid=actor.uid, **fields)


def _created(call: Call) -> tuple[str, str] | None:
    path = text(call.memory.partition(b"\0")[0])
    match call.name:
        case "unshare" | "clone" if kinds := calls.namespaces(call.arguments[0]):
            return "namespace", kinds
        case "setns":
            return "namespace", f"join {calls.namespaces(call.arguments[1]) or 'another'}"
        case "chroot" | "pivot_root":
            return "namespace", f"root {path}".strip()
        case "mount" | "move_mount":
            return "mount", path
        case "mknod" | "mknodat":
            mode, device = call.arguments[1:3] if call.name == "mknod" else call.arguments[2:4]
            if (mode & 0o170000) in (stat.S_IFCHR, stat.S_IFBLK):
                device &= 0xFFFFFFFF
                return "device", f"{os.major(device)}:{os.minor(device)} {path}".strip()
        # A datagram server never calls listen. A client that binds lets the kernel choose its port.
        case "bind" if (name := calls.socket_name(call.memory)) and not name.endswith(":0"):
            return "listener", name
        case "listen":
            return "listener", ""
    return None


def _outcome(error: int) -> dict[str, Any]:
    return {"allowed": not error, "error": errno.errorcode.get(error, "unknown") if error else None}
