"""The gauge's law, sizing and tally, against direct convolution, enumeration and dense tensors."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from dpaudit.core.events import GaussianEvent
from dpaudit.estimators import sums
from dpaudit.gauge import rank_one, sizing
from dpaudit.gauge.design import Gauge
from dpaudit.gauge.reading import Reading
from dpaudit.gauge.tally import Tally


def chance_of_winning(nats, squares):
    """That of an event with the chance exp(-nats), under sqrt(squares)-Gaussian DP."""
    return stats.norm.cdf(np.sqrt(squares) + stats.norm.ppf(math.exp(-nats)))


def test_p_values_are_those_of_direct_convolution_rounded_up():
    joined, step, law = np.arange(31), np.zeros(901), np.ones(1)
    step[joined**2] = stats.binom.pmf(joined, 100, 0.01)
    for _ in range(100):
        law = np.convolve(law, step)[:2000]
    for nats in (290, 380, 500):
        exact = law @ chance_of_winning(nats, np.arange(len(law)) / 0.36)
        ours = Gauge(100, 8192).p_value(nats, (GaussianEvent(0.6, 100, 0.01),))
        assert 1e-7 < exact <= ours <= 1.01 * exact


def test_pooled_runs_and_a_noise_schedule_are_enumeration_rounded_up():
    schedule = GaussianEvent(1.0, 2, 0.3), GaussianEvent(2.0, 1, 0.6)
    joined = np.array([*itertools.product(range(4), repeat=6)])
    masses = stats.binom.pmf(joined, 3, [0.3, 0.3, 0.6] * 2).prod(1)
    squares = np.square(0.5 * joined / ([1, 1, 2] * 2)).sum(1)
    for nats in (0.5, 3, 9):
        exact = masses @ chance_of_winning(nats, squares)
        assert exact <= Gauge(3, 64, 2, 0.5).p_value(nats, schedule) <= 1.01 * exact


def test_a_sum_too_wide_for_its_grid_is_rounded_up():
    coin = sums.Law(np.array([0.0, 1_000_003.0]), np.array([0.5, 0.5]))
    law = sums.of_sum([(coin, 400)], 1.0)
    for heads in (190, 220, 250):
        exact = stats.binom.sf(heads - 1, 400, 0.5)
        assert exact <= law.tail(heads * 1_000_003) <= exact + 1e-9


@pytest.mark.parametrize(
    ("noise", "rate", "steps", "weights", "records", "ratio"),
    [
        (0.8, 1 / 235, 705, 32_000, 526, 0.70),
        (0.8, 1 / 235, 705, 300_000, 1438, 0.84),
        (2.6, 0.08, 2500, 400_000, 200, 0.89),
    ],
)
def test_reference_sizes_and_power(noise, rate, steps, weights, records, ratio):
    gauge, schedule = Gauge(records, weights), (GaussianEvent(noise, steps, rate),)
    found = gauge.shift(schedule) / gauge.detectable_shift(schedule, 0.001)
    assert found == pytest.approx(ratio, abs=0.015)
    assert gauge.rough_noise_ratio(schedule, 0.001) == pytest.approx(found, abs=0.01)


@pytest.mark.parametrize("signs", itertools.product([0.7, 1.3], repeat=3))
def test_a_plan_that_is_off_by_30_percent_still_has_power(signs):
    plan = GaussianEvent(0.8, 705, 1 / 235)
    gauge = sizing.for_plan(plan, 60_000, 26_000, sizing.SizeLimits(), 1.0, 0.001)
    real = (GaussianEvent(0.8 * signs[0], round(705 * signs[1]), signs[2] / 235),)
    assert gauge.records <= 1800 and gauge.shift(real) / gauge.detectable_shift(real, 0.001) > 0.6


def test_a_budget_is_kept_and_a_larger_one_detects_more():
    plan, ratios = GaussianEvent(0.8, 705, 1 / 235), []
    for share, weights in ((0.005, 10**6), (0.01, 10**6), (0.05, 10**5), (0.05, 10**6)):
        gauge = sizing.for_plan(
            plan, 60_000, 1, sizing.SizeLimits(None, share, weights), 1.0, 0.001
        )
        assert gauge.records <= 60_000 * share and gauge.weights <= weights
        ratios.append(gauge.rough_noise_ratio((plan,), 0.001))
    assert ratios == sorted(ratios)


def test_a_zero_or_a_nan_wins_nothing_and_no_noise_reads_as_none():
    gauge, event = Gauge(10, 640), GaussianEvent(1.0, 10, 0.5)
    assert Reading.of(gauge, [np.resize([0, np.nan, np.inf], 640)]).winnings == 0
    plain = Reading.of(gauge, [np.ones(640)])
    assert plain.winnings == pytest.approx((640 - 32) * math.log(2))
    assert plain.apparent_noise(event).interval(0.05) == (0, 0)
    lost = Reading.of(gauge, [np.resize([1.0, -1.0], 640)]).apparent_noise(event)
    assert lost.value is None and lost.interval(0.05)[0] > 1 and lost.interval(0.05)[1] == math.inf


def test_a_tally_undoes_the_steps_sizes_and_is_void_once_changed():
    rng = np.random.default_rng(0)
    signs, steps = rng.choice([-1.0, 1.0], 4000), rng.standard_normal((20, 4000))
    path, tally = np.cumsum(steps * np.geomspace(1, 0.01, 20)[:, None], 0), Tally(signs)
    for weights in (np.zeros(4000), *path[:-1], path[-2]):
        tally.observe(weights)
    saved = tally.packed(path[-1])
    read = Tally.unpacked(saved, path[-1], signs)
    assert (tally.steps, read.steps) == (19, 20) and np.linalg.norm(saved) < 1e-12
    assert np.corrcoef([steps.sum(0), *read.sums]).min() > 0.99
    assert read.covers(20) and not (read.covers(19) or read.covers(22))
    assert not (
        Tally.unpacked(saved, path[-2], signs) or Tally.unpacked(saved / 2, path[-1], signs)
    )
    read.observe(path[-1] + signs)
    assert not read.covers(21)


@pytest.mark.parametrize(
    ("operation", "is_quick"),
    [
        (lambda g: g.reshape(len(g), -1).norm(2, dim=-1), True),
        (lambda g: torch.linalg.vector_norm(g.detach(), dim=(1, 2), keepdim=True), True),
        (lambda g: torch.einsum("i,i...", torch.arange(4.0), g.to(torch.float32)), True),
        (lambda g: torch.einsum("n...j,n...j->n", g, g), True),
        (lambda g: g.mul_(torch.arange(7) % 2).norm(dim=2), True),
        (lambda g: (g * torch.arange(4.0)[:, None, None]).norm(), True),
        (lambda g: nn.functional.linear(g.flatten(1), torch.ones(2, 7)), True),
        (lambda g: g.norm(1, dim=2), False),
        (lambda g: g.norm(dim=0), False),
        (lambda g: torch.cat([g, g]).sum(0), False),
        (lambda g: (g.view(4, 7).clamp_(max=0.1), g.norm(dim=2))[1], False),
        (lambda g: (g.data[1].zero_(), g.sum(2))[1], False),
    ],
)
def test_a_batch_of_rank_one_acts_as_the_whole_would(operation, is_quick):
    rows, vector = torch.tensor([0.0, 2, -3, 1]), torch.linspace(-1, 2, 7)
    batch = rank_one.outer(rows, vector, 3)
    torch.testing.assert_close(operation(batch), operation(torch.outer(rows, vector)[:, None]))
    assert (batch.factors.dense is None) == is_quick
