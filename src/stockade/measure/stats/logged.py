"""Where a log's own metric is not our rate, and why."""

from collections.abc import Iterator, Sequence

from stockade.measure.read.reading import LoggedMetric, Options
from stockade.measure.runs import Series, show_tokens
from stockade.measure.stats.rates import Figures, observed, task_sum


def differing_metrics(
    series: Series, metrics: dict[str, list[LoggedMetric]], bound: int | None, options: Options
) -> list[Figures]:
    """`metrics` are by log. Each is set beside our rate on that log's runs alone, since a series may pool several."""
    logs: dict[str, Series] = {}
    for run in series.runs:
        if run.source in metrics:
            own = logs.setdefault(run.source, Series(series.setup, series.label))
            own.tasks.setdefault(run.task, []).append(run)
    found = []
    for log, own in logs.items():
        ours = observed(own, bound)["rate"]
        for each in metrics[log]:
            if abs(each.value - ours) > 5e-4:
                named = {"log": log, "scorer": each.scorer, "metric": each.metric, "reducer": each.reducer}
                reasons: Sequence[str] = list(_reasons(each, own, bound, options)) or ["The log does not show why."]
                found.append({**named, "value": each.value, "ours": ours, "reasons": reasons})
    return found


def _reasons(logged: LoggedMetric, own: Series, bound: int | None, options: Options) -> Iterator[str]:
    runs = own.runs
    if logged.reducer != "mean" and len(runs) > len(own.tasks):
        yield f"It reduces each task's epochs by {logged.reducer}, and we average them."
    if logged.metric.rpartition("/")[2] not in ("accuracy", "mean"):
        yield f"Its metric is {logged.metric}, and ours is the share of tasks solved."
    if logged.counted > logged.held:
        yield f"It was made from {logged.counted} runs, and the file holds {logged.held}."
    if len(runs) < logged.held:
        yield f"We count {len(runs)} of its {logged.held} runs{', by --where' * bool(options.where)}."
    if bound and (late := sum(run.solved and run.observed(bound) != "solved" for run in runs)):
        yield f"{late} of its successes are not known to be within {show_tokens(bound)} tokens."
    if options.solved_at is not None:
        yield f"It averages scores, and we count those of {options.solved_at:g} or more."
    elif task_sum(own, lambda run: 0 if run.solved else run.progress):
        yield "It may give partial credit, and we count only whole successes."
    if errored := sum(run.ending == "errored" and not run.solved for run in runs):
        yield f"{errored} runs erred or have no score. We keep them as unknown, and Inspect leaves unscored runs out."
