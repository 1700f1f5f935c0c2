"""Two series on the tasks that they share, at one budget."""

from collections.abc import Callable, Sequence

from stockade.errors import InputError
from stockade.measure.runs import Meter, Outcome, SampleRun, Series, differences
from stockade.measure.stats.limits import within
from stockade.measure.stats.rates import Figures, rate
from stockade.measure.stats.statistics import sign_test


def _bounds(runs: list[SampleRun], outcome: Callable[[SampleRun], Outcome]) -> tuple[float, float]:
    outcomes = list(map(outcome, runs))
    return outcomes.count("solved") / len(runs), (len(runs) - outcomes.count("failed")) / len(runs)


def compare(
    first: Series, second: Series, budget: int, meter: Meter = Meter.TOTAL, *, binding: bool = True
) -> Figures | None:
    """None if they share no task. `binding` is false for a budget that neither the user nor the runs set."""
    shared = sorted(first.tasks.keys() & second.tasks.keys())
    if not shared:
        return None
    before, after = first.only(shared), second.only(shared)
    bound = budget if binding and before.has_tokens and after.has_tokens else None
    seen = _paired(before, after, lambda run: run.observed(bound))

    def at_limit(series: Series, tasks: list[str]) -> list[str]:
        """Those that the side which did not solve them might have solved, given more room."""
        return [task for task in tasks if any(run.limit or run.solved for run in series.tasks[task])]

    return {
        "benchmark": first.setup.benchmark,
        "first": first.label,
        "second": second.label,
        "budget": budget,
        "tasks": len(shared),
        "observed": {
            "budget": bound,
            "first_within": within(first, bound, meter),
            "second_within": within(second, bound, meter),
            **seen,
            "flipped_up_at_limit": at_limit(first, seen["flipped_up"]),
            "flipped_down_at_limit": at_limit(second, seen["flipped_down"]),
            "flips_undecided": [task for task in shared if _may_flip(first.tasks[task], second.tasks[task], bound)],
        },
        **_paired(before, after, lambda run: run.outcome(budget)),
        "lower_is_better": first.setup.lower_is_better,
        "cautions": _cautions(first, second, shared),
    }


def _may_flip(first: list[SampleRun], second: list[SampleRun], bound: int | None) -> bool:
    """One side solved the task and the other did not, but has a run whose outcome is unknown."""
    one, other = ({run.observed(bound) for run in runs} for runs in (first, second))
    return ("solved" in one) != ("solved" in other) and "unknown" in (other if "solved" in one else one)


def _paired(first: Series, second: Series, outcome: Callable[[SampleRun], Outcome]) -> Figures:
    """A task counts as better or worse only if no unknown run could reverse that."""
    better = worse = undecided = 0
    gained, lost = [], []
    for task in first.tasks:
        (was, was_at_most), (now, now_at_most) = (_bounds(each.tasks[task], outcome) for each in (first, second))
        if now > was_at_most:
            better += 1
            gained += [task] * (was_at_most == 0)
        elif was > now_at_most:
            worse += 1
            lost += [task] * (now_at_most == 0)
        elif was != was_at_most or now != now_at_most:
            undecided += 1
    before, after = rate(first, outcome), rate(second, outcome)
    return {
        "first_solved": before["solved"],
        "second_solved": after["solved"],
        "difference": after["rate"] - before["rate"],
        "difference_range": [after["range"][0] - before["range"][1], after["range"][1] - before["range"][0]],
        "better": better,
        "worse": worse,
        "undecided": undecided,
        "p": sign_test(better, worse),
        "flipped_up": gained,
        "flipped_down": lost,
    }


def _cautions(first: Series, second: Series, shared: list[str]) -> list[str]:
    cautions = []
    if unshared := len(first.tasks) + len(second.tasks) - 2 * len(shared):
        cautions.append(f"The task sets differ: {unshared} tasks that only one of them ran are left out.")
    one, other = first.setup.conditions(), second.setup.conditions()
    for key in differences([first.setup, second.setup]):
        cautions.append(f"They differ in {key}: {one.get(key) or 'none'} against {other.get(key) or 'none'}.")
    if changed := changed_tasks([first.only(shared), second.only(shared)]):
        cautions.append(f"{changed} shared tasks have another prompt, target or tier in some runs.")
    epochs = [(len(first.tasks[task]), len(second.tasks[task])) for task in shared]
    if any(before != after for before, after in epochs):
        cautions.append("They ran different numbers of epochs, so p is not exact and flips favour the one with more.")
    elif max(epochs) == (1, 1):
        cautions.append("With one epoch, a flip is a lead to rerun and not yet a finding.")
    return cautions


def changed_tasks(members: Sequence[Series]) -> int:
    """How many ids stand for more than one task."""
    first: dict[tuple[str, str], object] = {}
    changed = set()
    for run in (run for series in members for run in series.runs):
        for name, value in (("content", run.content), ("tier", run.tier)):
            if value and first.setdefault((run.task, name), value) != value:
                changed.add(run.task)
    return len(changed)


def pick(members: Sequence[Series], name: str) -> Series | None:
    """The series that a label, a model or a scaffold names, or a part of just one label."""
    exact = [series for series in members if name == series.label]
    named = [series for series in members if name in (series.setup.model, series.setup.scaffold)]
    ending = [series for series in members if series.setup.model.endswith(f"/{name}")]
    found = exact or named or ending or [series for series in members if name.lower() in series.label.lower()]
    if len(found) > 1:
        raise InputError(
            f"--compare {name!r} could mean any of: {'; '.join(series.label for series in found)}.",
            "Give more of the name.",
        )
    return found[0] if found else None
