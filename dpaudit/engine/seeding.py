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
    number = int(seed.generate_state(1)[0])
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(number)
        if device is not None and device.type != "cpu":
            module = torch.get_device_module(device)
            undo.callback(module.set_rng_state, module.get_rng_state(device), device)
            # Where there can be several, `manual_seed` seeds the current one.
            with module.device(device) if hasattr(module, "device") else contextlib.nullcontext():
                module.manual_seed(number)
        yield
