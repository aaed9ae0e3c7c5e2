"""The samplers that keep a record's steps apart, as correlated noise needs."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dpaudit.core import memory
from dpaudit.core.errors import AuditError
from dpaudit.core.events import AllocationEvent, Event, MinSepEvent, RedrawnEvent, min_sep_law
from dpaudit.core.mixtures import Mixture
from dpaudit.core.training import Block, Copies, TaskInfo
from dpaudit.mechanisms.noise import Noise
from dpaudit.mechanisms.optimizer import Sgd
from dpaudit.mechanisms.samplers import Sampler, SizedSampling
from dpaudit.mechanisms.sampling import Batch


def _digest(entries: np.ndarray) -> str:
    return hashlib.sha256(entries.round(9).tobytes()).hexdigest()


@dataclass(frozen=True)
class _BinSampling(Sampler):
    """A sampler that puts each record into one of `bins`, which are then used in turn."""

    keys: ClassVar = ("batches_per_epoch",)

    bins: int

    def expected_batch_size(self, records: int) -> float:
        return records / self.bins

    def _epoch(self, block: Block) -> list[Batch]:
        own, turns = (
            block.private.integers(self.bins, size=block.weights.shape[:2]),
            range(self.bins),
        )
        if isinstance(block.shared, Copies):
            counts = block.public.multinomial(len(block.shared), np.full(self.bins, 1 / self.bins))
            return [Batch.of_copies(counts[i], own == i) for i in turns]
        drawn = block.public.integers(self.bins, size=len(block.shared))
        return [Batch(np.flatnonzero(drawn == i), own == i) for i in turns]


class BallsInBinsSampling(_BinSampling):
    """Each record draws one of `bins`, once, and keeps it epoch after epoch."""

    name: ClassVar = "balls-in-bins"
    allows_correlated_noise: ClassVar = True

    def batches(self, block: Block) -> Iterator[Batch]:
        return itertools.cycle(self._epoch(block))

    def participation(self, steps: int) -> np.ndarray:
        """[steps, bins]: 1 where a step uses a bin."""
        memory.require(24 * steps * self.bins, "mechanism.epochs", "accounting for this many")
        return (np.arange(steps)[:, None] % self.bins == np.arange(self.bins)).astype(float)

    def event(self, noise: Noise, steps: int, task: TaskInfo) -> Event:
        self._refuse_schedule(task)
        assert noise.matrix is not None
        means = noise.matrix.times(self.participation(steps))
        return AllocationEvent(
            noise.multiplier,
            steps,
            self.bins,
            noise.strategy,
            _digest(means),
            means,
            times=noise.matrix.times,
        )

    def on_linear_loss(self, noise: Noise, steps: int, task: TaskInfo, optimizer: Sgd) -> Mixture:
        """An even mixture over the canary's bin."""
        assert noise.matrix is not None
        weights = optimizer.influence(steps, noise.matrix.steps)
        means = np.abs(weights @ self.participation(steps)) / noise.matrix.noise_in(weights)
        return Mixture(means / noise.multiplier, np.full(self.bins, 1 / self.bins))

    def assumption(self, steps: int, task: TaskInfo) -> str:
        return (
            f"Each record falls in one of {self.bins} bins, once, and they are used in turn for "
            f"{math.ceil(steps / self.bins)} epochs. The canary's bin is secret and drawn "
            "in each run; the other records' bins are public and shared by all runs."
        )


class RandomAllocation(_BinSampling):
    """Each record draws one of `bins` anew in each epoch."""

    name: ClassVar = "random-allocation"

    def batches(self, block: Block) -> Iterator[Batch]:
        while True:
            yield from self._epoch(block)

    def event(self, noise: Noise, steps: int, task: TaskInfo) -> Event:
        self._refuse_schedule(task)
        return RedrawnEvent(noise.multiplier, steps, self.bins)

    def assumption(self, steps: int, task: TaskInfo) -> str:
        return (
            f"In each epoch, each record falls in one of {self.bins} bins anew. The canary's bins "
            "are secret and drawn in each run; the other records' bins are public and shared by "
            "all runs."
        )


@dataclass(frozen=True)
class MinSepSampling(SizedSampling):
    """Poisson sampling among the records that were in none of the last `min_sep` - 1 steps."""

    name: ClassVar = "b-min-sep"
    keys: ClassVar = (*SizedSampling.keys, "min_sep", "batches_per_epoch")
    allows_correlated_noise: ClassVar = True

    min_sep: int = 1
    batches_per_epoch: int | None = None

    def expected_batch_size(self, records: int) -> float:
        if self.batches_per_epoch:
            return records / self.batches_per_epoch
        return self._requested_size(records)

    def rate(self, records: int) -> float:
        """The probability that a record is in any one step."""
        if (rate := self.expected_batch_size(records) / records) * self.min_sep > 1 + 1e-12:
            raise AuditError(
                f"mechanism.min_sep: with its steps {self.min_sep} apart, a record cannot be in "
                f"{rate:.3g} of them. Use smaller batches, or fewer bands."
            )
        return rate

    def batches(self, block: Block) -> Iterator[Batch]:
        records, gap, shape = len(block.shared), self.min_sep, block.weights.shape[:2]
        chance, first_free = min_sep_law(self.rate(records), gap)
        own = block.private.choice(gap, shape, p=first_free)
        is_counted = isinstance(block.shared, Copies)
        # Identical records are only counted, by the step modulo the gap from which they are free.
        counts = block.public.multinomial(records, first_free)
        free = block.public.choice(gap, 0 if is_counted else records, p=first_free)
        waiting = 0
        for step in itertools.count():
            joined = (own <= step) & (block.private.random(shape) < chance)
            own[joined] = step + gap
            if is_counted:
                waiting += counts[step % gap]
                counts[step % gap] = count = block.public.binomial(waiting, chance)
                waiting -= count
                yield Batch.of_copies(count, joined)
            else:
                drawn = block.public.choice(records, block.public.binomial(records, chance), False)
                free[rows := drawn[free[drawn] <= step]] = step + gap
                yield Batch(rows, joined)

    def event(self, noise: Noise, steps: int, task: TaskInfo) -> Event:
        self._refuse_schedule(task)
        return self.event_among(task.records, noise, steps)

    def event_among(self, records: int, noise: Noise, steps: int) -> MinSepEvent:
        assert noise.matrix is not None
        if (bands := noise.matrix.bands) > self.min_sep:
            raise AuditError(
                f"mechanism.strategy: b-min-sep is accounted for at most min_sep = {self.min_sep} "
                f"bands, and this matrix has {bands}. Use bsr or bandmf, or a larger min_sep."
            )
        # Columns that are `bands` apart do not overlap, so their sum shows each of them.
        sums = noise.matrix.times(BallsInBinsSampling(bands).participation(steps))
        below, starts = np.arange(min(bands, steps))[:, None], np.arange(steps)
        diagonals = np.pad(sums, ((0, bands), (0, 0)))[starts + below, starts % bands]
        rate, digest = self.rate(records), _digest(diagonals)
        return MinSepEvent(
            noise.multiplier, steps, rate, self.min_sep, noise.strategy, digest, diagonals
        )

    def assumption(self, steps: int, task: TaskInfo) -> str:
        return (
            f"Every record is in {self.rate(task.records):.6g} of the steps on average, and no two "
            f"of its steps are fewer than {self.min_sep} apart. The canary's draws are secret and "
            "made anew in each run; the other records' draws are public and shared by all runs."
        )
