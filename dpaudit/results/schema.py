"""What an audit found, as it is stored in `result.json`."""

import json
import math
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from dpaudit.accountants import Accounting
from dpaudit.estimators.clopper_pearson import ClopperPearson

FORMAT = 1
Verdict = Literal["violated", "consistent", "inconclusive"]
Status = Literal["holds", "fails", "unsettled", "not-checked"]
Route = Literal[
    "recipe",
    "script",
    "inspections",
    "probes",
    "black-box",
    "gauge",
    "canaries",
    "membership",
    "scores",
]
"""The kinds of single audit."""
Condition = Literal["declared-event", "public-statistics"]
GAUSSIAN_CONDITION = "a lower bound only if the privacy curve is Gaussian"
NOT_GAUSSIAN = "not a bound: this output is known not to be Gaussian"
UNKNOWN_SHAPE = f"{GAUSSIAN_CONDITION}; this function's is not known to be"
REPEAT = "repeat"
"""The key of `swept` that counts a point's repeats, from 1."""
POWERLESS = "By our estimate it would have missed even a very large shortfall in noise."
CONDITIONS: dict[Condition, str] = {
    "declared-event": "The upper bounds are those of the privacy event that the user's mechanism "
    "declares. They hold only if its code really is that event, which this audit can refute but "
    "not prove.",
    "public-statistics": "The features are standardised with the data's own means and deviations, "
    "outside the accounting. The upper bounds cover the canary, which has no part in those. They "
    "cover a real record only if those statistics are public.",
}


class Schema(BaseModel):
    """The base of all results: immutable, and convertible to JSON.

    JSON has no infinity, so it is written as the string "inf", which pydantic reads back.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    def to_json(self) -> str:
        """The fields as JSON, as in `result.json`."""
        return json.dumps(_jsonable(self.model_dump()), indent=2, allow_nan=False)

    @classmethod
    def like(cls, other: "Schema", **changes: Any) -> Self:
        """A result of this class with the fields of `other`, and `changes`."""
        return cls(**(dict(other) | changes))


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class Upper(Schema):
    """The accountants' upper bounds on epsilon."""

    epsilon_upper: float | None = None
    """The tightest valid upper bound."""
    upper_bounds: dict[str, float] = {}
    refusals: dict[str, str] = {}
    """The accountants that do not apply, each with its reason."""
    heuristics: dict[str, float] = {}
    """Values that are not guarantees."""
    heuristic_intervals: dict[str, tuple[float, float]] = {}
    warnings: list[str] = []
    upper_conditions: list[Condition] = []
    """What the bounds take on trust. A warning explains each."""
    epsilon_upper_most_used: float | None = None
    """The busiest record's bound. With fixed batches, `epsilon_upper` is the audited one's."""

    @classmethod
    def of(cls, accounting: Accounting, **others: Any) -> Self:
        return cls(
            epsilon_upper=accounting.epsilon,
            upper_bounds=accounting.epsilons,
            refusals=accounting.refusals,
            warnings=accounting.warnings,
            **others,
        )


class Lower(Schema):
    """The lower bounds that the scores prove, each at the stated confidence."""

    epsilon_lower: float
    epsilon_clopper_pearson: float
    mu_lower: float
    epsilon_gaussian: float
    epsilon_ceiling: float
    """The `epsilon_lower` of a perfect attack on this many models."""


class Stop(Upper, Lower):
    """The bounds for the models as they stood after `steps` steps."""

    steps: int
    epsilon_attainable: float | None = None


class ClaimSummary(Schema):
    kind: Literal["curve", "epsilon"]
    epsilon: float
    description: str
    noise_multiplier: float | None = None
    """The claimed noise, if the claim is one run of Poisson DP-SGD with a constant noise."""
    sample_rate: float | None = None
    steps: int | None = None
    is_partial: bool = False
    """Whether it is what a script's accountant said of only the first steps."""


