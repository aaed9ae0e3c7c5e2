"""Adversaries who plant only data."""

import pytest
from helpers import CLIPBKD, sure

from dpaudit.estimators.auc import separation


@pytest.mark.parametrize("score", ["loss", "margin", "lira", "classifier"])
def test_every_score_finds_the_canary_and_none_exceeds_the_bound(audit, score):
    result = audit({"adversary.score": score}, recipe=CLIPBKD)
    assert result.mu_lower > 1.6 and sure(result).mu_lower < 2
    assert result.verdict == "consistent"


@pytest.mark.parametrize("score", ["margin", "lira"])
def test_replacing_the_label_shows_more_than_removing_the_record(audit, score):
    settings = {"adversary.score": score, "mechanism.adjacency": "replace-one"}
    result = audit(settings, recipe=CLIPBKD)
    assert result.mu_lower > 2.1 and sure(result).mu_lower < 4


def test_crafting_beats_mislabelling(audit):
    names = ("loss", "blank", "optimised")
    loss, blank, optimised = (audit({"adversary.name": n}, recipe=CLIPBKD) for n in names)
    assert loss.mu_lower + 0.3 < min(blank.mu_lower, optimised.mu_lower)
    assert sure(optimised).mu_lower < 2


def test_copies_are_corrected_to_one_record(audit):
    result = audit({"adversary.copies": 4, "mechanism.noise_multiplier": 8.0}, recipe=CLIPBKD)
    assert separation(result.auc) > 1.6 and result.mu_lower > 0.4
    assert sure(result, copies=4).mu_lower < 0.5
    assert result.epsilon_lower < result.epsilon_upper and result.verdict == "consistent"
