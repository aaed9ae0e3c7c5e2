"""The kinds of test that evidence can hold. Each gives a p-value, its power, and its figures."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from dpaudit.accountants import Accounting
from dpaudit.core.terms import Terms
from dpaudit.estimators import attainable, auc, one_run, pure, shape
from dpaudit.estimators.counts import Counts
from dpaudit.estimators.samples import Sample
from dpaudit.results.schema import GaugeSummary
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import Claim, Levels

_EVEN_ODDS = 0.5  # At this level a lower bound is a cautious estimate.


def _finite(noise_ratio: float) -> float:
    return noise_ratio if math.isfinite(noise_ratio) else 0.0


@dataclass(frozen=True)
class Power:
    """The largest share of the claimed noise that a test would catch, four times in five."""

    by_design: float
    """The estimate from what the test's design gives at the claimed noise."""
    as_measured: float
    """The estimate from the canaries' measured strength."""

    @classmethod
    def of(cls, design: float, measured: float, needed: float) -> "Power":
        """From separations, which are taken to be inversely proportional to the noise."""
        if math.isinf(needed):
            return cls(0.0, 0.0)
        return cls(min(1.0, design / needed), min(1.0, measured / needed))

    @property
    def noise_ratio(self) -> float:
        """The lesser of the two, so that extra leakage never raises it."""
        return min(self.by_design, self.as_measured)


@dataclass(frozen=True, eq=False, kw_only=True)
class Test(ABC):
    """One test of the claim."""

    weight: float = 1.0
    """Its part of every significance level, in the Bonferroni correction."""
    name: str = ""
    """The name under which a result lists it, if the audit has a suite of tests."""
    description: str = ""
    cause: str | None = None
    """The likely fault, should it reject."""

    def p_value(self, claim: Claim) -> float:
        """The p-value of the claim, corrected for the other tests."""
        return min(1.0, self._own_p_value(claim) / self.weight)

    @abstractmethod
    def _own_p_value(self, claim: Claim) -> float: ...

    @abstractmethod
    def power(self, claim: Claim, levels: Levels) -> Power: ...

    @property
    @abstractmethod
    def runs(self) -> int:
        """The number of trained models that it looks at."""

    @abstractmethod
    def figures(self, levels: Levels) -> metrics.Figures:
        """The lower bounds that it proves, and the figures beside them."""

    def summary(self, claim: Claim | None, false_alarm: float) -> GaugeSummary | None:
        """What the result shows of a gauge."""
        return None


@dataclass(frozen=True, eq=False)
class AttackTest(Test):
    """A membership inference attack's scores, against the claim's trade-off curve."""

    sample: Sample
    scores: np.ndarray
    """[runs, canaries]"""
    member: np.ndarray
    design: float = math.inf
    """The separation that its canaries are built to have at the claimed noise.

    The default leaves only the claim's own limit, for scores that have no design. Zero is for
    canaries whose strength cannot be told apart from a lack of noise.
    """

    @classmethod
    def of_counts(cls, counts: Counts, weight: float = 1.0) -> "AttackTest":
        """With the guesses as scores of 0 and 1."""
        scores, member = counts.ranking.as_rows()
        return cls(counts, scores[:, None], member[:, None], weight=weight)

    @property
    def runs(self) -> int:
        return self.sample.runs

    @property
    def terms(self) -> Terms:
        sample = self.sample
        return Terms(
            copies=getattr(sample, "copies", 1),
            alpha_share=self.weight,
            declared_threshold=getattr(sample, "threshold", None),
            declared_guesses=getattr(sample, "declared", None),
            fair_coins=getattr(sample, "own_coins", False),
        )

    def _own_p_value(self, claim: Claim) -> float:
        return self.sample.p_value(self.sample.tested(claim.curve))

    def power(self, claim: Claim, levels: Levels) -> Power:
        """For one epsilon, the noise need not be Gaussian: unless the scores look so."""
        significance = self.weight * levels.false_alarm
        powers = [] if claim.is_pure else [self._against_gaussian(claim, significance)]
        is_open = claim.summary.kind == "epsilon" and math.isinf(self.design)
        if is_open and (claim.is_pure or shape.rejects_gaussian(self.sample.ranking)):
            powers.append(self._against_pure(claim, levels.delta, significance))
        return max(powers, key=lambda power: power.noise_ratio, default=Power(0.0, 0.0))

    def _against_pure(self, claim: Claim, delta: float, significance: float) -> Power:
        sample, copies = self.sample, getattr(self.sample, "copies", 1)
        needed = pure.detectable_epsilon(sample, sample.tested(claim.curve), significance)
        at_claim = sample.epsilon_lower(delta, _EVEN_ODDS) * _finite(claim.noise_ratio)
        return Power.of(claim.summary.epsilon, at_claim, needed / copies)

    def _against_gaussian(self, claim: Claim, significance: float) -> Power:
        sample = self.sample
        curve = sample.tested(claim.curve)
        allowed = claim.separation(getattr(sample, "copies", 1))
        # An AUC of 1 shows only that fewer than one pair is misordered.
        most = 1 - 0.5 / math.prod(sample.ranking.sizes)
        measured = auc.separation(max(0.5, min(sample.ranking.auc, most)))
        needed = sample.detectable_separation(curve, significance)
        return Power.of(min(self.design, allowed), measured * _finite(claim.noise_ratio), needed)

    def figures(self, levels: Levels) -> metrics.Figures:
        return metrics.of_scores(self.sample, levels, self.weight)

    def attainable(self, accounting: Accounting | None, levels: Levels) -> float | None:
        """An estimate of the best attack's `epsilon_lower`, were `accounting` exact."""
        if accounting is None or (roc := accounting.best_attack) is None:
            return None
        significance = self.weight * (1 - levels.confidence)
        return attainable.epsilon(self.sample, roc, levels.delta, significance)


@dataclass(frozen=True, eq=False)
class GuessTest(Test):
    """Bare counts of the guesses on one model's canaries, against the claim's trade-off curve."""

    guesses: one_run.Guesses

    @property
    def runs(self) -> int:
        return 1

    def _own_p_value(self, claim: Claim) -> float:
        return one_run.curve_p_value(self.guesses, claim.curve)

    def power(self, claim: Claim, levels: Levels) -> Power:
        found, significance = self.guesses, self.weight * levels.false_alarm
        if claim.is_pure:
            needed = pure.of_guesses(found, claim.curve, significance)
            return Power.of(claim.summary.epsilon, one_run.steinke([found], 0, _EVEN_ODDS), needed)
        needed = one_run.detectable_separation(found, claim.curve, significance)
        return Power.of(claim.separation(), one_run.separation(found), needed)

    def figures(self, levels: Levels) -> metrics.Figures:
        return metrics.of_guesses(self.guesses, levels, self.weight)
