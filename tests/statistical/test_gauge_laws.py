"""The gauge's size, power and interval on simulated runs. benchmarks/gauge.py does more."""

import dataclasses

import numpy as np
import pytest
import simulation
from scipy import stats

from dpaudit.core.events import GaussianEvent
from dpaudit.estimators.gauge import Gauge, Reading

SHORT, REAL = GaussianEvent(0.6, 12, 0.01), GaussianEvent(0.8, 705, 1 / 235)


@pytest.mark.parametrize("name", simulation.ENDINGS)
def test_no_ending_is_rejected_more_often_than_the_level(name):
    gauge = Gauge.sized(500, SHORT)
    along = simulation.movements(np.random.default_rng(0), gauge, SHORT, 2000, name)
    rejected = ((along > 0).sum(1) > gauge.allowed((SHORT,), 0.05)).sum()
    assert rejected <= stats.binom.ppf(0.9999, 2000, 0.05)
    if name == "Knows each step's count":  # The test is exact for it, and not merely safe.
        assert rejected >= stats.binom.ppf(0.0001, 2000, 0.04)


@pytest.mark.parametrize("runs", [1, 4])
def test_the_printed_ratio_is_caught_four_times_in_five(runs):
    gauge = dataclasses.replace(Gauge.sized(900, REAL), runs=runs)
    ratio = gauge.shift((REAL,)) / gauge.detectable_shift((REAL,), 0.001)
    short = dataclasses.replace(REAL, noise_multiplier=0.8 * ratio)
    along = simulation.after_sgd(np.random.default_rng(0), gauge, short, 400 * runs)
    caught = (along > 0).reshape(400, -1).sum(1) > gauge.allowed((REAL,), 0.001)
    assert caught.mean() == pytest.approx(0.8, abs=4 * 0.02)


@pytest.mark.parametrize("share", [0.1, 0.4, 1, 4])
def test_the_interval_covers_the_real_noise(share):
    gauge, noise = Gauge.sized(900, REAL), 0.8 * share
    real = dataclasses.replace(REAL, noise_multiplier=noise)
    along = simulation.after_sgd(np.random.default_rng(0), gauge, real, 400)
    found = [Reading.of(gauge, [one]).apparent_noise(REAL) for one in along]
    missed = sum(not low <= noise <= high for low, high in (one.interval(0.05) for one in found))
    assert 2 <= missed <= stats.binom.ppf(0.9999, 400, 0.05)
    assert np.median([one.value for one in found]) == pytest.approx(noise, rel=0.02)
