"""Privacy checks for a test suite."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dpaudit.api.check import check
from dpaudit.core.randomness import global_state_kept
from dpaudit.core.settings import flatten
from dpaudit.execution.options import Execution
from dpaudit.game import start
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.reports import text
from dpaudit.reports.display import Result, present
from dpaudit.results.audit import Audit
from dpaudit.results.store import Place
from dpaudit.tasks.settings import Supplied

# Flat losses and few steps let a mechanism's default adversary come close to its accountant.
_SMALL = {"models": 8000, "task": {"data": "flat", "dimension": 10}}
_STEPS, _EPSILON = 10, 6.0


def assert_private(
    train: Place | Callable[..., Any] | None = None, arguments: Sequence[str] = (), **options: Any
) -> Result:
    """Fail unless `dpaudit.check(train, arguments, **options)` finds the claim consistent.

    `train` is a function, or a script that takes `arguments`.
    An inconclusive check fails too, since it tested nothing. Passing is no proof of privacy.

    Example:
        >>> def count(values):
        ...     return len(values) + np.random.laplace(0, 1)
        >>> options = {"data": np.arange(9.0), "epsilon": 1, "delta": 0, "runs": 40_000}
        >>> dpaudit.testing.assert_private(count, **options).verdict
        'consistent'
    """
    __tracebackhide__ = True  # Pytest then points at the caller.
    options.setdefault("progress", False)
    result = check(train, arguments, **options)
    if result.verdict != "consistent":
        raise AssertionError(text.briefly(result))
    return result


@global_state_kept()
def assert_mechanism(
    mechanism: Any, settings: Mapping[str, Any] | None = None, *, workers: int | None = 1
) -> Result:
    """Fail unless a mechanism is consistent at its own noise, and violated at a quarter of it.

    Args:
        mechanism: A subclass of `dpaudit.extend.Mechanism`, an instance, or a recipe's name for it.
        settings: Dotted keys, as for `dpaudit.run`. The default is 8,000 models on flat losses. If
            no noise and no epsilon is given or claimed, it is 10 steps at epsilon 6.

    Returns:
        The result at its own noise.

    Example:
        >>> dpaudit.testing.assert_mechanism("dp-sgd").verdict
        'consistent'
    """
    __tracebackhide__ = True
    (recipe,) = loading.load(_SMALL, settings, mechanism).recipes
    key, given, small = recipe.mechanism.noise_key, recipe.mechanism.model_fields_set, dict(_SMALL)
    if not given & {key, "epsilon"} and not isinstance(recipe.claimed(), float):
        small |= {"mechanism.epsilon": _EPSILON, "mechanism.steps": _STEPS}
    (recipe,) = loading.load(small, settings, mechanism).recipes
    noise = Experiment.of(recipe, Supplied()).recipe.mechanism.noise

    def audit(changes: Mapping[str, Any], verdict: str, where: str) -> Result:
        values = {**dict(flatten(settings or {})), **changes}
        values.pop("mechanism.epsilon", None)
        with tempfile.TemporaryDirectory() as folder:
            supplied, execution = Supplied(mechanism=mechanism), Execution(workers, False)
            found = start.play(small, values, supplied, folder, execution)
        result = present(Audit(found.result, found.points))
        if result.verdict != verdict:
            raise AssertionError(f"{result.verdict or 'No claim'} at {where}.\n\n{result}")
        return result

    honest = audit({f"mechanism.{key}": noise}, "consistent", "its own noise")
    claim = {} if isinstance(recipe.claimed(), float) else {f"claim.{key}": noise}
    audit({f"mechanism.{key}": noise / 4, **claim}, "violated", "a quarter of its noise")
    return honest
