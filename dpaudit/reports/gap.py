"""The gap plot: lower bounds against upper bounds, over training length or a swept setting."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dpaudit.reports import canvas, wording
from dpaudit.results.schema import DECLARED, NOT_GAUSSIAN, STANDARDISED, Outcome, Stop

_MOST_PANELS = 12


@dataclass(frozen=True)
class Series:
    """The points of one panel, and their places along its x axis."""

    title: str
    axis: str
    places: list[Any]
    points: Sequence[Outcome | Stop]

    @property
    def numeric(self) -> bool:
        return all(type(place) in (int, float) for place in self.places)

    def lay_out(self, axes: Axes) -> list[float]:
        """Label the x axis, and return each point's coordinate on it."""
        axes.set_xlabel(self.axis)
        if not self.numeric:
            many = len(self.places) > 3
            names = [textwrap.fill(str(place)[-80:], 28 if many else 16) for place in self.places]
            turned: Any = {"rotation": 30, "ha": "right"} if many else {}
            axes.set_xticks(range(len(names)), names, fontsize=9, **turned)
            axes.set_xlim(-0.5, len(names) - 0.5)
            return list(range(len(names)))
        if min(self.places) > 0 and max(self.places) >= 20 * min(self.places):
            axes.set_xscale("log")
            canvas.plain_ticks(axes.xaxis)
        if isinstance(self.points[0], Outcome) and len(self.places) <= 7:
            axes.set_xticks(self.places, [f"{place:g}" for place in self.places])
        return self.places


def arrange(outcomes: Sequence[Outcome]) -> list[Series]:
    """The setting with the most values goes along x, and the others make panels. A numeric one is
    preferred, unless that would make many panels."""
    if len(outcomes) == 1:
        (only,) = outcomes
        if only.trajectory:
            return [
                Series("", "training steps", [s.steps for s in only.trajectory], only.trajectory)
            ]
        return [Series("", "", ["this audit"], outcomes)]

    def merit(key: str) -> tuple[bool, int]:
        values = [outcome.swept.get(key) for outcome in outcomes]
        return all(type(value) in (int, float) for value in values), len(set(map(str, values)))

    axis = max(outcomes[0].swept, key=merit)
    if len(outcomes) > _MOST_PANELS / 2 * merit(axis)[1]:
        axis = max(outcomes[0].swept, key=lambda key: merit(key)[::-1])
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        others = {key: value for key, value in outcome.swept.items() if key != axis}
        groups.setdefault(wording.label(others), []).append(outcome)
    if len(groups) == len(outcomes) or len(groups) > _MOST_PANELS:
        return [Series("", "", [wording.label(outcome.swept) for outcome in outcomes], outcomes)]
    if merit(axis)[0]:
        groups = {title: sorted(g, key=lambda o: o.swept[axis]) for title, g in groups.items()}
    return [Series(title, axis, [o.swept.get(axis) for o in g], g) for title, g in groups.items()]


def figure(outcomes: Sequence[Outcome]) -> Figure:
    series = arrange(outcomes)
    result, grid = canvas.panels([s.title for s in series], share=True)
    points = [point for s in series for point in s.points]
    ceiling = max(1.0, *(point.epsilon_ceiling for point in points))
    tightest = [p.epsilon_upper for p in points if p.epsilon_upper not in (None, math.inf)]
    # A bound far above the tightest one would flatten everything else.
    limit = 5 * max(ceiling, *(p.epsilon_gaussian for p in points), *filter(None, tightest))
    top = max(_panel(axes, s, outcomes, limit) for s, axes in zip(series, grid, strict=True))
    is_small = 0 < max(filter(None, tightest), default=0) < top / 7
    if top > 12 * ceiling or is_small:
        grid[0].set_yscale(
            "symlog", linthresh=0.1 if is_small else 1, linscale=0.4 if is_small else 1
        )
        canvas.plain_ticks(grid[0].yaxis)
    grid[0].set_ylim(0, 1.05 * top or 1)
    deltas = {outcome.delta for outcome in outcomes}
    result.supylabel(
        f"epsilon at delta {deltas.pop():g}" if len(deltas) == 1 else "epsilon", fontsize=10
    )
    canvas.legend(result)
    return result


