"""The base of users' own mechanisms, which `dpaudit.extend` makes public."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from pydantic import ConfigDict, Field, model_validator

from dpaudit.core import plugins
from dpaudit.core.errors import AuditError
from dpaudit.core.events import Event, GaussianEvent, UnknownEvent
from dpaudit.core.mixtures import Mixture
from dpaudit.core.training import Block, Clipping, Release, TaskInfo
from dpaudit.engine import gaussian_noise
from dpaudit.mechanisms import queries
from dpaudit.mechanisms.batches import BatchMechanism
from dpaudit.mechanisms.optimizer import Sgd
from dpaudit.mechanisms.sampling import Part, members

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Step:
    """One training step of R models at once, each with P parameters.

    The batch, with the canary in those models that have it, is reached only through sums.
    """

    index: int
    """The number of steps already taken."""
    parameters: Tensor
    """[R, P]: the models, flattened in the order of `named_parameters()`."""
    batch_size: float
    """The expected size of a batch. The real one is private."""
    state: dict[str, Any]
    """Yours, to keep tensors such as a momentum from step to step. It starts empty."""
    _parts: list[Part] = field(repr=False)
    _block: Block = field(repr=False)

    def clipped_sum(self, clip: float, at: Tensor | None = None) -> Tensor:
        """[R, P]: the sum of the records' gradients, each clipped to the norm `clip`.

        They are taken at the parameters `at` [R, P], by default the present ones.
        """
        return self._sum(Clipping(float(clip)), at)

    def scaled_sum(self, factor: Callable[[Tensor], Tensor], at: Tensor | None = None) -> Tensor:
        """[R, P]: the sum of the records' gradients, each times `factor` of its norm.

        `factor` maps norms to factors entry by entry, and must be finite at 0.
        """
        return self._sum(Clipping(scale=factor), at)

    def slope_sums(self, directions: Tensor, smoothing: float, clip: float) -> Tensor:
        """[R, K]: the sums of the records' clipped slopes along `directions` [R, K, P]."""
        return queries.slope_sums(self._parts, self.parameters, directions, smoothing, clip)

    def noise(self, deviation: float, shape: tuple[int, ...] | None = None) -> Tensor:
        """Gaussian noise of each model's own: [R, P], or else [R, *shape]."""
        runs, size = self.parameters.shape
        whole = (runs, size) if shape is None else (runs, *shape)
        return gaussian_noise.normal(self._block.private, whole, self.parameters, deviation)

    def _sum(self, clipping: Clipping, at: Tensor | None) -> Tensor:
        at = self.parameters if at is None else at
        if at.shape != self.parameters.shape:  # The compiled kernels check no bounds.
            raise ValueError(f"at: expected {tuple(self.parameters.shape)}, got {tuple(at.shape)}")
        at = at.detach().to(self.parameters).contiguous()
        total = at.new_zeros(at.shape)
        for part in self._parts:
            part.add_gradients(at, clipping, total)
        return total


