"""Running numbered pieces of work here, or in local processes that cannot outlive us."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from typing import Any, TypeVar

import cloudpickle
import loky
import psutil

from dpaudit.core.errors import AuditError

T = TypeVar("T")

_WORKER_BYTES = 400 << 20  # An interpreter with torch loaded.
_WORTH_WORKERS = 4.0  # Seconds of work below which starting processes gains nothing.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

_work: Callable[[int], Any]  # Set once in each worker.


def run(
    work: Callable[[int], T], indices: list[int], workers: int | None, bytes_each: int
) -> Generator[tuple[int, T], None, None]:
    """Yield (index, work(index)) as they finish. `workers=None` picks a number that pays."""
    if workers is None and indices:
        began = time.monotonic()
        yield indices[0], work(indices[0])
        indices, workers = indices[1:], 1
        if (time.monotonic() - began) * len(indices) > _WORTH_WORKERS:
            room = psutil.virtual_memory().available // (_WORKER_BYTES + bytes_each)
            workers = min(loky.cpu_count(), room)
    workers = min(workers or 1, len(indices))
    if workers <= 1:
        yield from ((index, work(index)) for index in indices)
        return
    payload = pickled(work)
    # Loky starts clean interpreters without importing `__main__`, so notebooks and scripts with
    # no main guard work.
    pool = loky.ProcessPoolExecutor(
        workers - 1, initializer=_start, initargs=(payload, os.getpid()), env=ONE_THREAD
    )
    try:
        yield from _stream(pool, workers - 1, indices, work)
    except loky.BrokenProcessPool:
        raise AuditError(
            "A worker process died, perhaps for lack of memory. Finished work is kept: run the "
            "same command again, with fewer --workers."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def pickled(work: object) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except Exception as error:
        raise AuditError(
            f"workers: the code cannot be sent to another process ({error})."
        ) from error


def _stream(
    pool: futures.Executor, size: int, indices: list[int], here: Callable[[int], Any]
) -> Iterator[tuple[int, Any]]:
    """Share the work between `size` workers and this process.

    Few pieces are in flight, so that memory does not grow with their number. Each worker has a
    spare one to start while we are busy, until the end is near.
    """
    waiting, running = collections.deque(indices), dict[futures.Future[Any], int]()
    while waiting or running:
        while len(waiting) > 1 and len(running) < (2 * size if len(waiting) > size + 1 else size):
            index = waiting.popleft()
            running[pool.submit(_call, index)] = index
        if waiting:
            index = waiting.popleft()
            yield index, here(index)
        done, _ = futures.wait(running, 0 if waiting else None, futures.FIRST_COMPLETED)
        for future in sorted(done, key=lambda future: future.exception() is not None):
            yield running.pop(future), future.result()


def _start(payload: bytes, parent: int) -> None:
    global _work
    attach_to(parent)
    _work = cloudpickle.loads(payload)


def attach_to(parent: int) -> None:
    """Make this process end when `parent` does, and leave standard output to it."""
    threading.Thread(target=_exit_with, args=(psutil.Process(parent),), daemon=True).start()
    os.dup2(2, 1)


def _exit_with(parent: psutil.Process) -> None:
    try:
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    finally:
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        os._exit(2)


def _call(index: int) -> Any:
    return _work(index)
