"""How far one record moves each step's sums, in units of their noise."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dpaudit.tracing.ledger import ALL, NoisedStep
from dpaudit.tracing.pairs import PairedRun
from dpaudit.tracing.premises.faults import Fault, at, crashed

UNMOVED = 0.01
"""A shift under this part of the largest is put down to a device that does not repeat exactly."""
_LEAST_TOLERANCE, _MOST_TOLERANCE = 0.002, 0.1
_LOOP = "Take the users from the marked data, and not from a fixed range."


@dataclass(frozen=True)
class Shift:
    """One step with and without one record."""

    step: NoisedStep
    squares: np.ndarray
    gain: float
    pair: PairedRun
    as_means: Sequence[float] = ()
    whole: float = 0.0
    """The length of the sum, in the same units."""

    @property
    def size(self) -> float:
        return math.sqrt(self.squares.sum())

    @property
    def length(self) -> float:
        """In the units of the sum itself."""
        return math.sqrt(self.squares @ np.square(self.step.deviations))

    @property
    def is_real(self) -> bool:
        """Whether a real record gave it, with all else held."""
        return (
            self.gain == 1 and self.pair.is_coupled and not (self.step.uneven or _stray(self.pair))
        )


@dataclass(frozen=True)
class Shifts:
    pairs: Sequence[PairedRun]
    swapped: PairedRun | None = None

    @cached_property
    def found(self) -> list[Shift]:
        """If the sums are means over a fixed number, a record's shift is its share of the mean."""
        found = self._left_out

        def at_top(shifts: list[Shift]) -> int:
            sizes = np.array([shift.size for shift in shifts])
            return int(np.sum(sizes > sizes.max(initial=0) * (1 - 1e-3)))

        for reading in (0, 1):
            means = [
                replace(s, squares=np.array(s.as_means[reading : reading + 1]))
                for s in found
                if s.as_means and math.isfinite(s.as_means[reading]) and len(s.squares) == 1
            ]
            if at_top(means) >= max(3, len(found) / 3, at_top(found) + 1):
                return means
        return found or self._halved

    @cached_property
    def _halved(self) -> list[Shift]:
        """Other records in a user's place move a sum by at most twice what that user can."""
        pair = self.swapped
        return [
            Shift(ours, np.array(theirs.squares) / 4, pair.spec.roles[ours.key].gain, pair)
            for ours, theirs in (pair.compared if pair and pair.is_same else ())
            if pair
        ]

    @cached_property
    def _left_out(self) -> list[Shift]:
        found = []
        for pair in (pair for pair in self.pairs if pair.is_comparable):
            roles = pair.spec.roles
            for ours, theirs in pair.compared:
                touched = [k for k in ours.batches if k in roles and roles[k].place is not None]
                if touched == [ours.key] and theirs.is_apart:
                    squares, gain = np.array(theirs.squares), roles[ours.key].gain
                    found.append(
                        Shift(
                            ours, squares, gain, pair, theirs.as_means, math.sqrt(theirs.own_square)
                        )
                    )
        return found

    @cached_property
    def finite(self) -> list[Shift]:
        return [shift for shift in self.found if math.isfinite(shift.size)]

    @cached_property
    def tolerance(self) -> float:
        """How much rounding can lengthen one shift, from the float type and the batch size."""
        rounding = max((pair.reference.rounding for pair in self.pairs), default=0)
        size = max((shift.step.size for shift in self.found), default=1)
        real = [shift for shift in self.finite if shift.gain == 1 and shift.size]
        terms = max(s.whole for s in real) / max(s.size for s in real) if real else 0
        spread = 0.7 * rounding * max(math.sqrt(size), terms)  # Records may all point one way.
        if any(not pair.reference.has_backward for pair in self.pairs):
            spread = max(spread, 0.005)  # A difference of two losses has few exact digits.
        return min(_MOST_TOLERANCE, max(_LEAST_TOLERANCE, spread))

    def typical(self, values: Sequence[float]) -> tuple[float, float]:
        """The largest of some shifts less its rounding, and how much of that may be left.

        Rounding scatters clipped records around the clip norm, so their median is more exact.
        """
        top = max(values, default=0.0)
        near = [value for value in values if value * (1 + self.tolerance) ** 2 >= top]
        if len(near) < 5 or (middle := float(np.median(near))) * (1 + self.tolerance) < top:
            return top, self.tolerance
        return middle, max(_LEAST_TOLERANCE, self.tolerance / 4)

    @cached_property
    def proofs(self) -> list[Shift]:
        """The shifts that a real record gave, with all else held.

        One record fewer can move a fixed batch's mean by twice its share, and never levels off.
        """
        is_sampled = any(shift.step.is_sampled for shift in self.finite) or not self.is_bounded
        found = [s for s in self.finite if s.is_real and (s.step.is_sampled or not is_sampled)]
        return found + [s for s in self._halved if s.is_real and math.isfinite(s.size)]

    def _levels_off(self, values: Sequence[float], is_exact: bool = False) -> bool:
        """Whether several of the values are the largest, which shows a bound.

        With no record amplified, they must be too near each other for chance.
        """
        is_exact |= not any(pair.reference.is_amplified for pair in self.pairs)
        top, band = max(values, default=0), 2e-5 if is_exact else min(2 * self.tolerance, 0.05)
        count = sum(value >= top * (1 - band) for value in values)
        return top > 0 and count >= (2 if len(values) < 20 else 3)

    @cached_property
    def is_bounded(self) -> bool:
        """Whether the shifts stop growing: as they are, or for a fixed clip norm or multiplier."""
        shifts = [shift for shift in self.finite if shift.pair is not self.swapped]
        by_level: dict[tuple[float, ...], list[float]] = {}
        for shift in shifts:
            by_level.setdefault(tuple(shift.step.deviations), []).append(shift.size)
        amplified = [shift for shift in shifts if shift.gain > 1]
        ways = [[s.size for s in shifts], [s.length for s in shifts], [s.size for s in amplified]]
        ways.append([s.size * s.step.claim[1] for s in shifts if s.step.claim])
        levels = [sizes for sizes in by_level.values() if len(sizes) >= 7]
        return any(map(self._levels_off, ways)) or bool(
            levels and all(map(self._levels_off, levels))
        )

    @property
    def needs_more_gain(self) -> bool:
        """Whether the largest gain still lengthened the shifts, which stay short."""
        gains = sorted({shift.gain for shift in self.finite if shift.gain > 1})
        if self.is_bounded or len(gains) < 2:
            return False
        low, high = (max(s.size for s in self.finite if s.gain == gain) for gain in gains[-2:])
        return high > 1.1 * low and low < 10

    def is_usual(self, shift: Shift) -> bool:
        """Whether nearly every amplified record gives this shift, as under plain clipping."""
        on_features = shift.pair.spec.gain_on == "features"  # That leaves some records unclipped.
        amplified = (shift for shift in self.finite if shift.gain > 1 or on_features)
        sizes = np.array([s.size * (s.step.claim[1] if s.step.claim else 1) for s in amplified])
        sizes = sizes[sizes > 0.1 * sizes.max(initial=0)]  # Some records have no gradient.
        if not (self.is_bounded and len(sizes)):
            return False
        size = shift.size * (shift.step.claim[1] if shift.step.claim else 1)
        return bool(
            np.mean(abs(sizes / size - 1) <= 2 * self.tolerance) > (0.4 if on_features else 0.75)
        )

    @property
    def clips_before_backward(self) -> bool:
        """Whether real records are clipped, by norms that an amplified backward pass escapes."""
        real = [shift.size for shift in self.finite if shift.gain == 1]
        return self._is_amplified and self._levels_off(real, True)

    @property
    def ignores_records(self) -> bool:
        """Whether many sampled records move nothing, as if each step were for only some of them."""
        return sum(shift.size < 1e-6 for shift in self.finite) > len(self.finite) / 5

    @property
    def _is_amplified(self) -> bool:
        real = max((shift.size for shift in self.finite if shift.gain == 1), default=math.inf)
        return any(shift.size > 10 * real for shift in self.finite)

    @property
    def grows(self) -> bool:
        return self._is_amplified and not self.is_bounded

    @cached_property
    def spread(self) -> float:
        """The factor by which a record could exceed the shifts seen, where noise differs by tensor.

        Releases add their own largest shifts in quadrature, unless one clip bounds them together.
        If that clip is on the sums as they are, a record can go where the noise is least.
        """
        width = max((len(shift.squares) for shift in self.finite), default=0)
        shifts = [shift for shift in self.finite if len(shift.squares) == width and shift.size]
        amplified = [shift for shift in shifts if shift.gain > 1] or shifts
        if width < 2 or not shifts:
            return 1.0
        each = np.max([shift.squares for shift in shifts], axis=0)
        loud = np.max([shift.squares for shift in amplified], axis=0) > 1e-6 * each.sum()
        joint = each[loud].sum()
        if self._levels_off([math.sqrt(s.squares[loud].sum()) for s in amplified]):
            joint = max(shift.squares[loud].sum() for shift in shifts)
        lengths, sizes = (np.array([getattr(s, k) for s in amplified]) for k in ("length", "size"))
        varies = np.ptp(sizes) / sizes.max()
        if varies > self.tolerance and np.ptp(lengths) / lengths.max() < 0.1 * varies:
            joint = max(s.length / min(np.array(s.step.deviations)[loud]) for s in shifts) ** 2
        return max(1.0, math.sqrt(joint + each[~loud].sum()) / max(s.size for s in shifts))

    def of_steps(self, steps: Sequence[NoisedStep], proved: bool = False) -> np.ndarray:
        """The largest shift for each of a run's steps: of any record, or as real ones prove it."""
        shifts = self.proofs if proved else self.finite
        if not shifts or not steps:
            return np.zeros(len(steps))
        places = {step.key: place for place, step in enumerate(steps)}
        claims = [step.claim[1] if step.claim else math.nan for step in steps]
        by_level: dict[tuple[float, ...], list[Shift]] = {}
        for shift in shifts:
            level = steps[places[shift.step.key]] if shift.step.key in places else shift.step
            by_level.setdefault(tuple(level.deviations), []).append(shift)
        if len(by_level) > 1 and np.all(np.array(claims) > 0) and not proved:
            ratio = max(s.size * claims[places.get(s.step.key, 0)] for s in shifts)
            return self.spread * ratio / np.array(claims)
        largest = {level: max(shift.size for shift in some) for level, some in by_level.items()}
        sizes = np.array([largest.get(tuple(step.deviations), 0.0) for step in steps])
        if proved:
            return sizes
        full = {k for k, some in by_level.items() if any(shift.gain > 1 for shift in some)}
        known = [i for i, step in enumerate(steps) if tuple(step.deviations) in (full or largest)]
        top = max(largest.values()) * (1 - 2 * self.tolerance)
        has_one_clip = self._levels_off([shift.length for shift in shifts])
        has_one_clip &= sum(size >= top for size in largest.values()) < 3  # Or one multiplier.
        for place in sorted(set(range(len(steps))) - set(known)) if known else ():
            after = min(int(np.searchsorted(known, place)), len(known) - 1)
            for near in (known[after], known[max(0, after - 1)]):
                ratio = min(steps[near].deviations) / min(steps[place].deviations, default=math.inf)
                sizes[place] = max(sizes[place], sizes[near] * (ratio if has_one_clip else 1))
        return self.spread * (sizes if known else np.full(len(steps), max(largest.values())))

    def faults(self) -> Iterator[Fault]:
        """What keeps the shifts from being a measurement."""
        for pair in self.pairs:
            if pair.other.failure:
                fault = crashed("sensitivity", pair, f"without one {pair.reference.unit}")
                yield replace(fault, cause=f"{fault.cause} {_LOOP}") if self.swapped else fault
            elif pair.is_comparable:
                yield from self._of_other_steps(pair)
        line = at(next((shift.step.line for shift in self.found), ""))
        if len(self.finite) < len(self.found):
            words = "is not a number, so the sensitivity is unknown"
            yield Fault("sensitivity", f"What one record adds to the sum{line} {words}.")
        elif not any(shift.size for shift in self.finite):
            words = (
                "Leaving a record out of the sampler's draw moved no sum that could be compared."
            )
            yield Fault("sensitivity", f"{words} Draw each batch with Poisson sampling.")
        elif not self.is_bounded:
            yield Fault(
                "sensitivity",
                f"No bound was found on what one record adds to the sum{line}: it "
                f"{'grows with' if self.grows else 'does not level off with'} the record's loss. "
                "Clip each record's own gradient before the sum.",
            )

    def of_outlier(self, pair: PairedRun | None) -> Iterator[Fault]:
        """A record that becomes an outlier may move its sum by twice what any record does."""
        if pair is None or not self.is_bounded or not pair.compared or pair.compared[0][0].pooled:
            return
        (ours, theirs), most = pair.compared[0], self.spread * max(s.size for s in self.finite)
        if theirs.draws == ours.draws and theirs.shift > 2 * most * (1 + 10 * self.tolerance):
            yield Fault(
                "sensitivity",
                f"A record with huge features moves the sum{at(ours.line)} by "
                f"{theirs.shift / most:.3g} times what others do: it escapes the clip, or changes "
                "what its batch-mates add. Let no record's gradient depend on another record.",
            )

    def of_halves(self, pairs: Sequence[PairedRun]) -> Iterator[Fault]:
        """If each record adds its own term, two changes to the data move the sum independently."""
        steps = [pair.compared[0][1] for pair in pairs if pair.compared]
        if len(steps) < 3 or not self.finite:
            return
        whole, *halves = (step.projection for step in steps)
        rounding = self.tolerance * (steps[0].shift + max(s.size for s in self.finite))
        if abs(whole - sum(halves)) > rounding:
            yield Fault(
                "sensitivity",
                f"What a record adds to the sum{at(steps[0].line)} depends on the other records, "
                "so one record may move it by more than was seen. Let each add its own term.",
            )

    def _of_other_steps(self, pair: PairedRun) -> Iterator[Fault]:
        if (step := _stray(pair)) is None:
            return
        moved = f"A record moves the sum{at(step.line)} in a step that did not sample it"
        if step.unnoised:
            words = f"through weights that learn without noise{at(step.unnoised)}"
            remedy = "Train them with the private optimizer too."
            yield Fault("other-updates", f"{moved}, {words}. {remedy}", pair.is_coupled, pair)
        else:
            remedy = "Keep nothing of a batch for a later step: no gradient, sum or statistic."
            is_proved = pair.is_coupled and len(step.batches) > 1
            yield Fault("sampling", f"{moved}. {remedy}", is_proved, pair)


@functools.lru_cache(maxsize=4)
def _stray(pair: PairedRun) -> NoisedStep | None:
    """A step that moved though its batch was left whole."""
    roles = pair.spec.roles
    real = [b.shift for a, b in pair.compared if roles[a.key].gain == 1 and math.isfinite(b.shift)]
    least = UNMOVED * float(np.median(real)) if real else 0.0
    if not pair.reference.on_accelerator and pair.reference.rounding < 1e-6:
        least = min(least, 1e-4)
    whole = ((a, b) for a, b in pair.compared if roles[a.key].place is None and a.key[0] != ALL)
    return next((ours for ours, theirs in whole if theirs.shift > max(least, 1e-6)), None)