class Inspection(Schema):
    """A premise of the claim's accountant, as it was claimed and as it was observed."""

    name: str
    claimed: Any
    observed: Any
    holds: bool


class GaugeSummary(Schema):
    """A gauge's size and its reading."""

    records: int
    weights: int
    """The number in each run."""
    runs: int
    agreeing: int
    """The weights, over all runs, that moved along their own secret sign."""
    allowed: int | None = None
    """Before 0.3, the most that would not have refuted the claim."""
    winnings: float | None = None
    """Those of the bets on its signs, in nats."""
    winnings_allowed: float | None = None
    """What refutes the claim, if anything can."""
    steps_seen: int | None = None
    """The steps in its tally, if that was read."""


class Accuracy(Schema):
    mean: float
    deviation: float
    members: float
    non_members: float
    held_out: bool
    majority: float
    """The accuracy of always guessing the commonest class."""


class ProbeSummary(Schema):
    name: str
    description: str
    runs: int
    auc: float | None
    p_value: float
    """The p-value, corrected for the other probes by Bonferroni."""
    failed: bool


class Witness(Schema):
    """Two neighbouring data sets, and the event whose frequencies on them give the lower bound."""

    neighbours: str
    """The two data sets, in words."""
    first: str
    """That data set, as the Python expression that `code` uses."""
    second: str
    event: str
    """A Python expression of the function's `output`."""
    runs: int
    """The counted runs on each data set."""
    frequencies: tuple[float, float]
    code: str
    """A program that measures them again."""


class Estimate(Schema):
    """A further figure, which means nothing without its `condition`."""

    name: str
    value: float
    condition: str
    interval: tuple[float, float] | None = None


class _Headline(Schema):
    format: int = FORMAT
    kind: str | None = None
    """The command that made the result."""
    verdict: Verdict | None = None
    cause: str | None = None
    """The likely cause of a violation, or why the claim is unsettled and what would settle it."""


class Outcome(Upper, Lower, _Headline):
    """One audit. docs/results.md describes each field."""

    route: Route
    premises: dict[str, Status] = {}
    """For a check, what it found of each assumption of the claim's accountant."""
    accepted: list[str] = []
    """The findings that would void the claim, and that the user accepted."""
    epsilon_attainable: float | None = None
    """An estimate of the best attack's `epsilon_lower`, if the upper bound were exact."""
    epsilon_gaussian_condition: str = GAUSSIAN_CONDITION
    epsilon_gaussian_applies: bool = True
    """Whether nothing speaks against that condition. Only then is the figure shown."""
    no_bound: str | None = None
    """Why the scores bound no epsilon and test no claim, if they do not. The bounds are then 0."""
    clopper_pearson: ClopperPearson
    auc: float | None
    """None if there are no scores, as with a gauge alone or bare counts of guesses."""
    auc_allowed: float | None = None
    """The largest true AUC that the claim allows these scores."""
    claim: ClaimSummary | None = None
    p_value: float | None = None
    detectable_noise_ratio: float | None = None
    delta: float
    confidence: float
    false_alarm: float
    models: int
    canaries: int = 1
    """The number in each model."""
    members: int
    non_members: int
    adjacency: str | None = None
    unit: str | None = None
    """What the claim protects: a record, a user or a client."""
    threat_model: str
    read: list[str] = []
    """What was read from the user's files."""
    assumptions: list[str] = []
    findings: list[str] = []
    accuracy: Accuracy | None = None
    trajectory: list[Stop] = Field([], repr=False)
    apparent_noise_multiplier: float | None = None
    apparent_noise_interval: tuple[float, float] | None = None
    noise_is_measured: bool = False
    """Whether paired runs gave that noise, which is otherwise an estimate."""
    power_condition: str | None = None
    """What that estimate and `detectable_noise_ratio` take for granted."""
    gauge: GaugeSummary | None = None
    witness: Witness | None = None
    inspections: list[Inspection] = []
    probes: list[ProbeSummary] = []
    estimates: dict[str, Estimate] = {}
    swept: dict[str, Any] = {}
    recipe: dict[str, Any] | None = Field(None, repr=False)
    command: str | None = None
    date: str | None = None
    """The day on which it was judged, in UTC."""
    hashes: dict[str, str] = Field({}, repr=False)
    """The SHA-256 of the code and the files that were audited, by name."""
    weights: dict[str, str] = Field({}, repr=False)
    """Those of them that hold the audited model."""
    code: str | None = None
    """The script or function that was checked."""
    commit: str | None = None
    """The git commit of a script that was checked."""
    stopped_after: int | None = None
    """The steps that a script's check watched, if it did not wait for the training's end."""
    records: int | None = None
    """The size of the data set that it trained on."""
    versions: dict[str, str] = Field({}, repr=False)


