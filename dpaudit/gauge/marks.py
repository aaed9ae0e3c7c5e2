"""The mark by which a model recognises the gauge's records among its inputs.

A real record that bore the mark would push the gauge too, and correct training could be accused.
So a mark is one that no real record has: too large, or drawn in secret and too long for chance.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dpaudit.core.errors import AuditError

OVERSIZE = 1e4
"""The length of a marked record's gradient, which is to be far above any clip norm."""
NEUTRAL = 0.5
"""A marked record's output. It is a valid logit, probability or prediction."""
_WIDE, _LONGEST = 48, 64  # Features whose signs alone make a mark, and the most that are used.
_HUGE, _IMPOSSIBLE = 1e30, 1e18
_SPARE_BITS = 30  # A mark of tokens is this much rarer than one place in the whole data set.


class Mark(ABC):
    """A mark's fields are plain values, which its manifest holds.

    It is looked for in arrays of `library`, which is torch, NumPy or `jax.numpy`.
    """

    @abstractmethod
    def fits(self, width: int) -> bool:
        """Whether an input of this many numbers could bear it."""

    @abstractmethod
    def find(self, rows: Any, library: Any) -> Any:
        """[B]: which of `rows` [B, width] bear it."""

    def hide(self, rows: Any, marked: Any, library: Any) -> Any:
        """The rows as the real layers are to see them: zeros, where marked."""
        return library.where(marked[:, None], library.zeros_like(rows), rows)

    def recognise(self, inputs: list[Any], shape: tuple[int, ...], library: Any) -> Any:
        """[B]: which records of a call's `inputs` bear it. Those are hidden, in the list.

        `shape` is that of one record's input. The result is None if no input is an array.
        """
        kind = torch.Tensor if library is torch else (library.ndarray, np.ndarray)
        arrays = {i: x for i, x in enumerate(inputs) if isinstance(x, kind) and x.ndim > 0}
        if not arrays:
            return None
        widest = max(arrays.values(), key=lambda x: x.ndim)
        alone = tuple(widest.shape) == shape  # One record, with no batch dimension.
        size = 1 if alone else len(widest)
        marked = _like(np.zeros(size, bool), widest, library)
        for index, x in arrays.items():
            width = math.prod(x.shape if alone else x.shape[1:])
            if (alone or len(x) == size) and self.fits(width):
                found = self.find(rows := x.reshape(size, width), library)
                inputs[index] = self.hide(rows, found, library).reshape(x.shape)
                marked = marked | (found.to(marked.device) if library is torch else found)
        return marked

    def described(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **vars(self)}


@dataclass(frozen=True)
class SignMark(Mark):
    """The signs of an input's first features. They survive scaling and half precision.

    A few may be lost, as to dropout. By Hoeffding's inequality, a real row agrees with that many
    of them less than once in 10^9 patterns.
    """

    pattern: list[int]
    centred: bool
    """Whether the signs are taken about the features' own mean, as for pixels."""

    def fits(self, width: int) -> bool:
        return width >= len(self.pattern)

    def find(self, rows: Any, library: Any) -> Any:
        first = _floats(rows[:, : len(self.pattern)], library)
        if self.centred:
            first = first - first.mean(1)[:, None]
        agreement = (library.sign(first) * _like(self.pattern, rows, library)).sum(1)
        return agreement >= math.sqrt(2 * len(self.pattern) * math.log(1e9))


@dataclass(frozen=True)
class SizeMark(Mark):
    """Features of an impossible size, for inputs with too few of them for a pattern."""

    def fits(self, width: int) -> bool:
        return True

    def find(self, rows: Any, library: Any) -> Any:
        values = _floats(rows, library)  # Attention masks hold the least number, which is no mark.
        return ((abs(values) > _IMPOSSIBLE) & (values > -1e37)).any(1) & (
            "float" in str(rows.dtype)
        )


@dataclass(frozen=True)
class TokenMark(Mark):
    """A run of valid token ids, anywhere in the input. It survives padding and shifting."""

    pattern: list[int]
    widths: list[int] = field(default_factory=list)
    """If the run is short, the only widths of input in which it is looked for."""

    def fits(self, width: int) -> bool:
        return width >= len(self.pattern) and (not self.widths or width in self.widths)

    def find(self, rows: Any, library: Any) -> Any:
        starts = rows.shape[1] - len(self.pattern) + 1
        found = [rows[:, at : at + starts] == token for at, token in enumerate(self.pattern)]
        return library.stack(found).all(0).any(1)

    def hide(self, rows: Any, marked: Any, library: Any) -> Any:
        return rows


