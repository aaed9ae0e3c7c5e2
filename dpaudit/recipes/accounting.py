"""Upper bounds without training, for a recipe or for the parameters of DP-SGD."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from dpaudit import accountants
from dpaudit.accountants import Accounting, gdp
from dpaudit.core.errors import AuditError
from dpaudit.core.events import Adjacency, DpSgdEvent, Event, GaussianEvent, UnitEvent, UnknownEvent
from dpaudit.core.settings import Settings, flatten, parse
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.recipes.recipe import Recipe
from dpaudit.results.schema import AccountedEvent
from dpaudit.tasks.settings import Supplied


class _Parameters(Settings):
    """DP-SGD with Poisson sampling, as its accountants describe it."""

    noise_multiplier: float | None = Field(None, ge=0)
    epsilon: float | None = Field(None, gt=0)
    sample_rate: float = Field(ge=0, le=1)
    steps: int = Field(ge=0, le=10**15)
    delta: float = Field(1e-5, ge=0, lt=1)
    adjacency: Adjacency = "add-remove"
    records_per_unit: int = Field(1, ge=1, le=10**9)

    def event(self, noise: float) -> GaussianEvent | UnitEvent:
        each = GaussianEvent(noise, self.steps, self.sample_rate, self.adjacency)
        return each if self.records_per_unit == 1 else UnitEvent(each, self.records_per_unit)


def account(
    recipe: loading.RecipeSource,
    settings: Mapping[str, Any] | None,
    parameters: Mapping[str, float | None],
    delta: float | None,
    adjacency: str | None,
) -> AccountedEvent | list[AccountedEvent]:
    """The bounds for DP-SGD's `parameters` if any is given, and else for the recipe's points."""
    if any(value is not None for value in parameters.values()):
        if recipe is not None or settings:
            raise AuditError(
                "Give either a recipe, or the noise, sampling rate, steps and records per unit."
            )
        given = dict(flatten({**parameters, "delta": delta, "adjacency": adjacency}))
        return _of_parameters(parse(_Parameters, given))
    overrides = dict(flatten({"delta": delta, "mechanism.adjacency": adjacency}))
    grid = loading.load(recipe, {**(settings or {}), **overrides})
    grid = dataclasses.replace(grid, repeats=1)
    points = list(map(_of_recipe, grid.recipes, grid.swept))
    return points if grid.is_sweep else points[0]


def _of_parameters(given: _Parameters) -> AccountedEvent:
    if given.noise_multiplier is not None and given.epsilon is None:
        noise = given.noise_multiplier
    elif given.epsilon is not None and given.noise_multiplier is None:
        noise = accountants.calibrate(given.event, given.epsilon, given.delta, "epsilon")
    else:
        raise AuditError("noise_multiplier: give either this or a target epsilon.")
    accounting = accountants.account(event := given.event(noise), given.delta)
    return AccountedEvent.of(
        accounting,
        delta=given.delta,
        adjacency=given.adjacency,
        noise_multiplier=noise,
        unit=event.unit,
        event=event.described(),
        **_other_forms(event, accounting, given.delta),
    )


def _other_forms(event: Event, accounting: Accounting, delta: float) -> dict[str, Any]:
    """The same guarantee as a Gaussian-DP mu, and for a record that is replaced."""
    found = gdp.summary(accounting) or ()
    forms = dict(zip(("mu_upper", "mu_error"), found, strict=False))
    if isinstance(sums := event.releases, GaussianEvent) and sums.adjacency == "add-remove":
        replaced: Event = dataclasses.replace(sums, adjacency="replace-one")
        if isinstance(event, DpSgdEvent):
            replaced = DpSgdEvent(replaced, event.descent)
        forms["epsilon_replace_one"] = accountants.account(replaced, delta).epsilon
    return forms


def _of_recipe(recipe: Recipe, swept: dict[str, Any]) -> AccountedEvent:
    experiment = Experiment.of(recipe, Supplied())
    mechanism = experiment.recipe.mechanism
    if isinstance(event := mechanism.event(experiment), UnknownEvent):
        raise AuditError(
            f"mechanism.name: {mechanism.name} declares no privacy event, so there is no upper "
            "bound. An accountant of its own is a claim, which `dpaudit run` tests."
        )
    return AccountedEvent(
        **dict(experiment.upper(mechanism.steps)),
        delta=recipe.general.delta,
        adjacency=mechanism.adjacency,
        noise_multiplier=getattr(mechanism, "noise_multiplier", None),
        event=event.described(),
        unit=event.unit,
        swept=swept,
        **_other_forms(event, experiment.accounting(), recipe.general.delta),
    )
