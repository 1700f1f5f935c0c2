"""Sends a run's evidence to its owner on another machine, who then has a copy that this host cannot change."""

import asyncio
from pathlib import Path
from typing import Any, BinaryIO

from stockade.engine.framing import CHUNK_BYTES
from stockade.errors import InputError
from stockade.evidence.folder import CAPTURES, EVENTS, SEAL, read_events
from stockade.warden.call import Call
from stockade.warden.supervision.record import OPEN_RECORDS
from stockade.warden.warden import Warden
from stockade.wire.evidence import FollowEvents, OfEvidence, ReadCapture, ReadSeal, SealText
from stockade.wire.message import Done


@FollowEvents.handler
async def follow(warden: Warden, call: Call, asked: FollowEvents) -> Done:
    with _open(warden, call, asked, EVENTS) as file:
        file.seek(asked.offset)
        await _send_rest(file, call)
        while asked.wait and (record := OPEN_RECORDS.get(warden.home.evidence / asked.run)):
            await record.grown.wait()
            await _send_rest(file, call)
    return Done()


@ReadSeal.handler
async def seal(warden: Warden, call: Call, asked: ReadSeal) -> SealText:
    with _open(warden, call, asked, SEAL) as file:
        return SealText(text=file.read().decode(errors="replace"))


@ReadCapture.handler
async def capture(warden: Warden, call: Call, asked: ReadCapture) -> Done:
    with _open(warden, call, asked, Path(CAPTURES, asked.name)) as file:
        await _send_rest(file, call)
    return Done()


def _open(warden: Warden, call: Call, asked: OfEvidence[Any], name: str | Path) -> BinaryIO:
    folder = warden.home.evidence / asked.run
    try:
        if call.caller.may_use(next(read_events(folder)).fields["uid"]):
            return (folder / name).open("rb", buffering=0)
    except (InputError, OSError, StopIteration, KeyError):
        pass
    raise InputError(f"This host holds no {name} of a run {asked.run} of yours.", "Check the run's id and its host.")


async def _send_rest(file: BinaryIO, call: Call) -> None:
    """It does not wait after the read that finds the end, so nothing is written between that and its return."""
    while chunk := file.read(CHUNK_BYTES):
        await call.send(chunk)
        if len(chunk) == CHUNK_BYTES:
            await asyncio.sleep(0)
