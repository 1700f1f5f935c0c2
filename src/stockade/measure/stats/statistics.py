"""Intervals, an exact test and two fits. SciPy is imported only where needed: it would double a report's time."""

import math
from collections import Counter
from collections.abc import Sequence

_Z = 1.959963984540054


def wilson(successes: float, trials: int) -> tuple[float, float]:
    """The 95% Wilson interval. `successes` may be a sum of task means."""
    if not trials:
        return 0.0, 1.0
    rate = min(successes / trials, 1.0)
    centre = successes + _Z**2 / 2
    spread = _Z * math.sqrt(trials * rate * (1 - rate) + _Z**2 / 4)
    low, high = (centre - spread) / (trials + _Z**2), (centre + spread) / (trials + _Z**2)
    return (low if rate > 0 else 0.0), (high if rate < 1 else 1.0)


def beta_binomial(tasks: Sequence[tuple[int, int]]) -> tuple[float, float]:
    """A 95% credible interval for the mean rate, from each task's successes and epochs.

    Tasks' own rates are taken to follow a beta distribution. The priors are uniform, on its mean and on the
    correlation between epochs of one task.
    """
    import numpy as np
    from scipy.special import betaln

    edges = np.linspace(0, 1, 2001)
    mean = ((edges[1:] + edges[:-1]) / 2)[:, None]
    weight = 1 / np.linspace(0.0125, 0.9875, 40)[None, :] - 1
    alpha, beta = mean * weight, (1 - mean) * weight
    likelihood = -len(tasks) * betaln(alpha, beta)
    for (solved, epochs), count in Counter(tasks).items():
        likelihood += count * betaln(alpha + solved, beta + epochs - solved)
    mass = np.cumsum(np.exp(likelihood - likelihood.max()).sum(axis=1))
    low, high = np.interp([0.025, 0.975], np.append(0, mass / mass[-1]), edges)
    none, every = all(solved == 0 for solved, _ in tasks), all(solved == epochs for solved, epochs in tasks)
    return (0.0 if none else float(low)), (1.0 if every else float(high))


def difference_interval(first: float, of_first: int, second: float, of_second: int) -> tuple[float, float]:
    """Newcombe's 95% interval for the first rate less the second, on separate tasks."""
    a, b = first / of_first, second / of_second
    (a_low, a_high), (b_low, b_high) = wilson(first, of_first), wilson(second, of_second)
    return a - b - math.hypot(a - a_low, b_high - b), a - b + math.hypot(a_high - a, b - b_low)


def sign_test(up: int, down: int) -> float:
    """The exact two-sided p. With one epoch a task, this is McNemar's exact test."""
    count = up + down
    whole = math.lgamma(count + 1) - count * math.log(2)
    terms = (whole - math.lgamma(k + 1) - math.lgamma(count - k + 1) for k in range(min(up, down) + 1))
    return min(1.0, 2 * math.fsum(map(math.exp, terms)))


def line(points: Sequence[tuple[float, float]]) -> tuple[float, float] | None:
    """The least-squares slope and intercept, if the points decide them."""
    if len({x for x, _ in points}) < 2:
        return None
    mean_x, mean_y = (math.fsum(values) / len(points) for values in zip(*points, strict=True))
    slope = sum((x - mean_x) * (y - mean_y) for x, y in points) / sum((x - mean_x) ** 2 for x, _ in points)
    return slope, mean_y - slope * mean_x


def slope_interval(points: Sequence[tuple[float, float]]) -> tuple[float, float] | None:
    if len(points) < 3 or line(points) is None:
        return None
    from scipy import stats

    fit = stats.linregress(*zip(*points, strict=True))
    spread = stats.t.ppf(0.975, len(points) - 2) * fit.stderr
    return (float(fit.slope - spread), float(fit.slope + spread)) if math.isfinite(spread) else None


def half_way(points: Sequence[tuple[float, float]]) -> float | None:
    """Where a falling logistic curve through (x, rate) crosses one half, if that is within the range of x."""
    import numpy as np
    from scipy.optimize import minimize

    x, rate = np.array(points).T
    centred = x - x.mean()

    def loss(fit: Sequence[float]) -> float:
        logit = fit[0] + fit[1] * centred
        # The small penalty keeps the slope finite where every short task is solved and no long one.
        return float((np.logaddexp(0, logit) - rate * logit).sum() + 0.01 * fit[1] ** 2)

    level, slope = minimize(loss, [0.0, 0.0]).x
    crossing = float(x.mean() - level / slope) if slope < 0 else math.inf
    return crossing if x.min() <= crossing <= x.max() else None
