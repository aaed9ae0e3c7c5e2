"""One record's sensitivity, by replaying a real batch through the script's model and clipping.

Every pass has the batch's shape, and the same weights and random state. Removing a row instead
would shift the others' dropout masks. All that the replay touches is put back afterwards.
"""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils._pytree import tree_map_only

from dpaudit.checks.scripts.log import Sensitivity
from dpaudit.checks.trainers.script.passes import Forward
from dpaudit.checks.trainers.script.records import tensors_in

_STATE = ("grad_sample", "summed_grad", "_norm_sample")
_OVERSIZE, _TINY = 1e4, 1e-7
_NEAR = (2, 5, 15, 50)  # Gradient norms, in clip norms.

Alter = Callable[[Tensor], Tensor]
"""Another input for a batch's first record."""


def _oversized(batch: Tensor) -> Tensor:
    return 100 * (1 + batch[1].abs()) if batch.is_floating_point() else batch[1]


def _blank(batch: Tensor) -> Tensor:
    return 0 * batch[0] if batch.is_floating_point() else batch[0].flatten()[0].clone()


class Unrepeatable(Exception):
    """The batch cannot be replayed. The message says why."""


@dataclass(frozen=True)
class Replay:
    """`forward` had `rows` records, and went through all that `hooks` and `optimizer` cover."""

    forward: Forward
    rows: int
    per_record: list[Tensor]
    """Those of its inputs that are known to have a row for each record."""
    model: torch.nn.Module
    hooks: Any
    optimizer: Any
    anchor: torch.nn.Module
    rounding: float

    def measure(self, clip: float, rng: np.random.Generator) -> Sensitivity:
        """The first record's effect, and the worst of a few records' own, in units of `clip`."""
        first, others = np.arange(self.rows) == 0, np.arange(self.rows) > 0
        before = self._saved_buffers()
        plain, buffers = self._pass(others)
        again, same_buffers = self._pass(others)
        if not _distance(plain, again) <= self.rounding * clip:
            raise Unrepeatable("two identical passes gave different gradients")
        changed, changed_buffers = self._pass(others, _oversized)
        alone = [np.arange(self.rows) == row for row in rng.permutation(self.rows)[:2]]
        own = [_norm(self._pass(weights)[0]) for weights in alone]
        own.append(_norm(self._pass(first, _oversized)[0]))
        own += [norm for alter in (None, _blank) for norm in self._aligned(first, alter)]
        return Sensitivity(
            own=max(filter(math.isfinite, own), default=0) / clip,
            on_others=np.nan_to_num(_distance(plain, changed), posinf=0) / clip,
            buffers=[
                name
                for name, value in buffers.items()
                if torch.equal(value, same_buffers[name])
                and not torch.equal(value, changed_buffers[name])
            ],
            forward_buffers=[n for n, b in buffers.items() if not torch.equal(b, before.get(n, b))],
        )

    def _aligned(self, first: np.ndarray, alter: Alter | None) -> Iterator[float]:
        """The first record's own part, if its gradient is the same in each place of a sequence.

        That is where a wrong ghost norm shows most. One that is not proportional to the gradient
        may fail only near the clip norm, so several sizes are tried.
        """
        yield _norm(self._pass(first, alter, aligned=True)[0])
        if hasattr(self.hooks, "get_clipping_coef"):
            unclipped = _norm(self._pass(first * _TINY, alter, aligned=True)[0])
            for size in _NEAR if unclipped > 0 else ():
                weight = _TINY * size * float(self.optimizer.max_grad_norm) / unclipped
                yield _norm(self._pass(first * weight, alter, aligned=True)[0])

    def _pass(
        self, weights: np.ndarray, alter: Alter | None = None, aligned: bool = False
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """The clipped sums and the saved buffers, after a pass in which each loss has a weight."""
        forward = self.forward
        args, kwargs = tree_map_only(
            Tensor, lambda x: self._input(x, alter), (forward.args, forward.kwargs)
        )
        with self._restoring(), torch.enable_grad():
            losses = self._losses(self._outputs(args, kwargs), aligned)
            losses = losses * losses.new_tensor(weights)
            if hasattr(self.hooks, "get_clipping_coef"):
                reduction = self.hooks.loss_reduction
                DPTensorFastGradientClipping(
                    self.hooks, self.optimizer, losses, reduction
                ).backward()
                sums = [p.grad for p in self.optimizer.params]
            else:
                (losses.mean() if self.hooks.loss_reduction == "mean" else losses.sum()).backward()
                self.optimizer.clip_and_accumulate()
                sums = [p.summed_grad for p in self.optimizer.params]
            return [x.detach().double() for x in sums if x is not None], self._saved_buffers()

    def _saved_buffers(self) -> dict[str, Tensor]:
        saved, buffers = self.model.state_dict().keys(), self.model.named_buffers()
        return {name: buffer.clone() for name, buffer in buffers if name in saved}

    def _input(self, x: Tensor, alter: Alter | None) -> Tensor:
        copy = x.detach().clone()
        if alter and any(x is one for one in self.per_record):
            self._batch_first(copy)[0] = alter(self._batch_first(copy))
        return copy

    def _batch_first(self, x: Tensor) -> Tensor:
        return x if self.hooks.batch_first or x.dim() < 2 else x.transpose(0, 1)

    def _outputs(self, args: Any, kwargs: Any) -> list[tuple[Tensor, Tensor | None]]:
        """The outputs that have rows, each with the script's own gradient for it if that is known.

        For a model that returns only its loss, it is the anchor's output.
        """
        seen: list[Tensor] = []
        dtype, device = self.forward.autocast, next(self.anchor.parameters()).device.type
        with (
            self.anchor.register_forward_hook(
                lambda _, __, output: seen.extend(tensors_in(output))
            ),
            torch.autocast(device, dtype, enabled=dtype is not None),
        ):
            outputs = [
                x for x in tensors_in(self.forward.module(*args, **kwargs)) if x.requires_grad
            ]
        found: list[tuple[Tensor, Tensor | None]] = [
            (x, self.forward.gradients[index])
            for index, x in enumerate(outputs)
            if index in self.forward.gradients and x.dim() and x.numel() % self.rows == 0
        ]
        return found or [(seen[-1], None)]

    def _losses(self, outputs: list[tuple[Tensor, Tensor | None]], aligned: bool) -> Tensor:
        """[rows]: losses that are linear in the outputs, and steep enough to be clipped."""
        losses, generator = [], torch.Generator().manual_seed(0)
        for output, gradient in outputs:
            if gradient is None or aligned:
                shape = output.shape[-1:] if aligned else output.shape
                gradient = torch.randn(shape, generator=generator).to(output).expand_as(output)
            rows, slopes = (
                (x if x.dim() < 3 and len(x) == self.rows else self._batch_first(x))
                .reshape(self.rows, -1)
                .float()
                for x in (output, gradient)
            )
            steepness = _OVERSIZE * float(self.optimizer.max_grad_norm)
            if output.dtype == torch.float16:
                steepness = min(steepness, 100)
            losses.append((rows * torch.nn.functional.normalize(slopes) * steepness).sum(1))
        return torch.stack(losses).sum(0)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        """Start with no gradients, and afterwards put back all the state that a pass changes."""
        module = self.forward.module
        parameters: list[Any] = [*{*module.parameters(), *self.optimizer.params}]
        state = [(p.grad, {k: v for k, v in vars(p).items() if k in _STATE}) for p in parameters]
        buffers = [
            (m, name, b, b.clone())
            for m in module.modules()
            for name, b in m.named_buffers(recurse=False)
        ]
        owners = [(owner, dict(vars(owner))) for owner in (self.optimizer, self.hooks)]
        stacks = {layer: vars(layer).get("activations") for layer in module.modules()}
        waiting = [(layer, len(s)) for layer, s in stacks.items() if isinstance(s, list)]
        generators = random.getstate(), np.random.get_state()  # noqa: NPY002
        for p in parameters:
            p.grad = p.grad_sample = p.summed_grad = None
        # An adaptive optimizer counts in place, in tensors of its own.
        vars(self.optimizer).update(
            {k: v.clone() for k, v in vars(self.optimizer).items() if isinstance(v, Tensor)}
        )
        try:
            with torch.random.fork_rng([p.device for p in parameters[:1] if p.is_cuda]):
                yield
        finally:
            random.setstate(generators[0])
            np.random.set_state(generators[1])  # noqa: NPY002
            for owner, values in owners:
                vars(owner).update(values)
            for layer, name, buffer, value in buffers:
                buffer.data.copy_(value)
                setattr(layer, name, buffer)
            for p, (grad, values) in zip(parameters, state, strict=True):
                p.grad, p._forward_counter = grad, 0
                vars(p).update(values)
                vars(p).pop("_current_grad_sample", None)
            for layer, depth in waiting:  # A pass that failed leaves Opacus waiting for its end.
                vars(layer).pop("max_batch_len", None)
                del vars(layer)["activations"][depth:]


def _norm(sums: list[Tensor]) -> float:
    return math.sqrt(sum(float(x.square().sum()) for x in sums))


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    return _norm([a - b for a, b in zip(first, second, strict=True)])


def loss_mixes(losses: list[Tensor], edges: list[GradientEdge], batch_first: bool) -> bool:
    """Whether the loss's gradient for the other records depends on the first record's output.

    `edges` are the outputs' places in the graph.
    """
    if not edges or not all(loss.numel() == 1 for loss in losses):
        return False
    with contextlib.suppress(RuntimeError):  # A loss with no second derivative is not inspected.
        gradients = torch.autograd.grad(losses, edges, create_graph=True, allow_unused=True)
        for edge, gradient in zip(edges, gradients, strict=True):
            if gradient is None or not gradient.requires_grad:
                continue
            dimension = 0 if batch_first or gradient.dim() < 3 else 1
            others = gradient.transpose(0, dimension)[1:].flatten()
            mixture = others @ torch.arange(len(others)).cos().to(others)
            (second,) = torch.autograd.grad(mixture, [edge], retain_graph=True, allow_unused=True)
            if second is not None and others.numel():
                first = second.transpose(0, dimension)[0]
                if first.abs().max() > 1e-4 * second.abs().max():
                    return True
    return False
