"""`stockade mirror`: stock packages ahead of a run."""

from pathlib import Path
from typing import Annotated, Any

import anyio
import typer

from stockade.cli._output import FINDING, JsonFlag, complain, print_json
from stockade.client.warden import ask_now
from stockade.errors import InputError
from stockade.inputs.mirror.fill import Order, ScanError, read_manifest, stock_mirror
from stockade.inputs.mirror.python import read_requirements
from stockade.report.terminal import console, printable, table
from stockade.spec.mirror_manifest import Manifest
from stockade.spec.quantities import show_size
from stockade.wire.mirrors import ListMirrors, RemoveMirror, ShowMirror, VerifyMirror

command = typer.Typer(help="Stock the Python and Debian packages that cells may install.")


def _many(help: str, *names: str) -> Any:
    return typer.Option(*names, help=f"{help} Repeat it for more.", show_default=False)


def _show(manifest: Manifest, as_json: bool) -> None:
    if as_json:
        print_json(manifest.model_dump(mode="json"))
        return
    rows = [
        (each.kind, each.name, each.version, show_size(each.size_bytes), each.sha256[:16]) for each in manifest.packages
    ]
    console().print(table(("Kind", "Package", "Version", "Size", "SHA-256"), rows))
    print(f"Passed by: {printable('; '.join(manifest.scanners))}" if manifest.scanners else "Not scanned.")


@command.command()
def stock(
    name: str,
    python: Annotated[list[str] | None, _many("A Python requirement, such as NAME==VERSION.")] = None,
    requirements: Annotated[list[Path] | None, _many("A requirements file.", "--requirements", "-r")] = None,
    python_version: Annotated[list[str] | None, _many("The image's Python. Default: the default image's.")] = None,
    debian: Annotated[list[str] | None, _many("Debian packages, each NAME or NAME=VERSION.")] = None,
    apt_source: Annotated[list[str] | None, _many("A sources.list line. Default: the default image's release.")] = None,
    file: Annotated[list[Path] | None, _many("A wheel, source distribution or .deb that you have.")] = None,
    scanner: Annotated[
        list[str] | None, _many("A command that must exit 0. It may hold {requirements}, {manifest} or {folder}.")
    ] = None,
    again: Annotated[Path | None, typer.Option("--from", help="Fetch exactly what this manifest lists.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Fetch packages and their dependencies, pin and hash them, and make them the whole of the mirror NAME."""
    if again and (python or requirements or debian):
        raise InputError("--from cannot be joined with other packages.", "Give the manifest or the packages.")
    order = Order(
        python=[*(python or []), *(line for path in requirements or [] for line in read_requirements(path))],
        python_versions=python_version or (),
        debian=" ".join(debian or []).replace(",", " ").split(),
        apt_sources=apt_source or (),
        files=file or (),
        scanners=scanner or (),
        again=read_manifest(again) if again else None,
    )
    try:
        manifest = anyio.run(stock_mirror, name, order)
    except ScanError as error:
        complain(error)
        raise typer.Exit(FINDING) from None
    _show(manifest, as_json)
    if not as_json:
        print(f"Grant it to cells with `mirror: {name}` in the policy, or to builds with `build: {{mirror: {name}}}`.")


@command.command()
def show(name: str, as_json: JsonFlag = False) -> None:
    """Show a mirror's manifest."""
    _show(ask_now(ShowMirror(name=name)).manifest, as_json)


@command.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """Show the mirrors."""
    held = ask_now(ListMirrors())
    if as_json:
        print_json(held.as_json())
        return
    rows = [
        (each.name, each.packages, show_size(each.size_bytes), each.stocked, len(each.scanners))
        for each in held.mirrors
    ]
    console().print(
        table(("Mirror", "Packages", "Size", "Stocked", "Scans"), rows) if rows else "No mirror is stocked."
    )
    for problem in held.unreadable:
        print(printable(f"Left out: {problem}"))


@command.command()
def verify(name: str, as_json: JsonFlag = False) -> None:
    """Check every served file against the manifest. Exits 1 if any differs."""
    found = ask_now(VerifyMirror(name=name))
    if as_json:
        print_json(found.as_json())
    else:
        print("\n".join(map(printable, found.problems)) or f"The mirror `{name}` matches its manifest.")
    raise typer.Exit(FINDING if found.problems else 0)


@command.command()
def remove(name: str, as_json: JsonFlag = False) -> None:
    """Remove a mirror."""
    ask_now(RemoveMirror(name=name))
    if as_json:
        print_json({"removed": name})
    else:
        print(f"Removed the mirror `{name}`.")
