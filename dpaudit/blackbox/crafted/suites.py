"""The probes that suit each kind of training, and how many runs each gets."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dpaudit.blackbox.crafted import diagnosis, piloting
from dpaudit.blackbox.crafted.diagnosis import Sampling
from dpaudit.blackbox.crafted.probes import gauge, gradients, single
from dpaudit.blackbox.crafted.probes.base import MembershipProbe, Setting
from dpaudit.blackbox.crafted.probes.gauge import GaugeProbe
from dpaudit.core.events import GaussianEvent
from dpaudit.estimators import claims
from dpaudit.estimators.apparent_noise import looks_subsampled
from dpaudit.estimators.samples import IndependentCoordinates
from dpaudit.execution.resume import Runner
from dpaudit.verdicts.claim import ClaimSettings

_MOST_DEFAULT_RUNS = 8000

ProbeRuns = list[tuple[MembershipProbe, int]]
"""Probes with their numbers of runs, in the order that they are shown."""


@dataclass(frozen=True)
class Suite(ABC):
    """The probes for one claim. Each keeps its weight whether or not it is run."""

    claimed: ClaimSettings
    setting: Setting
    asked_runs: int | None
    """The user's number of runs for the first probe with coins."""

    @abstractmethod
    def pilot(self, runner: Runner) -> piloting.Piloted: ...

    def gauges(self, seeded: bool) -> list[GaugeProbe]:
        """The gauges, if the claim allows any. The first is then the main test.

        If the code is `seeded`, further runs would only repeat its noise.
        """
        return []

    @abstractmethod
    def plan(self, seeded: bool, brief: bool) -> ProbeRuns:
        """The probes with coins. `brief` says that the gauge has measured the noise well."""

    @property
    @abstractmethod
    def buffer_runs(self) -> int:
        """The most runs for a model to which the code adds tensors."""

    def follow_up(self) -> ProbeRuns:
        """The second round, with the most runs, for code that passed but seems not to clip."""
        return []

    def seems_unclipped(self, scores: np.ndarray, member: np.ndarray) -> bool:
        """Whether the first probe's scores suggest that records are not clipped one by one."""
        return False

    @abstractmethod
    def cause(self, unclipped: bool, apparent: float | None, sampling: Sampling | None) -> str:
        """The likely fault, should the gauge or the first probe reject."""

    @property
    def gain(self) -> float:
        """The first probe's separation, over that of one clipped gradient."""
        return 1.0

    def design(self, event: GaussianEvent | None, scores: np.ndarray, member: np.ndarray) -> float:
        """The first probe's separation at the claimed noise, or 0 if that is not known.

        `event` is the claimed run, or the one that meets a claimed epsilon with the batches seen.
        """
        return self.gain * event.linear_shift if event else 0.0

    @property
    def remedy(self) -> str:
        """What to do if the probes are too small for the claim."""
        if self.claimed.event is None:
            return "It needs more --runs, or for Poisson DP-SGD, --sample-rate and --steps."
        return "It needs more --runs."

    @property
    def rate_for_divisor(self) -> float | None:
        """The sampling rate at which to compare the noise of data sets of two sizes, if any."""
        return None

    @property
    @abstractmethod
    def assumptions(self) -> list[str]: ...