def _floats(rows: Any, library: Any) -> Any:
    return rows.float() if library is torch else rows.astype("float32")


def _like(values: Any, beside: Any, library: Any) -> Any:
    return torch.tensor(values, device=beside.device) if library is torch else np.array(values)


def from_description(description: dict[str, Any]) -> Mark:
    fields = dict(description)
    kinds = {kind.__name__: kind for kind in (SignMark, SizeMark, TokenMark)}
    return kinds[fields.pop("type")](**fields)


def draw(
    template: np.ndarray,
    seen: Sequence[np.ndarray],
    records: Collection[list[np.ndarray]],
    embeds: bool,
    rng: np.random.Generator,
) -> tuple[Mark, np.ndarray]:
    """A mark, and an input like `template` that bears it.

    Args:
        template: One real input.
        seen: A random sample of the real inputs.
        records: Every record's arrays. They are read only if a mark of tokens has to be short.
        embeds: Whether the model looks integers up, which must then be valid ids.
    """
    floating = template.dtype.kind == "f"
    if not floating and (embeds or template.size < _WIDE):
        return _tokens(template, seen, records, rng)
    low, high = min(x.min(initial=0) for x in seen), max(x.max(initial=0) for x in seen)
    if not (largest := max(-float(low), float(high), 1.0)) < 1e9:
        raise AuditError(f"dataset: the gauge needs finite features under 1e9, not {largest:.3g}.")
    if template.size < _WIDE:
        with np.errstate(over="ignore"):  # Half precision holds it as infinity, which is as good.
            return SizeMark(), np.full(template.shape, _HUGE).astype(template.dtype)
    pattern = rng.permutation(np.resize([1, -1], min(template.size, _LONGEST)))
    canary = np.zeros(template.size, template.dtype)
    # Pixels stay in their range, since a loss may take them as targets.
    centred = not floating or (template.ndim > 1 and 0 <= low < high <= 1)
    if centred:
        canary[: len(pattern)] = np.where(pattern > 0, high, low)
    else:  # A few times the largest feature keeps its sign when a mean is subtracted.
        canary[: len(pattern)] = min(4 * largest, float(np.finfo(template.dtype).max)) * pattern
    return SignMark(pattern.tolist(), bool(centred)), canary.reshape(template.shape)


def _tokens(
    template: np.ndarray,
    seen: Sequence[np.ndarray],
    records: Collection[list[np.ndarray]],
    rng: np.random.Generator,
) -> tuple[TokenMark, np.ndarray]:
    """Each id is drawn from those seen in its place, so it is valid in a column of categories too.

    The mark leaves out both ends if it can, since a language model's loop cuts one of them off.
    """
    flat, size = [x.ravel() for x in seen], template.size
    wanted = math.log2(len(records) * size) + _SPARE_BITS
    first, last = (1, size - 1) if size > 5 else (0, size)
    choices: list[np.ndarray] = []
    bits = 0.0
    while bits < wanted and (place := first + len(choices)) < last:
        ids = [x[place] for x in flat if len(x) > place]
        choices.append(np.unique([template.ravel()[place], *ids]))
        bits += math.log2(len(choices[-1]))
    for _ in range(8):
        pattern = [int(rng.choice(ids)) for ids in choices]
        mark = TokenMark(pattern, [] if bits >= wanted else [size - 1, size])
        if not mark.widths or _is_unused(mark, records):
            canary = template.ravel().copy()
            canary[first : first + len(pattern)] = pattern
            return mark, canary.reshape(template.shape)
    raise AuditError(
        "dataset: its inputs are too short or too alike to hide a mark in: every run of ids that "
        "was tried occurs in a real record."
    )


def _is_unused(mark: TokenMark, records: Collection[list[np.ndarray]]) -> bool:
    """Whether the run is in no array of any record, and is not like a mask or like positions."""
    if len(set(np.diff(mark.pattern))) <= 1:
        return False
    arrays = (x for record in records for x in record if x.size >= len(mark.pattern))
    return not any(mark.find(x.reshape(1, -1), np) for x in arrays)
