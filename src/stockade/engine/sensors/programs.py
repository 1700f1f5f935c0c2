"""The eBPF programs of the `kernel` sensor. Each copies one record into the ring, and changes nothing else.

A tracepoint fires for the whole machine, so each program first looks for one of the cell's PID namespaces among those
of the current task. It records nothing of any other process.
"""

import struct
from collections.abc import Collection, Iterable

from stockade.engine.sensors import calls
from stockade.engine.sensors.bpf import Helper, Program, R, Ring, Table
from stockade.engine.sensors.refusals import UNDER_RUNC, calls_of

FORK, EXEC, EXIT, CALL = range(4)
# kind, PID namespace, pid, four ids, the call's number; capabilities; a value that depends on the kind; four arguments
HEAD = struct.Struct("=8IQq4Q")
_KIND, _NAMESPACE, _PID, _IDS, _NUMBER, _CAPABILITIES, _VALUE, _ARGUMENTS = 0, 4, 8, 12, 28, 32, 40, 48
PATH_BYTES = 256
ARGV_BYTES = 1024
_ADDRESS_BYTES = 110
_MAX_PID_LEVEL = 7  # of a service's own namespace; those that it makes may lie deeper

# Offsets in struct pt_regs: of the call's number, and of its first four arguments.
_CALL_NUMBER, _CALL_ARGUMENTS = (280, (272, 8, 16, 24)) if calls.IS_ARM else (120, (112, 104, 96, 56))
_X86_SEGMENT, _X86_SEGMENT_64 = 136, 0x33
# Which argument points to a path, and which calls take a socket address and its length.
_PATH_ARGUMENT = {"open": 0, "creat": 0, "chroot": 0, "pivot_root": 0, "mknod": 0}
_PATH_ARGUMENT |= {"openat": 1, "openat2": 1, "mount": 1, "mknodat": 1, "move_mount": 3}
_ADDRESSED = ("bind", "connect")

_CONTEXT, _TASK, _RECORD, _LEVEL = R.K1, R.K2, R.K3, R.K4
# Places on the stack.
_SCRATCH, _KEY, _UPID, _DROPS, _SAVED_NUMBER = -8, -16, -24, -32, -40
_PATH = _SAVED_NUMBER - PATH_BYTES


