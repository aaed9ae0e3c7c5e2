"""The look that all figures share."""

import io
import math
import textwrap
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

# Okabe and Ito's colours, which readers with any colour vision can tell apart.
BLUE, SKY, GREEN, ORANGE, RED, PINK, GREY = (
    "#0072B2", "#56B4E9", "#009E73", "#E69F00", "#D55E00", "#CC79A7", "#666666",
)  # fmt: skip

_STYLE: Any = {
    "text.parse_math": False,  # Labels can hold a user's text.
    "text.usetex": False,
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,
}


def style() -> Any:
    """A context in which to make and save figures."""
    return matplotlib.rc_context(_STYLE)


def panels(titles: list[str], share: bool = False) -> tuple[Figure, list[Axes]]:
    """One panel per title, up to three in a row."""
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    rows = math.ceil(len(titles) / columns)
    height = 4.8 if len(titles) == 1 else 1.1 + 2.9 * rows
    figure = Figure(figsize=(8 if columns == 1 else 9.5, height), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, sharey=share).flat)
    for axes in grid[len(titles) :]:
        axes.remove()
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(textwrap.fill(title[:120], 110 // columns))
    return figure, grid[: len(titles)]


def legend(figure: Figure) -> None:
    """One legend under all the panels, without repeats."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=2, handlelength=3)


def plain_ticks(*axes: Any) -> None:
    """Label logarithmic axes without the math text that the style turns off."""
    for axis in axes:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    undated = {"CreationDate": None} if kind == "pdf" else None
    figure.savefig(buffer, format=kind, dpi=130, metadata=undated)
    figure.set_layout_engine("none")  # A further format reuses this layout.
    return buffer.getvalue()
