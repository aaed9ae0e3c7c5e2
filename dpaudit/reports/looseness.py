"""The figure of an accountant's answers, against the lower bounds."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from dpaudit.reports import canvas
from dpaudit.reports.canvas import Sheet
from dpaudit.results.schema import AccountantTest


def figure(searches: Sequence[AccountantTest], sheet: Sheet) -> Figure:
    """Each answer's ratio to the truth, against the true epsilon."""
    grid = sheet.panels([search.accountant for search in searches], (False, True))
    for search, axes in zip(searches, grid, strict=True):
        axes.axhline(1, color=canvas.GREY, linestyle=":", label="Equal to the lower bound")
        for refuted, look in (
            (False, (canvas.BLUE, "o", "Not refuted")),
            (True, (canvas.RED, "x", "Refuted")),
        ):
            measured = (answer for answer in search.answers if answer.looseness is not None)
            shown = [a for a in measured if (a.refuted or a.refuted_jointly) == refuted]
            ratios = [min(max(a.looseness or 0, 0), 2) for a in shown]
            axes.plot(
                [a.epsilon_lower for a in shown], ratios, look[1], color=look[0], label=look[2]
            )
        if any(answer.looseness is not None for answer in search.answers):
            axes.set_xscale("log")
            canvas.plain_ticks(axes.xaxis)
        axes.set(
            xlabel="lower bound on the true epsilon",
            ylabel="claimed over that bound\n(2 or more is drawn at 2)",
        )
    return sheet.finished(grid)
