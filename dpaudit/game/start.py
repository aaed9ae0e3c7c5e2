"""The ways into the game. They import torch only once the recipe is known to be good."""

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import loky

from dpaudit.estimators.ranks import Ranking
from dpaudit.execution.options import Execution
from dpaudit.execution.processes import WarmWorkers, fitting
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.results.audit import Audit
from dpaudit.results.store import Place
from dpaudit.tasks.settings import Supplied
from dpaudit.verdicts.judge import Policy

_STEPS_EACH = 100_000  # Of all models. At least about a second of training for each process.


def play(
    recipe: loading.RecipeSource,
    settings: Mapping[str, Any] | None,
    supplied: Supplied,
    out: Place | None,
    execution: Execution,
    policy: Policy | None = None,
) -> Audit:
    """Run or resume the audits that a recipe describes."""
    grid = loading.load(recipe, {**(settings or {}), **supplied.markers}, supplied.mechanism)
    with contextlib.closing(WarmWorkers()) as warm:
        warm.preload(_early_workers(grid, execution), "dpaudit.game.training")
        from dpaudit.execution import devices
        from dpaudit.game import audit

        with devices.cpu_by_default():
            return audit.run(grid, supplied, out, replace(execution, warm=warm), policy or Policy())


def _early_workers(grid: loading.Grid, execution: Execution) -> int:
    """How many workers are worth importing torch while this process does."""
    steps = sum(recipe.general.models * recipe.mechanism.steps for recipe in grid.recipes)
    is_local = execution.device == "cpu" and execution.scheduler is None
    if not is_local or "torch" in sys.modules:
        return 0
    return fitting(min(execution.workers or loky.cpu_count(), steps // _STEPS_EACH)) - 1


def final_scores(experiment: Experiment, execution: Execution) -> Ranking:
    """The attack's scores of the experiment's final models. Nothing is stored."""
    from dpaudit.game import audit

    return audit.final_scores(experiment, execution)
