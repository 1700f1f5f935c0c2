"""`stockade gate PLAN`: a sealed decision on each phase of a programme."""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stockade.cli import _measuring as shared
from stockade.cli._output import CLEAN, FINDING, GAP, JsonFlag, complain, print_json
from stockade.cli._plans import KeyFlag
from stockade.errors import InputError
from stockade.report.terminal import printable

if TYPE_CHECKING:
    from stockade.measure.read.reading import Options
    from stockade.programme.gates.overview import Overview
    from stockade.programme.gates.records import Decision
    from stockade.programme.gates.status import PhaseStatus
    from stockade.spec.plan.plan import Plan


def command(
    plan_path: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan.", show_default=False)],
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RESULTS]...", help="Logs and sealed results, or folders of them. Default: logs."),
    ] = None,
    phase: Annotated[
        list[str] | None, typer.Option(help="Only stack, boundary, audit, retest or monitor. Repeatable.")
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Decide nothing: say whether each record is whole and still current.")
    ] = False,
    key_path: KeyFlag = None,
    page: Annotated[
        Path | None, typer.Option("--html", help="Where to write the page. Default: gate.html among the records.")
    ] = None,
    as_json: JsonFlag = False,
    scorer: shared.Scorers = None,
    solved_at: shared.SolvedAt = None,
    evidence: shared.Evidence = None,
) -> None:
    """Decide each phase from a plan's results: pass, fail or evidence gap. Seal the records, and write one page."""
    from stockade.client.known_hosts import refresh_note
    from stockade.evidence.seal import read_public_key
    from stockade.measure.read.reading import Options
    from stockade.programme.gates.archive import PAGE
    from stockade.programme.gates.overview import overview_of
    from stockade.programme.gates.records import folder_of
    from stockade.report.gate import conclusion, gate_page
    from stockade.report.page import save
    from stockade.spec.plan.gates import PHASES
    from stockade.spec.plan.loading import adopt_plan

    wanted = {name.strip().lower() for name in phase or PHASES}
    if unknown := wanted - {*PHASES}:
        raise InputError(f"--phase {min(unknown)}: no such phase.", f"Choose from: {', '.join(PHASES)}.")
    if verify and (paths or scorer or solved_at or evidence):
        raise InputError("--verify reads the records, and no results.", "Give it the plan alone.")
    if key_path and not verify:
        raise InputError("--key checks another host's records, and only that host can decide.", "Add --verify.")
    if page and (page.is_dir() or not page.absolute().parent.is_dir()):
        raise InputError(f"--html {page}: not a file in a folder that exists.", "Name one, or leave the flag out.")
    options = Options(scorers=scorer or (), solved_at=shared.above_zero(solved_at, "--solved-at"))
    plan = adopt_plan(plan_path)
    if not key_path:  # an auditor has no way to the host
        refresh_note()
    overview = overview_of(plan_path, plan, read_public_key(key_path) if key_path else None)
    statuses = before = [each for each in overview.statuses if each.phase in wanted]
    left_out: dict[str, str] = {}
    if not verify:
        decisions, left_out = _decide(plan_path, plan, before, paths or [], evidence or [], options)
        overview, page = overview_of(plan_path, plan), page or folder_of(plan_path) / PAGE
        sealed = [each for each in overview.statuses if each.phase in wanted]
        statuses = [replace(each, decision=decision) for each, decision in zip(sealed, decisions, strict=True)]
    edited = [each.phase for each in before if each.state == "edited"]
    if page:
        save(page := page.absolute(), gate_page(overview))
    if as_json:
        gates = [_entry(each, plan, plan_path) for each in statuses]
        print_json(
            {"version": 1, "plan": plan.name, "gates": gates, "edited": edited, "left_out": left_out}
            | {"conclusion": str(conclusion(overview)), "page": page and str(page), **_weighed(overview)}
        )
    else:
        lines = [str(conclusion(overview)), "", *_phase_lines(statuses, plan, checks=not verify)]
        lines += [f"Left out: {name}: {reason}." for name, reason in left_out.items()]
        lines += [*_weighed_lines(overview), f"Records: {folder_of(plan_path)}"]
        print(*map(printable, lines + ([f"Page: {page.as_uri()}"] if page else [])), sep="\n")
    failed = any(each.decision and each.decision.outcome == "fail" for each in statuses)
    failed |= any(each.state == "edited" for each in overview.overrides)
    passed = all(each.state == "pass" for each in statuses) and all(each.signed for each in overview.signers)
    raise typer.Exit(FINDING if failed or edited else CLEAN if passed else GAP)


