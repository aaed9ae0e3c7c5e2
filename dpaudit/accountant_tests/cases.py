"""The settings at which an accountant is tested."""

import dataclasses
import functools
import itertools
import math
import numbers
import shlex
from collections.abc import Callable, Mapping, Sequence

from dpaudit.accountant_tests import lower_bounds
from dpaudit.accountant_tests.search import Case
from dpaudit.accountants import NEVER_PURE
from dpaudit.core.errors import AuditError
from dpaudit.core.events import DpSgdEvent, Event, GaussianEvent, UnknownEvent, ZerothOrderEvent
from dpaudit.estimators.ranks import Ranking
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.results import provenance
from dpaudit.tasks.settings import Supplied
from dpaudit.verdicts.claim import ClaimSettings

_GRID: dict[str, Sequence[float]] = {
    "noise_multiplier": (0.3, 0.45, 0.7, 1.0, 2.0, 5.0),
    "sample_rate": (0.01, 0.1, 1.0),
    "steps": (1, 10, 100),
    "delta": (1e-5, 1e-8),
}
# Long runs, and corners in which public accountants have failed.
_EXTRAS = [
    (1.0, 0.01, 1000, 1e-5),
    (1.0, 0.01, 1000, 1e-8),
    (0.8, 0.004, 10_000, 1e-5),
    (0.7, 0.001, 100_000, 1e-6),
    (2.0, 0.001, 100_000, 1e-8),
    (0.5, 0.001, 10, 1e-5),
    (10.0, 0.01, 1, 0.01),
]
_LARGEST_MU = 3.5
_LOW_NOISE = 0.5  # Long runs below this take public accountants minutes, and are left out.
_LARGE_EPSILON = 12.0
# A few thousand models say little about a tiny delta, so the accountant is asked at these too.
_MEASURABLE_DELTAS = (0.001, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)


def poisson(name: str | None, axes: Mapping[str, Sequence[float] | None]) -> list[Case]:
    """The grid of the given `axes`, with the default values for the others."""
    for key, values in axes.items():
        if isinstance(values, numbers.Real):
            raise AuditError(f"{key}: give a list of values, such as [{values}].")
    chosen = any(axes.values())
    rows = list(itertools.product(*(axes[key] or default for key, default in _GRID.items())))
    cases = []
    for row in rows if chosen else rows + _EXTRAS:
        setting = dict(zip(_GRID, row, strict=True))
        claimed = ClaimSettings.of(**setting)
        event = claimed.event
        assert event is not None
        is_slow = event.noise_multiplier < _LOW_NOISE and event.steps > 1
        if chosen or (event.linear_shift <= _LARGEST_MU and not is_slow):
            lower_bound = functools.partial(
                lower_bounds.of_transcript, event, claimed.delta, 0.0, 0
            )
            replay = name and shlex.join(
                ["dpaudit", "test-accountant", name, *provenance.flags(setting)]
            )
            cases.append(Case(event, claimed.delta, lower_bound, replay))
    return cases


def of_recipe(
    name: str | None,
    grid: loading.Grid,
    threat_model: str,
    false_alarm: float,
    train: Callable[[Experiment], Ranking],
) -> list[Case]:
    """The recipe's sweep, or without one the recipe at several levels of noise."""
    if grid.repeats > 1:
        raise AuditError(
            "repeats: the test of an accountant runs each setting once. Remove this key."
        )
    points = [grid.values_at(point) for point in grid.swept]
    experiments = [Experiment.of(recipe, Supplied()) for recipe in grid.recipes]
    if not grid.is_sweep:
        mechanism = experiments[0].recipe.mechanism
        noises = [{f"mechanism.{mechanism.noise_key}": mechanism.noise * f} for f in (0.5, 1, 2)]
        if threat_model == "transcript":  # Formulas for a small epsilon fail only at low noise.
            noises.append({"mechanism.epsilon": _LARGE_EPSILON})
        points = [loading.overridden(points[0], noise) for noise in noises]
        experiments = [
            Experiment.of(loading.load(point).recipes[0], Supplied()) for point in points
        ]
    significance, cases = false_alarm / len(experiments), []
    for point, experiment in zip(points, experiments, strict=True):
        general, event = experiment.recipe.general, experiment.recipe.mechanism.event(experiment)
        if general.delta == 0:
            raise AuditError(NEVER_PURE)
        alone = provenance.command(point | {"sweep": {"seed": [general.seed]}}).removeprefix(
            "dpaudit run"
        )
        options = provenance.flags({"threat_model": threat_model, "false_alarm": significance})
        replay = name and shlex.join(["dpaudit", "test-accountant", name, *options]) + alone
        if threat_model == "transcript":
            event = _in_plain_sight(event)
            lower_bound = functools.partial(
                lower_bounds.of_transcript, event, general.delta, significance, general.seed
            )
            cases.append(Case(event, general.delta, lower_bound, replay))
        elif experiment.threat_model != "final-model":
            raise AuditError(
                f"adversary.name: it sees more than the final model ({experiment.threat_model})."
            )
        else:
            once = functools.cache(functools.partial(_trained, train, experiment, significance))
            cases += [Case(event, d, once, replay) for d in (general.delta, *_MEASURABLE_DELTAS)]
    return cases


def _in_plain_sight(event: Event) -> Event:
    """The event as an observer of every step has it, to whom no hidden-state bound applies."""
    if isinstance(event, ZerothOrderEvent):
        return dataclasses.replace(event, radius=math.inf, curvature=None)
    if isinstance(event, UnknownEvent):
        raise AuditError("mechanism.name: it declares no event. Give it its accountant, and `run`.")
    if isinstance(event, DpSgdEvent):
        return DpSgdEvent(event.sums, dataclasses.replace(event.descent, hidden=False))
    return event


def _trained(
    train: Callable[[Experiment], Ranking], experiment: Experiment, significance: float
) -> lower_bounds.LowerBound:
    def scores(models: int) -> Ranking:
        general = experiment.recipe.general.model_copy(update={"models": models})
        recipe = dataclasses.replace(experiment.recipe, general=general)
        return train(dataclasses.replace(experiment, recipe=recipe).checked())

    # Half is for the single answers, and half for their curve.
    first = scores(experiment.recipe.general.models)
    return lower_bounds.FromScores(first, significance / 2, scores)


def only_poisson(cases: Sequence[Case]) -> bool:
    events = [case.event.releases for case in cases]
    return all(isinstance(e, GaussianEvent) and e.adjacency == "add-remove" for e in events)
