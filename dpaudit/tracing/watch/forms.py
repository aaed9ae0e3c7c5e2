"""Noise and sums as linear forms, so that a release can be followed through linear operations.

A form says that entry j of a stretch of memory is a public value, plus multiples of entries of
Gaussian draws, plus multiples of entries of sums of data. Each of those is named with its offset.
"""

import bisect
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

_CANCELLED = 1e-9
_START = operator.itemgetter(0)


@dataclass(eq=False)
class Draw:
    """One tensor of standard Gaussian numbers."""

    site: object
    line: str
    state: int
    """A digest of its generator's state."""
    seed: int | None = None
    is_early: bool = False
    """Whether it was made before any data were read, as starting weights are."""
    protects: bool = False
    is_seen: bool = False
    """Whether something other than a linear operation read it, apart from any sum."""
    releases: list[tuple[int, int, "Form"]] = field(default_factory=list)
    """The ranges of its entries that were released, in order, each with that release's form."""
    longest: int = 0

    def release(self, start: int, stop: int, form: "Form") -> None:
        bisect.insort(self.releases, (start, stop, form), key=_START)
        self.longest = max(self.longest, stop - start)

    def released(self, start: int, stop: int) -> list[tuple[int, int, "Form"]]:
        """Those that overlap a range."""
        first, last = (
            bisect.bisect_left(self.releases, end, key=_START)
            for end in (start - self.longest, stop)
        )
        return [one for one in self.releases[first:last] if start < one[1]]


@dataclass(frozen=True)
class Form:
    noise: dict[tuple[Draw, int, Any], float]
    """By draw, offset, and the order in which its entries are taken if that is not their own."""
    sums: dict[tuple[Any, int, int], float] = field(default_factory=dict)
    """By sum, offset, and the number of additions that the sum has had."""
    is_bare: bool = True
    """Whether its public value is zero."""
    is_uneven: bool = False
    """Whether its entries were scaled unequally, so that the multiples are the least."""

    @property
    def deviation(self) -> float:
        return math.hypot(*self.noise.values())

    def shifted(self, by: int) -> "Form":
        if not by:
            return self
        noise = {(draw, at + by, order): c for (draw, at, order), c in self.noise.items()}
        sums = {(one, at + by, version): c for (one, at, version), c in self.sums.items()}
        return Form(noise, sums, self.is_bare, self.is_uneven)

    def times(self, factor: float) -> "Form":
        return self if factor == 1 else NOTHING.plus(self, factor)

    def plus(self, other: "Form", factor: float = 1.0) -> "Form":
        return Form(
            _added(dict(self.noise), other.noise, factor),
            _added(dict(self.sums), other.sums, factor),
            self.is_bare and other.is_bare,
            self.is_uneven or other.is_uneven,
        )

    def reordered(self, order: Any) -> "Form":
        return replace(self, noise={(d, at, (o, order)): c for (d, at, o), c in self.noise.items()})

    def without(self, other: "Form") -> "Form":
        """What this adds to a knowledge of `other`: its noise is independent of the other's."""
        shared = sum(c * other.noise.get(key, 0.0) for key, c in self.noise.items())
        return self.plus(other, -shared / other.deviation**2)


NOTHING = Form({})


def _added(total: dict[Any, float], second: dict[Any, float], factor: float) -> dict[Any, float]:
    """Add to `total` in place."""
    for key, value in second.items():
        total[key] = total.get(key, 0.0) + factor * value
        if abs(total[key]) <= _CANCELLED * abs(factor * value):
            del total[key]
    return total


class Span(NamedTuple):
    start: int
    stop: int
    form: Form

    def cut(self, start: int, stop: int) -> "Span":
        return Span(start, stop, self.form.shifted(start - self.start))

    def moved(self, by: int) -> "Span":
        return Span(self.start + by, self.stop + by, self.form)

    @property
    def length(self) -> int:
        return self.stop - self.start


def within(spans: Sequence[Span], start: int, stop: int) -> list[Span]:
    return [
        span.cut(max(start, span.start), min(stop, span.stop))
        for span in spans
        if span.start < stop and start < span.stop
    ]


def outside(spans: Sequence[Span], start: int, stop: int) -> list[Span]:
    return within(spans, 0, start) + within(spans, stop, 1 << 62)


def summed(first: Sequence[Span], second: Sequence[Span]) -> list[Span]:
    """The sum of two tensors of one length, each of which its spans cover."""
    return [
        Span(a.start, a.stop, a.form.plus(b.form))
        for b in second
        for a in within(first, b.start, b.stop)
        for b in [b.cut(a.start, a.stop)]
    ]


def mixed(spans: Sequence[Span], width: int, factors: Sequence[float]) -> list[Span]:
    """The sum of a tensor's rows, which have `width` entries and one factor each."""
    ends = sorted({0, width, *(span.start % width for span in spans)})
    starts, found = [span.start for span in spans], []
    for start, stop in itertools.pairwise(ends):
        places = ((row * width + start, factor) for row, factor in enumerate(factors) if factor)
        cuts = ((spans[bisect.bisect(starts, at) - 1], at, factor) for at, factor in places)
        parts = [(span.form.shifted(at - span.start), factor) for span, at, factor in cuts]
        total = Form({}, {}, all(f.is_bare for f, _ in parts), any(f.is_uneven for f, _ in parts))
        for form, factor in parts:
            _added(total.noise, form.noise, factor)
            _added(total.sums, form.sums, factor)
        found.append(Span(start, stop, total))
    return found


def scaled(spans: Sequence[Span], factor: float) -> list[Span]:
    return [Span(span.start, span.stop, span.form.times(factor)) for span in spans]


def earlier(span: Span) -> list[Form]:
    """The releases that used any of its noise, once `pieces` has cut it at their ends."""
    found = {}
    for draw, at, _ in span.form.noise:
        for start, _, form in draw.released(at, at + 1):
            found[id(form), at - start] = form
    return [form.shifted(by) for (_, by), form in found.items()]


def pieces(span: Span) -> Iterator[Span]:
    """The span less every release that it holds whole, as those are public."""
    ends = {
        span.start + end - at
        for draw, at, _ in span.form.noise
        for release in draw.released(at, at + span.length)
        for end in release[:2]
    }
    if not ends:
        yield span
        return
    ends = {span.start, span.stop, *(end for end in ends if span.start < end < span.stop)}
    for start, stop in itertools.pairwise(sorted(ends)):
        piece = span.cut(start, stop)
        form = piece.form
        for release in earlier(piece):
            if form.sums.keys().isdisjoint(release.sums):
                continue
            rest = form.without(release)
            if not (rest.noise.keys() & release.noise or rest.sums.keys() & release.sums):
                form = replace(rest, is_bare=False)
        yield Span(start, stop, form)


def overlaps_itself(span: Span) -> bool:
    """Whether two of its entries share an entry of a draw."""
    places = sorted((id(draw), at) for draw, at, _ in span.form.noise)
    pairs = itertools.pairwise(places)
    return any(a[0] == b[0] and b[1] - a[1] < span.length for a, b in pairs)
