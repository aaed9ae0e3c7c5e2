"""The figure of the apparent noise multiplier, against the claimed one."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure

from dpaudit.reports import canvas, wording
from dpaudit.reports.canvas import Sheet
from dpaudit.results.schema import Outcome

_WIDEST = 3  # The axis ends at this many times the claimed noise.


def figure(outcomes: Sequence[Outcome], sheet: Sheet) -> Figure:
    """One row for each outcome, all of which have an `apparent_noise_interval`."""
    (axes,) = sheet.panels([""], rows=len(outcomes) + 1)
    right = 1.25 * max(map(_reach, outcomes)) or 1.0
    for row, outcome in enumerate(outcomes):
        assert outcome.apparent_noise_interval is not None
        claimed = outcome.claim and outcome.claim.noise_multiplier
        if claimed:
            caught = claimed * (outcome.detectable_noise_ratio or 0)
            label = "Would be caught 4 times in 5 (estimate)"
            label = "Refutes the claim" if outcome.noise_is_measured else label
            axes.barh(row, caught, 0.7, color=canvas.RED, alpha=0.12, label=label)
            axes.plot([claimed] * 2, [row - 0.35, row + 0.35], color="black", label="Claimed")
        low, high = (min(end, right) for end in outcome.apparent_noise_interval)
        value = outcome.apparent_noise_multiplier
        label = f"Apparent, with its {wording.percent(outcome.confidence)} interval"
        label = "Measured" if outcome.noise_is_measured else label
        axes.plot([low, high], [row, row], color=canvas.BLUE, linewidth=2.5)
        if value is not None and value < right:
            axes.plot(value, row, "o", color=canvas.BLUE, markersize=8, label=label, clip_on=False)
        else:
            axes.plot(
                right, row, ">", color=canvas.BLUE, label="Apparent: off the scale", clip_on=False
            )
    names = [wording.label(outcome.swept) if len(outcomes) > 1 else "" for outcome in outcomes]
    canvas.name_rows(axes, names)
    axes.set(xlim=(0, right), xlabel="noise multiplier")
    return sheet.finished([axes])


def _reach(outcome: Outcome) -> float:
    """The largest noise multiplier that the outcome's row must show."""
    claimed = (outcome.claim and outcome.claim.noise_multiplier) or 0
    ends = [end for end in outcome.apparent_noise_interval or () if math.isfinite(end)]
    return max(claimed, min(max(ends, default=0), _WIDEST * claimed or math.inf))
