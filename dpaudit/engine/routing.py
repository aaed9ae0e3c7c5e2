"""Sending each use of a weight, in any module, to the stacked form of its layer.

The module runs unchanged under two `vmap`s, over runs and over records, so it sees one record of
one model and cannot mix either. Its calls of torch's functions are watched, not its layers, so
residual connections, shared weights and hand-written `forward`s need no special treatment.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dpaudit.engine import layers
from dpaudit.engine.compiled.graph import Window

_LARGE = 1 << 12  # The entries of a frozen weight that is worth taking out of `vmap`.
_CONVOLUTIONS = {F.conv1d, F.conv2d, F.conv3d}
_NORMS = {F.layer_norm, F.group_norm, F.rms_norm, F.instance_norm}
# Our convolutions put the channels last in memory, which these cannot take.
_CHANNELS_FIRST = {Tensor.view, Tensor.view_as, F.group_norm, F.instance_norm}

# Torch treats attention as one function. With its check for watchers gone, we see its projections.
_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    F.multi_head_attention_forward.__globals__ | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


Apply = Callable[[str | Tensor, layers.LayerRule, Tensor, Tensor | None], Tensor]
"""From a weight's name, or a frozen weight itself, its layer, values and bias, to the output."""


class Router(TorchFunctionMode):
    """A torch function mode that hands each product with one of `weights` to `apply`.

    It notes every other use of one.
    """

    def __init__(
        self,
        weights: dict[str, Tensor],
        apply: Apply | None = None,
    ) -> None:
        super().__init__()
        self.names = {id(weight): name for name, weight in weights.items()}
        self.apply = apply
        self.multiplied: set[str] = set()
        self.elementwise: set[str] = set()
        """Biases, and the scales of norms."""
        self.unknown: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return _attention(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            self.unknown.update(self._named(args, tuple(kwargs.values())))
            return layers.attention(*args, **kwargs)
        if func is torch.addmm and not kwargs and args[0].dim() == 1:  # As GPT-2 writes Linear.
            return self._affine(layers.transposed, lambda: func(*args), args[1], args[2], args[0])
        if func is F.linear and (found := self._linear(*args, **kwargs)) is not None:
            return found
        if func in _CONVOLUTIONS:
            return self._convolve(func, *args, **kwargs)
        if func is F.embedding and (found := self._embedding(*args, **kwargs)) is not None:
            return found
        first = [_channels_first(args[0]), *args[1:]] if func in _CHANNELS_FIRST else args
        result = func(*first, **kwargs)
        if next(_tensors(result), None) is not None:  # Asking for a shape or a type is no use.
            uses = self.elementwise if func in _NORMS else self.unknown
            uses.update(self._named(args, tuple(kwargs.values())))
        return result

    def _named(self, *values: Any) -> Iterator[str]:
        return (self.names[id(tensor)] for tensor in _tensors(values) if id(tensor) in self.names)

    def _product(
        self, layer: layers.LayerRule, plain: Callable[[], Tensor], values: Tensor, weight: Tensor
    ) -> Tensor:
        self.unknown.update(self._named(values))
        if id(weight) not in self.names:
            return plain()
        self.multiplied.add(name := self.names[id(weight)])
        return plain() if self.apply is None else self.apply(name, layer, values, None)

    def _affine(
        self,
        layer: layers.LayerRule,
        plain: Callable[[], Tensor],
        values: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        """A linear layer. It adds its own bias, and takes a large frozen weight too."""
        self.unknown.update(self._named(values))
        self.elementwise.update(self._named(bias))
        if (name := self.names.get(id(weight))) is not None:
            self.multiplied.add(name)
        is_frozen = isinstance(weight, nn.Parameter) and not weight.requires_grad
        if self.apply is None or not (name or (is_frozen and weight.numel() >= _LARGE)):
            return plain()
        return self.apply(name or weight, layer, values, bias)

    def _shifted(self, output: Tensor, bias: Tensor | None, trailing: int = 0) -> Tensor:
        self.elementwise.update(self._named(bias))
        return output if bias is None else output + bias.view(-1, *[1] * trailing)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if weight.dim() != 2 or (bias is not None and bias.dim() != 1):
            return None
        return self._affine(
            layers.linear, lambda: F.linear(input, weight, bias), input, weight, bias
        )

    def _convolve(
        self,
        func: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        window = Window.of(tuple(weight.shape[2:]), stride, padding, dilation)
        layer = layers.Convolution(window, groups)
        plain = functools.partial(func, input, weight, None, stride, padding, dilation, groups)
        return self._shifted(self._product(layer, plain, input, weight), bias, weight.dim() - 2)

    def _embedding(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor | None:
        if max_norm is not None or scale_grad_by_freq:
            return None
        layer = functools.partial(layers.embedding, padding_idx)
        return self._product(layer, lambda: F.embedding(input, weight, padding_idx), input, weight)


def _channels_first(value: Tensor) -> Tensor:
    """A contiguous `value`. Unlike `contiguous`, this also resets the strides of a 1 x 1 image."""
    return value.contiguous().view(-1).view(value.shape)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def unmapped(function: Callable[..., Tensor], token: Tensor, *values: Tensor | None) -> Tensor:
    """`function` of the whole tensors [R, B, ...] behind `values`, from inside both `vmap`s.

    `token` is mapped over by both. R is 1 for a value that the runs share, and may be for the
    result. Autograd records what `function` does. A rule for `vmap` would do the same through
    torch's public interface, but costs a millisecond for each layer.
    """
    level = _functorch.maybe_get_level(token)
    with temporarily_clear_interpreter_stack():
        runs, records = _whole(token, level, None).shape
        result = function(*(None if v is None else _whole(v, level, records) for v in values))
        by_run = result.squeeze(0) if len(result) < runs else None
    if by_run is None:
        by_run = _functorch._add_batch_dim(result, 0, level - 1)
    return _functorch._add_batch_dim(by_run, 0, level)


def _whole(value: Tensor, level: int, records: int | None) -> Tensor:
    value, by_record = _functorch._unwrap_batched(value, level)
    value, by_run = _functorch._unwrap_batched(value, level - 1)
    value = value[None] if by_run is None else value.movedim(by_run, 0)
    if by_record is None:
        return value[:, None].expand(-1, records or 1, *value.shape[1:])
    return value.movedim(by_record + 1, 1)
