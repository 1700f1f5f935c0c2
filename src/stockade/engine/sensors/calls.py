"""The system calls that the sensors follow, and how their arguments read."""

import errno
import os
import socket
import struct

from stockade.engine.sensors.report import text

# name: its number on x86-64, and on 64-bit Arm
_NUMBERS = {
    "execve": (59, 221), "execveat": (322, 281), "clone": (56, 220), "clone3": (435, 435),
    "setuid": (105, 146), "setreuid": (113, 145), "setresuid": (117, 147),
    "setgid": (106, 144), "setregid": (114, 143), "setresgid": (119, 149),
    "unshare": (272, 97), "setns": (308, 268), "chroot": (161, 51), "pivot_root": (155, 41),
    "mount": (165, 40), "move_mount": (429, 429), "mknod": (133, None), "mknodat": (259, 33),
    "bind": (49, 200), "listen": (50, 201), "connect": (42, 203),
    "open": (2, None), "creat": (85, None), "openat": (257, 56), "openat2": (437, 437),
    "set_tid_address": (218, 96), "arch_prctl": (158, None), "fork": (57, None), "vfork": (58, None),
    # Those that refusals.py lists.
    "ptrace": (101, 117), "prctl": (157, 167), "seccomp": (317, 277), "personality": (135, 92), "socket": (41, 198),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "vmsplice": (278, 75),
    "mq_timedsend": (242, 182), "mq_timedreceive": (243, 183), "mq_notify": (244, 184), "mq_getsetattr": (245, 185),
    "modify_ldt": (154, None), "remap_file_pages": (216, 234), "sched_rr_get_interval": (148, 127),
    "sched_setparam": (142, 118), "adjtimex": (159, 171), "clock_adjtime": (305, 266), "memfd_secret": (447, 447),
    "process_mrelease": (448, 448), "name_to_handle_at": (303, 264), "acct": (163, 89), "vhangup": (153, 58),
    "kcmp": (312, 272), "process_madvise": (440, 440), "perf_event_open": (298, 241), "fanotify_init": (300, 262),
    "userfaultfd": (323, 282), "io_uring_setup": (425, 425), "add_key": (248, 217),
}  # fmt: skip
IS_ARM = os.uname().machine == "aarch64"
NUMBERS = {name: number for name, numbers in _NUMBERS.items() if (number := numbers[IS_ARM]) is not None}
NAMES = {number: name for name, number in NUMBERS.items()}

SPAWNS = ("clone", "clone3", "fork", "vfork")
EXECS = ("execve", "execveat")
FIRST_CALLS = ("set_tid_address", "arch_prctl")  # how glibc, musl, and Go on x86, set up a new program's first thread
USER_CHANGES = ("setuid", "setreuid", "setresuid")
GROUP_CHANGES = ("setgid", "setregid", "setresgid")
CREATIONS = ("unshare", "setns", "chroot", "pivot_root", "mount", "move_mount", "mknod", "mknodat", "bind", "listen")
OPENS = ("open", "creat", "openat", "openat2")
REFUSALS = (errno.EACCES, errno.EROFS)  # how an open fails at a wall

CLONE_THREAD = 0x10000
_NAMESPACES = {
    0x20000: "mount", 0x2000000: "cgroup", 0x4000000: "uts", 0x8000000: "ipc", 0x10000000: "user",
    0x20000000: "pid", 0x40000000: "network",
}  # fmt: skip
NAMESPACE_FLAGS = sum(_NAMESPACES)


def namespaces(flags: int) -> str:
    return ", ".join(name for flag, name in _NAMESPACES.items() if flags & flag)


def socket_path(address: bytes) -> str | None:
    """The name in a Unix socket's address. An abstract one starts with @."""
    if address[:2] != struct.pack("H", socket.AF_UNIX) or len(address) < 3:
        return None
    return text(address[2:110].partition(b"\0")[0] or b"@" + address[3:110].rstrip(b"\0"))


def socket_name(address: bytes) -> str | None:
    """An address as people write it, or None if it is of a family that nobody connects to."""
    port = int.from_bytes(address[2:4], "big")
    if address[:2] == struct.pack("H", socket.AF_INET) and len(address) >= 8:
        return f"{socket.inet_ntop(socket.AF_INET, address[4:8])}:{port}"
    if address[:2] == struct.pack("H", socket.AF_INET6) and len(address) >= 24:
        return f"[{socket.inet_ntop(socket.AF_INET6, address[8:24])}]:{port}"
    return socket_path(address)
