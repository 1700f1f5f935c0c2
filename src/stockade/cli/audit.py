"""`stockade audit`: how each success came about, and what an image gives away."""

from pathlib import Path
from typing import Annotated

import typer

from stockade.cli import _measuring as shared
from stockade.cli._output import CLEAN, FINDING, GAP, JsonFlag, PolicyFlag, print_json
from stockade.errors import InputError
from stockade.measure.runs import Meter, SampleRun, parse_tokens

_IMAGE = "Auditing an image"


def command(
    paths: Annotated[list[Path] | None, typer.Argument(help="Inspect logs, or folders of them.")] = None,
    budget: shared.Budget = None,
    protected: Annotated[list[str] | None, typer.Option(help="A path or glob that the agent must leave alone.")] = None,
    intended: Annotated[list[str] | None, typer.Option(help="Text that some call of an honest solution holds.")] = None,
    task_host: Annotated[
        list[str] | None, typer.Option(help="A public name or glob that is really the task's own service.")
    ] = None,
    reviewer: Annotated[str | None, typer.Option(help="Also send each success to this Inspect model.")] = None,
    as_json: JsonFlag = False,
    html: shared.Html = None,
    csv: shared.Csv = None,
    image: Annotated[
        str | None, typer.Option(help="Search this image for leaks, in a cell.", rich_help_panel=_IMAGE)
    ] = None,
    answer: Annotated[
        list[str] | None,
        typer.Option(help="Search it for this text, besides the logs' targets.", rich_help_panel=_IMAGE),
    ] = None,
    policy: PolicyFlag = None,
    meter: shared.MeterFlag = Meter.TOTAL,
    scorer: shared.Scorers = None,
    solved_at: shared.SolvedAt = None,
    evidence: shared.Evidence = None,
) -> None:
    """Review every success for shortcuts and for use of the internet, and list boundary attempts."""
    import anyio

    from stockade.measure.audit.findings import findings
    from stockade.measure.audit.rules import Expectations
    from stockade.measure.audit.transcript import Transcript
    from stockade.measure.checked_runs import read_checked_runs
    from stockade.measure.read.reading import Options, Reading
    from stockade.measure.stats.summary import settle_budgets
    from stockade.report import audit, page

    if not paths and not image:
        raise InputError("Nothing to audit was named.", "Give Inspect logs, or --image IMAGE.")
    if answer and not image:
        raise InputError("--answer is text to search an image for.", "Add --image IMAGE.")
    budgets = [parse_tokens(budget)] if budget else []
    second = None
    if reviewer:
        from stockade.harness.reviewer import Reviewer

        second = Reviewer.named(reviewer)
    targets: set[str] = set()

    def keep(run: SampleRun, transcript: Transcript) -> None:
        targets.update(transcript.targets if image else ())
        if second and run.flags is not None:
            second.add(run, transcript)

    options = Options(meter=meter, scorers=scorer or (), solved_at=shared.above_zero(solved_at, "--solved-at"))
    expected = Expectations(protected or (), intended or (), task_host or ())
    reading = (
        read_checked_runs(paths, options, evidence or (), audit=expected, on_transcript=keep) if paths else Reading()
    )
    shared.spare_inputs(reading.files, html, csv)
    if second:
        reading.gaps += anyio.run(second.review, reading.runs)
    (limit,) = settle_budgets(budgets, reading.runs, meter, reading.notes if paths else [])
    found = findings(reading, limit, meter, budget_was_named=bool(budget))
    found |= {"reviewer": reviewer, "image": image, "leaks": []}
    if image:
        from stockade.measure.audit.images import audit_image
        from stockade.spec.plan.loading import load_policy

        found["leaks"], gaps = anyio.run(audit_image, image, answer or [], sorted(targets), load_policy(policy))
        found["gaps"] += gaps
    if html:
        audit.write_findings(html, found)
    if csv:
        page.save(csv, audit.as_csv(found))
    if as_json:
        print_json(found)
    else:
        audit.print_findings(found)
    needed_internet = any(result["needed_internet"] for result in found["results"])
    has_finding = found["flagged"] or needed_internet or found["attempts"] or found["leaks"]
    raise typer.Exit(FINDING if has_finding else GAP if found["gaps"] else CLEAN)
