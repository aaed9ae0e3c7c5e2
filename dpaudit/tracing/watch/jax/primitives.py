"""JAX's common primitives in torch. Each gives None for a case that is left to JAX.

They need no compilation, which would take most of a check's time, and the watch sees into them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.jax.values import TYPES

_SAME = (
    *("add", "sub", "mul", "neg", "abs", "exp", "log", "log1p", "expm1", "tanh", "sin", "cos"),
    *(
        "sqrt",
        "rsqrt",
        "square",
        "erf",
        "erfc",
        "floor",
        "ceil",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
    ),
)
_RENAMED: dict[str, Callable[..., Any]] = {
    "add_any": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "logistic": torch.sigmoid,
    "is_finite": torch.isfinite,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "not": torch.bitwise_not,
    "clamp": lambda low, x, high: torch.minimum(torch.maximum(x, low), high),
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "pow": lambda a, b: a.pow(b) if a.is_floating_point() else None,
    "copy": torch.clone,
}
UNCHANGED = (
    *("stop_gradient", "stage", "sharding_constraint", "reshard", "name", "pvary", "pbroadcast"),
    "mesh_cast",
)
_REDUCTIONS = {
    "reduce_sum": torch.sum,
    "reduce_max": torch.amax,
    "reduce_min": torch.amin,
    "reduce_and": torch.all,
    "reduce_or": torch.any,
}


def _reduce(reduce: Any, x: Tensor, *, axes: tuple[int, ...], **_: Any) -> Tensor | None:
    return None if not x.numel() else reduce(x, list(axes)).to(x.dtype) if axes else x


def _broadcast(x: Tensor, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Tensor:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


def _convert(x: Tensor, *, new_dtype: Any, **_: Any) -> Tensor | None:
    kind = TYPES.get(str(new_dtype))
    is_rounded = kind and x.is_floating_point() and not kind.is_floating_point
    return None if kind is None or (is_rounded and kind != torch.bool) else x.to(kind)


def _dot(a: Tensor, b: Tensor, *, dimension_numbers: Any, **params: Any) -> Tensor | None:
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    kind = TYPES.get(str(params.get("preferred_element_type"))) or a.dtype
    if not kind.is_floating_point:
        return None
    free_a = [d for d in range(a.dim()) if d not in (*summed_a, *batch_a)]
    free_b = [d for d in range(b.dim()) if d not in (*summed_b, *batch_b)]

    def grouped(x: Tensor, batch: Any, *groups: Any) -> Tensor:
        groups = (batch, *groups) if batch else groups
        sizes = [math.prod(x.shape[d] for d in group) for group in groups]
        return x.to(kind).permute([d for group in groups for d in group]).reshape(sizes)

    product = grouped(a, batch_a, free_a, summed_a) @ grouped(b, batch_b, summed_b, free_b)
    return product.reshape([a.shape[d] for d in (*batch_a, *free_a)] + [b.shape[d] for d in free_b])


def _select(which: Tensor, *cases: Tensor) -> Tensor | None:
    if which.numel() and not labels.is_data(labels.label_of(which)) and len(cases) == 2:
        is_fixed = which.numel() == 1 or not any(which.stride())
        if is_fixed:  # So that noise is followed through it.
            return cases[int(which.reshape(-1)[0].item())]
    return torch.where(which, cases[1], cases[0]) if which.dtype == torch.bool else None


def _slice(x: Tensor, *, start_indices: Any, limit_indices: Any, strides: Any) -> Tensor:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.dim()))]


def _window(x: Tensor, starts: Any, sizes: Any) -> tuple[slice, ...] | None:
    if any(labels.is_data(labels.label_of(start)) for start in starts):
        return None
    ends = zip(starts, x.shape, sizes, strict=True)
    firsts = [min(max(0, int(start.item())), whole - size) for start, whole, size in ends]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _dynamic_slice(x: Tensor, *starts: Tensor, slice_sizes: Any) -> Tensor | None:
    return None if (window := _window(x, starts, slice_sizes)) is None else x[window]


def _iota(*, dtype: Any, shape: Any, dimension: int, **_: Any) -> Tensor | None:
    if (kind := TYPES.get(str(dtype))) is None:
        return None
    numbers = torch.arange(shape[dimension], dtype=kind)
    return _broadcast(numbers, shape=shape, broadcast_dimensions=[dimension])


def _gather(x: Tensor, index: Tensor, *, dimension_numbers: Any, **params: Any) -> Tensor | None:
    """Whole rows, which may be a batch. One that is out of range is taken for padding."""
    how, rank = dimension_numbers, index.dim() - 1
    is_rows = how.start_index_map == how.collapsed_slice_dims == (0,)
    is_rows &= how.offset_dims == tuple(range(rank, rank + x.dim() - 1))
    if not is_rows or how.operand_batching_dims or params["slice_sizes"][1:] != x.shape[1:]:
        return None
    is_valid = ((rows := index.reshape(-1).long()) >= 0) & (rows < len(x))
    if params["mode"].name != "FILL_OR_DROP":
        picked = x[torch.where(rows < len(x), rows.clamp(min=0), -1)]
    else:
        picked = x[torch.where(is_valid, rows, -1)]
        fill = torch.tensor(params["fill_value"] or 0).to(x.dtype)
        picked = torch.where(is_valid.reshape(-1, *[1] * (x.dim() - 1)), picked, fill)
    return picked.reshape([*index.shape[:-1], *x.shape[1:]])


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **params: None if params.get("out_dtype") else function(*operands)


TABLE: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name)) for name in _SAME},
    **{name: _plain(function) for name, function in _RENAMED.items()},
    **{name: lambda x, **_: x for name in UNCHANGED},
    **{name: functools.partial(_reduce, one) for name, one in _REDUCTIONS.items()},
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: torch.cat(parts, dimension),
    "convert_element_type": _convert,
    "cumsum": lambda x, axis, reverse: None if reverse else x.cumsum(axis, dtype=x.dtype),
    "device_put": lambda *parts, **_: parts,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "integer_pow": lambda x, y: x.pow(y) if x.is_floating_point() else None,
    "iota": _iota,
    "reshape": lambda x, new_sizes, dimensions, **_: None if dimensions else x.reshape(new_sizes),
    "select_n": _select,
    "slice": _slice,
    "split": lambda x, sizes, axis: x.split([int(size) for size in sizes], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *parts, axis: torch.stack(parts, axis),
    "transpose": lambda x, permutation: x.permute(permutation),
    "unstack": lambda x, axis: x.unbind(axis),
}
MOVES = {"concatenate": None, "dynamic_update_slice": [0, 1], "scatter": [0, 2], "rev": [0]}
"""The primitives that only move entries, each with the operands that hold those, if not all."""
