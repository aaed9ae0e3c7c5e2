"""What a probe is, and what passes between it and a trainer."""

import math
import sys
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from dpaudit.blackbox.crafted.probes.architectures import Architecture
from dpaudit.core import randomness
from dpaudit.estimators.samples import IndependentCoordinates, Sample, sample_of
from dpaudit.execution.resume import Arrays, Call

MOST_CANARIES = 4096
_DENSE_NUMBERS = 24_000_000


class CanaryNorms(NamedTuple):
    """Gradient norms that are all far above the clip norm."""

    small: float = 1e3
    large: float = 1e5
    huge: float = 1e9


@dataclass(frozen=True)
class Setting:
    """What all the runs of a check share."""

    records: int
    dense: bool = False
    """Whether the code takes each record as its whole gradient, with no model and no label."""
    sizes: CanaryNorms = field(default_factory=CanaryNorms)
    input_scale: float = 1.0
    """The factor by which the code shrinks its inputs, where the canary must make up for that."""

    @property
    def most_weights(self) -> int:
        return _DENSE_NUMBERS // self.records if self.dense else sys.maxsize

    def canaries(self, weights_each: int = 1) -> int:
        """The most coins in a run. Members fit, unless they are six deviations too many."""
        fitting = max(self.records, int((math.sqrt(9 + 2 * self.records) - 3) ** 2))
        return max(
            6, min(MOST_CANARIES, fitting, math.isqrt(self.most_weights // weights_each) ** 2)
        )


@dataclass(frozen=True)
class Training:
    """A model and a data set for the user's code."""

    probe: str
    model: Architecture
    inputs: np.ndarray
    """[records, features], in single precision."""
    labels: np.ndarray
    start: np.ndarray | float = 0.0
    """The parameters to begin from, for code on plain arrays."""


@dataclass(frozen=True)
class TrainedWeights:
    """The model that the user's code returned."""

    ours: list[np.ndarray]
    """The architecture's parameters, in their order."""
    added: np.ndarray
    """Every other number in it, in one vector."""
    largest_input: float = 0.0
    """The largest feature that it was called with, if noted."""
    start: np.ndarray | None = None
    """Its pushed weights in the first forward pass, if noted. The code may have reset them."""


class Trainer(Protocol):
    """The user's code. Only NumPy crosses this interface."""

    def train(self, training: Training, rng: np.random.Generator) -> TrainedWeights: ...


@dataclass(frozen=True)
class ProbeRun:
    """One run of a probe: its random stream, and the code to pass it through."""

    probe: str
    index: int
    setting: Setting
    trainer: Trainer
    rng: np.random.Generator

    def train(
        self,
        model: Architecture,
        canaries: np.ndarray,
        shuffled: bool = True,
        start: np.ndarray | float = 0.0,
    ) -> TrainedWeights:
        """Train on `canaries` [count, features], among records that have no gradient."""
        records = self.setting.records
        inputs = np.zeros((records, canaries.shape[1]), np.float32)
        labels = np.ones(records, np.int64)
        places = (self.rng.permutation(records) if shuffled else np.arange(records))[
            : len(canaries)
        ]
        inputs[places], labels[places] = canaries[:records], 0
        return self.trainer.train(Training(self.probe, model, inputs, labels, start), self.rng)

    def coins(self, most: int = MOST_CANARIES, weights_each: int = 1) -> np.ndarray:
        """Fair coins for as many canaries as fit, up to `most`."""
        return self.rng.random(min(most, self.setting.canaries(weights_each))) < 0.5

    def coin(self) -> np.ndarray:
        """One coin. The first two runs are one of each world, so that neither is ever empty."""
        return np.array([self.rng.random() < 0.5 if self.index > 1 else self.index == 0])


class Probe(ABC):
    """A crafted model and data set, and a reading of the model that comes back."""

    name: ClassVar[str]

    @abstractmethod
    def run(self, trial: ProbeRun) -> dict[str, Any]:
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
    """The `index`-th run of a probe."""

    probe: Probe
    index: int
    setting: Setting

    @property
    def name(self) -> str:
        return f"{self.probe.name}-{self.index:06d}"

    def repeats(self, stored: Arrays, fresh: Arrays) -> bool:
        return super().repeats(stored, fresh | {"seconds": stored.get("seconds", np.zeros(()))})

    def run(self, trainer: Trainer, seed: int) -> Arrays:
        key = zlib.crc32(self.probe.name.encode()), self.index
        rng = randomness.generator(np.random.SeedSequence(seed, spawn_key=key))
        began = time.monotonic()
        with np.errstate(invalid="ignore"):
            found = self.probe.run(
                ProbeRun(self.probe.name, self.index, self.setting, trainer, rng)
            )
        found["seconds"] = time.monotonic() - began
        return {name: np.asarray(value) for name, value in found.items()}
