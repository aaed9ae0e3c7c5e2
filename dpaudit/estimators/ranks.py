"""The order of the two worlds' scores, which is all that any bound depends on."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from dpaudit.core.errors import AuditError

TIE_RISK = 0.02
"""The part of every test's significance level that is spent on ties.

The null laws describe scores whose ties were broken at random. In place of that coin toss each
statistic takes a value that the toss would reach with probability at least 1 - TIE_RISK, given
the scores. So P(our value >= c) (1 - TIE_RISK) <= P(tossed value >= c), and dividing the p-value
by 1 - TIE_RISK keeps it valid, with no randomness and no dependence on the order of the rows.
"""


@dataclass(frozen=True)
class Ranking:
    """Both worlds' scores in ascending order. A higher score suggests a member."""

    members: np.ndarray
    non_members: np.ndarray

    @classmethod
    def of(cls, members: ArrayLike, non_members: ArrayLike) -> "Ranking":
        """The ranking of scores in any order. Raises if a world has none, or one is NaN."""
        return cls(_sorted(members, "members"), _sorted(non_members, "non_members"))

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of members and of non-members."""
        return len(self.members), len(self.non_members)

    @cached_property
    def swapped(self) -> "Ranking":
        """The same attack, read as a search for non-members."""
        return Ranking(-self.non_members[::-1], -self.members[::-1])

    @cached_property
    def placements(self) -> tuple[np.ndarray, np.ndarray]:
        """For each member, the number of non-members below it, and the number tied with it."""
        below = np.searchsorted(self.non_members, self.members, side="left")
        return below, np.searchsorted(self.non_members, self.members, side="right") - below

    @property
    def auc(self) -> float:
        """The observed area under the ROC curve, with ties counted as half."""
        below, tied = self.placements
        return float(below.sum() + tied.sum() / 2) / math.prod(self.sizes)

    def as_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Both worlds' scores in one array, and whether each is a member's."""
        scores = np.concatenate([self.members, self.non_members])
        return scores, np.repeat([True, False], self.sizes)

    def threshold(self, rank: int) -> float:
        """The non-member score that has `rank` others before it, from the top."""
        return float(self.non_members[-1 - rank])


def count_above(scores: np.ndarray, threshold: float) -> int:
    """How many of the ascending `scores` are strictly above `threshold`."""
    return len(scores) - int(np.searchsorted(scores, threshold, side="right"))


def count_equal(scores: np.ndarray, value: float) -> int:
    return len(scores) - int(np.searchsorted(scores, value)) - count_above(scores, value)


def rank_grid(size: int, ratio: float) -> list[int]:
    """Ranks that no score has a say in: 0, then 1 to half of `size`, about `ratio` apart."""
    half = size // 2
    if half == 0:
        return [0]
    count = round(math.log(half) / math.log(ratio)) + 1
    return sorted({0, *np.rint(np.geomspace(1, half, count)).astype(int).tolist()})


def _sorted(scores: ArrayLike, name: str) -> np.ndarray:
    try:
        values = np.asarray(scores, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AuditError(f"{name}: the scores must be numbers ({error}).") from None
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise AuditError(f"{name}: expected one score per run, got the shape {values.shape}.")
    if values.size == 0:
        raise AuditError(f"{name}: there are no scores, and a bound needs both worlds.")
    if (missing := np.flatnonzero(np.isnan(values))).size:
        raise AuditError(
            f"{name}: the score at index {missing[0]} is NaN. Dropping it could bias the bound; "
            "give such runs one fixed score in both worlds, such as -inf."
        )
    return np.sort(values)