class FirstOrder(Suite):
    """For code that clips per-record gradients."""

    def pilot(self, runner: Runner) -> piloting.Piloted:
        return piloting.of_first_order(runner, self.setting)

    @property
    def runs(self) -> int:
        """The first probe's runs: by default, enough for about 110,000 canaries."""
        return self.asked_runs or min(256, max(32, round(110_000 / self.setting.canaries())))

    @property
    def _few(self) -> int:
        return math.ceil(self.runs / 8)

    def gauges(self, seeded: bool) -> list[GaugeProbe]:
        if (event := self.claimed.event) is None:
            return []
        plain, spread = (1, 1) if seeded else (max(2, self._few), math.ceil(self._few / 4))
        return [
            replace(kind.sized(event, self.setting, runs), most_runs=0 if seeded else 3 * runs)
            for kind, runs in ((GaugeProbe, plain), (gauge.SpreadGaugeProbe, spread))
        ]

    def plan(self, seeded: bool, brief: bool) -> ProbeRuns:
        first, few = (1, 1) if seeded else (self.runs, self._few)
        if brief and not self.asked_runs:
            first = math.ceil(first / 8)
        plan: ProbeRuns = [(gradients.NoiseProbe(0.45), first), (gradients.SpreadProbe(), few)]
        if self.claimed.event:  # The gauges take their place.
            plan = [(gradients.NoiseProbe(0.45 - GaugeProbe.weight), first)]
        rows = math.ceil(few / 8) if self.claimed.event else few
        return [
            *plan,
            (gradients.Tensors(), few),
            (gradients.Biases(), few),
            (gradients.Rows(), rows),
        ]

    @property
    def buffer_runs(self) -> int:
        return self.runs * (4 if self.claimed.event else 8)

    def follow_up(self) -> ProbeRuns:
        return [(single.Opposed(), 28 * self.runs)]

    def seems_unclipped(self, scores: np.ndarray, member: np.ndarray) -> bool:
        return diagnosis.size_matters(scores, member)

    def cause(self, unclipped: bool, apparent: float | None, sampling: Sampling | None) -> str:
        if unclipped:
            return diagnosis.UNCLIPPED
        return diagnosis.of_noise(apparent, self.claimed.event, sampling, self.setting.records)

    def design(self, event: GaussianEvent | None, scores: np.ndarray, member: np.ndarray) -> float:
        if event is None and not looks_subsampled(scores, member):
            return math.inf  # In full batches, a canary has all that the claim allows.
        return super().design(event, scores, member)

    @property
    def rate_for_divisor(self) -> float | None:
        return self.claimed.sample_rate or 0.1

    @property
    def assumptions(self) -> list[str]:
        return [IndependentCoordinates.ASSUMPTION] if self.claimed.event else []


class ZerothOrderSuite(Suite):
    """For code that clips loss differences. Its noise is too irregular to compare in one run."""

    def pilot(self, runner: Runner) -> piloting.Piloted:
        return piloting.of_zeroth_order(runner, self.setting)

    @property
    def copies(self) -> int:
        """The copies of the canary that give about two deviations, where the test is sharpest.

        Zeroth-order canaries share one scalar, so separate ones would drown each other.
        """
        if self.claimed.event is None or self.claimed.claim is None:
            return 1
        mu = self.claimed.claim.separation()
        return max(1, min(round(2 / max(mu, 1e-3)), 64, self.setting.records))

    @property
    def buffer_runs(self) -> int:
        return max(2, self.asked_runs or 600)

    @cached_property
    def _needed(self) -> int | None:
        """An estimate of the runs that give a verdict on correct code, with a little to spare."""
        event, claim = self.claimed.event, self.claimed.claim
        if event is None or claim is None:
            return None
        design = min(self.gain * event.linear_shift, claim.separation(self.copies))
        significance = single.SteepLoss.views[0].weight * self.claimed.false_alarm
        return claims.models_needed(design / 0.6, claim.curve.for_group(self.copies), significance)

    def plan(self, seeded: bool, brief: bool) -> ProbeRuns:
        scale, runs = self.setting.input_scale, self.buffer_runs
        if not self.asked_runs and self._needed and self._needed <= _MOST_DEFAULT_RUNS:
            runs = max(runs, self._needed)
        return [(single.SteepLoss(self.copies, scale), 2 if seeded else runs)]

    @property
    def remedy(self) -> str:
        return f"It needs about --runs {self._needed}." if self._needed else super().remedy

    def cause(self, unclipped: bool, apparent: float | None, sampling: Sampling | None) -> str:
        return single.SteepLoss.views[0].cause

    @property
    def gain(self) -> float:
        # Gaussian directions pass on sqrt(2 / pi) of a steep canary's push.
        return self.copies * math.sqrt(2 / math.pi)

    @property
    def assumptions(self) -> list[str]:
        if self.copies == 1:
            return []
        return [
            f"Members have {self.copies} copies of the canary. The claim is widened to that group "
            "by group privacy, and the bounds are for one record."
        ]


SUITES: dict[str, type[Suite]] = {"dp-sgd": FirstOrder, "zeroth-order": ZerothOrderSuite}
