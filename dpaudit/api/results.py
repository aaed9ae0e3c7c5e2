"""Results as users hold them: stored fields as attributes, and a display for notebooks."""

from pathlib import Path

import numpy as np
from pydantic import Field, InstanceOf

from dpaudit.game.evidence import Evidence
from dpaudit.game.result import Collection, Outcome
from dpaudit.reports import text


class _Shown:
    def __str__(self) -> str:
        assert isinstance(self, Outcome | Collection)
        return text.summary(self)

    def _repr_html_(self) -> str:
        from dpaudit.reports import page

        assert isinstance(self, Outcome | Collection)
        return page.card(self)


class Result(_Shown, Outcome):
    """One audit: the fields of `result.json`, and the following, which are not stored in it."""

    scores: InstanceOf[np.ndarray] = Field(exclude=True, repr=False)
    """[models]: the attack's score of each final model."""
    member: InstanceOf[np.ndarray] = Field(exclude=True, repr=False)
    """[models]: whether each model was trained with the canary."""
    report: Path | None = Field(None, exclude=True)
    """Where `report.html` was written."""

    @classmethod
    def of(cls, evidence: Evidence, report: Path | None) -> "Result":
        found = evidence.outcome
        return cls.like(found, scores=evidence.scores, member=evidence.member, report=report)


class Sweep(_Shown, Collection):
    """Several audits under one verdict. Each of `points` is a `Result`."""

    report: Path | None = Field(None, exclude=True)


def present(stored: Outcome | Collection, points: list[Evidence], report: Path) -> Result | Sweep:
    if isinstance(stored, Outcome):
        return Result.of(points[0], report)
    return Sweep.like(stored, points=[Result.of(point, report) for point in points], report=report)
