"""A finished audit in memory: its result, with the scores behind it."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.terms import Terms
from dpaudit.estimators.ranks import Ranking
from dpaudit.results.schema import AccountantTest, Collection, Outcome


@dataclass(frozen=True)
class Point:
    """One outcome with its scores. A sweep has several."""

    outcome: Outcome
    scores: np.ndarray
    """[models], or [models, canaries] if there are several in each."""
    member: np.ndarray
    claim: TradeoffCurve | None
    """The most that the claim allows these scores."""
    terms: Terms = field(default_factory=Terms)

    @classmethod
    def without_scores(cls, outcome: Outcome) -> "Point":
        return cls(outcome, np.zeros(0), np.zeros(0, bool), None)

    @property
    def ranking(self) -> Ranking:
        return Ranking.of(self.scores[self.member], self.scores[~self.member])


@dataclass(frozen=True)
class Audit:
    """What any command found: `result` is the content of `result.json`."""

    result: Outcome | Collection | AccountantTest
    points: list[Point] = field(default_factory=list)
    folder: Path | None = None
    """Where its report belongs, if anywhere."""

    @classmethod
    def of(cls, point: Point) -> "Audit":
        return cls(point.outcome, [point])
