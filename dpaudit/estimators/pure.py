"""The power of a test of one epsilon, against leaks that have no Gaussian shape.

Under Laplace noise, randomised response or the exponential mechanism, some event is e^epsilon
times as likely in one world as in the other, and a share r of the noise makes that e^(epsilon / r).
These estimate the least such epsilon that would refute a claim with 80% power.
"""

import math

from scipy import special

from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import one_run, tail
from dpaudit.estimators.claims import MARGIN
from dpaudit.estimators.counts import Counts
from dpaudit.estimators.one_run import Guesses
from dpaudit.estimators.samples import ManyCanaries, Sample
from dpaudit.estimators.search import least_detected


def detectable_epsilon(sample: Sample, curve: TradeoffCurve, significance: float) -> float:
    """With bare counts the event is theirs. Otherwise it is to pass the members' median."""
    if isinstance(sample, ManyCanaries):
        found = sample.pooled_at_both_ends
        return of_guesses(found[min(1, len(found) - 1)], curve, significance / len(sample.pooled))
    sizes, rate = sample.ranking.sizes, 0.5
    if isinstance(sample, Counts):
        hits, alarms = sample.true_positives / sizes[0], sample.false_positives / sizes[1]
        rate = hits
        if (1 - alarms) * alarms > hits * (1 - hits):  # The event's absence tells more.
            sizes, rate = sizes[::-1], 1 - alarms
    else:
        significance /= len(tail.perfect_counts(sizes))
    blank = Counts(sizes[0], 0, 0, sizes[1])
    return least_detected(
        lambda s: blank.unlucky(1 - rate, rate * math.exp(-s)).refutes(curve, significance), 2e-3
    )


def of_guesses(found: Guesses, curve: TradeoffCurve, significance: float) -> float:
    def detects(epsilon: float) -> bool:
        right = float(special.expit(epsilon))
        right -= MARGIN * math.sqrt(right * (1 - right) / max(found.made, 1))
        unlucky = Guesses(found.canaries, found.made, round(found.made * right))
        return one_run.curve_p_value(unlucky, curve) <= significance

    return least_detected(detects, 0.01)