class Collection(_Headline):
    """Several audits under one verdict, which is corrected for their number."""

    route: Literal["sweep"] = "sweep"
    p_value: float | None = None
    false_alarm: float
    points: list[Outcome]
    warnings: list[str] = []
    findings: list[str] = []
    command: str | None = None


class Answer(Schema):
    """An accountant's epsilon at one setting, beside what is certain of the truth."""

    setting: dict[str, Any]
    epsilon_claimed: float | None = None
    epsilon_lower: float
    delta_lower: float | None = None
    """A lower bound on delta at the claimed epsilon. Above the setting's delta, it refutes."""
    looseness: float | None = None
    """The claimed epsilon over `epsilon_lower`."""
    refuted: bool = False
    refuted_jointly: bool = False
    """Whether trained models refute the curve of all the answers for this event."""
    tested: bool | None = None
    """Whether the answer is finite, and half the noise would have refuted it."""
    problem: str | None = None
    replay: str | None = None


class AccountantTest(_Headline):
    """The test of an accountant."""

    route: Literal["accountant"] = "accountant"
    accountant: str
    threat_model: str
    false_alarm: float
    counterexample: Answer | None
    models: int | None = None
    """For a test by training: the models that its verdict rests on, over all settings."""
    detectable_noise_ratio: float | None = None
    """An estimate of its power, at its weakest setting."""
    models_needed: int | None = None
    """An estimate of the models at which every setting would have power, if any number would."""
    answers: list[Answer]
    warnings: list[str] = []
    findings: list[str] = []
    command: str | None = None
    date: str | None = None
    hashes: dict[str, str] = Field({}, repr=False)
    versions: dict[str, str] = Field({}, repr=False)


class AccountedEvent(Upper):
    """Each accountant's epsilon at `delta`, for the privacy event `event`."""

    format: int = FORMAT
    kind: str = "account"
    verdict: None = None
    delta: float
    adjacency: str
    noise_multiplier: float | None = None
    """The noise as given, or as calibrated to the target epsilon."""
    unit: str = "record"
    """Whom the bounds protect."""
    epsilon_replace_one: float | None = None
    """The upper bound if one record is replaced, beside that for adding or removing it."""
    mu_upper: float | None = None
    """A Gaussian-DP mu that holds, but for a true-positive rate of 1e-10."""
    mu_error: float | None = None
    """By how much that mu can understate an attack's two error rates."""
    event: dict[str, Any]
    swept: dict[str, Any] = {}


class Sizing(Schema):
    """Estimates for an attack as strong as the theory allows. A weaker one needs more models."""

    format: int = FORMAT
    kind: str = "plan"
    verdict: None = None
    noise_ratio: float
    models_needed: int | None
    """The models that catch `noise_ratio` of the claimed noise with 80% power, if any would."""
    models: int
    """The recipe's budget, which the remaining fields are for."""
    detectable_noise_ratio: float
    epsilon_ceiling: float
    """The most that `epsilon_lower` could be."""
    epsilon_claimed: float
    seconds: float | None
    seconds_needed: float | None
    workers: int
