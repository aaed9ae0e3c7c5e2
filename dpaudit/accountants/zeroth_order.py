"""Three bounds for Noisy-ZOGD. docs/zeroth-order.md proves them.

In the formulas eta is the learning rate, sigma the noise's deviation, beta its directional share,
K the directions per step, d the dimension, n the records and xi the smoothing radius.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.accountants.hidden_state import require_constants, windows
from dpaudit.core.errors import Refusal
from dpaudit.core.events import ZerothOrderEvent, sensitivity
from dpaudit.core.profiles import GaussianProfile

_MOMENTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64])[:, None]


def _isotropic_deviation(event: ZerothOrderEvent) -> float:
    """s_out = eta sigma sqrt((1 - beta) / d)"""
    share = (1 - event.directional_share) / event.dimension
    return event.learning_rate * event.noise_std * math.sqrt(share)


def composition(event: ZerothOrderEvent, delta: float) -> GaussianProfile:
    """The bound that holds for any loss, even with every iterate and direction public.

    Independent directions could coincide, and then the isotropic noise covers only one of them.
    """
    if event.noise_std == 0:
        return GaussianProfile(math.inf)
    beta = event.directional_share
    covered = event.directions if event.orthonormal else 1
    shift = sensitivity(event.adjacency) * event.clip / event.records
    spread = event.noise_std * math.sqrt(beta + (1 - beta) * covered / event.dimension)
    return GaussianProfile(math.sqrt(event.steps) * shift / spread)


def _require_ball_and_isotropic_noise(event: ZerothOrderEvent) -> None:
    if math.isinf(event.radius):
        raise Refusal("it assumes a projection onto a ball (mechanism.radius)")
    if _isotropic_deviation(event) == 0:
        raise Refusal("it assumes some isotropic noise (mechanism.directional_share below 1)")


def output_perturbation(event: ZerothOrderEvent, delta: float) -> GaussianProfile:
    """The bound from the last step's isotropic noise, which hides all that happened in the ball."""
    _require_ball_and_isotropic_noise(event)
    step = (
        event.learning_rate * event.clip / math.sqrt(event.directions if event.orthonormal else 1)
    )
    return GaussianProfile(2 * (event.radius + step) / _isotropic_deviation(event))


@dataclass(frozen=True)
class CoupledProfile:
    """Gaussian DP, except on an event of probability `failure`."""

    gaussian: GaussianProfile
    failure: float

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        return np.minimum(self.gaussian.delta(epsilons) + self.failure, 1)

    def epsilon(self, delta: float) -> float:
        return self.gaussian.epsilon(delta - self.failure) if delta > self.failure else math.inf


def hidden_state(event: ZerothOrderEvent, delta: float) -> CoupledProfile:
    """dpaudit's own bound for the final model, which stops growing with the number of steps."""
    _require_ball_and_isotropic_noise(event)
    k = event.directions
    d = event.dimension
    eta = event.learning_rate
    if not event.orthonormal or k >= d:
        raise Refusal("it assumes orthonormal directions, and fewer of them than parameters")
    if event.curvature is None or event.curvature.strong_convexity <= 0:
        raise Refusal(
            "it assumes strongly convex, smooth losses, which only the quadratic task and a linear "
            "model with task.regularization can vouch for"
        )
    known = require_constants(event.curvature, event.records, event.clip)
    c = max(abs(1 - eta * known.strong_convexity / k), abs(1 - eta * known.smoothness / k))
    base = special.betaln(k / 2, (d - k) / 2)
    outside = np.exp((special.betaln(k / 2, (d - k) / 2 + _MOMENTS) - base) / _MOMENTS)
    inside = np.exp((special.betaln(k / 2 + _MOMENTS, (d - k) / 2) - base) / _MOMENTS)
    kappa = np.sqrt(outside + c * c * inside)
    if c >= 1 or not (contracts := kappa[:, 0] < 1).any():
        limit = 2 * k / known.smoothness
        raise Refusal(f"it assumes that steps contract (mechanism.learning_rate below {limit:.4g})")
    kappa = kappa[contracts]
    p = _MOMENTS[contracts]
    steps = event.steps
    failure = delta / 10

    error = (known.smoothness - known.strong_convexity) * event.smoothing / 2
    b = eta / math.sqrt(k) * (sensitivity(event.adjacency) * event.clip / event.records + error)
    s_out = _isotropic_deviation(event)
    s_in = math.hypot(s_out, eta * event.noise_std * math.sqrt(event.directional_share / k))
    window = windows(steps)
    gap = np.minimum(2 * event.radius, b * (1 - kappa ** (steps - window)) / (1 - kappa))
    r = gap * kappa**window * failure ** (-1 / (2 * p))
    with np.errstate(over="ignore"):
        mu = np.hypot(np.sqrt(window - 1) * b / s_in, b / s_in + r / s_out).min()
    return CoupledProfile(GaussianProfile(float(mu)), failure)
