"""Figures of the scores themselves: the ROC curve against the claim, and the histograms."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from dpaudit.estimators.clopper_pearson import upper_limit
from dpaudit.estimators.ranks import Ranking
from dpaudit.reports import canvas, wording
from dpaudit.reports.canvas import Sheet
from dpaudit.results.audit import Point


def _titles(points: Sequence[Point]) -> list[str]:
    return [wording.label(point.outcome.swept) if len(points) > 1 else "" for point in points]


def roc(points: Sequence[Point], sheet: Sheet) -> Figure:
    grid = sheet.panels(_titles(points))
    for point, axes in zip(points, grid, strict=True):
        sizes, level = point.ranking.sizes, point.outcome.false_alarm
        floor = 0.7 / max(sizes)
        rates = np.geomspace(floor, 1, 300)
        if point.claim is not None:
            most = point.claim(rates)
            axes.fill_between(rates, most, 1, color=canvas.RED, alpha=0.08, linewidth=0)
            axes.plot(rates, most, color=canvas.RED, label="The most that the claim allows")
        axes.plot(rates, rates, color=canvas.GREY, linestyle=":", label="Guessing")
        alarms, hits = _counts(point.ranking)
        observed = np.maximum(alarms / sizes[1], floor / 2), np.maximum(hits / sizes[0], floor / 2)
        axes.plot(*observed, color=canvas.BLUE, label="The attack, as observed")
        label = f"Its {wording.percent(1 - level)} sampling band"
        if point.scores.ndim > 1:
            label += ", if the scores are independent"
        axes.fill_between(
            rates, *band(point, rates), color=canvas.SKY, alpha=0.3, linewidth=0, label=label
        )
        axes.set(xscale="log", yscale="log", xlim=(floor, 1), ylim=(floor, 1.05))
        axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
        canvas.plain_ticks(axes.xaxis, axes.yaxis)
    return sheet.finished(grid)


def band(point: Point, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most true TPR at each of the false-positive `rates`.

    These are the Clopper-Pearson limits of both rates at each threshold, at the verdict's level.
    """
    ranking, each = point.ranking, point.outcome.false_alarm / 2
    (least_fpr, most_fpr), (least_tpr, most_tpr) = (
        _limits(count, size, each)
        for count, size in zip(_counts(ranking), ranking.sizes[::-1], strict=True)
    )
    low = np.append(0, least_tpr)[np.searchsorted(most_fpr, rates, "right")]
    return low, np.append(most_tpr, 1)[np.searchsorted(least_fpr, rates)]


def strays(point: Point) -> bool:
    """Whether the observed ROC enters the region that the claim forbids."""
    (alarms, hits), (members, others) = _counts(point.ranking), point.ranking.sizes
    return point.claim is not None and bool((hits / members > point.claim(alarms / others)).any())


def _limits(count: np.ndarray, size: int, significance: float) -> tuple[np.ndarray, np.ndarray]:
    def most(some: np.ndarray) -> np.ndarray:
        return np.array([upper_limit(int(one), size, significance) for one in some])

    return 1 - most(size - count), most(count)


def _counts(ranking: Ranking) -> tuple[np.ndarray, np.ndarray]:
    """The false and the true positives at a few hundred thresholds, dense where they are few."""
    worlds = ranking.non_members, ranking.members
    tops = [s[-np.unique(np.geomspace(1, len(s), 400).round().astype(int))] for s in worlds]
    thresholds = np.unique(np.concatenate(tops))[::-1]
    alarms, hits = (np.append(0, len(s) - np.searchsorted(s, thresholds)) for s in worlds)
    return alarms, hits


def histograms(points: Sequence[Point], sheet: Sheet) -> Figure:
    grid = sheet.panels(_titles(points))
    for point, axes in zip(points, grid, strict=True):
        shown = np.abs(point.scores) < 1e150
        low, high = np.quantile(point.scores[shown], [0, 1]) if shown.any() else (0, 0)
        pad = 0.0 if high - low > 1e-9 * abs(high) else max(0.5, abs(high) / 2)
        edges = np.linspace(low - pad, high + pad, int(np.clip(np.sqrt(shown.sum()), 8, 60)))
        worlds = [
            ("Non-members", ~point.member, canvas.ORANGE),
            ("Members", point.member, canvas.BLUE),
        ]
        for name, world, colour in worlds:
            counts, _ = np.histogram(point.scores[world & shown], edges)
            axes.stairs(counts, edges, fill=True, color=colour, alpha=0.45, label=name)
        hidden = "" if shown.all() else f" ({(~shown).sum()} infinite, not drawn)"
        axes.set(xlabel=f"score{hidden}", ylabel="models" if point.scores.ndim == 1 else "canaries")
        axes.locator_params(axis="x", nbins=5)
    return sheet.finished(grid)
