"""The kinds of sample that an audit can gather, each with the tests that are valid for it."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar

import numpy as np
from scipy import special

from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import auc, betting, by_run, claims, clopper_pearson, one_run, tail
from dpaudit.estimators.by_run import ByRun
from dpaudit.estimators.clopper_pearson import ClopperPearson
from dpaudit.estimators.one_run import Guesses
from dpaudit.estimators.ranks import TIE_RISK, Ranking
from dpaudit.estimators.search import PERFECT_MU, largest_rejected, least_detected

T = TypeVar("T")

_UNTIED = 1 - TIE_RISK
_BY_RUN = 0.25  # The weight of the runs' most confident guesses in the test of a claim.
_MOST_GROUPS = 32
_CANARIES_PER_GROUP = 500


class Sample(Protocol):
    """An attack's scores with their membership, and the bounds and tests that they support.

    `significance` is always the probability with which a bound or a test may be wrong.
    """

    @property
    def ranking(self) -> Ranking:
        """All the scores."""

    @property
    def runs(self) -> int: ...

    def epsilon_lower(self, delta: float, significance: float) -> float:
        """A lower bound on epsilon at `delta`, whatever the shape of the trade-off curve."""

    def epsilon_ceiling(self, delta: float, significance: float) -> float:
        """`epsilon_lower` had the attack been perfect."""

    def mu_lower(self, significance: float) -> float:
        """A lower bound on the Gaussian-DP mu."""

    def classical(self, delta: float, significance: float) -> ClopperPearson:
        """The Clopper-Pearson bound on epsilon, and the attack behind it."""

    def tested(self, curve: TradeoffCurve) -> TradeoffCurve:
        """The trade-off curve that a claim of `curve` for one record implies for these scores."""

    def p_value(self, curve: TradeoffCurve) -> float:
        """The p-value of the claim that the scores' ROC lies under `curve`."""

    def detectable_separation(self, curve: TradeoffCurve, significance: float) -> float:
        """An estimate of the least Gaussian mu that would refute `curve` with 80% power."""


class _RankTests:
    """The tests of a claim that hold when every score is independent of the others."""

    ranking: Ranking

    def p_value(self, curve: TradeoffCurve) -> float:
        return claims.p_value(self.ranking, curve)

    def detectable_separation(self, curve: TradeoffCurve, significance: float) -> float:
        return claims.detectable_separation(curve, self.ranking.sizes, significance)


@dataclass(frozen=True)
class IndependentRuns(_RankTests):
    """One score for each run. The worlds differ by `copies` records, and bounds are for one."""

    ranking: Ranking
    copies: int = 1

    @property
    def runs(self) -> int:
        return sum(self.ranking.sizes)

    def epsilon_lower(self, delta: float, significance: float) -> float:
        return tail.epsilon_lower(tail.counts(self.ranking), delta, significance, self.copies)

    def epsilon_ceiling(self, delta: float, significance: float) -> float:
        return tail.epsilon_lower(
            tail.perfect_counts(self.ranking.sizes), delta, significance, self.copies
        )

    def mu_lower(self, significance: float) -> float:
        return auc.mu_lower(self.ranking, significance) / self.copies

    def classical(self, delta: float, significance: float) -> ClopperPearson:
        bound = clopper_pearson.from_scores(self.ranking, delta, significance)
        if self.copies == 1:
            return bound

        def allowed(epsilon: float) -> float:
            reached = tail.region(epsilon, delta, self.copies)(np.array(bound.fpr_upper))
            return float(reached >= bound.tpr_lower)

        return dataclasses.replace(bound, epsilon=largest_rejected(allowed, 0.5))

    def tested(self, curve: TradeoffCurve) -> TradeoffCurve:
        return curve.for_group(self.copies)


