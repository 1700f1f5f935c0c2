"""The jail of the gateway and its dialler: no rights, no files but Python's and the tools', and few system calls."""

import functools
import importlib.util
import os
import platform
import socket
import struct
import sys
from collections.abc import Mapping
from pathlib import Path

from stockade.cell.allocation import Allocation
from stockade.errors import HostError
from stockade.tools.tree import RESOLVER_FILES

GATEWAY_ID_OFFSET = 65537

_PACKAGES = ("stockade", "h11", "cryptography", "_cffi_backend")
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_TOOLS = "/tools"

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # a column of _CALLS, and the audit number
_CALLS = {
    "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203), "bind": (49, 200), "listen": (50, 201),
    "sendto": (44, 206), "sendmsg": (46, 211), "sendmmsg": (307, 269), "clone": (56, 220), "clone3": (435, 435),
    "ptrace": (101, 117), "mount": (165, 40), "unshare": (272, 97), "setns": (308, 268), "bpf": (321, 280),
    "perf_event_open": (298, 241), "userfaultfd": (323, 282), "add_key": (248, 217), "request_key": (249, 218),
    "keyctl": (250, 219), "process_vm_readv": (310, 270), "process_vm_writev": (311, 271), "io_uring_setup": (425, 425),
}  # fmt: skip
_NEEDLESS = (
    *("listen", "ptrace", "mount", "unshare", "setns", "bpf", "perf_event_open", "userfaultfd", "add_key"),
    *("request_key", "keyctl", "process_vm_readv", "process_vm_writev", "io_uring_setup"),
)
_X32, _CLONE_NEWUSER = 0x40000000, 0x10000000
_LOAD, _EQUAL, _AT_LEAST, _ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _EPERM, _ENOSYS, _KILL = 0x7FFF0000, 0x50001, 0x50026, 0x80000000


def system_call_filter(*, network: bool) -> bytes:
    """A seccomp program.

    A socket from the dialler belongs to the host's network, and could be disconnected and pointed elsewhere. So the
    gateway may not connect, bind or listen, nor connect by way of TCP Fast Open. The dialler may make no Unix socket,
    because the host's abstract ones belong to its network namespace.
    """
    if (machine := platform.machine()) not in _MACHINES:
        raise HostError(f"The gateway's jail does not know the {machine} architecture.", "Use x86-64 or 64-bit Arm.")
    column, architecture = _MACHINES[machine]
    call = {name: numbers[column] for name, numbers in _CALLS.items()}
    program = [(_LOAD, 0, 0, 4), (_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _KILL), (_LOAD, 0, 0, 0)]
    program += [(_AT_LEAST, 0, 1, _X32), (_RETURN, 0, 0, _KILL)]
    # clone3 hides its flags from the filter; told that it does not exist, libc uses clone.
    program += [(_EQUAL, 0, 1, call["clone3"]), (_RETURN, 0, 0, _ENOSYS)]
    for name in (*_NEEDLESS, *(("socketpair",) if network else ("socket", "connect", "bind", "sendmmsg"))):
        program += [(_EQUAL, 0, 1, call[name]), (_RETURN, 0, 0, _EPERM)]
    families = (socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    program += [(_EQUAL, 0, len(families) + 3, call["socket"]), (_LOAD, 0, 0, 16)]
    program += [(_EQUAL, len(families) - index, 0, family) for index, family in enumerate(families)]
    program += [(_RETURN, 0, 0, _EPERM), (_RETURN, 0, 0, _ALLOW)]
    for name, argument, flag in (
        ("sendto", 3, socket.MSG_FASTOPEN),
        ("sendmsg", 2, socket.MSG_FASTOPEN),
        ("clone", 0, _CLONE_NEWUSER),
    ):
        program += [(_EQUAL, 0, 4, call[name]), (_LOAD, 0, 0, 16 + 8 * argument), (_ANY_BIT, 0, 1, flag)]
        program += [(_RETURN, 0, 0, _EPERM), (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in (*program, (_RETURN, 0, 0, _ALLOW)))


def memory_file(content: bytes) -> int:
    descriptor = os.memfd_create("stockade-gateway")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return descriptor


def jail_argv(
    allocation: Allocation, seccomp: int, *, network: bool = False, read_only: Mapping[str, str | Path] | None = None
) -> list[str]:
    """What goes before a command. `seccomp` is a `memory_file` of the filter; `read_only` maps jail to host paths."""
    user = str(allocation.id_base + GATEWAY_ID_OFFSET)
    argv = ["bwrap", "--die-with-parent", "--new-session", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
    argv += ["--unshare-cgroup", "--hostname", "gateway", "--seccomp", str(seccomp)]
    argv += ["--setenv", "LOCALDOMAIN", "."] if network else ["--unshare-net"]
    argv += ["--size", str(1 << 20), "--perms", "1777", "--tmpfs", "/tmp"]
    system = {path: path for path in (*_SYSTEM, *(RESOLVER_FILES if network else ()), sys.base_prefix)}
    for target, source in {**system, _TOOLS: allocation.tools.tree.folder, **_packages(), **(read_only or {})}.items():
        # bubblewrap would make missing parents that only root can enter.
        argv += [word for parent in reversed(Path(target).parents[:-1]) for word in ("--dir", str(parent))]
        argv += ["--ro-bind-try", str(source), target]
    argv += ["--remount-ro", "/", f"{_TOOLS}/bin/setpriv", "--reuid", user, "--regid", user, "--clear-groups"]
    return [*argv, "--no-new-privs", "--inh-caps=-all", "--bounding-set=-all"]


def python_argv(module: str) -> list[str]:
    start = f"import sys; sys.path.append('/packages'); from stockade.gateway.{module} import main; main()"
    return [os.path.realpath(sys.executable), "-I", "-S", "-B", "-c", start]


@functools.cache
def _packages() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            found[f"/packages/{path.name}"] = str(path)
    return found
