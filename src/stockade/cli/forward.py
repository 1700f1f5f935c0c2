"""`stockade forward`: one port of a live cell, on this machine's loopback."""

import re
from typing import Annotated

import anyio
import typer

from stockade.cli._output import complain
from stockade.client.forwarding import forward
from stockade.errors import InputError


def command(
    cell: Annotated[str, typer.Argument(help="A cell's id, from `stockade ps`.")],
    target: Annotated[str, typer.Argument(metavar="SERVICE:PORT")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. Default: a free one.")] = 0,
) -> None:
    """Reach a service's TCP port from 127.0.0.1, until the cell ends. Each connection is recorded in the evidence."""
    named = re.fullmatch(r"([^:]+):([0-9]{1,5})", target)
    if not named or not 0 < int(named[2]) < 65536:
        raise InputError(f"`{target}` is not a service and a port from 1 to 65535.", "Write it as in `victim:80`.")

    def listening(address: str) -> None:
        complain(
            "What this port serves is the cell's, and your browser is outside it: a page's scripts can reach whatever "
            "the browser can. Use a profile that is logged in nowhere."
        )
        print(f"Forwarding {address} to {target}.", flush=True)

    anyio.run(forward, cell, named[1], int(named[2]), port, listening, complain)
    complain(f"Cell {cell} has ended.")
