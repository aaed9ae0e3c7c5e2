"""The forms that a Poisson draw takes, whatever library draws the numbers."""

import collections
import math
import operator
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from dpaudit.tracing.watch import branches
from dpaudit.tracing.watch.batches import FEWEST_RECORDS, Batches
from dpaudit.tracing.watch.state import WatchState, digest

_MOST_BINS = 2000
_IS_BELOW = {"lt": True, "le": True, "gt": False, "ge": False}


class _Uniform(np.ndarray):
    """Uniform numbers, one for each record. Their first comparison with a rate is a draw."""

    draw: Callable[[np.ndarray, Any, bool], np.ndarray] | None = None
    used: Callable[[], None] | None = None

    def compared(self, name: str, level: Any) -> Any:
        mask, is_below = getattr(operator, name)(np.asarray(self), level), _IS_BELOW[name]
        if self.draw is None or mask.shape != self.shape:
            return mask
        designed, self.draw = self.draw(mask, level if is_below else 1 - level, is_below), None
        # The numbers must give the designed batch again, should they be used again.
        np.copyto(np.asarray(self), designed != is_below, where=designed != mask)
        return designed

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        if self.used:
            self.used()
        return np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


class _Coin(float):
    """One uniform number. Compared with a rate, it may be one record's part of a draw."""

    toss: Callable[[float, bool, bool], bool | None] | None = None

    def compared(self, name: str, level: Any) -> Any:
        own, toss, self.toss = getattr(operator, name)(float(self), level), self.toss, None
        if toss is None or not isinstance(level, float):
            return own
        skips = branches.skips(sys._getframe(2))
        is_below = _IS_BELOW[name] != skips
        is_in = toss(level if is_below else 1 - level, own != skips, is_below)
        return own if is_in is None else is_in != skips

    def __reduce_ex__(self, protocol: Any) -> Any:
        return float, (float(self),)


for _kind in (_Uniform, _Coin):
    for _name in _IS_BELOW:
        setattr(_kind, f"__{_name}__", lambda self, level, name=_name: self.compared(name, level))


