"""The forms that a Poisson draw takes, in torch and NumPy alike, and NumPy's other draws."""

import itertools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from dpaudit.tracing.watch.batches import FEWEST_RECORDS, Batches
from dpaudit.tracing.watch.state import State, around, digest, frames, is_users, number

_UNIFORM = ("rand", "random", "random_sample", "uniform")
_GAUSSIAN = ("normal", "randn", "standard_normal")
_OTHER_NOISE = ("laplace", "exponential", "gamma", "gumbel", "multivariate_normal", "standard_t")
_WATCHED = (*_UNIFORM, *_GAUSSIAN, *_OTHER_NOISE, "binomial", "choice", "permutation")


class Samplers:
    def __init__(self, state: State, batches: Batches) -> None:
        self.state, self.batches = state, batches
        self.sized: tuple[int, np.ndarray] | None = None
        """A binomial draw that waits for its choice: the number of records, and the rows."""

    def masked(self, mask: np.ndarray, chances: Any, seed: int | None) -> np.ndarray:
        """Record independent coins for every record, and return the mask that the run is to use."""
        rows = np.flatnonzero(mask)
        designed = self._drawn(rows, chances, len(mask), seed)
        if designed is rows:
            return mask
        mask = np.zeros_like(mask)
        mask[designed] = True
        return mask

    def _drawn(self, rows: np.ndarray, chances: Any, population: int, seed: int | None) -> Any:
        designed = self.batches.drawn(rows, chances, population)
        batch = self.batches.recent[-1]
        if batch.key[1] == 0:
            batch.seed = seed
        if self.state.is_paired and batch.key[0] in self.state.plan.samplers:
            # Draws whose number follows the batch's size must not shift those of later steps.
            fresh = int(self.state.rng("others", batch.key).integers(2**32))
            np.random.seed(fresh)  # noqa: NPY002
            random.seed(fresh)
        return designed

    def size_drawn(self, size: int, population: int, rate: float) -> int:
        """A binomial size. With a choice of that many, it is a Poisson draw."""
        if population < FEWEST_RECORDS:
            return size
        rows = self.state.rng("sized", self.batches.counts.total()).permutation(population)[:size]
        designed = self._drawn(np.sort(rows), rate, population, None)
        self.sized = population, designed
        return len(designed)

    def chosen(self, chosen: np.ndarray, population: int) -> np.ndarray:
        """Distinct rows in a random order, of which the first go with a binomial size."""
        if self.sized is None or self.sized[0] != population or chosen.ndim != 1:
            return chosen
        rows, self.sized = self.sized[1], None
        if self.state.is_paired:
            chosen = np.append(rows, np.setdiff1d(np.arange(population), rows))[: len(chosen)]
        else:
            self.batches.redrawn(np.sort(chosen[: len(rows)]))
        self.batches.recent[-1].order = chosen
        return chosen

    def watch_numpy(self, as_noise: Callable[[float, float, int], Any]) -> None:
        """`as_noise(value, deviation, state)` marks one Gaussian number."""
        samplers = self

        class Uniform(np.ndarray):
            is_fresh = False

            def _compared(self, level: Any, is_below: bool, mask: Any) -> Any:
                if not self.is_fresh or mask.shape != self.shape:
                    return mask
                self.is_fresh, seed = False, number(digest(np.asarray(self)))
                designed = samplers.masked(mask, level if is_below else 1 - level, seed)
                np.copyto(np.asarray(self), designed != is_below, where=designed != mask)
                return designed

            def __lt__(self, level: Any) -> Any:
                return self._compared(level, True, np.asarray(self) < level)

            def __le__(self, level: Any) -> Any:
                return self._compared(level, True, np.asarray(self) <= level)

            def __gt__(self, level: Any) -> Any:
                return self._compared(level, False, np.asarray(self) > level)

            def __ge__(self, level: Any) -> Any:
                return self._compared(level, False, np.asarray(self) >= level)

            def __array_wrap__(self, array: Any, *_: Any) -> Any:
                samplers._loose()
                return np.asarray(array)[()]

            def __reduce_ex__(self, protocol: Any) -> Any:
                return np.asarray(self).__reduce_ex__(protocol)

        def drawn(name: str, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result, state = draw(*args, **kwargs), self.state
            is_noise = name in ("normal", *_OTHER_NOISE) or (
                name in _GAUSSIAN and np.ndim(result) < 2
            )
            if is_noise and not state.is_busy:
                state.note_noise(np.shape(result))
            if state.is_busy or state.calls or (state.fetches and name not in _UNIFORM):
                return result
            is_row = np.ndim(result) == 1 and len(result) >= FEWEST_RECORDS
            given = [*args, *kwargs.values()]
            if name in _UNIFORM and is_row and (name != "uniform" or _is_unit(args, kwargs)):
                result = result.view(Uniform)
                result.is_fresh = True
            elif name == "binomial":
                count, rate = (kwargs[k] if k in kwargs else args[i] for i, k in enumerate("np"))
                if is_row and np.all(count == 1):
                    mask = self.masked(result > 0, rate, number(digest(result)))
                    return mask.astype(result.dtype)
                return self.size_drawn(result, count, rate) if np.ndim(result) == 0 else result
            elif name in ("choice", "permutation"):
                is_distinct = name == "permutation" or any(one is False for one in given)
                if is_distinct and isinstance(given[0], int | np.integer) and "p" not in kwargs:
                    return (
                        self.chosen(np.asarray(result), int(given[0]))
                        if np.ndim(result)
                        else result
                    )
            elif name in _GAUSSIAN and isinstance(result, float) and state.has_begun:
                scale = kwargs.get("scale", args[1] if name == "normal" and args[1:] else 1.0)
                mean = kwargs.get("loc", args[0] if name == "normal" and args else 0.0)
                if mean == 0 and scale > 0:
                    return as_noise(result, float(scale), number(digest(f"{result / scale:.12g}")))
                self._loose()
            elif name not in _UNIFORM or np.ndim(result):
                self._loose()
            return result

        def watched(name: str) -> Callable[..., Any]:
            return lambda draw, *args, **kwargs: drawn(name, draw, *args, **kwargs)

        def subclass(base: type) -> type:
            def method(name: str) -> Callable[..., Any]:
                return lambda own, *args, **kwargs: drawn(
                    name, getattr(base, name).__get__(own), *args, **kwargs
                )

            methods = {name: method(name) for name in _WATCHED if hasattr(base, name)}
            return type(base.__name__, (base,), methods)

        for name in _WATCHED:
            around(np.random, name, watched(name))
        generator = subclass(np.random.Generator)
        around(np.random, "default_rng", lambda make, *a, **k: self._own(generator, make(*a, **k)))
        for name in ("gauss", "normalvariate", "expovariate"):
            around(random, name, self._unfollowed)

    def _unfollowed(self, draw: Callable[..., float], *args: Any, **kwargs: Any) -> float:
        self._loose()
        return draw(*args, **kwargs)

    def _own(self, kind: type, made: Any) -> Any:
        """The user's generators are watched. A library's, and the watch's own, stay as they are."""
        caller = list(itertools.islice(frames(), 4))[-1]  # Past this, the lambda and `around`.
        return kind(made.bit_generator) if is_users(caller.f_code) else made

    def _loose(self) -> None:
        state = self.state
        if state.has_begun and not (state.is_busy or state.fetches or state.calls):
            state.ledger.loose_noise = state.ledger.loose_noise or state.line() or "a library"


def _is_unit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    low, high = (
        kwargs.get(k, args[i] if len(args) > i else i) for i, k in enumerate(("low", "high"))
    )
    return np.ndim(low) == np.ndim(high) == 0 and (low, high) == (0, 1)
