"""The pairs of neighbouring data sets that the search tries, the likeliest to leak first."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dpaudit.blackbox.searched.columns import Column

Row = tuple[str, ...]
ORDINARY = 100
"""The size of a data set that is not tiny."""
_MOST_GROUPS, _LONGEST_CHAIN, _COPIES, _COMBINATIONS = 16, 128, 60, 150
_MOST_REMOVED = 200
_ROUND_SIZES = (199, 249, 255, 499, 511, 999, 1023)  # One short of each.


@dataclass(frozen=True)
class Pair:
    first: str
    """The source of a data set."""
    second: str
    description: str
    """In words that hold no value from the data."""
    is_outside: bool = False
    """Whether it has a value that the user's own data give no reason to expect."""
    made_of: tuple["_Base", "_Change"] | None = None
    marks: tuple[float, ...] = ()
    """Values that only the record which differs has."""

    @property
    def is_crafted(self) -> bool:
        """Whether the record that differs is none of the user's."""
        return self.made_of is not None and not isinstance(self.made_of[1].record, str)


@dataclass(frozen=True)
class Sweep:
    """Many pairs that get only a glance each, to find the few that deserve a pilot."""

    seen: list[Pair]
    """The data sets to run on, which need not be neighbours."""
    meant: list[Pair]
    """The neighbours that each of those stands for."""
    by_one_feature: bool
    """Whether to look for a jump in one feature, and not for the most movement over all."""


@dataclass(frozen=True)
class _Base:
    """The records that both data sets share."""

    rows: str
    size: int
    words: str
    grown: tuple["_Base", int] | None = None
    """Another base, and the number of records like the differing one that were added to it."""


@dataclass(frozen=True)
class _Change:
    """The record that is added; or that takes the place of `other`."""

    record: Row | str
    other: Row
    words: str
    is_outside: bool = False
    comes_first: bool = False


def _written(row: Row | str) -> str:
    return row if isinstance(row, str) else f"[{', '.join(row)}]"


def given(count: int) -> list[Pair]:
    return [
        Pair(f"neighbours[{i}][0]", f"neighbours[{i}][1]", f"the given pair {i}, counted from 0")
        for i in range(count)
    ]


