"""`stockade hosts`: the other hosts that this user has met, their keys, and which are out of use."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import anyio
import typer

from stockade.cli._output import CLEAN, FINDING, GAP, JsonFlag, print_json
from stockade.errors import InputError
from stockade.report.terminal import console, printable, table
from stockade.spec.hosts import FORMS, HOST_VARIABLE, ClusterAddress, address_from, named_address
from stockade.spec.quantities import show_size

if TYPE_CHECKING:
    from stockade.client.survey import HostRow

command = typer.Typer(no_args_is_help=False)
Address = Annotated[str | None, typer.Argument(metavar="[HOST]", help="As in STOCKADE_HOST, which is the default.")]
_COLUMNS = ("Host", "State", "Stockade", "Isolations", "Cells", "Load", "Memory reserved", "Pinned key")


@command.callback(invoke_without_command=True)
def list_hosts(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List other hosts, with their versions, isolations, load and keys. Exit 1 if one is out of use, 3 if unreached."""
    from stockade.client.survey import survey

    if context.invoked_subcommand:
        return
    rows = anyio.run(survey)
    if as_json:
        print_json({"version": 1, "hosts": [row.model_dump(mode="json") for row in rows]})
    elif rows:
        console().print(table(_COLUMNS, map(_cells, rows)))
        for row in (row for row in rows if row.detail):
            print(printable(f"{row.host}: {row.detail}"))
    else:
        print(f"No other host is known. Set {HOST_VARIABLE} to {FORMS}.")
    states = {row.state for row in rows}
    raise typer.Exit(FINDING if states & {"out of use", "key changed"} else GAP if "unreached" in states else CLEAN)


def _cells(row: "HostRow") -> list[object]:
    use: list[object] = ["-"] * 5
    if row.release:
        memory = f"{show_size(row.reserved_bytes or 0)} of {show_size(row.memory_bytes or 0)}"
        cells = f"{row.cells}" + f" (+{row.queued} queued)" * bool(row.queued)
        use = [row.release, ", ".join(row.isolations), cells, f"{row.load:.1f} of {row.processors}", memory]
    return [row.host, row.state, *use, row.key or "none"]


@command.command()
def pin(
    host: Address = None,
    key: Annotated[Path | None, typer.Option(help="Its evidence.pub. Default: the key that it shows now.")] = None,
) -> None:
    """Trust one key for a host's evidence. What an earlier key of that host signed is no longer trusted."""
    from stockade.client.known_hosts import KnownHost
    from stockade.client.transport import remote_at
    from stockade.client.warden import ask
    from stockade.evidence.seal import read_public_key
    from stockade.wire.host import DescribeHost

    if not (address := address_from(host, "HOST") if host else named_address()):
        raise InputError("No host was named.", f"Give one, as {FORMS}.")
    remote = remote_at(address)
    chosen = read_public_key(key) if key else anyio.run(lambda: ask(DescribeHost(), home=remote)).key
    KnownHost(remote.name).pin(chosen)
    print(f"{remote.name} is pinned to the key {chosen}.")


@command.command()
def clear(host: Address = None) -> None:
    """Put a host back in use after a breach or an unverified teardown. With none named, root clears this machine."""
    from stockade.client.known_hosts import KnownHost
    from stockade.client.remote import Remote
    from stockade.client.transport import chosen_warden, remote_at
    from stockade.client.warden import ask
    from stockade.wire.host import ClearHost

    address = address_from(host, "HOST") if host else named_address()
    location = remote_at(address) if address else chosen_warden()
    try:
        anyio.run(lambda: ask(ClearHost(), home=location))
    except InputError:
        if not isinstance(address, ClusterAddress):
            raise
        anyio.run(lambda: ask(ClearHost(), home=remote_at(address.for_root())))  # which only an operator may
    if isinstance(location, Remote):
        KnownHost(location.name).clear()
    print(f"{location.name if isinstance(location, Remote) else 'This host'} is in use.")
