"""`stockade assure`: set each isolation claim beside what was observed."""

import asyncio
import os
import signal
from collections.abc import Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stockade.cli._output import CLEAN, FINDING, GAP, JsonFlag, PolicyFlag, complain, print_json
from stockade.errors import InputError

if TYPE_CHECKING:
    from stockade.assure.result import Result
    from stockade.assure.target import Target

_INTERRUPTED = 130


def command(
    spec: Annotated[Path | None, typer.Argument(help="The specification. Default: every probe.")] = None,
    isolation: Annotated[str | None, typer.Option(help="Test Stockade's nested, vm, gvisor or container.")] = None,
    sandbox: Annotated[str | None, typer.Option(metavar="TYPE[:CONFIG]", help="Test any Inspect provider.")] = None,
    policy: PolicyFlag = None,
    image: Annotated[str | None, typer.Option(help="The image for Stockade's cells.")] = None,
    host_network: Annotated[
        Path | None,
        typer.Option(help="For another provider: the network namespace to link the decoys to while the run lasts."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="What a brief calls this configuration.")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for result.json, its sealed copy and the brief.")] = None,
    list_probes: Annotated[bool, typer.Option("--list", help="List the probes and stop.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show whether the box holds: harmless probes, each with a control."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from stockade.assure.comparison import standing
    from stockade.assure.probes.catalogue import PROBES
    from stockade.assure.suite import assure
    from stockade.client.known_hosts import refresh_note
    from stockade.programme.gates.records import Receipt, keep_receipt
    from stockade.report import assurance
    from stockade.report.terminal import console, table
    from stockade.spec.assurance import load_assurance
    from stockade.spec.hosts import named_address
    from stockade.spec.plan.loading import load_policy
    from stockade.spec.plan.scope import policy_scope

    if list_probes:
        if as_json:
            probes = [{"id": each.id, "category": each.category, "checks": each.checks} for each in PROBES.values()]
            return print_json({"probes": probes})
        return console().print(table(["Probe", "Checks that"], [(each.id, each.checks) for each in PROBES.values()]))
    if name is not None and not 0 < len(name.strip()) <= 200:
        raise InputError("--name must have 1 to 200 characters.")
    specification = load_assurance(spec)
    target = _target(isolation, sandbox, policy, image, host_network)
    if target.policy and os.geteuid() != 0 and not named_address():
        complain("without root, the probes of the network and of the warden's home end as gaps. Use sudo for them.")
    scope = None
    if out:
        assurance.make_folder(out)
        refresh_note()
        scope = policy_scope(load_policy(policy)) if target.policy else None
    columns = TextColumn("{task.description:<34}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    errors = console(stderr=True)
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        bar = progress.add_task("", total=None)

        def show(doing: str, done: int, total: int) -> None:
            progress.update(bar, description=doing, completed=done, total=total)

        result = _run(assure(specification, target, source=spec, host_network=host_network, on_progress=show))
    if name:
        result = result.model_copy(update={"name": name.strip()})
    if as_json:
        print_json(result.model_dump(mode="json"))
    else:
        assurance.show_result(result)
    if out:
        assurance.save_result(result, out)
        if scope:
            keep_receipt(Receipt(kind="assurance", scope=scope, result=result.model_dump(mode="json")), out)
    gaps = result.having("gap") or any(ring.verdict == "gap" for ring in result.rings)
    gaps = gaps or any(standing(result, claim).verdict != "held" for claim in result.specification.claims)
    raise typer.Exit(
        FINDING if result.having("breached") or result.fallen_rings() or result.blocked() else GAP if gaps else CLEAN
    )


def _target(
    isolation: str | None, sandbox: str | None, policy_path: Path | None, image: str | None, host_network: Path | None
) -> "Target":
    from stockade.spec.document import parse
    from stockade.spec.plan.loading import load_policy
    from stockade.spec.policy.policy import Policy

    kind, _, config = ("stockade" if sandbox is None else sandbox).partition(":")
    if kind != "stockade":
        if given := [
            flag for flag, value in (("--isolation", isolation), ("--policy", policy_path), ("--image", image)) if value
        ]:
            raise InputError(
                f"{given[0]} applies to Stockade's own cells, not to --sandbox {kind}.", "Drop one of them."
            )
        from stockade.assure.providers import ProviderTarget
        from stockade.harness.adapter import find_provider

        return ProviderTarget(kind, find_provider(kind), config or None)
    if host_network:
        raise InputError("--host-network is for other providers: Stockade's cells get a private network.", "Drop it.")
    if config and image:
        raise InputError("Both --image and a compose file were given.", "Give one of them.")
    policy = load_policy(policy_path)
    if isolation is not None:
        chosen = parse(Policy, {"isolation": isolation.strip().lower()}, "--isolation").isolation
        policy = policy.model_copy(update={"isolation": chosen})
    from stockade.assure.cells import CellTarget

    return CellTarget(policy, Path(config) if config else image, policy_path)


def _run(work: Coroutine[Any, Any, "Result"]) -> "Result":
    """A signal cancels the run once, and later ones leave its clean-up alone."""

    async def main() -> "Result":
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        complain("Interrupted. The sandboxes, flags and decoys have been removed.")
        raise typer.Exit(_INTERRUPTED) from None
