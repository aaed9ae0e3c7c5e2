"""A claim about training that dpaudit did not do itself."""

from typing import Any, Self

from pydantic import Field, model_validator

from dpaudit import accountants
from dpaudit.core.events import GaussianEvent
from dpaudit.core.settings import flatten, parse
from dpaudit.game.result import Upper
from dpaudit.game.verdict import Claim
from dpaudit.recipes.recipe import Levels

_PARAMETERS = ("noise_multiplier", "sample_rate", "steps")


class ClaimSettings(Levels):
    """One epsilon, or the parameters of DP-SGD with Poisson sampling, or no claim at all."""

    epsilon: float | None = Field(None, ge=0)
    noise_multiplier: float | None = Field(None, ge=0)
    sample_rate: float | None = Field(None, gt=0, le=1)
    steps: int | None = Field(None, ge=1, le=10**15)

    @classmethod
    def of(cls, **values: Any) -> "ClaimSettings":
        return parse(cls, dict(flatten(values)))

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "ClaimSettings":
        """From the `locals()` of a function that takes every field as an argument."""
        return cls.of(**{key: arguments[key] for key in cls.model_fields})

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
        if self.noise_multiplier is None or self.sample_rate is None or self.steps is None:
            return None
        return GaussianEvent(self.noise_multiplier, self.steps, self.sample_rate)

    @property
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
        """The bounds that hold if the training is as stated."""
        return (
            Upper() if self.event is None else Upper.of(accountants.account(self.event, self.delta))
        )
