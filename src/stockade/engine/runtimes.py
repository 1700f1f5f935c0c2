"""Calls runc and runsc."""

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from stockade.engine import ids, linux
from stockade.engine.cgroups import Cgroup
from stockade.engine.streams import EngineError


def new_namespaces(init: Path, id_base: int, inner_base: int = 0) -> tuple[int | None, int]:
    """A user namespace, unless `id_base` is 0, and a network namespace that it owns."""
    if not id_base:
        return None, linux.new_network()
    with subprocess.Popen([init, "namespaces"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as holder:
        assert holder.stdout
        if not holder.stdout.read(1):
            raise EngineError("this kernel makes no user namespaces")
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(
                "".join(f"{inside} {outside} {size}\n" for inside, outside, size in ids.mappings(id_base, inner_base))
            )
        user, network = (os.open(f"/proc/{holder.pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "net"))
    return user, network


def namespace_file(namespace: int, path: Path) -> str:
    """runc takes any path below /proc/PID for that process's own namespace, so a descriptor's path will not do."""
    path.touch()
    linux.mount(f"/proc/self/fd/{namespace}", path, flags=linux.MS_BIND)
    return str(path)


class Runtime:
    """One of them, for the service whose bundle is `directory`."""

    def __init__(self, name: str, command: Sequence[str], directory: Path, cgroup: Cgroup) -> None:
        self.name, self._directory, self._cgroup = name, directory, cgroup
        self._command = [
            *command,
            f"--root={directory}/state",
        ]
        if name == "runsc":
            self._command += ["--ignore-cgroups", f"--panic-log={directory}/panic"]

    def run(self, flags: Sequence[str], control: socket.socket) -> int:
        """Start the container. Returns the process that lasts as long as it does: its PID 1, or gVisor's sandbox."""
        directory = self._directory
        if (directory / "state").exists():
            import shutil  # which only a restart needs

            shutil.rmtree(directory / "state", ignore_errors=True)  # `delete` would remove the cgroup too
        argv = [*self._command, *flags, "run", "--detach", f"--bundle={directory}", f"--pid-file={directory}/pid"]
        self._call(self._cgroup.enter(argv) if self.name == "runsc" else argv, control)
        return int((directory / "pid").read_text())

    def run_init_again(self, control: socket.socket, timeout_s: float) -> int:
        """In the running container. Returns its pid: as the engine sees it under runc, and inside under gVisor."""
        process, pid = self._directory / "process.json", self._directory / "later-pid"
        process.write_text(
            json.dumps(json.loads((self._directory / "config.json").read_text())["process"] | {"cwd": "/"})
        )
        pid.unlink(missing_ok=True)
        argv = [*self._command, "exec", f"--process={process}"]
        if self.name == "runc":
            self._call([*argv, "--detach", f"--pid-file={pid}"], control)
            return int(pid.read_text())
        # With `--detach`, a second runsc would stay for as long as init does. Init does not need it.
        deadline = time.monotonic() + timeout_s
        with self._spawn([*argv, f"--internal-pid-file={pid}"], control) as waiter:
            try:
                while waiter.poll() is None and time.monotonic() < deadline:
                    if pid.exists() and (text := pid.read_text()):
                        return int(text)
                    time.sleep(0.005)
            finally:
                waiter.kill()
        raise EngineError(f"its runtime failed: {self.complaint()}")

    def ps_argv(self) -> list[str]:
        return [*self._command, "ps", self._directory.name]

    def has_panicked(self) -> bool:
        """Whether gVisor's sandbox wrote the stacks with which a Go program dies."""
        return b"goroutine " in self._sandbox_said()

    def oom_kills(self) -> int:
        """Those that gVisor made itself, which the host's cgroup does not count."""
        return self._sandbox_said().count(b"out of memory: a process is killed") if self.name == "runsc" else 0

    def _sandbox_said(self) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return (self._directory / "panic").read_bytes()
        return b""

    def complaint(self) -> str:
        with (self._directory / "log").open("rb") as log:
            return log.read(1500).decode(errors="replace").strip()

    def _call(self, argv: Sequence[str], control: socket.socket) -> None:
        if status := self._spawn(argv, control).wait():
            raise EngineError(f"its runtime failed: {self.complaint() or f'status {status}'}")

    def _spawn(self, argv: Sequence[str], control: socket.socket) -> subprocess.Popen[bytes]:
        with (self._directory / "log").open("ab") as log:
            argv = [*argv, self._directory.name]
            return subprocess.Popen(argv, stdin=control.fileno(), stdout=log, stderr=log, start_new_session=True)
