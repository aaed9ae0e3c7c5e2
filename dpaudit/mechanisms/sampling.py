"""How records enter batches.

Each sampler draws the shared records' batches from the block's public stream, so they are the
same in every run of an audit, and draws for each run whatever the accountant averages over.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dpaudit.core.training import Block, Records


@dataclass(frozen=True)
class Batch:
    rows: np.ndarray
    """[B]: the shared records in this step."""
    joined: np.ndarray
    """[R, slots]: whether each run's step includes each of the canary's slots."""
    weights: np.ndarray | None = None
    """[R, B]: how often each run has each of `rows`, if not once."""


def fixed(block: Block, size: int) -> Iterator[Batch]:
    """Public batches, reshuffled each pass, with the canary added on its schedule."""
    records = len(block.shared)
    steps = itertools.count()
    while True:
        order = block.public.permutation(records)
        for start in range(0, records - size + 1, size):
            joined = np.full(block.weights.shape[:2], block.schedule.joins(next(steps)))
            yield Batch(order[start : start + size], joined)


def poisson(block: Block, rate: float) -> Iterator[Batch]:
    """Every record joins every step independently, with probability `rate`."""
    records = len(block.shared)
    while True:
        rows = block.public.choice(records, block.public.binomial(records, rate), replace=False)
        yield Batch(rows, block.private.random(block.weights.shape[:2]) < rate)


def shuffled(block: Block, size: int) -> Iterator[Batch]:
    """Each epoch permutes the shared records and the canary's slots together.

    The shared records' order is public, and each run inserts the slots at its own random places,
    which pushes later records back. Records past the last full batch sit the epoch out.
    """
    records, (runs, slots) = len(block.shared), block.weights.shape[:2]
    while True:
        order = block.public.permutation(records)
        places = np.stack(
            [block.private.choice(records + slots, slots, replace=False) for _ in range(runs)]
        )
        for start in range(0, records // size * size, size):
            before, through = (
                (places < end).sum(1, keepdims=True) for end in (start, start + size)
            )
            window = np.arange(max(start - slots, 0), start + size)
            inside = (window >= start - before) & (window < start + size - through)
            yield Batch(order[window], (places >= start) & (places < start + size), inside)


def epochs(steps: int, records: int, size: int) -> int:
    """How many passes `steps` batches begin, and so the most that one record is used."""
    return math.ceil(steps / (records // size))


def members(
    block: Block, batch: Batch, step: int
) -> Iterator[tuple[Records, np.ndarray, np.ndarray | None]]:
    """Everything in one step's batch, the canary included, as (records, rows, weights [R, B])."""
    if len(batch.rows):
        yield block.shared, batch.rows, batch.weights
    if batch.joined.any():
        weights = (block.weights * batch.joined[..., None]).reshape(block.runs, -1)
        yield block.canary.at(step), np.arange(weights.shape[1]), weights
