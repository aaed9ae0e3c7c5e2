"""The gauge in an unchanged script: a layer beside the model, pushed by some records of each batch.

The canaries are real records, as the script's own sampler drew them. In the backward pass each
also gets a huge gradient on the gauge, which Opacus's hooks and the script's clipping then treat
like any other. So no record is added, and no input has to be recognised.

The length of training is not known in advance. Whenever the pushes add up to the sharpest shift,
the weights are read, and a new window begins with new signs.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.grad_sample.functorch import prepare_layer
from torch import Tensor, nn

from dpaudit.canaries import interception
from dpaudit.checks.scripts.log import Window
from dpaudit.estimators.gauge import SHARPEST_SHIFT

_OVERSIZE = 1e4
_ONE_IN = 8  # At most this share of a batch are canaries.
_FEWEST_WEIGHTS, _MOST_WEIGHTS = 256, 4096
_NUMBERS = 1 << 17  # Its per-record gradients in a batch. More would slow a small model down.


@dataclass(eq=False)
class Piece:
    """The rows of one call of the anchor, once a backward pass has reached it."""

    rows: int
    live_rows: int
    canaries: int
    factors: Tensor
    """[rows]: what each row's incoming norm is multiplied by. It is zero but for the canaries."""
    backwards: int = 1
    """The passes through it. Ghost clipping makes a second, with each loss scaled."""


