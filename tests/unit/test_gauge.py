"""The gauge's null law and its sizing, against direct convolution and enumeration."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from dpaudit.core.events import GaussianEvent
from dpaudit.estimators import sums
from dpaudit.estimators.gauge import Gauge, Reading
from dpaudit.one_run import sizing


def test_p_values_are_those_of_direct_convolution_rounded_up():
    joined, step, law = np.arange(45), np.zeros(44**2 + 1), np.ones(1)
    step[joined**2] = stats.binom.pmf(joined, 500, 0.01)
    for _ in range(200):
        law = np.convolve(law, step[:901])[:10_000]
    chances = stats.norm.cdf(np.sqrt(np.arange(len(law)) / 8192) / 0.6)
    # The reference values were computed on a coarser grid, so they are a little larger.
    for agreeing, reference in ((7620, 0.141), (7680, 0.0125), (7760, 4.3e-5)):
        exact = law @ stats.binom.sf(agreeing - 1, 8192, chances)
        ours = Gauge(500, 8192).p_value(agreeing, (GaussianEvent(0.6, 200, 0.01),))
        assert exact <= ours <= 1.01 * exact and 0.92 * reference < ours <= reference


def test_pooled_runs_and_a_noise_schedule_are_enumeration_rounded_up():
    schedule = GaussianEvent(1.0, 2, 0.3), GaussianEvent(2.0, 1, 0.6)
    one_run = np.zeros(7)
    for joined in itertools.product(range(4), repeat=3):
        squares = np.sum((np.array(joined) / [1, 1, 2]) ** 2)
        chance = stats.norm.cdf(0.5 * math.sqrt(squares / 6))
        mass = stats.binom.pmf(joined, 3, [0.3, 0.3, 0.6]).prod()
        one_run += mass * stats.binom.pmf(np.arange(7), 6, chance)
    tails = np.convolve(one_run, one_run)[::-1].cumsum()[::-1]
    ours = [Gauge(3, 6, runs=2, share=0.5).p_value(count, schedule) for count in range(13)]
    assert (ours >= tails - 1e-15).all() and (ours <= 1.01 * tails).all()


def test_a_sum_too_wide_for_its_grid_is_rounded_up():
    coin = sums.Law(np.array([0.0, 1_000_003.0]), np.array([0.5, 0.5]))
    law = sums.of_sum([(coin, 400)], 1.0)
    for heads in (190, 220, 250):
        exact = stats.binom.sf(heads - 1, 400, 0.5)
        assert exact <= law.tail(heads * 1_000_003) <= exact + 1e-9


@pytest.mark.parametrize(
    ("noise", "rate", "steps", "records", "weights", "ratio"),
    [
        (0.8, 1 / 235, 705, 1800, 32_457, 0.89),
        (2.6, 0.08, 2500, 200, 44_497, 0.94),
        (0.6, 0.01, 100, 1000, 13_568, 0.84),
    ],
)
def test_reference_sizes_and_power(noise, rate, steps, records, weights, ratio):
    event = GaussianEvent(noise, steps, rate)
    gauge = Gauge.sized(records, event)
    found = gauge.shift((event,)) / gauge.detectable_shift((event,), 0.001)
    assert gauge.weights == weights and found == pytest.approx(ratio, abs=0.006)
    assert gauge.rough_noise_ratio(event, 0.001) == pytest.approx(found, abs=0.01)


@pytest.mark.parametrize("signs", itertools.product([0.7, 1.3], repeat=3))
def test_a_plan_that_is_off_by_30_percent_still_has_power(signs):
    gauge = sizing.for_plan(GaussianEvent(0.8, 705, 1 / 235), 60_000, 26_000, None, 1.0, 0.001)
    real = (GaussianEvent(0.8 * signs[0], round(705 * signs[1]), signs[2] / 235),)
    assert gauge.records <= 3000 and gauge.shift(real) / gauge.detectable_shift(real, 0.001) > 0.7


def test_a_zero_or_a_nan_disagrees_and_no_noise_reads_as_none():
    gauge, event = Gauge(10, 64), GaussianEvent(1.0, 10, 0.5)
    assert Reading.of(gauge, [np.resize([0, np.nan, np.inf, 1], 64)]).agreeing == 16
    noise = Reading.of(gauge, [np.ones(64)]).apparent_noise(event)
    assert noise.value == 0 and noise.interval(0.05) == (0, 0)
    lost = Reading.of(gauge, [np.resize([1.0, -1.0], 64)]).apparent_noise(event)
    assert lost.value is None and lost.interval(0.05)[0] > 1 and lost.interval(0.05)[1] == math.inf
