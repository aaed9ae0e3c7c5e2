"""Canaries that are ordinary records, for `plant` and for the input adversaries alike."""

import numpy as np
from numpy.typing import ArrayLike


def wrong_labels(labels: ArrayLike, classes: int, rng: np.random.Generator) -> np.ndarray:
    """Another class for each of `labels`, drawn uniformly."""
    return (np.asarray(labels) + rng.integers(1, classes, np.shape(labels))) % classes


def sparse_blanks(count: int, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """[count, *shape]: masks with a few features lit. Wholly blank ones would be one record."""
    size = int(np.prod(shape))
    lit = rng.random((count, size)).argsort(axis=1) < max(min(3, size - 1), size // 50)
    return lit.reshape(count, *shape)
