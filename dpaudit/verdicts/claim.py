"""A privacy claim, and the levels at which it is tested."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pydantic import Field, model_validator

from dpaudit import accountants
from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.events import GaussianEvent, NoiseSchedule
from dpaudit.core.profiles import GaussianProfile
from dpaudit.core.settings import Settings, flatten, parse
from dpaudit.estimators import auc
from dpaudit.results.schema import ClaimSummary, Upper


class Levels(Settings):
    """The delta of every epsilon, the bounds' confidence, and the verdict's significance."""

    delta: float = Field(1e-5, ge=0, lt=1, description="the delta of every epsilon")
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
    gaussian_mu: float | None = None
    """For one epsilon: the mu of the Gaussian mechanism that just meets it, if any does."""
    schedule: NoiseSchedule = ()
    """The run of Poisson DP-SGD that it asserts, if it asserts one."""
    accounting: accountants.Accounting | None = None
    """What dpaudit's accountants say of the claimed training, if the curve is theirs."""

    @property
    def is_pure(self) -> bool:
        return self.summary.kind == "epsilon" and self.gaussian_mu is None

    def separation(self, copies: int = 1) -> float:
        """The Gaussian separation that it allows worlds which differ by `copies` records."""
        if self.gaussian_mu is not None:
            return self.gaussian_mu * copies
        return auc.separation(self.curve.for_group(copies).auc)

    @classmethod
    def of_epsilon(cls, epsilon: float, delta: float, noise_ratio: float = 1.0) -> "Claim":
        words = f"epsilon {epsilon:g} at delta {delta:g}"
        summary = ClaimSummary(kind="epsilon", epsilon=epsilon, description=words)
        mu = GaussianProfile.meeting(epsilon, delta).mu if delta else None
        return cls(summary, TradeoffCurve.from_epsilon(epsilon, delta), noise_ratio, mu)

    @classmethod
    def of_dp_sgd(cls, event: GaussianEvent, delta: float, epsilon: float | None) -> "Claim":
        """The claim of one run of DP-SGD, whose noise may have been calibrated to `epsilon`."""
        words = (
            f"the privacy curve of noise multiplier {event.noise_multiplier:.6g}, sampling rate "
            f"{event.sample_rate:.6g} and {event.steps} steps"
        )
        accounting = accountants.account(event, delta)
        summary = ClaimSummary(
            kind="curve",
            epsilon=accounting.epsilon if epsilon is None else epsilon,
            description=words,
            noise_multiplier=event.noise_multiplier,
            sample_rate=event.sample_rate,
            steps=event.steps,
        )
        return cls(summary, accounting.curve, schedule=(event,), accounting=accounting)


class ClaimSettings(Levels):
    """The user's claim about training that dpaudit did not do itself.

    It is one epsilon; or one run of Poisson DP-SGD, given by its sampling rate and steps with
    either its noise multiplier or its epsilon; or no claim at all.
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
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise ValueError("epsilon: claim either this or the noise multiplier, not both.")
        parameters = {
            "noise_multiplier": self.noise_multiplier if self.epsilon is None else self.epsilon,
            "sample_rate": self.sample_rate,
            "steps": self.steps,
        }
        missing = [key for key, value in parameters.items() if value is None]
        if missing and (self.noise_multiplier is not None or self.sample_rate or self.steps):
            raise ValueError(
                f"{missing[0]}: a claim of DP-SGD needs sample_rate and steps, with either "
                "noise_multiplier or epsilon."
            )
        if self.delta == 0 and not missing:
            raise ValueError(accountants.NEVER_PURE)
        if self.epsilon == 0 and not missing:
            raise ValueError("epsilon: no amount of noise gives DP-SGD an epsilon of 0.")
        return self

    @cached_property
    def event(self) -> GaussianEvent | None:
        """The claimed run of DP-SGD, if the claim is one."""
        if self.sample_rate is None or self.steps is None:
            return None
        return self.run_with(self.sample_rate, self.steps, quick=False)

    def run_with(self, sample_rate: float, steps: int, quick: bool = True) -> GaussianEvent:
        """DP-SGD with the claimed noise, or else with the least that meets the claimed epsilon."""
        noise = self.noise_multiplier
        if noise is None:
            epsilon = self.epsilon or 1e-3  # No noise gives 0, which leaves no power either way.
            noise = accountants.least_noise(sample_rate, steps, epsilon, self.delta, quick)
        return GaussianEvent(noise, steps, sample_rate)

    @cached_property
    def claim(self) -> Claim | None:
        if self.event is not None:
            return Claim.of_dp_sgd(self.event, self.delta, self.epsilon)
        return None if self.epsilon is None else Claim.of_epsilon(self.epsilon, self.delta)

    @property
    def upper(self) -> Upper:
        """The upper bounds that hold if the training is as claimed."""
        if self.event is None:
            return Upper()
        return Upper.of(accountants.account(self.event, self.delta))
