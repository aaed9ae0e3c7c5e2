"""Seeded random streams, and Gaussian noise drawn quickly."""

from __future__ import annotations

import enum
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


def normal(
    rng: np.random.Generator, shape: tuple[int, ...], like: Tensor, scale: float = 1.0
) -> Tensor:
    """Independent N(0, scale^2) numbers of `shape`, with the type and device of `like`.

    Torch's own CPU generator is several times slower, and keeps only 32 bits of its seed, so in a
    large audit two blocks could be dealt the same noise.
    """
    import torch

    if like.is_cuda:  # Its generator keeps all 64 bits.
        own = torch.Generator(like.device).manual_seed(int(rng.integers(2**63)))
        return like.new_empty(shape).normal_(generator=own).mul_(scale)
    if like.dtype == torch.float64:
        return torch.from_numpy(rng.normal(0.0, scale, shape)).to(like)
    from dpaudit.core import noise_kernel

    drawn = torch.empty(shape, dtype=torch.float32)
    seeds = rng.bit_generator.random_raw((3, noise_kernel.LANES))
    noise_kernel.fill(seeds, np.float32(scale), drawn.numpy().reshape(-1))
    return drawn.to(like)
