"""Three bounds for Noisy-ZOGD. docs/proofs/noisy-zogd.md proves them.

In the formulas eta is the learning rate, sigma the noise's deviation, beta its directional share,
K the directions per step, d the dimension, n the records and xi the smoothing radius.
"""

import math
from dataclasses import dataclass

import numpy as np

from dpaudit.accountants.hidden_state import require_constants, windows
from dpaudit.accountants.shifts import Coupling
from dpaudit.core.errors import Refusal
from dpaudit.core.events import Curvature, ZerothOrderEvent, sensitivity
from dpaudit.core.profiles import GaussianProfile, Profile, bisect, gaussian_delta

_SQUARES = 10_000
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


@dataclass(frozen=True)
class RandomGaussianProfile:
    """Gaussian DP with a random and public mu, of which log E exp(tilt mu^2) <= `logarithms`."""

    tilts: np.ndarray
    logarithms: np.ndarray

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        """For each tilt, the Gaussian delta lies under an exponential of mu^2."""
        squares = np.geomspace(1e-3 / self.tilts[-1], 700 / self.tilts[0], _SQUARES)
        logs = np.log(gaussian_delta(np.sqrt(squares)[:, None], epsilons) + 1e-300)
        # Each cell has the delta of its upper end, and the exponential of its lower.
        logs, lower = np.vstack([logs, np.zeros(len(epsilons))]), np.append(0, squares)[:, None]
        factors = [(logs - tilt * lower).max(axis=0) for tilt in self.tilts]
        return np.exp(np.minimum((self.logarithms[:, None] + factors).min(axis=0), 0))

    def epsilon(self, delta: float) -> float:
        def holds(epsilon: float) -> bool:
            return bool(self.delta(np.array([epsilon]))[0] <= delta)

        return 0.0 if holds(0.0) else bisect(holds, precision=1e-7)


@dataclass(frozen=True)
class Least:
    profiles: tuple[Profile, ...]

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        return np.min([profile.delta(epsilons) for profile in self.profiles], axis=0)

    def epsilon(self, delta: float) -> float:
        return min(profile.epsilon(delta) for profile in self.profiles)


def hidden_state(event: ZerothOrderEvent, delta: float) -> Least:
    """dpaudit's own bound for the final model, which stops growing with the number of steps."""
    _require_ball_and_isotropic_noise(event)
    k, eta = event.directions, event.learning_rate
    if not event.orthonormal or k >= event.dimension:
        raise Refusal("it assumes orthonormal directions, and fewer of them than parameters")
    known = require_constants(event.curvature, event.records, event.clip)
    least, most = known.strong_convexity, known.smoothness
    error = (most - least) * event.smoothing / 2
    b = eta / math.sqrt(k) * (sensitivity(event.adjacency) * event.clip / event.records + error)
    s_out = _isotropic_deviation(event)
    s_in = math.hypot(s_out, eta * event.noise_std * math.sqrt(event.directional_share / k))
    if not (1e-8 < b / s_in < 1e50 and 1e-9 < 2 * event.radius / b < 1e15):
        raise Refusal("it is unreliable at so extreme a noise, radius or step size")
    beta = event.directional_share
    coupling = Coupling(
        k,
        event.dimension,
        middle=abs(1 - eta * (least + most) / (2 * k)),
        spread=eta * (most - least) / (2 * k),
        across=1 + beta * event.dimension / (k * (1 - beta)),
        diameter=2 * event.radius / b,
    )
    tilts, logarithms = coupling.moments(event.steps)
    spread_out = RandomGaussianProfile(tilts * (s_in / b) ** 2, logarithms)
    return Least((spread_out, *_closed_at_once(event, known, (b, s_in, s_out), delta)))


def _closed_at_once(
    event: ZerothOrderEvent, known: Curvature, sizes: tuple[float, float, float], delta: float
) -> list[CoupledProfile]:
    """The bound from closing the gap in the last step alone, if steps contract."""
    k, d, eta = event.directions, event.dimension, event.learning_rate
    b, s_in, s_out = sizes
    c = max(abs(1 - eta * known.strong_convexity / k), abs(1 - eta * known.smoothness / k))
    # The moments of B as exact products. Kappa is so near 1 in a large model that rounding counts.
    terms, p = np.arange(_MOMENTS.max()), _MOMENTS
    outside = np.cumsum(np.log1p(-k / (d + 2 * terms)))[p - 1] / p
    inside = np.cumsum(np.log((k + 2 * terms) / (d + 2 * terms)))[p - 1] / p
    log_kappa = np.log1p(np.expm1(outside) + c * c * np.exp(inside)) / 2
    if c >= 1 or not (contracts := log_kappa[:, 0] < 0).any():
        return []
    log_kappa, p = log_kappa[contracts], p[contracts]
    steps = event.steps
    failure = delta / 10
    window = windows(steps)
    gap = np.minimum(
        2 * event.radius, b * np.expm1(log_kappa * (steps - window)) / np.expm1(log_kappa)
    )
    r = gap * np.exp(log_kappa * window) * failure ** (-1 / (2 * p))
    with np.errstate(over="ignore"):
        mu = np.hypot(np.sqrt(window - 1) * b / s_in, b / s_in + r / s_out).min()
    return [CoupledProfile(GaussianProfile(float(mu)), failure)]
