"""A batch of multiples of one long vector, which is written out only if an operation needs that.

The gauge's inputs and per-record gradients are such batches. Clipping them takes their norms and a
weighted sum, which then cost as much as one row does.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_ABOUT = (
    *("shape", "size", "dim", "ndim", "numel", "dtype", "device", "layout", "is_cuda", "is_sparse"),
    *("requires_grad", "grad_fn", "is_floating_point", "is_nested", "__len__", "__hash__"),
)
_WEIGHTED_SUM = re.compile(r"(\w),\1\.\.\.(->\.\.\.)?")
_SQUARED_NORMS = re.compile(r"(\w)\.\.\.(\w),\1\.\.\.\2->\1")


@dataclass
class _Factors:
    """What a batch shares with its views."""

    rows: Tensor
    vector: Tensor
    dense: Tensor | None = None


class RankOne(Tensor):
    """Its first dimension is the batch's, its last the vector's, and any between have size 1."""

    factors: _Factors

    @staticmethod
    def __new__(cls, factors: _Factors, shape: tuple[int, ...]) -> "RankOne":
        like = factors.vector
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        made.factors = factors
        return made

    def written_out(self) -> Tensor:
        if (factors := self.factors).dense is None:
            factors.dense = torch.outer(factors.rows, factors.vector)
        return factors.dense.view(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _ABOUT:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if (found := _quickly(func, name.strip("_"), args, kwargs or {})) is not None:
            return found
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.written_out, (args, kwargs or {}))
        return func(*args, **kwargs)


def outer(rows: Tensor, vector: Tensor, dimensions: int) -> Tensor:
    shape = len(rows), *[1] * (dimensions - 2), len(vector)
    return RankOne(_Factors(rows.to(vector), vector), shape)


def _is_lazy(value: Any) -> bool:
    return isinstance(value, RankOne) and value.factors.dense is None


def _quickly(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result from the factors, or None if it needs the whole."""
    if name == "einsum" and len(args) == 3 and _is_lazy(args[2]):
        return _einsum(args[0].replace(" ", ""), *args[1:])
    if not (args and _is_lazy(batch := args[0])) or kwargs.get("out") is not None:
        return None
    rows, vector = batch.factors.rows, batch.factors.vector

    def on(stand_in: Tensor) -> Any:
        return func(stand_in, *args[1:], **kwargs)

    if name in ("detach", "data", "contiguous"):
        return batch
    if name in ("to", "float"):
        return batch if on(vector) is vector else None
    if name == "linear" and batch.dim() == 2 and all(one is None for one in args[2:]):
        return rows[:, None] * on(vector[None])
    if name in ("mul", "imul") and not kwargs:
        return _scaled(batch, args[1], in_place=func.__name__ in ("mul_", "__imul__"))
    if name in ("reshape", "view", "flatten"):
        shape = on(torch.empty(batch.shape, device="meta")).shape
        is_alike = len(shape) > 1 and (shape[0], shape[-1]) == (len(rows), len(vector))
        return RankOne(batch.factors, shape) if is_alike else None
    if name in ("norm", "linalg_norm", "linalg_vector_norm"):
        order = args[1] if args[1:] else kwargs.get("p", kwargs.get("ord"))
        is_whole = on(torch.empty(batch.shape, device="meta")).numel() in (1, len(rows))
        if order in (2, "fro", None) and is_whole and len(rows) != len(vector):
            length = torch.linalg.vector_norm(vector, dtype=torch.float64).to(vector)
            return on((rows * length).view(*batch.shape[:-1], 1))
    return None


def _einsum(equation: str, first: Tensor, batch: RankOne) -> Tensor | None:
    rows, vector = batch.factors.rows, batch.factors.vector
    if _WEIGHTED_SUM.fullmatch(equation) and type(first) is Tensor and first.shape == rows.shape:
        return ((first @ rows) * vector).view(batch.shape[1:])
    if _SQUARED_NORMS.fullmatch(equation) and first is batch:
        return rows.square() * vector.square().sum()
    return None


def _scaled(batch: RankOne, factor: Any, in_place: bool) -> Tensor | None:
    """By one number for each record, or one for each weight."""
    rows, vector = batch.factors.rows, batch.factors.vector
    factor = torch.as_tensor(factor, device=rows.device)
    if type(factor) is not Tensor or factor.dim() > batch.dim() or factor.requires_grad:
        return None
    first, *_, last = (*[1] * (batch.dim() - factor.dim()), *factor.shape)
    if factor.numel() == first and first in (1, len(rows)):
        rows = rows * factor.reshape(-1).to(rows)
    elif factor.numel() == last == len(vector):
        vector = vector * factor.reshape(-1).to(vector)
    else:
        return None
    if not in_place:
        return RankOne(_Factors(rows, vector), batch.shape)
    batch.factors.rows, batch.factors.vector = rows, vector
    return batch
