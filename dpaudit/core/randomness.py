"""Seeded random streams."""

import contextlib
import enum
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


class Stream(enum.IntEnum):
    """The random streams that an audit draws from once, for all of its runs."""

    SPLIT = 0
    START = 1
    BATCHES = 2
    ADVERSARY = 3
    WATCHED = 5
    SAMPLE = 6


def audit_seed(seed: int, stream: Stream) -> np.random.SeedSequence:
    """The seed of one of the streams that all of an audit's runs share.

    Block b has the spawn key (b,), and no audit has 2**31 blocks, so no block has this seed.
    """
    return np.random.SeedSequence(seed, spawn_key=(2**31 + stream,))


def block_seed(seed: int, block: int) -> np.random.SeedSequence:
    """The seed of one block's own stream."""
    return np.random.SeedSequence(seed, spawn_key=(block,))


def generator(seed: np.random.SeedSequence) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(seed))


def public_batches(seed: int) -> np.random.Generator:
    """A fresh copy of the stream from which every block draws the same public batches."""
    return generator(audit_seed(seed, Stream.BATCHES))


@contextlib.contextmanager
def global_state_kept() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch. It also serves as a decorator.

    The user's own code runs inside many calls, and may seed them. Private training later in the
    process would then draw noise that can be predicted.
    """
    python, numpy, torch = random.getstate(), np.random.get_state(), sys.modules.get("torch")  # noqa: NPY002
    cpu = torch and torch.get_rng_state()
    own = torch and _started_accelerator(torch)
    gpus = [own.get_rng_state(index) for index in range(own.device_count())] if own else []
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
        if torch:
            torch.set_rng_state(cpu)
            for index, state in enumerate(gpus):
                own.set_rng_state(state, index)  # type: ignore[union-attr]
        elif "torch" in sys.modules:  # It came in during the call, so there is no state to restore.
            sys.modules["torch"].seed()


def _started_accelerator(torch: Any) -> Any:
    """The module of CUDA, MPS or the like, unless asking for its state would start its driver."""
    device = torch.accelerator.current_accelerator()
    module = device and torch.get_device_module(device)
    return module if module and getattr(module, "is_initialized", module.is_available)() else None
