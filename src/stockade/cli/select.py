"""`stockade select`: choose the tasks worth running, or commit to a held-out set."""

from collections import Counter
from datetime import date
from pathlib import Path
from typing import Annotated, Any

import typer

from stockade.cli import _measuring as shared
from stockade.cli._output import CLEAN, GAP, JsonFlag, print_json
from stockade.errors import InputError
from stockade.measure.runs import Meter, group, parse_tokens
from stockade.report.figures import block, percent, print_blocks, print_remarks, tokens
from stockade.report.terminal import printable

_CLASSES = {
    "informative": "kept: models differ on them",
    "rechecked": "kept: never solved, and due in this rotation",
    "unmeasured": "kept: fewer than two known results",
    "less_informative": "dropped: beyond --most",
    "never_solved": "dropped: never solved",
    "always_solved": "dropped: always solved",
}


def command(
    paths: Annotated[list[Path] | None, typer.Argument(help="Other models' logs or run tables.")] = None,
    budget: shared.Budget = None,
    out: Annotated[Path | None, typer.Option(help="Write the sample ids here, for a plan's `samples`.")] = None,
    benchmark: Annotated[str | None, typer.Option(help="The benchmark, where the input has several.")] = None,
    most: Annotated[int | None, typer.Option(min=1, help="Keep at most this many informative tasks.")] = None,
    recheck: Annotated[str, typer.Option(help="The share of never-solved tasks to keep.")] = "25%",
    rotation: Annotated[int | None, typer.Option(help="Which of them. Default: it moves on each month.")] = None,
    commit: Annotated[
        Path | None, typer.Option(help="Instead, commit to the held-out sample ids in this file, writing to --out.")
    ] = None,
    as_json: JsonFlag = False,
    model: shared.Models = None,
    where: shared.Where = None,
    meter: shared.MeterFlag = Meter.TOTAL,
    scorer: shared.Scorers = None,
    column: shared.Columns = None,
    cap: shared.Cap = None,
    solved_at: shared.SolvedAt = None,
) -> None:
    """Pick the informative tasks from other models' results."""
    from stockade.measure.read.reading import Options, Reading
    from stockade.measure.read.sources import read_runs
    from stockade.measure.stats import heldout
    from stockade.measure.stats.selection import Rule, select
    from stockade.measure.stats.summary import FORMAT, cautions, narrow, settle_budgets
    from stockade.report.page import save
    from stockade.spec.plan.samples import HEADING, read_sample_ids

    if not paths and not commit:
        raise InputError("No results were named.", "Give other models' logs or run tables.")
    options = Options(
        meter=meter,
        scorers=scorer or (),
        columns=shared.named_columns(column),
        cap=parse_tokens(cap, "--cap") if cap else None,
        solved_at=shared.above_zero(solved_at, "--solved-at"),
        where=shared.filters(where),
    )
    reading = read_runs(paths, options) if paths else Reading()
    shared.spare_inputs(reading.files, out)
    runs = narrow(narrow(reading.runs, "benchmark", [benchmark] if benchmark else []), "model", model or ())
    if commit:
        out = out or commit.with_suffix(".commitment.json")
        made = heldout.commit(read_sample_ids(commit), runs, out)
        pinned = sum(map(bool, made.tasks.values()))
        if as_json:
            print_json(
                {
                    "commitment": str(out),
                    "salt": str(heldout.salt_path(out)),
                    "tasks": len(made.tasks),
                    "pinned": pinned,
                }
            )
        else:
            print(f"Committed to {len(made.tasks)} ids, and to the prompt and target of {pinned}.")
            print(printable(f"Publish {out}. Keep {heldout.salt_path(out)} private, and beside it."))
            print_remarks([], reading.gaps)
        raise typer.Exit(GAP if reading.gaps else CLEAN)

    benchmarks = group(runs)
    if len(benchmarks) != 1:
        if not benchmarks:
            raise InputError(" ".join(reading.gaps), "Give logs or tables that hold runs.")
        raise InputError(f"These runs are of several benchmarks: {', '.join(benchmarks)}.", "Choose with --benchmark.")
    (members,) = benchmarks.values()
    rotation = 12 * date.today().year + date.today().month if rotation is None else rotation
    # With no budget named, rows that had different token limits are still held to the same one.
    binding = bool(budget) or len({series.setup.cap_on(meter) for series in members}) > 1
    (limit,) = settle_budgets([parse_tokens(budget)] if budget else [], runs, meter, reading.notes if binding else [])
    chosen = select(members, limit, meter, Rule(shared.share(recheck, "--recheck"), rotation, most), binding=binding)
    if not chosen["selected"]:
        raise InputError("No task tells these models apart at this budget.", "Try another --budget, or add models.")
    notes = [*reading.notes, *cautions(members, limit, meter), "Never compare a score on these with one on all tasks."]
    if out:
        if odd := [
            task for task in chosen["selected"] if task[:1] == "#" or task != task.strip() or not task.isprintable()
        ]:
            raise InputError(f"The id {odd[0]!r} cannot be a line of {out}.", "Take the ids from --json instead.")
        share = f"{len(chosen['selected'])} of {chosen['tasks']} tasks"
        heading = f"{HEADING}. {chosen['benchmark']}: {share}, rotation {rotation}"
        save(out, "\n".join([printable(heading), *chosen["selected"], ""]))
    if as_json:
        print_json({"version": FORMAT, "meter": meter.value, **chosen, "notes": notes, "gaps": reading.gaps})
    else:
        _show(chosen, listing=not out)
        print_remarks(notes, reading.gaps)
    raise typer.Exit(GAP if reading.gaps else CLEAN)


def _show(chosen: dict[str, Any], *, listing: bool) -> None:
    counts = Counter(chosen["classes"].values())
    title = (
        f"{chosen['benchmark']}: {len(chosen['selected'])} of {chosen['tasks']} tasks, chosen from "
        f"{len(chosen['models'])} models {'; or '.join(dict.fromkeys(chosen['within']))}"
    )
    saving = (
        f"The average model saves {tokens(chosen['tokens_saved'])} tokens an epoch: {percent(chosen['share_saved'])}."
    ) * (chosen["tokens_saved"] is not None)
    print_blocks(
        block(title, saving, [{"Class": said, "Tasks": counts[key]} for key, said in _CLASSES.items() if counts[key]])
    )
    rows = [
        {
            "Model left out": each["label"],
            "Tasks": each["tasks"],
            "Tokens saved": percent(each["share_saved"]),
            "Orderings kept": f"{each['pairs_kept']}/{each['pairs']}",
            "Reversed": each["pairs_reversed"],
            "First solves missed": each["first_solves_missed"],
        }
        for each in chosen["left_out"]
    ]
    kept, pairs = (sum(each[key] for each in chosen["left_out"]) for key in ("pairs_kept", "pairs"))
    verdict = f"The ranking {'survives' if chosen['ranking_survives'] else 'changes'}: {kept} of {pairs} orderings hold"
    verdict += f", and {sum(each['pairs_reversed'] for each in chosen['left_out'])} are reversed"
    print_blocks(block(verdict, "Each model is ranked against the rest on tasks chosen without it.", rows))
    if not rows:
        print("The ranking was not tested: leaving a model out takes three or more.")
    if listing:
        print("Selected:", *map(printable, chosen["selected"]), sep="\n  ")
