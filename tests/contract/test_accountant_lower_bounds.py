"""The lower bounds against which `dpaudit test-accountant` holds an accountant."""

import numpy as np
import pytest

from dpaudit import accountants
from dpaudit.accountant_tests import lower_bounds
from dpaudit.accountants.allocation.monte_carlo import Draws
from dpaudit.core.events import GaussianEvent


@pytest.mark.parametrize("seed", range(8))
def test_the_floor_is_under_the_pld_bound_and_close_to_it(seed):
    rng = np.random.default_rng(seed)
    adjacency, delta = "replace-one" if seed % 4 == 0 else "add-remove", 10 ** rng.uniform(-9, -4)
    event = GaussianEvent(
        rng.uniform(0.6, 3), int(10 ** rng.uniform(0, 3)), 10 ** rng.uniform(-2, -0.5), adjacency
    )
    upper = accountants.account(event, delta).epsilon
    assert 0.995 * upper < lower_bounds.of_transcript(event, delta, 0, 0).epsilon(delta) <= upper


def test_a_sampled_floor_never_rises_with_epsilon():
    # The one large term vanishes at epsilon 5, and takes all the sample variance with it.
    draws = Draws(np.r_[5.0, np.full(999, 50.0)], np.r_[1.0, np.full(999, 0.02)])
    floor = lower_bounds.Sampled(draws, cap=1.0, significance=0.05)
    deltas = [floor.delta(epsilon) for epsilon in np.linspace(0, 8, 33)]
    assert min(deltas) > 0 and (np.diff(deltas) <= 0).all()


@pytest.mark.parametrize("noise", [0.1, 0.2, 1.0])
@pytest.mark.parametrize(("rate", "steps"), [(1e-11, 3), (1e-13, 100), (1e-9, 1)])
def test_rounding_never_lifts_delta_above_the_chance_of_being_sampled(noise, rate, steps):
    found = lower_bounds.of_transcript(GaussianEvent(noise, steps, rate), 1e-10, 0, 0)
    assert found.delta(0) <= rate * steps
