"""Starts a service's init under runc or runsc. Commands then go through that init."""

import os
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from stockade.engine import linux
from stockade.engine.bundle import CONTAINER_IDS
from stockade.engine.cgroups import Cgroup
from stockade.engine.disks import WORKSPACE
from stockade.engine.streams import EngineError

_STATE = f"--root={WORKSPACE}/state"


def new_namespaces(init: Path, id_base: int, inner_base: int = 0) -> tuple[int | None, int]:
    """A user namespace, unless `id_base` is 0, and a network namespace that it owns."""
    if not id_base:
        return None, linux.new_network()
    with subprocess.Popen([init, "namespaces"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as holder:
        assert holder.stdout
        if not holder.stdout.read(1):
            raise EngineError("this kernel makes no user namespaces")
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(f"{inner_base} {id_base} {CONTAINER_IDS}")
        user, network = (os.open(f"/proc/{holder.pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "net"))
    return user, network


def namespace_file(namespace: int, path: Path) -> str:
    """runc takes any path below /proc/PID for that process's own namespace, so a descriptor's path will not do."""
    path.touch()
    linux.mount(f"/proc/self/fd/{namespace}", path, flags=linux.MS_BIND)
    return str(path)


def start_runc(command: Sequence[str], directory: Path, control: socket.socket) -> int:
    return _run([*command, *_arguments(directory)], directory, control)


def start_runsc(command: Sequence[str], directory: Path, control: socket.socket, cgroup: Cgroup) -> int:
    return _run(cgroup.enter([*command, "--ignore-cgroups", *_arguments(directory)]), directory, control)


def ps_argv(command: Sequence[str], directory: Path) -> list[str]:
    return [*command, _STATE, "ps", directory.name]


def complaint(directory: Path) -> str:
    with (directory / "log").open("rb") as log:
        return log.read(1500).decode(errors="replace").strip()


def _arguments(directory: Path) -> list[str]:
    where = [f"--bundle={directory}", f"--pid-file={directory}/pid"]
    return [_STATE, "run", "--detach", *where, directory.name]


def _run(argv: Sequence[str], directory: Path, control: socket.socket) -> int:
    with (directory / "log").open("ab") as log:
        done = subprocess.run(argv, stdin=control.fileno(), stdout=log, stderr=log, start_new_session=True)
    if done.returncode:
        raise EngineError(f"its runtime failed: {complaint(directory) or f'status {done.returncode}'}")
    return int((directory / "pid").read_text())