class _Probe(Program):
    def __init__(self, layout: dict[str, int], namespaces: Table, ring: Ring) -> None:
        super().__init__()
        self.at, self._namespaces, self._ring = layout, namespaces, ring
        self.set(_CONTEXT, R.A1)

    def fetch(self, target: R, base: R, offset: int, size: int = 8, helper: Helper = Helper.READ_KERNEL) -> None:
        """target = *(base + offset)"""
        self.copy(R.STACK, _SCRATCH, base, offset, size, helper)
        self.load(target, R.STACK, _SCRATCH, size)

    def copy(self, to: R, place: int, base: R, offset: int, size: int, helper: Helper = Helper.READ_KERNEL) -> None:
        self.set(R.A3, base, offset)
        self.set(R.A1, to, place)
        self.set(R.A2, size)
        self.call(helper)

    def skip_threads(self, task: R) -> None:
        self.fetch(_LEVEL, task, self.at["task_struct.pid"], 4)
        self.fetch(R.RESULT, task, self.at["task_struct.tgid"], 4)
        self.jump_if(R.RESULT, "!=", _LEVEL, "end")

    def upid(self, target: R, pid: R) -> None:
        """target = &pid->numbers[level]"""
        self.set(target, _LEVEL)
        self.compute(target, "*", self.at["upid"])
        self.compute(target, "+", pid)
        self.compute(target, "+", self.at["pid.numbers"])

    def find_service(self) -> None:
        """Go outwards through the task's PID namespaces, so that making a new one does not hide a process."""
        self.call(Helper.CURRENT_TASK)
        self.set(_TASK, R.RESULT)
        self.fetch(R.RESULT, _TASK, self.at["task_struct.group_leader"])
        self.fetch(_RECORD, R.RESULT, self.at["task_struct.thread_pid"])
        self.fetch(_LEVEL, _RECORD, self.at["pid.level"], 4)
        self.jump_if(_LEVEL, "<=", _MAX_PID_LEVEL, "next level")
        self.set(_LEVEL, _MAX_PID_LEVEL)
        self.label("next level")
        self.upid(R.RESULT, _RECORD)
        self.store(R.STACK, _UPID, R.RESULT)
        self.fetch(R.RESULT, R.RESULT, self.at["upid.ns"])
        self.copy(R.STACK, _KEY, R.RESULT, self.at["pid_namespace.ns"] + self.at["ns_common.inum"], 4)
        self.set_map(R.A1, self._namespaces.fd)
        self.set(R.A2, R.STACK, _KEY)
        self.call(Helper.LOOKUP)
        self.jump_if(R.RESULT, "!=", 0, "found")
        self.jump_if(_LEVEL, "<=", 0, "end")  # from ==, Linux 6.1 does not see that the loop ends
        self.compute(_LEVEL, "-", 1)
        self.jump("next level")
        self.label("found")
        self.store(R.STACK, _DROPS, R.RESULT)

    def begin(self, kind: int, extra_bytes: int = 0) -> None:
        self.set_map(R.A1, self._ring.fd)
        self.set(R.A2, HEAD.size + extra_bytes)
        self.set(R.A3, 0)
        self.call(Helper.RESERVE)
        self.jump_if(R.RESULT, "==", 0, "full")
        self.set(_RECORD, R.RESULT)
        self.store(_RECORD, _KIND, kind, 4)
        self.store(_RECORD, _VALUE, 0)
        self.load(R.RESULT, R.STACK, _KEY, 4)
        self.store(_RECORD, _NAMESPACE, R.RESULT, 4)
        self.load(R.RESULT, R.STACK, _UPID)
        self.copy(_RECORD, _PID, R.RESULT, self.at["upid.nr"], 4)
        self.copy(R.STACK, _SCRATCH, _TASK, self.at["task_struct.cred"], 8)
        for index, name in enumerate(("euid", "egid", "uid", "gid")):
            self.load(R.RESULT, R.STACK, _SCRATCH)
            self.copy(_RECORD, _IDS + 4 * index, R.RESULT, self.at[f"cred.{name}"], 4)
        self.load(R.RESULT, R.STACK, _SCRATCH)
        self.copy(_RECORD, _CAPABILITIES, R.RESULT, self.at["cred.cap_permitted"], 8)

    def copy_user_bytes(self, place: int, address: R, length: R, limit: int) -> None:
        self.jump_if(length, "<=", limit, "short enough")
        self.set(length, limit)
        self.label("short enough")
        self.set(R.A3, address)
        self.set(R.A2, length)
        self.set(R.A1, _RECORD, place)
        self.call(Helper.READ_USER)

    def jump_if_call(self, register: R, names: Iterable[str], label: str) -> None:
        for name in names:
            if name in calls.NUMBERS:
                self.jump_if(register, "==", calls.NUMBERS[name], label)

    def submit(self) -> Program:
        self.label("submit")
        self.set(R.A1, _RECORD)
        self.set(R.A2, 0)
        self.call(Helper.SUBMIT)
        self.jump("end")
        self.label("full")
        self.load(R.A1, R.STACK, _DROPS)
        self.set(R.A2, 1)
        self.add_atomically(R.A1, R.A2)
        self.label("end")
        self.finish()
        return self


def programs(layout: dict[str, int], namespaces: Table, ring: Ring, words: Collection[bytes]) -> dict[str, Program]:
    """By tracepoint. `namespaces` maps each service's PID namespace to the number of its records that were dropped.

    An open is recorded only if its path may hold one of `words`.
    """
    return {
        "sched_process_fork": _on_fork(_Probe(layout, namespaces, ring)),
        "sched_process_exec": _on_exec(_Probe(layout, namespaces, ring)),
        "sched_process_exit": _on_exit(_Probe(layout, namespaces, ring)),
        "sys_exit": _on_return(_Probe(layout, namespaces, ring), words),
    }


