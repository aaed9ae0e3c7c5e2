"""One worker process, which serves calls in order and cannot outlive its parent."""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import cloudpickle
import loky
import psutil

from dpaudit.core.errors import AuditError
from dpaudit.execution import isolation
from dpaudit.execution.executor import Failure

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_ISOLATED = b"isolated"  # Pickle ignores what follows its end.


def pickled(prepare: Any) -> bytes:
    try:
        return cloudpickle.dumps(prepare) + _ISOLATED * isinstance(prepare, isolation.Isolated)
    except Exception as error:
        raise AuditError(
            f"workers: the code cannot be sent to another process ({error})."
        ) from error


class Worker:
    """A process that serves the function which the pickled factory `payload` makes.

    Loky starts a clean interpreter without importing `__main__`, so notebooks and scripts with no
    main guard work. A future of a worker that died raises `loky.BrokenProcessPool`.
    """

    def __init__(self, payload: bytes, environment: dict[str, str]) -> None:
        self._payload = bytearray(payload)  # A process that replaces this one gets the latest.
        scratch = Path(tempfile.mkdtemp(prefix="dpaudit-")) if payload.endswith(_ISOLATED) else None
        self._clean = weakref.finalize(self, isolation.remove, scratch) if scratch else None
        self.pool = loky.ProcessPoolExecutor(
            1, initializer=_start, initargs=(self._payload, os.getpid(), scratch), env=environment
        )

    def preload(self, module: str) -> None:
        """Start the process, and let it import `module` before it has any work."""
        self.pool.submit(_import, module)

    def assign(self, payload: bytes) -> None:
        """Serve later calls from another factory, whose code may lie on a path added since."""
        self._payload[:] = payload
        self.pool.submit(_assign, payload, sys.path.copy())

    def prepare(self) -> Future[Failure | None]:
        """Make the function now, so that the first call's time does not include it."""
        return self.pool.submit(_guarded, _prepare)

    def submit(self, call: Any) -> Future[Any]:
        return self.pool.submit(_guarded, _serve, call)

    def stop(self) -> None:
        self.pool.shutdown(kill_workers=True)
        if self._clean:
            self._clean()


_payload: bytes  # Set when a worker starts, and again if loky replaces it.


def _start(payload: bytes, parent: int, scratch: Path | None) -> None:
    global _payload
    if scratch:  # First, as a process with a second thread may not.
        isolation.enter(Path(tempfile.mkdtemp(dir=scratch)))
    _payload = payload
    threading.Thread(target=_exit_with, args=(psutil.Process(parent),), daemon=True).start()
    os.dup2(2, 1)  # Standard output belongs to the parent.
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _assign(payload: bytes, path: list[str]) -> None:
    global _payload
    _payload, sys.path[:] = payload, path
    _function.cache_clear()


def _exit_with(parent: psutil.Process) -> None:
    try:
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    finally:
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        os._exit(2)


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Pause the collector, which only slows imports down, and then hide the libraries from it."""
    known = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > known:
            gc.freeze()
        gc.enable()


def _import(module: str) -> None:
    with _importing():
        importlib.import_module(module)


@functools.cache
def _function() -> Callable[[Any], Any]:
    # Loky made its own method the default, and a data loader's workers cannot start by that.
    multiprocessing.set_start_method(None, force=True)
    with _importing():
        prepare = cloudpickle.loads(_payload)
    return prepare()


def _prepare() -> None:
    _function()


def _serve(call: Any) -> Any:
    return _function()(call)


def _guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except AuditError as error:
        return Failure(str(error))
    finally:
        sys.stdout.flush()
