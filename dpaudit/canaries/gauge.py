"""The gauge as a part of the user's model: weights that only marked records can push.

The records travel through the user's own sampler, backward pass and clipping. The model recognises
them by their mark, and their gradient is diverted at its output: the real weights get none of it,
and the gauge gets a huge one along its signs.
"""

import inspect
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from dpaudit.canaries import interception
from dpaudit.canaries.marks import Mark
from dpaudit.core.errors import AuditError
from dpaudit.readers.checkpoints import GAUGE_NAME

NAME = GAUGE_NAME
BESIDE_ADAPTER = f"{NAME}.safetensors"
"""The file that holds the gauge in a peft adapter's folder, as peft saves only its own weights."""
_OVERSIZE = 1e4
_NEUTRAL = 0.5  # A canary's output. It is a valid logit, probability or prediction.
_TARGETS = {"labels", "targets", "target", "start_positions"}


class GaugeModule(nn.Module):
    """One bias-free linear layer at zero, whose key holds the `tag` of its manifest."""

    def __init__(
        self, tag: str, signs: np.ndarray, mark: Mark, input_shape: tuple[int, ...], like: Tensor
    ) -> None:
        super().__init__()
        # Never half precision, whose rounding would read as noise.
        dtype = torch.promote_types(like.dtype, torch.float32)
        layer = nn.utils.skip_init(
            nn.Linear, len(signs), 1, bias=False, device=like.device, dtype=dtype
        )
        nn.init.zeros_(layer.weight)
        self.add_module(tag, layer)
        self.direction = torch.tensor(signs / math.sqrt(len(signs)), dtype=dtype)
        self.mark, self.input_shape, self.started = mark, input_shape, False
        self.marked: Tensor | None = None
        """[B]: the canaries in the forward pass that is under way."""
        self.value: Tensor | None = None
        """[B, 1]: the layer's output in that pass. It never affects the model's."""

    @property
    def layer(self) -> Any:
        return next(self.children())

    def forward(self, x: Any) -> Any:
        """Pass the input on, because `nn.Sequential` calls every child that it has."""
        return x

    def recognising(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make the model's forward pass `call`, knowing which of its rows are canaries."""
        inputs, structure = tree_flatten((args, kwargs))
        tensors = [x for x in inputs if isinstance(x, Tensor) and x.dim() > 0]
        if not tensors:
            return call(*args, **kwargs)
        widest = max(tensors, key=Tensor.dim)
        alone = widest.shape == self.input_shape  # One record, with no batch dimension.
        size = 1 if alone else len(widest)
        marked = torch.zeros(size, dtype=torch.bool, device=widest.device)
        for index, x in enumerate(inputs):
            if not isinstance(x, Tensor) or x.dim() == 0 or not (alone or len(x) == size):
                continue
            rows = x.reshape(size, x.numel() if alone else math.prod(x.shape[1:]))
            if self.mark.fits(rows.shape[1]):
                found = self.mark.find(rows)
                inputs[index] = self.mark.hide(rows, found).view(x.shape)
                marked = marked | found.to(marked.device)
        args, kwargs = tree_unflatten(inputs, structure)
        self.marked = marked
        try:
            return call(*args, **kwargs)
        finally:
            self.marked = self.value = None

    def diverting(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make the `call` whose output the loss is computed from, and divert the canaries in it."""
        output = call(*args, **kwargs)
        if self.marked is None or not torch.is_grad_enabled():
            return output
        return tree_map_only(Tensor, self._diverted, output)

    def recognising_and_diverting(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.recognising(lambda *a, **k: self.diverting(call, *a, **k), *args, **kwargs)

    def _diverted(self, output: Tensor) -> Tensor:
        assert self.marked is not None
        size = len(self.marked)
        if not output.is_floating_point():
            return output
        if output.dim() == 0:
            if size == 1:  # The batch's one row, squeezed.
                return self._diverted(output[None])[0]
            if output.requires_grad:
                raise AuditError(
                    "The gauge cannot take its records out of a loss that the model has already "
                    "summed. Name the layer that the loss is computed from: plant(..., head=LAYER)."
                )
            return output
        if len(output) % max(size, 1) or (size == 0 and len(output)):
            return output
        rows = output.reshape(size, output.numel() // max(size, 1))
        return _Divert.apply(rows, self._value(), self.marked.to(rows.device)).view(output.shape)

    def _value(self) -> Tensor:
        assert self.marked is not None
        if self.value is None:
            weight = getattr(self.layer.weight, "orig_weight", self.layer.weight)  # Opacus's "ew".
            self.direction = self.direction.to(weight.device)
            if not self.started and isinstance(weight, nn.Parameter) and self.training:
                self._start(weight)
            # If the model is one bare layer, Opacus's ghost mode has counted our weight as that
            # layer's own, and would refuse it as tied.
            owners = [getattr(h, "__self__", None) for h in self.layer._forward_hooks.values()]
            if any(hasattr(owner, "get_clipping_coef") for owner in owners):
                weight._forward_counter = 0
            with torch.autocast(weight.device.type, enabled=False):
                signs = self.direction.to(weight.dtype).expand(len(self.marked), -1)
                self.value = self.layer(signs)
        return self.value

    def _start(self, weight: Tensor) -> None:
        """Undo a random initialisation, which would read as noise. A resumed gauge is kept."""
        self.started = True
        if not weight.requires_grad:
            warnings.warn(
                "dpaudit's gauge is frozen, so it will measure nothing. Plant it after freezing "
                "layers or adding an adapter.",
                stacklevel=1,
            )
        values = weight.data[0].to(self.direction.dtype)
        if values @ self.direction < 5 * values.square().mean().sqrt():
            weight.data.zero_()

    def saving(
        self, call: Callable[..., Any], save_directory: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Make peft's `save_pretrained`, and put the gauge's weights beside the adapter."""
        result = call(save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            save_file(self.state_dict(prefix=f"{NAME}."), Path(save_directory, BESIDE_ADAPTER))
        return result


class _Divert(torch.autograd.Function):
    """Give marked rows a constant output, and send their gradient to the gauge's `value`.

    It is proportional to the incoming gradient's norm, since ghost clipping scales each loss.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, value: Tensor, marked: Tensor) -> Tensor:
        return rows.masked_fill(marked[:, None], _NEUTRAL)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.value_device = inputs[1].device

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, Tensor, None]:
        marked = ctx.saved_tensors[0][:, None]
        wide = torch.promote_types(incoming.dtype, torch.float32)
        norms = torch.linalg.vector_norm(incoming, dim=1, keepdim=True, dtype=wide)
        push = (-_OVERSIZE * norms).nan_to_num(0, 0, 0).masked_fill(~marked, 0)
        return incoming.masked_fill(marked, 0), push.to(ctx.value_device), None


def attach(
    model: nn.Module,
    tag: str,
    signs: np.ndarray,
    mark: Mark,
    input_shape: tuple[int, ...],
    head: nn.Module | None,
) -> None:
    """Add a gauge to `model`, in place. `head` is the layer that its own loss is computed from."""
    head = head or _own_head(model)
    gauge = GaugeModule(tag, signs, mark, input_shape, trainable(model)[0]).train(model.training)
    if head is None or head is model:
        interception.around_call(model, gauge.recognising_and_diverting)
    else:
        interception.around_call(model, gauge.recognising)
        interception.around_call(head, gauge.diverting, outside_hooks=True)
    if hasattr(model, "peft_config") and hasattr(model, "save_pretrained"):
        interception.around_method(model, "save_pretrained", gauge.saving)
    _host(model).add_module(NAME, gauge)


def _host(model: nn.Module) -> nn.Module:
    """The module to hold the gauge: if possible no `nn.Sequential`, whose indices would move."""
    if not isinstance(model, nn.Sequential):
        return model
    layers = [module for module in model.modules() if not list(module.parameters())]
    return next((m for m in layers[::-1] if not isinstance(m, nn.Sequential)), model)


def detach(model: nn.Module) -> None:
    """Take every gauge out of `model`, in place."""
    for module in list(model.modules()):
        interception.remove(module)
        if NAME in dict(module.named_children()):
            delattr(module, NAME)


def trainable(model: nn.Module) -> list[Tensor]:
    """The model's trainable parameters, if it can take a gauge."""
    if not isinstance(model, nn.Module):
        raise AuditError(f"model: expected an nn.Module, not {type(model).__name__}.")
    if any(name.rpartition(".")[2] == NAME for name, _ in model.named_modules()):
        raise AuditError("model: it already has a gauge. dpaudit.strip(model) takes it out.")
    if any(hasattr(module, "autograd_grad_sample_hooks") for module in model.modules()):
        raise AuditError("model: Opacus has already hooked it. Plant before make_private.")
    if not (found := [parameter for parameter in model.parameters() if parameter.requires_grad]):
        raise AuditError("model: it has no trainable parameter.")
    return list(found)


def _own_head(model: nn.Module) -> nn.Module | None:
    """The last linear layer of a model that takes targets, and so may compute its own loss.

    If an adapter or a layer with weights of its own wraps that one, it is the wrapper.
    """
    base: Any = getattr(model, "get_base_model", lambda: model)()
    if not _TARGETS & inspect.signature(base.forward).parameters.keys():
        return None
    layers = [module for module in base.modules() if isinstance(module, nn.Linear)]
    last = getattr(base, "get_output_embeddings", lambda: None)() or (layers and layers[-1])
    for module in list(base.modules())[1:]:  # Outermost first.
        wraps = hasattr(module, "base_layer") or hasattr(module, "original_module")
        if (wraps or list(module.parameters(recurse=False))) and last in module.modules():
            return module
    return None
