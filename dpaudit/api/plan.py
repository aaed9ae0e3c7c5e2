"""`plan`: how large an audit must be, and how long it will take."""

from collections.abc import Mapping
from typing import Any

from dpaudit.core.randomness import global_state_kept
from dpaudit.execution.options import Execution
from dpaudit.game import planning
from dpaudit.recipes import loading
from dpaudit.reports.display import Plan
from dpaudit.tasks.settings import Supplied


@global_state_kept()
def plan(
    recipe: loading.RecipeSource = None,
    settings: Mapping[str, Any] | None = None,
    *,
    noise_ratio: float = 0.75,
    trial: bool = True,
    model: Any = None,
    data: Any = None,
    mechanism: Any = None,
    workers: int | None = None,
    progress: bool = True,
) -> Plan:
    """Size an audit before running it.

    Args:
        recipe, settings, model, data, mechanism, workers, progress: As for `run`, without a sweep.
        noise_ratio: The shortfall to expose, as a share of the claimed noise.
        trial: Whether to train for a few seconds to estimate the time.

    Example:
        >>> found = dpaudit.plan({"mechanism.epsilon": 4.0}, noise_ratio=0.5, trial=False)
        >>> found.models_needed < 2000
        True
    """
    supplied = Supplied(model, data, mechanism=mechanism)
    execution = Execution(workers, progress)
    return Plan.like(planning.size(recipe, settings, supplied, noise_ratio, trial, execution))
