"""Every figure of a result, by its name."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from dpaudit.core.errors import AuditError, suggestion
from dpaudit.reports import canvas, gap, looseness, noise, scores, wording
from dpaudit.reports.arrangement import MOST_PANELS
from dpaudit.reports.canvas import Sheet
from dpaudit.results.audit import Point
from dpaudit.results.schema import AccountantTest, Outcome

_NEEDS = {
    "noise": lambda point: point.outcome.apparent_noise_interval,
    "gap": lambda point: wording.has_bounds(point.outcome),
    "steps": lambda point: len(point.outcome.trajectory) > 1,
    "roc": lambda point: point.scores.size,
    "scores": lambda point: point.scores.size,
    "accuracy": lambda point: point.outcome.accuracy,
}
"""What a point must have, to appear in each kind of figure."""


def kinds_for(points: Sequence[Point]) -> list[str]:
    """The figures of a report. One audit's gap plot is already over its steps."""
    kinds = [kind for kind, has in _NEEDS.items() if any(map(has, points))]
    return [kind for kind in kinds if len(points) > 1 or kind not in ("steps", "accuracy")]


def closest(points: Sequence[Point]) -> list[Point]:
    """The points with scores. If not all fit, those that came closest to refuting their claims."""
    scored = [i for i, point in enumerate(points) if point.scores.size]
    kept = sorted(scored, key=lambda i: points[i].outcome.p_value or 0)[:MOST_PANELS]
    return [points[i] for i in sorted(kept)]


def draw(
    kind: str | None,
    points: Sequence[Point],
    sheet: Sheet | None = None,
    series: Sequence[str] | None = None,
    x: str | None = None,
    where: Mapping[str, Any] | None = None,
) -> Figure:
    """The figure `kind`. The other arguments are those of `Result.plot`."""
    points, sheet = _selected(points, where or {}), sheet or Sheet()
    kind = kind or ("gap" if any(map(_NEEDS["gap"], points)) else "noise")
    if kind not in _NEEDS:
        raise AuditError(f"kind: there is no figure {kind!r}. {suggestion(kind, _NEEDS)}")
    if series is not None and kind not in ("gap", "steps"):
        raise AuditError('series: only the figures "gap" and "steps" have a choice of series.')
    if not (usable := list(filter(_NEEDS[kind], points))):
        others = ", ".join(kinds_for(points)) or "none"
        raise AuditError(f"kind: this result has nothing for {kind!r}. Its figures are: {others}.")
    outcomes = [point.outcome for point in usable]
    with canvas.style():
        return {
            "noise": lambda: noise.figure(outcomes, sheet),
            "gap": lambda: gap.figure(outcomes, sheet, series, x),
            "steps": lambda: gap.over_steps(outcomes, sheet, series, x),
            "roc": lambda: scores.roc(closest(usable), sheet),
            "scores": lambda: scores.histograms(closest(usable), sheet),
            "accuracy": lambda: gap.accuracy(outcomes, sheet, x),
        }[kind]()


def of_accountants(searches: Sequence[AccountantTest], sheet: Sheet | None = None) -> Figure:
    with canvas.style():
        return looseness.figure(searches, sheet or Sheet())


def _selected(points: Sequence[Point], where: Mapping[str, Any]) -> Sequence[Point]:
    """The points whose swept settings are as in `where`, which then drop out of their labels."""
    for key, wanted in where.items():
        if key not in (keys := points[0].outcome.swept):
            raise AuditError(f"where: {key!r} is not swept. {suggestion(key, keys)}")
        values = [point.outcome.swept.get(key) for point in points]
        if wanted not in values:
            known = ", ".join(dict.fromkeys(map(repr, values)))
            raise AuditError(f"where: {key} is never {wanted!r}. Its values are {known}.")
        points = [_without(key, p) for p, v in zip(points, values, strict=True) if v == wanted]
    return points


def _without(key: str, point: Point) -> Point:
    swept = {other: value for other, value in point.outcome.swept.items() if other != key}
    return dataclasses.replace(point, outcome=Outcome.like(point.outcome, swept=swept))
