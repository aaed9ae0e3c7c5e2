"""The executors on this machine: one for our own training, and a sandbox for the user's code."""

import collections
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any

import loky

from dpaudit.core import memory
from dpaudit.core.errors import AuditError, UserCodeError
from dpaudit.execution.executor import Executor, Failure, Prepare
from dpaudit.execution.worker import ONE_THREAD, Worker, pickled

_WORKER_BYTES = 400 << 20  # An interpreter with torch loaded.
_WORTH_WORKERS = 4.0  # Seconds of work below which starting processes gains nothing.
_START_SECONDS = 300  # Importing torch and the user's file is not part of a call's time.
# Loky replaces a worker that grows after its first task, and these get torch and data after theirs.
_KEPT_WARM = ONE_THREAD | {"LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"}
_WORKER_DIED = (
    "A worker process died, perhaps for lack of memory. Finished work is kept: run the same "
    "command again, with fewer --workers."
)


def fitting(wanted: int, bytes_each: int = 0) -> int:
    """As many of the `wanted` processes as there is memory for, and at least one."""
    return max(1, min(wanted, memory.available() // (_WORKER_BYTES + bytes_each)))


class WarmWorkers:
    """Workers that outlast the pools that use them. Each starts once, and can start early."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []

    def preload(self, count: int, module: str) -> None:
        """Start `count` workers, which import `module` while this process does other things."""
        for worker in self.first(count):
            worker.preload(module)

    def first(self, count: int) -> list[Worker]:
        self.workers += [Worker(b"", _KEPT_WARM) for _ in range(count - len(self.workers))]
        return self.workers[:count]

    def close(self) -> None:
        while self.workers:
            self.workers.pop().stop()


class LocalPool(Executor):
    """This process and `size - 1` workers, for trusted code. Calls have no time limit.

    With no `size`, it times the first call and starts as many workers as pay off, given that each
    call needs `bytes_each` of memory. Workers from `warm` go on running after the pool's end.
    """

    def __init__(
        self,
        prepare: Prepare,
        size: int | None = 1,
        bytes_each: int = 0,
        warm: WarmWorkers | None = None,
    ) -> None:
        self.prepare, self.size, self.bytes_each = prepare, size, bytes_each
        self.warm, self.borrows = warm or WarmWorkers(), warm is not None
        self.workers: list[Worker] = []

    @functools.cached_property
    def serve(self) -> Callable[[Any], Any]:
        return self.prepare()

    def restart(self) -> None:
        self.workers.clear()
        self.warm.close()

    def __exit__(self, *error: object) -> None:
        if not self.borrows or any(error):
            self.restart()

    def map(self, calls: Iterable[Any], timeout: float | None = None) -> Iterator[tuple[Any, Any]]:
        waiting, started = collections.deque(calls), 1 + len(self.warm.workers)
        if self.size is None and waiting and started < loky.cpu_count():
            began, first = time.monotonic(), waiting.popleft()
            yield first, self.serve(first)
            if (time.monotonic() - began) * len(waiting) > _WORTH_WORKERS:
                self.size = fitting(loky.cpu_count(), self.bytes_each)
        wanted = min(self.size or fitting(started, self.bytes_each), len(waiting)) - 1
        try:
            if wanted > len(self.workers):
                payload = pickled(self.prepare)
                for worker in self.warm.first(wanted)[len(self.workers) :]:
                    worker.assign(payload)
                    self.workers.append(worker)
            yield from self._share(waiting)
        except loky.BrokenProcessPool:
            raise AuditError(_WORKER_DIED) from None

    def _share(self, waiting: collections.deque[Any]) -> Iterator[tuple[Any, Any]]:
        """Deal the calls to the workers and to this process.

        Few calls are in flight, so that memory does not grow with their number. Each worker has a
        spare one to start while this process is busy, unless it may still be starting at the end.
        """
        running: dict[futures.Future[Any], tuple[Worker, Any]] = {}
        size, have_started = len(self.workers), False
        while waiting or running:
            load = collections.Counter(worker for worker, _ in running.values())
            each = 2 if have_started or len(waiting) > 2 * size + 1 else 1
            while len(waiting) > 1 and len(running) < size * each:
                worker, call = min(self.workers, key=load.__getitem__), waiting.popleft()
                running[worker.submit(call)] = worker, call
                load[worker] += 1
            if waiting:
                call = waiting.popleft()
                yield call, self.serve(call)
            done, _ = futures.wait(running, 0 if waiting else None, futures.FIRST_COMPLETED)
            have_started |= bool(done)
            for future in sorted(done, key=lambda future: future.exception() is not None):
                yield running.pop(future)[1], future.result()


class IsolatedPool(Executor):
    """`size` workers in which the user's code can hang or crash without harm.

    `environment` holds further variables for them.
    """

    def __init__(
        self, prepare: Prepare, size: int, timeout: float, environment: dict[str, str] | None = None
    ) -> None:
        if not timeout > 0:
            raise AuditError(f"timeout: should be a positive number of seconds (got {timeout}).")
        self.payload, self.size, self.timeout = pickled(prepare), size, timeout
        self.side_by_side = size > 1
        self.environment = environment or (ONE_THREAD if size > 1 else {})
        self.workers: dict[int, Worker] = {}

    @property
    def width(self) -> int:
        return self.size

    def restart(self) -> None:
        while self.workers:
            self.workers.popitem()[1].stop()

    def map(self, calls: Iterable[Any], timeout: float | None = None) -> Iterator[tuple[Any, Any]]:
        waiting, timeout = collections.deque(calls), timeout or self.timeout
        running: dict[futures.Future[Any], tuple[int, Any, float]] = {}
        while waiting or running:
            busy = {slot for slot, _, _ in running.values()}
            idle = [slot for slot in range(self.size) if slot not in busy][: len(waiting)]
            self._start(idle)
            for slot in idle:
                call = waiting.popleft()
                running[self.workers[slot].submit(call)] = slot, call, time.monotonic() + timeout
            left = min(deadline for _, _, deadline in running.values()) - time.monotonic()
            futures.wait(running, min(max(left, 0), 3600), futures.FIRST_COMPLETED)
            for future, (slot, call, deadline) in list(running.items()):
                if future.done() or time.monotonic() >= deadline:
                    del running[future]
                    yield call, self._result(future, slot, timeout)

    def _start(self, slots: list[int]) -> None:
        starting = {}
        for slot in slots:
            if slot not in self.workers:
                self.workers[slot] = Worker(self.payload, self.environment)
                starting[slot] = self.workers[slot].prepare()
        for slot, future in starting.items():
            limit = min(self.timeout + 30, _START_SECONDS)
            futures.wait([future], limit)
            if isinstance(result := self._result(future, slot, limit), Failure):
                self.restart()
                raise UserCodeError(result.message)

    def _result(self, future: futures.Future[Any], slot: int, timeout: float) -> Any:
        if not future.done():
            self.workers.pop(slot).stop()
            return Failure(f"The code timed out after {timeout:g} s. --timeout sets that limit.")
        try:
            return future.result()
        except loky.BrokenProcessPool:
            self.workers.pop(slot).stop()
            return Failure(
                "The code ended its process: it crashed, exited or ran out of memory.", crashed=True
            )
