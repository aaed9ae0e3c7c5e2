"""Results as users hold them: stored fields as attributes, and a display for notebooks."""

import hashlib
import os
from pathlib import Path

import numpy as np
from pydantic import Field, InstanceOf

from dpaudit.game import folder as folders
from dpaudit.game.evidence import Evidence
from dpaudit.game.result import Collection, Outcome, Search
from dpaudit.reports import text

Place = str | os.PathLike[str]


class AsText:
    """Shows in a notebook as it does in the terminal."""

    def _repr_html_(self) -> str:
        from dpaudit.reports import page

        return page.fill("text.html", text=str(self))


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
    """[models]: the attack's score of each final model; [models, canaries] if it has several."""
    member: InstanceOf[np.ndarray] = Field(exclude=True, repr=False)
    """Whether each of those scores is a member's."""
    report: Path | None = Field(None, exclude=True)
    """Where `report.html` was written."""

    @classmethod
    def showing(cls, evidence: Evidence, report: Path | None) -> "Result":
        found = evidence.outcome
        return cls.like(found, scores=evidence.scores, member=evidence.member, report=report)


class Sweep(_Shown, Collection):
    """Several audits under one verdict. Each of `points` is a `Result`."""

    report: Path | None = Field(None, exclude=True)


class AccountantResult(AsText, Search):
    """The test of an accountant: a counterexample if there is one, and every answer."""

    report: Path | None = Field(None, exclude=True)

    @classmethod
    def reported(cls, search: Search, folder: Path) -> "AccountantResult":
        from dpaudit.reports import accountant

        return cls.like(search, report=accountant.write(search, folder))

    def __str__(self) -> str:
        from dpaudit.reports import accountant

        return accountant.summary(self)


def stored(evidence: Evidence, folder: Path | None) -> Result:
    """The result, saved with its report if there is a folder, which the caller has claimed."""
    if folder is None:
        return Result.showing(evidence, None)
    from dpaudit.reports import page

    evidence.save(folder)
    return Result.showing(evidence, page.write(evidence.outcome, [evidence], folder))


def published(evidence: Evidence, out: Place | None) -> Result:
    """The same, for a result that took no training: its identity is its scores and its claim."""
    if out is None:
        return stored(evidence, None)
    digest = hashlib.sha256(evidence.scores.tobytes() + evidence.member.tobytes()).hexdigest()
    stated = evidence.outcome.model_dump(
        include={"delta", "confidence", "false_alarm", "threat_model"}
    )
    claim = evidence.outcome.claim.description if evidence.outcome.claim else None
    with folders.claimed(Path(out), {**stated, "claim": claim, "scores": digest}):
        return stored(evidence, Path(out))


def present(found: Outcome | Collection, points: list[Evidence], report: Path) -> Result | Sweep:
    if isinstance(found, Outcome):
        return Result.showing(points[0], report)
    return Sweep.like(
        found, points=[Result.showing(point, report) for point in points], report=report
    )
