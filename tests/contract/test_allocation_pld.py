"""The allocation PLD, and its reduction of correlated noise, against independent estimates."""

import itertools
import math
import os
import pickle
import subprocess
import sys

import numpy as np
import PLD_accounting
import pytest
from helpers import BALLS_IN_BINS, bins_mechanism, bins_settings, experiment_for
from scipy import special

import dpaudit
from dpaudit import AuditError, accountants
from dpaudit.accountants import allocation
from dpaudit.accountants.allocation import monte_carlo, random_allocation
from dpaudit.core.events import RedrawnEvent


def bound(*values, delta=1e-5):
    return allocation.allocation_pld(bins_mechanism(*values)[1], delta).epsilon(delta)


@pytest.mark.parametrize(
    ("values", "at_most", "truth"),
    [(("bsr", 4, 100, 1, 2.0), 0.377, 0.315), (("bisr", 4, 100, 4, 4.0), 0.749, 0.449)],
)
def test_reference_values(values, at_most, truth):
    assert truth < bound(*values) <= at_most


def test_identity_is_within_three_percent_of_the_packages_lower_bound():
    lower = PLD_accounting.gaussian_allocation_epsilon_configurable(
        params=PLD_accounting.PrivacyParams(sigma=1, num_steps=50, delta=1e-5),
        config=PLD_accounting.AllocationSchemeConfig(
            loss_discretization=0.02, tail_truncation=1e-9
        ),
        bound_type=PLD_accounting.BoundType.IS_DOMINATED,
    )
    assert lower < bound("identity", 1, 50, 4, 2.0) < 1.03 * lower


@pytest.mark.parametrize("seed", range(8))
def test_the_bound_is_never_below_the_monte_carlo_interval(seed):
    rng = np.random.default_rng(seed)
    strategy = str(rng.choice(["bsr", "bisr", "bandmf", "blt"]))
    bands, bins, epochs = (int(rng.integers(*ends)) for ends in ((2, 6), (5, 30), (1, 4)))
    event = bins_mechanism(strategy, bands, bins, epochs, float(rng.uniform(1, 4)))[1]
    low = monte_carlo.estimate(event, 1e-4)[1]
    assert low <= allocation.allocation_pld(event, 1e-4).epsilon(1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_each_reduction_dominates_every_set_of_bins_that_it_may_reveal(seed):
    rng = np.random.default_rng(seed)
    bins = int(rng.integers(3, 14))
    means = np.triu(np.tril(rng.random((bins, bins))), -int(rng.integers(1, 4)))
    gram, found = means.T @ means, 0
    for one, shift in itertools.product(random_allocation.reductions(gram), range(bins)):
        chosen = (shift + np.arange(one.bins) * bins // one.bins) % bins
        dominating = one.common + one.own * np.eye(one.bins)
        assert len(set(chosen)) == one.bins
        assert (gram[np.ix_(chosen, chosen)] <= dominating + 1e-12).all()
        found += 1
    assert found


def test_kahanes_step_by_sampling_both_directions():
    """Raising the Gram matrix's entries raises delta."""
    gram = bins_mechanism("bisr", 3, 6, 2, 1.5)[1].gram
    whole = next(random_allocation.reductions(gram))
    normal = np.random.default_rng(0).normal(size=(200_000, 6))

    def deltas(gram):
        ratio = np.exp(normal @ np.linalg.cholesky(gram).T - gram.diagonal() / 2).mean(1)
        return np.array([np.maximum(ratio - 2, 0).mean(), np.maximum(1 - 2 * ratio, 0).mean()])

    assert (deltas(gram) < deltas(whole.common + whole.own * np.eye(6))).all()


def test_redrawn_bins_against_sampling():
    rng, (bins, epochs, noise) = np.random.default_rng(0), (10, 5, 1.0)
    outputs = rng.normal(size=(100_000, epochs, bins)) / noise
    outputs[..., 0] += noise**-2
    losses = (special.logsumexp(outputs - noise**-2 / 2, axis=2) - math.log(bins)).sum(1)
    found = accountants.account(RedrawnEvent(noise, bins * epochs, bins), 0.01).epsilons
    assert np.maximum(-np.expm1(found["allocation_pld"] - losses), 0).mean() == pytest.approx(
        0.01, rel=0.1
    )
    assert found["allocation_pld"] < found["renyi"] < found["unamplified"]


def test_redrawn_bins_are_trained_as_accounted(audit):
    settings = {"sampling": "random-allocation", "batches_per_epoch": 4, "epochs": 4}
    recipe = {"mechanism": settings | {"noise_multiplier": 0.7}, "task.data": "flat"}
    own = audit({"adversary.name": "transcript", "models": 2000}, recipe)
    assert own.verdict == "consistent" and own.detectable_noise_ratio > 0.8
    fixed = {"mechanism.sampling": "balls-in-bins", "claim.sampling": "random-allocation"}
    assert (
        audit(fixed | {"adversary.name": "transcript", "models": 2000}, recipe).verdict
        == "violated"
    )
    with pytest.raises(AuditError, match="balls-in-bins"):
        audit({"mechanism.strategy": "bsr"}, recipe)


@pytest.mark.slow
def test_calibration_uses_it():
    settings = bins_settings("identity", 1, 12, 1, None, epsilon=1.0)
    result = dpaudit.account(BALLS_IN_BINS, settings)
    assert result.upper_bounds["allocation_pld"] == pytest.approx(1, abs=0.01)
    assert result.epsilon_upper <= 1 < result.upper_bounds["renyi"]


def test_the_package_runs_compiled_and_writes_no_cache(monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", "cache")
    code = (
        "from dpaudit.accountants.allocation.random_allocation import Allocation\n"
        "Allocation(own=0.25, common=0, bins=4, epochs=1).profile(True, 1e-3, coarseness=8)\n"
        "from PLD_accounting.geometric_convolution import _numba_geometric_kernel as kernel\n"
        "assert kernel.signatures"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not os.path.exists("cache")


def test_a_users_accountant_reads_the_fields_of_both_parts_of_the_event():
    experiment = experiment_for(BALLS_IN_BINS, bins_settings("bsr", 2, 3, 2, 1.0))
    mechanism = experiment.recipe.mechanism
    event = pickle.loads(pickle.dumps(mechanism.event(experiment)))
    np.testing.assert_allclose(event.matrix @ mechanism.sampler.participation(6), event.means)
    assert event.learning_rate == mechanism.learning_rate and not hasattr(event, "sample_rate")
    assert all(hasattr(event, name) for name in event.described())
