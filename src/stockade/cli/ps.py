"""`stockade ps`: the live cells, or the disks that were kept of ended ones."""

import datetime
from typing import Annotated

import typer

from stockade.cli._output import JsonFlag, print_json
from stockade.client.warden import ask_now
from stockade.report.terminal import console, table
from stockade.spec.quantities import show_size
from stockade.wire.cells import ListCells
from stockade.wire.kept import ListKept

_COLUMNS = ("Cell", "Task", "Sample", "Epoch", "Isolation", "State", "Age", "Memory", "CPU", "Disk")


def command(
    kept: Annotated[bool, typer.Option("--kept", help="List your kept disks instead.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List live cells, with their task, sample, epoch and use."""
    if kept:
        _list_kept(as_json)
        return
    listing = ask_now(ListCells())
    if as_json:
        print_json(listing.as_json())
        return
    rows = [
        [
            *("-" if each is None else each for each in (cell.cell, cell.task, cell.sample, cell.epoch)),
            cell.isolation,
            cell.state,
            datetime.timedelta(seconds=round(cell.age_seconds)),
            show_size(cell.memory_bytes),
            f"{cell.cpu_seconds:.1f} s",
            show_size(cell.disk_bytes),
        ]
        for cell in listing.cells
    ]
    console().print(table(_COLUMNS, rows) if rows else "No cells.")
    if listing.queued:
        console().print(f"{listing.queued} more are waiting for memory.")


def _list_kept(as_json: bool) -> None:
    listing = ask_now(ListKept())
    if as_json:
        print_json(listing.as_json())
        return
    rows = [
        [
            *("-" if each is None else each for each in (disk.cell, disk.task, disk.sample, disk.epoch)),
            disk.isolation,
            show_size(disk.disk_bytes),
            disk.expires,
        ]
        for disk in listing.kept
    ]
    console().print(table((*_COLUMNS[:5], "Disk", "Expires"), rows) if rows else "No kept disks.")
