"""The pairs of neighbouring data sets that the search tries, the likeliest to leak first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dpaudit.blackbox.searched.columns import ColumnValues

Record = tuple[str, ...]
ORDINARY = 100
"""The size of a data set that is not tiny."""
MOST_GROUPS, _MOST_REMOVED = 16, 200


@dataclass(frozen=True)
class Pair:
    first: str
    """The source of a data set."""
    second: str
    description: str
    """In words that hold no value from the data."""
    is_outside: bool = False
    """Whether it has a value that the user's own data give no reason to expect."""
    made_of: tuple["Base", "Change"] | None = None
    marks: tuple[float, ...] = ()
    """Values that only the record which differs has."""

    @property
    def is_crafted(self) -> bool:
        """Whether the record that differs is none of the user's."""
        return self.made_of is not None and not isinstance(self.made_of[1].record, str)


@dataclass(frozen=True)
class Base:
    """The records that both data sets share."""

    rows: str
    size: int
    words: str
    grown: tuple["Base", int] | None = None
    """Another base, and the number of records like the differing one that were added to it."""


@dataclass(frozen=True)
class Change:
    """The record that is added; or that takes the place of `other`."""

    record: Record | str
    other: Record
    words: str
    is_outside: bool = False
    place: Literal["start", "middle", "end"] = "end"


def _written(row: Record | str) -> str:
    return row if isinstance(row, str) else f"[{', '.join(row)}]"


def given(count: int) -> list[Pair]:
    return [
        Pair(f"neighbours[{i}][0]", f"neighbours[{i}][1]", f"the given pair {i}, counted from 0")
        for i in range(count)
    ]