@dataclass(frozen=True)
class Neighbours:
    columns: Sequence[Column]
    records: int
    """The number in the user's own data."""
    replaces: bool
    fewest: int
    """The fewest records that a data set may have."""
    is_sized: bool = False
    """Whether every data set must have just as many records as the user's."""

    def pairs(self) -> list[Pair]:
        found = {(pair.first, pair.second): pair for pair in reversed(list(self._pairs()))}
        return [pair for pair in reversed(found.values()) if pair.first != pair.second]

    def emptiness(self) -> Pair:
        return self._pair(self._copies([self._row("typical")], 0, ""), self._swap("typical", "low"))

    def sweeps(self) -> Iterator[Sweep]:
        high, typical = self._swap("highest", "lowest"), self._swap("typical", "high")
        yield self._growing(False, typical)
        yield self._growing(True, high)
        removals = [self._without(row, "one of your records") for row in range(self._removable)]
        yield Sweep(removals, removals, by_one_feature=True)
        yield from [self._combinations(), self._small_worlds()] * (len(self.columns) > 1)
        yield from map(self._values, range(min(len(self.columns), _MOST_GROUPS)))
        yield self._growing(False, high)
        yield from (self._growing(True, change) for change in self._all_new())

    def marked(self) -> Sweep:
        """Many copies of a marked record, which show if the output ever holds a record itself."""
        change, seen, meant = self._swap("marked", "low"), [], []
        size = self._shared(min(self.records, ORDINARY))
        count = min(_COPIES, size // 2)
        numbers = [float(one.marked) for one in self.columns[:_MOST_GROUPS] if one.is_numeric]
        marks = tuple(number for number in numbers if number % 1)
        for base, rest in (
            (self._opposed(change, self._shared(1)), self._opposed(change, size - count)),
            (self._own(), self._own(count)),
        ):
            meant.append(pair := replace(self._pair(base, change), marks=marks))
            many = self._pair(self._joined(rest, change, count), change)
            seen.append(replace(pair, first=many.first))
        return Sweep(seen * bool(marks), meant * bool(marks), by_one_feature=True)

    def variations(self, pair: Pair) -> list[Pair]:
        """The pair with its record at the other extreme of one column, or with more like it."""
        if pair.made_of is None or isinstance((change := pair.made_of[1]).record, str):
            return []
        found, record, other = [], change.record, change.other
        for group in self._groups if len(self.columns) > 2 else ():
            rows = [
                tuple(b[i] if i in group else a[i] for i in range(len(a)))
                for a, b in ((record, other), (other, record))
            ]
            words = f"{change.words}, but for {self._named(group)}"
            varied = replace(change, record=rows[0], other=rows[1], words=words)
            found += [self._pair(pair.made_of[0], varied)] * (rows[0] != record)
        start, count = pair.made_of[0].grown or (pair.made_of[0], 0)
        for more in (-2, -1, 1, 3) if not self.is_sized else ():
            if count + more >= max(0, self._shared(0) - start.size):
                found.append(self._pair(self._joined(start, change, count + more), change))
        return found

    def _pairs(self) -> Iterator[Pair]:
        own, smallest, ordinary = self._own(), self._shared(0), self._shared(ORDINARY)
        extremes = [self._swap("high", "low"), self._swap("low", "high")]
        far = [self._swap("highest", "lowest"), self._swap("lowest", "highest")]
        odd = list(self._odd())
        for change in extremes:
            yield self._pair(own, change)
            yield self._pair(self._opposed(change, ordinary), change)
        yield from (self._pair(own, change) for change in [*far, *self._all_new()])
        yield from (self._pair(own, change) for change in odd)
        yield from self._removals()
        yield self._pair(self._opposed(marked := self._swap("marked", "low"), ordinary), marked)
        yield from (self._pair(base, change) for base in self._with_gaps() for change in extremes)
        yield from (self._pair(own, change) for change in self._moves() if self.replaces)
        for change in [*far, *extremes, self._swap("high", "zero"), self._swap("highest", "zero")]:
            yield self._pair(self._opposed(change, ordinary), change)
            for size in (smallest, self._shared(1), ordinary):
                yield self._pair(self._copies([change.other], size, "at the other extreme"), change)
            yield self._pair(self._balanced(self._shared(20)), change)
        yield from (self._pair(own, replace(change, comes_first=True)) for change in far)
        for change in self._patterns():
            yield self._pair(own, change)
            yield self._pair(self._opposed(change, smallest), change)
            if change.is_outside:
                yield self._pair(self._opposed(change, ordinary), change)
        yield from (self._pair(self._opposed(change, smallest), change) for change in odd)
        for size in (1, 2, 4):
            base = self._copies([self._row("typical")], self._shared(size), "of typical values")
            yield self._pair(base, self._swap("high", "typical"))
            yield self._pair(base, self._swap("typical", "high"))

    def _pair(self, base: _Base, change: _Change) -> Pair:
        def joined(row: Row | str) -> str:
            parts = [base.rows] * (base.rows != "[]") + [f"[{_written(row)}]"]
            return f"build({' + '.join(parts[::-1] if change.comes_first else parts)})"

        second = joined(change.other) if self.replaces else f"build({base.rows})"
        how = "in place of another, among" if self.replaces else "added to"
        words = f"{change.words}, {how} {'the start of ' * change.comes_first}{base.words}"
        return Pair(joined(change.record), second, words, change.is_outside, (base, change))

    def _shared(self, wanted: int) -> int:
        """The size of a base that is as near to `wanted` as the claim allows."""
        if self.is_sized:
            return self.records - 1
        return max(wanted, self.fewest - self.replaces)

    def _row(self, level: str) -> Row:
        return tuple(getattr(column, level) for column in self.columns)

    def _swap(self, level: str, other: str) -> _Change:
        words = {"highest": "far above the rest", "lowest": "far below the rest"}.get(level)
        described = f"a record {words}" if words else f"a {level} record"
        return _Change(self._row(level), self._row(other), described, words is not None)

    @property
    def _groups(self) -> list[range]:
        """Each column alone, or if they are many, several at once."""
        count = min(len(self.columns), _MOST_GROUPS)
        return [range(start, len(self.columns), count) for start in range(count)]

    def _named(self, group: range) -> str:
        others = f" and {len(group) - 1} other columns" * (len(group) > 1)
        return self.columns[group[0]].name + others

    def _with(self, kind: str, group: Sequence[int]) -> Row:
        return tuple(
            one.odd.get(kind, one.typical) if i in group else one.typical
            for i, one in enumerate(self.columns)
        )

    def _odd(self) -> Iterator[_Change]:
        typical = self._row("typical")
        for group in self._groups:
            kinds = dict.fromkeys(kind for i in group for kind in self.columns[i].odd)
            for kind in kinds:
                # The opposite outlier makes a replacement move a sum as far as it can.
                opposite = [k for k in kinds if k != kind and {k, kind} in _OPPOSITES]
                other = self._with(opposite[0], group) if opposite else typical
                words = f"a record that has {kind} in {self._named(group)}"
                yield _Change(self._with(kind, group), other, words, kind != "a missing value")

    def _all_new(self) -> Iterator[_Change]:
        new = tuple(
            one.odd.get("a new category") or one.odd.get("a new label") or one.typical
            for one in self.columns
        )
        if new != (typical := self._row("typical")):
            yield _Change(new, typical, "a record of a new class", True)

    def _moves(self) -> Iterator[_Change]:
        """An extreme record that moves to another class, and so changes two classes' sums."""
        for level in ("highest", "lowest"):
            record, other = (
                tuple(getattr(one, side if one.classes else level) for one in self.columns)
                for side in ("high", "low")
            )
            yield _Change(record, other, "an extreme record of another class", True)

    def _patterns(self) -> Iterator[_Change]:
        """Records that are high in some columns and low in the others."""
        count = len(self.columns)
        patterns = {
            "the last column": lambda i: i == count - 1,
            "the first half of the columns": lambda i: i < count // 2,
            "the first column": lambda i: i == 0,
            "every other column": lambda i: i % 2 == 0,
        }
        for levels in (("lowest", "highest"), ("low", "high")) if count > 1 else ():
            for where, is_in in patterns.items():
                for inside, rest in (levels[::-1], levels):
                    record, other = (
                        tuple(getattr(c, a if is_in(i) else b) for i, c in enumerate(self.columns))
                        for a, b in ((inside, rest), (rest, inside))
                    )
                    words = f"a record that is {inside} in {where} and {rest} elsewhere"
                    yield _Change(record, other, words, inside.endswith("est"))

    def _own(self, room: int = 0) -> _Base:
        """The user's records, of which `room` are left out if the size is fixed."""
        size = self._shared(self.records) - room * self.is_sized
        if (times := math.ceil(size / self.records)) > 1:
            return _Base(f"rows * {times}", times * self.records, "your records, repeated")
        return _Base("rows" if size == self.records else f"rows[:{size}]", size, "your records")

    @property
    def _removable(self) -> int:
        return min(self.records, _MOST_REMOVED) if self._shared(0) < self.records else 0

    def _without(self, row: int, words: str) -> Pair:
        base = _Base(f"rows[:{row}] + rows[{row + 1}:]", self.records - 1, "the others")
        return self._pair(base, _Change(f"rows[{row}]", self._row("typical"), words))

    def _removals(self) -> Iterator[Pair]:
        lone = {row: one.name for one in self.columns[:_MOST_GROUPS] for row in one.lone}
        for row, name in lone.items() if self._removable else ():
            yield self._without(row, f"your record that stands out in {name}")

    def _with_gaps(self) -> Iterator[_Base]:
        """Missing values that a statistic of a few tied records would fill."""
        gaps = self._with("a missing value", range(len(self.columns)))
        if gaps != self._row("typical"):
            size = self._shared(22)
            rows = [self._row("low"), self._row("high")] * (size // 4) + [gaps] * size
            yield self._copies(rows, size, "of which half have missing values")

    def _copies(self, rows: Sequence[Row], size: int, what: str) -> _Base:
        if size == 0:
            return _Base("[]", 0, "an empty data set")
        rows = rows[:size]
        times, more = divmod(size, len(rows))
        written = f"[{', '.join(map(_written, rows))}]" + f" * {times}" * (times > 1)
        written += f" + [{', '.join(map(_written, rows[:more]))}]" * bool(more)
        return _Base(written, size, f"{size:,} record{'s' * (size > 1)} {what}")

    def _in_every_class(self, row: Row) -> list[Row]:
        count = max(1, *(len(column.classes) for column in self.columns))
        return [
            tuple(
                one.classes[i % len(one.classes)] if one.classes else value
                for one, value in zip(self.columns, row, strict=True)
            )
            for i in range(count)
        ]

    def _opposed(self, change: _Change, size: int) -> _Base:
        return self._copies(
            self._in_every_class(change.other), size, "at the other extreme, in all classes"
        )

    def _balanced(self, size: int) -> _Base:
        """Every class ties for the most, and the median could be anywhere."""
        low, high = (self._in_every_class(self._row(level)) for level in ("low", "high"))
        rows = [row for both in zip(low, high, strict=True) for row in both]
        size += 0 if self.is_sized else -size % len(rows)
        return self._copies(rows, size, "that tie between low and high")

    def _growing(self, from_own: bool, change: _Change) -> Sweep:
        """Copies of a record join one by one, so that some count or sum may pass a threshold."""
        pairs = []
        for count in [*range(_LONGEST_CHAIN), *_ROUND_SIZES]:
            if self.is_sized and count >= self.records:
                break
            others = self._copies([change.other], max(self._shared(0) - count, 0), "unlike it")
            rest = self._own(count) if from_own else others
            pairs.append(self._pair(self._joined(rest, change, count), change))
        return Sweep(pairs, pairs, by_one_feature=True)

    def _joined(self, base: _Base, change: _Change, count: int) -> _Base:
        if not count:
            return base
        rows = f"{base.rows} + [{_written(change.record)}] * {count}".removeprefix("[] + ")
        return _Base(
            rows,
            base.size + count,
            f"{count} like it" + f" and {base.words}" * (base.rows != "[]"),
            (base, count),
        )

    def _values(self, place: int) -> Sweep:
        column, typical = self.columns[place], self._row("typical")
        records = [(*typical[:place], value, *typical[place + 1 :]) for value in column.grid]
        return self._amplified(records, f"a record with a telling value in {column.name}")

    def _mixtures(self) -> Iterator[Row]:
        """Random mixtures of the columns' values, among which most pairs of values soon meet."""
        rng, choices = random.Random(0), []
        for one in self.columns:
            odd = [*one.odd.values()] * (1 + len(one.classes) // 3)
            choices.append([*(one.classes or (one.low, one.high)), *odd])
        while True:
            yield tuple(map(rng.choice, choices))

    def _combinations(self) -> Sweep:
        records = dict.fromkeys(itertools.islice(self._mixtures(), _COMBINATIONS))
        return self._amplified(list(records), "a record with a telling mixture of values")

    def _small_worlds(self) -> Sweep:
        """Data sets of a few kinds of record, in which a choice with no noise is often tied."""
        pairs, records = [], self._mixtures()
        for index in range(_COMBINATIONS):
            record, other, *kinds = itertools.islice(records, 3 + index % 6)
            base = self._copies(kinds, self._shared(len(kinds)), "of mixed values")
            pairs.append(self._pair(base, _Change(record, other, "a record of mixed values", True)))
        return Sweep(pairs, pairs, by_one_feature=True)

    def _amplified(self, records: Sequence[Row], words: str) -> Sweep:
        """Each record in so many copies that one run shows how far it moves the output."""
        count = min(_COPIES, self.records // 2) if self.is_sized else _COPIES
        seen, meant = [], []
        for record in records:
            change = _Change(record, self._row("typical"), words, True)
            meant.append(pair := self._pair(self._own(), change))
            many = self._pair(self._joined(self._own(count), change, count), change)
            seen.append(replace(pair, first=many.first))
        return Sweep(seen, meant, by_one_feature=False)


_OPPOSITES = [{"a low outlier", "a high outlier"}, {"the least", "the most"}]
