"""The samplers. Each both draws the batches and accounts for them, so the two cannot disagree.

A sampler draws the shared records' batches from the block's public stream, so they are the same
in every run of an audit. Whatever the accountant averages over, it draws for each run.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from scipy import special

from dpaudit.core.errors import AuditError
from dpaudit.core.events import Event
from dpaudit.core.mixtures import Mixture
from dpaudit.core.training import Block, Copies, InsertionSchedule, TaskInfo
from dpaudit.mechanisms.noise import Noise
from dpaudit.mechanisms.optimizer import Sgd
from dpaudit.mechanisms.sampling import Batch, shuffled


class Sampler(Protocol):
    """A way to put records into batches, with its privacy analysis."""

    name: ClassVar[str]
    """Its value of `mechanism.sampling`."""
    keys: ClassVar[tuple[str, ...]]
    """The mechanism's settings that it is made from, in the order of its arguments."""
    allows_correlated_noise: ClassVar[bool] = False
    """Whether its event covers noise that has a strategy matrix."""

    @abstractmethod
    def expected_batch_size(self, records: int) -> float:
        """The nominal size of a batch. It never depends on which records were drawn."""

    @abstractmethod
    def batches(self, block: Block) -> Iterator[Batch]:
        """Each step's batch, without end."""

    @abstractmethod
    def event(self, noise: Noise, steps: int, task: TaskInfo) -> Event:
        """The audited record's privacy event. Raises if the sampler does not fit the task."""

    def busiest_event(self, noise: Noise, steps: int, task: TaskInfo) -> Event | None:
        """The most-used record's event, if records differ in their use."""
        return None

    def is_full_batch(self, task: TaskInfo) -> bool:
        """Whether every step has all the shared records, and the audited one."""
        return False

    def on_linear_loss(
        self, noise: Noise, steps: int, task: TaskInfo, optimizer: Sgd
    ) -> Mixture | None:
        """The final model's pair of laws under DP-SGD on linear losses, where it is known."""
        return None

    @abstractmethod
    def assumption(self, steps: int, task: TaskInfo) -> str:
        """What the report says about how the batches are drawn and accounted."""

    def _refuse_schedule(self, task: TaskInfo) -> None:
        if task.schedule != InsertionSchedule():
            raise AuditError(
                f"adversary.period: with {self.name!r} sampling the sampler decides when the "
                'canary is used. A schedule needs mechanism.sampling = "fixed".'
            )


@dataclass(frozen=True)
class SizedSampling(Sampler):
    """A sampler whose batches hold `batch_size` records, or else `sample_rate` of them all."""

    keys: ClassVar[tuple[str, ...]] = ("batch_size", "sample_rate")

    batch_size: int
    sample_rate: float | None = None

    def _requested_size(self, records: int) -> float:
        if self.sample_rate is not None:
            return self.sample_rate * records
        if self.batch_size > records:
            raise AuditError(
                f"mechanism.batch_size: {self.batch_size} is more than the {records} training "
                "records. For full batches, set mechanism.sample_rate = 1."
            )
        return self.batch_size


class _EpochSampling(SizedSampling):
    """A sampler that cuts each pass over the records into batches of one size."""

    def expected_batch_size(self, records: int) -> int:
        return max(1, round(self._requested_size(records)))

    def batches_per_epoch(self, records: int) -> int:
        return records // self.expected_batch_size(records)

    def epochs(self, steps: int, records: int) -> int:
        """How many passes `steps` batches begin, and so the most that one record is used."""
        return math.ceil(steps / self.batches_per_epoch(records))


