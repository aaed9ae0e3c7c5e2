"""Seeded random streams."""

import enum

import numpy as np


class Stream(enum.IntEnum):
    """The random streams that an audit draws from once, for all of its runs."""

    SPLIT = 0
    START = 1
    BATCHES = 2
    ADVERSARY = 3
    DATA = 4
    WATCHED = 5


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
