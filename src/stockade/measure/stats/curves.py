"""Success against tokens, read straight off the runs.

Kaplan-Meier is not used: it supposes that stopped runs would have gone on like the others, and they do not.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from stockade.measure.runs import Meter, Series
from stockade.measure.stats.rates import Figures
from stockade.measure.stats.statistics import line

_POINTS_PER_TENFOLD = 16


class _Steps:
    """A sum of weights that grows with the budget."""

    def __init__(self, weighted: list[tuple[int, float]]) -> None:
        weighted.sort()
        self.tokens = [tokens for tokens, _ in weighted]
        self.sums = [0.0, *(round(total, 9) for total in accumulate(weight for _, weight in weighted))]

    def at(self, budget: float) -> float:
        return self.sums[bisect_right(self.tokens, budget)]


def curve(series: Series, meter: Meter, levels: Sequence[float]) -> Figures | None:
    """The curve ends at the runs' token limit or, where none is known, at the longest run."""
    weighted = [(run, 1 / len(runs) / len(series.tasks)) for runs in series.tasks.values() for run in runs]
    spent = [run.tokens for run, _ in weighted if run.tokens]
    if not spent:
        return None
    end = series.setup.cap_on(meter) or max(spent)
    solved = _Steps([(run.tokens, weight) for run, weight in weighted if run.solved and run.tokens])
    unknown = _Steps(
        [
            (max(run.tokens, run.limit_met) + 1 if run.tokens else 0, weight)
            for run, weight in weighted
            if run.outcome(math.inf) == "unknown"
        ]
    )
    first, last = (math.floor(_POINTS_PER_TENFOLD * math.log10(tokens)) for tokens in (min(spent), end))
    grid = sorted({round(10 ** (step / _POINTS_PER_TENFOLD)) for step in range(first - 1, last + 1)} - {0} | {end})
    rising = [(math.log2(tokens), solved.at(tokens)) for tokens in grid if solved.at(tokens)]
    # A slope per doubling means nothing over less than one doubling.
    fit = line(rising) if rising and rising[-1][0] - rising[0][0] >= 1 else None

    def reaching(level: float) -> int | None:
        steps = zip(solved.tokens, solved.sums[1:], strict=True)
        return next((tokens for tokens, total in steps if total >= level - 1e-9 and tokens <= end), None)

    return {
        "ends_at": end,
        "slope_per_doubling": round(fit[0], 9) + 0.0 if fit else None,
        "tokens_to_reach": [{"level": level, "tokens": reaching(level)} for level in levels],
        "points": [
            {"tokens": tokens, "rate": solved.at(tokens), "at_most": min(1.0, solved.at(tokens) + unknown.at(tokens))}
            for tokens in grid
        ],
    }
