"""Bounds on the epsilon of noise schedules, and of batches of one size."""

import dp_accounting
import numpy as np
import pytest

from dpaudit.accountants import fixed_size, schedules
from dpaudit.core.profiles import GaussianProfile


def reference(stretches, delta=1e-5):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for noise, rate, steps in stretches:
        step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        accountant.compose(step, steps)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize(
    ("stretches", "width"),
    [
        ([(0.7, 0.01, 100), (1.1, 0.02, 300)], 0.005),
        ([(0.9, 0.01, 100), (4.0, 1.0, 2)], 0.005),
        ([(noise, 0.01, 10) for noise in np.linspace(1, 1.3, 30)], 0.03),
    ],
)
def test_a_schedules_bounds_enclose_dp_accountings_epsilon(stretches, width):
    schedule, expected = schedules.merged(stretches), reference(stretches)
    lower, upper = schedules.lower_bound(schedule, 1e-5), schedules.account(schedule, 1e-5).epsilon
    assert (1 - width) * expected < lower <= min(expected, upper)
    assert 0.999 * expected < upper < (1 + width) * expected
    assert 0.999 * expected < schedules.fine_epsilon(schedule, 1e-5) < 1.005 * expected


@pytest.mark.parametrize(
    ("noise", "batches", "expected"),
    [(1.1, 235, 2.978), (0.8, 235, 5.554), (1, 100, 4.063), (2, 100, 0.484)],
)
def test_the_shuffling_bound(noise, batches, expected):
    found = fixed_size.shuffled(noise, batches, 1 / batches, 1e-5)
    assert found == pytest.approx(expected, abs=1e-3)
    assert found < GaussianProfile(1 / noise).epsilon(1e-5)


def test_one_full_batch_is_the_gaussian_mechanism():
    exact = GaussianProfile(1 / 0.8).epsilon(1e-5)
    for bound in (fixed_size.shuffled, fixed_size.independent):
        assert exact - 1e-3 < bound(0.8, 1, 1.0, 1e-5) <= exact
