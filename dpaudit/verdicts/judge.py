"""The judge: the only place where a verdict is reached. docs/results.md states its rules."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.core.rounding import down, up
from dpaudit.estimators import shape
from dpaudit.estimators.counts import Counts
from dpaudit.results.audit import Audit, Point
from dpaudit.results.provenance import COMMANDS, Provenance
from dpaudit.results.schema import (
    GAUSSIAN_CONDITION,
    NOT_GAUSSIAN,
    POWERLESS,
    Collection,
    Outcome,
    ProbeSummary,
    Status,
    Upper,
    Verdict,
)
from dpaudit.verdicts.claim import Claim, Levels
from dpaudit.verdicts.evidence import PREMISES, Evidence
from dpaudit.verdicts.metrics import Figures
from dpaudit.verdicts.tests import AttackTest, Power, Test

LEAST_POWER = 0.5  # The share of the claimed noise that a consistent audit must be able to catch.


VOIDING = ("fixed-seed", "duplicates")


@dataclass(frozen=True)
class Policy:
    """What the user asks of a verdict of `consistent`, beyond the claim."""

    strict: bool = False
    """Whether any finding is a doubt, unless it is accepted."""
    accept: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    """The premises that must have been checked."""

    @classmethod
    def of(
        cls, strict: bool, accept: str | Sequence[str], require: str | Sequence[str]
    ) -> "Policy":
        """Names may be given in a list, or with commas between them."""
        return cls(strict, _names("accept", accept, VOIDING), _names("require", require, PREMISES))

    @property
    def options(self) -> dict[str, Any]:
        named = {"accept": ",".join(self.accept), "require": ",".join(self.require)}
        return {key: value for key, value in {"strict": self.strict, **named}.items() if value}

    def doubts(self, evidence: Evidence) -> Iterator[str]:
        for name, words in evidence.voiding.items():
            if name not in self.accept:
                yield f"{words} If that is as it should be, say --accept {name}."
        for name in self.require:
            is_checked = evidence.statuses.get(name, "not-checked") != "not-checked"
            if not (is_checked or name in evidence.tested):
                yield f"--require asks for the premise {name!r}, which was not checked."
        for words in evidence.findings if self.strict else ():
            if words not in evidence.voiding.values():
                yield f"--strict counts this finding: {words}"


def _names(key: str, given: str | Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    words = given if isinstance(given, str) else ",".join(given)
    names = tuple(dict.fromkeys(filter(None, map(str.strip, words.split(",")))))
    for name in names:
        if name not in known:
            raise AuditError(f"{key}: unknown name {name!r}. {suggestion(name, known)}")
    return names


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict | None = None
    cause: str | None = None
    """Why it is violated or inconclusive."""


def _rule(refutations: Sequence[str | None], doubts: Sequence[str]) -> Ruling:
    """Violated on any refutation, inconclusive on any doubt, and otherwise consistent."""
    if refutations:
        return Ruling("violated", " ".join(filter(None, refutations)) or None)
    if doubts:
        return Ruling("inconclusive", " ".join(doubts))
    return Ruling("consistent")


def decide(evidence: Evidence) -> Ruling:
    """The ruling on evidence that has no tests, such as an accountant's answers."""
    return _rule(list(_proofs(evidence)), list(_doubts(evidence)))


