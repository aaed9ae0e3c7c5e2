"""Adversaries who plant only data."""

import pytest

from dpaudit.estimators.auc import separation

# Sixteen full batches at a noise multiplier of 2 allow a mu of 2.
RECIPE = {
    "models": 1500,
    "task": {"model": "linear", "records": 200},
    "mechanism": {"steps": 16, "sample_rate": 1.0, "noise_multiplier": 2.0, "learning_rate": 4.0},
    "adversary": {"name": "clipbkd"},
}


@pytest.mark.parametrize("score", ["loss", "margin", "lira", "classifier"])
def test_every_score_finds_the_canary_and_none_exceeds_the_bound(audit, score):
    result = audit({"adversary.score": score}, recipe=RECIPE)
    assert 1.6 < result.mu_lower < 2 and result.verdict == "consistent"


@pytest.mark.parametrize("score", ["margin", "lira"])
def test_replacing_the_label_shows_more_than_removing_the_record(audit, score):
    settings = {"adversary.score": score, "mechanism.adjacency": "replace-one"}
    assert 2.1 < audit(settings, recipe=RECIPE).mu_lower < 4


def test_crafting_beats_mislabelling(audit):
    names = ("loss", "blank", "optimised")
    loss, blank, optimised = (audit({"adversary.name": n}, recipe=RECIPE).mu_lower for n in names)
    assert loss + 0.3 < min(blank, optimised) and optimised < 2


def test_copies_are_corrected_to_one_record(audit):
    result = audit({"adversary.copies": 4, "mechanism.noise_multiplier": 8.0}, recipe=RECIPE)
    assert separation(result.auc) > 1.6 and 0.4 < result.mu_lower < 0.5
    assert result.epsilon_lower < result.epsilon_upper and result.verdict == "consistent"
