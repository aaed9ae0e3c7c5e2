"""Results as users hold them: stored fields as attributes, and a display for notebooks.

The modules that draw are imported on use, as most results are only printed.
"""

import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, InstanceOf

from dpaudit.core.rounding import down, up
from dpaudit.reports import text, wording
from dpaudit.results.audit import Audit, Point
from dpaudit.results.schema import (
    FORMAT,
    AccountedEvent,
    Collection,
    Outcome,
    Schema,
    Search,
    Sizing,
)


class _AsText:
    """A result that shows in a notebook as it does in the terminal."""

    def _repr_html_(self) -> str:
        from dpaudit.reports import page

        return page.fill("text.html", text=str(self))


class _AsCard:
    """A result that shows in a notebook as a card with its verdict and its bounds."""

    def __str__(self) -> str:
        assert isinstance(self, Outcome | Collection)
        return text.summary(self)

    def _repr_html_(self) -> str:
        from dpaudit.reports import page

        assert isinstance(self, Outcome | Collection)
        return page.card(self)


class Result(_AsCard, Outcome):
    """One audit: the fields of `result.json`, and the following, which are not stored in it."""

    scores: InstanceOf[np.ndarray] = Field(exclude=True, repr=False)
    """[models]: the attack's score of each final model; [models, canaries] if it has several."""
    member: InstanceOf[np.ndarray] = Field(exclude=True, repr=False)
    """Whether each of those scores is a member's."""
    report: Path | None = Field(None, exclude=True)
    """Where `report.html` was written."""

    @classmethod
    def showing(cls, evidence: Point, report: Path | None) -> "Result":
        found = evidence.outcome
        return cls.like(found, scores=evidence.scores, member=evidence.member, report=report)


class Sweep(_AsCard, Collection):
    """Several audits under one verdict. Each of `points` is a `Result`."""

    report: Path | None = Field(None, exclude=True)


class AccountantResult(_AsText, Search):
    """The test of an accountant: a counterexample if there is one, and every answer."""

    report: Path | None = Field(None, exclude=True)

    def __str__(self) -> str:
        from dpaudit.reports import accountant

        return accountant.summary(self)


def present(audit: Audit) -> Any:
    """The audit as a `Result`, `Sweep` or `AccountantResult`, with a report if it has a folder."""
    result, folder, report = audit.result, audit.folder, None
    if isinstance(result, Search):
        from dpaudit.reports import accountant

        return AccountantResult.like(result, report=folder and accountant.write(result, folder))
    if folder is not None:
        from dpaudit.reports import page

        report = page.write(result, audit.points, folder)
    points = [Result.showing(point, report) for point in audit.points]
    if isinstance(result, Outcome):
        return points[0]
    return Sweep.like(result, points=points, report=report)


class Account(_AsText, AccountedEvent):
    """Each accountant's epsilon at `delta`, for the privacy event `event`."""

    def __str__(self) -> str:
        shown = {k: up(v, 6) if k.startswith("noise") else v for k, v in self.event.items()}
        heading = ", ".join(f"{key} {value}" for key, value in shown.items())
        refused = [f"No {wording.accountant(n)} bound: {why}." for n, why in self.refusals.items()]
        parts = [
            wording.label(self.swept),
            text.paragraph(f"At delta {self.delta:g}, for {heading}:"),
        ]
        parts += [text.figures(wording.upper_rows(self)), *map(text.paragraph, refused)]
        return "\n".join(filter(None, parts + text.remarks(self.warnings, [])))


class Accounts(_AsText, Schema):
    """The `Account` of each point of a sweep."""

    format: int = FORMAT
    kind: str = "account"
    verdict: None = None
    points: list[Account]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.points))


def present_accounts(found: AccountedEvent | list[AccountedEvent]) -> Account | Accounts:
    if isinstance(found, list):
        return Accounts(points=[Account.like(point) for point in found])
    return Account.like(found)


class Plan(_AsText, Sizing):
    """Estimates for an attack as strong as the theory allows. A weaker one needs more models."""

    def __str__(self) -> str:
        def lasting(seconds: float | None) -> str:
            shown = datetime.timedelta(seconds=round(min(seconds or 0, 1e12)))
            return "" if seconds is None else f"about {shown} of training on {self.workers} cores"

        needed = "no number" if self.models_needed is None else f"{self.models_needed:,}"
        rows = [
            ("Claimed epsilon", up(self.epsilon_claimed), ""),
            (
                f"Models to expose {self.noise_ratio:.0%} of the noise",
                needed,
                lasting(self.seconds_needed),
            ),
            ("Models in the recipe", f"{self.models:,}", lasting(self.seconds)),
            (
                "  would expose",
                f"{self.detectable_noise_ratio:.0%}",
                "of the claimed noise, or less",
            ),
            (
                "  could certify at most",
                down(self.epsilon_ceiling),
                "as epsilon, with a perfect attack",
            ),
        ]
        caveat = "Estimates, at 80% power, for an ideal attack. A weaker one needs more models."
        return f"{text.table(rows)}\n\n{caveat}"
