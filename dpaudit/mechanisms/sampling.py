"""How records enter batches.

Each sampler draws the shared records' batches from the block's public stream, so they are the
same in every run of an audit, and draws for each run whatever the accountant averages over.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dpaudit.core.training import Block, Copies, Records


@dataclass(frozen=True)
class Batch:
    rows: np.ndarray
    """[B]: the shared records in this step."""
    joined: np.ndarray
    """[R, slots]: whether each run's step includes each of the canary's slots."""
    weights: np.ndarray | None = None
    """[R, B]: how often each run has each of `rows`, if not once."""


def _of_copies(count: int | np.ndarray, joined: np.ndarray) -> Batch:
    """A batch of identical records, `count` of them in each run."""
    return Batch(np.zeros(1, int), joined, np.broadcast_to(count, len(joined))[:, None])


def full(block: Block) -> Batch:
    """The whole data set, in which the canary's slots take the places of the last records."""
    joined = np.ones(block.weights.shape[:2], bool)
    size = len(block.shared) - block.weights.shape[1]
    return (
        _of_copies(size, joined)
        if isinstance(block.shared, Copies)
        else Batch(np.arange(size), joined)
    )


def fixed(block: Block, size: int) -> Iterator[Batch]:
    """Public batches, reshuffled each pass, with the canary added on its schedule."""
    records, order = len(block.shared), np.empty(0, int)
    for step in itertools.count():
        joined = np.full(block.weights.shape[:2], block.schedule.joins(step))
        if isinstance(block.shared, Copies):
            yield _of_copies(size, joined)
            continue
        if (start := step % (records // size) * size) == 0:
            order = block.public.permutation(records)
        yield Batch(order[start : start + size], joined)


def poisson(block: Block, rate: float) -> Iterator[Batch]:
    """Every record joins every step independently, with probability `rate`."""
    records = len(block.shared)
    while True:
        count = block.public.binomial(records, rate)
        joined = block.private.random(block.weights.shape[:2]) < rate
        if isinstance(block.shared, Copies):
            yield _of_copies(count, joined)
        else:
            yield Batch(block.public.choice(records, count, replace=False), joined)


def shuffled(block: Block, size: int) -> Iterator[Batch]:
    """Each epoch permutes the shared records and the canary's slots together.

    The shared records' order is public, and each run inserts the slots at its own random places,
    which pushes later records back. Records past the last full batch sit the epoch out.
    """
    records, (runs, slots) = len(block.shared), block.weights.shape[:2]
    while True:
        order = None if isinstance(block.shared, Copies) else block.public.permutation(records)
        places = np.stack(
            [block.private.choice(records + slots, slots, replace=False) for _ in range(runs)]
        )
        for start in range(0, records // size * size, size):
            joined = (places >= start) & (places < start + size)
            if order is None:
                yield _of_copies(size - joined.sum(1), joined)
                continue
            first = start - (places < start).sum(1, keepdims=True)
            window = np.arange(max(start - slots, 0), start + size)
            inside = (window >= first) & (window < first + size - joined.sum(1, keepdims=True))
            yield Batch(order[window], joined, inside)


def binned(block: Block, bins: int) -> Iterator[Batch]:
    """Each record draws one bin, once. The bins are then used in turn, epoch after epoch."""
    own = block.private.integers(bins, size=block.weights.shape[:2])
    if isinstance(block.shared, Copies):
        counts = block.public.multinomial(len(block.shared), np.full(bins, 1 / bins))
        return (_of_copies(counts[i], own == i) for i in itertools.cycle(range(bins)))
    drawn = block.public.integers(bins, size=len(block.shared))
    return (Batch(np.flatnonzero(drawn == i), own == i) for i in itertools.cycle(range(bins)))


def epochs(steps: int, records: int, size: int) -> int:
    """How many passes `steps` batches begin, and so the most that one record is used."""
    return math.ceil(steps / (records // size))


@dataclass(frozen=True)
class Part:
    """Some of a step's records: `rows` [B] of `records`, with `weights` [R, B] if not 1."""

    records: Records
    rows: np.ndarray
    weights: np.ndarray | None


def members(block: Block, batch: Batch, step: int) -> Iterator[Part]:
    """Everything in one step's batch, the canary included."""
    if len(batch.rows):
        yield Part(block.shared, batch.rows, batch.weights)
    if batch.joined.any():
        weights = (block.weights * batch.joined[..., None]).reshape(block.runs, -1)
        yield Part(block.canary.at(step), np.arange(weights.shape[1]), weights)
