"""Seeding the global generators that the user's code may draw from."""

import random
import sys

import numpy as np


def seed_everything(rng: np.random.Generator) -> None:
    seed = int(rng.integers(2**63))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    np.random.seed(rng.integers(2**32, size=4))  # noqa: NPY002 (The user's code may draw from it.)
    random.seed(int(rng.integers(2**63)))
