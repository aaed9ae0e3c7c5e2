"""Sending the user's code to the processes that it starts, such as a data loader's workers.

Unless such a process is forked, it gets its functions and classes by name. It could import neither
a file that `plugins` loaded, nor what a notebook or a script's `__main__` defined.
"""

import contextlib
import io
from collections import ChainMap
from collections.abc import Iterator
from multiprocessing import reduction
from typing import Any

import cloudpickle

from dpaudit.core import plugins

_PICKLER: Any = reduction.ForkingPickler


@contextlib.contextmanager
def sending_code() -> Iterator[None]:
    """Inside, multiprocessing can send any function or class, and so can its new processes."""
    before = reduction.dump, vars(_PICKLER)["dumps"]
    _install()
    try:
        yield
    finally:
        reduction.dump, _PICKLER.dumps = before


class _Pickler(cloudpickle.Pickler):
    # Torch registers with multiprocessing how tensors travel through shared memory.
    dispatch_table = ChainMap(_PICKLER._extra_reducers, cloudpickle.Pickler.dispatch_table)

    def reducer_override(self, value: Any) -> Any:
        if reference := plugins.reference_to(value):  # The file is imported again, as usual.
            return plugins.load, (reference, "check")
        return super().reducer_override(value)


class _Start:
    """What a new process is sent. Unpickling it prepares that process to answer in kind."""

    def __init__(self, message: Any) -> None:
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return _started, (self.message,)


def _started(message: Any) -> Any:
    _install()
    return message


def _install() -> None:
    reduction.dump, _PICKLER.dumps = _dump, staticmethod(_dumps)


def _dump(obj: Any, file: Any, protocol: int | None = None) -> None:
    # The first message is a dict with `sys.path`, before which dpaudit may not be importable.
    _Pickler(file, protocol).dump(obj if isinstance(obj, dict) else _Start(obj))


def _dumps(value: Any, protocol: int | None = None) -> memoryview:
    _Pickler(file := io.BytesIO(), protocol).dump(value)
    return file.getbuffer()
