"""The hidden-state bound of projected noisy gradient descent."""

import math

import numpy as np
import pytest
from helpers import ROOT, experiment_for

import dpaudit
from dpaudit import AuditError
from dpaudit.accountants import hidden_state
from dpaudit.core.profiles import GaussianProfile

RECIPE = ROOT / "attacks/gd-hidden-state.toml"


def mu(**settings):
    experiment = experiment_for(RECIPE, {key.replace("__", "."): v for key, v in settings.items()})
    return hidden_state.account(experiment.recipe.mechanism.event(experiment), 1e-5).mu


def test_reference_values_and_calibration():
    bounds = dpaudit.account(RECIPE).upper_bounds
    assert (bounds["hidden_state"], bounds["gaussian"]) == pytest.approx((4.38, 11.85), abs=0.01)
    calibrated = dpaudit.account(RECIPE, {"mechanism.epsilon": bounds["hidden_state"]})
    assert calibrated.noise_multiplier == pytest.approx(4.36)


@pytest.mark.parametrize("seed", range(20))
def test_it_is_never_below_the_exact_quadratic_case(seed):
    """Each coordinate is a linear recursion, whose best canary alternates its sign if need be."""
    rng = np.random.default_rng(seed)
    least, steps, decay = rng.uniform(0, 0.5), int(rng.integers(1, 300)), rng.choice([0, 0.1])
    task = {"strong_convexity": least, "smoothness": least + rng.uniform(0, 0.4), "records": 10**5}
    real = np.array([least, task["smoothness"]]) * 10**5 / (10**5 - 1) + decay
    rate = rng.uniform(0.05, 1.99) / real[1]
    weights = np.abs(1 - rate * real)[:, None] ** np.arange(steps)
    exact = (weights.sum(1) / np.linalg.norm(weights, axis=1)).max() / 4.36
    found = mu(task=task, mechanism={"learning_rate": rate, "steps": steps, "weight_decay": decay})
    assert exact <= found <= 1.001 * exact


def test_on_convex_losses_it_levels_off_and_holds_against_a_clamped_walk():
    flat = {"task": {"data": "quadratic", "strong_convexity": 0.0, "records": 2}}
    walk = {"learning_rate": 0.5, "noise_multiplier": 4.0}  # The ball is 8 pushes wide.
    found = [mu(**flat, mechanism=walk | {"steps": steps}) for steps in (4, 100, 10**6)]
    assert found == pytest.approx([2 / 4, 2 * math.sqrt(8) / 4, 2 * math.sqrt(8) / 4])
    rng, ends = np.random.default_rng(0), np.zeros((2, 100_000))
    for _ in range(100):
        ends = np.clip(ends + rng.normal([[1], [0]], 4, ends.shape), -4, 4)
    assert (ends[0] == 4).mean() - (ends[1] == 4).mean() < GaussianProfile(found[1]).delta(
        np.zeros(1)
    )


def test_replace_one_doubles_it():
    assert mu(mechanism__adjacency="replace-one") == pytest.approx(2 * mu())


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"task.records": 1}, "there are none"),
        ({"mechanism.clip": 0.4}, "never clipped"),
        ({"mechanism.learning_rate": 4.2}, "do not expand"),
        ({"mechanism.momentum": 0.5}, "no momentum"),
        ({"mechanism.schedule": "cosine"}, "constant step"),
        ({"mechanism.sample_rate": 0.5}, "every step"),
        ({"adversary.period": 2}, "every step"),
        ({"mechanism.sampling": "shuffle"}, "every step"),
        ({"adversary.name": "transcript"}, "final model only"),
    ],
)
def test_it_refuses_what_it_cannot_vouch_for(settings, reason):
    assert reason in dpaudit.account(RECIPE, settings).refusals["hidden_state"]


def test_real_tasks_must_vouch_for_their_constants():
    mechanism = {"sample_rate": 1.0, "radius": 1.0, "clip": 8.0, "steps": 2000}
    linear = {"model": "linear", "regularization": 0.1}
    result = dpaudit.account({"mechanism": mechanism, "task": linear})
    assert result.epsilon_upper == result.upper_bounds["hidden_state"] < result.upper_bounds["pld"]
    assert "vouch" in dpaudit.account({"mechanism": mechanism}).refusals["hidden_state"]


def test_noisy_zogd_also_needs_other_records():
    result = dpaudit.account(ROOT / "attacks/zogd-hidden-state.toml", {"task.records": 1})
    assert "there are none" in result.refusals["hidden_state"]


def test_the_audit_meets_the_bound_and_stays_in_the_ball(audit):
    result = audit(recipe=RECIPE)
    assert result.verdict == "consistent"
    assert 0.85 * result.epsilon_upper < result.epsilon_gaussian
    assert np.abs(audit({"mechanism.radius": 1e-4, "models": 50}, RECIPE).scores).max() <= 1e-4
    with pytest.raises(AuditError, match="single canary"):
        audit({"adversary.canaries": 2}, RECIPE)


def test_a_standardised_tables_bounds_state_their_premise():
    np.savetxt(
        "table.csv", np.c_[np.arange(300) % 7, np.arange(300) % 2], "%d", ",", header="x,label"
    )
    shown = str(dpaudit.account({"task.data": "table.csv"}))
    assert "only if the features' statistics are public" in shown and "standardised" in shown
    assert "statistics" not in str(
        dpaudit.account({"task.data": "table.csv", "task.standardize": False})
    )