def _on_fork(probe: _Probe) -> Program:
    """The context is (parent, child). The value is the child's pid."""
    probe.load(_CONTEXT, _CONTEXT, 8)
    probe.skip_threads(_CONTEXT)
    probe.find_service()
    probe.begin(FORK)
    probe.fetch(R.A4, _CONTEXT, probe.at["task_struct.thread_pid"])
    probe.upid(R.RESULT, R.A4)
    probe.copy(_RECORD, _VALUE, R.RESULT, probe.at["upid.nr"], 4)
    return probe.submit()


def _on_exec(probe: _Probe) -> Program:
    """The context is (task, old pid, binary). The value is the command line's whole length.

    The command line is read from the new program's memory before that program runs, so it cannot be disguised.
    """
    probe.find_service()
    probe.begin(EXEC, PATH_BYTES + ARGV_BYTES)
    probe.load(R.RESULT, _CONTEXT, 16)
    probe.fetch(R.RESULT, R.RESULT, probe.at["linux_binprm.filename"])
    probe.copy(_RECORD, HEAD.size, R.RESULT, 0, PATH_BYTES, Helper.READ_KERNEL_STRING)
    probe.fetch(_TASK, _TASK, probe.at["task_struct.mm"])
    probe.fetch(_CONTEXT, _TASK, probe.at["mm_struct.arg_start"])
    probe.fetch(R.RESULT, _TASK, probe.at["mm_struct.arg_end"])
    probe.compute(R.RESULT, "-", _CONTEXT)
    probe.store(_RECORD, _VALUE, R.RESULT)
    probe.copy_user_bytes(HEAD.size + PATH_BYTES, _CONTEXT, R.RESULT, ARGV_BYTES)
    return probe.submit()


def _on_exit(probe: _Probe) -> Program:
    """The context is (task). The value is the wait status."""
    probe.load(_CONTEXT, _CONTEXT, 0)
    probe.skip_threads(_CONTEXT)
    probe.find_service()
    probe.begin(EXIT)
    probe.copy(_RECORD, _VALUE, _TASK, probe.at["task_struct.exit_code"], 4)
    return probe.submit()


def _on_return(probe: _Probe, words: Collection[bytes]) -> Program:
    """The context is (registers, result). The value is the result. It also runs for a call that seccomp refused."""
    probe.load(_LEVEL, _CONTEXT, 0)
    probe.fetch(R.RESULT, _LEVEL, _CALL_NUMBER, 4)
    probe.store(R.STACK, _SAVED_NUMBER, R.RESULT)
    probe.jump_if_call(R.RESULT, (*calls.USER_CHANGES, *calls.GROUP_CHANGES, *calls.CREATIONS), "wanted")
    probe.jump_if_call(R.RESULT, ("connect", *calls.OPENS) if words else (), "wanted")
    probe.jump_if_call(R.RESULT, calls_of(UNDER_RUNC), "if it failed")
    probe.jump_if_call(R.RESULT, ("clone", "clone3"), "if it makes a namespace")
    probe.jump("end")
    probe.label("if it failed")
    probe.load(R.RESULT, _CONTEXT, 8)
    probe.jump_if(R.RESULT, "<=", 2**31 - 1, "end")
    probe.jump("wanted")
    probe.label("if it makes a namespace")
    probe.fetch(R.RESULT, _LEVEL, _CALL_ARGUMENTS[0])
    probe.load(R.A4, R.STACK, _SAVED_NUMBER)
    probe.jump_if_call(R.A4, ["clone"], "has flags")
    probe.fetch(R.RESULT, R.RESULT, 0, 8, Helper.READ_USER)
    probe.label("has flags")
    probe.jump_if(R.RESULT, "&", calls.NAMESPACE_FLAGS, "wanted")
    probe.jump("end")
    probe.label("wanted")
    if not calls.IS_ARM:  # a 32-bit program's calls have other numbers
        probe.fetch(R.RESULT, _LEVEL, _X86_SEGMENT, 1)
        probe.jump_if(R.RESULT, "!=", _X86_SEGMENT_64, "end")
    probe.find_service()
    _skip_other_opens(probe, words)
    probe.begin(CALL, PATH_BYTES)
    probe.load(R.RESULT, _CONTEXT, 8)
    probe.store(_RECORD, _VALUE, R.RESULT)
    probe.store(_RECORD, HEAD.size, 0)
    probe.load(_TASK, _CONTEXT, 0)
    for index, offset in enumerate(_CALL_ARGUMENTS):
        probe.copy(_RECORD, _ARGUMENTS + 8 * index, _TASK, offset, 8)
    probe.load(R.RESULT, R.STACK, _SAVED_NUMBER)
    probe.store(_RECORD, _NUMBER, R.RESULT, 4)
    probe.jump_if_call(R.RESULT, _ADDRESSED, "address")
    probe.jump_if_call(R.RESULT, ["clone3"], "flags in first")
    probe.jump_if_call(R.RESULT, ["openat2"], "flags in third")
    for name, index in _PATH_ARGUMENT.items():
        probe.load(R.A4, _RECORD, _ARGUMENTS + 8 * index)
        probe.jump_if_call(R.RESULT, [name], "path")
    probe.jump("submit")

    probe.label("address")
    probe.load(R.A4, _RECORD, _ARGUMENTS + 8)
    probe.load(R.A5, _RECORD, _ARGUMENTS + 16, 4)
    probe.copy_user_bytes(HEAD.size, R.A4, R.A5, _ADDRESS_BYTES)
    probe.jump("submit")

    # These two take a structure that starts with their flags. The flags replace the pointer, as in clone and openat.
    probe.label("flags in first")
    probe.load(R.A4, _RECORD, _ARGUMENTS)
    probe.copy(_RECORD, _ARGUMENTS, R.A4, 0, 8, Helper.READ_USER)
    probe.jump("submit")
    probe.label("flags in third")
    probe.load(R.A4, _RECORD, _ARGUMENTS + 16)
    probe.copy(_RECORD, _ARGUMENTS + 16, R.A4, 0, 8, Helper.READ_USER)
    probe.load(R.A4, _RECORD, _ARGUMENTS + 8)

    probe.label("path")
    probe.copy(_RECORD, HEAD.size, R.A4, 0, PATH_BYTES, Helper.READ_USER_STRING)
    return probe.submit()


