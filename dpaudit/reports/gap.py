"""The gap plot: lower bounds against upper bounds, over training length or a swept setting."""

import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dpaudit.reports import canvas, series
from dpaudit.reports.arrangement import MOST_PANELS, Panel, arrange, over_repeats
from dpaudit.reports.canvas import Sheet
from dpaudit.reports.series import Series
from dpaudit.results.schema import REPEAT, Outcome

_BY_ATTACK = {"color": "#f9dca4", "label": "Gap from a weaker attack, or a loose upper bound"}
_BY_SIZE = {
    "color": "#dcdcdc",
    "label": "Gap that so few models leave, if the upper bound is exact",
}
_SPREAD = {"linestyle": "", "elinewidth": 1, "capsize": 3, "zorder": 5}
_HEADROOM = 3  # The axis ends by this many times the main series, so that they stay legible.
_OVERLAID = ("upper", "lower")
_MOST_CURVES = len(canvas.COLOURS)


def figure(
    outcomes: Sequence[Outcome], sheet: Sheet, names: Sequence[str] | None, axis: str | None
) -> Figure:
    """Names go down the side, each with a bar. Numbers go along the bottom, with curves."""
    panels = _arranged(outcomes, axis)
    if sheet.is_one_axes and len(panels) > 1:
        if panels[0].is_numeric:
            return _overlaid({"": panels}, sheet, names)
        panels = over_repeats(outcomes, lambda some: [Panel.of_all(some)])
    shown = series.chosen(names, panels)
    top, (grid, numeric) = _top(shown, panels), _grid(sheet, panels)
    for panel, axes in zip(panels, grid, strict=True):
        (_curves if numeric else _bars)(axes, panel, shown, top)
    _label_epsilon(grid, outcomes, top, numeric)
    return sheet.finished(grid)


def _arranged(outcomes: Sequence[Outcome], axis: str | None) -> list[Panel]:
    if axis == REPEAT:
        return arrange(outcomes, axis)
    return over_repeats(outcomes, lambda some: arrange(some, axis))


def over_steps(
    outcomes: Sequence[Outcome], sheet: Sheet, names: Sequence[str] | None, axis: str | None
) -> Figure:
    """One curve over the training steps for each audit."""
    panels = over_repeats(outcomes, lambda some: [Panel.of_all(some)])
    if len(panels[0].places) == 1:
        return figure(outcomes, sheet, names, None)
    panels = panels if sheet.is_one_axes else _arranged(outcomes, axis)
    groups = {}
    for panel in panels:
        named = [
            f"{panel.axis} = {place}" if panel.is_numeric else str(place) for place in panel.places
        ]
        repeats = zip(*(one.outcomes for one in (panel, *panel.others)), strict=True)
        curves = [Panel.over_steps(name, *some) for name, some in zip(named, repeats, strict=True)]
        if len(panels) > 1 or sheet.axes is not None or len(curves) <= _MOST_CURVES:
            groups[panel.title] = curves
        else:  # There would be too few colours.
            groups = {c.title: [replace(c, title="")] for c in curves[: 3 * MOST_PANELS]}
    return _overlaid(groups, sheet, names)


def _overlaid(groups: dict[str, list[Panel]], sheet: Sheet, names: Sequence[str] | None) -> Figure:
    """Several cases in each panel. A case has a colour, and a series has a kind of line."""
    cases = [case for some in groups.values() for case in some]
    shown = series.chosen(_OVERLAID if names is None else names, cases)
    colours = dict(zip(dict.fromkeys(c.title for c in cases), itertools.cycle(canvas.COLOURS)))
    alike = len({max(case.places) for case in cases}) == 1
    grid, top = sheet.panels(list(groups), (alike, True)), _top(shown, cases)
    for some, axes in zip(groups.values(), grid, strict=True):
        for case, one in itertools.product(some, shown):
            values, colour = one.values(case), colours[case.title]
            axes.plot(case.places, values, linestyle=one.line, marker=one.marker, color=colour)
            _spread(axes, case, one, colour, True)
        _label_places(axes, some[0], [place for case in some for place in case.places])
    for one in shown:
        grid[0].plot([], [], color="black", linestyle=one.line, marker=one.marker, label=one.label)
    for title, colour in colours.items():
        grid[0].plot([], [], color=colour, linewidth=5, label=canvas.shortened(title))
    _label_epsilon(grid, [case.outcomes[0] for case in cases], top, numeric=True)
    return sheet.finished(grid)


