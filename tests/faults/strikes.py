"""Finds the processes of a warden that this test run started, and kills one of them by its id."""

import contextlib
import os
import signal
import socket
import struct
from pathlib import Path

from stockade.client.launcher import connect
from stockade.engine.cgroups import Cgroup
from tests.core.leftovers import cgroup_name
from tests.wardens import wait_until

# Each one's group below its cell's, and how its name or command line begins.
OF_A_CELL = {
    "engine": ("engine", "python"),
    "engine's namespaces": ("engine", "unshare"),
    "engine's reaper": ("engine", "sh"),
    "PID 1": ("workload/services/service-0", "/.stockade/init"),  # of an idle service, or one with `init: true`
    "sandbox": ("workload/services/service-0", "runsc-sandbox"),
    "gofer": ("workload/services/service-0", "runsc-gofer"),
    "victim's sandbox": ("workload/services/service-1", "runsc-sandbox"),
    "victim's gofer": ("workload/services/service-1", "runsc-gofer"),
    "gateway": ("gateway", "python"),
    "gateway's jail": ("gateway", "bwrap"),
    "dialler": ("dialler", "python"),
    "dialler's jail": ("dialler", "bwrap"),
    "QEMU": ("hypervisor", "qemu"),
    "QEMU's jail": ("hypervisor", "bwrap"),
}


def _read(pid, name):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""


def _parent(pid):
    return int((_read(pid, "stat").rpartition(") ")[2].split() or [0, 0])[1])


def group_of(home, cell, group):
    return Cgroup(f"/{cgroup_name(home)}/{cell}/{group}")


def processes(home, cell, group=""):
    return group_of(home, cell, group).pids()


def warden_of(home):
    """None unless one is listening. A client starts its warden as a child, and so do the tests."""
    with contextlib.suppress(OSError), connect(home) as connection:
        pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        return pid if _parent(pid) == os.getpid() else None
    return None


def find(home, cell, victim):
    if victim.startswith("warden"):
        return warden_of(home)
    if victim == "sweeper":
        children = _read(warden := warden_of(home), f"task/{warden}/children").split()
        return next((int(pid) for pid in children if "stockade-sweeper" in _read(pid, "cmdline")), None)
    if victim.endswith("stub"):  # gVisor's have no command line. The first is the pattern, and the next runs init
        stubs = [pid for pid in processes(home, cell, OF_A_CELL["sandbox"][0]) if not _read(pid, "cmdline")]
        stubs.sort(
            key=lambda pid: int((_read(pid, "status").partition("NSpid:")[2].partition("\n")[0] or "0").split()[-1])
        )
        return stubs[1 if victim == "init's stub" else -1] if stubs[1:] else None
    if victim == "init":  # beside a main process, under runc
        first = find(home, cell, "PID 1")
        children = map(int, _read(first, f"task/{first}/children").split())
        return next((pid for pid in children if _read(pid, "cmdline").startswith("/.stockade/init")), None)
    group, name = OF_A_CELL[victim]
    found = {
        pid
        for pid in processes(home, cell, group)
        if _read(pid, "cmdline").startswith(name) or _read(pid, "comm").startswith(name)
    }
    return next((pid for pid in found if _parent(pid) not in found), None)


def kill(pid, how=signal.SIGKILL):
    """Whether it was there."""
    with contextlib.suppress(ProcessLookupError):
        if pid:
            os.kill(pid, how)
            return True
    return False


def strike(home, cell, victim, how=signal.SIGKILL):
    if victim == "warden and sweeper":
        strike(home, cell, "sweeper")
    return kill(find(home, cell, victim), signal.SIGTERM if victim == "warden, politely" else how)


@contextlib.contextmanager
def wardens_ended(home):
    """The warden that a client starts would otherwise stay until it had been idle for a while."""
    try:
        yield
    finally:
        if kill(pid := warden_of(home), signal.SIGTERM):
            wait_until(lambda: not _read(pid, "cmdline"), what="the warden's end")
