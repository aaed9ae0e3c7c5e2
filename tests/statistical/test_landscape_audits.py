"""Audits of crafted landscapes, against the leakage that theory predicts."""

import pytest
from helpers import ROOT, sure

RIDGE, RATIO, SHUFFLE = (
    ROOT / "attacks" / f"{name}.toml" for name in ("landscape", "likelihood-ratio", "shuffle")
)


def test_the_ridge_keeps_mu_but_not_epsilon(audit):
    result = audit(recipe=RIDGE)
    mu, error = result.estimates["mu_at_threshold"].value, 0.0186  # By the delta method.
    assert mu == pytest.approx(1, abs=0.06)
    assert result.estimates["mu_by_auc"].value == pytest.approx(0.74, abs=0.05)
    assert result.mu_lower > mu - 3.5 * error and sure(result).mu_lower < 1
    assert result.verdict == "consistent"
    assert result.heuristics["exact_landscape"] == pytest.approx(1.1038, abs=1e-3)
    assert sure(result).epsilon_lower < 1.1038 < 3.5 < result.epsilon_gaussian
    assert "not a bound" in result.epsilon_gaussian_condition
    assert "not Gaussian" in result.warnings[0]


def test_a_flat_loss_hides_the_insertion_in_all_the_noise(audit):
    result = audit({"adversary.slope": 0.0}, recipe=RIDGE)
    assert result.estimates["mu_by_auc"].value == pytest.approx(0.2, abs=0.05)
    assert not result.warnings


def test_the_non_linear_adversary_matches_seeing_every_iterate(audit):
    size = {"models": 16000}
    assert audit(size, recipe=RATIO).auc == pytest.approx(0.795, abs=0.011)
    linear = audit(size | {"adversary.name": "random-dimension"}, recipe=RATIO)
    assert linear.auc == pytest.approx(0.757, abs=0.011)


def test_shuffling_violates_its_poisson_claim(audit):
    result = audit({"models": 10000, "claim.sampling": "poisson"}, recipe=SHUFFLE)
    assert result.verdict == "violated" and result.claim.epsilon == pytest.approx(0.718, abs=0.01)
    assert result.epsilon_lower < result.epsilon_upper


@pytest.mark.parametrize(
    ("recipe", "settings", "auc"),
    [
        (RATIO, {}, 0.795),
        (
            RIDGE,
            {"mechanism.batch_size": 128},
            0.70,
        ),  # Each of 64 ridges has an eighth of the slope.
        (SHUFFLE, {"mechanism.sample_rate": 0.25, "mechanism.steps": 16}, 0.79),
    ],
    ids=["likelihood-ratio", "ridge", "shuffle"],
)
def test_many_canaries_each_leave_their_own_trace(audit, recipe, settings, auc):
    result = audit(settings | {"models": 300, "adversary.canaries": 64}, recipe=recipe)
    assert result.auc == pytest.approx(auc, abs=0.015) and result.verdict != "violated"
    assert 0.5 < sure(result).epsilon_lower < result.epsilon_upper