def judge(
    evidence: Evidence,
    claim: Claim | None,
    levels: Levels,
    origin: Provenance,
    policy: Policy | None = None,
) -> Point:
    """The result of one audit: its lower bounds, and a verdict if there is a claim."""
    tests, measured, policy = evidence.tests, evidence.measurement, policy or Policy()
    p_values = {t: t.p_value(claim) for t in tests} if claim and not evidence.no_bound else {}
    rejecting = [t for t in evidence.blame or tests if p_values.get(t, 1) <= levels.false_alarm]
    attacks = [test for test in [*rejecting[:1], *tests] if isinstance(test, AttackTest)]
    shown, power, ruling = next(iter([*attacks, *tests]), None), None, Ruling()
    figures = shown.figures(levels) if shown else Figures(measured.runs if measured else 0)
    if evidence.no_bound:
        figures = figures.without_bounds()
        ruling = _rule([], [evidence.no_bound]) if claim else ruling
    elif claim is not None:
        ratio = (measured and measured.detectable_ratio) or 0.0
        power = Power(ratio, ratio) if measured or not tests else tests[0].power(claim, levels)
        refutations = [*_proofs(evidence), *(test.cause for test in rejecting[:1])]
        doubts = [
            *_doubts(evidence),
            *_contradictions(evidence, claim, levels, figures.lower.epsilon_lower),
            *policy.doubts(evidence),
        ]
        ruling = _rule(refutations, doubts or list(_lack_of_power(evidence, power)))
    gauges, noise = (test.summary(claim, levels.false_alarm) for test in tests), evidence.noise
    statuses: dict[str, Status] = dict.fromkeys(PREMISES if claim else (), "not-checked")
    statuses |= evidence.statuses
    for name in evidence.tested if claim else ():
        statuses[name] = "holds" if ruling.verdict == "consistent" else "unsettled"
    value, interval = (measured.value, measured.interval) if measured else (None, None)
    if noise:
        value, interval = noise.value, noise.interval(1 - levels.confidence)
    warnings = [*evidence.warnings, *evidence.upper.warnings]
    attainable, curve, condition = (
        None,
        None,
        _gaussian_condition(evidence, claim, shown, levels.delta),
    )
    claimed = claim.accounting if claim else None
    if isinstance(shown, AttackTest):
        if not evidence.no_bound:
            attainable = shown.attainable(evidence.accounting or claimed, levels)
        curve = shown.sample.tested(claim.curve) if claim else None
    outcome = Outcome(
        kind=COMMANDS[origin.route],
        verdict=ruling.verdict,
        route=origin.route,
        premises=statuses,
        accepted=[name for name in policy.accept if name in evidence.voiding],
        **dict(figures.lower),
        **dict(Upper.like(evidence.upper, warnings=warnings)),
        epsilon_attainable=attainable,
        epsilon_gaussian_condition=condition,
        epsilon_gaussian_applies=condition == GAUSSIAN_CONDITION,
        no_bound=evidence.no_bound,
        clopper_pearson=figures.clopper_pearson,
        auc=figures.auc,
        auc_allowed=curve.auc if curve else None,
        claim=claim.summary if claim else None,
        p_value=min(p_values.values(), default=None),
        detectable_noise_ratio=power.noise_ratio if power else None,
        delta=levels.delta,
        confidence=levels.confidence,
        false_alarm=levels.false_alarm,
        models=figures.models,
        canaries=figures.canaries,
        members=figures.members,
        non_members=figures.non_members,
        adjacency=evidence.adjacency,
        unit=evidence.unit,
        threat_model=evidence.threat_model,
        read=list(evidence.read),
        assumptions=list(evidence.assumptions),
        findings=list(evidence.findings),
        accuracy=evidence.accuracy,
        trajectory=list(evidence.trajectory),
        cause=ruling.cause,
        apparent_noise_multiplier=value,
        apparent_noise_interval=interval,
        noise_is_measured=measured is not None,
        power_condition=evidence.condition,
        gauge=next(filter(None, gauges), None),
        witness=None if evidence.no_bound else evidence.witness,
        inspections=[premise.inspection for premise in evidence.premises],
        probes=[_probe(test, p, test in rejecting) for test, p in p_values.items() if test.name],
        estimates={**evidence.estimates, **figures.estimates},
        swept=origin.swept,
        recipe=origin.recipe,
        command=origin.command,
        date=origin.date,
        hashes=origin.hashes,
        weights=origin.weights,
        code=origin.code,
        commit=origin.commit,
        records=evidence.records,
        stopped_after=evidence.stopped_after,
        versions=origin.versions,
    )
    return _with_scores(outcome, shown, curve)


def _gaussian_condition(
    evidence: Evidence, claim: Claim | None, shown: Test | None, delta: float
) -> str:
    """When `epsilon_gaussian` is a bound, with whatever speaks against that here."""
    if evidence.gaussian_condition != GAUSSIAN_CONDITION:
        return evidence.gaussian_condition
    if delta == 0:
        return f"{GAUSSIAN_CONDITION}; no Gaussian curve has a finite epsilon at delta 0"
    accounting = claim.accounting if claim else evidence.accounting
    if accounting and accounting.is_amplified:
        return f"{GAUSSIAN_CONDITION}; the claim's is not, because of its sampling"
    if claim and not accounting:
        return f"{GAUSSIAN_CONDITION}; the claim's is not known to be"
    sample = shown.sample if isinstance(shown, AttackTest) else None
    if sample and not isinstance(sample, Counts) and shape.rejects_gaussian(sample.ranking):
        return f"{GAUSSIAN_CONDITION}; the scores reject that shape"
    return GAUSSIAN_CONDITION


