"""`stockade evidence`: read and check the record."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from stockade.cli import _bundles
from stockade.cli._output import CLEAN, FINDING, GAP, JsonFlag, print_json
from stockade.errors import InputError
from stockade.evidence.events import FORMAT, KINDS, Event
from stockade.evidence.folder import SEAL, find_run, read_events
from stockade.evidence.seal import host_key, pinned_keys, public_key_path, read_public_key, read_seal
from stockade.evidence.verify import verify
from stockade.report.terminal import console, printable, table
from stockade.spec.home import Home
from stockade.spec.hosts import evidence_homes
from stockade.spec.policy.drafting import draft_allow_list
from stockade.spec.versions import NewerFormatError

_STATUS = {"whole": CLEAN, "broken": FINDING, "unsealed": GAP}

command = typer.Typer(help="Read and check what the warden recorded.")

Run = Annotated[str, typer.Argument(metavar="PATH", help="A run's folder, or its id.")]


def _time(time_ns: int) -> str:
    return datetime.fromtimestamp(time_ns / 1e9, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


@command.command("list")
def list_runs(as_json: JsonFlag = False) -> None:
    """List this host's runs and the copies of other hosts', oldest first. Only `verify` checks their events."""
    home = Home.from_environment()
    rows: list[dict[str, object]] = []
    for folder in (folder for each in evidence_homes() for folder in each.evidence.glob("*/")):
        row: dict[str, object] = {
            "run": folder.name,
            "started": "",
            "events": None,
            "state": "damaged",
            "folder": str(folder),
        }
        try:
            seal = read_seal(folder / SEAL)
        except PermissionError:
            continue  # another user's
        except NewerFormatError:
            rows.append(row | {"state": "newer"})
        except (OSError, ValueError, InputError):
            rows.append(row)
        else:
            state = "damaged" if seal.run != folder.name else "sealed" if seal.sealed else "open"
            rows.append(row | {"started": _time(seal.started_ns), "events": seal.events, "state": state})
    rows.sort(key=lambda row: str(row["started"]))
    if as_json:
        print_json({"runs": rows})
    elif rows:
        columns = ("run", "started", "events", "state")
        console().print(table(columns, ([row[key] or "" for key in columns] for row in rows)))
    else:
        print(printable(f"No runs that you can read are in {home.evidence}."))


@command.command()
def show(
    run: Run,
    cell: Annotated[str | None, typer.Option(help="Only this cell's events.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help="Only this kind or family, such as `net`. Repeatable.")] = None,
    draft: Annotated[bool, typer.Option("--draft-allow-list", help="Draft policy entries from the denials.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a run's events, one a line."""
    kinds = set()
    for wanted in kind or ():
        if not (named := {name for name in KINDS if f"{name}.".startswith(f"{wanted.strip().lower()}.")}):
            raise InputError(f"No kind of event is called `{wanted}`.", f"Choose from: {', '.join(KINDS)}.")
        kinds |= named
    events = read_events(find_run(run, Home.from_environment()))
    chosen = (event for event in events if cell in (None, event.cell) and (not kinds or event.kind in kinds))
    if draft:
        text = draft_allow_list((event.kind, event.fields) for event in chosen)
        if as_json:
            print_json({"draft": text})
        else:
            print(text or "# Nothing was refused for want of an entry.\n", end="")
    elif as_json:
        _print_as_json(chosen)
    else:
        for event in chosen:
            print(printable(_line(event)))


def _print_as_json(events: Iterable[Event]) -> None:
    """One at a time, since a record can be larger than memory."""
    before = opening = '{"events": [\n'
    for event in events:
        print(before + json.dumps({"v": FORMAT} | asdict(event)), end="")
        before = ",\n"
    print('{"events": []}' if before == opening else "\n]}")


def _line(event: Event) -> str:
    fields = " ".join(f"{key}={json.dumps(value)}" for key, value in event.fields.items() if value is not None)
    return f"{event.seq:>6} {_time(event.time_ns)} {event.cell or '-'} {event.ring:<9} {event.kind:<16} {fields}"