def _grid(sheet: Sheet, panels: Sequence[Panel]) -> tuple[list[Axes], bool]:
    """The panels' axes, and whether their places are numbers."""
    numeric = all(panel.is_numeric for panel in panels)
    rows = 0 if numeric else max(len(panel.places) for panel in panels)
    alike = all(panel.places == panels[0].places for panel in panels)
    share = alike or not numeric, alike or numeric
    return sheet.panels([panel.title for panel in panels], share, rows), numeric


def _top(shown: Sequence[Series], panels: Sequence[Panel]) -> float:
    """The largest epsilon that the axis must hold."""
    found = [(one.name, one.repeats(panel).ravel()) for one in shown for panel in panels]
    lesser = ("accountants", "most_used")
    main = [
        values[np.isfinite(values)].max(initial=0) for name, values in found if name not in lesser
    ]
    limit = _HEADROOM * max(main, default=0) or np.finfo(float).max
    return max((values[values <= limit].max(initial=0) for _, values in found), default=0) or 1.0


def _label(one: Series, values: np.ndarray, top: float) -> str:
    if np.isinf(values).all():
        return f"{one.label} (infinite)"
    return one.label + canvas.OFF_SCALE if (values > top).all() else one.label


def _parts(panel: Panel, shown: Sequence[Series]) -> list[tuple[np.ndarray, np.ndarray, Any]]:
    """The two parts of the gap, as (from, to, look), if all three of their edges are shown."""
    edges = {one.name: one.values(panel) for one in shown}
    if not edges.keys() >= {"lower", "attainable", "upper"}:
        return []
    lower, upper = edges["lower"], np.maximum(edges["lower"], edges["upper"])
    upper[np.isinf(upper)] = np.nan
    middle = np.clip(edges["attainable"], lower, upper)
    return (
        [] if np.isnan(middle).all() else [(lower, middle, _BY_ATTACK), (middle, upper, _BY_SIZE)]
    )


def _curves(axes: Axes, panel: Panel, shown: Sequence[Series], top: float) -> None:
    for one in shown:
        values = one.values(panel)
        look: dict[str, Any] = {"color": one.colour, "linestyle": one.line, "marker": one.marker}
        look["markersize"] = 8 if one.name == "claimed" else None
        look |= {
            "zorder": 2 + (one.name in ("upper", "claimed")),
            "label": _label(one, values, top),
        }
        axes.plot(panel.places, values, **look)
        _spread(axes, panel, one, one.colour, True)
    for low, high, look in _parts(panel, shown):
        axes.fill_between(panel.places, low, high, alpha=0.7, linewidth=0, **look)
    _label_places(axes, panel, panel.places)


def _bars(axes: Axes, panel: Panel, shown: Sequence[Series], top: float) -> None:
    rows, parts = np.arange(len(panel.places)), _parts(panel, shown)
    for one in shown:
        values = one.values(panel)
        look: dict[str, Any] = {"color": one.colour, "label": _label(one, values, top)}
        if one.name == "lower":
            axes.barh(rows, values, 0.6, **look)
        elif one.marker:
            axes.plot(values, rows, one.marker, markersize=6, zorder=4, **look)
        else:
            height = 0.4 if one.name == "upper" else 0.3
            axes.vlines(values, rows - height, rows + height, zorder=3, linewidth=1.8, **look)
        _spread(axes, panel, one, "black" if one.name == "lower" else one.colour, False)
    for low, high, look in parts:
        axes.barh(rows, high - low, 0.6, low, linewidth=0, **look)
    canvas.name_rows(axes, panel.places)


