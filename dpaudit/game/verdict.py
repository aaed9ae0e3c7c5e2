"""From scores and a claim to bounds and a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dpaudit.accountants import Accounting
from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.profiles import GaussianProfile
from dpaudit.estimators import auc
from dpaudit.estimators.fixed_threshold import FixedThreshold
from dpaudit.estimators.samples import Sample
from dpaudit.game import quoted
from dpaudit.game.result import ClaimRecord, Collection, Lower, Outcome, Upper, Verdict
from dpaudit.recipes.recipe import Levels


@dataclass(frozen=True)
class Claim:
    record: ClaimRecord
    curve: TradeoffCurve
    noise_ratio: float = 1.0
    """The noise that trained the models over the noise claimed, where both are known."""

    @classmethod
    def of_epsilon(cls, epsilon: float, delta: float, noise_ratio: float = 1.0) -> "Claim":
        words = f"epsilon {epsilon:g} at delta {delta:g}"
        record = ClaimRecord(kind="epsilon", epsilon=epsilon, description=words)
        return cls(record, TradeoffCurve.from_epsilon(epsilon, delta), noise_ratio)

    @classmethod
    def of_curve(cls, accounting: Accounting, words: str, noise_ratio: float = 1.0) -> "Claim":
        record = ClaimRecord(kind="curve", epsilon=accounting.epsilon, description=words)
        return cls(record, accounting.curve, noise_ratio)


def lower_bounds(sample: Sample, levels: Levels, share: float = 1.0) -> Lower:
    delta, level = levels.delta, share * (1 - levels.confidence)
    mu = sample.mu_lower(level)
    return Lower(
        epsilon_lower=sample.epsilon_lower(delta, level),
        epsilon_clopper_pearson=sample.classical(delta, level).epsilon,
        mu_lower=mu,
        epsilon_gaussian=GaussianProfile(mu).epsilon_from_below(delta),
        epsilon_ceiling=sample.epsilon_ceiling(delta, level),
    )


def judge(
    sample: Sample,
    levels: Levels,
    claim: Claim | None,
    upper: Upper | None = None,
    share: float = 1.0,
    **context: Any,
) -> Outcome:
    """Everything that follows from the scores. `context` fills the outcome's other fields.

    If `sample` was picked from several, `share` is the part of each level set aside for it.
    """
    upper = upper or Upper()
    context = dict(upper) | context | {"warnings": [*context.get("warnings", ()), *upper.warnings]}
    members, non_members = sample.ranking.sizes
    level = share * (1 - levels.confidence)
    classical, independent = (
        sample.classical(levels.delta, level),
        members + non_members == sample.runs,
    )
    figures = quoted.estimates(sample.ranking, classical, levels.delta, level, independent)
    if getattr(sample, "copies", 1) > 1:  # That figure would be the group's, not one record's.
        del figures["bayesian_epsilon"]
    if isinstance(sample, FixedThreshold):
        figures = quoted.separations(classical, sample.ranking) | figures
    context["estimates"] = context.get("estimates", {}) | figures
    outcome = Outcome(
        **dict(lower_bounds(sample, levels, share)),
        clopper_pearson=classical,
        auc=sample.ranking.auc,
        delta=levels.delta,
        confidence=levels.confidence,
        false_alarm=levels.false_alarm,
        models=sample.runs,
        canaries=(members + non_members) // sample.runs,
        members=members,
        non_members=non_members,
        **context,
    )
    if claim is None:
        return outcome
    curve, level = sample.tested(claim.curve), share * levels.false_alarm
    p_value = min(1.0, sample.p_value(curve) / share)
    ratio = _detectable_ratio(sample, curve, claim.noise_ratio, level)
    weak = ratio < 0.5 if claim.record.kind == "curve" else not sample.refutable(curve, level)
    verdict = "inconclusive" if weak else "consistent"
    return Outcome.like(
        outcome,
        verdict="violated" if p_value <= levels.false_alarm else verdict,
        claim=claim.record,
        p_value=p_value,
        detectable_noise_ratio=ratio,
    )


def _detectable_ratio(
    sample: Sample, curve: TradeoffCurve, noise_ratio: float, level: float
) -> float:
    """Estimate the largest share of the claimed noise that would have been caught.

    The separation is taken to be inversely proportional to the noise. At the claimed noise it
    cannot exceed what the claim allows, so a lucky sample never makes the audit look stronger.
    """
    measured = auc.separation(max(sample.ranking.auc, 0.5))
    if measured == 0 or math.isinf(needed := sample.detectable_separation(curve, level)):
        return 0.0
    allowed = auc.separation(curve.auc)
    at_claim = measured * noise_ratio if 0 < noise_ratio < math.inf else allowed
    return min(1.0, min(at_claim, allowed) / needed)


def collect(points: Sequence[Outcome], false_alarm: float, command: str | None) -> Collection:
    """One verdict for all `points`, by Bonferroni's correction."""
    p_values = [point.p_value for point in points if point.p_value is not None]
    p_value = min(1.0, min(p_values) * len(p_values)) if p_values else None
    verdict: Verdict | None = None
    if p_value is not None:
        settled = all(point.verdict in ("consistent", None) for point in points)
        verdict = "consistent" if settled else "inconclusive"
        verdict = "violated" if p_value <= false_alarm else verdict
    return Collection(
        verdict=verdict,
        p_value=p_value,
        false_alarm=false_alarm,
        points=list(points),
        warnings=list(dict.fromkeys(text for point in points for text in point.warnings)),
        findings=list(dict.fromkeys(text for point in points for text in point.findings)),
        command=command,
    )
