"""The final model's privacy under projected noisy gradient descent. docs/proofs has the proof.

Distances are in pushes: the most that one clipped gradient moves the model in a step.
"""

import math

import numpy as np

from dpaudit.core.errors import Refusal
from dpaudit.core.events import Curvature, Descent, DpSgdEvent, GaussianEvent, sensitivity
from dpaudit.core.profiles import GaussianProfile

_EVERY_WINDOW_UP_TO = 20_000


def require_constants(curvature: Curvature | None, records: int, clip: float) -> Curvature:
    """The task's constants, if it has shared losses and vouches that they are never clipped."""
    if records < 2:
        raise Refusal("it rests on the other records' losses, and there are none")
    if curvature is None:
        raise Refusal(
            "it assumes convex, smooth losses, which only the synthetic tasks and a linear model "
            "can vouch for"
        )
    if curvature.lipschitz > clip:
        raise Refusal(
            "it assumes that shared losses are never clipped, but their Lipschitz constant "
            f"{curvature.lipschitz:.4g} is above mechanism.clip"
        )
    return curvature


def windows(steps: int) -> np.ndarray:
    """Numbers of last steps to try. Any of them gives a valid bound."""
    near = np.arange(1, min(steps, _EVERY_WINDOW_UP_TO) + 1)
    return np.concatenate([near, np.rint(np.geomspace(near[-1], steps, 5000))])


def _contraction(descent: Descent) -> float:
    """The Lipschitz constant of one step on the shared losses."""
    if math.isinf(descent.radius):
        raise Refusal("it assumes a projection onto a ball (mechanism.radius)")
    if not descent.hidden:
        raise Refusal("it covers the final model only, and this adversary sees more")
    if not descent.full_batch:
        raise Refusal("it assumes every record in every step (mechanism.sample_rate = 1)")
    if descent.momentum or descent.schedule != "constant":
        raise Refusal("it assumes a constant step size, and no momentum")
    if (descent.optimizer, descent.clipping) != ("sgd", "flat"):
        raise Refusal("it assumes plain gradient steps, with flat clipping")
    known = require_constants(descent.curvature, descent.records, descent.clip)
    # The constants are those of all the shared losses but one, and here a batch may have them all.
    most = known.smoothness * descent.records / (descent.records - 1) + descent.weight_decay
    if descent.learning_rate * most > 2:
        raise Refusal(f"it assumes that steps do not expand (a learning rate up to {2 / most:.4g})")
    least = known.strong_convexity + descent.weight_decay
    return max(abs(1 - descent.learning_rate * least), abs(1 - descent.learning_rate * most))


def _geometric_sum(ratio: float, terms: np.ndarray) -> np.ndarray:
    if ratio == 1:
        return terms
    with np.errstate(divide="ignore"):
        return -np.expm1(terms * np.log(ratio)) / (1 - ratio)


def account(event: DpSgdEvent, delta: float) -> GaussianProfile:
    """The bound from closing the gap between two coupled runs over the last steps."""
    sums, descent = event.sums, event.descent
    assert isinstance(sums, GaussianEvent)
    c, push = _contraction(descent), sensitivity(sums.adjacency)
    if sums.noise_multiplier == 0:
        return GaussianProfile(math.inf)
    last = windows(sums.steps)
    diameter = 2 * descent.radius * descent.records / (descent.learning_rate * descent.clip)
    gap = np.where(last < sums.steps, diameter * c**last, 0) + push * _geometric_sum(c, last)
    mu = (gap / np.sqrt(_geometric_sum(c * c, last))).min() / sums.noise_multiplier
    return GaussianProfile(float(mu) * (1 + 1e-8))