class Plugin(BatchMechanism):
    """A training algorithm of your own. Write `update`, and say what it claims.

    Annotated attributes are its settings, and so keys of a recipe's [mechanism] section. It already
    has `steps`, `clip`, `noise_multiplier` or `epsilon`, `sampling`, `batch_size` or `sample_rate`,
    and `adjacency`.

    The claim under test is the first of these that is given: the recipe's [claim],
    `claimed_epsilon`, `accountant`, and `privacy_event`. Only the last gives upper bounds.
    """

    model_config = ConfigDict(strict=False, allow_inf_nan=True)  # Lists may fill tuples.

    name: str = "own"
    claimed_epsilon: float | None = Field(None, ge=0, description="one epsilon, as its claim")

    @model_validator(mode="after")
    def _settles_its_alternatives(self) -> Self:
        given = self.model_fields_set
        for usual, alternative in self.exclusive_pairs():
            if usual in given:  # It then takes the place of a default that the subclass set.
                vars(self)[alternative] = None
        is_batched = "batch_size" in given or (self.sample_rate or 1) < 1
        if (
            self.has_own_claim
            and is_batched
            and self.sampling == "fixed"
            and "sampling" not in given
        ):
            raise ValueError(
                'sampling: say which its claim assumes. By default it is "fixed", under which the '
                "canary joins every step."
            )
        return self

    @property
    def has_own_claim(self) -> bool:
        return self.claimed_epsilon is not None or type(self).accountant is not Plugin.accountant

    def with_noise(self, noise: float) -> Self:
        """A new instance and not a copy, since the subclass may derive values from its noise."""
        values = {key: value for key, value in self.stated().items() if key != "epsilon"}
        with self._own_code("__init__"):
            return self.model_validate(values | {"noise_multiplier": noise})

    def stopped_after(self, steps: int) -> Self:
        assert steps == self.steps  # Only its final model is known to be covered by its claim.
        return self

    def as_dp_sgd(self, task: TaskInfo) -> Mixture | None:
        """What DP-SGD with its noise and sampling would leak on linear losses, for planning."""
        return self.sampler.on_linear_loss(self.step_noise, self.steps, task, Sgd.model_construct())

    def update(self, step: Step) -> Tensor:
        """[R, P]: the parameters after this step. No model may depend on another."""
        raise NotImplementedError("write the method update(self, step)")

    def privacy_event(self, task: TaskInfo) -> Event | None:
        """The known event of which the final model is a post-processing, if there is one."""
        return None

    def accountant(self, task: TaskInfo, delta: float) -> float | None:
        """Your own epsilon at `delta`, or infinity for no claim there. It is asked at many."""
        return None

    def gaussian_steps(self, task: TaskInfo) -> GaussianEvent:
        """The event of one sum in each step, clipped to `clip`, with `noise_multiplier` x `clip`
        of noise, under this mechanism's sampling."""
        event = super().event(task)
        assert isinstance(event, GaussianEvent)
        return event

    def event(self, task: TaskInfo) -> Event:
        self.gaussian_steps(task)  # Raises if the sampling does not fit the task.
        with self._own_code("privacy_event"):
            event = self.privacy_event(task)
        if event is None:
            return UnknownEvent()
        if not isinstance(event, GaussianEvent):
            raise self._fault(f"privacy_event returned {event!r}, and not a GaussianEvent")
        numeric = all(
            isinstance(v, numbers.Real) for v in (event.noise_multiplier, event.sample_rate)
        )
        if not (
            numeric
            and isinstance(event.steps, numbers.Integral)
            and event.steps >= 0
            and 0 <= event.noise_multiplier < math.inf
            and 0 <= event.sample_rate <= 1
            and event.adjacency == self.adjacency
        ):
            raise self._fault(f"{event} is no valid event under {self.adjacency} adjacency")
        return event

    def own_epsilon(self, task: TaskInfo, delta: float) -> float | None:
        with self._own_code("accountant"):
            found = self.accountant(task, delta)
            epsilon = None if found is None else float(found)
        if epsilon is not None and math.isnan(epsilon):
            raise self._fault(f"accountant returned NaN at delta {delta:g}")
        return epsilon and max(epsilon, 0.0)

    def busiest_event(self, task: TaskInfo) -> Event | None:
        return (
            super().busiest_event(task) if self.event(task) == self.gaussian_steps(task) else None
        )

    def train(self, block: Block) -> Iterator[Release]:
        parameters, divisor = block.start.repeat(block.runs, 1), self.divisor(len(block.shared))
        state: dict[str, Any] = {}
        for index, batch in zip(range(block.stops[-1]), self.batches(block), strict=False):
            step = Step(
                index, parameters, divisor, state, list(members(block, batch, index)), block
            )
            with self._own_code("update"):
                updated = self.update(step)
            parameters = self._checked(updated, block)
            if index + 1 in block.stops:
                yield Release(parameters.clone(), index + 1)

    def assumptions(self, task: TaskInfo) -> list[str]:
        words = f"The mechanism is the user's own, {self.label}, with {self.sampling} sampling."
        return [words] if self.has_own_claim else [words, *super().assumptions(task)]

    def _checked(self, updated: Any, block: Block) -> Tensor:
        import torch

        shape = block.runs, len(block.start)
        if not torch.is_tensor(updated):
            raise self._fault(f"update returned {type(updated).__name__}, and not a tensor")
        if updated.shape != shape:
            raise self._fault(f"update returned the shape {tuple(updated.shape)}, and not {shape}")
        return updated.detach().to(block.start).contiguous()

    def _own_code(self, method: str) -> contextlib.AbstractContextManager[None]:
        return plugins.user_code(f"mechanism.name: {self.label}.{method}")

    def _fault(self, problem: str) -> AuditError:
        return AuditError(f"mechanism.name: {self.label}.{problem}.")

    @property
    def short_name(self) -> str:
        return type(self).__name__

    @property
    def label(self) -> str:
        """Its file and class, for a message."""
        return self.name if plugins.is_plugin(self.name) else type(self).__name__
