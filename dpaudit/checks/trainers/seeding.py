"""Seeding the global generators that the user's code may draw from."""

import random

import numpy as np
import torch


def seed_everything(rng: np.random.Generator) -> None:
    torch.manual_seed(int(rng.integers(2**63)))
    np.random.seed(rng.integers(2**32, size=4))  # noqa: NPY002 (The user's code may draw from it.)
    random.seed(int(rng.integers(2**63)))
