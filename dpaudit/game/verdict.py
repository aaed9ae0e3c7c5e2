"""From scores and a claim to bounds and a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dpaudit.accountants import Accounting
from dpaudit.core.curves import Curve
from dpaudit.core.profiles import GaussianProfile
from dpaudit.estimators import auc, claims, clopper_pearson, tail
from dpaudit.estimators.ranks import Ranking
from dpaudit.game.recipe import Levels
from dpaudit.game.result import ClaimRecord, Collection, Lower, Outcome, Verdict


@dataclass(frozen=True)
class Claim:
    record: ClaimRecord
    curve: Curve
    noise_ratio: float = 1.0
    """The noise that trained the models over the noise claimed, where both are known."""

    @classmethod
    def of_epsilon(cls, epsilon: float, delta: float, noise_ratio: float = 1.0) -> "Claim":
        words = f"epsilon {epsilon:g} at delta {delta:g}"
        record = ClaimRecord(kind="epsilon", epsilon=epsilon, description=words)
        return cls(record, Curve.from_epsilon(epsilon, delta), noise_ratio)

    @classmethod
    def of_curve(cls, accounting: Accounting, words: str, noise_ratio: float = 1.0) -> "Claim":
        record = ClaimRecord(kind="curve", epsilon=accounting.epsilon, description=words)
        return cls(record, accounting.curve, noise_ratio)


def lower_bounds(ranking: Ranking, levels: Levels) -> Lower:
    delta, level = levels.delta, 1 - levels.confidence
    mu = auc.mu_lower(ranking, level)
    return Lower(
        epsilon_lower=tail.epsilon_lower(tail.counts(ranking), delta, level),
        epsilon_clopper_pearson=clopper_pearson.from_scores(ranking, delta, level).epsilon,
        mu_lower=mu,
        epsilon_gaussian=GaussianProfile(mu).epsilon_from_below(delta),
        epsilon_ceiling=tail.epsilon_lower(tail.perfect_counts(ranking.sizes), delta, level),
    )


def judge(ranking: Ranking, levels: Levels, claim: Claim | None, **context: Any) -> Outcome:
    """Everything that follows from the scores. `context` fills the outcome's other fields."""
    members, non_members = ranking.sizes
    outcome = Outcome(
        **dict(lower_bounds(ranking, levels)),
        clopper_pearson=clopper_pearson.from_scores(ranking, levels.delta, 1 - levels.confidence),
        auc=ranking.auc,
        delta=levels.delta,
        confidence=levels.confidence,
        false_alarm=levels.false_alarm,
        models=members + non_members,
        members=members,
        non_members=non_members,
        **context,
    )
    if claim is None:
        return outcome
    p_value = claims.p_value(ranking, claim.curve)
    ratio = _detectable_ratio(ranking, claim, levels)
    if claim.record.kind == "curve":
        weak = ratio < 0.5
    else:
        weak = not claims.refutable(claim.curve, ranking.sizes, levels.false_alarm)
    verdict = "inconclusive" if weak else "consistent"
    return Outcome.like(
        outcome,
        verdict="violated" if p_value <= levels.false_alarm else verdict,
        claim=claim.record,
        p_value=p_value,
        detectable_noise_ratio=ratio,
    )


def _detectable_ratio(ranking: Ranking, claim: Claim, levels: Levels) -> float:
    """Estimate the largest share of the claimed noise that would have been caught.

    The separation is taken to be inversely proportional to the noise. At the claimed noise it
    cannot exceed what the claim allows, so a lucky sample never makes the audit look stronger.
    """
    needed = claims.detectable_separation(claim.curve, ranking.sizes, levels.false_alarm)
    measured = auc.separation(max(ranking.auc, 0.5))
    if math.isinf(needed) or measured == 0:
        return 0.0
    allowed = auc.separation(claim.curve.auc)
    at_claim = measured * claim.noise_ratio if 0 < claim.noise_ratio < math.inf else allowed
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
