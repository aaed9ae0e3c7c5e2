"""What an audit found, as it is stored in `result.json`."""

import json
import math
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from dpaudit.accountants import Accounting
from dpaudit.estimators.clopper_pearson import ClopperPearson

FORMAT = 1
Verdict = Literal["violated", "consistent", "inconclusive"]
GAUSSIAN_CONDITION = "a lower bound only if the privacy curve is Gaussian"
NOT_GAUSSIAN = "not a bound: this output is known not to be Gaussian"


class Record(BaseModel):
    """JSON has no infinity, so it is written as the string "inf", which pydantic reads back."""

    model_config = ConfigDict(frozen=True)

    def to_json(self) -> str:
        return json.dumps(_jsonable(self.model_dump()), indent=2, allow_nan=False)

    @classmethod
    def like(cls, other: "Record", **changes: Any) -> Self:
        return cls(**(dict(other) | changes))


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class Upper(Record):
    """What the accountants say."""

    epsilon_upper: float | None = None
    """The tightest valid upper bound."""
    upper_bounds: dict[str, float] = {}
    refusals: dict[str, str] = {}
    """The accountants that do not apply, each with its reason."""
    heuristics: dict[str, float] = {}
    """Values that are not guarantees."""
    heuristic_intervals: dict[str, tuple[float, float]] = {}
    warnings: list[str] = []
    epsilon_upper_most_used: float | None = None
    """With fixed batches `epsilon_upper` is the audited record's. This is the busiest record's."""

    @classmethod
    def of(cls, accounting: Accounting, **others: Any) -> Self:
        return cls(
            epsilon_upper=accounting.epsilon,
            upper_bounds=accounting.epsilons,
            refusals=accounting.refusals,
            warnings=accounting.warnings,
            **others,
        )


class Lower(Record):
    """What the scores prove, each bound at the stated confidence."""

    epsilon_lower: float
    epsilon_clopper_pearson: float
    mu_lower: float
    epsilon_gaussian: float
    epsilon_ceiling: float
    """The `epsilon_lower` of a perfect attack on this many models."""


class Stop(Upper, Lower):
    """The bounds for the models as they stood after `steps` steps."""

    steps: int


class ClaimRecord(Record):
    kind: Literal["curve", "epsilon"]
    epsilon: float
    description: str


class Accuracy(Record):
    mean: float
    deviation: float
    members: float
    non_members: float
    held_out: bool
    majority: float
    """The accuracy of always guessing the commonest class."""


class ProbeRecord(Record):
    name: str
    description: str
    runs: int
    auc: float
    p_value: float
    """Already multiplied to pay for the other probes."""
    failed: bool


class Estimate(Record):
    """A further figure, which means nothing without its `condition`."""

    name: str
    value: float
    condition: str
    interval: tuple[float, float] | None = None


class _Headline(Record):
    format: int = FORMAT
    verdict: Verdict | None = None


class Outcome(Upper, Lower, _Headline):
    """One audit. docs/results.md describes each field."""

    epsilon_gaussian_condition: str = GAUSSIAN_CONDITION
    clopper_pearson: ClopperPearson
    auc: float
    claim: ClaimRecord | None = None
    p_value: float | None = None
    detectable_noise_ratio: float | None = None
    delta: float
    confidence: float
    false_alarm: float
    models: int
    canaries: int = 1
    """In each model."""
    members: int
    non_members: int
    adjacency: str | None = None
    threat_model: str
    assumptions: list[str] = []
    findings: list[str] = []
    accuracy: Accuracy | None = None
    trajectory: list[Stop] = Field([], repr=False)
    cause: str | None = None
    """From `check`: the likely cause of a violation, or why the check could not settle."""
    apparent_noise_multiplier: float | None = None
    probes: list[ProbeRecord] = []
    estimates: dict[str, Estimate] = {}
    swept: dict[str, Any] = {}
    recipe: dict[str, Any] | None = Field(None, repr=False)
    command: str | None = None
    versions: dict[str, str] = Field({}, repr=False)


class Collection(_Headline):
    """Several audits under one verdict, which pays for their number."""

    p_value: float | None = None
    false_alarm: float
    points: list[Outcome]
    warnings: list[str] = []
    findings: list[str] = []
    command: str | None = None


class Answer(Record):
    """An accountant's epsilon at one setting, beside what is certain of the truth."""

    setting: dict[str, Any]
    epsilon_claimed: float | None = None
    epsilon_lower: float
    delta_lower: float | None = None
    """At the claimed epsilon. The claim is refuted if this is above the setting's delta."""
    looseness: float | None = None
    """The claimed epsilon over `epsilon_lower`."""
    refuted: bool = False
    problem: str | None = None
    replay: str | None = None


class Search(_Headline):
    """The test of an accountant."""

    accountant: str
    threat_model: str
    false_alarm: float
    counterexample: Answer | None
    answers: list[Answer]
    warnings: list[str] = []
    findings: list[str] = []
    versions: dict[str, str] = Field({}, repr=False)
