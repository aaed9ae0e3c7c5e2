"""The interface of everything that runs jobs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dpaudit.core.errors import UserCodeError

Prepare = Callable[[], Callable[[Any], Any]]
"""A factory of the function that serves an executor's calls. Each process calls it once."""


@dataclass(frozen=True)
class Failure:
    """The result of a call that raised, timed out or took its process down."""

    message: str
    crashed: bool = False


class Executor(ABC):
    """A place to call one function many times. Leaving its `with` block ends its processes."""

    timeout: float = math.inf
    """Seconds allowed for one call."""
    side_by_side = False
    """Whether two calls made together are sure to get a process each."""

    @abstractmethod
    def map(self, calls: Iterable[Any], timeout: float | None = None) -> Iterator[tuple[Any, Any]]:
        """Yield each call with its result or `Failure`, as they finish."""

    @abstractmethod
    def restart(self) -> None:
        """Give later calls new processes."""

    @property
    def width(self) -> int:
        """How many calls it makes at once."""
        return 1

    def most_on_one_machine(self) -> int:
        """How many of its calls may share one machine's GPU."""
        return 1

    def require(
        self, calls: Iterable[Any], timeout: float | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each call with its result, and raise at the first `Failure`."""
        for call, result in self.map(calls, timeout):
            if isinstance(result, Failure):
                raise UserCodeError(result.message)
            yield call, result

    def attempt(self, calls: Sequence[Any], timeout: float | None = None) -> list[Any]:
        """The calls' results in order, with None for each `Failure`."""
        done = dict(self.map(calls, timeout))
        return [None if isinstance(done[call], Failure) else done[call] for call in calls]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.restart()
