"""Dials this machine's warden, and starts one for root when none is listening."""

import fcntl
import os
import socket
import subprocess
import sys
import time

from stockade.errors import HostError
from stockade.spec.home import Home
from stockade.wire.failures import WardenGoneError

_IDLE_S = 30
_START_TIMEOUT_S = 90
_MAX_SOCKET_PATH = 107


def warden_command(home: Home, *options: str) -> list[str]:
    if len(bytes(home.socket)) > _MAX_SOCKET_PATH:
        raise HostError(f"{home.socket} is too long for a socket.", "Set STOCKADE_HOME to a shorter path.")
    return [sys.executable, "-P", "-m", "stockade.warden", str(home.path), *options]


def warden_environment(home: Home) -> dict[str, str]:
    """The caller's environment holds API keys, so only Python's search path passes. PATH leads to the tools alone."""
    environment = {"PATH": str(home.tools_bin), "LANG": "C.UTF-8"}
    if modules := os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] = ":".join(map(os.path.abspath, modules.split(":")))
    return environment


def connect(home: Home) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as dialling:
        dialling.connect(str(home.socket))
        return socket.socket(fileno=dialling.detach())


def dial(home: Home) -> socket.socket:
    """Connect, and as root start a warden first if none is listening. WardenGoneError if it left at once."""
    try:
        return connect(home)
    except PermissionError:
        fix = "Join the group that `stockade serve --group` names, then log in again; or use sudo."
        raise HostError(f"You may not use the warden at {home.socket}.", fix) from None
    except OSError:
        if os.geteuid() != 0:
            fix = "Run `sudo stockade serve --group GROUP` with a group of yours, or use sudo."
            raise HostError(f"No warden is listening at {home.socket}.", fix) from None
    start_warden(home)
    try:
        return connect(home)
    except OSError:
        raise WardenGoneError from None


def listening(home: Home) -> bool:
    try:
        connect(home).close()
    except OSError:
        return False
    return True


def start_warden(home: Home) -> None:
    command = warden_command(home, "--idle", str(_IDLE_S))
    try:
        home.path.mkdir(mode=0o755, parents=True, exist_ok=True)
        log = os.open(home.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise HostError(f"Cannot use {home.path}: {error.strerror}.", "Set STOCKADE_HOME to a folder.") from None
    try:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not listening(home):
            _start(home, command, log)
    finally:
        fcntl.flock(log, fcntl.LOCK_UN)
        os.close(log)


def _start(home: Home, command: list[str], log: int) -> None:
    offset = os.fstat(log).st_size
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=warden_environment(home),
        cwd="/",
        start_new_session=True,
    )
    deadline = time.monotonic() + _START_TIMEOUT_S
    while not listening(home):
        if process.poll() is not None or time.monotonic() > deadline:
            said = home.log.read_bytes()[offset:].decode(errors="replace").strip()
            raise HostError(said[-2000:] or f"The warden did not start in {_START_TIMEOUT_S} s.")
        time.sleep(0.01)
    process.returncode = 0  # it outlives this process on purpose; this keeps Popen from warning of that
