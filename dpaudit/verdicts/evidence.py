"""All that an audit hands to the judge."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np

from dpaudit.accountants import Accounting
from dpaudit.estimators.apparent_noise import ApparentNoise
from dpaudit.results.schema import (
    GAUSSIAN_CONDITION,
    Accuracy,
    Estimate,
    Inspection,
    Status,
    Stop,
    Upper,
    Witness,
)
from dpaudit.verdicts.tests import Test

PremiseName = Literal[
    "noise", "sensitivity", "sampling", "steps", "other-updates", "preprocessing", "secret-noise"
]
PREMISES: tuple[PremiseName, ...] = get_args(PremiseName)
ONE_RUN_ASSUMPTION = (
    "The bound on epsilon (Steinke et al.) and the bound on mu (Mahloujifar et al.) assume only "
    "that each record's membership was its own fair coin, and that the scores were computed "
    "without knowing the coins."
)
UNKNOWN_SPLIT = (
    "The scores bound epsilon only if a fair coin decided which records were members. Two sets "
    "that differ in source, time or preprocessing can be told apart under any model. If each "
    "record did get its own fair coin, declare that with {flag}."
)
NO_DESIGN = (
    "dpaudit does not know how strong this attack is. So finding no violation may mean correct "
    "training, or a weak attack on leaky training."
)


@dataclass(frozen=True)
class Premise:
    """An assumption of the claim's accountant, as it was inspected."""

    inspection: Inspection
    cause: str
    """What is wrong, if it does not hold."""


@dataclass(frozen=True)
class Measurement:
    """A noise multiplier that was read from inside training, with no sampling error."""

    runs: int
    value: float | None = None
    interval: tuple[float, float] | None = None
    """What rounding, and records that were not tried, leave open."""
    detectable_ratio: float | None = None
    sampling: tuple[float, int] | None = None
    """The mean sampling rate, and the number of steps."""


@dataclass(frozen=True)
class Evidence:
    """An audit's tests, and whatever else its result reports."""

    tests: Sequence[Test]
    """The main test, whose power is the audit's, and then any others."""
    threat_model: str
    adjacency: str | None = None
    assumptions: Sequence[str] = ()
    warnings: Sequence[str] = ()
    unit: str = "record"
    """What the claim protects."""
    records: int | None = None
    """The size of the training set, if the audit saw it."""
    stopped_after: int | None = None
    """The steps that were watched, if those are not all."""
    read: Sequence[str] = ()
    """What was read from the user's files."""
    findings: Sequence[str] = ()
    """Problems outside the claim as tested."""
    voiding: Mapping[str, str] = field(default_factory=dict)
    """By name, those of the findings that leave the claim unsettled until they are accepted."""
    premises: Sequence[Premise] = ()
    statuses: Mapping[str, Status] = field(default_factory=dict)
    """What was found of each of `PREMISES`."""
    tested: Sequence[str] = ()
    """The premises whose status is the verdict's, as the tests cannot tell which is at fault."""
    blame: Sequence[Test] = ()
    """The tests in the order in which one that rejects names the cause, if not in their own."""
    measurement: Measurement | None = None
    """The noise as paired runs measured it, which then gives the audit's power."""
    refutation: str | None = None
    """What a repeated measurement has proved against the claim."""
    counterexample: bool = False
    """Whether a computation has refuted the claim, without a test."""
    powerless: str | None = None
    """Why "not refuted" would mean nothing here."""
    no_bound: str | None = None
    """The premise that the scores lack, without which they bound nothing and refute nothing."""
    if_too_small: str = ""
    """The remedy, should the main test's design have too little power."""
    if_too_weak: str = ""
    """The explanation and the remedy, should its canaries have left too weak a trace."""
    if_low: str = ""
    """The explanations, should the noise read lower than claimed though no test rejects."""
    noise: ApparentNoise | None = None
    readings: Sequence[ApparentNoise] = ()
    """Further estimates of it, which are not shown unless they contradict the claim."""
    condition: str | None = None
    """What that estimate and the power take for granted."""
    upper: Upper = field(default_factory=Upper)
    accounting: Accounting | None = None
    """The source of `upper`, if that is for the training as it ran, and not as it is claimed."""
    gaussian_condition: str = GAUSSIAN_CONDITION
    estimates: Mapping[str, Estimate] = field(default_factory=dict)
    accuracy: Accuracy | None = None
    trajectory: Sequence[Stop] = ()
    witness: Witness | None = None

    def __post_init__(self) -> None:
        if math.fsum(test.weight for test in self.tests) > 1 + 1e-12:
            raise ValueError("The tests' weights total more than 1.")


def nan_lowest(scores: np.ndarray) -> np.ndarray:
    """The scores, with NaN ranked lowest. Dropping a diverged run could depend on its canaries."""
    return np.where(np.isnan(scores), -np.inf, scores)
