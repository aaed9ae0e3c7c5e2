"""Planting gradient canaries in a live Opacus optimizer, ahead of its own clipping."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_OVERSIZE = 1000.0


class Planter:
    """Each member joins each step at the loader's real rate, with a gradient on its own weight.

    With no `coordinates` nothing is planted, and it notes how much the data move each weight.
    """

    def __init__(
        self,
        module: Any,
        optimizer: Any,
        rate: float,
        coordinates: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.optimizer, self.rate, self.coordinates, self.rng = optimizer, rate, coordinates, rng
        self.parameters: list[Any] = list(optimizer.params)
        self.ends = np.cumsum([p.numel() for p in self.parameters])
        self.member = rng.random(len(coordinates)) < 0.5
        self.start = self.weights()
        self.activity = torch.zeros(len(self.start))
        self.size = _OVERSIZE * float(optimizer.max_grad_norm)
        self.steps = self.bypassed = 0
        self._noised = False
        self._drawn: np.ndarray | None = None
        self._factors: Tensor | None = None
        if hasattr(module, "get_clipping_coef"):
            self._wrap(module, "get_clipping_coef", self._clip_by_norms)
            self._wrap(optimizer, "accumulate", self._accumulate_ghost)
        else:
            self._wrap(optimizer, "clip_and_accumulate", self._clip_with_the_batch)
        self._wrap(optimizer, "add_noise", self._add_noise)
        optimizer.original_optimizer.register_step_pre_hook(self._before_update)

    def weights(self) -> Tensor:
        return torch.cat([p.detach().cpu().double().flatten() for p in self.parameters])

    @staticmethod
    def _wrap(owner: Any, name: str, wrapper: Any) -> None:
        original = getattr(owner, name)
        setattr(owner, name, _Hook(wrapper, original))

    def _joining(self, batches: int = 1) -> np.ndarray:
        """This step's canaries, drawn once. Accumulating several batches gives as many chances."""
        if self._drawn is None:
            counts = self.rng.binomial(batches, self.rate, len(self.coordinates)) * self.member
            self._drawn = self.coordinates.repeat(counts)
        return self._drawn

    def _last_physical_batch(self) -> bool:
        """`BatchMemoryManager` splits a step, and the canaries go with its last piece."""
        return not self.optimizer._check_skip_next_step(pop_next=False)

    def _by_tensor(self, joining: np.ndarray) -> Any:
        """Each parameter, the indices of the canaries that lie in it, and their places in it."""
        for parameter, end in zip(self.parameters, self.ends, strict=True):
            first = end - parameter.numel()
            rows = np.flatnonzero((joining >= first) & (joining < end))
            yield parameter, rows, joining[rows] - first

    def _clip_with_the_batch(self, original: Any) -> None:
        if self._last_physical_batch() and len(
            joining := self._joining(self.optimizer.accumulated_iterations)
        ):
            for parameter, rows, places in self._by_tensor(joining):
                gradients = parameter.new_zeros(len(joining), parameter.numel())
                gradients[rows, places] = self.size
                # Appended to the last batch, since the optimizer counts the batches in a list.
                listed = isinstance(parameter.grad_sample, list)
                batch = parameter.grad_sample[-1] if listed else parameter.grad_sample
                joined = torch.cat([batch, gradients.view(-1, *parameter.shape).to(batch)])
                joined.__dict__.update(batch.__dict__)  # Opacus marks gradients that it has used.
                parameter.grad_sample = [*parameter.grad_sample[:-1], joined] if listed else joined
        original()

    def _clip_by_norms(self, original: Any) -> Tensor:
        """Ghost clipping sees only norms, so the canaries' go through it beside the batch's."""
        if self._last_physical_batch() and len(joining := self._joining()):
            real = [parameter._norm_sample for parameter in self.parameters]
            for (parameter, rows, _), norms in zip(self._by_tensor(joining), real, strict=True):
                ours = norms.new_zeros(len(joining))
                ours[rows] = self.size
                parameter._norm_sample = torch.cat([norms, ours])
            self._factors = original()[-len(joining) :].detach().cpu()
            for parameter, norms in zip(self.parameters, real, strict=True):
                parameter._norm_sample = norms
        return original()

    def _accumulate_ghost(self, original: Any) -> None:
        if self._last_physical_batch():
            self._add_to_gradients()
        original()

    def _add_to_gradients(self) -> None:
        """Unclipped, like the batch's own gradients, if the clipping was never asked."""
        joining = self._joining()
        sizes = self.size * (torch.ones(len(joining)) if self._factors is None else self._factors)
        for parameter, rows, places in self._by_tensor(joining):
            if parameter.grad is not None and len(rows):
                push = torch.zeros(parameter.numel()).index_add_(
                    0, torch.from_numpy(places), sizes[rows].float()
                )
                parameter.grad += push.view(parameter.shape).to(parameter.grad)

    def _add_noise(self, original: Any) -> None:
        if not len(self.coordinates):
            sums = [parameter.summed_grad.detach().cpu().flatten() for parameter in self.parameters]
            self.activity += torch.cat(sums).float() ** 2
        original()
        self._noised = True

    def _before_update(self, *_: object) -> None:
        if not self._noised:  # The script stepped the optimizer that Opacus was meant to wrap.
            self._add_to_gradients()
            self.bypassed += 1
        self.steps += 1
        self._noised, self._drawn, self._factors = False, None, None


class _Hook:
    """A method's replacement. A copy of the model gets none, rather than a copy of the planter."""

    def __init__(self, wrapper: Any, original: Any) -> None:
        self.wrapper, self.original = wrapper, original

    def __call__(self) -> Any:
        return self.wrapper(self.original)

    def __reduce__(self) -> Any:
        return getattr, (self.original.__self__, self.original.__name__)