@dataclass(frozen=True)
class Neighbours:
    columns: Sequence[ColumnValues]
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
        for change in far:
            yield self._pair(own, replace(change, place="start"))
            yield self._pair(own, replace(change, place="middle"))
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

    def _pair(self, base: Base, change: Change) -> Pair:
        def joined(row: Record | str) -> str:
            parts = [base.rows] * (base.rows != "[]") + [f"[{_written(row)}]"]
            if change.place == "middle":
                half = base.size // 2
                parts = [f"({base.rows})[:{half}]", parts[-1], f"({base.rows})[{half}:]"]
            return f"build({' + '.join(parts[::-1] if change.place == 'start' else parts)})"

        second = joined(change.other) if self.replaces else f"build({base.rows})"
        how = "in place of another, among" if self.replaces else "added to"
        where = "" if change.place == "end" else f"the {change.place} of "
        words = f"{change.words}, {how} {where}{base.words}"
        return Pair(joined(change.record), second, words, change.is_outside, (base, change))

    def _shared(self, wanted: int) -> int:
        """The size of a base that is as near to `wanted` as the claim allows."""
        if self.is_sized:
            return self.records - 1
        return max(wanted, self.fewest - self.replaces)

    def _row(self, level: str) -> Record:
        return tuple(getattr(column, level) for column in self.columns)

    def _swap(self, level: str, other: str) -> Change:
        words = {"highest": "far above the rest", "lowest": "far below the rest"}.get(level)
        described = f"a record {words}" if words else f"a {level} record"
        return Change(self._row(level), self._row(other), described, words is not None)

    @property
    def _groups(self) -> list[range]:
        """Each column alone, or if they are many, several at once."""
        count = min(len(self.columns), MOST_GROUPS)
        return [range(start, len(self.columns), count) for start in range(count)]

    def _named(self, group: range) -> str:
        others = f" and {len(group) - 1} other columns" * (len(group) > 1)
        return self.columns[group[0]].name + others

    def _with(self, kind: str, group: Sequence[int]) -> Record:
        return tuple(
            one.odd.get(kind, one.typical) if i in group else one.typical
            for i, one in enumerate(self.columns)
        )

    def _odd(self) -> Iterator[Change]:
        typical = self._row("typical")
        for group in self._groups:
            kinds = dict.fromkeys(kind for i in group for kind in self.columns[i].odd)
            for kind in kinds:
                # The opposite outlier makes a replacement move a sum as far as it can.
                opposite = [k for k in kinds if k != kind and {k, kind} in _OPPOSITES]
                other = self._with(opposite[0], group) if opposite else typical
                words = f"a record that has {kind} in {self._named(group)}"
                yield Change(self._with(kind, group), other, words, kind != "a missing value")

    def _all_new(self) -> Iterator[Change]:
        new = tuple(
            one.odd.get("a new category") or one.odd.get("a new label") or one.typical
            for one in self.columns
        )
        if new != (typical := self._row("typical")):
            yield Change(new, typical, "a record of a new class", True)

    def _moves(self) -> Iterator[Change]:
        """An extreme record that moves to another class, and so changes two classes' sums."""
        for level in ("highest", "lowest"):
            record, other = (
                tuple(getattr(one, side if one.classes else level) for one in self.columns)
                for side in ("high", "low")
            )
            yield Change(record, other, "an extreme record of another class", True)

    def _patterns(self) -> Iterator[Change]:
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
                    yield Change(record, other, words, inside.endswith("est"))

    def _own(self, room: int = 0) -> Base:
        """The user's records, of which `room` are left out if the size is fixed."""
        size = self._shared(self.records) - room * self.is_sized
        if (times := math.ceil(size / self.records)) > 1:
            return Base(f"rows * {times}", times * self.records, "your records, repeated")
        return Base("rows" if size == self.records else f"rows[:{size}]", size, "your records")

    @property
    def _removable(self) -> int:
        return min(self.records, _MOST_REMOVED) if self._shared(0) < self.records else 0

    def _without(self, row: int, words: str) -> Pair:
        base = Base(f"rows[:{row}] + rows[{row + 1}:]", self.records - 1, "the others")
        return self._pair(base, Change(f"rows[{row}]", self._row("typical"), words))

    def _removals(self) -> Iterator[Pair]:
        lone = {row: one.name for one in self.columns[:MOST_GROUPS] for row in one.lone}
        for row, name in lone.items() if self._removable else ():
            yield self._without(row, f"your record that stands out in {name}")

    def _with_gaps(self) -> Iterator[Base]:
        """Missing values that a statistic of a few tied records would fill."""
        gaps = self._with("a missing value", range(len(self.columns)))
        if gaps != self._row("typical"):
            size = self._shared(22)
            rows = [self._row("low"), self._row("high")] * (size // 4) + [gaps] * size
            yield self._copies(rows, size, "of which half have missing values")

    def _copies(self, rows: Sequence[Record], size: int, what: str) -> Base:
        if size == 0:
            return Base("[]", 0, "an empty data set")
        rows = rows[:size]
        times, more = divmod(size, len(rows))
        written = f"[{', '.join(map(_written, rows))}]" + f" * {times}" * (times > 1)
        written += f" + [{', '.join(map(_written, rows[:more]))}]" * bool(more)
        return Base(written, size, f"{size:,} record{'s' * (size > 1)} {what}")

    def _in_every_class(self, row: Record) -> list[Record]:
        count = max(1, *(len(column.classes) for column in self.columns))
        return [
            tuple(
                one.classes[i % len(one.classes)] if one.classes else value
                for one, value in zip(self.columns, row, strict=True)
            )
            for i in range(count)
        ]

    def _opposed(self, change: Change, size: int) -> Base:
        return self._copies(
            self._in_every_class(change.other), size, "at the other extreme, in all classes"
        )

    def _balanced(self, size: int) -> Base:
        """Every class ties for the most, and the median could be anywhere."""
        low, high = (self._in_every_class(self._row(level)) for level in ("low", "high"))
        rows = [row for both in zip(low, high, strict=True) for row in both]
        size += 0 if self.is_sized else -size % len(rows)
        return self._copies(rows, size, "that tie between low and high")

    def _joined(self, base: Base, change: Change, count: int) -> Base:
        if not count:
            return base
        rows = f"{base.rows} + [{_written(change.record)}] * {count}".removeprefix("[] + ")
        return Base(
            rows,
            base.size + count,
            f"{count} like it" + f" and {base.words}" * (base.rows != "[]"),
            (base, count),
        )


_OPPOSITES = [{"a low outlier", "a high outlier"}, {"the least", "the most"}]
