"""Screenings: long series of pairs, of which only those that stand out get a pilot."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dpaudit.blackbox.searched.neighbours import (
    MOST_GROUPS,
    ORDINARY,
    Change,
    Neighbours,
    Pair,
    Record,
)

_LONGEST_CHAIN, _COPIES, _COMBINATIONS = 128, 60, 150
_AROUND = 8  # About how many values of each numeric column are tried on the leading record.
_ROUND_SIZES = (199, 249, 255, 499, 511, 999, 1023)  # One short of each.


@dataclass(frozen=True)
class Screening:
    """Many pairs that get only a glance each, to find the few that deserve a pilot."""

    seen: list[Pair]
    """The data sets to run on, which need not be neighbours."""
    meant: list[Pair]
    """The neighbours that each of those stands for."""
    by_one_feature: bool
    """Whether to look for a jump in one feature, and not for the most movement over all."""


class Screenings(Neighbours):
    """The neighbours, with their screenings."""

    def screenings(self) -> Iterator[Screening]:
        high, typical = self._swap("highest", "lowest"), self._swap("typical", "high")
        yield self._growing(False, typical)
        yield self._growing(True, high)
        removals = [self._without(row, "one of your records") for row in range(self._removable)]
        yield Screening(removals, removals, by_one_feature=True)
        own = [f"rows[{row}]" for row in range(min(self.records, _COMBINATIONS))]
        yield from [self._amplified(own, "a copy of one of your records")] * (len(self.columns) > 1)
        yield from [self._combinations(), self._small_worlds()] * (len(self.columns) > 1)
        yield from map(self._values, range(min(len(self.columns), MOST_GROUPS)))
        yield self._growing(False, high)
        yield from (self._growing(True, change) for change in self._all_new())

    def marked(self) -> Screening:
        """Many copies of a marked record, which show if the output ever holds a record itself."""
        change, seen, meant = self._swap("marked", "low"), [], []
        size = self._shared(min(self.records, ORDINARY))
        count = min(_COPIES, size // 2)
        numbers = [float(one.marked) for one in self.columns[:MOST_GROUPS] if one.is_numeric]
        marks = tuple(number for number in numbers if number % 1)
        for base, rest in (
            (self._opposed(change, self._shared(1)), self._opposed(change, size - count)),
            (self._own(), self._own(count)),
        ):
            meant.append(pair := replace(self._pair(base, change), marks=marks))
            many = self._pair(self._joined(rest, change, count), change)
            seen.append(replace(pair, first=many.first))
        return Screening(seen * bool(marks), meant * bool(marks), by_one_feature=True)

    def around(self, pair: Pair) -> Screening:
        """The pair's record with other values in one column, which may add to what it moves."""
        record = pair.made_of[1].record if pair.made_of else ""
        records = [
            (*record[:place], value, *record[place + 1 :])
            for place, column in enumerate(self.columns[:MOST_GROUPS])
            for value in column.classes or column.grid[:: max(len(column.grid) // _AROUND, 1)]
            if isinstance(record, tuple)
        ]
        return self._amplified(
            list(dict.fromkeys(records)), "a record with a mixture of chosen values"
        )

    def _growing(self, from_own: bool, change: Change) -> Screening:
        """Copies of a record join one by one, so that some count or sum may pass a threshold."""
        pairs = []
        for count in [*range(_LONGEST_CHAIN), *_ROUND_SIZES]:
            if self.is_sized and count >= self.records:
                break
            others = self._copies([change.other], max(self._shared(0) - count, 0), "unlike it")
            rest = self._own(count) if from_own else others
            pairs.append(self._pair(self._joined(rest, change, count), change))
        return Screening(pairs, pairs, by_one_feature=True)

    def _values(self, place: int) -> Screening:
        column, typical = self.columns[place], self._row("typical")
        records = [(*typical[:place], value, *typical[place + 1 :]) for value in column.grid]
        return self._amplified(records, f"a record with a chosen value in {column.name}")

    def _mixtures(self) -> Iterator[Record]:
        """Random mixtures of the columns' values, among which most pairs of values soon meet."""
        rng, choices = random.Random(0), []
        for one in self.columns:
            odd = [*one.odd.values()] * (1 + len(one.classes) // 3)
            choices.append([*(one.classes or (one.low, one.high)), *odd])
        while True:
            yield tuple(map(rng.choice, choices))

    def _combinations(self) -> Screening:
        records = dict.fromkeys(itertools.islice(self._mixtures(), _COMBINATIONS))
        return self._amplified(list(records), "a record with a mixture of chosen values")

    def _small_worlds(self) -> Screening:
        """Data sets of a few kinds of record, in which a choice with no noise is often tied."""
        pairs, records = [], self._mixtures()
        for index in range(_COMBINATIONS):
            record, other, *kinds = itertools.islice(records, 3 + index % 6)
            base = self._copies(kinds, self._shared(len(kinds)), "of mixed values")
            pairs.append(self._pair(base, Change(record, other, "a record of mixed values", True)))
        return Screening(pairs, pairs, by_one_feature=True)

    def _amplified(self, records: Sequence[Record | str], words: str) -> Screening:
        """Each record in so many copies that one run shows how far it moves the output."""
        count = min(_COPIES, self.records // 2) if self.is_sized else _COPIES
        seen, meant = [], []
        for record in records:
            change = Change(record, self._row("typical"), words, True)
            meant.append(pair := self._pair(self._own(), change))
            many = self._pair(self._joined(self._own(count), change, count), change)
            seen.append(replace(pair, first=many.first))
        return Screening(seen, meant, by_one_feature=False)
