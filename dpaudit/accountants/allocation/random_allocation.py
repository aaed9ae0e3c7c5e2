"""Privacy loss distributions of random allocation, through the pld-accounting package.

The package covers independent noise: a record joins one of b Gaussian steps. A reduction of
dpaudit's own brings any strategy to that case. docs/matrix-mechanisms.md has the argument.
"""

import functools
import importlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from dpaudit.accountants import pld
from dpaudit.accountants.pld import LossDistribution, PldProfile
from dpaudit.core.errors import Refusal
from dpaudit.core.profiles import GaussianProfile

_POINTS = 15_000  # Of one step's grid. The time grows with their square.
_PRECISION = 0.008  # The grid's rounding, as a share of epsilon. About half of it is felt.
_ROUGH = 4  # How much coarser a grid is, when it only has to compare two epsilons.
_LARGEST_MU, _SMALLEST_DELTA = 12.0, 1e-10


@functools.cache
def _package() -> Any:
    """pld-accounting, with Numba's cache off: a failed write to that would end the audit."""
    numba: Any = importlib.import_module("numba")
    njit = numba.njit
    numba.njit = lambda *given, **keys: njit(*given, **keys | {"cache": False})
    try:
        return importlib.import_module("PLD_accounting")
    finally:
        numba.njit = njit


@dataclass(frozen=True)
class Allocation:
    """`epochs` draws of one of `bins` steps, composed with a Gaussian mechanism."""

    bins: int
    own: float
    """The mu^2 of the step that is drawn."""
    common: float = 0.0
    """The mu^2 of the Gaussian mechanism."""
    epochs: int = 1

    @property
    def fits_grid(self) -> bool:
        """Whether one step's privacy loss is neither too small nor too large for the grid."""
        return 1e-4 <= math.sqrt(self.own) <= _LARGEST_MU

    def guess(self, delta: float) -> float:
        """A rough epsilon, from the loss's variance and from its one largest term."""
        spread = self.common + self.epochs * math.log1p(math.expm1(self.own) / self.bins)
        top = self.own / 2 - math.sqrt(self.own) * special.ndtri(min(0.3, 3 * delta / self.epochs))
        tail = float(np.logaddexp(top - math.log(self.bins), 0))
        return max(
            tail + self.common / 2, GaussianProfile(math.sqrt(min(spread, 1e6))).epsilon(delta)
        )

    def direction(
        self, remove: bool, delta: float, coarseness: float = 1, upper: bool = True
    ) -> Any:
        """One direction's privacy loss distribution, as dp-accounting holds it."""
        package = _package()
        from PLD_accounting.dp_accounting_support import linear_dist_to_dp_accounting_pmf

        mu, stages = math.sqrt(self.own), 2 + 1.4 * math.log2(self.bins)
        finest = self.epochs * stages * mu * (13 + mu) / _POINTS
        rounding = coarseness * max(finest, _PRECISION * self.guess(delta))
        bound = package.BoundType.DOMINATES if upper else package.BoundType.IS_DOMINATED
        try:
            with warnings.catch_warnings(action="ignore"):
                found = package.gaussian_allocation_directional_pld(
                    params=package.PrivacyParams(
                        sigma=1 / mu, num_steps=self.bins, num_epochs=self.epochs
                    ),
                    config=package.AllocationSchemeConfig(
                        loss_discretization=min(rounding, self.epochs * mu / 2),
                        tail_truncation=delta / 1000,
                    ),
                    direction=package.Direction.REMOVE if remove else package.Direction.ADD,
                    bound_type=bound,
                )
            pmf = linear_dist_to_dp_accounting_pmf(dist=found, bound_type=bound)
        except (ValueError, RuntimeError, MemoryError) as error:
            raise Refusal(f"pld-accounting could not compute it ({error})") from None
        return pld.with_gaussian(pmf, math.sqrt(self.common)) if self.common else pmf

    def profile(self, remove: bool, delta: float, coarseness: float = 1) -> PldProfile:
        return PldProfile([LossDistribution(self.direction(remove, delta, coarseness))], 1e-13)

    def profiles(self, delta: float) -> tuple[PldProfile, PldProfile]:
        """Remove and add. The second is refined only if it could decide epsilon."""
        if delta < _SMALLEST_DELTA:
            raise Refusal("delta is too close to the rounding error of its convolutions")
        if not self.fits_grid:
            raise Refusal("one step's privacy loss does not fit its grid")
        remove = self.profile(True, delta)
        epsilon = remove.epsilon(delta)
        for coarseness in (_ROUGH, _ROUGH / 2, 1):
            add = self.profile(False, delta, coarseness)
            if add.epsilon(delta) <= epsilon:
                break
        return remove, add


def reductions(gram: np.ndarray) -> Iterator[Allocation]:
    """Allocations that each dominate the pair with this Gram matrix, by falling numbers of bins.

    Each reveals a set of evenly spaced bins that holds the record's. One with fewer bins is given
    only if they overlap less.
    """
    bins, longest = len(gram), float(gram.diagonal().max())
    index = np.arange(bins)
    overlaps = np.array([gram[index, (index + apart) % bins].max() for apart in index])
    least = math.inf
    for count in range(bins, 1, -1):
        apart = np.arange(1, count) * bins
        common = max(0.0, overlaps[apart // count].max(), overlaps[-(-apart // count)].max())
        common = max(common, 1e-8 * longest) if common else 0.0
        if common < min(least, longest * (1 - 1e-6)):
            yield Allocation(count, float(longest - common), float(common))
            least = common


def best_reduction(gram: np.ndarray, delta: float) -> Allocation:
    """The best of the few that seem so by `guess`, on a coarse grid."""
    fitting = [one for one in reductions(gram) if one.fits_grid]
    if not fitting:
        raise Refusal("it needs two bins or more, and a step's privacy loss that fits its grid")
    few = sorted(fitting, key=lambda one: one.guess(delta))[:3]
    if len(few) == 1 or delta < _SMALLEST_DELTA:
        return few[0]
    return min(few, key=lambda one: one.profile(True, delta, _ROUGH).epsilon(delta))
