"""Starts the warden: `python -m stockade.warden HOME`."""

import argparse
import asyncio
import contextlib
import fcntl
import logging
import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stockade.errors import HostError
from stockade.spec.home import Home
from stockade.warden.ledger import Ledger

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


async def _clear(ledger: Ledger) -> None:
    await ledger.sweep()
    ledger.cgroup.destroy()


async def _serve(home: Home, lock: int, idle_s: float | None, group_id: int | None) -> None:
    from stockade.warden.server import Server
    from stockade.warden.supervision.alert_sender import resume
    from stockade.warden.warden import Warden

    # Teardowns wait in threads, and none should queue behind another.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(256))
    warden = Warden(home)
    # Cells die with the warden by themselves, except frozen ones. This shell waits for the warden's end of its pipe to
    # close, then sweeps. It shares the lock, so that no new warden starts underneath it.
    sweep = [sys.executable, "-P", "-m", "stockade.warden", str(home.path), "--sweep"]
    sweeper = subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _ || exec "$@"', "stockade-sweeper", *sweep],
        stdin=subprocess.PIPE,
        pass_fds=[lock],
        start_new_session=True,
    )
    warden.swept_at_start = await warden.ledger.sweep()
    resume(home)
    await Server(warden, idle_s).run(group_id)
    await _clear(warden.ledger)
    sweeper.communicate(b"done\n")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("home", type=Path)
    parser.add_argument("--idle", type=float)
    parser.add_argument("--group-id", type=int)
    parser.add_argument("--sweep", action="store_true")
    arguments = parser.parse_args()
    home = Home(arguments.home)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    os.umask(0o022)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        if arguments.sweep:
            asyncio.run(_clear(Ledger(home)))
        else:
            asyncio.run(_serve(home, _claim(home), arguments.idle, arguments.group_id))
    except (HostError, OSError) as error:
        sys.exit(f"The warden cannot run: {error}")


main()