class FixedSampling(_EpochSampling):
    """Public batches, reshuffled each pass, with the canary added on its schedule."""

    name: ClassVar = "fixed"

    def batches(self, block: Block) -> Iterator[Batch]:
        records = len(block.shared)
        size = self.expected_batch_size(records)
        order = np.empty(0, int)
        for step in itertools.count():
            joined = np.full(block.weights.shape[:2], block.schedule.joins(step))
            if isinstance(block.shared, Copies):
                yield Batch.of_copies(size, joined)
                continue
            start = step % (records // size) * size
            if start == 0:
                order = block.public.permutation(records)
            yield Batch(order[start : start + size], joined)

    def event(self, noise: Noise, steps: int, task: TaskInfo) -> Event:
        self.expected_batch_size(task.records)  # Raises if the records cannot fill a batch.
        return noise.composed(task.schedule.insertions(steps))

    def is_full_batch(self, task: TaskInfo) -> bool:
        return (
            self.expected_batch_size(task.records) == task.records
            and task.schedule == InsertionSchedule()
        )

    def busiest_event(self, noise: Noise, steps: int, task: TaskInfo) -> Event:
        uses = max(self.epochs(steps, task.records), task.schedule.insertions(steps))
        return noise.composed(uses)

    def assumption(self, steps: int, task: TaskInfo) -> str:
        return (
            "Batches are fixed and public. The canary is added on top of its batches, with no "
            "amplification by sampling, and the upper bound is that record's."
        )


class ShuffleSampling(_EpochSampling):
    """Each epoch is a shuffle, in which every run draws the canary's place anew."""

    name: ClassVar = "shuffle"

    def batches(self, block: Block) -> Iterator[Batch]:
        return shuffled(block, self.expected_batch_size(len(block.shared)))

    def event(self, noise: Noise, steps: int, task: TaskInfo) -> Event:
        epochs = self.epochs(steps, task.records)
        self._refuse_schedule(task)
        return noise.composed(epochs)

    def assumption(self, steps: int, task: TaskInfo) -> str:
        return (
            "Each epoch is a shuffle, in which the canary's place is secret and drawn anew in "
            "each run. It is accounted as one use per epoch, with no amplification."
        )


class PoissonSampling(SizedSampling):
    """Every record joins every step independently, with one probability."""

    name: ClassVar = "poisson"

    def expected_batch_size(self, records: int) -> float:
        return self._requested_size(records)

    def rate(self, records: int) -> float:
        """That probability."""
        return self.sample_rate or self.expected_batch_size(records) / records

    def batches(self, block: Block) -> Iterator[Batch]:
        records = len(block.shared)
        rate = self.rate(records)
        while True:
            count = block.public.binomial(records, rate)
            joined = block.private.random(block.weights.shape[:2]) < rate
            if isinstance(block.shared, Copies):
                yield Batch.of_copies(count, joined)
            else:
                yield Batch(block.public.choice(records, count, replace=False), joined)

    def event(self, noise: Noise, steps: int, task: TaskInfo) -> Event:
        rate = self.rate(task.records)
        self._refuse_schedule(task)
        return noise.composed(steps, rate)

    def is_full_batch(self, task: TaskInfo) -> bool:
        return self.rate(task.records) == 1

    def on_linear_loss(
        self, noise: Noise, steps: int, task: TaskInfo, optimizer: Sgd
    ) -> Mixture | None:
        """A mixture over the binomial number of uses, if all steps weigh the same."""
        rate = self.expected_batch_size(task.records) / task.records
        if rate == 1 or not optimizer.is_plain:
            return None
        reach = 12 * math.sqrt(steps * rate) + 12
        fewest = max(0, int(steps * rate - reach))
        most = min(steps, int(steps * rate + reach))
        uses = np.arange(fewest, most + 1)
        logs = uses * special.logit(rate) - special.betaln(uses + 1, steps - uses + 1)
        return Mixture(uses / (noise.multiplier * math.sqrt(steps)), special.softmax(logs))

    def assumption(self, steps: int, task: TaskInfo) -> str:
        return (
            f"Every record joins each step with probability {self.rate(task.records):.6g}. The "
            "canary's draws are secret and made anew in each run; the other records' draws are "
            "public and shared by all runs."
        )
