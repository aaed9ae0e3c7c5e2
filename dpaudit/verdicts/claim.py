"""A privacy claim, and the levels at which it is tested."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pydantic import Field, model_validator

from dpaudit import accountants
from dpaudit.accountants import Accounting
from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.events import GaussianEvent
from dpaudit.core.settings import Settings, flatten, parse
from dpaudit.results.schema import ClaimSummary, Upper

_PARAMETERS = ("noise_multiplier", "sample_rate", "steps")


class Levels(Settings):
    """The delta of every epsilon, the bounds' confidence, and the verdict's significance."""

    delta: float = Field(1e-5, gt=0, lt=1, description="the delta of every epsilon")
    confidence: float = Field(0.95, ge=0.5, lt=1, description="of the lower bounds")
    false_alarm: float = Field(
        0.001, gt=0, le=0.5, description="of the verdict: the chance of accusing correct code"
    )


@dataclass(frozen=True)
class Claim:
    """A trade-off curve that no attack is supposed to beat, and its description."""

    summary: ClaimSummary
    curve: TradeoffCurve
    noise_ratio: float = 1.0
    """The noise that trained the models over the noise claimed, where both are known."""

    @classmethod
    def of_epsilon(cls, epsilon: float, delta: float, noise_ratio: float = 1.0) -> "Claim":
        words = f"epsilon {epsilon:g} at delta {delta:g}"
        summary = ClaimSummary(kind="epsilon", epsilon=epsilon, description=words)
        return cls(summary, TradeoffCurve.from_epsilon(epsilon, delta), noise_ratio)

    @classmethod
    def of_curve(cls, accounting: Accounting, words: str, noise_ratio: float = 1.0) -> "Claim":
        summary = ClaimSummary(kind="curve", epsilon=accounting.epsilon, description=words)
        return cls(summary, accounting.curve, noise_ratio)


class ClaimSettings(Levels):
    """The user's claim about training that dpaudit did not do itself.

    It is one epsilon, or the parameters of DP-SGD with Poisson sampling, or no claim at all.
    """

    epsilon: float | None = Field(None, ge=0)
    noise_multiplier: float | None = Field(None, ge=0)
    sample_rate: float | None = Field(None, gt=0, le=1)
    steps: int | None = Field(None, ge=1, le=10**15)

    @classmethod
    def of(cls, **values: Any) -> "ClaimSettings":
        """Validate the user's arguments, of which None means not given."""
        return parse(cls, dict(flatten(values)))

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        missing = [key for key in _PARAMETERS if getattr(self, key) is None]
        if self.epsilon is not None and len(missing) < len(_PARAMETERS):
            raise ValueError("epsilon: claim either this or the noise, rate and steps, not both.")
        if 0 < len(missing) < len(_PARAMETERS):
            raise ValueError(f"{missing[0]}: a claim of DP-SGD needs {', '.join(_PARAMETERS)}.")
        return self

    @property
    def event(self) -> GaussianEvent | None:
        """The claimed run of DP-SGD, if the claim is one."""
        if self.noise_multiplier is None or self.sample_rate is None or self.steps is None:
            return None
        return GaussianEvent(self.noise_multiplier, self.steps, self.sample_rate)

    @cached_property
    def claim(self) -> Claim | None:
        if (event := self.event) is None:
            return None if self.epsilon is None else Claim.of_epsilon(self.epsilon, self.delta)
        words = (
            f"the privacy curve of noise multiplier {event.noise_multiplier:.6g}, sampling rate "
            f"{event.sample_rate:.6g} and {event.steps} steps"
        )
        return Claim.of_curve(accountants.account(event, self.delta), words)

    @property
    def upper(self) -> Upper:
        """The upper bounds that hold if the training is as claimed."""
        if self.event is None:
            return Upper()
        return Upper.of(accountants.account(self.event, self.delta))
