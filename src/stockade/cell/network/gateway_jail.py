"""The jail of the gateway and its dialler: no rights, no files but Python's and the tools', and few system calls."""

import asyncio
import functools
import importlib.util
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from stockade.cell.allocation import Allocation
from stockade.tools import seccomp
from stockade.tools.tree import RESOLVER_FILES

GATEWAY_ID_OFFSET = 65537

_PACKAGES = ("stockade", "h11", "cryptography", "_cffi_backend")
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_TOOLS = "/tools"

_REFUSED = (
    *seccomp.RISKY_CALLS,
    *seccomp.NEW_USER_NAMESPACES,
    *seccomp.refuse("listen", "mount", "process_vm_readv", "process_vm_writev", "ptrace", "setns", "unshare"),
    *seccomp.refuse_flag("sendto", 3, socket.MSG_FASTOPEN),
    *seccomp.refuse_flag("sendmsg", 2, socket.MSG_FASTOPEN),
)
# A socket from the dialler belongs to the host's network, and could be disconnected and pointed elsewhere. So the
# gateway may not connect, bind or listen, nor connect by way of TCP Fast Open.
_REFUSED_TO_GATEWAY = seccomp.refuse("bind", "connect", "sendmmsg", "socket")
# The host's abstract Unix sockets belong to the dialler's network namespace.
_REFUSED_TO_DIALLER = (
    *seccomp.refuse("socketpair"),
    *seccomp.refuse_other_values("socket", 0, (socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)),
)


async def filter_file(allocation: Allocation, *, network: bool) -> int:
    """A descriptor that holds the jail's system call filter. The caller closes it."""
    refusals = _REFUSED + (_REFUSED_TO_DIALLER if network else _REFUSED_TO_GATEWAY)
    return seccomp.memory_file(await asyncio.to_thread(seccomp.compile_filter, allocation.tools.tree, refusals))


def jail_argv(
    allocation: Allocation, rules: int, *, network: bool = False, read_only: Mapping[str, str | Path] | None = None
) -> list[str]:
    """What goes before a command. `rules` is a `filter_file`; `read_only` maps jail to host paths."""
    user = str(allocation.id_base + GATEWAY_ID_OFFSET)
    argv = ["bwrap", "--die-with-parent", "--new-session", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
    argv += ["--unshare-cgroup", "--hostname", "gateway", "--seccomp", str(rules)]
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
