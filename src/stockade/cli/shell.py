"""`stockade shell`: a terminal in a live cell, or on the disk that was kept of an ended one."""

import os
from typing import Annotated

import typer

from stockade.cli._commands import ServiceFlag, UserFlag, exit_with

_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"]


def command(
    cell: Annotated[str, typer.Argument(help="A cell's id, from `stockade ps` or `stockade ps --kept`.")],
    words: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]")] = None,
    service: ServiceFlag = None,
    user: UserFlag = None,
) -> None:
    """Open a shell, or run one command, in a live cell or on a kept disk. It is recorded in the evidence."""

    async def work() -> int:
        from stockade.cli._kept import live_or_reopened
        from stockade.cli._streams import attach
        from stockade.wire.cells import Exec

        terminal = os.isatty(0) and os.isatty(1)
        env = [("TERM", "xterm")] if terminal else []
        async with live_or_reopened(cell) as live:
            asked = Exec(cell=live, service=service, user=user, command=words or _SHELL, env=env)
            return await attach(asked, terminal=terminal)

    exit_with(work)
