"""What every command shares: exit codes, common flags, and JSON and error output."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from stockade.spec.text import printable

CLEAN, FINDING, BAD_INPUT, GAP = 0, 1, 2, 3

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
PolicyFlag = Annotated[Path | None, typer.Option("--policy", help="The policy file. Default: $STOCKADE_POLICY.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def complain(message: object) -> None:
    print(f"stockade: {printable(str(message), lines=True)}", file=sys.stderr)
