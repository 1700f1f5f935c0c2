"""`stockade gc`: remove what dead cells left."""

import typer

from stockade.cli._output import CLEAN, FINDING, JsonFlag, print_json
from stockade.client.warden import ask_now
from stockade.report.terminal import printable
from stockade.wire.host import Sweep


def command(as_json: JsonFlag = False) -> None:
    """Destroy whatever cells without an owner left behind, and check that it is gone. Live cells are not touched."""
    result = ask_now(Sweep())
    if as_json:
        print_json(result.as_json())
    elif not result.swept:
        print("Nothing was left behind.")
    else:
        for name, verdict in result.swept.items():
            left = [*(f"{each} survived" for each in verdict.survivors), *verdict.failures]
            print(printable(f"{name}: {'removed' if verdict.verified else 'not verified: ' + '; '.join(left)}"))
    raise typer.Exit(CLEAN if all(verdict.verified for verdict in result.swept.values()) else FINDING)
