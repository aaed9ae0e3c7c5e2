"""Seeding torch's global generators for a while, for starting weights and for dropout."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def seeded(seed: np.random.SeedSequence, device: torch.device | None = None) -> Iterator[None]:
    """Seed the CPU's generator, and that of `device` if it is a GPU, and then restore them.

    `torch.manual_seed` would also leave every other GPU on this known seed.
    """
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        own = [torch.cuda.default_generators[gpu.index] for gpu in gpus]
        for generator in (torch.default_generator, *own):
            generator.manual_seed(int(seed.generate_state(1)[0]))
        yield
