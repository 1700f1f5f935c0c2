"""Notices where gVisor or Stockade's seccomp filter refuses what Docker would allow.

Only what a program cannot do without is listed. C libraries and runtimes try many calls and fall back in silence
(rseq, clone3, fchmodat2, pkey_alloc, most socket options), and those are all that gVisor's own log of unsupported
calls holds of ordinary work. That log also lacks most of the cases below, and does not say who called.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from stockade.engine.linux import open_inside
from stockade.engine.sensors.calls import IS_ARM
from stockade.engine.sensors.tree import Tree

UNCONFINED = "unconfined"  # stands beside a service's capabilities if its task turned Docker's filter off
CORE_DUMP = "a core dump"  # and so does this, if its task raised the `core` ulimit
_INT = 0xFFFFFFFF
ATTACHES = (16, 0x4206)  # of ptrace's requests
_POKE_USER, _PEEK_SIGNALS = 6, 0x4209
_DEBUG_ADDRESSES = () if IS_ARM else (848, 856, 864, 872)  # of the four that hold a watched address, in struct user
_STRICT = (22, 1)  # PR_SET_SECCOMP, and the mode. Linux refuses it under any filter
_FAMILIES = (15, 21, 29, 30, 38)  # key, RDS, CAN, TIPC and crypto. libpcap and net-tools try others, and pass on
_OLD_UNAME = (0x20000, 0x20008)
_PROBE_HANDLES = ("systemd", "systemctl", "udevadm", "journalctl", "loginctl")  # to tell a mount point
_ELF32 = b"\x7fELF\x01\x01"
_MACHINE_32, _LOADER_32 = b"\x03\0", "/lib/ld-linux.so.2"


class Refusal(NamedTuple):
    what: str
    calls: str
    error: int  # 0 where the call succeeds and does nothing
    applies: Callable[[Sequence[int]], bool] = lambda arguments: True
    needs: str | None = None  # the capability without which Docker's filter refuses it too
    probers: tuple[str, ...] = ()  # how the names of programs start that try it and fall back


def _sets_watchpoint(arguments: Sequence[int]) -> bool:
    request, _, place, address = arguments[:4]
    return request == _POKE_USER and place in _DEBUG_ADDRESSES and address > 0


def _is_access_list(size: int) -> bool:
    """gVisor does not give the attribute's name. `cp -p` tries a list of three entries, and falls back to chmod."""
    return size > 28 and size % 8 == 4


