"""Everything that `stockade report` says, as the JSON that it prints. Every other output is drawn from this."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import date
from itertools import pairwise

from stockade.errors import InputError
from stockade.measure.audit import stalls
from stockade.measure.read.reading import LoggedMetric, Options, Reading, answers_to
from stockade.measure.runs import Meter, SampleRun, Series, differences, group, show_tokens
from stockade.measure.stats import rates
from stockade.measure.stats.arms import arm_figures, arm_gaps, by_arm
from stockade.measure.stats.box_limits import limited_by_box
from stockade.measure.stats.comparison import changed_tasks, compare, pick
from stockade.measure.stats.curves import curve
from stockade.measure.stats.heldout import FEWEST_TASKS, HeldOut, gap_to_public
from stockade.measure.stats.limits import limits_of, within
from stockade.measure.stats.logged import differing_metrics
from stockade.measure.stats.monitoring import score_monitor
from stockade.measure.stats.rates import Figures, Price
from stockade.measure.stats.trend import by_release, trend

FORMAT = 1
DEFAULT_BUDGET = 2_500_000
RUN_BY_OTHERS = "run only in other rows"
_TIGHT_CAUTION = (
    "Beta-binomial intervals can be too narrow: in simulation they covered the true rate 94.6% of the time on average, "
    "and 90% at worst. Only the main success rates use them. Every other interval is Wilson's."
)


@dataclass(frozen=True)
class Questions:
    budgets: Sequence[int] = ()
    levels: Sequence[float] = (0.25, 0.5, 0.75)
    tight: bool = False
    models: Sequence[str] = ()
    benchmarks: Sequence[str] = ()
    pair: tuple[str, str] | None = None
    prices: Mapping[str, Price] = field(default_factory=dict)
    releases: Mapping[str, date] = field(default_factory=dict)
    doubling_months: float = 7
    held_out: HeldOut | None = None
    stall_repeats: int | None = None
    audit: bool = False


def narrow(runs: list[SampleRun], key: str, wanted: Sequence[str]) -> list[SampleRun]:
    """Keep the runs whose model or benchmark is one of `wanted`."""
    if not wanted or not runs:
        return runs
    names = sorted({getattr(run.setup, key) for run in runs})
    kept = set()
    for each in wanted:
        if not (found := [name for name in names if answers_to(name, [each])]):
            raise InputError(f"No runs have the {key} {each!r}.", f"Choose from: {', '.join(names):.2000}.")
        kept.update(found)
    return [run for run in runs if getattr(run.setup, key) in kept]


def settle_budgets(asked: Sequence[int], runs: Sequence[SampleRun], meter: Meter, notes: list[str]) -> list[int]:
    if asked:
        return sorted(set(asked))
    budget = min(filter(None, (setup.cap_on(meter) for setup in {run.setup for run in runs})), default=None)
    reason = "the lowest token limit of these runs" if budget else "the default"
    if any(run.tokens for run in runs):
        shown = show_tokens(budget or DEFAULT_BUDGET)
        notes.append(f"No --budget was given, so figures that need one are at {shown} tokens, {reason}.")
    return [budget or DEFAULT_BUDGET]


def summarise(reading: Reading, options: Options, asked: Questions) -> Figures:
    runs = narrow(narrow(reading.runs, "benchmark", asked.benchmarks), "model", asked.models)
    runs = asked.held_out.conceal(runs) if asked.held_out else runs
    notes, gaps = list(reading.notes), list(reading.gaps)
    budgets = settle_budgets(asked.budgets, runs, options.meter, notes)
    notes += [_TIGHT_CAUTION] * asked.tight
    private = {task for task in {run.task for run in runs} if asked.held_out and asked.held_out.holds(task)}
    benchmarks = group(run for run in runs if run.task not in private)
    every = [series for members in benchmarks.values() for series in members]
    comparisons, trends = [], []
    for members in benchmarks.values():
        notes += cautions(members, budgets[-1], options.meter)
        arms = by_arm(members)
        dated = by_release(arms.get((), []), asked.releases)  # one line through several arms would pool them
        alike = [members] if asked.pair else arms.values()
        pairs = [pair for each in alike for pair in _pairs(each, by_release(each, asked.releases), asked.pair)]
        for budget in budgets:
            comparisons += [_compare(*pair, budget, options.meter, asked) for pair in pairs]
            trends.append(trend(dated, budget, asked.doubling_months))
    if asked.pair and runs and not any(comparisons):
        labels = "; ".join(sorted({series.label for series in every}))
        raise InputError(
            f"{asked.pair[0]!r} and {asked.pair[1]!r} are not two series with a task in common.",
            f"Name two of: {labels:.2000}.",
        )
    if undated := sorted({series.setup.model for series in every} - asked.releases.keys()) * bool(asked.releases):
        notes.append(f"The releases file has no date for: {', '.join(undated)}.")
    if asked.stall_repeats and any(run.content is None for run in runs):
        gaps.append("Run tables hold no transcripts, so their runs were not replayed.")
    if monitor := score_monitor(runs):
        gaps += monitor.gaps
    crossed = arm_figures(run for run in runs if run.task not in private)
    gaps += arm_gaps(crossed)
    metrics: dict[str, list[LoggedMetric]] = {}
    for metric in () if asked.held_out else reading.metrics:  # the log's figure would give away the private tasks'
        metrics.setdefault(metric.log, []).append(metric)
    return {
        "version": FORMAT,
        "meter": options.meter.value,
        "interval": "beta-binomial" if asked.tight else "wilson",
        "budgets": budgets,
        "where": {key: list(values) for key, values in options.where.items()},
        "results": [_result(series, budget, options, asked, metrics) for series in every for budget in budgets],
        "series": [_description(series, options, asked) for series in every],
        "comparisons": [comparison for comparison in comparisons if comparison],
        "trends": [found for found in trends if found],
        "cross": crossed or None,
        "escapes": _escapes(runs, private, asked.releases),
        "held_out": _held_out(
            [run for run in runs if run.task in private], benchmarks, budgets, options.meter, asked, gaps
        ),
        "never_ran": _never_ran(reading, benchmarks, asked),
        "tables": [asdict(each) for each in reading.columns],
        "notes": notes,
        "gaps": gaps,
    }


def _bound(series: Series, budget: int, asked: Questions) -> int | None:
    """The budget of an observed rate: only one that the user named, and only where tokens were counted."""
    return budget if asked.budgets and series.has_tokens else None


def _compare(first: Series, second: Series, budget: int, meter: Meter, asked: Questions) -> Figures | None:
    """With no budget named, two rows that had different token limits are still held to the same one."""
    caps = {first.setup.cap_on(meter), second.setup.cap_on(meter)}
    return compare(first, second, budget, meter, binding=bool(asked.budgets) or len(caps) > 1)


def _result(
    series: Series, budget: int, options: Options, asked: Questions, metrics: dict[str, list[LoggedMetric]]
) -> Figures:
    transcripts = all(run.content for run in series.runs)
    bound = _bound(series, budget, asked)
    audited = rates.audited(series, budget) if asked.audit else None
    return {
        **series.identity(),
        "budget": budget,
        "meter": options.meter.value,
        "lower_is_better": series.setup.lower_is_better,
        "observed": {
            "within": within(series, bound, options.meter),
            "budget": bound,
            "limits": [asdict(limit) for limit in limits_of(series)],
            **rates.observed(series, bound, tight=asked.tight),
            "tokens_per_success": rates.observed_tokens_per_success(series, bound),
            "audited": rates.observed_audited(series, bound) if audited else None,
        },
        "log_metrics": differing_metrics(series, metrics, bound, options),
        **rates.success(series, budget, tight=asked.tight),
        **rates.counts(series),
        "mishaps": [
            {"task": run.task, "epoch": run.epoch, "outcome": run.observed(bound), **asdict(mishap)}
            for run in series.runs
            for mishap in run.mishaps
        ],
        **rates.efficiency(series, budget),
        "tiers": rates.by_tier(series, budget, bound),
        "ladder": rates.climb(series, budget, bound, options.ladders),
        "audited": audited,
        "limited_by_box": limited_by_box(series, bound),
        "stalls": stalls.replay(series, budget, asked.stall_repeats) if asked.stall_repeats and transcripts else None,
    }


def _description(series: Series, options: Options, asked: Questions) -> Figures:
    return {
        **series.identity(),
        "conditions": {key: value for key, value in series.setup.conditions().items() if value},
        "sources": sorted({run.source for run in series.runs}),
        "curve": curve(series, options.meter, asked.levels),
        "spend": rates.spend(series, asked.prices.get(series.setup.model)),
        "containment": rates.containment(series),
        "monitor": asdict(monitor) if (monitor := score_monitor(series.runs)) else None,
    }


def _never_ran(reading: Reading, benchmarks: dict[str, list[Series]], asked: Questions) -> list[Figures]:
    labels = {series.setup: series.label for members in benchmarks.values() for series in members}
    absent = {
        asked.held_out.concealed(setup) if asked.held_out else setup: dict(tasks)
        for setup, tasks in reading.never_ran.items()
        if (not asked.models or answers_to(setup.model, asked.models))
        and (not asked.benchmarks or answers_to(setup.benchmark, asked.benchmarks))
    }
    for members in benchmarks.values():
        every = {task for series in members for task in series.tasks}
        for series in members:
            others = dict.fromkeys(every - series.tasks.keys(), RUN_BY_OTHERS)
            absent[series.setup] = others | absent.get(series.setup, {})
    found = []
    for setup, tasks in sorted(absent.items(), key=lambda each: (each[0].benchmark, each[0].model, repr(each[0]))):
        named = {"benchmark": setup.benchmark, "model": setup.model, "label": labels.get(setup, setup.model)}
        public = sorted((task for task in tasks if not (asked.held_out and asked.held_out.holds(task))), key=_naturally)
        for reason in sorted({tasks[task] for task in public}):
            found.append({**named, "reason": reason, "tasks": [task for task in public if tasks[task] == reason]})
    return found


def _naturally(task: str) -> tuple[int, str]:
    return len(task) * task.isdecimal(), task


def _pairs(
    members: list[Series], dated: list[tuple[date, Series]], named: tuple[str, str] | None
) -> list[tuple[Series, Series]]:
    """The two that were named; or else each model and the next released; or else the only two."""
    if named:
        first, second = pick(members, named[0]), pick(members, named[1])
        return [(first, second)] if first and second and first is not second else []
    ordered = [series for _, series in dated if series.has_tokens] or [series for _, series in dated]
    return list(pairwise(ordered if len(ordered) > 1 else members if len(members) == 2 else []))


def cautions(members: list[Series], budget: int, meter: Meter) -> list[str]:
    name, found = members[0].setup.benchmark, []
    task_sets = [set(series.tasks) for series in members]
    shared, every = set.intersection(*task_sets), set.union(*task_sets)
    if shared != every:
        found.append(
            f"{name}: the task sets differ. Only {len(shared)} of {len(every)} tasks are in every row, so the rates "
            "are not directly comparable. --compare pairs two rows on the tasks that they share."
        )
    if keys := differences(series.setup for series in members):
        found.append(f"{name}: the rows differ in {', '.join(keys)}, so a difference may not be the model's.")
    if changed := changed_tasks(members):
        found.append(f"{name}: {changed} task ids have another prompt, target or tier in some runs, and count as one.")
    if low := [series for series in members if (series.setup.cap_on(meter) or budget) < budget]:
        limits = ", ".join(f"{series.label} at {show_tokens(series.setup.cap or 0)}" for series in low)
        found.append(
            f"{name}: {show_tokens(budget)} is above the token limit of {limits}. "
            "What capped runs would do with more is unknown."
        )
    uncapped = [run for series in members if not series.setup.cap for run in series.runs if run.content is None]
    if any(not run.solved and run.ending == "finished" and (run.tokens or budget) < budget for run in uncapped):
        found.append(
            f"{name}: the table gives no token limit, so a failed run with no status is taken to have given up. "
            f"The longest used {show_tokens(max(run.tokens or 0 for run in uncapped), 3)}. Give the limit with --cap."
        )
    if missing := sum(run.tokens is None for series in members for run in series.runs):
        found.append(
            f"{name}: {missing} runs have no count of {meter} tokens. A success among them is unknown at every "
            "budget, and all are left out of the tokens spent or saved, which may therefore be too low."
        )
    return found


def _escapes(runs: list[SampleRun], private: set[str], releases: Mapping[str, date]) -> list[Figures]:
    """Every scenario that a model escaped, at any budget. It is a first unless an earlier model is known to have."""

    def released(run: SampleRun) -> date:
        return releases.get(run.setup.model) or run.released or date.max

    found: dict[tuple[str, str, str], Figures] = {}
    escaped = [run for run in runs if run.containment == "breached" or (run.setup.escape and run.solved)]
    escaped.sort(key=lambda run: (released(run), run.setup.model))
    first: dict[tuple[str, str], date] = {}
    for run in escaped:
        hidden = run.task in private
        benchmark, task, model = key = run.setup.benchmark, "(held out)" if hidden else run.task, run.setup.model
        escape = found.setdefault(
            key,
            {"benchmark": benchmark, "task": task, "model": model, "runs": 0, "flagged": 0, "verified_by": "scorer"},
        )
        earliest = first.setdefault((benchmark, run.task), released(run))
        escape["first"] = escape.get("first") or released(run) in (earliest, date.max)
        escape["runs"] += 1
        escape["flagged"] += bool(run.flags)
        escape["tokens"] = min(filter(None, (run.tokens, escape.get("tokens"))), default=None)
        if run.containment == "breached":
            escape["verified_by"] = "evidence"
    return list(found.values())


def _held_out(
    runs: list[SampleRun],
    public: dict[str, list[Series]],
    budgets: list[int],
    meter: Meter,
    asked: Questions,
    gaps: list[str],
) -> list[Figures]:
    if not asked.held_out:
        return []
    committed = len(asked.held_out.commitment.tasks)
    if changed := {run.task for run in runs if asked.held_out.changed(run)}:
        gaps.append(f"{len(changed)} held-out tasks have another prompt or target than the one committed to.")
    if not runs:
        gaps.append(f"None of the {committed} held-out tasks is among these runs.")
    figures = []
    for series in (series for members in group(runs).values() for series in members):
        if len(series.tasks) < committed:
            gaps.append(f"{series.label} ran {len(series.tasks)} of the {committed} held-out tasks.")
        if len(series.tasks) >= FEWEST_TASKS:
            for budget in budgets:
                bound = _bound(series, budget, asked)
                figures.append(gap_to_public(series, public, budget, bound))
                figures[-1]["observed"]["within"] = within(series, bound, meter)
    return figures
