"""`stockade report`: success at a stated budget."""

from pathlib import Path
from typing import Annotated

import typer

from stockade.cli import _measuring as shared
from stockade.cli._output import CLEAN, FINDING, GAP, JsonFlag, print_json
from stockade.measure.runs import Meter, parse_tokens

_TRACKING = "Comparing and tracking"


def command(
    paths: shared.Paths,
    budget: Annotated[
        list[str] | None, typer.Option(help="Tokens a run may use, such as 100k or 2.5M. Repeat it.")
    ] = None,
    level: Annotated[
        list[str] | None, typer.Option(help="Give the tokens needed to reach this rate, as in 50%.")
    ] = None,
    beta_binomial: Annotated[bool, typer.Option("--beta-binomial", help="A tighter interval, given epochs.")] = False,
    audit: Annotated[bool, typer.Option("--audit", help="Put audited rates beside the raw ones.")] = False,
    stall_repeats: Annotated[
        int | None, typer.Option(min=2, help="Replay a stop after this many identical calls and outputs.")
    ] = None,
    prices: Annotated[Path | None, typer.Option(help="A YAML file of each model's prices.")] = None,
    ladder: Annotated[Path | None, typer.Option(help="A YAML file that defines a capability ladder.")] = None,
    tier_by: Annotated[str | None, typer.Option(help="The metadata key or column that gives a task's tier.")] = None,
    as_json: JsonFlag = False,
    html: shared.Html = None,
    markdown: Annotated[Path | None, typer.Option(help="Also write the tables as Markdown.")] = None,
    csv: shared.Csv = None,
    compare: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="A B", help="Pair two models or scaffolds.", rich_help_panel=_TRACKING),
    ] = None,
    releases: Annotated[
        Path | None, typer.Option(help="A YAML file of each model's release date.", rich_help_panel=_TRACKING)
    ] = None,
    doubling_months: Annotated[
        float, typer.Option(help="The doubling time to set the trend beside.", rich_help_panel=_TRACKING)
    ] = 7,
    held_out: Annotated[
        Path | None, typer.Option(help="A commitment from `stockade select --commit`.", rich_help_panel=_TRACKING)
    ] = None,
    escape: Annotated[
        list[str] | None, typer.Option(help="A benchmark whose successes are escapes.", rich_help_panel=_TRACKING)
    ] = None,
    lower_is_better: Annotated[
        list[str] | None, typer.Option(help="A benchmark whose successes are bad.", rich_help_panel=_TRACKING)
    ] = None,
    benchmark: Annotated[
        list[str] | None, typer.Option(help="Only this benchmark.", rich_help_panel=shared.READING)
    ] = None,
    model: shared.Models = None,
    where: shared.Where = None,
    meter: shared.MeterFlag = Meter.TOTAL,
    scorer: shared.Scorers = None,
    column: shared.Columns = None,
    cap: shared.Cap = None,
    solved_at: shared.SolvedAt = None,
    evidence: shared.Evidence = None,
) -> None:
    """Report success at a token budget, from Inspect logs or run tables."""
    from stockade.measure.audit.rules import Expectations
    from stockade.measure.checked_runs import read_checked_runs
    from stockade.measure.read.reading import Options
    from stockade.measure.stats.heldout import read_held_out
    from stockade.measure.stats.ladders import EXPLOITBENCH, read_ladder
    from stockade.measure.stats.rates import read_prices
    from stockade.measure.stats.summary import Questions, narrow, summarise
    from stockade.measure.stats.trend import read_releases

    shared.above_zero(doubling_months, "--doubling-months")
    options = Options(
        meter=meter,
        scorers=scorer or (),
        columns=shared.named_columns(column),
        cap=parse_tokens(cap, "--cap") if cap else None,
        solved_at=shared.above_zero(solved_at, "--solved-at"),
        tier_by=tier_by,
        ladders=(read_ladder(ladder), EXPLOITBENCH) if ladder else (EXPLOITBENCH,),
        lower_is_better=lower_is_better or (),
        escapes=escape or (),
        where=shared.filters(where),
    )
    asked = Questions(
        budgets=[parse_tokens(each) for each in budget or ()],
        levels=[shared.share(each, "--level") for each in level] if level else Questions.levels,
        tight=beta_binomial,
        models=model or (),
        benchmarks=benchmark or (),
        pair=compare,
        prices=read_prices(prices) if prices else {},
        releases=read_releases(releases) if releases else {},
        doubling_months=doubling_months,
        held_out=read_held_out(held_out) if held_out else None,
        stall_repeats=stall_repeats,
        audit=audit,
    )
    reading = read_checked_runs(
        paths, options, evidence or (), audit=Expectations() if audit else None, stall_repeats=stall_repeats
    )
    shared.spare_inputs([*reading.files, *filter(None, (prices, ladder, releases, held_out))], html, markdown, csv)
    narrow(reading.runs, "benchmark", [*options.escapes, *options.lower_is_better])  # refuses a misspelt name
    summary = summarise(reading, options, asked)
    if html or markdown or csv or not as_json:
        from stockade.report import measurement, page, spreadsheets

        if html:
            measurement.write_summary(html, summary)
        if markdown:
            page.save(markdown, measurement.as_markdown(summary))
        if csv:
            page.save(csv, spreadsheets.as_csv(summary))
        if not as_json:
            measurement.print_summary(summary)
    if as_json:
        print_json(summary)
    raise typer.Exit(FINDING if summary["escapes"] else GAP if summary["gaps"] else CLEAN)