def _panel(axes: Axes, series: Series, outcomes: Sequence[Outcome], limit: float) -> float:
    """Draw one panel, and return the highest value in it that is under `limit`."""
    places, points = series.lay_out(axes), series.points
    drawn: list[float] = []

    def draw(
        label: str, values: Sequence[float | None], colour: str, line: str, marker: str = ""
    ) -> None:
        finite = [v if v is not None and math.isfinite(v) else math.nan for v in values]
        if math.inf in values:
            label += " (not drawn where infinite)"
        elif all(math.isnan(value) for value in finite):
            return
        elif 2 * sum(value > limit for value in finite) > len(finite):
            label, finite = f"{label} (off the scale)", [math.nan] * len(finite)
        look: dict[str, Any] = {"linestyle": line, "marker": marker}
        if not series.numeric or len(places) == 1:
            # Each dash is shorter than the last, so that one cannot hide an equal one.
            size = 7 if marker else max(32 - 6 * len(axes.lines), 12)
            look = {"linestyle": "", "marker": marker or "_", "markersize": size}
            look["markeredgewidth"] = 1 if marker else 2
        axes.plot(places, finite, color=colour, label=label, **look)
        drawn.extend(value for value in finite if value <= limit)

    names = dict.fromkeys(name for outcome in outcomes for name in outcome.upper_bounds)
    looks = itertools.cycle(
        [
            (canvas.RED, "-"),
            (canvas.ORANGE, "--"),
            (canvas.PINK, "-."),
            ("#7a3b00", "-"),
            ("#5b2a86", "--"),
        ]
    )
    condition = ", if the event is as declared" * any(DECLARED in p.warnings for p in points)
    for name, look in zip(names, looks, strict=False):
        draw(
            f"Upper bound{condition}: {wording.accountant(name)}",
            [p.upper_bounds.get(name) for p in points],
            *look,
        )
    if any(p.epsilon_upper_most_used not in (None, p.epsilon_upper) for p in points):
        most_used = [p.epsilon_upper_most_used for p in points]
        label = "Upper bound for the most-used record"
        if any(STANDARDISED in p.warnings for p in points):
            label += ", if the statistics are public"
        draw(label, most_used, "#7a3b00", ":")
    for name, marker in zip(
        dict.fromkeys(n for p in points for n in p.heuristics), "+1234", strict=False
    ):
        values = [p.heuristics.get(name) for p in points]
        draw(f"Not a bound: {wording.accountant(name)}", values, "#333333", ":", marker)
    judged = [p if isinstance(p, Outcome) else None for p in points]
    if isinstance(points[-1], Stop):
        judged[-1] = outcomes[0]
    if any(o and o.claim and o.claim.epsilon != o.epsilon_upper for o in judged):
        draw(
            "Claimed",
            [o.claim.epsilon if o and o.claim else None for o in judged],
            "black",
            "",
            "X",
        )
    draw(
        "Ceiling: a perfect attack on this many models",
        [p.epsilon_ceiling for p in points],
        canvas.GREY,
        ":",
    )
    conditional = [p.epsilon_gaussian for p in points]
    label = "Lower bound only if the curve is Gaussian"
    if any(outcome.epsilon_gaussian_condition == NOT_GAUSSIAN for outcome in outcomes):
        label = "Not a bound: mu as epsilon, though the output is not Gaussian"
    draw(label, conditional, canvas.GREEN, "--", "^")
    draw("Lower bound", [p.epsilon_lower for p in points], canvas.BLUE, "-", "o")
    classical = [p.epsilon_clopper_pearson for p in points]
    draw("Lower bound: Clopper-Pearson", classical, canvas.SKY, "-", "s")
    return max(drawn)


def accuracy_figure(outcomes: Sequence[Outcome]) -> Figure:
    """The models' accuracy over a sweep, laid out like its gap plot."""
    series = arrange(outcomes)
    result, grid = canvas.panels([s.title for s in series], share=True)
    for one, axes in zip(series, grid, strict=True):
        places = one.lay_out(axes)
        known = [
            (x, a)
            for x, p in zip(places, one.points, strict=True)
            if (a := getattr(p, "accuracy", None))
        ]
        xs, line = [x for x, _ in known], "-" if one.numeric else ""
        means, spreads = [100 * a.mean for _, a in known], [100 * a.deviation for _, a in known]
        label = "Mean, with one standard deviation over the models"
        axes.errorbar(
            xs,
            means,
            spreads,
            color=canvas.BLUE,
            marker="o",
            linestyle=line,
            capsize=3,
            label=label,
        )
        majority = [100 * a.majority for _, a in known]
        axes.plot(
            xs,
            majority,
            color=canvas.GREY,
            marker="_",
            markersize=14,
            linestyle=line and ":",
            label="Always guessing the commonest class",
        )
    grid[0].set_ylim(0, 100)
    result.supylabel("accuracy (%)", fontsize=10)
    canvas.legend(result)
    return result
