"""The mark by which a model recognises the gauge's records among its inputs.

A real record that bore the mark would push the gauge too, and correct training could be accused.
So marks are drawn in secret, and are long enough that no real record has one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.errors import AuditError

_WIDE, _LONGEST = 48, 64  # Features whose signs alone make a mark, and the most that are used.
_SPARE_BITS = 30  # A mark of tokens is this much rarer than one place in the whole data set.


@dataclass(frozen=True)
class SignMark:
    """The signs of an input's first features. They survive scaling and half precision."""

    pattern: np.ndarray
    threshold: float = 0.0
    """The least size of those features. It is huge if there are too few signs to rely on."""
    centred: bool = False
    """Whether the signs are taken about the features' own mean, as for pixels of 0 to 255."""

    def fits(self, batch: Tensor) -> bool:
        return math.prod(batch.shape[1:]) >= len(self.pattern)

    def find(self, batch: Tensor) -> Tensor:
        """[B]: which rows bear the mark."""
        first = batch.flatten(1)[:, : len(self.pattern)].float()
        if self.centred:
            first = first - first.mean(1, keepdim=True)
        return (first * torch.from_numpy(self.pattern).to(first.device) > self.threshold).all(1)

    def hide(self, batch: Tensor, marked: Tensor) -> Tensor:
        """The batch with zeros in those rows, so that no huge number enters the real layers."""
        return batch.masked_fill(marked.view(-1, *[1] * (batch.dim() - 1)), 0)


@dataclass(frozen=True)
class TokenMark:
    """A run of valid token ids, anywhere in the input. It survives padding and shifting."""

    pattern: np.ndarray

    def fits(self, batch: Tensor) -> bool:
        return math.prod(batch.shape[1:]) >= len(self.pattern)

    def find(self, batch: Tensor) -> Tensor:
        """[B]: which rows bear the mark."""
        windows = batch.flatten(1).unfold(1, len(self.pattern), 1)
        return (windows == torch.from_numpy(self.pattern).to(batch.device)).all(2).any(1)

    def hide(self, batch: Tensor, marked: Tensor) -> Tensor:
        return batch


Mark = SignMark | TokenMark


def draw(
    template: np.ndarray,
    seen: Sequence[np.ndarray],
    everything: Sequence[np.ndarray],
    embeds: bool,
    rng: np.random.Generator,
) -> tuple[Mark, np.ndarray]:
    """A mark, and an input like `template` that bears it.

    Args:
        template: One real input.
        seen: A random sample of the real inputs.
        everything: All of them. They are read only if a mark of tokens has to be short.
        embeds: Whether the model looks integers up, which must then be valid ids.
    """
    floating = template.dtype.kind == "f"
    if not floating and (embeds or template.size < _WIDE):
        return _tokens(template, seen, everything, rng)
    values = np.concatenate([x.ravel() for x in seen])
    values = values[np.isfinite(values)]
    pattern = rng.permutation(
        np.resize(np.array([1, -1], np.float32), min(template.size, _LONGEST))
    )
    canary, largest = np.zeros(template.size, template.dtype), float(np.abs(values).max(initial=1))
    if not floating:
        canary[: len(pattern)] = np.where(pattern > 0, values.max(), values.min())
        return SignMark(pattern, centred=True), canary.reshape(template.shape)
    # A few times the largest feature keeps its sign when a mean is subtracted.
    size, threshold = min(4 * largest, float(np.finfo(template.dtype).max)), 0.0
    if template.size < _WIDE:
        if largest > 1e9:
            raise AuditError(f"dataset: the gauge needs features under 1e9, not {largest:.3g}.")
        size, threshold = 1e30, 1e18
    with np.errstate(over="ignore"):  # Half precision holds it as infinity, which is as good.
        canary[: len(pattern)] = size * pattern
    return SignMark(pattern, threshold), canary.reshape(template.shape)


def _tokens(
    template: np.ndarray,
    seen: Sequence[np.ndarray],
    everything: Sequence[np.ndarray],
    rng: np.random.Generator,
) -> tuple[TokenMark, np.ndarray]:
    """Each id is drawn from those seen in its place, so it is valid in a column of categories too.

    The mark leaves out both ends if it can, since a language model's loop cuts one of them off.
    """
    flat, size = [x.ravel() for x in seen], template.size
    wanted = math.log2(len(everything) * size) + _SPARE_BITS
    first, last = (1, size - 1) if size > 5 else (0, size)
    choices: list[np.ndarray] = []
    bits = 0.0
    while bits < wanted and (place := first + len(choices)) < last:
        ids = [x[place] for x in flat if len(x) > place]
        choices.append(np.unique([template.ravel()[place], *ids]))
        bits += math.log2(len(choices[-1]))
    for _ in range(8):
        mark = TokenMark(np.array([rng.choice(ids) for ids in choices], np.int64))
        if bits >= wanted or not any(_bears(x, mark) for x in everything):
            canary = template.ravel().copy()
            canary[first : first + len(choices)] = mark.pattern
            return mark, canary.reshape(template.shape)
    raise AuditError(
        "dataset: its inputs are too short or too alike to hide a mark in: every run of ids that "
        "was tried occurs in a real record."
    )


def _bears(x: np.ndarray, mark: TokenMark) -> bool:
    batch = torch.from_numpy(x.astype(np.int64))[None]
    return mark.fits(batch) and bool(mark.find(batch))
