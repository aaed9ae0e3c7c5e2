"""The jobs of a search. Outputs stay in the worker, and only counts of them are stored."""

import contextlib
import functools
import inspect
import time
import zlib
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from dpaudit.blackbox.searched import events, source
from dpaudit.blackbox.searched.features import Features
from dpaudit.blackbox.searched.neighbours import Pair
from dpaudit.blackbox.searched.player import Player, PlayerInputs, kept, quiet
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError
from dpaudit.execution.resume import Arrays, Call

_HELD_BYTES = 100_000_000  # Of the outputs of one pilot, as they would be pickled.
_STANDS_OUT = 4  # Times the usual difference between two runs on the same data.
_TIMES = ("seconds", "each", "each_counted")


def server(setup: PlayerInputs) -> Callable[["_Job"], Arrays]:
    player = Player(setup)
    try:
        inspect.signature(player.function).bind(None)
    except TypeError:
        raise AuditError(
            "check: with --data or neighbours, the function must take one argument, the data. For "
            "train(model, dataset), give --records in their place."
        ) from None
    except ValueError:  # A compiled function may have no signature.
        pass
    return functools.partial(_served, player)


def _served(player: Player, job: "_Job") -> Arrays:
    began = time.monotonic()
    with quiet():
        found = job.run(player)
    return {
        key: np.asarray(value)
        for key, value in (found | {"seconds": time.monotonic() - began}).items()
    }


@dataclass(frozen=True)
class _Job(Call):
    pair: Pair

    @abstractmethod
    def run(self, player: Player) -> dict[str, Any]: ...

    def order(self, player: Player, couples: int, load: int | None = None) -> list[bool]:
        """Seed the function for this job alone, and say how each couple of runs begins.

        With the number of a `load`, the function is first loaded afresh.
        """
        player.warm_up(self.pair)
        rng = player.seed((load or 0, *self.name.encode()), afresh=load is not None)
        return (rng.random(couples) < 0.5).tolist()

    def repeats(self, stored: Arrays, fresh: Arrays) -> bool:
        return super().repeats(stored, {k: (stored if k in _TIMES else fresh)[k] for k in stored})


@dataclass(frozen=True)
class Twin(_Job):
    """The first runs of a process: as the function comes, and then with its generators seeded."""

    index: int

    @property
    def name(self) -> str:
        return f"twin-{self.index}"

    def run(self, player: Player) -> dict[str, Any]:
        before = self._outputs(player, [True] * 256)
        if all(isinstance(output, BaseException) for output in before):
            with plugins.user_code("The function, on the data as they were given,"):
                raise before[0]
        player.is_warm, player.generators = True, None
        order = self.order(player, 256)
        began = time.monotonic()
        after = self._outputs(player, [True] * len(order))
        each = (time.monotonic() - began) / len(after)
        return {
            "before": list(map(_digest, before)),
            "after": list(map(_digest, after)),
            "each": each,
        }

    def _outputs(self, player: Player, order: list[bool]) -> list[Any]:
        began, found = time.monotonic(), []
        for _, output in player.outputs(self.pair, order):
            found.append(output if isinstance(output, BaseException) else kept(output))
            if time.monotonic() - began > (0.1 if len(found) >= 12 else 3) and not len(found) % 2:
                break
        return found


def _pickled(output: Any) -> bytes:
    try:
        return cloudpickle.dumps(output)
    except Exception:
        return type(output).__name__.encode().ljust(1000)


def _digest(output: Any) -> int:
    return zlib.crc32(_pickled(output))


