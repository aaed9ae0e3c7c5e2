"""The judge's corrections, and the weights that each suite of probes hands to it."""

import math

import numpy as np
import pytest
from helpers import gaussians

import dpaudit
from dpaudit.blackbox.crafted.probes import single
from dpaudit.blackbox.crafted.probes.base import Setting
from dpaudit.blackbox.crafted.suites import SUITES
from dpaudit.blackbox.game import interim_analyses
from dpaudit.estimators.apparent_noise import ApparentNoise
from dpaudit.estimators.samples import sample_of
from dpaudit.results.provenance import Provenance
from dpaudit.results.schema import Inspection
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence, Measurement, Premise
from dpaudit.verdicts.judge import judge
from dpaudit.verdicts.tests import AttackTest

CLAIMED = ClaimSettings.of(noise_multiplier=1.0, sample_rate=1.0, steps=1)  # A mu of 1.


def attack(mu, size=1000, **fields):
    scores, member = gaussians(0, size, mu).reshape(-1, 1), np.arange(2 * size)[:, None] < size
    return AttackTest(sample_of(scores, member), scores, member, **fields)


def judged(*tests, claimed=CLAIMED, **fields):
    found = Evidence(tests, "final-model", **fields)
    return judge(found, claimed.claim, claimed, Provenance("recipe", None, {})).outcome


@pytest.mark.parametrize("claimed", [CLAIMED, ClaimSettings.of(epsilon=1.0)])
@pytest.mark.parametrize("name", SUITES)
def test_each_suites_weights_total_at_most_1(name, claimed):
    suite = SUITES[name](claimed, Setting(1000), None)
    plan = suite.plan(seeded=False, brief=False) + suite.follow_up()
    probes = [single.Buffers(), single.Outlier(), *(probe for probe, _ in plan)]
    weights = [view.weight for probe in probes for view in probe.views]
    weights += [gauge.weight for gauge in suite.gauges(False)]
    assert min(weights) > 0 and 0.9 < math.fsum(weights) <= 1 + 1e-12


@pytest.mark.parametrize("most", [1, 63, 128, 1764, 10**6])
def test_a_follow_ups_analyses_share_its_weight(most):
    runs, weights = zip(*interim_analyses(most), strict=True)
    assert runs == tuple(sorted(set(runs))) and runs[-1] == most
    assert math.fsum(weights) == pytest.approx(1)


def test_weights_over_1_are_refused():
    with pytest.raises(ValueError, match="more than 1"):
        Evidence([attack(1, weight=0.6), attack(1, weight=0.5)], "final-model")


def test_a_test_spends_only_its_weight():
    whole, tenth = judged(attack(1.2)), judged(attack(1.2, weight=0.1))
    assert tenth.p_value == pytest.approx(10 * whole.p_value) and tenth.p_value < 1
    surer = ClaimSettings.of(**CLAIMED.model_dump() | {"confidence": 0.995})
    assert tenth.mu_lower == pytest.approx(judged(attack(1.2), claimed=surer).mu_lower)


def test_the_result_shows_the_first_rejecting_test_in_the_order_of_blame():
    main, strong, telling = tests = (
        attack(1, weight=0.5, name="main"),
        attack(4, weight=0.2, name="strong", cause="One."),
        attack(2, weight=0.2, name="telling", cause="Another."),
    )
    outcome = judged(*tests, blame=[main, telling, strong])
    assert (outcome.verdict, outcome.cause) == ("violated", "Another.")
    assert [probe.failed for probe in outcome.probes] == [False, True, True]
    assert outcome.auc == outcome.probes[2].auc


def test_powerless_evidence_can_refute_a_claim_but_not_support_it():
    assert judged(attack(1)).verdict == "consistent"
    weak = judged(attack(1), powerless="Why.")
    assert (weak.verdict, weak.cause) == ("inconclusive", "Why.")
    assert judged(attack(2), powerless="Why.").verdict == "violated"


def test_power_is_the_lesser_of_the_designed_and_the_measured():
    def ratio(mu, **design):
        return judged(attack(mu, **design)).detectable_noise_ratio

    assert ratio(0.3) < 0.5 < ratio(1.0) <= ratio(1.1) == ratio(5)
    assert ratio(0.9, design=0.3) == ratio(5, design=0.3) == pytest.approx(0.3 * ratio(5), rel=1e-3)
    small = judged(attack(0.9, design=0.3), if_too_small="Small.", if_too_weak="Weak.")
    weak = judged(attack(0.3), if_too_small="Small.", if_too_weak="Weak.")
    assert small.verdict == weak.verdict == "inconclusive"
    assert small.cause.endswith("Small.") and weak.cause.endswith("Weak.")


def test_a_lower_bound_above_the_claim_is_never_consistent():
    proven = judged(attack(9, 100), claimed=ClaimSettings.of()).epsilon_lower
    outcome = judged(attack(9, 100), claimed=ClaimSettings.of(epsilon=proven - 0.1))
    assert outcome.verdict == "inconclusive" and "above the claimed epsilon" in outcome.cause


@pytest.mark.parametrize(("shift", "verdict"), [(1.05, "consistent"), (1.2, "inconclusive")])
def test_apparent_noise_below_the_claim_is_never_consistent(shift, verdict):
    noise = ApparentNoise(1.0, shift, lambda _: (shift - 0.1, shift + 0.1))
    assert judged(attack(1), noise=noise).verdict == verdict
    measured = Measurement(5, 1.0, (1.0, 1.0), 0.99)
    assert judged(attack(1), readings=[noise], measurement=measured).verdict == verdict


@pytest.mark.parametrize(
    ("holds", "proves_loss", "verdict"),
    [(True, True, "consistent"), (False, False, "inconclusive"), (False, True, "violated")],
)
def test_a_false_premise_refutes_only_with_a_proved_loss(holds, proves_loss, verdict):
    premise = Premise(Inspection(name="a", claimed=1, observed=2, holds=holds), "Why.")
    refutation = "Why." if proves_loss and not holds else None
    outcome = judged(attack(1), premises=[premise], refutation=refutation)
    assert (outcome.verdict, outcome.cause) == (verdict, None if holds else "Why.")


@pytest.mark.parametrize("rate", [1.0, 0.05])
def test_an_epsilon_with_a_rate_and_steps_claims_the_least_noise_that_meets_it(rate):
    claim = ClaimSettings.of(epsilon=1.0, sample_rate=rate, steps=200).claim
    least = dpaudit.account(epsilon=1.0, sample_rate=rate, steps=200).noise_multiplier
    assert claim.summary.epsilon == 1
    assert claim.summary.noise_multiplier == pytest.approx(least, rel=2e-4)
