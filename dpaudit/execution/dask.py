"""The executor on a Dask cluster.

The function to serve reaches each worker once, as a plugin, including any worker that joins
later. Every thread of a worker runs it in a sandbox process of its own: threads cannot share
torch's generator, and a crash or a hang then leaves the worker standing.
"""

import collections
import contextlib
import functools
import logging
import math
import multiprocessing
import os
import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from importlib import metadata
from typing import Any

import cloudpickle

from dpaudit.core.errors import AuditError
from dpaudit.execution.executor import Executor, Failure, Prepare
from dpaudit.execution.processes import IsolatedPool
from dpaudit.execution.worker import ONE_THREAD, pickled

try:
    import distributed
except ImportError:
    raise AuditError("scheduler: this needs Dask: pip install distributed.") from None

_VERSION = metadata.version("dpaudit")
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 120  # After which a sandbox ends, in case its audit was killed.
_KEPT = "Finished work is kept: run the same command again."


class Cluster(Executor):
    """The workers of the scheduler at `address`, which is first contacted by the first call."""

    def __init__(self, address: str, prepare: Prepare, timeout: float = math.inf) -> None:
        self.address, self.timeout, self.generation = address, timeout, 0
        self.name = f"dpaudit-{uuid.uuid4().hex}"
        self.plugin = _Plugin(pickled(prepare), os.getcwd(), _VERSION)
        self.cleanup = contextlib.ExitStack()

    @functools.cached_property
    def client(self) -> distributed.Client:
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # We say what failed.
        try:
            client = distributed.Client(
                self.address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise AuditError(
                f"scheduler: cannot reach {self.address} ({error}). Is `dask scheduler` running "
                "there?"
            ) from None
        self.cleanup.callback(self._disconnect, client)
        try:
            client.register_plugin(self.plugin, name=self.name)
        except Exception as error:
            raise AuditError(
                f"scheduler: its workers need dpaudit {_VERSION} installed ({error})."
            ) from None
        return client

    def _disconnect(self, client: distributed.Client) -> None:
        with contextlib.suppress(Exception):  # The scheduler may be gone.
            if client.status == "running":
                client.unregister_worker_plugin(self.name)
        with contextlib.suppress(Exception):
            client.close(timeout=2)

    def __exit__(self, *error: object) -> None:
        self.cleanup.close()

    def restart(self) -> None:
        self.generation += 1

    @property
    def width(self) -> int:
        with self._connected():
            return max(1, sum(self.client.nthreads().values()))

    def most_on_one_machine(self) -> int:
        threads: collections.Counter[str] = collections.Counter()
        with self._connected():
            for address, count in self.client.nthreads().items():
                threads[distributed.comm.get_address_host(address)] += count
        return max(threads.values(), default=1)

    def map(self, calls: Iterable[Any], timeout: float | None = None) -> Iterator[tuple[Any, Any]]:
        waiting = collections.deque((call, True) for call in calls)
        if not waiting:
            return
        running: dict[futures.Future[Any], tuple[Any, bool]] = {}
        executor, alone = self.client.get_executor(pure=False), time.monotonic()
        while waiting or running:
            with self._connected():
                threads = sum(self.client.nthreads().values())
                while waiting and len(running) < 2 * max(threads, 1):
                    task = self.name, self.generation, waiting[0][0], timeout or self.timeout
                    running[executor.submit(_serve, *task)] = waiting.popleft()
            if threads:
                alone = time.monotonic()
            elif time.monotonic() - alone > _CONNECT_SECONDS:
                print(f"Waiting for workers to join {self.address}.", file=sys.stderr, flush=True)
                alone = math.inf
            done, _ = futures.wait(running, 1, futures.FIRST_COMPLETED)
            for future in sorted(done, key=lambda f: f.cancelled() or f.exception() is not None):
                call, first_try = running.pop(future)
                with self._connected():
                    result = future.result()
                if first_try and isinstance(result, Failure) and result.crashed:
                    waiting.append((call, False))  # It may have been its worker that was dying.
                else:
                    yield call, result

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        """Report a failure of the cluster inside as an `AuditError`."""
        try:
            yield
        except distributed.KilledWorker:
            raise AuditError(
                f"scheduler: its workers keep dying, perhaps for lack of memory. {_KEPT}"
            ) from None
        except AuditError:
            raise
        except Exception as error:
            if self.client.status != "running" or isinstance(
                error, OSError | futures.CancelledError
            ):
                raise AuditError(
                    f"scheduler: the connection to {self.address} was lost. {_KEPT}"
                ) from None
            raise


class _Plugin(distributed.WorkerPlugin):
    """A worker's sandboxes for one executor, which start in `folder`."""

    def __init__(self, payload: bytes, folder: str, version: str) -> None:
        self.payload, self.folder, self.version = payload, folder, version

    def setup(self, worker: Any) -> None:
        self.idle: queue.SimpleQueue[tuple[IsolatedPool, int]] = queue.SimpleQueue()
        self.sandboxes: list[IsolatedPool] = []
        self.timer: threading.Timer | None = None
        multiprocessing.current_process().daemon = False  # Or it may not start processes.

    def teardown(self, worker: Any) -> None:
        for sandbox in self.sandboxes:
            threading.Thread(target=sandbox.restart).start()

    def serve(self, generation: int, call: Any, timeout: float) -> Any:
        if self.version != _VERSION:
            return Failure(f"scheduler: a worker has dpaudit {_VERSION}, not ours.")
        try:
            sandbox, last = self.idle.get_nowait()
        except queue.Empty:
            prepare = functools.partial(_prepared, self.payload, self.folder)
            sandbox, last = IsolatedPool(prepare, 1, timeout, ONE_THREAD), generation
            self.sandboxes.append(sandbox)
        try:
            if last != generation:
                sandbox.restart()
            return next(sandbox.map([call], timeout))[1]
        except AuditError as error:
            return Failure(str(error))
        finally:
            self.idle.put((sandbox, generation))
            if self.timer:
                self.timer.cancel()
            self.timer = threading.Timer(_IDLE_SECONDS, self._rest)
            self.timer.daemon = True
            self.timer.start()

    def _rest(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self.idle.get_nowait()[0].restart()


def _serve(name: str, *task: Any) -> Any:
    plugin = distributed.get_worker().plugins[name]
    assert isinstance(plugin, _Plugin)
    return plugin.serve(*task)


def _prepared(payload: bytes, folder: str) -> Callable[[Any], Any]:
    with contextlib.suppress(OSError):  # On a shared file system, relative paths then agree.
        os.chdir(folder)
    return cloudpickle.loads(payload)()
