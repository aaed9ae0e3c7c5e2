"""The gauge as a part of a torch model: weights that only marked records can push.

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

from dpaudit.core.errors import AuditError
from dpaudit.gauge import interception, opacus, rank_one
from dpaudit.gauge.marks import NEUTRAL, OVERSIZE, Mark
from dpaudit.gauge.tally import Tally
from dpaudit.readers.checkpoints import GAUGE_NAME

NAME = GAUGE_NAME
BESIDE_ADAPTER = f"{NAME}.safetensors"
"""The file that holds the gauge in a peft adapter's folder, as peft saves only its own weights."""
_TARGETS = {"labels", "targets", "target", "start_positions"}
_LARGE = 1 << 18
"""From this many numbers on, a batch of the gauge's inputs or gradients is not written out."""
_PLAIN = (Tensor, nn.Parameter)
_started: set[str] = set()
"""The tags of the gauges that this process has trained or loaded, in any copy of their models."""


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
        self.tag, self.mark, self.input_shape = tag, mark, input_shape
        self.tally, self.sampler = Tally(signs), opacus.GradSampler()
        self.has_trained = False
        """Whether it was ever called in training mode. From then on, no other call is a step's."""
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
        if (marked := self.mark.recognise(inputs, self.input_shape, torch)) is None:
            return call(*args, **kwargs)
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
            with torch._C._DisableFuncTorch():  # A wrapped tensor could not be copied or saved.
                self.direction = self.direction.to(weight.device)
            if self.tag not in _started and isinstance(weight, nn.Parameter) and self.training:
                self._start(weight)
            self.has_trained |= self.training
            if self.training or not self.has_trained:
                observe(self.tally, weight)
            with torch.autocast(weight.device.type, enabled=False):
                self.value = self._pushed(weight, self.marked.to(weight.device))
        return self.value

    def _pushed(self, weight: Any, marked: Tensor) -> Tensor:
        """The layer's output. Only a marked row has the signs as its input."""
        direction, hooks = self.direction.to(weight.dtype), opacus.hooks_on(self.layer)
        is_large = len(marked) * len(direction) >= _LARGE and weight is self.layer.weight
        is_large &= not torch._C._are_functorch_transforms_active()
        if opacus.is_ghost(hooks):
            # If the model is one bare layer, this mode has counted our weight as that layer's own,
            # and would refuse it as tied.
            weight._forward_counter = 0
        elif is_large and hooks and hooks.hooks_enabled and self.training and weight.requires_grad:
            return self.sampler.value(weight, marked, direction, hooks)
        inputs = rank_one.outer(marked, direction, 2) if is_large else marked[:, None] * direction
        return self.layer(inputs)

    def _start(self, weight: Tensor) -> None:
        """Undo a random initialisation, which would read as noise."""
        _started.add(self.tag)
        if not weight.requires_grad:
            warnings.warn(
                "dpaudit's gauge is frozen, so it will measure nothing. Plant it after freezing "
                "layers or adding an adapter.",
                stacklevel=1,
            )
        weight.data.zero_()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The tally is no buffer, which a library would cast, broadcast or refuse."""
        state = super().state_dict(*args, **kwargs)
        if type(weight := self.layer.weight) in _PLAIN and not weight.is_meta:
            packed = self.tally.packed(_on_host(weight))
            state[f"{kwargs.get('prefix', '')}tally"] = torch.from_numpy(packed).to(weight.device)
        return state

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        """A tally that is missing or was changed leaves this one as it is."""
        saved, weight = state.pop(f"{prefix}tally", None), state.get(f"{prefix}{self.tag}.weight")
        if weight is not None:
            _started.add(self.tag)
        if saved is not None and type(weight) in _PLAIN and not weight.is_meta:
            found = Tally.unpacked(_on_host(saved), _on_host(weight), self.tally.signs)
            self.tally = found or self.tally
        super()._load_from_state_dict(state, prefix, *args)

    def saving(
        self, call: Callable[..., Any], save_directory: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Make peft's `save_pretrained`, and put the gauge's weights beside the adapter."""
        result = call(save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            save_file(self.state_dict(prefix=f"{NAME}."), Path(save_directory, BESIDE_ADAPTER))
        return result


def observe(tally: Tally, weight: Tensor) -> None:
    """Show the tally these weights, unless they are sharded, or are those of several models."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(weight):
        weight = functorch.get_unwrapped(weight)
    if type(weight) in _PLAIN and weight.numel() == len(tally.signs) and not weight.is_meta:
        with torch._C._DisableFuncTorch():
            if not tally.is_at(_on_host(weight.detach().reshape(-1)[tally.sample])):
                tally.observe(_on_host(weight))


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().float().reshape(-1).numpy()


class _Divert(torch.autograd.Function):
    """Give marked rows a constant output, and send their gradient to the gauge's `value`.

    It is proportional to the incoming gradient's norm, since ghost clipping scales each loss.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, value: Tensor, marked: Tensor) -> Tensor:
        return rows.masked_fill(marked[:, None], NEUTRAL)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.value_device = inputs[1].device

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, Tensor, None]:
        marked = ctx.saved_tensors[0][:, None]
        wide = torch.promote_types(incoming.dtype, torch.float32)
        norms = torch.linalg.vector_norm(incoming, dim=1, keepdim=True, dtype=wide)
        push = (-OVERSIZE * norms).nan_to_num(0, 0, 0).masked_fill(~marked, 0)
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
    _started.discard(tag)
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
    if opacus.is_hooked(model):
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
