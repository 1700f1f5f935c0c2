"""Starts a job on this host for a client on another. It has the caller's rights, as if they had logged in."""

import asyncio
import contextlib
import os
import pwd
import sys
from typing import Any

from stockade.cell.waiting import cancel_and_wait
from stockade.engine.framing import CHUNK_BYTES
from stockade.errors import HostError, InputError
from stockade.warden.call import Call
from stockade.warden.warden import Warden
from stockade.wire.jobs import RunJob
from stockade.wire.message import Done

_MAX_JOBS = 256
_CLEAN_UP_S = 120
_running: set[Call] = set()


@RunJob.handler
async def run_job(warden: Warden, call: Call, asked: RunJob) -> Done:
    if len(_running) >= _MAX_JOBS:
        raise InputError(f"This host is already running {_MAX_JOBS} jobs.", "Run fewer samples at once.")
    _running.add(call)
    try:
        argv, pipe = [sys.executable, "-P", "-m", "stockade.cli._job", asked.name], asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=pipe, **_login(warden, call))
        feeding = asyncio.create_task(_feed(process, call))
        try:
            assert process.stdout
            while chunk := await process.stdout.read(CHUNK_BYTES):
                await call.send(chunk)
        finally:
            await cancel_and_wait(feeding)
    finally:
        _running.discard(call)
    if process.returncode:
        raise HostError(f"The job `{asked.name}` ended with status {process.returncode}.", f"See {warden.home.log}.")
    return Done()


async def _feed(process: asyncio.subprocess.Process, call: Call) -> None:
    """The end of its input is what stops a job, so it clears up after itself even if the warden is killed."""
    assert process.stdin
    try:
        with contextlib.suppress(ConnectionError):
            async for chunk in call.body():
                process.stdin.write(chunk)
                await process.stdin.drain()
        process.stdin.close()
        await asyncio.Future()
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), _CLEAN_UP_S)
        except TimeoutError:
            process.kill()


def _login(warden: Warden, call: Call) -> dict[str, Any]:
    uid, socket_group = call.caller.uid, warden.home.socket.stat().st_gid
    name, group, folder = str(uid), socket_group, "/"
    with contextlib.suppress(KeyError):
        name, _, _, group, _, folder, _ = pwd.getpwuid(uid)
    folder = folder if os.path.isdir(folder) else "/"
    variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8", "HOME": folder, "USER": name}
    variables["STOCKADE_HOME"] = str(warden.home.path)
    # The first entry is the warden's copy of its own code, which lacks the user's side.
    if modules := os.environ.get("PYTHONPATH", "").partition(os.pathsep)[2]:
        variables["PYTHONPATH"] = modules
    return {"env": variables, "cwd": folder, "user": uid, "group": group, "extra_groups": [socket_group]}
