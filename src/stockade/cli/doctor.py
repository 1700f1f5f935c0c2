"""`stockade doctor`: what this host can run, and how to fix what it cannot."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import anyio
import typer

from stockade.cli._output import CLEAN, FINDING, JsonFlag, complain, print_json
from stockade.errors import as_typed
from stockade.report.terminal import console, printable, table
from stockade.spec.hosts import named_cluster

if TYPE_CHECKING:
    from stockade.host.doctor import Findings


def command(
    tools: Annotated[
        bool, typer.Option("--tools", help="First make an image with the real gdb, nmap and so on (a few minutes).")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Build an image, run a cell under each isolation, and try the tools that gVisor can break. Exits 1 on a fault."""
    from stockade.host.doctor import examine_host, examine_remote

    if cluster := named_cluster():
        from stockade.client.cluster.each_node import on_each_node

        nodes = anyio.run(on_each_node, cluster, lambda node: examine_remote(node, tools))
        if as_json:
            print_json({"nodes": {name: _described(found) for name, found in nodes.items()}})
        for name, found in () if as_json else nodes.items():
            console().rule(name)
            _show(found)
        if unsound := [name for name, found in nodes.items() if not found.is_sound]:
            complain(f"These nodes need mending: {', '.join(unsound)}.")
        raise typer.Exit(FINDING if unsound else CLEAN)
    found = anyio.run(examine_host, tools)
    print_json(_described(found)) if as_json else _show(found)
    raise typer.Exit(CLEAN if found.is_sound else FINDING)


def _described(found: "Findings") -> dict[str, object]:
    return {
        "host": list(map(dataclasses.asdict, found.host)),
        "isolations": list(map(dataclasses.asdict, found.isolations)),
        "ok": found.is_sound,
        "auto": found.auto,
        "tools": [row.describe() for row in found.tools],
    }


def _show(found: "Findings") -> None:
    for title, checks in (("Host", found.host), ("Isolation", found.isolations)):
        lines = [[c.name, "yes" if c.ok else "NO", f"{c.detail} {as_typed(c.fix or '')}".strip()] for c in checks]
        console().print(table((title, "Works", "Detail"), lines) if lines else "")
    if lines := [
        [row.tool, row.tried, row.verdict, "" if row.gvisor.works else row.gvisor.detail] for row in found.tools
    ]:
        console().print(table(("Under gVisor", "Tried", "Verdict", "Detail"), lines))
    console().print(
        printable(f"`auto` runs as `{found.auto}` here.") if found.is_sound else "This host needs the above mended."
    )
