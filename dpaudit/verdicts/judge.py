"""The judge: the only place where a verdict is reached."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dpaudit.estimators import auc
from dpaudit.results.audit import Audit, Point
from dpaudit.results.provenance import Provenance
from dpaudit.results.schema import Collection, Outcome, ProbeSummary, Upper, Verdict
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import Claim, Levels
from dpaudit.verdicts.evidence import Evidence, Test


def _verdict(refuted: bool, settled: bool) -> Verdict:
    if refuted:
        return "violated"
    return "consistent" if settled else "inconclusive"


def decide(evidence: Evidence) -> Verdict:
    """The verdict on evidence that has no scores, such as an accountant's answers."""
    return _verdict(evidence.counterexample, evidence.powerless is None)


@dataclass(frozen=True)
class _Ruling:
    shown: Test
    """The test whose scores and bounds the result gives."""
    verdict: Verdict | None = None
    cause: str | None = None
    p_value: float | None = None
    detectable_noise_ratio: float | None = None
    probes: Sequence[ProbeSummary] = ()


def judge(evidence: Evidence, claim: Claim | None, levels: Levels, origin: Provenance) -> Point:
    """The result of one audit: its lower bounds, and a verdict if there is a claim."""
    ruling = _Ruling(evidence.tests[0]) if claim is None else _rule(evidence, claim, levels)
    shown, sample = ruling.shown, ruling.shown.sample
    members, non_members = sample.ranking.sizes
    significance = shown.weight * (1 - levels.confidence)
    classical = sample.classical(levels.delta, significance)
    upper = Upper.like(evidence.upper, warnings=[*evidence.warnings, *evidence.upper.warnings])
    outcome = Outcome(
        verdict=ruling.verdict,
        **dict(metrics.lower_bounds(sample, levels, shown.weight)),
        **dict(upper),
        epsilon_gaussian_condition=evidence.gaussian_condition,
        clopper_pearson=classical,
        auc=sample.ranking.auc,
        claim=claim.summary if claim else None,
        p_value=ruling.p_value,
        detectable_noise_ratio=ruling.detectable_noise_ratio,
        delta=levels.delta,
        confidence=levels.confidence,
        false_alarm=levels.false_alarm,
        models=sample.runs,
        canaries=(members + non_members) // sample.runs,
        members=members,
        non_members=non_members,
        adjacency=evidence.adjacency,
        threat_model=evidence.threat_model,
        assumptions=list(evidence.assumptions),
        findings=list(evidence.findings),
        accuracy=evidence.accuracy,
        trajectory=list(evidence.trajectory),
        cause=ruling.cause,
        apparent_noise_multiplier=evidence.apparent_noise_multiplier,
        probes=list(ruling.probes),
        estimates={
            **evidence.estimates,
            **metrics.of_attack(sample, classical, levels.delta, significance),
        },
        swept=origin.swept,
        recipe=origin.recipe,
        command=origin.command,
        versions=origin.versions,
    )
    scores, member = shown.scores, shown.member
    if scores.shape[1] == 1:
        scores, member = scores[:, 0].copy(), member[:, 0]
    return Point(outcome, scores, member, sample.tested(claim.curve) if claim else None)


def _rule(evidence: Evidence, claim: Claim, levels: Levels) -> _Ruling:
    p_values = {test: test.p_value(claim) for test in evidence.tests}
    rejecting = [test for test, p in p_values.items() if p <= levels.false_alarm]
    shown = max(rejecting, key=lambda test: test.priority, default=evidence.tests[0])
    significance = shown.weight * levels.false_alarm
    ratio = _detectable_ratio(shown, claim, significance)
    if claim.summary.kind == "curve":
        powerful = ratio >= 0.5
    else:
        powerful = shown.sample.refutable(shown.sample.tested(claim.curve), significance)
    probes = [
        ProbeSummary(
            name=test.name,
            description=test.description,
            runs=test.sample.runs,
            auc=test.sample.ranking.auc,
            p_value=p,
            failed=test in rejecting,
        )
        for test, p in p_values.items()
        if test.name
    ]
    return _Ruling(
        shown,
        _verdict(bool(rejecting) or evidence.counterexample, powerful and not evidence.powerless),
        shown.cause if rejecting else evidence.powerless,
        min(p_values.values()),
        ratio,
        probes,
    )


def _detectable_ratio(test: Test, claim: Claim, significance: float) -> float:
    """Estimate the largest share of the claimed noise that would have been caught.

    The separation is taken to be inversely proportional to the noise. At the claimed noise it
    cannot exceed what the claim allows, so a lucky sample never makes the audit look stronger.
    """
    curve = test.sample.tested(claim.curve)
    measured = auc.separation(max(test.sample.ranking.auc, 0.5))
    if measured == 0 or math.isinf(
        needed := test.sample.detectable_separation(curve, significance)
    ):
        return 0.0
    allowed = auc.separation(curve.auc)
    at_claim = measured * claim.noise_ratio if 0 < claim.noise_ratio < math.inf else allowed
    return min(1.0, min(at_claim, allowed) / needed)


def judge_together(points: list[Point], false_alarm: float, command: str | None) -> Audit:
    """One verdict for all `points`, by Bonferroni's correction."""
    outcomes = [point.outcome for point in points]
    p_values = [outcome.p_value for outcome in outcomes if outcome.p_value is not None]
    p_value = verdict = None
    if p_values:
        p_value = min(1.0, min(p_values) * len(p_values))
        settled = all(outcome.verdict in ("consistent", None) for outcome in outcomes)
        verdict = _verdict(p_value <= false_alarm, settled)
    collection = Collection(
        verdict=verdict,
        p_value=p_value,
        false_alarm=false_alarm,
        points=outcomes,
        warnings=list(dict.fromkeys(text for one in outcomes for text in one.warnings)),
        findings=list(dict.fromkeys(text for one in outcomes for text in one.findings)),
        command=command,
    )
    return Audit(collection, points)
