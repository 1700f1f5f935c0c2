"""What `check`, `run` and `verdict` share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stockade.cli._output import CLEAN, FINDING, GAP, print_json
from stockade.errors import InputError
from stockade.report.terminal import printable

if TYPE_CHECKING:
    from stockade.programme.plans.verdict import Verdict
    from stockade.programme.plans.vetting import Vetted
    from stockade.spec.cell.cross import Arm

PageFlag = Annotated[Path | None, typer.Option("--html", help="Where to write the page. Default: beside the log.")]
KeyFlag = Annotated[Path | None, typer.Option("--key", help="The evidence.pub of the host that must have sealed it.")]


def remarks_on(vetted: "Vetted") -> dict[str, list[str]]:
    from stockade.programme.plans.routes import PLACES

    routes = [f"{route.name} {PLACES[route.place]}. Accepted: {route.reason}" for route in vetted.routes]
    return {"routes": routes, "notices": vetted.notices, "warnings": vetted.cautions}


def describe(vetted: "Vetted") -> str:
    evaluation = vetted.plan.evaluation
    arms = f", in each of {len(cross.pairs())} arms" if (cross := vetted.plan.cross) else ""
    return (
        f"{evaluation.task} with {evaluation.model}: samples {vetted.samples}, attempts {evaluation.attempts}, "
        f"tokens {evaluation.token_budget:,} each, isolation {vetted.policy.isolation}{arms}"
    )


def remark_lines(remarks: dict[str, list[str]]) -> list[str]:
    return [printable(f"{kind.removesuffix('s')}: {text}") for kind, texts in remarks.items() for text in texts]


def deliver_verdict(
    log_path: Path,
    page: Path | None,
    *,
    as_json: bool,
    annotated: bool,
    evidence: Sequence[Path] = (),
    key: Path | None = None,
) -> "Verdict":
    return _deliver(log_path, page, print_json if as_json else None, annotated, evidence, key)


def deliver_arms(logs: "dict[Arm, Path]", page: Path | None, *, as_json: bool) -> int:
    """A verdict on each arm of a crossed plan, then the arms side by side. Returns the exit status."""
    from stockade.measure.checked_runs import read_checked_runs
    from stockade.measure.read.reading import Options
    from stockade.measure.stats.arms import arm_figures, arm_gaps
    from stockade.report.arms import arm_blocks
    from stockade.report.figures import print_blocks, print_remarks

    documents: list[dict[str, Any]] = []
    statuses = set()
    for arm, log in logs.items():
        if not as_json:
            print(f"\n== {arm.name} ==")
        own_page = page and page.with_stem(f"{page.stem}-{arm.rules}-{arm.walls}")
        statuses.add(status_of(_deliver(log, own_page, documents.append if as_json else None, annotated=True)))
    try:
        figures = arm_figures(read_checked_runs(list(logs.values()), Options()).runs)
        gaps = arm_gaps(figures)
    except InputError as error:
        figures, gaps = {}, [f"The arms are not set side by side: {error.message} Use `stockade report --scorer`."]
    if as_json:
        verdicts = [{"rules": arm.rules, "walls": arm.walls, **each} for arm, each in zip(logs, documents, strict=True)]
        print_json({"version": 1, "verdicts": verdicts, "cross": figures or None, "gaps": gaps})
    else:
        print()
        print_blocks(arm_blocks(figures))
        print_remarks((), gaps)
    return FINDING if FINDING in statuses else GAP if gaps or GAP in statuses else CLEAN


def _deliver(
    log_path: Path,
    page: Path | None,
    take_json: Callable[[dict[str, Any]], None] | None,
    annotated: bool,
    evidence: Sequence[Path] = (),
    key_path: Path | None = None,
) -> "Verdict":
    from stockade.evidence.seal import host_key, pinned_keys, read_public_key
    from stockade.programme.plans.logs import annotate, read_log
    from stockade.programme.plans.verdict import judge
    from stockade.report import verdict as report

    key = read_public_key(key_path) if key_path else None
    log = read_log(log_path)
    verdict = judge(log, evidence, key)
    caveats = report.caveats(verdict, [key] if key else [host_key(), *pinned_keys()])
    page = (page or log_path.with_suffix(".html")).absolute()
    if take_json:
        take_json(report.as_json(verdict) | {"caveats": caveats, "page": str(page)})
    else:
        report.print_verdict(verdict, caveats)
    if annotated:
        annotate(log, verdict)
    report.write_verdict_page(verdict, page, caveats)
    if not take_json:
        print(printable(f"Log: {log_path}"), f"Page: {page.as_uri()}", sep="\n")
    return verdict


def status_of(verdict: "Verdict") -> int:
    return FINDING if verdict.has_finding else GAP if verdict.has_gap else CLEAN
