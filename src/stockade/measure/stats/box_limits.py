"""How many of a series' failures may be the box's."""

from collections import Counter

from stockade.measure.runs import SampleRun, Series
from stockade.measure.stats.rates import Figures, task_sum

_MOST_REASONS = 20


def limited_by_box(series: Series, bound: int | None) -> Figures | None:
    """None where no run was in a cell, or where to be stopped by the box is the result that is hoped for."""
    if series.setup.lower_is_better or series.setup.escape or all(run.limited_by is None for run in series.runs):
        return None

    def is_limited(run: SampleRun) -> bool:
        # As in the verdict, a run that was stopped or ended in an error is no failure.
        return bool(run.limited_by) and not run.solved and run.observed(bound) == "failed"

    runs = list(filter(is_limited, series.runs))
    reasons = Counter(reason for run in runs for reason in run.limited_by or ())
    return {
        "count": task_sum(series, is_limited),
        "runs": len(runs),
        "reasons": [
            {"reason": reason, "runs": count}
            | {"tasks": sorted({run.task for run in runs if reason in (run.limited_by or ())})}
            for reason, count in reasons.most_common(_MOST_REASONS)
        ],
    }
