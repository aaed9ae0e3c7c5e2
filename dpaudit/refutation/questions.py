"""The settings at which an accountant is tested."""

import functools
import itertools
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dpaudit.core.errors import AuditError
from dpaudit.core.events import GaussianEvent
from dpaudit.estimators.ranks import Ranking
from dpaudit.game import provenance, sources
from dpaudit.game.stated import Stated
from dpaudit.game.study import Study
from dpaudit.refutation import floors
from dpaudit.refutation.search import Question
from dpaudit.tasks.task import Supplied

_GRID: dict[str, Sequence[float]] = {
    "noise_multiplier": (0.7, 1.0, 2.0, 5.0),
    "sample_rate": (0.01, 0.1, 1.0),
    "steps": (1, 10, 100),
    "delta": (1e-5, 1e-8),
}
# Long runs, and corners in which public accountants have failed.
_EXTRAS = [
    (1.0, 0.01, 1000, 1e-5),
    (1.0, 0.01, 1000, 1e-8),
    (0.5, 0.001, 10, 1e-5),
    (0.3, 1.0, 1, 1e-5),
    (10.0, 0.01, 1, 0.01),
]
_LARGEST_MU = 3.5
# A few thousand models say little about a tiny delta, so the accountant is asked at these too.
_MEASURABLE_DELTAS = (0.001, 0.01, 0.03, 0.1, 0.2)


def poisson(name: str | None, axes: Mapping[str, Sequence[float] | None]) -> list[Question]:
    """The grid of the given `axes`, with the default values for the others."""
    chosen = any(axes.values())
    rows = list(itertools.product(*(axes[key] or default for key, default in _GRID.items())))
    questions = []
    for row in rows if chosen else rows + _EXTRAS:
        setting = dict(zip(_GRID, row, strict=True))
        stated = Stated.of(**setting)
        event = stated.event
        assert event is not None
        if chosen or event.sample_rate * event.unamplified_mu <= _LARGEST_MU:
            floor = functools.partial(floors.of_transcript, event, stated.delta, 0.0, 0)
            replay = name and shlex.join(
                ["dpaudit", "test-accountant", name, *provenance.flags(setting)]
            )
            questions.append(Question(event, stated.delta, floor, replay))
    return questions


def of_recipe(
    name: str | None,
    grid: sources.Grid,
    threat_model: str,
    false_alarm: float,
    train: Callable[[Study], Ranking],
) -> list[Question]:
    """The recipe's sweep, or without one the recipe at half, once and twice its noise."""
    points = [grid.values_at(point) for point in grid.swept]
    studies = [Study.of(recipe, Supplied()) for recipe in grid.recipes]
    if not grid.is_sweep:
        mechanism = studies[0].recipe.mechanism
        noises = [{f"mechanism.{mechanism.noise_key}": mechanism.noise * f} for f in (0.5, 1, 2)]
        points = [sources.overridden(points[0], noise) for noise in noises]
        studies = [Study.of(sources.load(point).recipes[0], Supplied()) for point in points]
    level, questions = false_alarm / len(studies), []
    for point, study in zip(points, studies, strict=True):
        general, event = study.recipe.general, study.recipe.mechanism.event(study)
        alone = provenance.command(point | {"sweep": {"seed": [general.seed]}}).removeprefix(
            "dpaudit run"
        )
        options = provenance.flags({"threat_model": threat_model, "false_alarm": level})
        replay = name and shlex.join(["dpaudit", "test-accountant", name, *options]) + alone
        if threat_model == "transcript":
            floor = functools.partial(
                floors.of_transcript, event, general.delta, level, general.seed
            )
            questions.append(Question(event, general.delta, floor, replay))
        elif study.threat_model != "final-model":
            raise AuditError(
                f"adversary.name: it sees more than the final model ({study.threat_model})."
            )
        else:
            once = functools.cache(functools.partial(_trained, train, study, level))
            questions += [
                Question(event, d, once, replay) for d in (general.delta, *_MEASURABLE_DELTAS)
            ]
    return questions


def _trained(train: Callable[[Study], Ranking], study: Study, level: float) -> floors.Floor:
    return floors.Trained(train(study.checked()), level)


def only_poisson(questions: Sequence[Question]) -> bool:
    events: list[Any] = [question.event for question in questions]
    return all(isinstance(e, GaussianEvent) and e.adjacency == "add-remove" for e in events)