def _spread(axes: Axes, panel: Panel, one: Series, colour: str, numeric: bool) -> None:
    """Whiskers from the least of the repeats to the greatest, around a measured series."""
    if not panel.others or one.name not in ("lower", "gaussian", "clopper_pearson"):
        return
    middle, ends = one.values(panel), one.repeats(panel)[[0, -1]]
    look: dict[str, Any] = _SPREAD | {"color": colour}
    if one.name == "lower":
        look["label"] = f"Least to greatest of {len(panel.others) + 1} seeds, around their median"
    if numeric:
        axes.errorbar(panel.places, middle, np.abs(ends - middle), **look)
    else:
        axes.errorbar(middle, range(len(middle)), xerr=np.abs(ends - middle), **look)


def _label_places(axes: Axes, panel: Panel, places: Sequence[float]) -> None:
    axes.set_xlabel(textwrap.shorten(panel.axis, 60))
    if min(places) > 0 and max(places) >= 20 * min(places):
        axes.set_xscale("log")
        canvas.plain_ticks(axes.xaxis)
    if isinstance(panel.points[0], Outcome) and len(ticks := sorted(set(places))) <= 7:
        axes.set_xticks(ticks, [f"{place:g}" for place in ticks])


def _label_epsilon(
    grid: list[Axes], outcomes: Sequence[Outcome], top: float, numeric: bool
) -> None:
    deltas = {outcome.delta for outcome in outcomes}
    name = f"epsilon at delta {deltas.pop():g}" if len(deltas) == 1 else "epsilon"
    side = "y" if numeric else "x"
    for axes in grid:
        if top > 30 * max(1.0, *(outcome.epsilon_lower for outcome in outcomes)):
            axes.set(**{f"{side}scale": "symlog"})
            canvas.plain_ticks(getattr(axes, f"{side}axis"))
        axes.set(**{f"{side}label": name, f"{side}lim": (0, 1.05 * top)})


def accuracy(outcomes: Sequence[Outcome], sheet: Sheet, axis: str | None) -> Figure:
    """The models' accuracy over a sweep, laid out like its gap plot."""
    panels = over_repeats(outcomes, lambda some: [Panel.of_all(some)])
    if not sheet.is_one_axes and len(panels[0].places) > 1:
        panels = _arranged(outcomes, axis)
    grid, numeric = _grid(sheet, panels)
    for panel, axes in zip(panels, grid, strict=True):
        known = [[one.accuracy for one in each.outcomes] for each in (panel, *panel.others)]
        means, deviations, majorities = (
            np.array([[100 * getattr(one, name, np.nan) for one in some] for some in known])
            for name in ("mean", "deviation", "majority")
        )
        mean, majority = means.mean(axis=0), majorities.mean(axis=0)
        deviation = np.sqrt((deviations**2).mean(axis=0) + means.var(axis=0))
        look: dict[str, Any] = {"color": canvas.BLUE, "marker": "o", "capsize": 3}
        look["label"] = "Mean, with one standard deviation over the models"
        guess: dict[str, Any] = {
            "color": canvas.GREY,
            "label": "Always guessing the commonest class",
        }
        if numeric:
            axes.errorbar(panel.places, mean, deviation, **look)
            axes.plot(panel.places, majority, ":", **guess)
            _label_places(axes, panel, panel.places)
            axes.set(ylim=(0, 100), ylabel="accuracy (%)")
        else:
            axes.errorbar(mean, range(len(mean)), xerr=deviation, linestyle="", **look)
            axes.plot(majority, range(len(mean)), "|", markersize=12, **guess)
            canvas.name_rows(axes, panel.places)
            axes.set(xlim=(0, 100), xlabel="accuracy (%)")
    return sheet.finished(grid)
