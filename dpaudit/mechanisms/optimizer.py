"""SGD and Adam on stacked parameters, with the conventions of `torch.optim`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from dpaudit.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


Descend = Callable[[int, "Tensor", float], None]
"""A function of (step, gradient sum [R, P], divisor) that updates the parameters in place."""

_BETAS, _ADAM_EPSILON = (0.9, 0.999), 1e-8


def project(parameters: Tensor, radius: float | None) -> Tensor:
    """Move each run's parameters onto the ball of this radius, if there is one, in place."""
    if radius is None:
        return parameters
    return parameters.div_((parameters.norm(dim=1, keepdim=True) / radius).clamp_(min=1))


class Sgd(Settings):
    """The settings and the update of stochastic gradient descent."""

    learning_rate: float = Field(0.1, gt=0, description="the step size at the start")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="constant | linear | cosine: how the step size decays to zero"
    )
    momentum: float = Field(0.0, ge=0, lt=1, description="heavy-ball momentum")
    weight_decay: float = Field(0.0, ge=0, description="added to the gradient after the noise")

    @property
    def is_plain(self) -> bool:
        """Whether every step's gradient moves the final model by the same amount."""
        return self.schedule == "constant" and not (self.momentum or self.weight_decay)

    def rate_at(self, step: int, steps: int) -> float:
        """The learning rate in the step with this index, of `steps` in all."""
        done = step / steps
        decay = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * decay[self.schedule]

    def influence(self, steps: int, planned: int) -> np.ndarray:
        """[steps]: how far a unit gradient in each step has moved the model after `steps` steps."""
        weights = np.zeros(steps)
        by_position = 1.0
        by_velocity = 0.0
        for step in reversed(range(steps)):
            by_velocity = self.momentum * by_velocity + self.rate_at(step, planned) * by_position
            by_position -= self.weight_decay * by_velocity
            weights[step] = by_velocity
        return weights

    def descent(self, parameters: Tensor, steps: int) -> Descend:
        """The update of `parameters`, in a training of `steps` steps."""
        velocity = parameters.new_zeros(parameters.shape) if self.momentum else None

        def descend(step: int, total: Tensor, divisor: float) -> None:
            # The sum stays undivided until the last line, which saves a pass over it.
            if self.weight_decay:
                total.add_(parameters, alpha=self.weight_decay * divisor)
            if velocity is not None:
                total = velocity.mul_(self.momentum).add_(total)
            parameters.sub_(total, alpha=self.rate_at(step, steps) / divisor)

        return descend


def adam(settings: Sgd, parameters: Tensor, steps: int) -> Descend:
    """Adam's update of `parameters`, with the step sizes and the weight decay of `settings`."""
    mean, square = parameters.new_zeros(2, *parameters.shape)
    first, second = _BETAS

    def descend(step: int, total: Tensor, divisor: float) -> None:
        gradient = total.div_(divisor)
        if settings.weight_decay:
            gradient.add_(parameters, alpha=settings.weight_decay)
        mean.lerp_(gradient, 1 - first)
        square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
        correction = math.sqrt(1 - second ** (step + 1))
        size = settings.rate_at(step, steps) * correction / (1 - first ** (step + 1))
        parameters.addcdiv_(mean, square.sqrt().add_(_ADAM_EPSILON * correction), value=-size)

    return descend


OPTIMIZERS: dict[str, Callable[[Sgd, Tensor, int], Descend]] = {"sgd": Sgd.descent, "adam": adam}
