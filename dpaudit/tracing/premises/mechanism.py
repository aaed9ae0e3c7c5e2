"""The mechanism that ran, as it was measured, beside the one that is claimed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dpaudit.accountants import schedules
from dpaudit.core.events import NoiseSchedule
from dpaudit.core.rounding import down, up
from dpaudit.results.schema import Inspection
from dpaudit.tracing.ledger import ALL, NoisedStep, Segment
from dpaudit.tracing.pairs import Runs
from dpaudit.tracing.premises import spending
from dpaudit.tracing.premises.faults import Fault
from dpaudit.tracing.premises.shifts import Shifts
from dpaudit.tracing.premises.spending import Measured, Spending
from dpaudit.verdicts.claim import ClaimSettings

_SAME = 2e-4  # A measured noise this near a claimed one is that one, less rounding.


@dataclass(frozen=True)
class MeasuredMechanism:
    runs: Runs
    shifts: Shifts
    claimed: ClaimSettings

    @cached_property
    def steps(self) -> list[NoisedStep]:
        """The watched steps, and the empty ones, in which nothing was added to the noise."""
        steps, amplified = self.runs.watch.steps, [s for s in self.shifts.found if s.gain > 1]
        if amplified and all(shift.size for shift in amplified):  # The one record was in each.
            steps = [replace(step, rate=1.0) if step.key[0] == ALL else step for step in steps]
        keys, like = {step.key for step in steps}, {step.key[0]: step for step in steps}
        empty = [key for key in self.runs.watch.empty_draws if key[0] in like and key not in keys]
        return steps + [replace(like[key[0]], key=key, size=0, claim=None) for key in empty]

    @property
    def engines(self) -> list[int]:
        """The accountants that the script told of any step."""
        return [index for index, one in enumerate(self.runs.watch.engines) if one.history]

    @property
    def is_claimed(self) -> bool:
        return self.claimed.claim is not None or bool(self.runs.watch.engines)

    def stated(self, step: NoisedStep) -> tuple[float, float] | None:
        """The noise multiplier and the rate that are claimed for a step."""
        if self.claimed.noise_multiplier is not None and self.claimed.sample_rate is not None:
            return self.claimed.noise_multiplier, self.claimed.sample_rate
        return step.claim[1:] if step.claim else None

    @property
    def stated_steps(self) -> int:
        if self.claimed.event:
            return self.claimed.event.steps
        return sum(steps for one in self.runs.watch.engines for *_, steps in one.history)

    @cached_property
    def stated_schedule(self) -> NoiseSchedule:
        """The user's steps, or else those that the engines accounted for."""
        if self.claimed.event:
            return (self.claimed.event,)
        told: list[Segment] = [(*c[1:], 1) for one in self.whole.steps if (c := one.step.claim)]
        if len(self.engines) == 1 or not told:
            told = [part for engine in self.runs.watch.engines for part in engine.history]
        return schedules.merged([*self.whole.earlier, *told])

    @cached_property
    def measured(self) -> list[Measured]:
        largest, proved = (self.shifts.of_steps(self.steps, one) for one in (False, True))
        found = []
        for step, shift, real in zip(self.steps, largest, proved, strict=True):
            least = float(down(1 / shift, 5)) if shift else math.inf
            for claim in (step.claim and step.claim[1:], self.stated(step)):
                if claim and abs(least - claim[0]) <= _SAME * claim[0]:
                    least = claim[0]
            real = real if step.size else 0  # An empty batch may have been skipped.
            most = float(up((1 + self.shifts.tolerance) / real, 4)) if real else math.inf
            found.append(Measured(step, least, most))
        return found

    def spent(self, steps: Sequence[Measured], engines: Sequence[int]) -> Spending:
        """A later engine's loaded history is taken to repeat the steps of the ones before it."""
        watch = self.runs.watch
        earlier = watch.engines[min(engines)].earlier if engines else []
        census = self.runs.reference or watch
        found = spending.costliest(steps, watch, census, earlier, self.claimed.delta)
        if not (self.shifts.ignores_records or found.shares_a_sum):
            return found
        least = 1 if watch.copies[1] > 1 else found.records[0]
        return replace(found, is_certain=False, records=(least, found.records[1]))

    @cached_property
    def whole(self) -> Spending:
        return self.spent(self.measured, self.engines)

    @property
    def has_no_spare_noise(self) -> bool:
        """Whether real records show that no extra noise makes up for larger or further batches."""
        stated = ((one.most, self.stated(one.step)) for one in self.measured)
        return any(claim and most <= 1.05 * claim[0] for most, claim in stated)

    @property
    def rates(self) -> list[float]:
        """The steps' sampling rates, or else their batches' shares of the records."""
        tables, steps = self.runs.watch.tables, (step for step in self.steps if step.tables)
        return [step.rate or step.size / max(1, tables[step.tables[0]].size) for step in steps]

    def inspections(self, faults: Sequence[Fault]) -> Iterator[Inspection]:
        """Its parameters, as claimed and as observed."""
        is_poisson = not self.whole.irregular
        stated = [one for one in map(self.stated, self.steps) if one]
        rows = {
            "noise multiplier": (
                _span([noise for noise, _ in stated]),
                _span([one.least for one in self.measured]),
                ("noise", "sensitivity"),
            ),
            "sampling": (
                "Poisson" if stated else "-",
                "Poisson" if is_poisson else "balls-in-bins" if self.whole.bins else "other",
                ("sampling",),
            ),
            "sampling rate": (
                _span([rate for _, rate in stated]),
                _span(self.rates),
                ("sampling",) * is_poisson,
            ),
            "steps": (
                self.stated_steps or "-",
                len(self.whole.steps if self.claimed.event else self.steps),
                ("steps",),
            ),
        }
        for name, (claimed, observed, premises) in rows.items():
            # A premise can fail in another way, while this number is as claimed.
            is_number = isinstance(claimed, float) and isinstance(observed, float)
            is_same = f"{claimed:.4g}" == f"{observed:.4g}" if is_number else claimed == observed
            holds = is_same or not any(fault.premise in premises for fault in faults)
            yield Inspection(name=name, claimed=claimed, observed=observed, holds=holds)


def _span(values: Sequence[float]) -> float | str:
    """The one value, or the range of several in words."""
    if not values:
        return "-"
    low, high = min(values), max(values)
    return low if low == high else f"{low:.4g} to {high:.4g}"
