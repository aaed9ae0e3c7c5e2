"""The report: one self-contained HTML page, with each figure beside it as PNG and PDF."""

import base64
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import tomli_w

from dpaudit.reports import wording
from dpaudit.results import files
from dpaudit.results.audit import Point
from dpaudit.results.schema import Collection, Outcome

_MOST_PANELS = 12


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("dpaudit.reports")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.globals["wording"] = wording
    environment.filters["toml"] = tomli_w.dumps
    environment.filters["inline"] = lambda png: (
        "data:image/png;base64," + base64.b64encode(png).decode()
    )
    return environment


def fill(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def card(result: Outcome | Collection) -> str:
    """The verdict and the figures as a fragment of HTML, for a notebook."""
    return fill("card.html", result=result, single=isinstance(result, Outcome))


def save_figures(figures: dict[str, Any], folder: Path) -> dict[str, bytes]:
    """Write each as PNG and PDF, and return the PNGs."""
    from dpaudit.reports import canvas

    images = {}
    for name, figure in figures.items():
        images[name] = canvas.render(figure, "png")
        files.write(folder / f"{name}.png", images[name])
        files.write(folder / f"{name}.pdf", canvas.render(figure, "pdf"))
    return images


def write(result: Outcome | Collection, points: Sequence[Point], folder: Path) -> Path:
    """Write `report.html` and its figures, and return the page's path."""
    from dpaudit.reports import canvas, gap, noise, scores  # Matplotlib is slow to import.

    outcomes = [point.outcome for point in points]
    # When not all fit, the audits that came closest to refuting their claims are shown.
    scored = [i for i, point in enumerate(points) if point.scores.size]
    closest = sorted(scored, key=lambda i: outcomes[i].p_value or 0)[:_MOST_PANELS]
    shown = [points[i] for i in sorted(closest)]
    with canvas.style():
        figures = {}
        if measured := [outcome for outcome in outcomes if outcome.apparent_noise_interval]:
            figures["noise"] = noise.figure(measured)
        if bounded := [outcome for outcome in outcomes if wording.has_bounds(outcome)]:
            figures["gap"] = gap.figure(bounded)
        if shown:
            figures |= {"roc": scores.roc(shown), "scores": scores.histograms(shown)}
        if len(outcomes) > 1 and any(outcome.accuracy for outcome in outcomes):
            figures["accuracy"] = gap.accuracy_figure(outcomes)
        images = save_figures(figures, folder)
    html = fill(
        "audit.html",
        result=result,
        single=isinstance(result, Outcome),
        outcomes=outcomes,
        images=images,
        panels=len(shown),
        assumptions=list(dict.fromkeys(words for o in outcomes for words in o.assumptions)),
        refusals={name: why for o in outcomes for name, why in o.refusals.items()},
    )
    files.write(folder / "report.html", html)
    return folder / "report.html"
