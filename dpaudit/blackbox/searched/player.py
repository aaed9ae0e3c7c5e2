"""The user's function in its worker: loading it, seeding it, and running it on a pair."""

import collections
import contextlib
import copy
import functools
import gc
import logging
import os
import pickle
import random
import sys
import sysconfig
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from dpaudit.blackbox.searched.neighbours import Pair
from dpaudit.blackbox.searched.source import MODULES
from dpaudit.blackbox.seeding import seed_everything
from dpaudit.core import plugins, randomness

_LAZY = {types.GeneratorType, map, filter, zip}
_MOST_VISITED = 200_000
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]),
    *(folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))),
)


@dataclass(frozen=True)
class PlayerInputs:
    """What every worker is sent."""

    code: str | bytes
    """The function, as `file.py:name` or pickled."""
    given: dict[str, Any]
    """The user's `data` or `neighbours`, by that name."""
    definitions: dict[str, str]
    """The source of the other names that pairs and events use."""
    seed: int
    delta: float

    def names(self) -> dict[str, Any]:
        found = MODULES | self.given
        for name, written in self.definitions.items():
            found[name] = eval(written, found)
        return found


class Player:
    def __init__(self, setup: PlayerInputs) -> None:
        self.setup, self.names, self.is_warm = setup, setup.names(), False
        self.function, self.is_lazy = self._loaded(), False
        entropy = os.urandom
        # A forked child would repeat its parent's stream.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: _draw_entropy_from(entropy))

    def _loaded(self) -> Callable[[Any], Any]:
        self.generators: list[Any] | None = None
        if isinstance(code := self.setup.code, bytes):
            return pickle.loads(code)
        return plugins.load(code, "check", afresh=True)

    def seed(self, key: tuple[int, ...], afresh: bool = False) -> np.random.Generator:
        """Give all the randomness within reach a stream of its own, and return one more.

        Otherwise each worker would repeat the draws of a generator that is made on import, or that
        came in a pickle. Loading `afresh` also forgets caches, and noise that is drawn only once.
        """
        rng = randomness.generator(np.random.SeedSequence(self.setup.seed, spawn_key=key))
        _draw_entropy_from(random.Random(int(rng.integers(2**63))).randbytes)
        if afresh:
            seed_everything(rng)
            self.function = self._loaded()
        if self.generators is None:
            self.generators = list(_generators(self.function))
        own, order = rng.spawn(2)
        for generator in self.generators:
            _reseed(generator, int(own.integers(2**63)))
        seed_everything(rng)
        return order

    def warm_up(self, pair: Pair) -> None:
        """Let the function make its imports and its generators, which are then looked for."""
        if not self.is_warm:
            self.is_warm = True
            list(self.outputs(pair, [True]))
            self.generators = None

    def outputs(self, pair: Pair, order: list[bool]) -> Iterator[tuple[bool, Any]]:
        """Yield whether the run was on the first data set, and its output or exception.

        Each entry of `order` is a couple of runs, and says if it begins with the first. So whatever
        drifts with time is alike on both.
        """
        with plugins.user_code("Making the data sets in the data's own types"):
            copies = [_copier(eval(written, self.names)) for written in (pair.second, pair.first)]
        function = self.function
        for begins in order:
            for is_first in (begins, not begins):
                try:
                    output = function(copies[is_first]())
                    if type(output) in _LAZY:
                        self.is_lazy, output = True, list(output)
                except (Exception, SystemExit) as error:
                    output = error
                yield is_first, output


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence what the function would print in each of a million runs."""
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def kept(output: Any) -> Any:
    """The output as it is now, should the next run change it: a model that is fitted again."""
    kind = type(output)
    if kind in (float, int, bool, str) or isinstance(output, np.generic):
        return output
    if isinstance(output, BaseException):
        output.__traceback__ = output.__context__ = None
        return output
    if kind is dict:
        return {key: _shallow(value) for key, value in output.items()}
    return kind(map(_shallow, output)) if kind in (list, tuple) else _shallow(output)


def _shallow(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if (hasattr(value, "fit") and hasattr(value, "__dict__")) or type(value) in (list, dict):
        with contextlib.suppress(Exception):
            return copy.copy(value)
    return value


def _copier(data: Any) -> Callable[[], Any]:
    """What gives each run its own data, which it may change."""
    if isinstance(data, np.ndarray | pd.DataFrame | pd.Series):
        return data.copy
    if isinstance(data, int | float | str):
        return lambda: data
    if isinstance(data, list) and all(isinstance(item, int | float | str) for item in data):
        return data.copy
    return functools.partial(pickle.loads, cloudpickle.dumps(data))


def _draw_entropy_from(source: Callable[[int], bytes]) -> None:
    """Set where `secrets`, and NumPy's generators that have no seed, get their bytes."""
    os.urandom = random._urandom = source  # type: ignore[attr-defined]


def _generators(function: Any) -> Iterator[Any]:
    """The generators that the function can reach outside of libraries, in a fixed order."""
    torch = sys.modules.get("torch")
    kinds = (np.random.BitGenerator, random.Random, *([torch.Generator] if torch else []))
    seen: set[int] = set()
    queue = collections.deque([function])
    while queue and len(seen) < _MOST_VISITED:
        if id(thing := queue.popleft()) in seen:
            continue
        seen.add(id(thing))
        if issubclass(type(thing), kinds):
            yield thing
        elif not _is_a_librarys(thing):
            queue.extend(gc.get_referents(thing))


def _is_a_librarys(thing: Any) -> bool:
    """Whether it is a library's class or module, or the names of one."""
    if issubclass(type(thing), type):
        thing = getattr(sys.modules.get(thing.__module__), "__dict__", None)
    if type(thing) is not dict or thing.get("__spec__") is None:
        return type(thing) in (logging.Logger, types.FrameType)
    return str(thing.get("__file__") or _LIBRARIES[0]).startswith(_LIBRARIES)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)