def _decide(
    plan_path: Path,
    plan: "Plan",
    before: list["PhaseStatus"],
    paths: list[Path],
    evidence: list[Path],
    options: "Options",
) -> tuple[list["Decision"], dict[str, str]]:
    """The new decision on each phase of `before`, and the files that were left out."""
    from stockade.programme.gates.case import Case
    from stockade.programme.gates.deciding import decide, record
    from stockade.programme.gates.results import gather
    from stockade.spec.plan.scope import scope_of

    usual, scope = Path(os.environ.get("INSPECT_LOG_DIR") or "logs"), scope_of(plan, plan_path.parent)
    results = gather(paths or [usual] * usual.is_dir(), evidence)
    folder = next((path for path in paths if path.is_dir()), usual)
    decisions = [decide(Case(plan_path, plan, scope, results, folder, options), each.phase) for each in before]
    for each in (each for each in before if each.state in ("edited", "unverified")):
        complain(f"the earlier record of {each.phase} is {each.state}, and is now in `earlier`: {each.detail}.")
    problems = [record(decision, plan_path) for decision in decisions]
    if problem := next(filter(None, problems), None):
        complain(f"the records are not sealed, so `run` will not accept them. {problem}")
    return decisions, {str(path): reason for path, reason in results.foreign.items()}


def _entry(each: "PhaseStatus", plan: "Plan", plan_path: Path) -> dict[str, object]:
    from stockade.programme.gates.records import decision_path

    keys = ("outcome", "owner", "reviewer", "checks", "inputs")
    decided = each.decision.model_dump(mode="json") if each.decision else {}
    return {
        "phase": each.phase,
        "state": each.state,
        "detail": each.detail,
        "required": each.phase in plan.gates.require,
        **{key: decided.get(key) for key in keys},
        "record": None if each.state == "missing" else str(decision_path(plan_path, each.phase)),
        "digest": each.digest,
    }


def _weighed(overview: "Overview") -> dict[str, object]:
    advisories = overview.advisories
    return {
        "advisories": advisories and [each.model_dump(include={"id", "status", "observed"}) for each in advisories],
        "residual_risk": overview.plan.containment.residual_risk,
        "overrides": [asdict(each) for each in overview.overrides],
        "signers": [asdict(each) for each in overview.signers],
    }


def _phase_lines(statuses: list["PhaseStatus"], plan: "Plan", *, checks: bool) -> Iterator[str]:
    from stockade.report.gate import word_for

    for each in statuses:
        head = f"{each.phase}{' (required)' * (each.phase in plan.gates.require)}: {word_for(each.state)}"
        if not checks or not each.decision:
            yield f"{head}: {each.detail}"
            continue
        yield head
        for check in each.decision.checks:
            yield from (f"  {check.outcome:<5} {check.claim}", f"        {check.observed}")
            yield from [f"        $ {check.command}"] if check.command else []
        yield ""
    for owner, reviewer in dict.fromkeys(
        (one.decision.owner, one.decision.reviewer) for one in statuses if one.decision
    ):
        yield f"Owner: {owner}. Independent reviewer: {reviewer or 'none'}."


def _weighed_lines(overview: "Overview") -> Iterator[str]:
    yield from (f"Advisory {each.id}: {each.observed}" for each in overview.advisories or ())
    yield from (f"Residual risk: {risk}" for risk in overview.plan.containment.residual_risk)
    for each in overview.overrides:
        if each.state == "whole":
            yield f"Override of {', '.join(each.gates)} by {each.by}: {each.reason}"
        else:
            yield f"Override {each.record}: {each.state}: {each.problem}."
    yield from (f"Signer {each.name}: {each.detail}." for each in overview.signers)
