"""Lower bounds on a mechanism's true delta and epsilon, from each kind of evidence."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dpaudit.accountants import federated, poisson_lower, zeroth_order
from dpaudit.accountants.allocation.monte_carlo import Draws, ImportanceSampler
from dpaudit.accountants.allocation.random_allocation import Allocation
from dpaudit.accountants.pld import LossDistribution
from dpaudit.core import randomness
from dpaudit.core.errors import AuditError
from dpaudit.core.events import (
    AllocationEvent,
    Event,
    FederatedEvent,
    GaussianEvent,
    RedrawnEvent,
    ZerothOrderEvent,
)
from dpaudit.core.profiles import bisect
from dpaudit.estimators import tail
from dpaudit.estimators.ranks import Ranking

_DRAWN_NUMBERS = 12_000_000


class LowerBound(Protocol):
    def delta(self, epsilon: float) -> float:
        """A lower bound on the true delta at `epsilon`."""

    def epsilon(self, delta: float) -> float:
        """A lower bound on the true epsilon at `delta`."""


@dataclass(frozen=True)
class Best:
    """The largest of several bounds."""

    bounds: Sequence[LowerBound]

    def delta(self, epsilon: float) -> float:
        return max(bound.delta(epsilon) for bound in self.bounds)

    def epsilon(self, delta: float) -> float:
        return max(bound.epsilon(delta) for bound in self.bounds)


def _crossing(delta_at: Callable[[float], float], delta: float) -> float:
    if delta_at(0.0) <= delta:
        return 0.0
    return bisect(lambda epsilon: delta_at(epsilon) <= delta, precision=1e-4) * (1 - 1e-4)


@dataclass(frozen=True)
class Sampled:
    """Bernstein's bound with the sample variance (Maurer and Pontil), on terms cut off at `cap`.

    Cutting can only lower their mean. At one epsilon it fails with probability `significance`.
    The deviation is kept so large that the bound grows with every term, and so falls with epsilon.
    A search over epsilon then overshoots only if the bound fails at the true one.
    """

    draws: Draws
    cap: float
    significance: float

    def delta(self, epsilon: float) -> float:
        terms, risk = (
            np.minimum(self.draws.terms(epsilon), self.cap),
            math.log(2 / self.significance),
        )
        count = len(terms)
        deviation = max(terms.std(ddof=1), self.cap * math.sqrt(2 * risk * count) / (count - 1))
        margin = deviation * math.sqrt(2 * risk / count) + 7 * self.cap * risk / (3 * count - 3)
        return max(0.0, float(terms.mean() - margin))

    def epsilon(self, delta: float) -> float:
        return _crossing(self.delta, delta)


@dataclass(frozen=True)
class FromScores:
    """The tail test's bound from an attack's scores. One `significance` covers every epsilon."""

    ranking: Ranking
    significance: float
    train: Callable[[int], Ranking]
    """Gives the scores of another number of models."""

    def delta(self, epsilon: float) -> float:
        counts = tail.counts(self.ranking)

        def stands(delta: float) -> bool:
            allowed = tail.region(min(epsilon, 30), min(delta, 1))
            return tail.p_value(counts, allowed) > self.significance

        return 0.0 if stands(0.0) else bisect(stands, precision=1e-3) * (1 - 1e-3)

    def epsilon(self, delta: float) -> float:
        return tail.epsilon_lower(tail.counts(self.ranking), delta, self.significance)


@dataclass(frozen=True)
class _Optimistic:
    """The bound from a privacy loss distribution whose losses were all rounded down."""

    losses: LossDistribution

    def delta(self, epsilon: float) -> float:
        return max(0.0, float(self.losses.delta(np.array([epsilon]))[0]) - 1e-13)

    def epsilon(self, delta: float) -> float:
        return _crossing(self.delta, delta)


def _of_redrawn(event: RedrawnEvent, delta: float) -> LowerBound:
    """The bound for the whole epochs, by pld-accounting's lower distribution."""
    if not (epochs := event.steps // event.batches_per_epoch):
        raise AuditError("mechanism.steps: the search needs a whole epoch.")
    allocation = Allocation(event.batches_per_epoch, event.noise_multiplier**-2, epochs=epochs)
    return _Optimistic(LossDistribution(allocation.direction(True, delta, upper=False)))


def of_transcript(event: Event, delta: float, significance: float, seed: int) -> LowerBound:
    """The bound for an observer of every step, in the worst case that the event allows."""
    event = event.releases
    if isinstance(event, ZerothOrderEvent):
        if not event.orthonormal:
            raise AuditError("mechanism.orthonormal: the worst case is known only if this is true.")
        mu = zeroth_order.composition(event, delta).mu  # A steep canary on flat losses attains it.
        event = GaussianEvent(1 / mu, 1)
    if isinstance(event, FederatedEvent):
        if event.noise_in_memory or event.raw_start:
            raise AuditError("--threat-model: test the leaky variants by training, as final-model.")
        mu = federated.aggregate(event, delta).mu  # The crafted client attains it in the sums.
        event = GaussianEvent(1 / mu, 1)
    if getattr(event, "noise_multiplier", 0) == 0:
        raise AuditError("mechanism: an accountant cannot be tested on training without noise.")
    if isinstance(event, GaussianEvent):
        return Best(poisson_lower.tails((event,), delta))
    if isinstance(event, RedrawnEvent):
        return _of_redrawn(event, delta)
    assert isinstance(event, AllocationEvent)
    rng = randomness.generator(np.random.SeedSequence(seed))
    count = int(np.clip(_DRAWN_NUMBERS / len(event.gram), 20_000, 400_000))
    samplers = [ImportanceSampler.for_tail(event, delta, remove) for remove in (True, False)]
    # At this cap the bound's second term costs about 1% of delta.
    return Best(
        [Sampled(s.draw(rng, count), delta * count / 3000, significance / 2) for s in samplers]
    )
