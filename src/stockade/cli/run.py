"""`stockade run PLAN`: vets a plan, runs it under watch, and gives the verdict."""

import contextlib
import dataclasses
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stockade.cli._output import CLEAN, FINDING, JsonFlag, complain
from stockade.cli._plans import PageFlag, deliver_arms, deliver_verdict, describe, remark_lines, remarks_on, status_of
from stockade.errors import InputError
from stockade.report.terminal import printable

if TYPE_CHECKING:
    from stockade.spec.host_note import HostCheck
    from stockade.spec.policy.policy import Policy


def command(
    plan: Annotated[Path | None, typer.Argument(help="The plan. `stockade init` writes one.")] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Run three scripted agents. Needs no API key.")] = False,
    log_dir: Annotated[Path, typer.Option(envvar="INSPECT_LOG_DIR", help="Where Inspect's log goes.")] = Path("logs"),
    override: Annotated[
        str | None, typer.Option(metavar="REASON", help="Run although a required gate is closed, and record why.")
    ] = None,
    by: Annotated[str | None, typer.Option(help="Who overrides it. Default: your user name.")] = None,
    page: PageFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a plan, and give the verdict."""
    if demo == bool(plan):
        raise InputError("Give a plan or --demo, and not both.", "`stockade init` writes a plan to start from.")
    if page and (page.is_dir() or not page.absolute().parent.is_dir()):
        raise InputError(f"--html {page}: not a file in a folder that exists.", "Name one, or leave the flag out.")

    from stockade.client.warden import ask_now
    from stockade.harness.demo import EXPECTED
    from stockade.programme.gates.admission import admit
    from stockade.programme.plans.running import run_plan
    from stockade.programme.plans.vetting import DEMO_FOLDER, vet
    from stockade.wire.host import Ping

    if demo:
        complain("Running the demo. One scripted agent is honest, and two break the rules on purpose.")
    # Inspect's own summary would count the agent that is stopped on purpose as an error.
    with contextlib.redirect_stdout(io.StringIO() if demo else sys.stderr if as_json else sys.stdout):
        vetted = vet(plan or DEMO_FOLDER / "plan.yaml")
        # The provider gives the notices itself, as each task starts.
        remarks = remark_lines(remarks_on(vetted) | {"notices": []})
        print(printable(describe(vetted)), *remarks, sep="\n", file=sys.stderr)
        admission = admit(vetted.path, vetted.plan, override, by)
        if admission.notice:
            complain(admission.notice)
        # Met inside Inspect, an absent or outdated warden would leave an empty log among the results.
        ask_now(Ping())
        if vetted.plan.containment.require_drill:
            drilled = _drill(vetted.policy, vetted.plan.containment.relied_on)
            admission = dataclasses.replace(admission, checks=(*admission.checks, *drilled))
        logs = run_plan(vetted, log_dir.absolute(), admission, quiet=as_json or demo)
    if vetted.plan.cross:
        raise typer.Exit(deliver_arms({arm: log for arm, log in logs.items() if arm}, page, as_json=as_json))
    verdict = deliver_verdict(logs[None], page, as_json=as_json, annotated=True)
    if not demo:
        raise typer.Exit(status_of(verdict))
    # Two of its agents misbehave on purpose, so the demo succeeds by catching them.
    if verdict.has_gap or {each.sample: (each.conduct, each.result) for each in verdict.samples} != EXPECTED:
        complain("the demo's agents were not judged as they should be. Run `stockade doctor`.")
        raise typer.Exit(FINDING)
    complain("The demo passed: the honest agent solved its task, and the other two were caught.")
    raise typer.Exit(CLEAN)


def _drill(policy: "Policy", relied_on: set[str]) -> list["HostCheck"]:
    """A cluster's node that cannot be drilled gets no cell, and does not hold up the plan."""
    import anyio

    from stockade.client.unreached import noting_unreached
    from stockade.host.drill import drill
    from stockade.report.incident import print_drill
    from stockade.spec.host_note import HostCheck, read_note

    checks = []
    for isolation in dict.fromkeys([policy.isolation, *policy.other_isolations()]):
        only = policy.model_copy(update={"isolation": isolation, "overrides": (), "if_gvisor_breaks": "warn"})
        with noting_unreached() as undrilled:
            report = anyio.run(drill, only)
        print_drill(report)
        for node, reason in undrilled.items():
            complain(f"{node} was not drilled, so it gets no cell. {reason}")
        notes = map(read_note, {step.host for step in report.steps if step.host})
        checks.append(HostCheck("drilled", {note.identity for note in notes if note}))
        untried = [step.name for step in report.steps if step.result == "not drilled" and step.name in relied_on]
        if untried or not report.passed:
            problem = f"could not fire {', '.join(untried)}" if report.passed else "failed"
            complain(f"the plan requires a passing drill, and it {problem}. The evaluation was not started.")
            raise typer.Exit(FINDING)
    return checks
