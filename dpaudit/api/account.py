"""`account`: upper bounds without training."""

from collections.abc import Mapping
from typing import Any

from dpaudit.core.randomness import global_state_kept
from dpaudit.recipes import accounting, loading
from dpaudit.reports.display import Account, Accounts, present_accounts


@global_state_kept()
def account(
    recipe: loading.RecipeSource = None,
    settings: Mapping[str, Any] | None = None,
    *,
    noise_multiplier: float | None = None,
    sample_rate: float | None = None,
    steps: int | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    adjacency: str | None = None,
    records_per_unit: int | None = None,
) -> Account | Accounts:
    """Upper bounds on epsilon, for a recipe or for DP-SGD with Poisson sampling.

    Give either `recipe` and `settings`, as for `run`, or `sample_rate` and `steps` with
    `noise_multiplier`. With `epsilon` in its place, the noise is calibrated to that target.
    With `records_per_unit`, epsilon is that of a user who has up to so many of the records.

    Example:
        >>> found = dpaudit.account(noise_multiplier=1.0, sample_rate=0.01, steps=1000)
        >>> round(found.epsilon_upper, 1)
        1.8
    """
    parameters = {
        "noise_multiplier": noise_multiplier,
        "sample_rate": sample_rate,
        "steps": steps,
        "epsilon": epsilon,
        "records_per_unit": records_per_unit,
    }
    return present_accounts(accounting.account(recipe, settings, parameters, delta, adjacency))
