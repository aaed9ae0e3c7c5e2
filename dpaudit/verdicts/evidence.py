"""All that an audit hands to the judge."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dpaudit.estimators.samples import Sample
from dpaudit.results.schema import GAUSSIAN_CONDITION, Accuracy, Estimate, Stop, Upper
from dpaudit.verdicts.claim import Claim


@dataclass(frozen=True, eq=False)
class Test:
    """A membership inference attack's scores, as one test of the claim."""

    sample: Sample
    scores: np.ndarray
    """[runs, canaries]"""
    member: np.ndarray
    weight: float = 1.0
    """Its part of every significance level, in the Bonferroni correction."""
    name: str = ""
    """The name under which a result lists it, if the audit has a suite of tests."""
    description: str = ""
    cause: str | None = None
    """The likely fault, should it reject."""
    priority: float = 0.0
    """Its rank among the tests that reject. The result shows the highest."""

    def p_value(self, claim: Claim) -> float:
        """The p-value of the claim, corrected for the other tests."""
        return min(1.0, self.sample.p_value(self.sample.tested(claim.curve)) / self.weight)


@dataclass(frozen=True)
class Evidence:
    """An audit's tests, and whatever else its result reports."""

    tests: Sequence[Test]
    """The main test, and then any others."""
    threat_model: str
    adjacency: str | None = None
    assumptions: Sequence[str] = ()
    warnings: Sequence[str] = ()
    findings: Sequence[str] = ()
    """Problems outside the claim as tested."""
    counterexample: bool = False
    """Whether a computation has refuted the claim, without a test."""
    powerless: str | None = None
    """Why "not refuted" would mean nothing here."""
    upper: Upper = field(default_factory=Upper)
    gaussian_condition: str = GAUSSIAN_CONDITION
    estimates: Mapping[str, Estimate] = field(default_factory=dict)
    apparent_noise_multiplier: float | None = None
    accuracy: Accuracy | None = None
    trajectory: Sequence[Stop] = ()

    def __post_init__(self) -> None:
        if math.fsum(test.weight for test in self.tests) > 1 + 1e-12:
            raise ValueError("The tests' weights total more than 1.")


ONE_RUN_ASSUMPTION = (
    "The bound on epsilon (Steinke et al.), the bound on mu and the verdict (Mahloujifar et al.) "
    "assume only that each record's membership was its own fair coin, and that the scores were "
    "computed without knowing the coins."
)


def nan_lowest(scores: np.ndarray) -> np.ndarray:
    """The scores, with NaN ranked lowest. Dropping a diverged run could depend on its canaries."""
    return np.where(np.isnan(scores), -np.inf, scores)
