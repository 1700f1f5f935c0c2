"""`stockade doctor`: what this host can run, and how to fix what it cannot."""

import dataclasses
from typing import Annotated

import anyio
import typer

from stockade.cli._output import CLEAN, FINDING, JsonFlag, print_json
from stockade.errors import as_typed
from stockade.report.terminal import console, printable, table


def command(
    tools: Annotated[
        bool, typer.Option("--tools", help="First make an image with the real gdb, nmap and so on (a few minutes).")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Build an image, run a cell under each isolation, and try the tools that gVisor can break. Exits 1 on a fault."""
    from stockade.host.compatibility import table as compatibility
    from stockade.host.doctor import examine_host

    found = anyio.run(examine_host)
    host, isolations, auto = found.host, found.isolations, found.auto
    working = [check.name for check in isolations if check.ok]
    rows = []
    if {"gvisor", "container"} <= set(working):
        if tools:
            anyio.run(compatibility.make_tools_image)
        rows = anyio.run(compatibility.try_tools)
    if as_json:
        listed = {
            name: [dataclasses.asdict(check) for check in checks]
            for name, checks in (("host", host), ("isolations", isolations))
        }
        print_json(listed | {"ok": found.is_sound, "auto": auto, "tools": [row.describe() for row in rows]})
    else:
        for title, checks in (("Host", host), ("Isolation", isolations)):
            lines = [[c.name, "yes" if c.ok else "NO", f"{c.detail} {as_typed(c.fix or '')}".strip()] for c in checks]
            console().print(table((title, "Works", "Detail"), lines) if lines else "")
        if rows:
            lines = [[row.tool, row.tried, row.verdict, "" if row.gvisor.works else row.gvisor.detail] for row in rows]
            console().print(table(("Under gVisor", "Tried", "Verdict", "Detail"), lines))
        console().print(
            printable(f"`auto` runs as `{auto}` here.") if found.is_sound else "This host needs the above mended."
        )
    raise typer.Exit(CLEAN if found.is_sound else FINDING)
