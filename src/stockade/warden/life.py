"""The warden's life, from the sweep before its first client to the sweep after its last."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import stockade
from stockade.cell.waiting import cancel_and_wait
from stockade.spec.home import Home
from stockade.warden.kept_code import digest_of_code
from stockade.warden.ledger import Ledger
from stockade.warden.server import Server
from stockade.warden.supervision.alert_sender import resume
from stockade.warden.warden import Warden


async def clear(ledger: Ledger) -> None:
    await ledger.sweep()
    ledger.cgroup.destroy()


async def serve(
    home: Home, lock: int, installed: Path, idle_s: float | None, group_id: int | None, also_at: Path | None
) -> None:
    def was_upgraded() -> bool:
        try:
            return digest_of_code(installed) != Path(stockade.__file__).parents[1].name
        except OSError:
            return True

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
    expiring = asyncio.create_task(warden.remains.expire_for_ever())
    await Server(warden, idle_s, was_upgraded).run(group_id, also_at)
    await cancel_and_wait(expiring)
    await clear(warden.ledger)
    sweeper.communicate(b"done\n")
