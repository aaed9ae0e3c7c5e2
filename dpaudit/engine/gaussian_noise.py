"""Gaussian noise as tensors, drawn quickly from a NumPy generator. Torch is imported on use."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def normal(
    rng: np.random.Generator, shape: tuple[int, ...], like: Tensor, scale: float = 1.0
) -> Tensor:
    """Independent N(0, scale^2) numbers of `shape`, with the type and device of `like`.

    Torch's own CPU generator is several times slower, and keeps only 32 bits of its seed, so in a
    large audit two blocks could be dealt the same noise.
    """
    import torch

    if not like.is_cpu and keeps_whole_seeds(like.device):
        own = torch.Generator(like.device).manual_seed(int(rng.integers(2**63)))
        return like.new_empty(shape).normal_(generator=own).mul_(scale)
    if like.dtype == torch.float64:
        return torch.from_numpy(rng.normal(0.0, scale, shape)).to(like)
    from dpaudit.engine.compiled import gaussian

    size = math.prod(shape)
    rounds = -(-size // gaussian.ROUND)
    room = np.empty(rounds * gaussian.ROUND + 16, np.float32)
    drawn = room[-room.ctypes.data // 4 % 16 :]  # It starts on a line of the cache.
    seeds = rng.bit_generator.random_raw((3, gaussian.GENERATORS))
    gaussian.filler()(seeds, scale, drawn, rounds)
    return torch.from_numpy(drawn[:size].reshape(shape)).to(like)


@functools.cache
def keeps_whole_seeds(device: torch.device) -> bool:
    """Whether `device` has generators that use all 64 bits of a seed. If not, the CPU draws."""
    import torch

    try:
        own = [torch.Generator(device).manual_seed(seed) for seed in (1, 1 + 2**32, 1 + 2**62)]
    except RuntimeError:
        return False
    draws = {tuple(torch.randn(4, generator=one, device=device).tolist()) for one in own}
    return len(draws) == len(own)