@command.command("verify")
def verify_run(
    run: Annotated[str, typer.Argument(metavar="PATH", help="A run's folder or id, a sealed record, or a bundle.")],
    key: Annotated[Path | None, typer.Option(help="The evidence.pub of the host that must have signed.")] = None,
    head: Annotated[str | None, typer.Option(help="A hash from an Inspect log that must be in the chain.")] = None,
    signers: Annotated[
        Path | None, typer.Option(help="For a bundle: an OpenSSH allowed-signers file of those whom you trust.")
    ] = None,
    authority: Annotated[
        Path | None, typer.Option(help="For a bundle: the root certificate of the authority that timestamped it.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Exit 0 if the record is whole, 1 if it was changed in any way, 3 if it is unsealed or a part is missing."""
    home, path = Home.from_environment(), Path(run)
    if path.suffix.lower() == ".zip" or (os.path.isfile(path) and zipfile.is_zipfile(path) and path.suffix != ".eval"):
        if head:
            raise InputError("--head is for one run's folder.", "Leave it out: a bundle's logs hold the heads.")
        _bundles.verify(path, key, signers, authority, as_json)
    if signers or authority:
        raise InputError(f"{run}: --signers and --authority are for a bundle.", "Leave them out, or give a bundle.")
    if path.suffix.lower() == ".json" and path.name != SEAL and path.is_file():
        _verify_record(path, key, as_json)
    folder = find_run(run, home)
    above = (folder.parent.resolve(), folder.resolve().parent)
    listed = next((each for each in evidence_homes() if each.evidence.resolve() in above), None)
    own = public_key_path(listed or home)
    if not key and listed and own.exists():
        key = own
    found = verify(folder, key, head and head.strip().lower(), folder.absolute().name if listed else None)
    known = key is not None
    with contextlib.suppress(InputError):
        known = known or found.key in pinned_keys() or found.key == read_public_key(own)
    if as_json:
        print_json(asdict(found) | {"key_known": known})
    elif found.state == "whole":
        print(printable(f"Whole: run {found.run}, {found.events} events, head {found.head}."))
        if not known:
            _doubt(found.key)
    else:
        print(printable(f"{found.state.capitalize()}: {found.problem}"))
    raise typer.Exit(_STATUS[found.state])


def _verify_record(path: Path, key: Path | None, as_json: bool) -> NoReturn:
    """A gate's decision, an override, or the sealed result of assurance or a drill."""
    from stockade.programme.gates.records import open_record

    opened = open_record(path, read_public_key(key) if key else None)
    signer = opened.stamp.key if opened.stamp else None
    known = key is not None or signer == host_key()
    if as_json:
        print_json({"state": opened.state, "problem": opened.problem, "key": signer, "key_known": known})
    elif stamp := opened.stamp:
        print(printable(f"Whole: sealed at {stamp.time} on {stamp.host}, for uid {stamp.uid}."))
        if not known:
            _doubt(signer)
    else:
        print(printable(f"{opened.state.capitalize()}: {opened.problem}."))
    raise typer.Exit(_STATUS[opened.state])


def _doubt(key: str | None) -> None:
    print(f"Signed by the key {key}, which could be anyone's. Check it with --key evidence.pub.")


command.command()(_bundles.bundle)
command.command()(_bundles.sign)


@command.command()
def fetch(run: Annotated[str, typer.Argument(help="A run's id.")]) -> None:
    """Copy what this machine lacks of a run from STOCKADE_HOST, as after a lost link. Exit 3 if it is not sealed."""
    import anyio

    from stockade.client.kept_evidence import fetch_run
    from stockade.client.remote import Remote
    from stockade.client.transport import chosen_warden, remote_at
    from stockade.spec.hosts import kept_nodes, named_cluster

    nodes = kept_nodes(cluster) if (cluster := named_cluster()) else {}
    node = next((node for node, home in nodes.items() if (home.evidence / Path(run).name).is_dir()), None)
    if not isinstance(remote := remote_at(node) if node else chosen_warden(), Remote):
        raise InputError("No other host is named.", "Set STOCKADE_HOST to the one that ran it.")
    verify_run(str(anyio.run(fetch_run, remote, run)))


@command.command()
def send(as_json: JsonFlag = False) -> None:
    """Deliver what finished runs still owe to a collector or a webhook. Exit 3 if some is still owed."""
    from stockade.client.warden import ask_now
    from stockade.wire.orders import SendOwed

    result = ask_now(SendOwed())
    rows = result.deliveries
    if as_json:
        print_json(result.as_json())
    elif rows:
        states = ([row.run, row.to, "delivered" if row.delivered else f"owed: {row.error}"] for row in rows)
        console().print(table(("run", "to", "state"), states))
    else:
        print("Nothing is owed.")
    raise typer.Exit(CLEAN if all(row.delivered for row in rows) else GAP)