def _skip_other_opens(probe: _Probe, words: Collection[bytes]) -> None:
    """A compiler, a fuzzer or a walk through a tree would fill the ring with opens of no interest.

    A relative name means nothing without its directory. One that was refused is kept, since it may have met a wall.
    """
    probe.load(R.RESULT, R.STACK, _SAVED_NUMBER)
    probe.load(R.A4, _CONTEXT, 0)
    for name in calls.OPENS:
        probe.set(R.A5, R.A4, _CALL_ARGUMENTS[_PATH_ARGUMENT[name]])
        probe.jump_if_call(R.RESULT, [name], "open")
    probe.jump("keep")
    probe.label("open")
    probe.fetch(R.RESULT, R.A5, 0)
    probe.copy(R.STACK, _PATH, R.RESULT, 0, PATH_BYTES, Helper.READ_USER_STRING)
    probe.load(R.RESULT, _CONTEXT, 8)
    for error in calls.REFUSALS:
        probe.jump_if(R.RESULT, "==", -error, "search")
    probe.load(R.RESULT, R.STACK, _PATH, 1)
    probe.jump_if(R.RESULT, "!=", ord("/"), "end")
    probe.label("search")
    if all(words):
        _search_path(probe, {word[-4:] for word in words})
    probe.label("keep")


def _search_path(probe: _Probe, endings: Collection[bytes]) -> None:
    """Slide a window of four bytes along the path on the stack."""
    window, place, byte = R.A1, R.A2, R.A3
    probe.set(window, 0)
    probe.set(place, 0)
    probe.label("next byte")
    probe.set(byte, R.STACK, _PATH)
    probe.compute(byte, "+", place)
    probe.load(byte, byte, 0, 1)
    probe.jump_if(byte, "==", 0, "end")
    probe.compute(window, "<<", 8)
    probe.compute(window, "|", byte)
    for ending in sorted(endings):
        probe.set(byte, window)
        if len(ending) < 4:
            probe.compute(byte, "&", 256 ** len(ending) - 1)
        probe.jump_if_low_half(byte, int.from_bytes(ending, "big"), "keep")
    probe.compute(place, "+", 1)
    probe.jump_if(place, "<=", PATH_BYTES - 1, "next byte")
    probe.jump("end")
