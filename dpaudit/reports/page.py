"""The report: one self-contained HTML page, with each figure beside it as PNG and PDF."""

import base64
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import tomli_w

from dpaudit.reports import accountant, routes, rows, wording
from dpaudit.results import files
from dpaudit.results.audit import Point
from dpaudit.results.schema import AccountantTest, Collection, Outcome


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("dpaudit.reports")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.globals.update(wording=wording, rows=rows, routes=routes)
    environment.filters["toml"] = tomli_w.dumps
    return environment


def fill(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def card(result: Outcome | Collection) -> str:
    """The verdict and the main figures as a fragment of HTML, for a notebook."""
    return fill("card.html", result=result, single=isinstance(result, Outcome))


def write(result: Outcome | Collection, points: Sequence[Point], folder: Path) -> Path:
    """Write `report.html` and its figures, and return the page's path."""
    from dpaudit.reports import plots, scores  # Matplotlib is slow to import.

    outcomes = [point.outcome for point in points]
    figures = {kind: plots.draw(kind, points) for kind in plots.kinds_for(points)}
    shown = plots.closest(points)
    html = fill(
        "audit.html",
        result=result,
        single=isinstance(result, Outcome),
        outcomes=outcomes,
        images=_saved(figures, folder),
        panels=len(shown),
        strays=any(scores.strays(point) for point in shown if point.outcome.verdict != "violated"),
        assumptions=list(dict.fromkeys(words for o in outcomes for words in o.assumptions)),
        refusals={name: why for o in outcomes for name, why in o.refusals.items()},
    )
    files.write(folder / "report.html", html)
    return folder / "report.html"


def write_accountant(search: AccountantTest, folder: Path) -> Path:
    from dpaudit.reports import plots

    images = _saved({"gap": plots.of_accountants([search])}, folder)
    html = fill("accountant.html", result=search, images=images, accountant=accountant)
    files.write(folder / "report.html", html)
    return folder / "report.html"


@dataclass(frozen=True)
class _Image:
    source: str
    is_wide: bool
    """Whether it has several panels, and so may take the page's whole width."""


def _saved(figures: dict[str, Any], folder: Path) -> dict[str, _Image]:
    """Write each figure as PNG and PDF, and return the former for the page."""
    from dpaudit.reports import canvas

    images = {}
    for name, figure in figures.items():
        with canvas.style():
            files.write(folder / f"{name}.png", png := canvas.render(figure, "png"))
            files.write(folder / f"{name}.pdf", canvas.render(figure, "pdf"))
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        images[name] = _Image(source, len(figure.axes) > 1)
    return images