@dataclass(frozen=True)
class ManyCanaries:
    """A sample with several canaries in each run, each a member by its own fair coin.

    `scores` and `member` are [runs, canaries].

    Runs are independent, but one run's scores may depend on each other in any way.
    """

    scores: np.ndarray
    member: np.ndarray
    own_coins: bool = True
    """Whether dpaudit drew the coins. The user's may be biased, so guesses take both ends alike."""
    declared: int | None = None
    """A number of guesses that was fixed beforehand, to use in place of several rules."""

    def __post_init__(self) -> None:
        one_run.require_fair_coins(self.member)

    def _rules(self, canaries: int) -> list[tuple[int, int]]:
        if self.declared is not None:
            return [(self.declared // 2, self.declared // 2)]
        return one_run.rules(canaries, one_ended=self.own_coins)

    def _at_both_ends(self, by_rule: list[T]) -> list[T]:
        return by_rule[: len(by_rule) // 2 + 1] if self.own_coins else by_rule

    @property
    def pooled_at_both_ends(self) -> list[Guesses]:
        return self._at_both_ends(self.pooled)

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking.of(self.scores[self.member], self.scores[~self.member])

    @property
    def runs(self) -> int:
        return len(self.scores)

    @cached_property
    def pooled(self) -> list[Guesses]:
        """Each rule's outcome on all the runs' canaries at once.

        Independent runs on their own coins are together one mechanism with the same privacy.
        """
        return one_run.guesses(self.scores, self.member, self._rules(self.scores.size))

    @cached_property
    def _by_run(self) -> ByRun | None:
        """Each run's own guesses, if the sizes alone say that they give the better bound."""
        if self.declared is None and by_run.suits(*self.scores.shape):
            return ByRun.of(self.scores, self.member, self.own_coins)
        return None

    def epsilon_lower(self, delta: float, significance: float) -> float:
        if self._by_run:
            return self._by_run.epsilon_lower(delta, significance)
        return one_run.steinke(self.pooled, delta, significance * _UNTIED)

    def epsilon_ceiling(self, delta: float, significance: float) -> float:
        if self._by_run:
            return self._by_run.perfect.epsilon_lower(delta, significance)
        perfect = [found.perfect for found in self.pooled]
        return one_run.steinke(perfect, delta, significance * _UNTIED)

    @cached_property
    def _accuracies(self) -> np.ndarray:
        """[runs]: the share of right guesses, guessing "in" above the run's own median."""
        middle = np.quantile(self.scores, 0.5, axis=1, keepdims=True, method="lower")
        return ((self.scores > middle) == self.member).mean(axis=1)

    def mu_lower(self, significance: float) -> float:
        if self.runs == 1:
            return one_run.mahloujifar(self.pooled, significance * _UNTIED)
        by_betting = largest_rejected(
            lambda mu: betting.p_value(self._accuracies, special.ndtr(mu / 2)),
            significance / 2,
            limit=PERFECT_MU,
        )
        return max(by_betting, one_run.mahloujifar(self.pooled, significance * _UNTIED / 2))

    def classical(self, delta: float, significance: float) -> ClopperPearson:
        """The Clopper-Pearson bound on one canary of each run, as it needs independent scores."""
        scores = self.scores[:, 0]
        member = self.member[:, 0]
        ranking = Ranking(np.sort(scores[member]), np.sort(scores[~member]))
        return clopper_pearson.from_scores(ranking, delta, significance)

    def tested(self, curve: TradeoffCurve) -> TradeoffCurve:
        return curve

    @cached_property
    def _groups(self) -> list[list[Guesses]]:
        """Each rule's outcome in each of several groups of runs.

        Within one group no p-value can fall below delta, as a mechanism may reveal everything
        that often. Independent groups can.
        """
        count = max(1, min(self.runs, _MOST_GROUPS, self.scores.size // _CANARIES_PER_GROUP))
        rules = self._rules(self.runs // count * self.scores.shape[1])
        groups = [
            one_run.guesses(self.scores[i::count], self.member[i::count], rules)
            for i in range(count)
        ]
        return [list(outcomes) for outcomes in zip(*groups, strict=True)]

    def _combined(
        self, groups: list[list[Guesses]], accuracies: np.ndarray, curve: TradeoffCurve
    ) -> float:
        p = min(
            1.0, len(self._groups) * min(_across_groups(outcomes, curve) for outcomes in groups)
        )
        if self.runs == 1:
            return p
        most_accurate = (1 + float(np.max(curve.tpr - curve.fpr))) / 2
        return min(1.0, 2 * p, 2 * betting.p_value(accuracies, most_accurate))

    def p_value(self, curve: TradeoffCurve) -> float:
        p = self._combined(self._groups, self._accuracies, curve)
        if self._by_run:
            return min(1.0, p / (1 - _BY_RUN), self._by_run.p_value(curve) / _BY_RUN)
        return p

    def _detects(self, mu: float, curve: TradeoffCurve, significance: float) -> bool:
        """Whether the tests reject the 20th percentile of Gaussian scores `mu` apart."""
        groups = [
            [outcomes[-1].unlucky(mu, len(outcomes))] * len(outcomes)
            for outcomes in self._at_both_ends(self._groups)
        ]
        accuracies = np.full(self.runs, one_run.unlucky_accuracy(1.0, self.scores.size, mu))
        return self._combined(groups, accuracies, curve) <= significance

    def detectable_separation(self, curve: TradeoffCurve, significance: float) -> float:
        significance *= 1 - _BY_RUN if self._by_run else 1
        return least_detected(lambda mu: self._detects(mu, curve, significance), 0.01)


def _across_groups(outcomes: list[Guesses], curve: TradeoffCurve) -> float:
    """One p-value from independent groups', by their product and by their sum.

    The product (Fisher) sees a few strong groups, and the sum (Edgington) many moderate ones.
    """
    known = {found: one_run.curve_p_value(found, curve) for found in set(outcomes)}
    p_values = np.minimum(np.array([known[found] for found in outcomes]) / _UNTIED, 1)
    if len(outcomes) == 1:
        return float(p_values[0])
    from scipy import interpolate

    by_product = special.gammaincc(len(outcomes), -np.log(p_values).sum())
    uniform_sum = interpolate.BSpline.basis_element(np.arange(len(outcomes) + 1)).antiderivative()
    return 2 * float(min(by_product, uniform_sum(p_values.sum()) + 1e-15))


class IndependentCoordinates(_RankTests, ManyCanaries):
    """Canaries with constant gradients on separate coordinates, under a claim of DP-SGD.

    That claim makes their scores independent, so the rank tests apply to all of them pooled, and
    a rejection refutes "this is DP-SGD with these parameters". The bounds assume none of this.
    """

    ASSUMPTION = (
        'The claim tested is "this is DP-SGD with these parameters", under which canaries on '
        "separate weights are independent. The lower bounds do not assume it."
    )


def sample_of(scores: np.ndarray, member: np.ndarray, copies: int = 1) -> Sample:
    """The `Sample` that assumes least about `scores` and `member` [runs, canaries]."""
    if scores.shape[1] > 1:
        return ManyCanaries(scores, member)
    return IndependentRuns(Ranking.of(scores[member], scores[~member]), copies)
