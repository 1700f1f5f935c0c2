"""What the commands that act on live cells share."""

from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

import typer

from stockade.cli._output import print_json
from stockade.report.terminal import console, table
from stockade.wire.cells import CellRow

Names = Annotated[list[str] | None, typer.Argument(metavar="[CELL|RUN]...", help="Ids, from `stockade ps`.")]
AllFlag = Annotated[bool, typer.Option("--all", help="Every cell on this host, whoever started it.")]
ReasonFlag = Annotated[str | None, typer.Option("--reason", help="Why, for the evidence and the run's owner.")]


Row = TypeVar("Row", bound=CellRow)


def show(cells: Sequence[Row], as_json: bool, outcome: Callable[[Row], str], nothing: str) -> None:
    if as_json:
        print_json({"cells": [row.as_json() for row in cells]})
    elif cells:
        rows = ([row.cell, row.run, row.task, row.sample or "", outcome(row)] for row in cells)
        console().print(table(("cell", "run", "task", "sample", "outcome"), rows))
    else:
        print(nothing)
