"""The gauge's level, power and interval on simulated runs. benchmarks/gauge.py does more."""

import dataclasses

import numpy as np
import pytest
from scipy import stats
from simulation import TRAININGS, after_sgd

from dpaudit.core.events import GaussianEvent
from dpaudit.gauge.design import Gauge
from dpaudit.gauge.reading import Reading

SHORT, REAL = GaussianEvent(0.8, 30, 0.05), GaussianEvent(0.8, 705, 1 / 235)
SMALL, RUNS = Gauge(60, 2048), 100


def readings(name, event=SHORT):
    rng = np.random.default_rng(0)
    return [TRAININGS[name].reading(rng, SMALL, event) for _ in range(RUNS)]


@pytest.mark.parametrize("name", ["SGD", "Adam", "Masking", "Local steps"])
def test_no_training_is_rejected_more_often_than_the_level(name):
    allowed = SMALL.allowed((SHORT,), 0.05)
    assert sum(one.winnings > allowed for one in readings(name)) <= stats.binom.ppf(
        0.999, RUNS, 0.05
    )


def test_the_bets_are_fair_on_weights_that_ignore_the_signs():
    """Whatever those weights are, winnings of l nats have a chance of at most exp(-l)."""
    rng, gauge = np.random.default_rng(0), Gauge(1, 128)
    weights = rng.standard_cauchy((3, 128))
    won = [Reading.of(gauge, [weights * rng.choice([-1, 1], 128)]).winnings for _ in range(1500)]
    assert np.mean(np.array(won) > 1) <= np.exp(-1) and np.mean(np.array(won) > 4) <= np.exp(-4)
    assert np.ptp(won) > 1


@pytest.mark.parametrize("name", [name for name in TRAININGS if "decay" in name])
def test_the_interval_and_the_power_hold_under_schedules_and_decay(name):
    intervals = [one.apparent_noise(SHORT).interval(0.05) for one in readings(name)]
    assert sum(low <= 0.8 <= high for low, high in intervals) >= stats.binom.ppf(0.001, RUNS, 0.9)
    ratio = SMALL.shift((SHORT,)) / SMALL.detectable_shift((SHORT,), 0.001)
    short, allowed = (
        dataclasses.replace(SHORT, noise_multiplier=0.8 * ratio),
        SMALL.allowed((SHORT,), 0.001),
    )
    caught = sum(one.winnings > allowed for one in readings(name, short))
    assert caught >= stats.binom.ppf(0.001, RUNS, 0.75)


@pytest.mark.parametrize("runs", [1, 4])
def test_the_printed_ratio_is_caught_four_times_in_five(runs):
    gauge, rng = Gauge(300, 8192, runs), np.random.default_rng(0)
    ratio = gauge.shift((REAL,)) / gauge.detectable_shift((REAL,), 0.001)
    short, allowed = (
        dataclasses.replace(REAL, noise_multiplier=0.8 * ratio),
        gauge.allowed((REAL,), 0.001),
    )
    won = [Reading.of(gauge, after_sgd(rng, gauge, short)).winnings for _ in range(300)]
    assert np.mean(np.array(won) > allowed) == pytest.approx(0.82, abs=4 * 0.023)


@pytest.mark.parametrize("share", [0.1, 0.4, 1, 2])
def test_the_interval_covers_the_real_noise(share):
    gauge, noise, rng = Gauge(400, 8192), 0.8 * share, np.random.default_rng(0)
    real = dataclasses.replace(REAL, noise_multiplier=noise)
    found = [
        Reading.of(gauge, after_sgd(rng, gauge, real)).apparent_noise(REAL) for _ in range(300)
    ]
    missed = sum(not low <= noise <= high for low, high in (one.interval(0.05) for one in found))
    assert 2 <= missed <= stats.binom.ppf(0.9999, 300, 0.05)
    assert np.median([one.value for one in found]) == pytest.approx(noise, rel=0.02)
