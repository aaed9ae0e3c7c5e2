"""Seeded random streams, and Gaussian noise drawn quickly."""

from __future__ import annotations

import enum
import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


class Stream(enum.IntEnum):
    """What an audit draws once, for all of its runs."""

    SPLIT = 0
    START = 1
    BATCHES = 2
    ADVERSARY = 3
    DATA = 4


def audit_seed(seed: int, stream: Stream) -> np.random.SeedSequence:
    """Block b has the spawn key (b,), and no audit has 2**31 blocks, so these never meet one."""
    return np.random.SeedSequence(seed, spawn_key=(2**31 + stream,))


def block_seed(seed: int, block: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(block,))


def generator(seed: np.random.SeedSequence) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(seed))


def public_batches(seed: int) -> np.random.Generator:
    """A fresh copy of the stream from which every block draws the same public batches."""
    return generator(audit_seed(seed, Stream.BATCHES))


def normal(rng: np.random.Generator, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Independent standard normal numbers of `shape`, with the type and device of `like`.

    Torch's own CPU generator is slower and keeps only 32 bits of its seed, so in a large audit
    two blocks could be dealt the same noise.
    """
    import torch

    size = math.prod(shape)
    drawn = rng.standard_normal(size) if like.dtype == torch.float64 else _box_muller(rng, size)
    return torch.from_numpy(drawn).view(shape).to(like)


def _box_muller(rng: np.random.Generator, size: int) -> np.ndarray:
    """Single-precision normals, two from each 64 random bits. The tails end at 6.6 deviations."""
    pairs = (size + 1) // 2
    result = np.empty((2, pairs), dtype=np.float32)
    chunk = 1 << 14  # Keeps the intermediate arrays in the cache.
    for start in range(0, pairs, chunk):
        first, second = result[:, start : start + chunk]
        bits = rng.bit_generator.random_raw(len(first)).view(np.int32).reshape(2, -1)
        radius, angle = bits.astype(np.float32)
        np.abs(radius, out=radius)
        radius += 0.5
        radius *= 2.0**-31
        np.log(radius, out=radius)
        radius *= -2.0
        np.sqrt(radius, out=radius)
        angle *= math.pi * 2.0**-31
        np.multiply(np.cos(angle, out=first), radius, out=first)
        np.multiply(np.sin(angle, out=second), radius, out=second)
    return result.reshape(-1)[:size]
