"""The user's own adversary: a gradient, a sequence of gradients, or a whole strategy."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from dpaudit.adversaries.base import Adversary, Setup, Strategy
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError
from dpaudit.core.training import Canary, ThreatModel
from dpaudit.readers.files import read_arrays
from dpaudit.tasks.settings import FROM_PYTHON

if TYPE_CHECKING:
    from torch import Tensor


class Custom(Adversary):
    """The user's `file.py:factory`, where `factory(setup)` returns gradients or a `Strategy`."""

    threat_model: ThreatModel | None = Field(
        None, description="what its attack sees: final-model | known-directions | transcript"
    )

    def prepare(self, setup: Setup) -> Strategy:
        from dpaudit.execution.devices import on_cpu

        made = setup.supplied
        if made is None and self.name == FROM_PYTHON:
            raise AuditError("adversary.name: it came from Python. Pass `adversary=` again.")
        if made is None:
            made = plugins.load(self.name, "adversary.name")
        made = on_cpu(made)
        if callable(made):
            with plugins.user_code("adversary.name: the factory"):
                made = on_cpu(made(setup))
        return made if isinstance(made, Strategy) else _sequence(setup, made, "adversary.name")


class GradientSequence(Adversary):
    """Your own gradients from an NPY file: one vector, or one for each insertion."""

    starter: ClassVar = {"adversary.path": "gradients.npy"}

    name: str = "gradient-sequence"
    path: str = Field(description="an array [parameters], or [insertions, parameters]")

    def prepare(self, setup: Setup) -> Strategy:
        arrays = read_arrays(Path(self.path))
        if arrays is None or len(arrays) != 1:
            raise AuditError(f"adversary.path: {self.path} must hold one NumPy array.")
        return _sequence(setup, arrays.popitem()[1], "adversary.path")


def _sequence(setup: Setup, values: Any, key: str) -> Strategy:
    from dpaudit.attacks.displacement import Displacement
    from dpaudit.canaries.gradient import crafted

    mechanism = setup.mechanism
    schedule = setup.schedule
    gradients = _checked(values, setup.start, schedule.insertions(mechanism.steps), key)
    if len(gradients) == 1:
        words = "The canary is the user's gradient. The score is the displacement along it."
        return setup.pushing(gradients[0], words)
    lengths = gradients.norm(dim=1, keepdim=True)
    clipped = gradients / lengths.clamp(min=mechanism.clip)
    canary = Canary(
        lambda step: crafted(gradients[[schedule.insertions(step + 1) - 1]], mechanism.adjacency)
    )
    return Strategy(
        canary,
        Displacement(setup.start, lambda steps: clipped[: schedule.insertions(steps)].sum(0)),
        "The canary is the user's sequence of gradients. The score is the displacement along "
        "their clipped sum.",
    )


def _checked(values: Any, start: Tensor, insertions: int, key: str) -> Tensor:
    try:
        array = np.asarray(
            values.detach().cpu() if hasattr(values, "detach") else values, dtype=float
        )
    except (TypeError, ValueError):
        raise AuditError(f"{key}: expected gradients, got {type(values).__name__}.") from None
    size = len(start)
    if array.shape not in ((size,), (1, size), (insertions, size)):
        raise AuditError(
            f"{key}: the gradients have the shape {array.shape}. Expected ({size},), or "
            f"({insertions}, {size}) for one at each insertion."
        )
    gradients = start.new_tensor(array).view(-1, size)
    if not gradients.square().sum(1).isfinite().all():
        raise AuditError(f"{key}: a gradient is NaN or infinite, or its squared norm overflows.")
    return gradients
