"""The ways into the game. They import torch only once the recipe is known to be good."""

from collections.abc import Mapping
from typing import Any

from dpaudit.estimators.ranks import Ranking
from dpaudit.execution.options import Execution
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.results.audit import Audit
from dpaudit.results.store import Place
from dpaudit.tasks.settings import Supplied


def play(
    recipe: loading.Source,
    settings: Mapping[str, Any] | None,
    supplied: Supplied,
    out: Place | None,
    execution: Execution,
) -> Audit:
    """Run or resume the audits that a recipe describes."""
    grid = loading.load(recipe, {**(settings or {}), **supplied.markers}, supplied.mechanism)
    from dpaudit.game import audit

    return audit.conduct(grid, supplied, out, execution)


def final_scores(experiment: Experiment, execution: Execution) -> Ranking:
    """The attack's scores of the experiment's final models. Nothing is stored."""
    from dpaudit.game import audit

    return audit.final_scores(experiment, execution)
