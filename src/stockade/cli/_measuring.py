"""The arguments and flags that `report`, `audit` and `select` share."""

import math
from pathlib import Path
from typing import Annotated

import typer

from stockade.errors import InputError
from stockade.measure.runs import Meter

READING = "Reading"

Paths = Annotated[list[Path], typer.Argument(help="Inspect logs, run tables, or folders of them.", show_default=False)]
Budget = Annotated[str | None, typer.Option("--budget", help="Tokens a run may use, such as 100k or 2.5M.")]
Html = Annotated[Path | None, typer.Option("--html", help="Also write one self-contained page.")]
Csv = Annotated[Path | None, typer.Option("--csv", help="Also write a CSV file.")]
MeterFlag = Annotated[
    Meter, typer.Option("--meter", case_sensitive=False, help="Which tokens count.", rich_help_panel=READING)
]
Scorers = Annotated[
    list[str] | None,
    typer.Option("--scorer", help="The scorer, or SCORER.KEY, where a log has several.", rich_help_panel=READING),
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=NAME", help="Name a table's column, or `none`.", rich_help_panel=READING),
]
Cap = Annotated[
    str | None, typer.Option("--cap", help="The token limit of runs that record none.", rich_help_panel=READING)
]
SolvedAt = Annotated[
    float | None,
    typer.Option("--solved-at", help="The lowest score that is a success. Default: 1.", rich_help_panel=READING),
]
Models = Annotated[list[str] | None, typer.Option("--model", help="Only this model.", rich_help_panel=READING)]
Where = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="KEY=VALUE", help="Only samples with this metadata.", rich_help_panel=READING),
]
Evidence = Annotated[
    list[Path] | None,
    typer.Option("--evidence", help="A folder of evidence, if not in $STOCKADE_HOME.", rich_help_panel=READING),
]


def named_columns(given: list[str] | None) -> dict[str, str]:
    if not given:
        return {}
    from stockade.measure.read.columns import COLUMNS

    columns = {}
    for each in given:
        field, _, name = (part.strip() for part in each.partition("="))
        if field.lower() not in COLUMNS or not name:
            raise InputError(f"--column {each!r} is not FIELD=NAME.", f"The fields are: {', '.join(COLUMNS)}.")
        columns[field.lower()] = name
    return columns


def filters(given: list[str] | None) -> dict[str, list[str]]:
    wanted: dict[str, list[str]] = {}
    for each in given or ():
        key, _, value = (part.strip() for part in each.partition("="))
        if not key or not value:
            raise InputError(f"--where {each!r} is not KEY=VALUE.", "Write it as --where category=crypto.")
        wanted.setdefault(key, []).append(value)
    return wanted


def above_zero(number: float | None, flag: str) -> float | None:
    if number is not None and not 0 < number < math.inf:
        raise InputError(f"{flag} {number:g} is not a number above zero.", "Give one, or leave the flag out.")
    return number


def share(text: str, flag: str) -> float:
    """50% and 0.5 are the same. A bare number above one is a percentage."""
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = -1
    number = number / 100 if number > 1 or "%" in text else number
    if not 0 <= number <= 1:
        raise InputError(f"{flag} {text!r} is not a share.", "Write it as 50% or 0.5.")
    return number


def spare_inputs(inputs: list[Path], *outputs: Path | None) -> None:
    """Called once the inputs are read, since a folder's files are not known before."""
    named = [output for output in outputs if output]
    if len({output.resolve() for output in named}) < len(named):
        raise InputError(f"{named[0]} is named for two outputs.", "Give each its own file.")
    for output in named:
        if output.exists() and any(path.samefile(output) for path in inputs):
            raise InputError(f"{output} is one of the inputs, and would be overwritten.", "Name another file.")
