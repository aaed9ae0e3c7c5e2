"""`test_accountant`: search for a setting at which an accountant's epsilon is too low."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dpaudit.accountant_tests import audit
from dpaudit.core.randomness import global_state_kept
from dpaudit.execution.options import Execution
from dpaudit.game import start
from dpaudit.recipes import loading
from dpaudit.reports.display import (
    AccountantResult,
    present,
)
from dpaudit.results.store import Place


@global_state_kept()
def test_accountant(
    accountant: str | Callable[..., float],
    recipe: loading.RecipeSource = None,
    settings: Mapping[str, Any] | None = None,
    *,
    threat_model: str | None = None,
    noise_multiplier: Sequence[float] | None = None,
    sample_rate: Sequence[float] | None = None,
    steps: Sequence[int] | None = None,
    delta: Sequence[float] | None = None,
    false_alarm: float = 0.001,
    timeout: float = 15.0,
    out: Place | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> AccountantResult:
    """Try to refute an accountant.

    Args:
        accountant: `epsilon(noise_multiplier, sample_rate, steps, delta)` or `epsilon(event,
            delta)`, as a function, as `"file.py:function"`, or by a built-in name such as
            `"opacus:prv"`. It runs in other processes.
        recipe, settings: As for `run`. The settings tested are the sweep's points, or without a
            sweep the recipe at several levels of noise. With no recipe they are a grid of Poisson
            sampling, whose axes the lists `noise_multiplier` to `delta` replace.
        threat_model: With a recipe, whom the accountant's guarantee is for. "transcript" tests
            its arithmetic against the worst case. "final-model" trains and attacks models, and is
            the only fair test of a hidden-state bound.
        false_alarm: The chance that the whole search refutes a right accountant.
        timeout: Seconds for one answer. A slower one is a finding.

    Example:
        >>> def one_step(noise_multiplier, sample_rate, steps, delta):  # It forgets to compose.
        ...     return 5 / noise_multiplier
        >>> grid = {"noise_multiplier": [1.0], "sample_rate": [0.5], "steps": [100]}
        >>> dpaudit.test_accountant(one_step, **grid, progress=False).verdict
        'violated'
    """
    axes = {
        "noise_multiplier": noise_multiplier,
        "sample_rate": sample_rate,
        "steps": steps,
        "delta": delta,
    }
    found = audit.run(
        accountant,
        recipe,
        settings,
        threat_model=threat_model,
        axes=axes,
        false_alarm=false_alarm,
        timeout=timeout,
        out=out,
        execution=Execution(workers or None, progress),
        train=start.final_scores,
    )
    return present(found)


test_accountant.__test__ = False  # type: ignore[attr-defined]  # Pytest must not collect it.
