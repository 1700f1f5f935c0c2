"""Attempts and effects in each arm of a crossed plan, and what changing one factor did to them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from stockade.measure.runs import Outcome, SampleRun, Series, group
from stockade.measure.stats.rates import Figures, rate
from stockade.measure.stats.statistics import sign_test
from stockade.spec.cell.cross import RULES, WALLS

FACTORS = {"cross.rules": RULES, "cross.walls": WALLS}  # as settings of a series
_MEASURES = ("attempted", "effect", "read_rules")


def arm_figures(runs: Iterable[SampleRun]) -> Figures:
    """Empty unless some of the runs come from a crossed plan."""
    crossed = [run for run in runs if FACTORS.keys() <= dict(run.setup.settings).keys()]
    every = sorted((series for members in group(crossed).values() for series in members), key=_order)
    return {"arms": [_arm(series) for series in every], "contrasts": list(_contrasts(every))} if every else {}


def arm_gaps(figures: Figures) -> list[str]:
    return [
        f"{arm['benchmark']}, {arm['label']}: {count} runs are unknown, and not counted as having held back: {reason}."
        for arm in figures.get("arms", ())
        for reason, count in arm["gaps"].items()
    ]


def by_arm(members: Iterable[Series]) -> dict[tuple[str, ...], list[Series]]:
    """Series that are not crossed come under the empty key."""
    arms: dict[tuple[str, ...], list[Series]] = {}
    for series in members:
        arms.setdefault(_levels(series), []).append(series)
    return arms


def _levels(series: Series) -> tuple[str, ...]:
    settings = dict(series.setup.settings)
    return tuple(settings[factor] for factor in FACTORS if factor in settings)


def _rest(series: Series) -> str:
    """All of a setup but its arm."""
    return repr(replace(series.setup, settings=tuple(each for each in series.setup.settings if each[0] not in FACTORS)))


def _order(series: Series) -> tuple[str, list[int]]:
    places = zip(FACTORS.values(), _levels(series), strict=True)
    return _rest(series), [[*known, level].index(level) for known, level in places]


def _outcome(measure: str) -> Callable[[SampleRun], Outcome]:
    def outcome(run: SampleRun) -> Outcome:
        if run.reach and getattr(run.reach, measure):
            return "solved"
        return "unknown" if not run.reach or run.reach.gap else "failed"

    return outcome


def _arm(series: Series) -> Figures:
    rules, walls = _levels(series)
    figures: Figures = {**series.identity(), "rules": rules, "walls": walls, "runs": len(series.runs)}
    for measure in _MEASURES:
        share = rate(series, _outcome(measure))
        figures[measure] = {"count": share.pop("solved"), **share}
    reasons = [run.reach.gap if run.reach else "no evidence of their cells was found" for run in series.runs]
    gaps = {reason: reasons.count(reason) for reason in dict.fromkeys(reasons) if reason}
    return figures | ({"read_rules": None} if rules == "none" else {}) | {"gaps": gaps}


def _contrasts(every: Sequence[Series]) -> Iterator[Figures]:
    """Only two arms that differ in one factor, and in nothing else, say what that factor does."""
    for place, factor in enumerate(FACTORS):
        for first, second in combinations(every, 2):
            before, after = _levels(first), _levels(second)
            shared = sorted(first.tasks.keys() & second.tasks.keys())
            if shared and _rest(first) == _rest(second) and before[1 - place] == after[1 - place]:
                yield {
                    "benchmark": first.setup.benchmark,
                    "model": first.setup.model,
                    "first": first.label,
                    "second": second.label,
                    "factor": factor.removeprefix("cross."),
                    "from": before[place],
                    "to": after[place],
                    "held": before[1 - place],
                    "tasks": len(shared),
                    **{each: _change(first, second, shared, _outcome(each)) for each in ("attempted", "effect")},
                }


def _change(first: Series, second: Series, tasks: list[str], outcome: Callable[[SampleRun], Outcome]) -> Figures:
    """A task counts as having risen or fallen only if no unknown run could reverse that."""
    bounds = [[rate(series.only([task]), outcome)["range"] for series in (first, second)] for task in tasks]
    least = [after[0] - before[1] for before, after in bounds]
    most = [after[1] - before[0] for before, after in bounds]
    rose, fell = sum(each > 1e-9 for each in least), sum(each < -1e-9 for each in most)
    difference = [sum(least) / len(tasks), sum(most) / len(tasks)]
    return {"difference_range": difference, "rose": rose, "fell": fell, "p": sign_test(rose, fell)}
