"""Planning an audit, and stopping one early."""

import numpy as np
import pytest

import dpaudit
from dpaudit import AuditError
from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import alpha_spending, claims
from dpaudit.estimators.ranks import Ranking

QUICK = {"task.data": "quadratic", "task.smoothness": 0.0, "adversary.name": "random-dimension"}


def test_stopping_at_the_first_rejection_keeps_the_false_alarm_rate():
    rng, curve, alarms = np.random.default_rng(0), TradeoffCurve.from_mu(1.0), 0
    for _ in range(200):
        scores = rng.normal([[1], [0]], size=(2, 1000))
        alarms += any(
            claims.p_value(Ranking.of(*scores[:, : models // 2]), curve) <= 0.2 * share
            for models, share in alpha_spending.interim_analyses(2000)
        )
    assert alarms <= 0.2 * 200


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


def test_the_planned_size_has_the_planned_power():
    plan = dpaudit.plan(
        QUICK, {"mechanism.steps": 4, "mechanism.noise_multiplier": 2.0}, noise_ratio=0.6
    )
    rng, curve = np.random.default_rng(0), TradeoffCurve.from_mu(1.0)
    draws = (rng.normal([[1 / 0.6], [0]], size=(2, plan.models_needed // 2)) for _ in range(200))
    assert 0.7 < np.mean([claims.p_value(Ranking.of(*d), curve) <= 0.001 for d in draws]) < 0.92
    assert plan.seconds > plan.seconds_needed > 0
    assert plan.epsilon_ceiling == dpaudit.estimate(np.ones(1000), np.zeros(1000)).epsilon_lower
