"""The judge's corrections, and the weights that each suite of probes hands to it."""

import math

import numpy as np
import pytest
from helpers import gaussians

from dpaudit.checks.suites import SUITES
from dpaudit.estimators.samples import sample_of
from dpaudit.results.provenance import Provenance
from dpaudit.verdicts.tests import AttackTest
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence
from dpaudit.verdicts.judge import judge

CLAIMED = ClaimSettings.of(noise_multiplier=1.0, sample_rate=1.0, steps=1)  # A mu of 1.


def attack(mu, size=1000, **fields):
    scores, member = gaussians(0, size, mu).reshape(-1, 1), np.arange(2 * size)[:, None] < size
    return AttackTest(sample_of(scores, member), scores, member, **fields)


def judged(*tests, claimed=CLAIMED, **fields):
    found = Evidence(tests, "final-model", **fields)
    return judge(found, claimed.claim, claimed, Provenance("run", None, {})).outcome


@pytest.mark.parametrize("claimed", [CLAIMED, ClaimSettings.of(epsilon=1.0)])
@pytest.mark.parametrize("name", SUITES)
def test_each_suites_weights_total_at_most_1(name, claimed):
    suite = SUITES[name](claimed, 1000, None)
    probes = [
        probe
        for probe, _ in suite.plan(seeded=False, has_buffers=True, brief=False) + suite.follow_up()
    ]
    weights = [view.weight for probe in probes for view in probe.views]
    if gauge := suite.gauge(seeded=False):
        weights.append(gauge.weight)
    assert min(weights) > 0 and 0.9 < math.fsum(weights) <= 1 + 1e-12


def test_weights_over_1_are_refused():
    with pytest.raises(ValueError, match="more than 1"):
        Evidence([attack(1, weight=0.6), attack(1, weight=0.5)], "final-model")


def test_a_test_spends_only_its_weight():
    whole, tenth = judged(attack(1.2)), judged(attack(1.2, weight=0.1))
    assert tenth.p_value == pytest.approx(10 * whole.p_value) and tenth.p_value < 1
    surer = ClaimSettings.of(**CLAIMED.model_dump() | {"confidence": 0.995})
    assert tenth.mu_lower == pytest.approx(judged(attack(1.2), claimed=surer).mu_lower)


def test_the_result_shows_the_rejecting_test_of_highest_priority():
    outcome = judged(
        attack(1, weight=0.5, name="main", priority=9),
        attack(4, weight=0.2, name="strong", cause="One.", priority=1),
        attack(2, weight=0.2, name="telling", cause="Another.", priority=2),
    )
    assert (outcome.verdict, outcome.cause) == ("violated", "Another.")
    assert [probe.failed for probe in outcome.probes] == [False, True, True]
    assert outcome.auc == outcome.probes[2].auc


def test_powerless_evidence_can_refute_a_claim_but_not_support_it():
    assert judged(attack(1)).verdict == "consistent"
    weak = judged(attack(1), powerless="Why.")
    assert (weak.verdict, weak.cause) == ("inconclusive", "Why.")
    assert judged(attack(2), powerless="Why.").verdict == "violated"
