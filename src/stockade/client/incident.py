"""Responds to an incident. A trigger has often destroyed the cell before anyone comes, so the record is read too."""

import contextlib
from collections.abc import Mapping, Sequence
from os.path import isfile
from pathlib import Path
from typing import Any

import anyio
from pydantic import ValidationError

from stockade.client.kept_evidence import fetch_run
from stockade.client.remote import Remote
from stockade.client.transport import WardenLocation, chosen_warden, remote_at
from stockade.client.warden import ask
from stockade.engine.framing import Message
from stockade.errors import StockadeError
from stockade.evidence.folder import CAPTURES, SEAL, read_events
from stockade.evidence.seal import public_key_path
from stockade.evidence.verify import verify
from stockade.spec.home import Home
from stockade.spec.hosts import kept_home, kept_nodes, named_cluster
from stockade.wire.orders import Contain, Contained, ContainedCell

_TRIES = 20


async def respond(names: Sequence[str], everything: bool, reason: str | None) -> Message:
    """`cells` were alive until now. `ended` are the cells of the named runs that had a signal or a stop earlier."""
    # Another user's evidence cannot be read, and then only the live cells are reported.
    on_record = {
        name: location
        for name in names
        for location in _places()
        if "/" not in name and isfile(_home_of(location).evidence / name / SEAL)
    }
    order, rows = Contain(names=list(names), all=everything, reason=reason, may_be_over=list(on_record)), []
    for location, contained in (await _contain(order)).items():
        if isinstance(location, Remote):  # only now, so that no download holds up the stop
            contained = await _fetched(location, contained, [run for run in on_record if on_record[run] == location])
        rows += contained.cells
    just_now = {row.cell for row in rows}
    cells = [_flattened(row) for row in rows]
    ended: list[Message] = []
    records: dict[str, Message] = {}
    for run, location in on_record.items():
        folder = (home := _home_of(location)).evidence / run
        found = verify(folder, public_key_path(home), run=run)
        records[run] = {"state": found.state, "problem": found.problem}
        unfinished: dict[str | None, Message] = {}
        for event in read_events(folder) if found.state != "broken" else ():
            fields = event.fields
            if event.kind == "cell.start":
                unfinished[event.cell] = {key: fields.get(key) for key in ("task", "sample", "epoch")}
            elif event.kind == "cell.end" and (row := _as_row(fields, unfinished.get(event.cell, {}), folder)):
                unfinished.pop(event.cell, None)
                if event.cell not in just_now and (row.stop or row.signals):
                    ended.append({key: value for key, value in _flattened(row).items() if key != "state"})
        records[run]["cells_without_an_end"] = list(unfinished)
    return {"cells": cells, "ended": ended, "records": records}


def _as_row(end: Message, labels: Message, folder: Path) -> ContainedCell | None:
    """None if another host wrote something else, which is then no end."""
    with contextlib.suppress(ValidationError, TypeError):
        exposure = {"reached": {}} | end.get("exposure", {})  # which 0.1.0 did not count
        ours = {"state": "ended", "evidence": str(folder), "exposure": exposure}
        return ContainedCell.model_validate({"task": "", "sample": None, "epoch": None} | end | labels | ours)
    return None


def _flattened(row: ContainedCell) -> Message:
    own = row.model_dump(mode="json", exclude={"exposure"})
    return own | {key: value for key, value in row.exposure.items() if key not in own}


def _places() -> list[WardenLocation]:
    return [*map(remote_at, kept_nodes(cluster))] if (cluster := named_cluster()) else [chosen_warden()]


def _home_of(location: WardenLocation) -> Home:
    return kept_home(location.name) if isinstance(location, Remote) else location


async def _contain(order: Contain) -> Mapping[Any, Contained]:
    """By each `WardenLocation` that answered."""
    if not (cluster := named_cluster()):
        return {chosen_warden(): await ask(order)}
    from stockade.client.cluster.routing import ask_each

    return await ask_each(order, cluster)


async def _fetched(remote: Remote, contained: Contained, runs: Sequence[str]) -> Contained:
    """With the evidence and the captures on this machine. A row whose copy is not whole names the host's folder."""
    for run in runs:
        with contextlib.suppress(StockadeError):  # the copy that is here already is read all the same
            await fetch_run(remote, run)
    rows = []
    for row in contained.cells:
        where, wanted = (
            f"{remote.name}:{row.evidence}",
            {each["file"] for each in row.exposure["captures"] if "sha256" in each},
        )
        with contextlib.suppress(StockadeError):  # another user's, which anyone may stop and only they may read
            for _ in range(_TRIES):
                folder = await fetch_run(remote, row.run)
                if wanted <= {path.name for path in (folder / CAPTURES).glob("*")}:
                    where = str(folder)
                    break
                await anyio.sleep(0.5)  # a capture is sent once the next seal names it
        rows.append(row.model_copy(update={"evidence": where}))
    return Contained(cells=rows)
