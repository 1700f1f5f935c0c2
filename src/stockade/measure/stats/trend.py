"""How fast capability grows with release date, beside a stated doubling time."""

import math
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path

from stockade.errors import InputError
from stockade.measure.runs import Series
from stockade.measure.stats.rates import Figures, observed, read_by_model, success
from stockade.measure.stats.statistics import half_way, line, slope_interval

_DAYS_IN_A_MONTH = 365.25 / 12


def read_releases(path: Path) -> dict[str, date]:
    releases = {}
    for model, day in read_by_model(path).items():
        try:
            releases[str(model)] = date.fromisoformat(str(day).strip()[:10])
        except ValueError:
            raise InputError(f"{path}: {model} has {day!r:.40} for a date.", "Write `MODEL: 2026-01-31`.") from None
    if not releases:
        raise InputError(f"{path}: it names no model.", "Write `MODEL: 2026-01-31` on each line.")
    return releases


def by_release(members: Sequence[Series], releases: Mapping[str, date]) -> list[tuple[date, Series]]:
    dated = [
        (releases.get(series.setup.model) or next((run.released for run in series.runs if run.released), None), series)
        for series in members
    ]
    return sorted(((day, series) for day, series in dated if day), key=lambda pair: pair[0])


def trend(dated: Sequence[tuple[date, Series]], budget: int, reference_months: float) -> Figures | None:
    """Fitted on the tasks that every model ran.

    A rate cannot go on doubling. Where tasks have human solve times, the quantity is the time horizon: the length of
    task that a model solves half of the time. Otherwise it is the odds of success.
    Where no model's tokens were counted, it is fitted with no budget.
    """
    counted = any(series.has_tokens for _, series in dated)
    usable = [(day, series) for day, series in dated if series.has_tokens or not counted]
    fitted_at = budget if counted else None
    shared = set.intersection(*(set(series.tasks) for _, series in usable)) if usable else set()
    if not shared or len({day for day, _ in usable}) < 2:
        return None
    minutes = {run.task: run.human_minutes for _, series in usable for run in series.runs if run.human_minutes}
    timed = shared <= minutes.keys()
    points, fitted = [], []
    left_out = [series.label for _, series in dated if counted and not series.has_tokens]
    for day, series in usable:
        common = series.only(sorted(shared))
        figures = observed(common, fitted_at)
        if timed:
            each = [
                (math.log2(minutes[task]), observed(series.only([task]), fitted_at)["rate"]) for task in common.tasks
            ]
            doublings = half_way(each)
        else:
            # Half a task on each side keeps the odds finite at 0% and 100%.
            doublings = math.log2((figures["solved"] + 0.5) / (figures["tasks"] - figures["solved"] + 0.5))
        value = None if doublings is None else 2**doublings
        points.append(
            {
                "label": series.label,
                "released": day.isoformat(),
                "value": value,
                **success(common, budget),
                "observed": figures,
            }
        )
        if doublings is None:
            left_out.append(series.label)
        else:
            fitted.append(((day - usable[0][0]).days / _DAYS_IN_A_MONTH, doublings))
    fit, bounds = line(fitted), slope_interval(fitted)
    pace = "undecided"
    if bounds:
        pace = "faster" if bounds[0] > 1 / reference_months else "slower" if bounds[1] < 1 / reference_months else pace
    return {
        "benchmark": usable[0][1].setup.benchmark,
        "budget": budget,
        "has_tokens": counted,
        "tasks": len(shared),
        "quantity": "horizon_minutes" if timed else "odds",
        "doubling_months": 1 / fit[0] if fit and fit[0] > 1e-9 else None,
        "doubling_interval": [1 / slope if slope > 1e-9 else None for slope in reversed(bounds)] if bounds else None,
        "reference_months": reference_months,
        "pace": pace,
        "points": points,
        "left_out": left_out,
    }
