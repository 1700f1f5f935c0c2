"""`stockade kill`: destroy cells now."""

import typer

from stockade.cli._orders import AllFlag, Names, ReasonFlag, show
from stockade.cli._output import CLEAN, FINDING, JsonFlag
from stockade.client.warden import ask_now
from stockade.wire.orders import Kill


def command(
    names: Names = None, everything: AllFlag = False, reason: ReasonFlag = None, as_json: JsonFlag = False
) -> None:
    """Destroy cells and end their samples. A run that is named, or under --all, starts no more."""
    cells = ask_now(Kill(names=names or [], all=everything, reason=reason)).cells
    show(cells, as_json, lambda row: "destroyed" if row.destroyed else "NOT VERIFIED: run `stockade gc`", "No cells.")
    raise typer.Exit(CLEAN if all(row.destroyed for row in cells) else FINDING)
