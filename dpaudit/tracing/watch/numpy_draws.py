"""The random draws of NumPy and of Python's `random`: noise, samplers, and what is neither."""

import functools
import inspect
import random
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import stats

from dpaudit.tracing.watch.arrays import ArrayWatch
from dpaudit.tracing.watch.batches import FEWEST_RECORDS
from dpaudit.tracing.watch.draws import HELD, DrawWatch
from dpaudit.tracing.watch.state import WatchState, around, caller, digest, number

_UNIFORM = ("rand", "random", "random_sample", "uniform")
_GAUSSIAN = ("normal", "randn", "standard_normal")
_OTHER_NOISE = (
    *("laplace", "exponential", "gamma", "gumbel", "multivariate_normal", "standard_t"),
    *("geometric", "logistic", "poisson", "standard_cauchy", "standard_exponential"),
)
_CHOICES = ("binomial", "choice", "permutation", "shuffle", "integers", "randint", "multinomial")
_WATCHED = (*_UNIFORM, *_GAUSSIAN, *_OTHER_NOISE, *_CHOICES)
_TOOLS = re.compile(r"-packages.(numpy|scipy|sklearn|pandas|torch|matplotlib)\b")
"""The libraries whose own draws make or split data, and are not followed."""


class NumpyDraws:
    def __init__(self, state: WatchState, draws: DrawWatch, arrays: ArrayWatch) -> None:
        self.state, self.draws, self.arrays = state, draws, arrays
        self.samplers, self.scalars = draws.samplers, arrays.scalars
        self.seeds: dict[Any, int] = {}
        """Those of the two global generators, by their modules."""
        self.sizes: np.ndarray | None = None
        """Multinomial sizes. With a permutation that is cut to those, they fill bins."""
        self.sizes_place = ""

    def watch(self) -> None:
        for name in filter(vars(np.random).get, _WATCHED):
            around(np.random, name, functools.partial(self._drawn, np.random, name))
        for module in (np.random, random):
            around(module, "seed", functools.partial(self._seeded, module))
        generator = np.random.Generator = self._watched(np.random.Generator)  # type: ignore[misc,assignment]
        np.random.RandomState = self._watched(np.random.RandomState)  # type: ignore[misc,assignment]

        def default(make: Callable[..., Any], seed: Any = None) -> Any:
            made = make(seed)
            return made if made is seed or self._is_ignored() else generator(made.bit_generator)

        around(np.random, "default_rng", default)
        for owner in (random, random.Random):
            around(owner, "random", self._python_uniform)
            for name in ("gauss", "normalvariate"):
                around(owner, name, self._python_gaussian)
            around(owner, "expovariate", self._unfollowed)
            for name in ("shuffle", "sample", "choice", "choices", "randint", "randrange"):
                around(owner, name, self._python_choice)
        around(random.Random, "seed", self._python_seeded)
        around(stats.rv_continuous.__mro__[1], "rvs", self._unfollowed)

    def _watched(self, base: type) -> type:
        """A subclass of a generator, of which the library's own instances count as instances."""

        class Kind(type):
            def __instancecheck__(cls, instance: Any) -> bool:
                return isinstance(instance, base)

        def method(name: str) -> Callable[..., Any]:
            return lambda own, *args, **kwargs: self._drawn(
                own, name, getattr(base, name).__get__(own), *args, **kwargs
            )

        def start(own: Any, *args: Any, **kwargs: Any) -> None:
            base.__init__(own, *args, **kwargs)  # type: ignore[misc]
            own.given = next(iter([*args, *kwargs.values()]), None)

        methods = {name: method(name) for name in _WATCHED if hasattr(base, name)}
        return Kind(base.__name__, (base,), methods | {"__init__": start})

    def _seeded(self, module: Any, seed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.state.is_busy:
            self.seeds[module] = _as_seed(next(iter([*args, *kwargs.values()]), None))
        return seed(*args, **kwargs)

    def _python_seeded(self, seed: Callable[..., Any], own: Any, a: Any = None, *rest: Any) -> Any:
        own.given = a if a is not None else _as_seed(None)  # A paired run holds this too.
        return seed(own, own.given, *rest)

    def _seed_of(self, source: Any) -> int:
        if inspect.ismodule(source):
            return self.seeds[source]
        given = getattr(source, "given", None)
        source.given = _as_seed(getattr(getattr(given, "seed_seq", None), "entropy", given))
        return int(source.given)

    def _is_ignored(self) -> bool:
        return self.arrays.is_idle or bool(_TOOLS.search(caller()))

    def _drawn(self, source: Any, name: str, draw: Any, *args: Any, **kwargs: Any) -> Any:
        state = self.state
        is_choice = name in _CHOICES and state.has_begun and not self.arrays.is_idle
        if (
            (self._is_ignored() and not is_choice)
            or state.calls
            or (state.fetches and name not in _UNIFORM)
        ):
            if name in (*_GAUSSIAN, *_OTHER_NOISE) and not state.is_busy:
                state.ledger.has_other_noise |= bool(state.calls or state.fetches)
            return draw(*args, **kwargs)
        if name in _GAUSSIAN:
            return self._gaussian(source, name, draw, args, kwargs)
        if name in _CHOICES:
            found = self._sampled(source, name, draw, args, kwargs)
            return self._chosen(source, name, draw, args, kwargs) if found is None else found
        result = draw(*args, **kwargs)
        if name in _OTHER_NOISE:
            state.note_noise(np.shape(result))
        elif name != "uniform" or _is_unit(args, kwargs):
            if np.ndim(result) == 1 and len(result) >= FEWEST_RECORDS:
                return self.samplers.uniform(result, self._seed_of(source), self._loose)
            if isinstance(result, float):
                return self.samplers.coin(result, draw, self._seed_of(source))
        if name in _OTHER_NOISE or np.ndim(result):
            self._loose()
        return result

    def _gaussian(self, source: Any, name: str, draw: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's own result is the mean plus the deviation times a standard draw."""
        mean, deviation, site = 0.0, 1.0, self.state.site()
        if name == "normal":
            given = dict(zip(("loc", "scale", "size"), args, strict=False)) | kwargs
            mean, deviation = given.get("loc", 0.0), given.get("scale", 1.0)
            shape = np.broadcast_shapes(np.shape(mean), np.shape(deviation)) or None
            if np.any(np.asarray(deviation) < 0):
                return draw(*args, **kwargs)
            args, kwargs = (0.0, 1.0, shape if given.get("size") is None else given["size"]), {}
        is_held = site in self.state.spec.per_record
        values = _undrawn(source, draw, args, kwargs) if is_held else draw(*args, **kwargs)
        if is_held:
            return mean + deviation * (HELD + 0 * values)
        with self.state.busy():
            tensor = torch.from_numpy(np.asarray(values))
            place, seed = (
                number(digest(tensor.reshape(-1)[: 1 if tensor.itemsize == 8 else 3])),
                self._seed_of(source),
            )
            self.draws.count(site, tensor.numel())
            if tensor.numel():
                self.draws.marked(tensor, new := self.draws.new(site, place, seed), 1.0)
                self.scalars.escaped |= {} if new.is_early else {site: new.line}
        noise = self.arrays.of_tensor(tensor)
        mean, deviation = (np.asarray(v) if isinstance(v, list) else v for v in (mean, deviation))
        noise = noise if name != "normal" else deviation * noise
        return noise if isinstance(mean, int | float) and not mean else mean + noise

    def _chosen(self, source: Any, name: str, draw: Any, args: Any, kwargs: Any) -> Any:
        """A choice that is no Poisson draw. One that a batch's records cause shifts no other."""
        state, site = self.state, self.state.site()
        if state.is_paired and (site in state.spec.per_record or state.has_units):
            return _undrawn(source, draw, args, kwargs)
        result, seed = draw(*args, **kwargs), self._seed_of(source)
        self.draws.count(site, np.size(result) if isinstance(result, np.ndarray) else 1)
        sizes, self.sizes = self.sizes, None
        if name == "multinomial" and np.ndim(result) == 1 and len(args) > 1 and not np.ptp(args[1]):
            bins = self.samplers.allocated(
                np.repeat(np.arange(len(result)), result), len(result), seed
            )
            result = self.sizes = np.bincount(bins, minlength=len(result))
        elif name == "permutation" and sizes is not None and np.shape(result) == (sizes.sum(),):
            bins = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(result)]
            self.draws.batches.allocated(bins, len(sizes), seed, self.sizes_place)
        elif name in ("integers", "randint") and np.ndim(result) and not kwargs.keys() - {"size"}:
            ends = args[: 2 if np.ndim(args[1:2]) == 1 else 1]
            if all(isinstance(end, int) for end in ends) and (len(ends) == 1 or not ends[0]):
                return self.samplers.allocated(result, ends[-1], seed)
        self.sizes_place = state.place()
        return result

    def _sampled(self, source: Any, name: str, draw: Any, args: Any, kwargs: Any) -> Any:
        """The result of a choice that is a Poisson draw or a part of one, or else None."""
        if name not in ("binomial", "choice", "permutation"):
            return None
        if name == "binomial":
            result = draw(*args, **kwargs)
            count, rate = (kwargs[k] if k in kwargs else args[i] for i, k in enumerate("np"))
            if np.ndim(result) == 1 and len(result) >= FEWEST_RECORDS and np.all(count == 1):
                mask = self.samplers.masked(result > 0, rate, self._seed_of(source))
                return mask.astype(result.dtype)
            if np.ndim(result):
                return result
            return self.samplers.size_drawn(result, count, rate, self._seed_of(source))
        given = dict(zip(("a", "size", "replace", "p"), args, strict=False)) | kwargs
        pool = given.get("a", given.get("x"))
        is_distinct = name == "permutation" or not given.get("replace", True)
        size = int(pool) if isinstance(pool, int | np.integer) else len(pool)
        if not (is_distinct and self.samplers.awaits(size)) or given.get("p") is not None:
            return None
        if np.ndim(pool) > 1 or (
            name == "choice" and not isinstance(given.get("size"), int | np.integer)
        ):
            return None
        args = (size, *args[1:])
        kwargs = {key: value for key, value in kwargs.items() if key not in ("a", "x")}
        # What follows in a paired run must not depend on the batch's size.
        places = (
            _undrawn(source, draw, args, kwargs) if self.state.is_paired else draw(*args, **kwargs)
        )
        if np.ndim(pool) == 0:
            return self.samplers.chosen(places, size)
        return np.asarray(pool)[self.samplers.chosen(places, size, np.asarray(pool))]

    def _python_source(self, args: tuple[Any, ...]) -> Any:
        return args[0] if args and isinstance(args[0], random.Random) else random

    def _python_uniform(self, draw: Callable[..., float], *args: Any) -> float:
        if self.arrays.is_idle or self.state.calls or not self.state.is_in_users_code():
            return draw(*args)
        seed = self._seed_of(self._python_source(args))
        return self.samplers.coin(draw(*args), lambda: draw(*args), seed)

    def _python_choice(self, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        source, state = self._python_source(args), self.state
        is_plain = isinstance(source, random.SystemRandom) or state.calls or state.fetches
        if self.arrays.is_idle or is_plain or not state.is_in_users_code():
            return draw(*args, **kwargs)
        return self._chosen(source, "", draw, args, kwargs)

    def _python_gaussian(self, draw: Callable[..., float], *args: Any, **kwargs: Any) -> Any:
        source = self._python_source(args)
        own, args = args[: source is not random], args[source is not random :]
        given = dict(zip(("mu", "sigma"), args, strict=False)) | kwargs

        def standard(*_: Any) -> float:
            return draw(*own, 0.0, 1.0)

        if self._is_ignored() or self.state.calls or self.state.fetches:
            return draw(*own, *args, **kwargs)
        return self._gaussian(
            source, "normal", standard, (given.get("mu", 0), given.get("sigma", 1)), {}
        )

    def _unfollowed(self, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = draw(*args, **kwargs)
        if not self.state.is_busy:
            self.state.note_noise(np.shape(result))
            self._loose()
        return result

    def _loose(self) -> None:
        state = self.state
        if state.has_begun and not (state.is_busy or state.fetches or state.calls):
            state.ledger.loose_noise = state.ledger.loose_noise or state.line() or "a library"


def _undrawn(source: Any, draw: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A draw that leaves its generator as it was."""
    if isinstance(source, np.random.Generator):
        before = source.bit_generator.state
        result, source.bit_generator.state = draw(*args, **kwargs), before
        return result
    spelling = "_" * hasattr(source, "get_state")
    before, result = getattr(source, f"get{spelling}state")(), draw(*args, **kwargs)
    getattr(source, f"set{spelling}state")(before)
    return result


def _as_seed(given: Any) -> int:
    """One number for a seed. If none is given, it is a new one, as the generator's is."""
    if given is None:
        return random.SystemRandom().getrandbits(63)
    return int(given) if isinstance(given, int | np.integer) else abs(number(digest(given)))


def _is_unit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    low, high = (
        kwargs.get(k, args[i] if len(args) > i else i) for i, k in enumerate(("low", "high"))
    )
    return np.ndim(low) == np.ndim(high) == 0 and (low, high) == (0, 1)
