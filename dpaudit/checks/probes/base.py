"""What a probe is, and what passes between it and a trainer."""

import math
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from dpaudit.checks.probes.architectures import Architecture
from dpaudit.core import randomness
from dpaudit.estimators.samples import IndependentCoordinates, Sample, sample_of
from dpaudit.execution.resume import Arrays, Call

MOST_CANARIES = 4096
SIZES = (1e3, 1e5)
"""Gradient norms far above any clip norm."""


@dataclass(frozen=True)
class Training:
    """A model and a data set for the user's code."""

    probe: str
    model: Architecture
    inputs: np.ndarray
    """[records, features], in single precision."""
    labels: np.ndarray


class SeenBatch(NamedTuple):
    size: int
    cells: np.ndarray
    """The weights that its canaries push."""
    state: float
    """A digest of the model's weights. Batches that share one are pieces of one step."""


@dataclass(frozen=True)
class Weights:
    """The model that the user's code returned."""

    ours: list[np.ndarray]
    """The architecture's parameters, in their order."""
    added: np.ndarray
    """Every other number in it, in one vector."""
    batches: list[SeenBatch]
    """The batches that passed through it, if it was watched."""
    start: np.ndarray | None = None
    """Its weights in the first forward pass, if they were noted. The code may have reset them."""


class Trainer(Protocol):
    """The user's code. Only NumPy crosses this interface."""

    def train(self, training: Training, rng: np.random.Generator) -> Weights: ...


@dataclass(frozen=True)
class Trial:
    """One run of a probe: its random stream, and the code to pass it through."""

    probe: str
    index: int
    records: int
    trainer: Trainer
    rng: np.random.Generator

    def train(self, model: Architecture, canaries: np.ndarray, shuffled: bool = True) -> Weights:
        """Train on `canaries` [count, features], among records that have no gradient."""
        inputs = np.zeros((self.records, canaries.shape[1]), np.float32)
        labels = np.ones(self.records, np.int64)
        order = self.rng.permutation(self.records) if shuffled else np.arange(self.records)
        places = order[: len(canaries)]
        inputs[places], labels[places] = canaries[: self.records], 0
        return self.trainer.train(Training(self.probe, model, inputs, labels), self.rng)

    def coins(self, most: int = MOST_CANARIES) -> np.ndarray:
        """Fair coins for as many canaries as fit, up to `most`."""
        return self.rng.random(max(6, min(most, fair_slots(self.records)))) < 0.5

    def coin(self) -> np.ndarray:
        """One coin. The first two runs are one of each world, so that neither is ever empty."""
        return np.array([self.rng.random() < 0.5 if self.index > 1 else self.index == 0])


def fair_slots(records: int) -> int:
    """The most coins whose members fit in the data set, unless they are six deviations too many."""
    fitting = int((math.sqrt(9 + 2 * records) - 3) ** 2)
    return min(MOST_CANARIES, max(records, fitting))


class Probe(ABC):
    """A crafted model and data set, and a reading of the model that comes back."""

    name: ClassVar[str]

    @abstractmethod
    def run(self, trial: Trial) -> dict[str, Any]:
        """Train once, and return what was read as named arrays."""


@dataclass(frozen=True)
class View:
    """One test on a membership probe's scores."""

    name: str
    weight: float
    """Its part of each significance level. A suite's weights total at most 1."""
    description: str
    cause: str
    """The likely fault, should it reject."""
    row: int = 0
    """Which row of the probe's scores it reads."""
    part: tuple[int, int] = (0, 1)
    """It reads every n-th canary from the i-th, given as (i, n)."""


class MembershipProbe(Probe):
    """A probe whose runs give `member` [canaries] and `scores` [rows, canaries]."""

    views: Sequence[View]

    def sample(self, scores: np.ndarray, member: np.ndarray, dp_sgd: bool) -> Sample:
        """The treatment of its scores. `dp_sgd` says that the claim is one of DP-SGD."""
        return IndependentCoordinates(scores, member) if dp_sgd else sample_of(scores, member)


@dataclass(frozen=True)
class ProbeCall(Call):
    """The `index`-th run of a probe, on a data set of `records` records."""

    probe: Probe
    index: int
    records: int

    @property
    def name(self) -> str:
        return f"{self.probe.name}-{self.index:06d}"

    def run(self, trainer: Trainer, seed: int) -> Arrays:
        key = zlib.crc32(self.probe.name.encode()), self.index
        rng = randomness.generator(np.random.SeedSequence(seed, spawn_key=key))
        began = time.monotonic()
        with np.errstate(invalid="ignore"):
            found = self.probe.run(Trial(self.probe.name, self.index, self.records, trainer, rng))
        found["seconds"] = time.monotonic() - began
        return {name: np.asarray(value) for name, value in found.items()}