_SET_ATTRIBUTE = "setxattr lsetxattr fsetxattr"
UNDER_GVISOR = (
    Refusal("a hardware watchpoint", "ptrace", 0, _sets_watchpoint),
    Refusal("reading a traced process's signals", "ptrace", errno.EIO, lambda a: a[0] == _PEEK_SIGNALS),
    Refusal("seccomp's strict mode", "prctl", errno.EINVAL, lambda a: (a[0] & _INT, a[1]) == _STRICT, UNCONFINED),
    Refusal("seccomp's strict mode", "seccomp", errno.EINVAL, lambda a: not any(a[:3]), UNCONFINED),
    Refusal("a file capability", _SET_ATTRIBUTE, errno.EOPNOTSUPP, lambda a: a[3] in (20, 24)),
    Refusal("an access control list", _SET_ATTRIBUTE, errno.EOPNOTSUPP, lambda a: _is_access_list(a[3])),
    Refusal("another personality", "personality", errno.EINVAL, lambda a: a[0] & _INT in (8, *_OLD_UNAME)),
    Refusal("turning address randomisation off", "personality", errno.EINVAL, lambda a: a[0] & 0x40000 > 0, UNCONFINED),
    Refusal("a socket of that family", "socket", errno.EAFNOSUPPORT, lambda a: a[0] & _INT in _FAMILIES),
    Refusal("a POSIX message queue", "mq_timedsend mq_timedreceive mq_notify mq_getsetattr", errno.ENOSYS),
    Refusal("the call", "vmsplice remap_file_pages", errno.ENOSYS),
    Refusal("the call", "modify_ldt sched_rr_get_interval sched_setparam adjtimex clock_adjtime", errno.EPERM),
    Refusal("a file handle", "name_to_handle_at", errno.EOPNOTSUPP, probers=_PROBE_HANDLES),
    Refusal("the call", "kcmp process_madvise", errno.ENOSYS, needs="SYS_PTRACE", probers=("systemd",)),
    Refusal("the call", "fanotify_init", errno.ENOSYS, needs="SYS_ADMIN"),
    Refusal("the call", "perf_event_open", errno.ENODEV, needs="PERFMON"),
    Refusal("the call", "userfaultfd io_uring_setup", errno.ENOSYS, needs=UNCONFINED, probers=("node", "cmake")),
    Refusal("a keyring", "add_key", errno.EACCES, needs=UNCONFINED),
)  # fmt: skip
# What engine/seccomp.py leaves out of Docker's default profile. The newest calls are not here: all who use them
# fall back on ENOSYS, as they must on an older kernel.
UNDER_RUNC = (
    Refusal("a socket of that family", "socket", errno.EAFNOSUPPORT, lambda a: a[0] & _INT in _FAMILIES),
    Refusal("another personality", "personality", errno.ENOSYS, lambda a: a[0] & _INT in _OLD_UNAME),
    Refusal("a file handle", "name_to_handle_at", errno.EPERM, probers=_PROBE_HANDLES),
    Refusal("the call", "memfd_secret process_mrelease", errno.ENOSYS),
    Refusal("the call", "acct", errno.ENOSYS, needs="SYS_PACCT"),
    Refusal("the call", "vhangup", errno.ENOSYS, needs="SYS_TTY_CONFIG"),
)


def calls_of(refusals: Collection[Refusal]) -> list[str]:
    return sorted({call for refusal in refusals for call in refusal.calls.split()})


class Refusals:
    """Of one service. `granted` is what its task gave it: capabilities, UNCONFINED or CORE_DUMP."""

    def __init__(self, tree: Tree, under_gvisor: bool, granted: Collection[str]) -> None:
        self._tree = tree
        self._under_gvisor, self._wants_cores = under_gvisor, CORE_DUMP in granted
        listed = UNDER_GVISOR if under_gvisor else () if UNCONFINED in granted else UNDER_RUNC
        possible = [each for each in listed if each.needs in (None, *granted) or UNCONFINED in granted]
        self._by_call = {call: [each for each in possible if call in each.calls.split()] for call in calls_of(possible)}

    def of_call(self, name: str, arguments: Sequence[int], error: int, program: str) -> str | None:
        """What was refused, if the box refused it."""
        for each in self._by_call.get(name, ()):
            if error == each.error and each.applies(arguments):
                return None if posixpath.basename(program).startswith(each.probers) else each.what
        return None

    def misses_core(self, is_wanted: bool | None) -> bool:
        """Whether a crash should have left a core dump. Most crashes are nobody's loss, so one must be asked for."""
        return self._under_gvisor and (self._wants_cores if is_wanted is None else is_wanted)

    def is_32_bit(self, path: str) -> bool:
        """Whether a file that gVisor did not run is a 32-bit program that Docker would have."""
        head = self._head(path)
        if IS_ARM or not head.startswith(_ELF32) or head[18:20] != _MACHINE_32:
            return False
        return _LOADER_32.encode() + b"\0" not in head or bool(self._head(_LOADER_32))

    def _head(self, path: str) -> bytes:
        """Of a regular file that can be run. Nothing else is opened, since opening a pipe or a device acts."""
        _, directory, inner = self._tree.locate(posixpath.normpath("/" + path.lstrip("/")))
        try:
            found = open_inside(directory, inner, os.O_PATH) if directory else None
        except OSError:
            return b""
        if found is None:
            return b""
        try:
            if not stat.S_ISREG(mode := os.fstat(found).st_mode) or not mode & 0o111:
                return b""
            with open(os.open(f"/proc/self/fd/{found}", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
                return file.read(1024)
        except OSError:
            return b""
        finally:
            os.close(found)
