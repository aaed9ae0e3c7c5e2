"""The resume loop: take each job's result from the store, or else run the job and store it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from dpaudit.execution.executor import Executor, Failure
from dpaudit.execution.progress import progress

Arrays = dict[str, np.ndarray]


class Call(ABC):
    """A job whose result is a block of arrays, stored under `name`.

    Those whose names begin with an underscore are private, and are not stored.
    """

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def trainings(self) -> int:
        """The number of models that it trains, which is its step on the progress bar."""
        return 1

    def is_whole(self, stored: Arrays) -> bool:
        """Whether a block that was stored under this name is this call's whole result."""
        return True

    @property
    def kind(self) -> str:
        """Its name without its number. One call of each kind shows that the code is unchanged."""
        return self.name.rstrip("0123456789")

    def witness(self, stored: Arrays) -> tuple["Call", Arrays]:
        """A call that confirms this one's `stored` result, and what that call gave then."""
        return self, stored

    def repeats(self, stored: Arrays, fresh: Arrays) -> bool:
        """Whether running it again gave the stored result, but for rounding."""
        return stored.keys() == fresh.keys() and all(_close(stored[k], fresh[k]) for k in stored)

    def resembles(self, stored: Arrays, fresh: Arrays) -> bool:
        """Whether the two could be one result from processors that round differently."""
        return self.repeats(stored, fresh)


def _close(stored: np.ndarray, fresh: np.ndarray) -> bool:
    if stored.shape != np.shape(fresh) or stored.dtype.kind != "f":
        return np.array_equal(stored, fresh)
    finite = stored[np.isfinite(stored)]
    tolerance = 1e-4 * finite.std() if finite.size else 0
    return np.allclose(stored, fresh, rtol=1e-6, atol=tolerance, equal_nan=True)


class Stale(Exception):
    """A stored call gave another result when it was run again."""


class Blocks(Protocol):
    """A store of finished calls."""

    def load_block(self, name: str) -> Arrays | None: ...

    def save_block(self, name: str, arrays: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class Runner:
    """An executor whose results are kept in `store` as they finish."""

    executor: Executor
    store: Blocks
    show_progress: bool
    confirms: bool = False
    """Whether to run one stored call of each kind again, as the user's code may have changed."""
    rounds_otherwise: bool = False
    """Whether the stored calls may come from other arithmetic. They are then confirmed loosely."""
    reused: set[str] = field(default_factory=set)
    """The names of the calls that were taken from the store."""
    _confirmed: set[str] = field(default_factory=set)
    _made: set[str] = field(default_factory=set)

    def run(
        self, calls: Sequence[Call], label: str = "", timeout: float | None = None
    ) -> list[Arrays]:
        """The calls' results, in order. With a `label`, progress is shown under it."""
        return self._resumed(calls, label, lambda missing: self.executor.require(missing, timeout))

    def attempt(self, calls: Sequence[Call], label: str, timeout: float) -> list[Arrays | Failure]:
        """The same, with a `Failure` for each call that raises, crashes or passes `timeout`."""
        return self._resumed(calls, label, lambda missing: self.executor.map(missing, timeout))

    def _resumed(
        self,
        calls: Sequence[Call],
        label: str,
        make: Callable[[list[Call]], Iterator[tuple[Any, Any]]],
    ) -> list[Any]:
        found = {}
        for call in calls:
            stored = self.store.load_block(call.name)
            if stored and call.is_whole(stored):
                found[call.name] = stored
        earlier = found.keys() - self._made
        self._confirm([call for call in calls if call.name in earlier], found)
        missing = [call for call in calls if call.name not in found]
        total = sum(call.trainings for call in calls)
        done = total - sum(call.trainings for call in missing)
        with progress(label, done, total, self.show_progress and bool(label)) as advance:
            for call, result in make(missing):
                if not isinstance(result, Failure):
                    public = {key: one for key, one in result.items() if key[0] != "_"}
                    self.store.save_block(call.name, public)
                self._made.add(call.name)
                found[call.name] = result
                advance(call.trainings)
        return [found[call.name] for call in calls]

    def _confirm(self, stored: list[Call], found: dict[str, Arrays]) -> None:
        if self.confirms or self.rounds_otherwise:
            due = {call.kind: call for call in stored[::-1] if call.kind not in self._confirmed}
            witnesses = [call.witness(found[call.name]) for call in due.values()]
            expected = {call.name: arrays for call, arrays in witnesses}
            for call, result in self.executor.require(call for call, _ in witnesses):
                agree = call.resembles if self.rounds_otherwise else call.repeats
                if not agree(expected[call.name], result):
                    raise Stale
                self._confirmed.add(call.kind)
        self.reused.update(call.name for call in stored)
