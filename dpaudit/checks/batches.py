"""The batches that a training function was seen to use, against the claim's.

Code may mask a batch after the model has seen it, so none of this can make a verdict "violated".
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.core.events import GaussianEvent
from dpaudit.estimators import batch_sizes
from dpaudit.execution.resume import Arrays
from dpaudit.verdicts import premises
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Premise

_CHANCE = 1e-6  # Below this, an observation is not put down to chance.
_POISSON = "The accountant assumes Poisson sampling, and no linear probe can see the difference."
_SETTLING = 3  # The first steps, whose lengths grow under momentum.


@dataclass(frozen=True)
class Sampling:
    """The steps of the first watched run."""

    sizes: np.ndarray
    """Their numbers of records."""
    uses: np.ndarray
    """How often each of some records was in one."""
    records: int
    padded: bool
    """Whether every batch had a multiple of some size."""
    moves: Sequence[np.ndarray]
    """In each watched run, the squared distance that idle weights moved before each step."""
    first_order: bool

    @classmethod
    def of(cls, runs: Sequence[Arrays], records: int, first_order: bool) -> "Sampling | None":
        """None if no sampling was seen, as in code that masks full batches."""
        if not runs or not runs[0]["uses"].any() or runs[0]["sizes"].min() >= records:
            return None
        first, moves = runs[0], [run["moves"] for run in runs]
        return cls(
            first["sizes"], first["uses"], records, int(first["granule"]) > 1, moves, first_order
        )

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
        sized = self.sizes[0] > max(1, rate * self.records / 2) and len(self.sizes) >= 10
        if sized and np.ptp(self.sizes) == 0:
            return f"Every batch had {self.sizes[0]} records, as when shuffling. {_POISSON}"
        return None

    def premises(self, event: GaussianEvent | None) -> Iterator[Premise]:
        if event is None:
            return
        if self.first_order:  # A zeroth-order step's pieces cannot be told from steps.
            yield self._steps(event)
        if event.sample_rate < 1:
            yield from (self._law(event), self._rate(event))

    def _steps(self, event: GaussianEvent) -> Premise:
        seen, cause = len(self.sizes), None
        if seen > event.steps + 1:
            cause = (
                f"The code takes gradients of private batches in {seen:,} steps, which is "
                f"{seen / event.steps:.1f} times the claimed {event.steps:,}. If it trains several "
                "models and returns one, all of them count."
            )
        return premises.inspected("steps", event.steps, seen, cause)

    def _law(self, event: GaussianEvent) -> Premise:
        """Batches of one size may be padded, unless each step has one and its size is the mean."""
        rate, steps = event.sample_rate, event.steps
        one_each = len(self.sizes) == steps and abs(self.sizes[0] - rate * self.records) <= 1
        if self.shuffling(event) and (one_each or self._uses_are_even(rate, steps)):
            cause = (
                "The code shuffles or fixes the size of its batches, but the claim's accountant "
                "assumes Poisson sampling. Sample each record independently, or account for "
                "shuffling."
            )
            return premises.failed("sampling", "Poisson", "shuffled or fixed-size", cause)
        if self._lacks_empty_batches(event):
            cause = (
                "The code skips empty batches, or draws them again, but the claim's accountant "
                "assumes that they get their noise like any other."
            )
            return premises.failed("sampling", "Poisson", "no empty batches", cause)
        return premises.held("sampling", "Poisson", "varying batches")

    def _lacks_empty_batches(self, event: GaussianEvent) -> bool:
        """Code need not show an empty batch to the model, but its noise lengthens the next move."""
        filled = 1 - (1 - event.sample_rate) ** self.records
        if self.padded or not self.sizes.all():
            return False
        if len(self.sizes) == event.steps and filled**event.steps < _CHANCE:
            return True
        settled = [moves[1 + _SETTLING :] for moves in self.moves]
        if not self.first_order or not all((moves > 0).all() for moves in settled):
            return False
        even = not any((moves[1:] > 1.5 * moves[:-1]).any() for moves in settled)
        return even and max(filled, 0.6) ** sum(map(len, settled)) < _CHANCE

    def _rate(self, event: GaussianEvent) -> Premise:
        steps = max(event.steps, len(self.sizes)) if self.first_order else event.steps
        total, trials, cause = int(self.sizes.sum()), steps * self.records, None
        is_over = batch_sizes.upper_tail(min(total, trials), trials, event.sample_rate) < _CHANCE
        if is_over and not self.padded and not self._lacks_empty_batches(event):
            cause = (
                f"The code uses each record {total / trials / event.sample_rate:.2f} times as "
                "often as the claimed sampling rate and steps allow."
            )
        observed = "padded batches" if self.padded and is_over else round(total / trials, 6)
        return premises.inspected("sampling rate", event.sample_rate, observed, cause)

    def _rate_and_steps(self, event: GaussianEvent | None) -> tuple[float, int]:
        if event is None:
            return min(1.0, float(self.sizes.mean()) / self.records), len(self.sizes)
        return event.sample_rate, event.steps

    def _uses_are_even(self, rate: float, steps: int) -> bool:
        """Whether all records are within one use of each other, as Poisson sampling never is."""
        low = math.floor(self.uses.mean())
        near = special.bdtr(min(low + 1, steps), steps, rate)
        if low:
            near -= special.bdtr(min(low - 1, steps), steps, rate)
        return bool(np.ptp(self.uses) <= 1 and near ** len(self.uses) < _CHANCE)
