"""The resume loop: take each job's result from the store, or else run the job and store it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dpaudit.execution.executor import Executor
from dpaudit.execution.progress import progress

Arrays = dict[str, np.ndarray]


class Call(ABC):
    """A job whose result is a block of arrays, stored under `name`."""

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

    def run(self, calls: Sequence[Call], label: str = "") -> list[Arrays]:
        """The calls' results, in order. With a `label`, progress is shown under it."""
        found = {}
        for call in calls:
            stored = self.store.load_block(call.name)
            if stored and call.is_whole(stored):
                found[call.name] = stored
        missing = [call for call in calls if call.name not in found]
        total = sum(call.trainings for call in calls)
        done = total - sum(call.trainings for call in missing)
        with progress(label, done, total, self.show_progress and bool(label)) as advance:
            for call, result in self.executor.require(missing):
                self.store.save_block(call.name, result)
                found[call.name] = result
                advance(call.trainings)
        return [found[call.name] for call in calls]