class Samplers:
    def __init__(self, state: WatchState, batches: Batches) -> None:
        self.state, self.batches = state, batches
        self.sized: tuple[int, np.ndarray] | None = None
        """A binomial draw that waits for its choice: the number of records, and the rows."""
        self.salt = b""
        self.tosses: dict[str, list[collections.Counter[int]]] = {}
        """For each place that tosses single coins, how many before each step and each noise."""
        self.noises = 0
        self.coins: dict[str, tuple[float, list[bool]]] = {}
        """For each place that is known to sample so, its rate and the rest of its draw."""

    def uniform(self, numbers: np.ndarray, seed: int, used: Callable[[], None]) -> np.ndarray:
        """`used` is called if the numbers serve as anything but a sampler's."""
        made = numbers.view(_Uniform)
        made.draw, made.used = (
            lambda mask, rate, is_below: self.masked(mask, rate, seed, is_below),
            used,
        )
        return made

    def coin(self, value: float, again: Callable[[], float], seed: int) -> float:
        """The watched run counts a place's coins. Later runs toss all of a batch's at its first."""

        def toss(rate: float, own: bool, is_below: bool) -> bool | None:
            place = self.state.place()
            if not (count := self.state.spec.coins.get(place)):
                counts = self.tosses.setdefault(place, [collections.Counter() for _ in "ab"])
                counts[0][len(self.state.ledger.steps)] += 1
                counts[1][self.noises] += 1
                return None
            if not self.coins.get(place, (0, []))[1]:
                mask = np.array([own, *(again() < rate for _ in range(count - 1))])
                self.coins[place] = rate, self.masked(mask, rate, seed, is_below).tolist()[::-1]
            first, rest = self.coins[place]
            batch = self.batches.recent[-1]
            batch.rate = None if rate != first else batch.rate
            return rest.pop()

        made = _Coin(value)
        made.toss = toss
        return made

    def finish(self) -> None:
        by_noise = len(self.state.ledger.steps) < 2  # With no batches, steps may not be told apart.
        counts = {place: math.gcd(*some[by_noise].values()) for place, some in self.tosses.items()}
        self.state.ledger.coins = {k: n for k, n in counts.items() if n >= FEWEST_RECORDS}

    def masked(
        self, mask: np.ndarray, chances: Any, seed: int | None, is_below: bool = True
    ) -> np.ndarray:
        """Record independent coins for every record, and return the mask that the run is to use."""
        rows = np.flatnonzero(mask)
        designed = self._drawn(rows, chances, len(mask), seed)
        self.batches.recent[-1].may_be_the_rest = not is_below and bool(np.max(chances) > 0.5)
        if designed is rows:
            return mask
        mask = np.zeros_like(mask)
        mask[designed] = True
        return mask

    def _drawn(self, rows: np.ndarray, chances: Any, population: int, seed: int | None) -> Any:
        with self.state.busy():
            designed = self.batches.drawn(rows, chances, population)
            batch = self.batches.recent[-1]
            if batch.key[1] == 0:
                batch.seed = seed
            if self.state.is_paired and batch.key[0] in self.state.spec.samplers:
                # Draws whose number follows the batch's size must not shift those of later steps.
                if self.state.is_rank and not self.salt:  # Ranks stay as alike as they were.
                    self.salt = digest(np.random.get_state()[1]) + digest(random.getstate())  # type: ignore[index] # noqa: NPY002
                purpose = ("others", batch.key, *[self.salt] * self.state.is_rank)
                fresh = int(self.state.rng(*purpose).integers(2**32))
                np.random.seed(fresh)  # noqa: NPY002
                random.seed(fresh)
        return designed

    def size_drawn(self, size: int, population: int, rate: float, seed: int | None = None) -> int:
        """A binomial size. With a choice of that many, it is a Poisson draw."""
        if population < FEWEST_RECORDS:
            return size
        rows = self.state.rng("sized", self.batches.counts.total()).permutation(population)[:size]
        designed = self._drawn(np.sort(rows), rate, population, seed)
        self.sized = population, designed
        return len(designed)

    def allocated(self, bins: np.ndarray, count: int, seed: int | None) -> np.ndarray:
        """Even draws from `count` values, which may put each record into a bin. Returns the bins.

        If they are known to, other data get other bins, since their sizes are private too.
        """
        if bins.ndim != 1 or not 1 < count <= min(_MOST_BINS, len(bins) / 2):
            return bins
        spec = self.state.spec
        if self.state.place() in spec.samplers and (spec.other_batches or spec.change == "all"):
            bins = self.state.rng("bins").integers(count, size=len(bins)).astype(bins.dtype)
        self.batches.allocated(bins, count, seed)
        return bins

    def awaits(self, population: int) -> bool:
        return self.sized is not None and self.sized[0] == population

    def chosen(
        self, chosen: np.ndarray, population: int, pool: np.ndarray | None = None
    ) -> np.ndarray:
        """Distinct places in a random order, of which the first go with a binomial size.

        They are places in `pool`, if that gives the rows which can be drawn.
        """
        if self.sized is None or self.sized[0] != population or chosen.ndim != 1:
            return chosen
        rows, self.sized, order = self.sized[1], None, np.arange(population)
        if pool is not None and pool.dtype.kind in "iu" and len(np.unique(pool)) == population:
            order, pool = np.argsort(pool), np.sort(pool).astype(np.int64)
        else:
            pool = None
        if self.state.is_paired:
            chosen = order[
                np.append(rows, np.setdiff1d(np.arange(population), rows))[: len(chosen)]
            ]
        self.batches.redrawn(np.argsort(order)[chosen], len(rows), pool)
        return chosen
