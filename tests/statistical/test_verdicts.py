"""The validity, power and tightness of whole audits of DP-SGD."""

import numpy as np
import pytest
import torch
from helpers import job_for, toy

import dpaudit
from dpaudit.estimators import auc, tail
from dpaudit.estimators.ranks import Ranking


@pytest.mark.every_stop
def test_correct_training_is_consistent_and_the_audit_tight(audit):
    result = audit({"models": 5000, "mechanism.steps": 16, "mechanism.epsilon": 4.0})
    assert result.verdict == "consistent" and result.detectable_noise_ratio > 0.75
    assert result.epsilon_upper == pytest.approx(4)
    assert auc.separation(result.auc) == pytest.approx(0.925, abs=0.1)
    assert result.epsilon_clopper_pearson < result.epsilon_lower < result.epsilon_gaussian
    assert [stop.steps for stop in result.trajectory] == [2, 4, 6, 8, 10, 12, 14, 16]


def test_three_quarters_of_the_claimed_noise_is_violated(audit):
    noise = {"mechanism.noise_multiplier": 0.75 * 4.3, "claim.noise_multiplier": 4.3}
    result = audit({"models": 2000, "mechanism.steps": 16, **noise})
    assert result.verdict == "violated" and result.claim.epsilon < result.epsilon_upper


@pytest.mark.parametrize("seed", range(4))
def test_24_models_are_inconclusive(audit, seed):
    assert audit({"models": 24, "seed": seed}).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("noise", "epsilon", "verdict"),
    [(0.0, 1.0, "violated"), (8.0, 1.0, "inconclusive"), (0.0, 6.0, "inconclusive")],
)
def test_a_claim_of_one_epsilon(audit, noise, epsilon, verdict):
    assert audit({"mechanism.noise_multiplier": noise, "claim.epsilon": epsilon}).verdict == verdict


def test_one_epsilon_is_consistent_only_with_power_against_half_the_noise(audit):
    flat = {"task.data": "flat", "task.dimension": 1, "models": 200_000, "claim.epsilon": 1.0}
    result = audit(flat | {"mechanism.epsilon": 1.0})
    assert result.verdict == "consistent" and 0.5 < result.detectable_noise_ratio < 0.75


@pytest.mark.parametrize(
    ("trained", "claimed"),
    [({"sampling": "shuffle"}, {"sampling": "poisson"}), ({}, {"noise_multiplier": 2.02})],
)
def test_a_false_premise_is_never_consistent(audit, trained, claimed):
    result = audit({"models": 2000, "task.data": "flat", "mechanism": trained, "claim": claimed})
    (inspection,) = result.inspections
    assert result.verdict == "inconclusive" and "premise is false" in result.cause
    assert {inspection.name: inspection.claimed} == claimed and not inspection.holds


def test_more_noise_than_claimed_is_no_false_premise(audit):
    result = audit({"models": 2000, "task.data": "flat", "claim.noise_multiplier": 1.9})
    assert result.verdict == "consistent" and result.inspections[0].holds


def test_replace_one_doubles_the_separation_and_breaks_an_add_remove_claim(audit):
    adjacency = {"mechanism.adjacency": "replace-one", "claim.adjacency": "add-remove"}
    result = audit({"models": 1000, **adjacency})
    assert auc.separation(result.auc) == pytest.approx(2, abs=0.25)
    assert result.epsilon_upper == pytest.approx(9.997256) and result.verdict == "violated"


def test_a_canary_with_no_effect_shows_leakage_at_most_at_the_stated_rate():
    """1,000 audits of 64 trained models, with one block for each."""
    settings = {
        "models": 256_000,
        "task.model": "linear",
        "mechanism": {"steps": 2, "batch_size": 8},
    }
    job = job_for(settings | {"adversary.name": "<python>"}, data=toy(), adversary=no_effect)
    positives = np.zeros(2)
    for index in range(1000):
        block = job(index)
        scores, member = block["scores"][:64, -1, 0], block["member"][:64, 0]
        ranking = Ranking.of(scores[member], scores[~member])
        epsilon = tail.epsilon_lower(tail.counts(ranking), 1e-5, 0.05)
        positives += [epsilon > 0, auc.mu_lower(ranking, 0.05) > 0]
    assert positives.max() <= 73


def no_effect(setup):
    real = setup.pushing(torch.ones_like(setup.start), "")
    return dpaudit.Strategy(setup.pushing(0 * setup.start, "").canary, real.attack, "No effect.")


def test_an_attack_without_power_is_inconclusive(audit):
    assert audit({"models": 1000}, adversary=no_effect).verdict == "inconclusive"
