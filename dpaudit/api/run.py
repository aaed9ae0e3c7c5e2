"""`run`: the audit that a recipe describes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dpaudit.core.randomness import global_state_kept
from dpaudit.execution.options import Execution
from dpaudit.game import start
from dpaudit.recipes import loading
from dpaudit.reports.display import Result, Sweep, present
from dpaudit.results.store import Place
from dpaudit.tasks.settings import Supplied
from dpaudit.verdicts.judge import Policy


@global_state_kept()
def run(
    recipe: loading.RecipeSource = None,
    settings: Mapping[str, Any] | None = None,
    *,
    model: Any = None,
    data: Any = None,
    loss: Callable[..., Any] | None = None,
    adversary: Any = None,
    mechanism: Any = None,
    out: Place | None = None,
    workers: int | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    progress: bool = True,
    require: str | Sequence[str] = (),
) -> Result | Sweep:
    """Train models with and without a canary, attack the final ones, and write a report.

    Args:
        recipe: A TOML file, or its content as a dict. The default is the built-in audit.
        settings: Dotted keys that override the recipe's, such as `{"mechanism.epsilon": 4}`.
        model: An `nn.Module`. Every run starts from a copy of its present parameters.
        data: `(inputs, targets)` as arrays or tensors, or a `Dataset` of such pairs.
        loss: `loss(outputs, targets)`, in place of cross-entropy.
        adversary: A gradient [P], a sequence of them [insertions, P], or a function of a `Setup`
            that returns either of those or a `Strategy`.
        mechanism: A subclass of `dpaudit.extend.Mechanism`, or an instance with its settings.
        out: The audit's folder, by default its own under `dpaudit-out/`. If it holds this audit
            already, only the missing models are trained.
        workers: How many processes train. It never changes a score.
        device: "cpu", or one of PyTorch's accelerators, such as "cuda", "cuda:1" or "mps". It
            draws other noise than the CPU, so its scores differ.
        scheduler: The address of a Dask scheduler, whose workers then do the training.
        progress: Whether to show a progress bar on standard error.
        require: Premises that must have been checked, or the verdict is `inconclusive`.

    Raises:
        AuditError: For bad input. The message names the setting.

    Example:
        >>> recipe = {"models": 500, "task.data": "flat", "mechanism.epsilon": 4.0}
        >>> result = dpaudit.run(recipe, progress=False)
        >>> 0 < result.epsilon_lower < result.epsilon_upper <= 4.0
        True
    """
    supplied = Supplied(model, data, loss, adversary, mechanism)
    execution = Execution(workers, progress, str(device), scheduler)
    return present(
        start.play(recipe, settings, supplied, out, execution, Policy.of(False, (), require))
    )
