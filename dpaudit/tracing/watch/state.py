"""What every part of the watch shares: the spec, the ledger, and where the program is."""

import contextlib
import functools
import hashlib
import importlib.machinery
import inspect
import os
import random
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import default_rng
from torch import Tensor

from dpaudit.tracing.ledger import Key, Ledger, RunSpec

_OURS = (str(Path(__file__).parents[2]), str(Path(torch.__file__).parent), "<")
_LIBRARIES = (*_OURS, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


_HOLDERS: dict[str, list[dict[str, Any]]] = {}
"""For each name of a function, the namespaces that have it, among those of `_INDEXED`."""
_INDEXED: dict[int, dict[str, Any]] = {}


class Position(NamedTuple):
    file: str
    line: int
    instruction: int


class EndScript(BaseException):
    """Ends the script early, past any `except Exception` of its own."""


class WatchState:
    def __init__(self, spec: RunSpec) -> None:
        self.spec, self.ledger = spec, Ledger()
        self.folder, self.home = Path.cwd(), str(spec.script.parent)
        self.is_paired = spec.seed is not None
        self.is_busy = False
        """Whether the watch itself is computing, or this process is a loader's worker."""
        self.has_begun = False
        """Whether any batch has been drawn, or any model called."""
        self.calls = self.backwards = self.fetches = self.losses = 0
        """How deep the program is in modules, backward passes, a loader and `torch.func.grad`."""
        self.operations = 0
        self.is_rank, self.rank, self.processes = False, 0, 1
        self.is_waiting = self.is_in_collective = False
        """Whether it waits for another rank, or adds up the ranks' tensors."""
        self.has_units = False
        """Whether the marked data come as users. Only a Poisson draw then makes a batch."""
        self.secrets: set[int] = set()
        """Seeds that may be behind the noise, beside those that are known to be."""
        self.device: int | None = None
        """The one that is running, in a `pmap` or a `shard_map` of JAX's."""
        self.traced: tuple[Position, ...] = ()
        """The calls that traced the equation of JAX's that is running."""

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        was, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = was

    def rng(self, *purpose: object) -> np.random.Generator:
        """A generator that is the same in every run of a pair."""
        return default_rng(number(digest(repr((self.spec.seed, purpose)))) % 2**63)

    def file(self, suffix: str, name: str | None = None) -> Path:
        """This process's own file, of this run or of the one that is named."""
        return self.spec.file(f"{self.rank}.{suffix}" if self.is_rank else suffix, name)

    def leaves_out(self, key: Key) -> bool:
        """Where ranks have their own batches, they take turns to leave a record out."""
        ranks = self.spec.apart.get(key[0], (self.rank,))
        return self.spec.leave_out and ranks[(key[1] + self.spec.turn) % len(ranks)] == self.rank

    def stop(self) -> None:
        self.ledger.stopped = True
        raise EndScript

    def note_noise(self, shape: Sequence[int]) -> None:
        """Record noise of this shape that is on no release."""
        ledger = self.ledger
        ledger.has_other_noise = True
        if ledger.marked and not self.has_begun and not ledger.marked.keys() & set(shape[:1]):
            ledger.noised_statistic = ledger.noised_statistic or self.line()

    def positions(self) -> Iterator[Position]:
        """Where the program is, from the innermost call outwards."""
        yield from self.traced
        for frame in frames():
            yield Position(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)

    def line(self) -> str:
        """The line of the user's own code that is running."""
        at = next((at for at in self.positions() if is_users_file(at.file)), None)
        return f"{_short(at.file, self.home)}:{at.line}" if at else ""

    def is_in_users_code(self) -> bool:
        """Whether the user's own code made the call that is being watched."""
        return is_users_file(caller())

    def named(self, frame: FrameType) -> str:
        return f"{_short(frame.f_code.co_filename, self.home)}:{frame.f_lineno}"

    def place(self) -> str:
        """The running instruction, in the user's code or in a library above torch or JAX."""
        if self.is_in_collective:
            return "a collective"  # It is one for all ranks, whatever line each calls it from.
        at = next((at for at in self.positions() if not is_framework(at.file)), None)
        return f"{_short(at.file, self.home)}:{at.line}:{at.instruction}" if at else ""

    def site(self) -> tuple[str, int]:
        """That instruction, with the calls in the user's code that led to it."""
        return self.place(), hash(
            tuple(at[1:] for at in self.positions() if is_users_file(at.file))
        )


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_run_module_code":
        yield frame
        frame = frame.f_back


def caller() -> str:
    """The file that called into the watch."""
    names = (frame.f_code.co_filename for frame in frames())
    return next((name for name in names if not name.startswith(_OURS[0])), "")


def is_users(code: CodeType) -> bool:
    return is_users_file(code.co_filename)  # A code object is slow to hash.


@functools.cache
def is_framework(name: str) -> bool:
    return (
        name.startswith(_OURS) or "/jax/_src/" in name.replace(os.sep, "/") or "contextlib" in name
    )


@functools.cache
def is_users_file(name: str) -> bool:
    return not name.startswith(_LIBRARIES) and "-packages" not in name


@functools.cache
def _short(file: str, folder: str) -> str:
    path = Path(file)
    return os.path.relpath(path, folder) if path.is_relative_to(folder) else path.name


def as_array(tensor: Tensor) -> np.ndarray:
    """Its values on the host. The watch must be busy."""
    with torch._C._DisableFuncTorch():
        tensor = (tensor if tensor.layout == torch.strided else tensor.to_dense()).detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        is_odd = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_odd else tensor).numpy()


def digest(value: Any) -> bytes:
    value = as_array(value) if isinstance(value, Tensor) else value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        value = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    elif not isinstance(value, bytes):
        value = repr(value).encode()
    return hashlib.sha1(value, usedforsecurity=False).digest()[:8]


def global_places() -> tuple[Any, ...]:
    """How far NumPy's and Python's global generators have come."""
    numpy: Any = np.random.get_state()  # noqa: NPY002
    python = random.getstate()[1]
    return int(numpy[1][0]), numpy[2], python[0], python[-1]


def number(digested: bytes) -> int:
    return int.from_bytes(digested, signed=True)


def around(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """Replace a function by `ours(original, ...)`, in every module that has imported it too."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        return ours(original, *args, **kwargs)

    setattr(owner, name, replaced)
    if inspect.ismodule(owner) and owner.__name__ != "math":
        for names in (*_HOLDERS.get(name, ()), *_unindexed(len(sys.modules))):
            if names.get(name) is original and not names["__name__"].startswith("dpaudit."):
                names[name] = replaced


def when_imported(name: str, then: Callable[[], None]) -> None:
    def load(execute: Callable[..., Any], loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        if module.__name__ == name:
            then()

    if name in sys.modules:
        then()
    else:
        around(importlib.machinery.SourceFileLoader, "exec_module", load)


def index_modules() -> None:
    """Note which modules hold which functions, so that no fork has to search them all."""
    for names in _unindexed(len(sys.modules)):
        _INDEXED[id(names)] = names
        for name in [name for name, value in list(names.items()) if callable(value)]:
            _HOLDERS.setdefault(name, []).append(names)
    _unindexed.cache_clear()


@functools.lru_cache(maxsize=1)
def _unindexed(count: int) -> list[dict[str, Any]]:
    """The namespaces of the other modules, while there are `count` modules in all."""
    found = (vars(module) for module in list(sys.modules.values()) if inspect.ismodule(module))
    return list({id(names): names for names in found if id(names) not in _INDEXED}.values())
