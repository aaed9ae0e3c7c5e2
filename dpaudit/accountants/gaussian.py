"""The closed form for Gaussian steps without sampling: they compose to one Gaussian mechanism."""

from dpaudit.core.errors import Refusal
from dpaudit.core.events import GaussianEvent
from dpaudit.core.profiles import GaussianProfile, bisect


def unamplified(event: GaussianEvent, delta: float) -> GaussianProfile:
    """The profile if the record joined every step, which is valid at any sampling rate."""
    return GaussianProfile(event.unamplified_mu)


def exact(event: GaussianEvent, delta: float) -> GaussianProfile:
    """The exact profile of steps without sampling."""
    if event.sample_rate < 1 and event.unamplified_mu > 0:
        raise Refusal("the closed form is exact only without sampling")
    return unamplified(event, delta)


def noise_for(mu: float, epsilon: float, delta: float) -> float:
    """The least noise multiplier that reaches `epsilon`, given the mu at a multiplier of 1."""
    return bisect(lambda noise: GaussianProfile(mu / noise).epsilon(delta) <= epsilon) * (1 + 1e-9)
