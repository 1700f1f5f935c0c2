import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from stockade.measure.runs import Meter, SampleRun, Setup, Usage, group
from stockade.measure.stats.curves import curve
from stockade.measure.stats.rates import success
from stockade.measure.stats.statistics import beta_binomial, difference_interval, half_way, sign_test, wilson


@given(st.integers(0, 300), st.integers(1, 300))
def test_wilson_and_the_sign_test_agree_with_scipy(up, down):
    test = stats.binomtest(up, up + down)
    assert wilson(up, up + down) == pytest.approx(tuple(test.proportion_ci(method="wilson")))
    assert sign_test(up, down) == pytest.approx(test.pvalue)


def test_known_values():
    assert wilson(0, 18) == (0, pytest.approx(0.176, abs=1e-3))
    assert sign_test(11, 3) == pytest.approx(0.057, abs=1e-3)
    assert sign_test(0, 0) == 1
    assert difference_interval(56, 70, 48, 80) == pytest.approx((0.0524, 0.3339), abs=1e-4)


def test_beta_binomial_is_the_beta_posterior_with_one_epoch_and_tighter_with_more():
    assert beta_binomial([(1, 1)] * 7 + [(0, 1)] * 8) == pytest.approx(stats.beta(8, 9).interval(0.95), abs=1e-3)
    (low, high), (wide_low, wide_high) = beta_binomial([(4, 10), (6, 10)] * 10), wilson(10, 20)
    assert wide_low < low < 0.5 < high < wide_high


def test_half_way_finds_a_known_crossing_and_never_extrapolates():
    lengths = np.linspace(0, 10, 40)
    assert half_way(list(zip(lengths, 1 / (1 + np.exp(lengths - 6)), strict=True))) == pytest.approx(6, abs=0.05)
    assert half_way([(length, 1.0) for length in lengths]) is None


_RUN = st.tuples(
    st.sampled_from("abc"),
    st.booleans(),
    st.sampled_from(["finished", "capped", "stopped", "errored", "refused"]),
    st.none() | st.integers(1, 200),
)


@given(st.lists(_RUN, min_size=1, max_size=12))
def test_the_curve_is_the_rate_at_every_budget_and_never_falls(made):
    runs = [
        SampleRun(Setup("b", "m"), task, "", "", solved, ending, Usage(), tokens)
        for task, solved, ending, tokens in made
    ]
    (series,) = group(runs)["b"]
    points = (curve(series, Meter.TOTAL, []) or {"points": []})["points"]
    for point in points:
        assert [point["rate"], point["at_most"]] == pytest.approx(success(series, point["tokens"])["range"], abs=1e-6)
    assert [point["rate"] for point in points] == sorted(point["rate"] for point in points)
