"""The base of the mechanisms that release one noisy sum for each batch."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from dpaudit.core.events import Event
from dpaudit.core.training import Block, TaskInfo
from dpaudit.mechanisms.base import Mechanism
from dpaudit.mechanisms.noise import Noise
from dpaudit.mechanisms.samplers import FixedSampling, PoissonSampling, Sampler, ShuffleSampling
from dpaudit.mechanisms.sampling import Batch
from dpaudit.mechanisms.separated import BallsInBinsSampling, MinSepSampling, RandomAllocation

_KINDS: tuple[type[Sampler], ...] = (
    FixedSampling,
    PoissonSampling,
    ShuffleSampling,
    BallsInBinsSampling,
    RandomAllocation,
    MinSepSampling,
)
SAMPLERS = {kind.name: kind for kind in _KINDS}


class BatchMechanism(Mechanism):
    """A mechanism whose batches and privacy event both come from its `sampler`."""

    alternatives: ClassVar[tuple[tuple[str, str], ...]] = (("batch_size", "sample_rate"),)

    sampling: Literal["fixed", "poisson", "shuffle"] = Field(
        "fixed", description="fixed | poisson | shuffle"
    )
    batch_size: int = Field(128, ge=1, description="records per step (poisson: on average)")
    sample_rate: float | None = Field(
        None, gt=0, le=1, description="the batch as a share of the records, in its place"
    )
    noise_multiplier: float = Field(17.0, ge=0, description="the noise's deviation, in clip norms")

    @property
    def sampler(self) -> Sampler:
        """The sampler that `sampling` names, made from its own keys."""
        kind = SAMPLERS[self.sampling]
        return kind(*(getattr(self, key) for key in kind.keys))

    @property
    def step_noise(self) -> Noise:
        """The noise on each step's sum."""
        return Noise(self.noise_multiplier, self.adjacency)

    def stated(self) -> dict[str, Any]:
        unused = {"batch_size", "sample_rate"} if getattr(self, "batches_per_epoch", 0) else set()
        return {key: value for key, value in super().stated().items() if key not in unused}

    def divisor(self, records: int) -> float:
        """What each step's noisy sum is divided by: the expected batch size."""
        return self.sampler.expected_batch_size(records)

    def batches(self, block: Block) -> Iterator[Batch]:
        return self.sampler.batches(block)

    def event(self, task: TaskInfo) -> Event:
        return self.sampler.event(self.step_noise, self.steps, task)

    def busiest_event(self, task: TaskInfo) -> Event | None:
        return self.sampler.busiest_event(self.step_noise, self.steps, task)

    def summed(self, task: TaskInfo) -> float:
        return self.divisor(task.records)

    def batch_rows(self, task: TaskInfo) -> int:
        return min(round(self.divisor(task.records)) + 1, super().batch_rows(task))

    def assumptions(self, task: TaskInfo) -> list[str]:
        return [self.sampler.assumption(self.steps, task)]