class ScriptGauge:
    """`hooks` is what `make_private` returned for the model, and `anchor` one of its layers."""

    def __init__(
        self, hooks: Any, optimizer: Any, anchor: nn.Module, rng: np.random.Generator, batch: float
    ) -> None:
        self.size = int(np.clip(_NUMBERS / max(batch, 1), _FEWEST_WEIGHTS, _MOST_WEIGHTS))
        self.hooks, self.optimizer, self.anchor, self.rng = hooks, optimizer, anchor, rng
        self.is_ghost = hasattr(hooks, "get_clipping_coef")
        self.reference: Any = next(p for p in anchor.parameters() if p.requires_grad)
        """A real parameter, whose state in Opacus the gauge's must mirror."""
        dtype = torch.promote_types(self.reference.dtype, torch.float32)
        self.layer = nn.utils.skip_init(nn.Linear, self.size, 1, dtype=dtype)
        nn.init.zeros_(self.layer.bias).requires_grad_(False)  # A script's sampler may expect one.
        self.weight: Any = nn.init.zeros_(self.layer.weight)
        self.windows: list[Window] = []
        self.reached: list[Piece] = []
        """The pieces that the backward pass under way has reached for the first time."""
        self.rounding = 1e-3
        self.is_resting = self.is_retired = False
        """Whether it is to ignore backward passes for now, and whether it has left for good."""
        self._room = 0
        self._begin_window()
        self.step_begins(optimizer.noise_multiplier)
        self._join_hooks()
        self._join_optimizer()

    def _join_hooks(self) -> None:
        hooks = self.hooks
        if not hasattr(hooks, "capture_backprops_hook"):  # Its mode has no hooks to share.
            GradSampleModule(self.layer, loss_reduction=hooks.loss_reduction)
            return
        self.weight.grad_sample, self.weight._forward_counter = None, 0
        if getattr(hooks, "force_functorch", False):
            prepare_layer(self.layer)
        self.layer.register_forward_hook(hooks.capture_activations_hook)
        self.layer.register_full_backward_hook(
            functools.partial(
                hooks.capture_backprops_hook, loss_reduction=hooks.loss_reduction, batch_first=True
            )
        )
        if self.is_ghost:
            hooks.trainable_parameters.append(self.weight)

    def _join_optimizer(self) -> None:
        """Add the weight to the optimizer, but not to what that saves or loads."""
        groups = self.optimizer.param_groups
        self.group = max(range(len(groups)), key=lambda i: (float(groups[i].get("lr") or 0), i))
        groups[self.group]["params"].append(self.weight)
        self.weight.summed_grad = None
        for name in ("state_dict", "load_state_dict"):
            interception.around_method(self.optimizer.original_optimizer, name, self._hidden)

    def _hidden(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.withdrawn():
            return call(*args, **kwargs)

    @contextlib.contextmanager
    def withdrawn(self) -> Iterator[None]:
        """Take the weight out of the optimizer and of ghost clipping's norms, for a while."""
        if self.is_retired:
            yield
            return
        base = self.optimizer.original_optimizer
        state = self.retire()
        try:
            yield
        finally:
            self.is_retired = False
            base.param_groups[self.group]["params"].append(self.weight)
            if state is not None:
                base.state[self.weight] = state
            if self.is_ghost:
                self.hooks.trainable_parameters.append(self.weight)

    def retire(self) -> Any:
        """Take the weight out, and return the optimizer's state for it."""
        base, self.is_retired = self.optimizer.original_optimizer, True
        lists = [group["params"] for group in base.param_groups]
        for parameters in (*lists, getattr(self.hooks, "trainable_parameters", [])):
            parameters[:] = [p for p in parameters if p is not self.weight]
        return base.state.pop(self.weight, None)

    def carried_by(self, output: Tensor) -> Tensor:
        """The anchor's `output`, unchanged, with a path for its rows' gradients to the gauge."""
        if self.weight.device != output.device:  # The script has moved its model.
            self.weight.data = self.weight.data.to(output.device)
        # A script may clear the real gradients through its model, where the gauge is not.
        for name in ("grad_sample", "summed_grad"):
            if getattr(self.reference, name, None) is None:
                setattr(self.weight, name, None)
        if output.element_size() < 4:
            self.rounding = 0.02
        rows = output.shape[0 if self.hooks.batch_first else 1]
        with torch.autocast(output.device.type, enabled=False):
            value = self.layer(self.direction.to(self.weight).expand(rows, -1))
        return _Push.apply(output, value, self)

    def piece_for(self, norms: Tensor, dtype: torch.dtype) -> Piece:
        """Choose the canaries among rows whose incoming gradients have these `norms`."""
        sizes = norms.nan_to_num(0, 0, 0).cpu().numpy()
        (usable,) = np.nonzero(sizes > max(1e-3 * sizes.max(initial=0), 1e-12))
        count = min(math.ceil(len(usable) / _ONE_IN), self._room)
        if self.is_ghost and dtype == torch.float16:  # A clipped canary's loss would underflow.
            count = 0
        chosen, factors = self.rng.choice(usable, count, replace=False), np.zeros(len(sizes))
        scale = len(sizes) if self.hooks.loss_reduction == "mean" else 1
        clip = float(self.optimizer.max_grad_norm)
        factors[chosen] = _OVERSIZE * np.maximum(1, clip / (scale * sizes[chosen]))
        self._room -= count
        piece = Piece(len(sizes), int((sizes > 0).sum()), count, norms.new_tensor(factors))
        self.reached.append(piece)
        return piece

    def step_begins(self, noise_multiplier: float) -> None:
        """Allow a step as many canaries as fill one window, and fewer as the windows add up."""
        fill = SHARPEST_SHIFT * noise_multiplier * math.sqrt(self.size)
        self._room = max(1, int(fill / (1 + len(self.windows))))

    def noised(self, canaries: int, noise_multiplier: float) -> None:
        """Count a step's canaries, which are about to move the weights."""
        self.squares += (canaries / noise_multiplier) ** 2 if noise_multiplier else math.inf

    def updated(self) -> None:
        """End the window if it is full. The optimizer has just taken a noised step."""
        if SHARPEST_SHIFT**2 * self.size <= self.squares < math.inf:
            self.end_window()

    def end_window(self) -> None:
        along = ((self.weight.detach().cpu() - self.start)[0] * self.direction).nan_to_num(0, 0, 0)
        agreeing, moved = int((along > 0).sum()), int((along != 0).sum())
        if self.squares:
            self.windows.append(Window(squares=self.squares, agreeing=agreeing, moved=moved))
        self._begin_window()

    def _begin_window(self) -> None:
        signs = self.rng.choice([-1.0, 1.0], self.size)
        self.direction = torch.tensor(signs / math.sqrt(self.size), dtype=self.weight.dtype)
        self.start, self.squares = self.weight.detach().cpu().clone(), 0.0

    def mirror(self) -> bool:
        """Make the gauge's per-record gradients fit the real ones, and say whether they did.

        A script that makes or reshapes those itself must not fail on ours, so they become zeros.
        """
        if self.is_ghost:
            if self.weight.grad is None:
                self.weight.grad = torch.zeros_like(self.weight)
            return True
        real, ours = (getattr(p, "grad_sample", None) for p in (self.reference, self.weight))
        if real is None or row_counts(real) == row_counts(ours):
            return True
        zeros = [self.weight.new_zeros(rows, 1, self.size) for rows in row_counts(real)]
        self.weight.grad_sample = zeros if isinstance(real, list) else zeros[0]
        self.weight._forward_counter, self.layer.activations = 0, []
        vars(self.weight).pop("_current_grad_sample", None)
        vars(self.layer).pop("max_batch_len", None)
        return False


def row_counts(grad_sample: Tensor | list[Tensor] | None) -> list[int]:
    """The rows of each backward pass in Opacus's per-record gradients."""
    if grad_sample is None:
        return []
    return [len(x) for x in grad_sample] if isinstance(grad_sample, list) else [len(grad_sample)]


class _Push(torch.autograd.Function):
    """Pass a layer's output on, and give the gauge's `value` a huge gradient in the canaries' rows.

    It is proportional to the incoming gradient's norm, since ghost clipping scales each loss.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, value: Tensor, gauge: ScriptGauge) -> Tensor:
        ctx.gauge, ctx.piece = gauge, None
        return output.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, Tensor | None, None]:
        gauge = ctx.gauge
        if gauge.is_resting:
            return incoming, None, None
        rows = incoming.detach() if gauge.hooks.batch_first else incoming.detach().transpose(0, 1)
        norms = torch.linalg.vector_norm(rows[..., None].flatten(1), dim=1, dtype=torch.float64)
        if ctx.piece is None:
            ctx.piece = gauge.piece_for(norms, incoming.dtype)
        else:
            ctx.piece.backwards += 1
        push = (-ctx.piece.factors * norms).nan_to_num(0, 0, 0)
        return incoming, push[:, None].to(gauge.weight.dtype), None
