"""Results as users hold them: stored fields as attributes, and a display for notebooks.

The modules that draw are imported on use, as most results are only printed.
"""

import datetime
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field, InstanceOf

from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.rounding import down, up
from dpaudit.reports import accountant, rows, summaries, text, wording
from dpaudit.results.audit import Audit, Point
from dpaudit.results.schema import (
    FORMAT,
    AccountantTest,
    AccountedEvent,
    Collection,
    Outcome,
    Schema,
    Sizing,
)

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


class _AsText:
    """A result that shows in a notebook as it does in the terminal."""

    def _repr_html_(self) -> str:
        from dpaudit.reports import page

        return page.fill("text.html", text=str(self))


class _Audited:
    """One audit or several, as text, as a card in a notebook, as figures and as a table."""

    def plot(
        self,
        kind: str | None = None,
        ax: Any = None,
        *,
        series: Sequence[str] | None = None,
        x: str | None = None,
        where: Mapping[str, Any] | None = None,
        size: tuple[float, float] | None = None,
    ) -> "Figure":
        """Draw one of the report's figures, and return it as a Matplotlib figure.

        Args:
            kind: "gap", "steps", "roc", "scores", "noise" or "accuracy". The default is "gap", or
                "noise" for an audit that bounds no epsilon.
            ax: Your own axes, or one for each panel. On a single one, a sweep's cases are overlaid.
            series: For "gap" and "steps", any of "upper", "accountants", "most_used", "heuristics",
                "claimed", "attainable", "gaussian", "lower", "clopper_pearson" and "ceiling".
            x: The swept key that goes along the axis. The other keys make panels.
            where: Values of swept keys, such as `{"adversary.period": 1}`, to draw only those.
            size: A new figure's width and height, in inches.
        """
        from dpaudit.reports import canvas, plots

        points = [Point(one, one.scores, one.member, one.claim_curve) for one in self._results()]
        return plots.draw(kind, points, canvas.Sheet(ax, size), series, x, where)

    def to_frame(self, steps: bool = False) -> "pandas.DataFrame":
        """A data frame with a row for each audit, as in `summary.csv`.

        Args:
            steps: Give a row for each audit and each length of training at which it was scored.
        """
        import pandas

        return pandas.DataFrame(summaries.records(self._results(), steps))

    def _results(self) -> list["Result"]:
        return getattr(self, "points", [self])

    def __str__(self) -> str:
        assert isinstance(self, Outcome | Collection)
        return text.summary(self)

    def _repr_html_(self) -> str:
        from dpaudit.reports import page

        assert isinstance(self, Outcome | Collection)
        return page.card(self)


class Result(_Audited, Outcome):
    """One audit: the fields of `result.json`, and the following, which are not stored in it."""

    scores: InstanceOf[np.ndarray] = Field(exclude=True, repr=False)
    """[models]: the attack's score of each final model; [models, canaries] if it has several."""
    member: InstanceOf[np.ndarray] = Field(exclude=True, repr=False)
    """Whether each of those scores is a member's."""
    claim_curve: InstanceOf[TradeoffCurve] | None = Field(None, exclude=True, repr=False)
    """The most that the claim allows those scores: the corners `fpr` and `tpr` of its curve."""
    report: Path | None = Field(None, exclude=True)
    """Where `report.html` was written."""

    @classmethod
    def showing(cls, evidence: Point, report: Path | None) -> "Result":
        arrays = {"scores": evidence.scores, "member": evidence.member}
        return cls.like(evidence.outcome, **arrays, claim_curve=evidence.claim, report=report)


class Sweep(_Audited, Collection):
    """Several audits under one verdict, with the methods of `Result`. Each of `points` is one."""

    report: Path | None = Field(None, exclude=True)


class AccountantResult(_AsText, AccountantTest):
    """The test of an accountant: a counterexample if there is one, and every answer."""

    report: Path | None = Field(None, exclude=True)

    def __str__(self) -> str:
        return accountant.summary(self)

    def plot(self, ax: Any = None, *, size: tuple[float, float] | None = None) -> "Figure":
        """Draw each answer over the lower bound on the truth, on `ax` or on a new figure."""
        from dpaudit.reports import canvas, plots

        return plots.of_accountants([self], canvas.Sheet(ax, size))


def present(audit: Audit) -> Any:
    """The audit as a `Result`, `Sweep` or `AccountantResult`, with a report if it has a folder."""
    result, folder, report = audit.result, audit.folder, None
    if folder is not None:
        from dpaudit.reports import page

        if isinstance(result, AccountantTest):
            report = page.write_accountant(result, folder)
        else:
            report = page.write(result, audit.points, folder)
        if isinstance(result, Collection):
            summaries.write(result, folder)
    if isinstance(result, AccountantTest):
        return AccountantResult.like(result, report=report)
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
            text.paragraph(f"For one {self.unit}, at delta {self.delta:g}, with {heading}:"),
        ]
        parts += [text.figures(rows.account_rows(self)), *map(text.paragraph, refused)]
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
        lines = [
            ("Claimed epsilon", up(self.epsilon_claimed), ""),
            (
                f"Models to detect noise {1 - self.noise_ratio:.0%} too small",
                needed,
                lasting(self.seconds_needed),
            ),
            ("Models in the recipe", f"{self.models:,}", lasting(self.seconds)),
            (
                "  would detect noise that is",
                f"{100 - math.floor(100 * self.detectable_noise_ratio)}%",
                "too small",
            ),
            (
                "  could refute no epsilon above",
                down(self.epsilon_ceiling),
                "even if the attack never erred",
            ),
        ]
        caveat = "Estimates, at 80% power, for an ideal attack. A weaker one needs more models."
        return f"{text.table(lines)}\n\n{caveat}"
