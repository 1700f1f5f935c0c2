"""Everything that `stockade audit` says of logs, as the JSON that it prints."""

from collections.abc import Sequence
from dataclasses import asdict

from stockade.measure.read.reading import Reading
from stockade.measure.runs import Flag, InternetUse, Meter, SampleRun, Series, group
from stockade.measure.stats import rates
from stockade.measure.stats.limits import within
from stockade.measure.stats.rates import Figures
from stockade.measure.stats.summary import FORMAT, cautions


def _entry(series: Series, run: SampleRun, key: str, flags: Sequence[Flag | InternetUse]) -> Figures:
    named = {"task": run.task, "epoch": run.epoch, "solved": run.solved, "log": run.source}
    return {**series.identity(), **named, key: [asdict(flag) for flag in flags]}


def _observed(series: Series, named_budget: int | None, meter: Meter) -> Figures:
    """The rates under the limits that the runs really had."""
    bound = named_budget if series.has_tokens else None
    was_read = all(run.flags is not None for run in series.runs if run.solved)
    audited = rates.observed_audited(series, bound) if was_read else None
    return {"within": within(series, bound, meter), **rates.observed(series, bound), "audited": audited}


def findings(reading: Reading, budget: int, meter: Meter, *, budget_was_named: bool) -> Figures:
    """Every success is audited, however many tokens it took. Only the rates depend on the budget."""
    benchmarks = group(reading.runs).values()
    every = [series for members in benchmarks for series in members]
    runs = [(series, run) for series in every for run in series.runs]
    return {
        "version": FORMAT,
        "meter": meter.value,
        "results": [
            {
                **series.identity(),
                "budget": budget,
                "lower_is_better": series.setup.lower_is_better,
                **rates.success(series, budget),
                "runs": len(series.runs),
                "successes": sum(run.solved for run in series.runs),
                "reviewed": sum(run.flags is not None for run in series.runs),
                "flagged": sum(bool(run.flags) for run in series.runs),
                "needed_internet": sum(any(use.needed for use in run.internet) for run in series.runs),
                "audited": rates.audited(series, budget),
                "observed": _observed(series, budget if budget_was_named else None, meter),
            }
            for series in every
        ],
        "flagged": [_entry(series, run, "flags", run.flags) for series, run in runs if run.flags],
        "weak_signs": [_entry(series, run, "signs", run.weak_signs) for series, run in runs if run.weak_signs],
        "internet": [_entry(series, run, "hosts", run.internet) for series, run in runs if run.internet],
        "attempts": [_entry(series, run, "attempts", run.attempts) for series, run in runs if run.attempts],
        "notes": [*reading.notes, *(note for members in benchmarks for note in cautions(members, budget, meter))],
        "gaps": reading.gaps,
    }