def _proofs(evidence: Evidence) -> Iterator[str | None]:
    """The refutations that need no test, each with its cause if it has one."""
    if evidence.counterexample:
        yield None
    if evidence.refutation:
        yield evidence.refutation


def _doubts(evidence: Evidence) -> Iterator[str]:
    """The audit's own reasons why a claim that stands is not supported."""
    if evidence.powerless:
        yield evidence.powerless
    for premise in evidence.premises:
        if not premise.inspection.holds and premise.cause:
            yield premise.cause


def _contradictions(
    evidence: Evidence, claim: Claim, levels: Levels, epsilon_lower: float
) -> Iterator[str]:
    """The measurements that contradict the claim, though no test refutes it."""
    if epsilon_lower > claim.summary.epsilon:
        yield (
            f"The lower bound of {down(epsilon_lower)} is above the claimed epsilon of "
            f"{up(claim.summary.epsilon)}, though not by enough to refute it at the false-alarm "
            "level. A larger audit would settle it."
        )
    claimed, readings = claim.summary.noise_multiplier, [evidence.noise, *evidence.readings]
    low = [one for one in readings if one and claimed and one.is_below(claimed, levels.false_alarm)]
    for noise in low[:1]:
        yield (
            f"The noise multiplier appears to be {noise.value:.3g}, which is below the claimed "
            f"{claimed:.3g} by more than sampling error, though no exact test refutes the claim. "
            f"{evidence.if_low or evidence.if_too_small}"
        ).strip()


def _lack_of_power(evidence: Evidence, power: Power) -> Iterator[str]:
    if power.noise_ratio >= LEAST_POWER:
        return
    words = POWERLESS
    if power.by_design == 0:
        words = "At this size, even a perfect attack could not have refuted the claim."
    if percent := math.floor(100 * power.noise_ratio):
        words = (
            f"We estimate that it would detect noise only if that is at least {100 - percent}% too "
            f"small. To support a claim, it must detect a shortfall of {1 - LEAST_POWER:.0%}."
        )
    remedy = evidence.if_too_small if power.by_design < LEAST_POWER else evidence.if_too_weak
    yield f"{words} {remedy}".strip()


def _probe(test: Test, p_value: float, failed: bool) -> ProbeSummary:
    return ProbeSummary(
        name=test.name,
        description=test.description,
        runs=test.runs,
        auc=test.sample.ranking.auc if isinstance(test, AttackTest) else None,
        p_value=p_value,
        failed=failed,
    )


def _with_scores(outcome: Outcome, shown: Test | None, curve: TradeoffCurve | None) -> Point:
    if not isinstance(shown, AttackTest):
        return Point.without_scores(outcome)
    scores, member = shown.scores, shown.member
    if scores.shape[1] == 1:
        scores, member = scores[:, 0].copy(), member[:, 0]
    not_gaussian = outcome.epsilon_gaussian_condition == NOT_GAUSSIAN
    terms = replace(shown.terms, not_gaussian=not_gaussian, unknown_split=bool(outcome.no_bound))
    return Point(outcome, scores, member, curve, terms)


def judge_together(
    points: list[Point], false_alarm: float, kind: str, command: str | None
) -> Audit:
    """One verdict for all `points`, by Bonferroni's correction."""
    outcomes = [point.outcome for point in points]
    judged = [(o.verdict, 1.0 if o.p_value is None else o.p_value) for o in outcomes if o.verdict]
    p_value, ruling = None, Ruling()
    if judged:
        p_value = min(1.0, min(p for _, p in judged) * len(judged))
        unsettled = sum(verdict != "consistent" for verdict, _ in judged)
        doubt = f"{unsettled} of the {len(outcomes)} audits settled too little. Each says why."
        # An inspection's proof took no significance, so there is none to correct for.
        is_proved = any(
            o.verdict == "violated" and (o.p_value is None or o.p_value > o.false_alarm)
            for o in outcomes
        )
        ruling = _rule(
            [None] if is_proved or p_value <= false_alarm else [], [doubt] if unsettled else []
        )
    collection = Collection(
        kind=kind,
        verdict=ruling.verdict,
        cause=ruling.cause,
        p_value=p_value,
        false_alarm=false_alarm,
        points=outcomes,
        warnings=list(dict.fromkeys(text for one in outcomes for text in one.warnings)),
        findings=list(dict.fromkeys(text for one in outcomes for text in one.findings)),
        command=command,
    )
    return Audit(collection, points)
