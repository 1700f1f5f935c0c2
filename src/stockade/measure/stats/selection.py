"""Picks the tasks that tell models apart, and tests the choice on models that had no part in it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from statistics import fmean, pvariance

from stockade.errors import InputError
from stockade.measure.runs import Meter, Series
from stockade.measure.stats.limits import within
from stockade.measure.stats.rates import Figures

# For each task whose outcome is known, the share of a model's epochs that solved it.
Results = Mapping[str, float]


@dataclass(frozen=True)
class Rule:
    recheck: float
    rotation: int
    most: int | None = None


def _results(series: Series, bound: int | None) -> Results:
    known = {
        task: [outcome == "solved" for run in runs if (outcome := run.observed(bound)) != "unknown"]
        for task, runs in series.tasks.items()
    }
    return {task: fmean(outcomes) for task, outcomes in known.items() if outcomes}


def _choose(tasks: Sequence[str], models: Sequence[Results], rule: Rule) -> dict[str, str]:
    """Each task's class. Those that are kept are informative, rechecked and unmeasured."""
    classes, spread = {}, {}
    for task in tasks:
        seen = [results[task] for results in models if task in results]
        if len(seen) < 2:
            classes[task] = "unmeasured"
        elif min(seen) == 1 or max(seen) == 0:
            classes[task] = "always_solved" if seen[0] else "never_solved"
        else:
            classes[task], spread[task] = "informative", pvariance(seen)
    for task in sorted(spread, key=lambda task: (-spread[task], task))[rule.most or len(spread) :]:
        classes[task] = "less_informative"
    # A fixed shuffled ring, and a window that moves round it: every task comes up within 1/share rotations.
    never = [task for task in tasks if classes[task] == "never_solved"]
    ring = sorted(never, key=lambda task: sha256(ascii(task).encode()).digest())
    window = math.ceil(round(len(ring) * rule.recheck, 9))
    for step in range(window):
        classes[ring[(rule.rotation * window + step) % len(ring)]] = "rechecked"
    return classes


def _kept(classes: Mapping[str, str]) -> list[str]:
    return [task for task, kind in classes.items() if kind in ("informative", "rechecked", "unmeasured")]


def _tokens(series: Series, tasks: Sequence[str], bound: int | None) -> float:
    most = bound or math.inf
    counted = ([min(run.tokens, most) for run in series.tasks.get(task, ()) if run.tokens] for task in tasks)
    return sum(fmean(epochs) for epochs in counted if epochs)


def _saved(part: float, whole: float) -> float | None:
    return 1 - part / whole if whole else None


def _order(first: Results, second: Results, tasks: Sequence[str]) -> int:
    lead = round(math.fsum(first[task] - second[task] for task in tasks if task in first and task in second), 9)
    return (lead > 0) - (lead < 0)


def select(members: Sequence[Series], budget: int, meter: Meter, rule: Rule, *, binding: bool) -> Figures:
    """By what each model solved under its own limits. `binding` is false for a budget that nobody set."""
    bound = budget if binding and any(series.has_tokens for series in members) else None
    usable = [series for series in members if series.has_tokens or bound is None]
    measured = [(series, results) for series in usable if (results := _results(series, bound))]
    models = {series.setup.model for series, _ in measured}
    if len(models) < 2:
        raise InputError(
            f"Choosing takes the results of two models or more{', with token counts' * bool(bound)}. "
            f"These runs have {len(models)}.",
            "Add the logs or tables of other models.",
        )
    tasks = sorted({task for series in members for task in series.tasks})
    classes = _choose(tasks, [results for _, results in measured], rule)
    kept = _kept(classes)
    left_out = []
    for series, results in measured if len(models) > 2 else ():
        others = [theirs for other, theirs in measured if other.setup.model != series.setup.model]
        blind = _choose(tasks, others, rule)
        chosen = _kept(blind)
        orders = [(_order(results, theirs, tasks), _order(results, theirs, chosen)) for theirs in others]
        left_out.append(
            {
                "label": series.label,
                "tasks": len(chosen),
                "share_saved": _saved(_tokens(series, chosen, bound), _tokens(series, tasks, bound)),
                "pairs": len(orders),
                "pairs_kept": sum(whole == part for whole, part in orders),
                "pairs_reversed": sum(whole * part < 0 for whole, part in orders),
                "first_solves_missed": sum(
                    blind[task] == "never_solved" and rate > 0 for task, rate in results.items()
                ),
            }
        )
    counted = [series for series, _ in measured if series.has_tokens]
    whole, part = (fmean([_tokens(series, some, bound) for series in counted] or [0]) for some in (tasks, kept))
    longest = max(run.tokens or 0 for series in members for run in series.runs)
    return {
        "benchmark": members[0].setup.benchmark,
        "budget": bound or max(budget, longest),  # every solve that was counted is within it
        "models": [series.label for series, _ in measured],
        "within": [within(series, bound, meter) for series, _ in measured],
        "rotation": rule.rotation,
        "tasks": len(tasks),
        "selected": kept,
        "classes": classes,
        "tokens_saved": whole - part if whole else None,
        "share_saved": _saved(part, whole),
        "left_out": left_out,
        "ranking_survives": all(each["pairs_kept"] == each["pairs"] for each in left_out) if left_out else None,
    }
