"""A step's batch in all the runs of a block, and the records that it stands for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from dpaudit.core.training import Block, Clipping, Copies, Records

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """The records that one step uses, in each of R runs."""

    rows: np.ndarray
    """[B]: the shared records in this step."""
    joined: np.ndarray
    """[R, slots]: whether each run's step includes each of the canary's slots."""
    weights: np.ndarray | None = None
    """[R, B]: how often each run has each of `rows`, if not once."""

    @classmethod
    def of_copies(cls, count: int | np.ndarray, joined: np.ndarray) -> "Batch":
        """A batch of identical records, `count` of them in each run."""
        return cls(np.zeros(1, int), joined, np.broadcast_to(count, len(joined))[:, None])


def full(block: Block) -> Batch:
    """The whole data set, in which the canary's slots take the places of the last records."""
    joined = np.ones(block.weights.shape[:2], bool)
    size = len(block.shared) - block.weights.shape[1]
    if isinstance(block.shared, Copies):
        return Batch.of_copies(size, joined)
    return Batch(np.arange(size), joined)


def shuffled(block: Block, size: int) -> Iterator[Batch]:
    """Batches of `size`, from a shuffle of the shared records and the canary's slots in each epoch.

    The shared records' order is public, and each run inserts the slots at its own random places,
    which pushes later records back. Records past the last full batch sit the epoch out.
    """
    records = len(block.shared)
    runs, slots = block.weights.shape[:2]
    while True:
        order = None if isinstance(block.shared, Copies) else block.public.permutation(records)
        places = np.stack(
            [block.private.choice(records + slots, slots, replace=False) for _ in range(runs)]
        )
        for start in range(0, records // size * size, size):
            joined = (places >= start) & (places < start + size)
            if order is None:
                yield Batch.of_copies(size - joined.sum(1), joined)
                continue
            first = start - (places < start).sum(1, keepdims=True)
            window = np.arange(max(start - slots, 0), start + size)
            inside = (window >= first) & (window < first + size - joined.sum(1, keepdims=True))
            yield Batch(order[window], joined, inside)


@dataclass(frozen=True)
class Part:
    """Some of a step's records: `rows` [B] of `records`, with `weights` [R, B] if not 1."""

    records: Records
    rows: np.ndarray
    weights: np.ndarray | None

    def add_gradients(self, parameters: "Tensor", clipping: Clipping, total: "Tensor") -> None:
        weighted = replace(clipping, weights=self.weights)
        self.records.add_gradients(parameters, self.rows, weighted, total)


def members(block: Block, batch: Batch, step: int) -> Iterator[Part]:
    """Everything in one step's batch, the canary included."""
    if len(batch.rows):
        yield Part(block.shared, batch.rows, batch.weights)
    if batch.joined.any():
        weights = (block.weights * batch.joined[..., None]).reshape(block.runs, -1)
        yield Part(block.canary.at(step), np.arange(weights.shape[1]), weights)
