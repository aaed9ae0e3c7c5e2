"""Running the user's code in other processes, where it can hang or crash without harm."""

import collections
import concurrent.futures as futures
import contextlib
import multiprocessing
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
import loky

from dpaudit.core.errors import AuditError, UserCodeError
from dpaudit.game import workers

_START_SECONDS = 300  # Importing torch and the user's file is not part of a call's time.


@dataclass(frozen=True)
class Failure:
    """A call that raised, timed out or took its process down."""

    message: str
    crashed: bool = False


class Calls(ABC):
    """Somewhere to call one function, which `prepare()` gives once in each process."""

    timeout: float
    """Seconds for one call."""
    side_by_side = False
    """Whether two calls made together are sure to get a process each."""

    @abstractmethod
    def map(self, calls: Iterable[Any], timeout: float | None = None) -> Iterator[tuple[Any, Any]]:
        """Yield each call with its result or `Failure`, as they finish."""

    @abstractmethod
    def restart(self) -> None:
        """Give later calls new processes."""

    def require(self, calls: Iterable[Any]) -> Generator[tuple[Any, Any], None, None]:
        """The same as `map`, for calls that must succeed."""
        for call, result in self.map(calls):
            if isinstance(result, Failure):
                raise UserCodeError(result.message)
            yield call, result


class Sandbox(Calls):
    """`size` local processes, with these further variables in their `environment`."""

    def __init__(
        self,
        prepare: Callable[[], Callable[[Any], Any]],
        size: int,
        timeout: float,
        environment: dict[str, str] | None = None,
    ) -> None:
        if not timeout > 0:
            raise AuditError(f"timeout: should be a positive number of seconds (got {timeout}).")
        self.payload, self.timeout = workers.pickled(prepare), timeout
        self.pools: list[Any] = [None] * size
        self.side_by_side = size > 1
        self.environment = environment or (workers.ONE_THREAD if size > 1 else {})

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *error: object) -> None:
        self.restart()

    def restart(self, *slots: int) -> None:
        """End these processes, or all. The next call starts new ones."""
        for slot in slots or range(len(self.pools)):
            if self.pools[slot] is not None:
                self.pools[slot].shutdown(kill_workers=True)
                self.pools[slot] = None

    def map(self, calls: Iterable[Any], timeout: float | None = None) -> Iterator[tuple[Any, Any]]:
        waiting, timeout = collections.deque(calls), timeout or self.timeout
        running: dict[futures.Future[Any], tuple[int, Any, float]] = {}
        while waiting or running:
            busy = {slot for slot, _, _ in running.values()}
            idle = [slot for slot in range(len(self.pools)) if slot not in busy][: len(waiting)]
            self._start(idle)
            for slot in idle:
                call = waiting.popleft()
                running[self.pools[slot].submit(_call, call)] = (
                    slot,
                    call,
                    time.monotonic() + timeout,
                )
            left = min(deadline for _, _, deadline in running.values()) - time.monotonic()
            futures.wait(running, min(max(left, 0), 3600), futures.FIRST_COMPLETED)
            for future, (slot, call, deadline) in list(running.items()):
                if future.done() or time.monotonic() >= deadline:
                    del running[future]
                    yield call, self._outcome(future, slot, timeout)

    def _start(self, slots: list[int]) -> None:
        starting = {}
        for slot in slots:
            if self.pools[slot] is None:
                self.pools[slot] = loky.ProcessPoolExecutor(1, env=self.environment)
                starting[slot] = self.pools[slot].submit(_prepare, self.payload, os.getpid())
        for slot, future in starting.items():
            limit = min(self.timeout + 30, _START_SECONDS)
            futures.wait([future], limit)
            if isinstance(result := self._outcome(future, slot, limit), Failure):
                raise UserCodeError(result.message)

    def _outcome(self, future: futures.Future[Any], slot: int, timeout: float) -> Any:
        if not future.done():
            self.restart(slot)
            return Failure(f"The code timed out after {timeout:g} s. --timeout sets that limit.")
        try:
            return future.result()
        except loky.BrokenProcessPool:
            self.restart(slot)
            return Failure(
                "The code ended its process: it crashed, exited or ran out of memory.", crashed=True
            )


_serve: Callable[[Any], Any]  # Set once in each process.


def _prepare(payload: bytes, parent: int) -> Failure | None:
    global _serve
    workers.attach_to(parent)
    if sys.platform == "linux":  # What a data loader's own workers expect.
        multiprocessing.set_start_method("fork", force=True)
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        _serve = cloudpickle.loads(payload)()
    except AuditError as error:
        return Failure(str(error))
    return None


def _call(call: Any) -> Any:
    try:
        return _serve(call)
    except AuditError as error:
        return Failure(str(error))
    finally:
        sys.stdout.flush()
