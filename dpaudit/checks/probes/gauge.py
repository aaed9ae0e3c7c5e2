"""The gauge as a probe: identical records that push many weights, each along a secret sign."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from dpaudit.checks.probes.architectures import Architecture, Pushed, Sequence
from dpaudit.checks.probes.base import Probe, Setting, Trial
from dpaudit.core.events import GaussianEvent
from dpaudit.estimators.gauge import SHARPEST_SHIFT, Gauge

_NUMBERS = 2_000_000  # The per-record gradients of one batch that a step can afford.
_IN_A_BATCH = 8  # With fewer canaries in a step, the test's allowance for seeing them costs power.
_MOST_WEIGHTS = 1 << 20
_MARK = 64


def _joining(event: GaussianEvent, weights: float, shift: float = SHARPEST_SHIFT) -> float:
    """The canaries in a step that give this many weights this shift."""
    return shift * event.noise_multiplier * math.sqrt(weights / event.steps)


@dataclass(frozen=True)
class GaugeProbe(Probe):
    name = "gauge"
    weight: ClassVar[float] = 0.3
    description: ClassVar[str] = (
        "Identical oversized gradients, which push many weights along secret signs."
    )
    cause: ClassVar[str] = ""
    """The likely fault, should it reject where the plain gauge does not."""
    tensors: ClassVar[int] = 1

    gauge: Gauge
    most_runs: int = 0
    """If given, the runs to pool when the first ones come close to rejecting."""

    @classmethod
    def sized(cls, event: GaussianEvent, setting: Setting, runs: int) -> Self:
        """The probe with as many of the records as canaries as its per-record gradients allow."""
        most = min(_MOST_WEIGHTS, setting.most_weights)
        batch = max(1, event.sample_rate * setting.records)
        affordable = min(_NUMBERS / batch, _MOST_WEIGHTS / 16, most)
        wanted = min(max(_IN_A_BATCH, _joining(event, affordable)), _joining(event, most, 2))
        return cls._of(event, wanted, setting.records, most, runs)

    @classmethod
    def _of(cls, event: GaussianEvent, joining: float, records: int, most: int, runs: int) -> Self:
        gauge = Gauge.sized(max(1, min(records, round(joining / event.sample_rate))), event)
        weights = min(gauge.weights, most)
        weights -= weights % (cls.tensors * (Pushed.rows if weights > 256 else 1))
        return cls(dataclasses.replace(gauge, weights=weights, runs=runs))

    def model(self, direction: np.ndarray, mark: np.ndarray, trial: Trial) -> Architecture:
        sizes = trial.setting.sizes
        push = math.sqrt(sizes.small * sizes.large) * direction
        return Pushed(push.reshape(self.tensors, -1).astype(np.float32), mark)

    def run(self, trial: Trial) -> dict[str, Any]:
        signs = trial.rng.choice([-1.0, 1.0], self.gauge.weights)
        mark = trial.rng.permutation(np.resize([-1.0, 1.0], _MARK))
        model = self.model(signs / math.sqrt(len(signs)), mark, trial)
        trained = trial.train(model, np.tile(1e3 * mark, (self.gauge.records, 1)))
        # The pushed weights come last. Only a sequence's bias has another tensor before it.
        moved = np.concatenate([values.ravel() for values in trained.ours])[-len(signs) :]
        moved -= 0 if trained.start is None else trained.start
        return {"along": (moved * signs).astype(np.float32)}


class Spread(GaugeProbe):
    """Tensors of one size, so that no unequal sharing of the norm can raise the count."""

    name = "spread"
    weight = 0.05
    description = "A gauge that is spread over four tensors."
    cause = (
        "A record's whole gradient can exceed the norm that the noise covers: each layer is "
        "probably clipped to the norm for all layers together, or the biases apart from the "
        "weights, or some tensors get too little noise."
    )
    tensors = 4


class Lone(GaugeProbe):
    name = "lone"
    weight = 0.02
    description = "A gauge of one record, which is the only one of its class."
    cause = (
        "A lone record of its class is used far more often than the sampling rate allows: the "
        "batches are probably balanced by class."
    )

    @classmethod
    def sized(cls, event: GaussianEvent, setting: Setting, runs: int) -> Self:
        """The probe that would notice the record joining every step, in at most `runs` runs."""
        always = min(event.unamplified_mu, 100)
        excess = always * (1 - math.sqrt(event.sample_rate))
        needed = math.ceil((9 / excess) ** 2) if excess else 1
        return cls(Gauge(1, max(64, round(always**2)), min(needed, runs)))


class SequenceWeights(GaugeProbe):
    """A ghost norm that is not proportional to the gradient may fail only at a modest size."""

    name = "sequence-weights"
    weight = 0.01
    description = "A gauge in the weight of a layer whose input has a sequence axis."
    cause = (
        "On inputs with a sequence axis, a record's clipped gradient exceeds the clip norm: its "
        "norm is computed wrongly there."
    )
    positions: ClassVar[int] = 32
    bias: ClassVar[bool] = False

    @classmethod
    def sized(cls, event: GaussianEvent, setting: Setting, runs: int) -> Self:
        batch = max(1, event.sample_rate * setting.records)
        most = int(np.clip(2 * _NUMBERS / (batch * cls.positions), 64, 1024))
        joining = _joining(event, most, 1)
        # Solve n (1 + n) = joining^2, since the test allows for the spread of n as well.
        wanted = math.hypot(joining, 0.5) - 0.5
        probe = cls._of(event, wanted, setting.records, most, 1)
        return cls(dataclasses.replace(probe.gauge, weights=min(most, 2 * probe.gauge.weights)))

    def model(self, direction: np.ndarray, mark: np.ndarray, trial: Trial) -> Architecture:
        norm = math.sqrt(self.positions) if self.bias else trial.setting.sizes.small
        return Sequence(norm * direction, mark, self.positions, self.bias)


class SequenceBiases(SequenceWeights):
    name = "sequence-biases"
    description = "A gauge in the bias of a layer whose input has a sequence axis."
    bias = True