@dataclass(frozen=True)
class Pilot(_Job):
    """Runs on both data sets of a pair, from which an event is learned."""

    number: int
    """The pair's, among those that were tried."""
    couples: int
    is_bold: bool = True
    """Whether it looks for a violation, and not for the surest bound."""
    patience: float = float("inf")
    """The seconds after which it makes do with fewer."""

    @property
    def name(self) -> str:
        return f"{'pilot' if self.is_bold else 'choice'}-{self.number:04d}-{self.couples}"

    @property
    def kind(self) -> str:
        return "pilot"

    @property
    def trainings(self) -> int:
        return 2 * self.couples

    def _record(self, player: Player) -> dict[Any, Any] | None:
        if self.pair.is_crafted and isinstance(player.names["data"], pd.DataFrame):
            return eval(self.pair.first, player.names).iloc[-1:].to_dict("records")[0]
        return None

    def run(self, player: Player) -> dict[str, Any]:
        order, worlds, outputs = self.order(player, self.couples), [], []
        player.is_lazy = False
        began, most = time.monotonic(), self.trainings
        for world, output in player.outputs(self.pair, order):
            worlds.append(world)
            outputs.append(kept(output))
            if (count := len(outputs)) == 4:
                most = max(32, _HELD_BYTES // (200 + max(len(_pickled(one)) for one in outputs)))
            if not count % 2 and (count >= most or time.monotonic() - began > self.patience):
                break
        each = (time.monotonic() - began) / len(outputs)
        features, is_first = (
            Features.of(outputs, player.names, self._record(player)),
            np.array(worlds),
        )
        event = events.of_a_mark(features, is_first, self.pair.marks, player.setup.delta)
        event = event or events.learn(
            features, is_first, events.Aim(player.setup.delta, self.is_bold)
        )
        happens, began = _test_of(event.source, player), time.monotonic()
        tried = len(list(map(happens, outputs[:16])))
        counted = each + (time.monotonic() - began) / tried
        if sorted(event.hits) == [0, len(outputs) // 2]:  # Its couples will each get a fresh load.
            began = time.monotonic()
            list(player.outputs(self.pair, self.order(player, 1, load=1)))
            counted = (time.monotonic() - began) / 2
        columns = features.columns.values()
        return {
            "couples": len(outputs) // 2,
            "hits": event.hits,
            "merit": event.merit,
            "each": each,
            "each_counted": counted,
            "unread": ", ".join(features.unread),
            "is_constant": all(
                _is_constant(one[w]) for one in columns for w in (is_first, ~is_first)
            ),
            "second_fails": _fails(features, outputs, ~is_first),
            "holds_seed": features.holds_seed,
            "is_lazy": player.is_lazy,
            "_event": event.source,  # It may hold a value from the data.
        }


@dataclass(frozen=True)
class Glance(_Job):
    """Two couples of runs on each of many pairs, which show where the output moves the most."""

    number: int
    pairs: tuple[Pair, ...]
    by_one_feature: bool

    @property
    def name(self) -> str:
        return f"glance-{self.number}"

    @property
    def trainings(self) -> int:
        return 4 * len(self.pairs)

    def run(self, player: Player) -> dict[str, Any]:
        self.order(player, 0)
        outputs = [kept(one) for p in self.pairs for _, one in player.outputs(p, [True, True])]
        columns = [*Features.of(outputs, player.names).columns.values(), np.zeros(len(outputs))]
        matrix = np.array(columns)
        matrix = np.concatenate([np.nan_to_num(matrix).clip(-1e150, 1e150), np.isnan(matrix)])
        runs = matrix.reshape(len(matrix), len(self.pairs), 2, 2)  # By couple, then by data set.
        noise = np.abs(runs[:, :, 0] - runs[:, :, 1]).mean(axis=(1, 2))[:, None]
        moved = np.abs(runs[..., 0] - runs[..., 1]).min(axis=2)
        sizes = np.minimum(moved / (noise + 1e-100), 1000)
        sizes *= sizes > _STANDS_OUT
        return {"sizes": sizes.max(axis=0) if self.by_one_feature else sizes.sum(axis=0)}


def _is_constant(values: np.ndarray) -> bool:
    return bool((values == values[0]).all() or np.isnan(values).all())


def _fails(features: Features, outputs: list[Any], world: np.ndarray) -> bool:
    """Whether one world's runs all raise, or all lack a number that the other's all have."""
    if all(isinstance(outputs[place], BaseException) for place in np.flatnonzero(world)):
        return True
    return any((np.isfinite(one) == ~world).all() for one in features.columns.values())


def _test_of(event: str, player: Player) -> Callable[[Any], bool]:
    condition = source.function(event, player.names)

    def happens(output: Any) -> bool:
        with contextlib.suppress(Exception):
            return bool(condition(output))
        return False

    return happens


@dataclass(frozen=True)
class Count(_Job):
    """Fresh runs, in which an event that was fixed beforehand is counted."""

    event: str
    pilot: str
    """The name of the pilot that learned it."""
    attempt: int
    start: int
    couples: int
    loads: int
    """How often the function is loaded again: not at all, once, or for every couple."""

    @property
    def name(self) -> str:
        return f"count-{self.attempt}-{self.pilot}-{self.start}-{self.couples}"

    @property
    def kind(self) -> str:
        return "count"

    @property
    def trainings(self) -> int:
        return 2 * self.couples

    def run(self, player: Player) -> dict[str, Any]:
        happens, hits = _test_of(self.event, player), [0, 0]
        for load in range(parts := max(self.loads, 1)):
            order = self.order(player, self.couples // parts, load if self.loads else None)
            for is_first, output in player.outputs(self.pair, order):
                hits[not is_first] += happens(output)
        return {"hits": hits}
