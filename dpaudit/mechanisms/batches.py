"""The settings and the privacy event shared by mechanisms that make one Gaussian sum per batch."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field

from dpaudit.core.errors import AuditError
from dpaudit.core.events import Event, GaussianEvent
from dpaudit.core.training import Block, Schedule, TaskInfo
from dpaudit.mechanisms import sampling
from dpaudit.mechanisms.base import Mechanism
from dpaudit.mechanisms.sampling import Batch

_ACCOUNTING = {
    "fixed": "Batches are fixed and public. The canary is added on top of its batches, with no "
    "amplification by sampling, and the upper bound is that record's.",
    "poisson": "Every record joins each step with probability {rate:.6g}. The canary's draws are "
    "secret and made anew in each run; the other records' draws are public and shared by all runs.",
    "shuffle": "Each epoch is a shuffle, in which the canary's place is secret and drawn anew in "
    "each run. It is accounted as one use per epoch, with no amplification.",
}


class BatchMechanism(Mechanism):
    alternatives: ClassVar[tuple[tuple[str, str], ...]] = (("batch_size", "sample_rate"),)

    sampling: Literal["fixed", "poisson", "shuffle"] = Field(
        "fixed", description="fixed | poisson | shuffle"
    )
    batch_size: int = Field(128, ge=1, description="records per step (poisson: on average)")
    sample_rate: float | None = Field(
        None, gt=0, le=1, description="the batch as a share of the records, in its place"
    )
    noise_multiplier: float = Field(17.0, ge=0, description="the noise's deviation, in clip norms")

    def divisor(self, records: int) -> float:
        """The nominal batch size. It never depends on which records were drawn."""
        if self.sample_rate is None:
            if self.batch_size > records:
                raise AuditError(
                    f"mechanism.batch_size: {self.batch_size} is more than the {records} training "
                    "records. For full batches, set mechanism.sample_rate = 1."
                )
            return self.batch_size
        size = self.sample_rate * records
        return size if self.sampling == "poisson" else max(1, round(size))

    def _rate(self, records: int) -> float:
        return self.sample_rate or self.divisor(records) / records

    def _epochs(self, records: int) -> int:
        return sampling.epochs(self.steps, records, int(self.divisor(records)))

    def batches(self, block: Block) -> Iterator[Batch]:
        records = len(block.shared)
        if self.sampling == "poisson":
            return sampling.poisson(block, self._rate(records))
        sampler = sampling.fixed if self.sampling == "fixed" else sampling.shuffled
        return sampler(block, int(self.divisor(records)))

    def event(self, facts: TaskInfo) -> Event:
        rate = self._rate(facts.records)
        if self.sampling == "fixed":
            return self._gaussian(facts.schedule.insertions(self.steps))
        if facts.schedule != Schedule():
            raise AuditError(
                f"adversary.period: with {self.sampling!r} sampling the sampler decides when the "
                'canary is used. A schedule needs mechanism.sampling = "fixed".'
            )
        if self.sampling == "shuffle":
            return self._gaussian(self._epochs(facts.records))
        return self._gaussian(self.steps, rate)

    def busiest_event(self, facts: TaskInfo) -> Event | None:
        if self.sampling != "fixed":
            return None
        return self._gaussian(
            max(self._epochs(facts.records), facts.schedule.insertions(self.steps))
        )

    def _gaussian(self, steps: int, rate: float = 1.0) -> GaussianEvent:
        return GaussianEvent(self.noise_multiplier, steps, rate, self.adjacency)

    def summed(self, facts: TaskInfo) -> float:
        return self.divisor(facts.records)

    def batch_rows(self, facts: TaskInfo) -> int:
        return min(round(self.divisor(facts.records)) + 1, super().batch_rows(facts))

    def assumptions(self, facts: TaskInfo) -> list[str]:
        return [_ACCOUNTING[self.sampling].format(rate=self._rate(facts.records))]
