"""Renyi DP of the (Poisson-sampled) Gaussian mechanism, through dp-accounting."""

import functools
import logging
import math
from dataclasses import dataclass

import numpy as np

from dpaudit.core.errors import Refusal
from dpaudit.core.events import GaussianEvent

ORDERS = np.array(
    [1.02, 1.05, *(1 + np.arange(1, 100) / 10), *range(11, 65), 80, 96, 128, 192, 256, 512, 1024]
)


@dataclass(frozen=True)
class RenyiProfile:
    """The profile implied by `divergences` at `orders`.

    At order a and divergence R, log delta(eps) <= (a - 1) (R - eps + log(1 - 1/a)) - log a.
    """

    orders: np.ndarray
    divergences: np.ndarray

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        a = self.orders
        logs = (a - 1) * (self.divergences - epsilons[:, None] + np.log1p(-1 / a)) - np.log(a)
        return np.exp(np.minimum(logs.min(axis=1), 0))

    def by_order(self, delta: float) -> np.ndarray:
        """Each order's epsilon."""
        a = self.orders
        return self.divergences + np.log1p(-1 / a) - np.log(delta * a) / (a - 1)

    def is_at_floor(self, delta: float) -> bool:
        """Whether epsilon is mostly what the largest order gives with no privacy loss at all."""
        floor = RenyiProfile(self.orders, np.zeros_like(self.divergences)).epsilon(delta)
        return self.epsilon(delta) < 2 * floor

    def epsilon(self, delta: float) -> float:
        return max(0.0, float(self.by_order(delta).min()) * (1 + 1e-12))


def account(event: GaussianEvent, delta: float) -> RenyiProfile:
    """The profile from the steps' Renyi divergences at `ORDERS`."""
    mu = event.unamplified_mu
    if mu > 1e100:
        return RenyiProfile(ORDERS, np.full(len(ORDERS), math.inf))
    if mu == 0 or event.sample_rate == 1:
        return RenyiProfile(ORDERS, ORDERS * mu**2 / 2)
    if event.adjacency == "replace-one":
        raise Refusal("Renyi DP under Poisson sampling is accounted for add/remove only")
    if not 1e-6 <= event.noise_multiplier <= 1e6:
        raise Refusal("its series is unreliable at so extreme a noise multiplier")
    return RenyiProfile(ORDERS, event.steps * _one_step(event.noise_multiplier, event.sample_rate))


@functools.lru_cache(maxsize=256)
def _one_step(noise_multiplier: float, sample_rate: float) -> np.ndarray:
    import dp_accounting

    accountant = dp_accounting.rdp.RdpAccountant(ORDERS.tolist())
    step = dp_accounting.GaussianDpEvent(noise_multiplier)
    log = logging.getLogger("absl")  # It warns of each order that it drops, which is harmless.
    was_disabled = log.disabled
    log.disabled = True
    try:
        accountant.compose(dp_accounting.PoissonSampledDpEvent(sample_rate, step))
    finally:
        log.disabled = was_disabled
    # Rounding can leave a tiny divergence at or below zero, so each is raised past that error.
    return np.maximum(np.nan_to_num(accountant.rdp, nan=math.inf, posinf=math.inf), 0) + 1e-14
