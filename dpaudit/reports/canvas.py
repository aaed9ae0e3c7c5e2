"""The look that all figures share."""

import io
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from dpaudit.core.errors import AuditError

# Okabe and Ito's colours, which readers with any colour vision can tell apart.
BLUE, SKY, GREEN, ORANGE, RED, PINK, GREY = (
    "#0072B2", "#56B4E9", "#009E73", "#E69F00", "#D55E00", "#CC79A7", "#666666",
)  # fmt: skip
BROWN, PURPLE = "#7a3b00", "#5b2a86"
COLOURS = BLUE, ORANGE, GREEN, RED, PINK, SKY, BROWN, PURPLE

OFF_SCALE = " (off the scale)"
_UNNAMED = re.compile(r"|_(child\d+|container\d+|nolegend_)")

_STYLE: Any = {
    "text.parse_math": False,  # Labels can hold a user's text.
    "text.usetex": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.columnspacing": 1.2,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,
}


def style() -> Any:
    """A context in which to make and save figures."""
    return matplotlib.rc_context(_STYLE)


class _Figure(Figure):
    """A figure that shows itself in a notebook, without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


@dataclass(frozen=True)
class Sheet:
    """Where to draw: on the user's `axes`, or else on a new figure of `size` inches."""

    axes: Any = None
    size: tuple[float, float] | None = None

    @property
    def is_one_axes(self) -> bool:
        return self.axes is not None and np.size(self.axes) == 1

    def panels(
        self, titles: list[str], share: tuple[bool, bool] = (False, False), rows: int = 0
    ) -> list[Axes]:
        """One panel for each title, which `share` their x and y. Each has room for `rows` bars."""
        if self.axes is None:
            grid = self._new(len(titles), share, rows)
        elif len(grid := list(np.ravel(self.axes))) != len(titles):
            raise AuditError(
                f"ax: this figure has {len(titles)} panels, and got {len(grid)} axes. Give as "
                "many, or choose the points with `where`."
            )
        for axes, title in zip(grid, titles, strict=True):
            if title:
                axes.set_title(shortened(title, 30 if len(titles) > 2 else 42))
        return grid

    def _new(self, count: int, share: tuple[bool, bool], rows: int) -> list[Axes]:
        columns = 2 if count == 4 else min(count, 3)
        lines = math.ceil(count / columns)
        height = 0.55 + 0.25 * rows if rows else 3.2 if count == 1 else 2.4
        size = (6.4, 7.6, 9.0)[columns - 1], 1.1 + lines * height
        figure = _Figure(figsize=self.size or size, layout="constrained")
        grid = figure.subplots(
            lines, columns, squeeze=False, sharex=share[0], sharey=share[1]
        ).ravel()
        for index, axes in enumerate(grid[count:], count):
            grid[index - columns].xaxis.set_tick_params(labelbottom=True)
            axes.remove()
        return list(grid[:count])

    def finished(self, grid: list[Axes]) -> Figure:
        """The figure, with one legend, and on a new one no label repeated inside the grid."""
        entries: dict[str, Any] = {}
        for axes in grid:
            artists: list[Any] = [*axes.lines, *axes.collections, *axes.containers, *axes.patches]
            labelled = ((str(artist.get_label() or ""), artist) for artist in artists)
            entries |= {name: artist for name, artist in labelled if not _UNNAMED.fullmatch(name)}
        for name in list(entries):  # One panel may draw what another has no room for.
            entries.pop(name + OFF_SCALE, None)
        handles, labels = list(entries.values()), list(entries)
        figure: Any = grid[0].figure
        if self.axes is not None:
            grid[0].legend(handles, labels, fontsize="x-small")
            return figure.figure  # The whole one, if the axes are in a part of it.
        for index, axes in enumerate(grid):
            place: Any = axes.get_subplotspec()
            if not place.is_first_col():
                axes.set_ylabel("")
            if (
                index + place.get_gridspec().ncols < len(grid)
                and len({a.get_xlabel() for a in grid[index:]}) == 1
            ):
                axes.set_xlabel("")
        longest = sorted(map(len, labels))[-2:] or [0]
        width = 0.058 * sum(longest) / len(longest) + 0.5  # About that of an entry, in inches.
        columns = max(1, min(int(figure.get_figwidth() / width), 4))
        if self.size is None:
            figure.set_figheight(figure.get_figheight() + 0.19 * (len(labels) / columns - 3))
        if labels:
            figure.legend(handles, labels, loc="outside lower center", ncols=columns)
        return figure


def shortened(words: str, width: int = 42) -> str:
    """A user's text on at most two lines. Its end is kept, which is where two paths differ."""
    words = words if len(words) < 2 * width else "..." + words[-2 * width + 8 :]
    return textwrap.fill(words, width)


def name_rows(axes: Axes, names: Sequence[object]) -> None:
    """Label a panel's rows, from the top down."""
    axes.set_yticks(range(len(names)), [shortened(str(name)) for name in names], parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", visible=False)


def plain_ticks(*axes: Any) -> None:
    """Label logarithmic axes without the math text that the style turns off."""
    for axis in axes:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_locator(NullLocator())


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.set_dpi(150)
    if layout := figure.get_layout_engine():  # Saving would draw the figure once more, to do this.
        layout.execute(figure)
        figure.set_layout_engine(None)
    undated = {"CreationDate": None} if kind == "pdf" else None
    figure.savefig(buffer, format=kind, dpi=150, metadata=undated)
    return buffer.getvalue()
