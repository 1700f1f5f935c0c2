"""Starts the warden: `python -m stockade.warden HOME`."""

import argparse
import contextlib
import fcntl
import os
import resource
import sys
import time
from pathlib import Path

from stockade.errors import HostError
from stockade.spec.home import Home
from stockade.warden.kept_code import keep_code

_LOCK_TIMEOUT_S = 45


def _claim(home: Home) -> int:
    """Make the home, see that only root can write to it, and take its lock."""
    home.path.mkdir(parents=True, exist_ok=True)
    status = home.path.stat()
    if status.st_uid != 0 or status.st_mode & 0o022:
        fix = f"Run `sudo chown root {home.path} && sudo chmod 755 {home.path}`, or choose another STOCKADE_HOME."
        raise HostError(f"{home.path} can be written by others than root.", fix)
    lock = os.open(home.path / "warden.lock", os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        time.sleep(0.02)
    raise HostError(f"Another warden holds {home.path}.", "Stop it, or choose another STOCKADE_HOME.")


def _start_again_from_a_copy(home: Home) -> None:
    lock, installed = _claim(home), Path(__file__).parents[1]
    os.set_inheritable(lock, True)
    path = os.pathsep.join(filter(None, (str(keep_code(installed, home)), os.environ.get("PYTHONPATH"))))
    argv = [sys.executable, *sys.orig_argv[1:], "--lock", str(lock), "--installed", str(installed)]
    os.execve(sys.executable, argv, os.environ | {"PYTHONPATH": path})


def _run(home: Home, arguments: argparse.Namespace) -> None:
    import asyncio
    import logging

    from stockade.warden import life
    from stockade.warden.ledger import Ledger

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if arguments.sweep:
        asyncio.run(life.clear(Ledger(home)))
    else:
        os.set_inheritable(arguments.lock, False)
        listening = arguments.group_id, arguments.also_at
        asyncio.run(life.serve(home, arguments.lock, arguments.installed, arguments.idle, *listening))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("home", type=Path)
    parser.add_argument("--idle", type=float)
    parser.add_argument("--group-id", type=int)
    parser.add_argument("--also-at", type=Path)
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--lock", type=int)
    parser.add_argument("--installed", type=Path)
    arguments = parser.parse_args()
    home = Home(arguments.home)
    os.umask(0o022)
    try:
        if arguments.sweep or arguments.installed:
            _run(home, arguments)
        else:
            _start_again_from_a_copy(home)
    except (HostError, OSError) as error:
        sys.exit(f"The warden cannot run: {error}")


main()
