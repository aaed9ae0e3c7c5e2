"""Figures of the scores themselves: the ROC curve against the claim, and the histograms."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from dpaudit.estimators.ranks import Ranking
from dpaudit.reports import canvas, wording
from dpaudit.results.audit import Point


def _titles(points: Sequence[Point]) -> list[str]:
    return [wording.label(point.outcome.swept) if len(points) > 1 else "" for point in points]


def roc(points: Sequence[Point]) -> Figure:
    figure, grid = canvas.panels(_titles(points))
    for point, axes in zip(points, grid, strict=True):
        ranking = point.ranking
        floor = 0.7 / max(ranking.sizes)
        rates = np.geomspace(floor, 1, 300)
        if point.claim is not None:
            ceiling = point.claim(rates)
            axes.fill_between(rates, ceiling, 1, color=canvas.RED, alpha=0.07, linewidth=0)
            axes.plot(rates, ceiling, color=canvas.RED, label="The most that the claim allows")
        axes.plot(rates, rates, color=canvas.GREY, linestyle=":", label="Guessing")
        axes.plot(*_observed(ranking), color=canvas.BLUE, label="The attack, as observed")
        classical = point.outcome.clopper_pearson
        if classical.epsilon > 0:
            corner = classical.fpr_upper, classical.tpr_lower
            axes.plot(*corner, "s", color=canvas.SKY, label="Clopper-Pearson confidence corner")
        axes.set(xscale="log", yscale="log", xlim=(floor, 1), ylim=(floor, 1.05))
        axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
        canvas.plain_ticks(axes.xaxis, axes.yaxis)
    canvas.legend(figure)
    return figure


def _observed(ranking: Ranking) -> tuple[np.ndarray, np.ndarray]:
    """The ROC at a few hundred thresholds, dense where the false-positive rate is small."""
    worlds = ranking.non_members, ranking.members
    tops = [s[-np.unique(np.geomspace(1, len(s), 400).round().astype(int))] for s in worlds]
    thresholds = np.unique(np.concatenate(tops))[::-1]
    fpr, tpr = (1 - np.searchsorted(scores, thresholds) / len(scores) for scores in worlds)
    return fpr, tpr


def histograms(points: Sequence[Point]) -> Figure:
    figure, grid = canvas.panels(_titles(points))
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
    canvas.legend(figure)
    return figure
