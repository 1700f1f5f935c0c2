"""`stockade incident`: respond to one, or rehearse."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import anyio
import typer
from typer.core import TyperGroup

from stockade.cli._orders import AllFlag, Names, ReasonFlag
from stockade.cli._output import CLEAN, FINDING, GAP, JsonFlag, PolicyFlag, print_json
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.document import parse
from stockade.spec.hosts import narrower_host_kept

FORMAT = 1  # of what --json prints, which people keep


class _NamesOrSubcommand(TyperGroup):
    """Takes ids as `kill` does, before or after the flags, unless the first word is a subcommand."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] in self.commands:
            self.params = [each for each in self.params if each.name != "names"]  # or it would take every word
        else:
            ctx.allow_interspersed_args = True
        return super().parse_args(ctx, args)


command = typer.Typer(cls=_NamesOrSubcommand, subcommand_metavar="| drill")


@command.callback(invoke_without_command=True)
def handle(
    context: typer.Context,
    names: Names = None,
    everything: AllFlag = False,
    reason: ReasonFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Isolate cells, revoke their credentials, preserve memory and disk, destroy them, and say whom to contact."""
    from stockade.client.incident import respond
    from stockade.report.incident import print_incident

    if context.invoked_subcommand:
        return
    result = anyio.run(respond, names or [], everything, reason)
    if as_json:
        print_json({"version": FORMAT} | result)
    else:
        print_incident(result)
    records = result["records"].values()
    destroyed = all((row["teardown"] or {}).get("verified") for row in result["cells"] + result["ended"])
    if not destroyed or any(each["state"] == "broken" for each in records):
        raise typer.Exit(FINDING)
    preserved = all(row["captures"] and all("sha256" in each for each in row["captures"]) for row in result["cells"])
    live = {row["run"] for row in result["cells"]}  # not sealed yet, and rightly so
    whole = all(each["state"] == "whole" or run in live for run, each in result["records"].items())
    ended = not any(each["cells_without_an_end"] for each in records)
    raise typer.Exit(CLEAN if preserved and whole and ended else GAP)


@command.command("drill")
def rehearse(
    policy_file: PolicyFlag = None,
    isolation: Annotated[str | None, typer.Option(help="In place of the policy's.")] = None,
    image: Annotated[str, typer.Option(help="It needs bash, coreutils, getent and util-linux.")] = DEFAULT_IMAGE,
    out: Annotated[Path | None, typer.Option(help="A folder for the sealed result, which `gate` reads.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Fire each armed trigger with a harmless action, in fresh cells, and time the response. Exit 1 if one fails."""
    from stockade.client.known_hosts import refresh_note
    from stockade.host.drill import drill
    from stockade.programme.gates.records import Receipt, keep_receipt
    from stockade.report.assurance import make_folder
    from stockade.report.incident import print_drill
    from stockade.spec.plan.loading import load_policy
    from stockade.spec.plan.scope import policy_scope
    from stockade.spec.policy.policy import Policy

    with narrower_host_kept():
        policy, scope = load_policy(policy_file), None
    if out:
        make_folder(out)
        refresh_note()
        scope = policy_scope(policy)
    if isolation:
        chosen = parse(Policy, {"isolation": isolation.strip().lower()}, "--isolation").isolation
        policy = policy.model_copy(update={"isolation": chosen})
    report = anyio.run(drill, policy, image)
    if as_json:
        print_json({"version": FORMAT} | asdict(report))
    else:
        print_drill(report)
    if out and scope:
        keep_receipt(Receipt(kind="drill", scope=scope, result=asdict(report)), out)
    failed = any(step.result == "failed" for step in report.steps)
    raise typer.Exit(CLEAN if report.passed else FINDING if failed else GAP)
