"""The gauge as a probe: identical records that push many weights, each along a secret sign."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from dpaudit.blackbox.crafted.probes.architectures import Architecture, Pushed
from dpaudit.blackbox.crafted.probes.base import Probe, ProbeRun, Setting
from dpaudit.core.events import GaussianEvent
from dpaudit.gauge import sizing
from dpaudit.gauge.design import Gauge

_NUMBERS = 2_000_000  # The per-record gradients of one batch that a step can afford.
_FEWEST_WEIGHTS, _MOST_WEIGHTS = 1 << 12, 1 << 16
_MARK, _LEVEL = 64, 1e-4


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
        """The sharpest probe whose per-record gradients a step can afford."""
        batch = max(1, event.sample_rate * setting.records)
        most = int(min(max(_NUMBERS / batch, _FEWEST_WEIGHTS), _MOST_WEIGHTS, setting.most_weights))
        ratios = sizing.sharpest(event, setting.records, most, _LEVEL, runs)
        gauge = max(ratios, key=ratios.__getitem__)
        spare = gauge.weights % (cls.tensors * Pushed.rows)
        return cls(dataclasses.replace(gauge, weights=gauge.weights - spare))

    def model(self, direction: np.ndarray, mark: np.ndarray, trial: ProbeRun) -> Architecture:
        sizes = trial.setting.sizes
        push = math.sqrt(sizes.small * sizes.large) * direction
        return Pushed(push.reshape(self.tensors, -1).astype(np.float32), mark)

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        signs = trial.rng.choice([-1.0, 1.0], self.gauge.weights)
        mark = trial.rng.permutation(np.resize([-1.0, 1.0], _MARK))
        model = self.model(signs / math.sqrt(len(signs)), mark, trial)
        trained = trial.train(model, np.tile(1e3 * mark, (self.gauge.records, 1)))
        moved = np.concatenate([values.ravel() for values in trained.ours])
        moved -= 0 if trained.start is None else trained.start
        return {"along": (moved * signs).astype(np.float32)}


class SpreadGaugeProbe(GaugeProbe):
    name = "spread"
    weight = 0.09
    description = "A gauge that is spread over four tensors."
    cause = (
        "A record's whole gradient can exceed the norm that the noise covers: each layer is "
        "probably clipped to the norm for all layers together, or the biases apart from the "
        "weights, or some tensors get too little noise."
    )
    tensors = 4
