"""JAX's random draws. A key decides its numbers, so one key is one draw, wherever it is used."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from jax._src import core
from torch import Tensor

from dpaudit.tracing.ledger import Dependency, is_guessable
from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.batches import FEWEST_RECORDS
from dpaudit.tracing.watch.draws import HELD, DrawWatch
from dpaudit.tracing.watch.forms import Draw
from dpaudit.tracing.watch.jax.values import JaxValue, Opaque, ValueWatch, label_of
from dpaudit.tracing.watch.labels import CONSTANT
from dpaudit.tracing.watch.state import WatchState, around, digest, number

_MOST_KEYS = 20_000
_CHOICES = ("_shuffle", "_randint", "_binomial")


class KeyWatch:
    def __init__(self, state: WatchState, values: ValueWatch, draws: DrawWatch) -> None:
        self.state, self.values, self.draws = state, values, draws
        self.gaussian: collections.OrderedDict[int, Draw] = collections.OrderedDict()
        self.compiled: dict[Any, Any] = {}
        self.seeds: set[int] = set()

    def watch(self) -> None:
        def seeded(make: Callable[..., Any], seed: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(seed, int | np.integer):
                self.seeds.add(abs(int(seed)))
                self.state.secrets |= set() if is_guessable(int(seed)) else {int(seed)}
            return make(seed, *args, **kwargs)

        for name in ("key", "PRNGKey"):
            around(jax.random, name, seeded)

    def drawn(self, name: str, jaxpr: Any, args: list[JaxValue]) -> list[JaxValue] | None:
        """The results of one of `jax.random`'s samplers, or None for any other function."""
        key = next((one for one in args if isinstance(one, Opaque)), None)
        is_sampler = "/_src/random" in (jaxpr.jaxpr.debug_info.func_src_info or "").replace(
            "\\", "/"
        )
        if key is None or not is_sampler or not name.startswith("_"):
            return None
        if jaxpr not in self.compiled:
            self.compiled[jaxpr] = jax.jit(core.jaxpr_as_fun(jaxpr))
        results = self.values.computed(self.compiled[jaxpr], args)
        if isinstance(result := results[0], Tensor) and "threefry" not in name and result.numel():
            with self.state.busy():
                self._note(name, key, result, [one for one in args if one is not key])
        return results

    def _note(self, name: str, key: Opaque, result: Tensor, args: list[JaxValue]) -> None:
        state, draws, site = self.state, self.draws, self.state.site()
        words = np.asarray(self.values.natively(jax.random.key_data, key.array))
        place = number(digest(words))
        seed = None if state.ledger.steps else self._seed(key, place)
        label = None
        for one in args:
            label = labels.join(label, label_of(one))
        labels.note_of(result).label = (
            label if labels.is_data(label) else CONSTANT if state.has_begun else None
        )
        numbers = [self.values.native(one) for one in args]
        is_row = result.dim() == 1 and len(result) >= FEWEST_RECORDS
        if state.calls or site in state.spec.per_record:
            state.ledger.has_other_noise |= name != "_bernoulli"
            return self._hold(name, result, numbers) if state.is_paired else None
        if state.has_begun and name == "_normal" and len(state.ledger.steps) < 2:
            state.secrets |= {one for one in self.values.lineage(key) if not is_guessable(one)}
        is_distinct = len(np.unique(flat := words.reshape(-1, words.shape[-1]), axis=0)) == len(
            flat
        )
        if name == "_normal" and is_distinct:
            draws.count(site, result.numel())
            draws.marked(result, self._gaussian(site, place, seed), 1.0)
            return None
        draws.states.append(place)
        draws.count(site, result.numel())
        if name == "_binomial" and not result.dim():
            result.fill_(
                draws.samplers.size_drawn(int(result), int(numbers[0]), float(numbers[1]), seed)
            )
        elif name == "_shuffle" and np.array_equal(numbers[0], np.arange(len(result))):
            result.copy_(torch.from_numpy(draws.samplers.chosen(result.numpy(), len(result))))
        elif name == "_randint" and not numbers[0].any() and not numbers[1].ndim:
            result.copy_(
                torch.from_numpy(draws.samplers.allocated(result.numpy(), int(numbers[1]), seed))
            )
        elif name == "_bernoulli" and is_row and not draws.batches.is_of_batch(len(result)):
            draws.masked(result, numbers[0], seed, site)
        elif name not in _CHOICES:
            is_unit = name == "_uniform" and all(map(np.all, (numbers[0] == 0, numbers[1] == 1)))
            if is_unit and is_row and not draws.batches.is_of_batch(len(result)):
                draws.uniform = labels.note_of(result), seed, site
            if state.has_begun:
                labels.note_of(result).add(labels.of_source(Dependency("draw", site, state.line())))
            elif name not in ("_uniform", "_bernoulli", "_truncated_normal"):
                state.note_noise(result.shape)
        return None

    def _seed(self, key: Opaque, place: int) -> int:
        """The seed that a key came from, if that can be guessed, or else the key's digest.

        Two runs share that digest if their seed is fixed.
        """
        seeds = self.values.lineage(key) & self.seeds
        return next(filter(is_guessable, seeds), abs(place))

    def _gaussian(self, site: object, place: int, seed: int | None) -> Draw:
        if place not in self.gaussian:
            self.gaussian[place] = self.draws.new(site, place, seed)
            if len(self.gaussian) > _MOST_KEYS:
                self.gaussian.popitem(last=False)
        return self.gaussian[place]

    def _hold(self, name: str, result: Tensor, numbers: list[Any]) -> None:
        """A paired run gives every record the same."""
        if name == "_uniform":
            result.copy_(torch.as_tensor((numbers[0] + numbers[1]) * HELD))
        elif name == "_randint":
            result.copy_(torch.as_tensor(numbers[0]))
        elif result.is_floating_point() or name == "_bernoulli":
            result.fill_(HELD if result.is_floating_point() else True)
