"""The probes that suit each kind of training, and how many runs each gets."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dpaudit.checks import diagnosis
from dpaudit.checks.probes import gradients, pilots, single
from dpaudit.checks.probes.base import MembershipProbe, Probe, fair_slots
from dpaudit.estimators import auc
from dpaudit.verdicts.claim import ClaimSettings

Plan = list[tuple[MembershipProbe, int]]
"""Probes with their numbers of runs, the main one first."""


@dataclass(frozen=True)
class Suite(ABC):
    """The probes for one claim. Each keeps its weight whether or not it is run."""

    pilot: ClassVar[Probe]
    claimed: ClaimSettings
    records: int
    asked_runs: int | None
    """The user's number of runs for the main probe."""

    @abstractmethod
    def plan(self, seeded: bool, has_buffers: bool) -> Plan:
        """The first round. If the code is `seeded`, further runs would only repeat its noise."""

    def follow_up(self) -> Plan:
        """The second round, for code that passed the first but seems not to clip."""
        return []

    def seems_unclipped(self, scores: np.ndarray, member: np.ndarray) -> bool:
        """Whether the main probe's scores suggest that records are not clipped one by one."""
        return False

    @abstractmethod
    def shift(self, scores: np.ndarray, member: np.ndarray) -> float:
        """The separation that one clipped gradient would have, from the main probe's scores."""

    @property
    def rate_for_divisor(self) -> float | None:
        """The sampling rate at which to compare the noise of data sets of two sizes, if any."""
        return None

    @property
    @abstractmethod
    def assumptions(self) -> list[str]: ...


class FirstOrder(Suite):
    """For code that clips per-record gradients."""

    pilot = pilots.Pilot()

    @property
    def runs(self) -> int:
        """The main probe's runs: by default, enough for about 110,000 canaries."""
        return self.asked_runs or min(256, max(32, round(110_000 / fair_slots(self.records))))

    def plan(self, seeded: bool, has_buffers: bool) -> Plan:
        main, few = (1, 1) if seeded else (self.runs, math.ceil(self.runs / 8))
        plan: Plan = [
            (gradients.Noise(), main),
            (gradients.Spread(), few),
            (gradients.Tensors(), few),
            (gradients.Biases(), few),
        ]
        if has_buffers and not seeded:
            plan.append((single.Buffers(), self.runs * (2 if self.claimed.event else 8)))
        return plan

    def follow_up(self) -> Plan:
        return [(single.Opposed(), 28 * self.runs)]

    def seems_unclipped(self, scores: np.ndarray, member: np.ndarray) -> bool:
        return diagnosis.size_matters(scores, member)

    def shift(self, scores: np.ndarray, member: np.ndarray) -> float:
        return diagnosis.separation(scores, member)

    @property
    def rate_for_divisor(self) -> float | None:
        return self.claimed.sample_rate or 0.1

    @property
    def assumptions(self) -> list[str]:
        if self.claimed.event is None:
            return []
        return [
            'The claim tested is "this code is DP-SGD with these parameters", under which canaries '
            "on separate weights are independent. The lower bounds do not assume it."
        ]


class ZerothOrder(Suite):
    """For code that clips loss differences. Its noise is too irregular to compare in one run."""

    pilot = pilots.Blank()

    @property
    def copies(self) -> int:
        """The copies of the canary that give about two deviations, where the test is sharpest.

        Zeroth-order canaries share one scalar, so separate ones would drown each other.
        """
        if self.claimed.event is None or self.claimed.claim is None:
            return 1
        mu = auc.separation(self.claimed.claim.curve.auc)
        return max(1, min(round(2 / max(mu, 1e-3)), 64, self.records))

    def plan(self, seeded: bool, has_buffers: bool) -> Plan:
        runs = 2 if seeded else max(2, self.asked_runs or 600)
        plan: Plan = [(single.SteepLoss(self.copies), runs)]
        if has_buffers and not seeded:
            plan.append((single.Buffers(), runs))
        return plan

    def shift(self, scores: np.ndarray, member: np.ndarray) -> float:
        # Gaussian directions pass on sqrt(2 / pi) of a steep canary's push.
        return diagnosis.separation(scores, member) / (self.copies * math.sqrt(2 / math.pi))

    @property
    def assumptions(self) -> list[str]:
        if self.copies == 1:
            return []
        return [
            f"Members have {self.copies} copies of the canary. The claim is widened to that group "
            "by group privacy, and the bounds are for one record."
        ]


SUITES: dict[str, type[Suite]] = {"dp-sgd": FirstOrder, "zeroth-order": ZerothOrder}
