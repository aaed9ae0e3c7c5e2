"""Planning an audit, and stopping one early."""

from contextlib import nullcontext

import numpy as np
import pytest
from helpers import BOUNDS
from scipy import stats

import dpaudit
from dpaudit import AuditError
from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import claims
from dpaudit.estimators.ranks import Ranking

QUICK = {"task.data": "quadratic", "task.smoothness": 0.0, "adversary.name": "random-dimension"}
# One step with the canary in it: a Gaussian mechanism whose mu is 1 / noise_multiplier.
TINY = {
    "anytime": True,
    "task": {"data": "flat", "dimension": 1},
    "mechanism": {"steps": 1, "noise_multiplier": 2.0},
    "adversary.name": "random-dimension",
}
LEAKY = {"mechanism.noise_multiplier": 0.6, "claim.noise_multiplier": 2.0}
WEIGHT = 0.1  # Of each interim analysis. They come at 250 models and at each doubling.


def estimated(result, models, **levels):
    """What a fixed-size analysis of the first `models` scores says of `LEAKY`'s claim."""
    scores, member = result.scores[:models], result.member[:models]
    claim = {"noise_multiplier": 2.0, "sample_rate": 1.0, "steps": 1}
    return dpaudit.estimate(scores[member], scores[~member], **claim, **levels)


@pytest.mark.slow
def test_stopping_early_keeps_the_false_alarm_rate(audit):
    """The claim is true and tight, and each audit has three chances to reject it."""
    seeds, false_alarm = 60, 0.5
    settings = {"models": 1000, "false_alarm": false_alarm}
    verdicts = [audit(settings | {"seed": seed}, TINY).verdict for seed in range(seeds)]
    assert verdicts.count("violated") <= stats.binom.ppf(0.999, seeds, 3 * WEIGHT * false_alarm)


@pytest.mark.parametrize(("models", "false_alarm"), [(250, 0.001), (500, 1e-30)])
def test_an_analysis_spends_only_its_weight_of_each_significance(audit, models, false_alarm):
    result = audit(LEAKY | {"models": models, "false_alarm": false_alarm}, TINY)
    fixed = estimated(result, models, confidence=1 - WEIGHT * 0.05)
    assert result.models == models and 0 < result.p_value < 1
    assert result.p_value == pytest.approx(fixed.p_value / WEIGHT, rel=1e-6, abs=0)
    for name in BOUNDS:
        assert getattr(result, name) == pytest.approx(getattr(fixed, name))
    assert result.mu_lower < estimated(result, models).mu_lower


@pytest.mark.parametrize(("margin", "models"), [(0.99, 500), (1.01, 250)])
def test_it_stops_only_at_a_p_value_under_the_weighted_significance(audit, margin, models):
    """Both false-alarm rates are about ten times the first analysis's uncorrected p-value."""
    first = audit(LEAKY | {"models": 250}, TINY)
    false_alarm = margin * estimated(first, 250).p_value / WEIGHT
    result = audit(LEAKY | {"models": 500, "false_alarm": false_alarm}, TINY)
    np.testing.assert_array_equal(result.scores[:250], first.scores)
    assert result.models == models


def test_a_refuted_claim_stops_the_audit(audit):
    result = audit(QUICK | {"anytime": True, "models": 100_000, "claim.noise_multiplier": 200.0})
    assert (result.verdict, result.models) == ("violated", 250)


def test_the_wanted_precision_stops_it(audit):
    result = audit(QUICK | {"anytime": True, "models": 100_000, "precision": 0.8})
    assert result.models in (2000, 4000) and result.verdict == "consistent"


def test_only_an_anytime_audit_can_grow(audit):
    small, grown = (audit(QUICK | {"anytime": True, "models": n}, out="a") for n in (500, 2000))
    np.testing.assert_array_equal(grown.scores[:500], small.scores)
    np.testing.assert_array_equal(
        grown.scores, audit(QUICK | {"anytime": True, "models": 2000}).scores
    )
    audit(QUICK, out="b")
    with pytest.raises(AuditError, match="inflate the error rate"):
        audit(QUICK | {"models": 400}, out="b")


def test_a_slow_model_is_planned_from_one_step_without_its_adversary(monkeypatch):
    monkeypatch.setattr("dpaudit.game.timing._MOST_SECONDS", 0)
    monkeypatch.setattr("dpaudit.game.timing.Job", None)
    said = []
    monkeypatch.setattr(
        "dpaudit.game.timing.waiting", lambda words, _: said.append(words) or nullcontext()
    )
    plan = dpaudit.plan({"mechanism.steps": 10**6, "mechanism.noise_multiplier": 1000.0})
    assert plan.seconds > 1000 and "Timing a few steps" in said


def test_the_planned_size_has_the_planned_power():
    plan = dpaudit.plan(
        QUICK, {"mechanism.steps": 4, "mechanism.noise_multiplier": 2.0}, noise_ratio=0.6
    )
    rng, curve = np.random.default_rng(0), TradeoffCurve.from_mu(1.0)
    draws = (rng.normal([[1 / 0.6], [0]], size=(2, plan.models_needed // 2)) for _ in range(200))
    assert 0.7 < np.mean([claims.p_value(Ranking.of(*d), curve) <= 0.001 for d in draws]) < 0.92
    assert plan.seconds > plan.seconds_needed > 0
    assert plan.epsilon_ceiling == dpaudit.estimate(np.ones(1000), np.zeros(1000)).epsilon_lower
