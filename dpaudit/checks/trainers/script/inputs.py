"""Which of a model's inputs hold a row for each record, and which all records share."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from dpaudit.checks.trainers.script.passes import Forward

_ENOUGH_PASSES = 16
_DISTINCT_ROWS = 8  # With fewer, two batches could look alike by chance.


class Inputs:
    """A shared input, such as a mask, may have one batch's length, but not every batch's."""

    def __init__(self, batch_first: bool) -> None:
        self.dimension = 0 if batch_first else 1
        self._shared: set[int] = set()
        self._sizes: set[int] = set()
        self._passes = 0

    def _batches(self, forward: Forward) -> dict[int, Tensor]:
        pairs = enumerate(forward.inputs)
        return {place: x for place, x in pairs if x.dim() > 1 and place not in self._shared}

    def rows(self, forward: Forward, anchor_rows: int) -> int:
        """The call's records. The anchor has more rows if the model folds positions into them."""
        lengths = [x.shape[self.dimension] for x in forward.inputs if x.dim() > 1]
        lengths += [len(x) for x in forward.inputs if x.dim() == 1]
        return anchor_rows if anchor_rows in lengths else next(iter(lengths), anchor_rows)

    def note(self, forward: Forward, rows: int) -> None:
        batches = self._batches(forward)
        self._shared |= {place for place, x in batches.items() if x.shape[self.dimension] != rows}
        self._sizes.add(rows)
        self._passes += 1

    def per_record(self, forward: Forward) -> list[Tensor]:
        batches = list(self._batches(forward).values())
        if len(self._sizes) > 1 or len(forward.inputs) == 1:
            return batches
        delivered = [x for x in batches if forward.delivery and forward.delivery.resembles(x)]
        return delivered or (batches if self._passes > _ENOUGH_PASSES else [])

    def digest(self, forwards: Sequence[Forward]) -> bytes | None:
        """A digest of a step's inputs, if they are varied enough to identify its batch."""
        batches = [x for forward in forwards for x in self.per_record(forward)[:1] if x.numel()]
        rows = [x.detach().movedim(self.dimension, 0).flatten(1)[:, -4096:] for x in batches]
        keys = [x.cpu().double() @ torch.arange(x.shape[1]).double().cos() for x in rows]
        if not keys or len(torch.cat(keys).unique()) < _DISTINCT_ROWS:
            return None
        return hashlib.sha256(torch.cat(keys).numpy().tobytes()).digest()
