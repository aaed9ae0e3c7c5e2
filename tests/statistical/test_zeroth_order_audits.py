"""Noisy-ZOGD, DPZero and PAZO as audited."""

import math

import numpy as np
import pytest
import torch
from helpers import ROOT, rng
from scipy import special

from dpaudit import AuditError
from dpaudit.estimators.auc import separation
from dpaudit.mechanisms import NoisyZogd

VARIANTS = ["mix", "subspace", "orthonormal-subspace", "select", "fisher"]
FLAT = {"data": "quadratic", "dimension": 20, "smoothness": 0.0}


def test_directions_are_orthonormal_and_unbiased_in_sign():
    directions = NoisyZogd(directions=3)._draw(rng(0), torch.zeros(4000, 5, dtype=torch.float64))
    torch.testing.assert_close(directions @ directions.mT, torch.eye(3).double().expand(4000, 3, 3))
    assert directions.mean(0).abs().max() < 4 / math.sqrt(5 * 4000)


@pytest.mark.parametrize(
    "mechanism",
    [
        {
            "name": "noisy-zogd",
            "directions": 20,
            "learning_rate": 600.0,
            "noise_std": 0.002,
            "clip": 0.1,
            "steps": 40,
        },
        {"name": "dpzero", "directions": 8, "learning_rate": 0.3, "clip": 2.0},
        *({"name": "pazo", "variant": v, "learning_rate": 0.3, "clip": 3.0} for v in VARIANTS[:4]),
        {"name": "pazo", "variant": "fisher", "directions": 8, "learning_rate": 0.5, "clip": 2.0},
    ],
    ids=lambda mechanism: mechanism.get("variant", mechanism["name"]),
)
def test_each_learns_digits(audit, mechanism):
    noise = {} if "noise_std" in mechanism else {"noise_multiplier": 1.0, "steps": 100}
    recipe = {"models": 12, "task.model": "linear", "mechanism": mechanism | noise}
    assert audit(recipe=recipe).accuracy.mean > 0.5


@pytest.mark.parametrize(
    "mechanism",
    [
        {"name": "noisy-zogd", "directional_share": 1.0, "directions": 2},
        {"name": "dpzero"},
        *({"name": "pazo", "variant": variant} for variant in VARIANTS if variant != "select"),
        # A fixed loss cannot tell which way the candidates lie once the model has moved.
        {"name": "pazo", "variant": "select", "public_gradients": 2, "steps": 1},
    ],
    ids=lambda mechanism: mechanism.get("variant", mechanism["name"]),
)
def test_each_is_violated_with_40_percent_of_its_noise_and_not_with_all(audit, mechanism):
    mechanism = {"steps": 4, "adjacency": "replace-one"} | mechanism
    key = "noise_std" if mechanism["name"] == "noisy-zogd" else "noise_multiplier"
    claimed = 2 * math.sqrt(mechanism["steps"]) / (1000 if key == "noise_std" else 1)  # mu = 1
    recipe = {"task": FLAT, "mechanism": mechanism, f"claim.{key}": claimed}
    assert audit({f"mechanism.{key}": 0.4 * claimed}, recipe).verdict == "violated"
    assert audit({f"mechanism.{key}": claimed}, recipe).verdict != "violated"


def test_known_directions_are_tight_and_secret_ones_reach_four_fifths(audit):
    recipe, error = ROOT / "attacks/zogd-known-directions.toml", 3 * 0.031
    known = audit(recipe=recipe)
    assert known.threat_model == "known-directions"
    assert separation(known.auc) == pytest.approx(1, abs=error)
    predicted = math.sqrt(64 / math.pi) / special.poch(32, 0.5)
    secret = audit({"adversary.name": "steep-linear"}, recipe)
    assert separation(secret.auc) == pytest.approx(predicted, abs=error)
    gentle = audit({"adversary": {"name": "steep-linear", "slope": 1.0}}, recipe)
    assert separation(gentle.auc) == pytest.approx(1 / 8, abs=error)


@pytest.mark.parametrize("adjacency", ["replace-one", "add-remove"])
def test_on_a_quadratic_the_known_directions_score_is_a_likelihood_ratio(audit, adjacency):
    """For a true log ratio, members' mean tanh(s / 2) is their mean tanh(s / 2)^2."""
    task = {"dimension": 6, "strong_convexity": 0.2, "smoothness": 0.8}
    mechanism = {"directions": 2, "learning_rate": 2.0, "steps": 12, "noise_std": 0.002}
    settings = {"task": task, "mechanism": mechanism | {"adjacency": adjacency}, "models": 6000}
    settings["adversary.name"] = "known-directions"
    result = audit(settings, ROOT / "attacks/zogd-hidden-state.toml")
    belief = np.tanh(np.where(result.member, result.scores, -result.scores) / 2)
    excess = belief - belief**2
    assert abs(excess.mean()) < 4 * excess.std() / math.sqrt(6000) and belief.mean() > 0.1
    assert result.verdict != "violated"


def test_several_steep_canaries_are_accounted_with_the_losses_that_they_leave(audit):
    recipe, few = ROOT / "attacks/zogd-hidden-state.toml", {"task.records": 40, "models": 1000}
    few |= {"mechanism.noise_std": 0.2, "mechanism.steps": 30, "mechanism.radius": 1.5}
    one, many = (audit(few | {"adversary.canaries": count}, recipe) for count in (1, 16))
    assert many.upper_bounds["hidden_state"] > 1.1 * one.upper_bounds["hidden_state"]
    assert many.canaries == 16 and many.verdict != "violated" and many.mu_lower > 0.1
    unaccounted = lambda setup: setup.built_in("steep-linear", canaries=16)  # noqa: E731
    with pytest.raises(AuditError, match="a single canary only"):
        audit(few, recipe, adversary=unaccounted)
    descent = {"adversary": {"name": "steep-linear", "canaries": 4}}
    with pytest.raises(AuditError, match="a single canary only"):
        audit(descent, ROOT / "attacks/gd-hidden-state.toml")
