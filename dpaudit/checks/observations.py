"""What a check notices besides its tests. None of it can make a verdict "violated"."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.checks.probes import pilots
from dpaudit.checks.probes.base import ProbeCall
from dpaudit.core.events import GaussianEvent
from dpaudit.execution.executor import Executor, Failure
from dpaudit.execution.resume import Arrays
from dpaudit.results.schema import Inspection
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Premise

SEEDED = (
    "Two runs gave the same noise: the generator is seeded inside the training code. Runs are "
    "then not independent, so only one of each probe was counted, and whoever knows the seed can "
    "subtract the noise. Seed outside the function, or not at all."
)
_POISSON = "The accountant assumes Poisson sampling, and no linear probe can see the difference."


def same_noise(first: Arrays, second: Arrays) -> bool:
    """Whether two pilot runs drew the same noise."""
    moved = first["noise"] != 0
    same = np.isclose(first["noise"][moved], second["noise"][moved], rtol=1e-4, atol=0)
    return bool(moved.any() and same.mean() > 0.9)


@dataclass(frozen=True)
class Sampling:
    """The batches that passed through the model in the pilot run."""

    batches: np.ndarray
    """Their sizes."""
    uses: np.ndarray
    """How often each of some records was in one."""
    records: int
    steps: int
    """The number of times that the weights changed between them."""

    @classmethod
    def of(cls, pilot: Arrays, records: int) -> "Sampling | None":
        """The pilot's batches, or None if no sampling was seen: code may mask its batches later."""
        batches, uses = pilot.get("batches", np.zeros(0)), pilot.get("uses", np.zeros(1))
        if not uses.any() or batches.min() >= records:
            return None
        return cls(batches, uses, records, int(pilot.get("steps", len(batches))))

    def run_for(self, claimed: ClaimSettings) -> GaussianEvent:
        """The run of Poisson DP-SGD with these batches that would just meet a claimed epsilon."""
        return claimed.run_with(*self._rate_and_steps(None))

    def shuffling(self, event: GaussianEvent | None) -> str | None:
        """A warning, if the batches look like those of a shuffle."""
        rate, steps = self._rate_and_steps(event)
        if rate >= 1 or (event and self.uses.min() >= steps):
            return None
        if self._uses_are_even(rate, steps):
            return f"Every record was used equally often, as when shuffling. {_POISSON}"
        sized = self.batches[0] > max(1, rate * self.records / 2) and len(self.batches) >= 10
        if sized and np.ptp(self.batches) == 0:
            return f"Every batch had {self.batches[0]} records, as when shuffling. {_POISSON}"
        return None

    def premises(self, event: GaussianEvent | None) -> list[Premise]:
        """Whether the sampling is Poisson, if the claim says so.

        Batches of one size may be the padded pieces of a Poisson batch, unless there is one for
        each step and its size is the mean.
        """
        if event is None or event.sample_rate == 1:
            return []
        rate, steps = self._rate_and_steps(event)
        one_each = len(self.batches) == steps and abs(self.batches[0] - rate * self.records) <= 1
        holds = not self.shuffling(event) or not (one_each or self._uses_are_even(rate, steps))
        seen = "varying batches" if holds else "shuffled or fixed-size batches"
        inspection = Inspection(name="sampling", claimed="Poisson", observed=seen, holds=holds)
        cause = (
            "The code shuffles or fixes the size of its batches, but the claim's accountant "
            "assumes Poisson sampling. Sample each record independently, or account for shuffling."
        )
        return [Premise(inspection, cause)]

    def _rate_and_steps(self, event: GaussianEvent | None) -> tuple[float, int]:
        if event is None:
            return min(1.0, float(self.uses.mean()) / self.steps), self.steps
        return event.sample_rate, event.steps

    def _uses_are_even(self, rate: float, steps: int) -> bool:
        """Whether all records are within one use of each other, as Poisson sampling never is."""
        low = math.floor(self.uses.mean())
        near = special.bdtr(min(low + 1, steps), steps, rate)
        if low:
            near -= special.bdtr(min(low - 1, steps), steps, rate)
        return bool(np.ptp(self.uses) <= 1 and near ** len(self.uses) < 1e-6)


def findings(executor: Executor, records: int, rate: float | None, seconds: float) -> list[str]:
    """The findings from inputs outside the claim. Code that refuses them, or hangs, has none."""

    def attempt(*calls: ProbeCall) -> list[Arrays | None]:
        done = dict(executor.map(calls, min(executor.timeout, 5 + 10 * seconds)))
        return [None if isinstance(done[call], Failure) else done[call] for call in calls]

    found = []
    infinite, normalising = attempt(
        ProbeCall(pilots.Infinite(), 0, records), ProbeCall(pilots.Normalising(), 0, records)
    )
    if infinite and not infinite["finite"]:
        found.append(
            "An infinite feature makes the weights NaN, which reveals its record for certain. "
            "Check that the inputs are finite before training."
        )
    if normalising and normalising["recorded"]:
        found.append(
            "The code accepts BatchNorm1d(affine=False), whose running statistics record the data "
            "without noise. This matters only if your model has such a layer."
        )
    if rate is None:  # The noise of other training is too irregular to compare from one run.
        return found
    for unit in dict.fromkeys((1, math.ceil(1 / rate))):
        two, three = attempt(
            ProbeCall(pilots.Pilot(), 2, 2 * unit), ProbeCall(pilots.Pilot(), 3, 3 * unit)
        )
        if two and three and (spreads := [two["noise"].std(), three["noise"].std()])[1] > 0:
            error = 1 / math.sqrt(len(two["noise"]))
            if abs(math.log(max(spreads[0], 1e-300) / spreads[1])) > 6 * error:
                found.append(
                    f"The noise in the weights is {spreads[0] / spreads[1]:.2f} times as wide with "
                    f"{2 * unit} records as with {3 * unit}, probably because the divisor depends "
                    "on the size of the data set. That is a leak under add/remove adjacency, "
                    "unless the size is public."
                )
            break
    return found
