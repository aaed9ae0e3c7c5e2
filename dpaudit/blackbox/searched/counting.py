"""The test of one event on fresh runs. These are the only runs that a bound or a verdict counts."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from dpaudit.blackbox.game import FEWEST_RUNS, Game, interim_analyses
from dpaudit.blackbox.searched.budget import Budget
from dpaudit.blackbox.searched.calls import Count
from dpaudit.blackbox.searched.trials import Trial
from dpaudit.estimators.counts import Counts
from dpaudit.verdicts.tests import AttackTest

_FRESH_LOADS = 12
_PRECISION = 0.02  # Of the claimed epsilon: more runs could then change little.
_LARGEST_BLOCK, _BLOCK_SECONDS = 100_000, 1.0
_UNEVEN = 1e-6


@dataclass
class Attempt:
    """A group-sequential test, with the part `weight` of every significance level."""

    game: Game
    budget: Budget
    trial: Trial
    event: str
    number: int
    weight: float
    blocks: list[tuple[int, ...]] = field(default_factory=list)
    """Each one's couples, and its hits on the first data set and on the second."""
    test: AttackTest = field(init=False)

    def play(self, fewest: int, most: int, is_last: bool) -> None:
        """`fewest` and `most` count couples. Only the last attempt goes on if it cannot refute."""
        analyses = interim_analyses(most, max(fewest, FEWEST_RUNS // 2))
        if self.game.claimed.claim is None:
            analyses = [(most, 1.0)]

        def is_settled(test: AttackTest) -> bool:
            return self.budget.left == 0 or (self._is_precise if is_last else self.is_futile)

        (self.test,) = self.game.until_decided(analyses, self._analyse, is_settled)

    @property
    def totals(self) -> tuple[int, int, int]:
        couples, first, second = np.sum(self.blocks or [(0, 0, 0)], axis=0).tolist()
        return couples, first, second

    @property
    def counts(self) -> Counts:
        """The members are the runs on the data set that the pilot found the event likelier on."""
        couples, *hits = self.totals
        more, fewer = hits if self.trial.is_on_first else hits[::-1]
        return Counts(more, couples - more, fewer, couples - fewer)

    @property
    def epsilon_lower(self) -> float:
        claimed = self.game.claimed
        return self.counts.epsilon_lower(claimed.delta, self.test.weight * (1 - claimed.confidence))

    @property
    def is_even(self) -> bool:
        """Whether the blocks agree as independent runs would."""
        sizes, *worlds = np.array(self.blocks).T
        for hits in worlds:
            rate = hits.sum() / sizes.sum()
            tails = np.minimum(
                special.bdtr(hits, sizes, rate), special.bdtrc(hits - 1, sizes, rate)
            )
            if tails.min() * 4 * len(sizes) < _UNEVEN:
                return False
        return True

    def _analyse(self, couples: int, weight: float) -> list[AttackTest]:
        done, budget, trial = self.totals[0], self.budget, self.trial
        parts = _FRESH_LOADS
        if done:
            parts = math.ceil((couples - done) / _LARGEST_BLOCK)
        if not budget.in_runs:
            parts = max(
                parts, math.ceil(2 * (couples - done) * trial.each_counted / _BLOCK_SECONDS)
            )
            parts += -parts % budget.workers
        ends = np.unique(np.linspace(done, couples, parts + 1).astype(int)).tolist()
        calls = []
        for index, (start, end) in enumerate(itertools.pairwise(ends)):
            # An event that never erred may only have met a cache, or noise that is drawn once.
            loads = end - start if trial.is_perfect else int(not done and index < _FRESH_LOADS)
            place = self.number, start, end - start
            calls.append(Count(trial.pair, self.event, trial.call.name, *place, loads))
        runner, label = self.game.runner, "Counting the event" * (len(calls) > _FRESH_LOADS)
        expected = max(call.trainings for call in calls) * trial.each_counted
        found = runner.run(calls, label, runner.executor.timeout + 10 * expected)
        budget.spend(2 * (couples - done), [float(one["seconds"]) for one in found])
        self.blocks += [
            (c.couples, *one["hits"].tolist()) for c, one in zip(calls, found, strict=True)
        ]
        self.test = AttackTest.of_counts(self.counts, self.weight * weight)
        return [self.test]

    @property
    def _is_precise(self) -> bool:
        claimed, lower = self.game.claimed, self.epsilon_lower
        if claimed.epsilon is None or self.budget.left == 0:
            return True
        estimate = self.counts.epsilon_lower(claimed.delta, 1.0)
        if estimate + 2 * (margin := estimate - lower) < claimed.epsilon / 2 and lower > 0:
            return True  # This event can neither refute the claim nor support it.
        return 0 < lower <= claimed.epsilon and margin <= _PRECISION * claimed.epsilon

    @property
    def is_futile(self) -> bool:
        """Whether the event's frequencies so far are within the claim."""
        counts = self.counts
        hoped = (counts.true_positives + 1) / max(counts.false_positives - 1, 1e-9)
        return math.log(hoped) < self.game.claim.summary.epsilon
