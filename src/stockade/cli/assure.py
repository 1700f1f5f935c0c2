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
from stockade.spec.hosts import ClusterAddress, named_address, narrower_host_kept

if TYPE_CHECKING:
    from stockade.assure.result import Result
    from stockade.assure.target import Target
    from stockade.spec.assurance import Assurance

    Results = dict[str | None, Result]  # by node on a whole cluster, and otherwise one under None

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
    from stockade.assure.probes.catalogue import PROBES
    from stockade.client.known_hosts import refresh_note
    from stockade.programme.gates.records import Receipt, keep_receipt
    from stockade.report import assurance
    from stockade.report.terminal import console, table
    from stockade.spec.assurance import load_assurance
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
    with narrower_host_kept():
        target = _target(isolation, sandbox, policy, image, host_network)
        stated = load_policy(policy) if out and target.policy else None
    if target.policy and os.geteuid() != 0 and not named_address():
        complain("without root, the probes of the network and of the warden's home end as gaps. Use sudo for them.")
    if out:
        assurance.make_folder(out)
        refresh_note()
    scope = stated and policy_scope(stated)
    results = _run(_assured(specification, target, spec, host_network))
    for node, result in results.items():
        called = (name or result.name).strip() + f" on {node}" * bool(node)
        results[node] = result.model_copy(update={"name": called[:200]})
    if as_json:
        described = {node: result.model_dump(mode="json") for node, result in results.items()}
        print_json(described.get(None) or {"nodes": described})
    for node, result in results.items():
        if not as_json:
            assurance.show_result(result)
        if out:
            assurance.make_folder(folder := out / node.rpartition(":")[2] if node else out)
            assurance.save_result(result, folder)
            if scope:
                keep_receipt(Receipt(kind="assurance", scope=scope, result=result.model_dump(mode="json")), folder)
    statuses = set(map(_status, results.values()))
    raise typer.Exit(FINDING if FINDING in statuses else GAP if GAP in statuses else CLEAN)


async def _assured(
    specification: "Assurance", target: "Target", source: Path | None, host_network: Path | None
) -> "Results":
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from stockade.assure.cells import CellTarget
    from stockade.assure.suite import assure, assure_nodes
    from stockade.report.terminal import console

    columns = TextColumn("{task.description:<34}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    errors = console(stderr=True)
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        bar = progress.add_task("", total=None)

        def show(doing: str, done: int, total: int) -> None:
            progress.update(bar, description=doing, completed=done, total=total)

        if isinstance(target, CellTarget) and isinstance(address := named_address(), ClusterAddress):
            results = await assure_nodes(address, specification, target, source, show)
            return {None if address.node else node: result for node, result in results.items()}
        return {None: await assure(specification, target, source=source, host_network=host_network, on_progress=show)}


def _status(result: "Result") -> int:
    from stockade.assure.comparison import standing

    if result.having("breached") or result.fallen_rings() or result.blocked():
        return FINDING
    gaps = result.having("gap") or any(ring.verdict == "gap" for ring in result.rings)
    return (
        GAP if gaps or any(standing(result, each).verdict != "held" for each in result.specification.claims) else CLEAN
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


def _run(work: Coroutine[Any, Any, "Results"]) -> "Results":
    """A signal cancels the run once, and later ones leave its clean-up alone."""

    async def main() -> "Results":
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        complain("Interrupted. The sandboxes, flags and decoys have been removed.")
        raise typer.Exit(_INTERRUPTED) from None
