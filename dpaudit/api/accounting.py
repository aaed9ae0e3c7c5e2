"""`account`: upper bounds without training."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from dpaudit import accountants
from dpaudit.api.results import AsText
from dpaudit.core.errors import AuditError
from dpaudit.core.events import Adjacency, GaussianEvent
from dpaudit.core.rounding import up
from dpaudit.core.settings import Settings, flatten, parse
from dpaudit.game.result import FORMAT, Record, Upper
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.reports import text, wording
from dpaudit.tasks.settings import Supplied


class Parameters(Settings):
    """DP-SGD with Poisson sampling, as its accountants describe it."""

    noise_multiplier: float | None = Field(None, ge=0)
    epsilon: float | None = Field(None, gt=0)
    sample_rate: float = Field(ge=0, le=1)
    steps: int = Field(ge=0, le=10**15)
    delta: float = Field(1e-5, gt=0, lt=1)
    adjacency: Adjacency = "add-remove"

    def event(self, noise: float) -> GaussianEvent:
        return GaussianEvent(noise, self.steps, self.sample_rate, self.adjacency)


class Account(AsText, Upper):
    """Each accountant's epsilon at `delta`, for the privacy event `event`."""

    format: int = FORMAT
    verdict: None = None
    delta: float
    adjacency: str
    noise_multiplier: float | None = None
    """As given, or as calibrated to the target epsilon."""
    event: dict[str, Any]
    swept: dict[str, Any] = {}

    def __str__(self) -> str:
        shown = {k: up(v, 6) if k.startswith("noise") else v for k, v in self.event.items()}
        heading = ", ".join(f"{key} {value}" for key, value in shown.items())
        refused = [f"No {wording.accountant(n)} bound: {why}." for n, why in self.refusals.items()]
        parts = [
            wording.label(self.swept),
            text.paragraph(f"At delta {self.delta:g}, for {heading}:"),
        ]
        parts += [text.figures(wording.upper_rows(self)), *map(text.paragraph, refused)]
        return "\n".join(filter(None, parts + text.remarks(self.warnings, [])))


class Accounts(AsText, Record):
    """The `Account` of each point of a sweep."""

    format: int = FORMAT
    verdict: None = None
    points: list[Account]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.points))


def account(
    recipe: loading.Source = None,
    settings: Mapping[str, Any] | None = None,
    *,
    noise_multiplier: float | None = None,
    sample_rate: float | None = None,
    steps: int | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    adjacency: str | None = None,
) -> Account | Accounts:
    """Upper bounds on epsilon, for a recipe or for DP-SGD with Poisson sampling.

    Give either `recipe` and `settings`, as for `run`, or `sample_rate` and `steps` with
    `noise_multiplier`. With `epsilon` in its place, the noise is calibrated to that target.
    """
    direct = {
        "noise_multiplier": noise_multiplier,
        "sample_rate": sample_rate,
        "steps": steps,
        "epsilon": epsilon,
    }
    if all(value is None for value in direct.values()):
        options = {"delta": delta, "mechanism.adjacency": adjacency}
        return _of_grid(loading.load(recipe, {**(settings or {}), **dict(flatten(options))}))
    if recipe is not None or settings:
        raise AuditError("Give either a recipe or the noise, sampling rate and steps, not both.")
    given = parse(Parameters, dict(flatten(direct | {"delta": delta, "adjacency": adjacency})))
    if given.noise_multiplier is not None and given.epsilon is None:
        noise = given.noise_multiplier
    elif given.epsilon is not None and given.noise_multiplier is None:
        noise = accountants.calibrate(given.event, given.epsilon, given.delta, "epsilon")
    else:
        raise AuditError("noise_multiplier: give either this or a target epsilon.")
    found = accountants.account(given.event(noise), given.delta)
    return Account.of(
        found,
        delta=given.delta,
        adjacency=given.adjacency,
        noise_multiplier=noise,
        event=given.event(noise).described(),
    )


def _of_grid(grid: loading.Grid) -> Account | Accounts:
    points = []
    for swept, recipe in zip(grid.swept, grid.recipes, strict=True):
        experiment = Experiment.of(recipe, Supplied())
        mechanism = experiment.recipe.mechanism
        points.append(
            Account(
                **dict(experiment.upper(mechanism.steps)),
                delta=recipe.general.delta,
                adjacency=mechanism.adjacency,
                noise_multiplier=getattr(mechanism, "noise_multiplier", None),
                event=mechanism.event(experiment).described(),
                swept=swept,
            )
        )
    return Accounts(points=points) if grid.is_sweep else points[0]
