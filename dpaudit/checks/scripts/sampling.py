"""The inspection of a training's batches, against the Poisson sampling that is accounted for."""

import functools
import math

import numpy as np
from scipy import special

from dpaudit.accountants import fixed_size
from dpaudit.checks.scripts import log
from dpaudit.estimators.clopper_pearson import upper_limit
from dpaudit.verdicts import premises
from dpaudit.verdicts.evidence import Premise

_REMEDY = "Train on the loader that make_private returns, and leave poisson_sampling on."


def _upper_tail(count: np.ndarray | int, trials: int, chance: np.ndarray | float) -> float:
    """The least P(Binomial >= count). By Hoeffding, it covers unequal trials with that mean."""
    tails = special.betainc(np.maximum(count, 1), np.maximum(trials - count + 1, 1), chance)
    tails = np.where(count > trials, 0.0, tails)
    return float(np.where(count >= trials * chance + 1, tails, 1.0).min())


class Batches:
    """`significance` is the level of the test of the rate, and `certainty` that of the others."""

    def __init__(self, training: log.Training, significance: float, certainty: float) -> None:
        self.training, self.significance, self.certainty = training, significance, certainty
        self.steps = [step for step in training.steps if not step.foreign] or training.steps
        self.uses = training.uses
        self.records = self.uses.records if self.uses else training.records
        self.rates = np.array([training.rate_of(step) for step in self.steps])
        self.rows = np.array([step.rows for step in self.steps])
        self.sizes = np.array([step.live_rows for step in self.steps])
        """The records of each step, without padding or copies."""
        if self._has_copies:
            self.sizes = np.minimum(self.sizes, [s.delivered or s.rows for s in self.steps])

    @functools.cached_property
    def _empty_chances(self) -> np.ndarray:
        return (1 - self.rates) ** self.records

    @property
    def _lacks_empty_batches(self) -> bool:
        return bool(self.sizes.all() and np.prod(1 - self._empty_chances) <= self.certainty)

    @functools.cached_property
    def _p_values(self) -> tuple[float, float, float]:
        """Those of the mean batch, the largest batch and the most-used record."""
        rates, steps = self.rates, len(self.steps)
        if self._lacks_empty_batches:  # That is a fault of its own.
            rates = np.minimum(1, rates / (1 - self._empty_chances))
        mean = _upper_tail(int(self.sizes.sum()), steps * self.records, float(rates.mean()))
        largest = steps * _upper_tail(self.sizes, self.records, rates)
        most = self.uses.most if self.uses and (self.rows == self.sizes).mean() > 0.5 else 0
        return (
            2 * mean,
            4 * largest,
            4 * self.records * _upper_tail(most, steps, float(rates.mean())),
        )

    @property
    def p_value(self) -> float:
        return min(1.0, *self._p_values)

    def rate(self) -> Premise:
        claimed, observed = float(self.rates.mean()), float(self.sizes.mean()) / self.records
        mean, largest, most = (p <= self.significance for p in self._p_values)
        expected, cause = claimed * self.records, None
        if most and self.uses and self.repeats_batches:
            cause = (
                f"The same batch is used in several steps, and one record {self.uses.most:,} times."
            )
        elif mean:
            cause = (
                f"The batches are larger than accounted for: they average {self.sizes.mean():.4g} "
                f"of {self.records:,} records, where the sampling rate gives {expected:.4g}. "
                + _REMEDY
            )
        elif largest:
            cause = (
                f"Some batches are larger than accounted for: one has {self.sizes.max():,} "
                f"records, where the sampling rate gives about {expected:.4g}."
            )
        elif most and self.uses:
            cause = (
                f"Some records are sampled more often than accounted for: one is used "
                f"{self.uses.most:,} times, where the sampling rate gives about "
                f"{self.rates.sum():.3g}."
            )
        return premises.inspected("sampling rate", claimed, float(f"{observed:.4g}"), cause)

    @functools.cached_property
    def _is_disjoint(self) -> bool:
        """Whether records were reused later than independent batches would allow."""
        rows = self.rows[: self.uses.first_repeat if self.uses else 0]
        return math.exp(-float(rows @ (rows.cumsum() - rows)) / self.records) <= self.certainty

    @functools.cached_property
    def fixed_size(self) -> int | None:
        """The size of the batches, if it is fixed but for an epoch's last."""
        sizes = self.rows if self._is_disjoint else self.sizes
        if self.rates.min() == 1 or not 0 < sizes.min() <= sizes.max() < self.records:
            return None
        distinct = len(np.unique(sizes))
        # No value of a binomial with the variance v is likelier than 0.5 / sqrt(v).
        variance = float((self.records * self.rates * (1 - self.rates)).min())
        likeliest = min(1.0, 0.5 * distinct / math.sqrt(variance)) if variance else 1.0
        unlikely = len(sizes) * likeliest ** (len(sizes) - distinct) <= self.certainty
        return int(sizes.max()) if distinct <= 2 and (unlikely or self._is_disjoint) else None

    @functools.cached_property
    def irregularity(self) -> tuple[str, str] | None:
        """What the batches are, if not Poisson: in a few words, and as a sentence's start."""
        uses = self.uses
        if self._has_copies:
            return "more gradients than records", (
                "Steps clip more gradients than their batches have records. Generated or public "
                "rows would be harmless, and dpaudit cannot tell them from augmented copies. With "
                "copies, a record counts several times"
            )
        if (copies := self.training.copies) > 1:
            return "repeated records", f"The data set holds some records {copies:,} times"
        if uses and uses.within_a_step > 1 and not self.fixed_size:
            return "with replacement", "A batch holds one record several times"
        if self.rates.min() == 1:
            return None
        if self.fixed_size and self._is_disjoint:
            return "shuffled", "The script shuffles its records, or reads them in a fixed order"
        if self.repeats_batches:
            return "repeated batches", "The same batch is used in several steps"
        if self.fixed_size:
            return "batches of one size", (
                f"The script's batches have a fixed size of {self.fixed_size:,}, as when shuffling"
            )
        if self._is_disjoint:
            return "disjoint batches", "Each record is used once in each epoch"
        if self._lacks_empty_batches:
            return "no empty batches", "The script skips empty batches, or draws them again"
        return None

    @functools.cached_property
    def _has_copies(self) -> bool:
        """Whether steps have more gradients than a loader gave records for them."""
        more = [step for step in self.steps if step.live_rows > (step.delivered or math.inf)]
        matched = sum(step.matched for step in more)
        return len(more) > 0.9 * int(np.count_nonzero(self.rows)) or 10 * matched > len(self.steps)

    @functools.cached_property
    def repeats_batches(self) -> bool:
        """Whether two steps had the same batch, and it is too large for that to be chance."""
        steps, records = self.training.steps, self.records
        size = min(records, max((s.rows for i, s in enumerate(steps) if s.first < i), default=0))
        log_batches = -math.log(records + 1) - special.betaln(records - size + 1, size + 1)
        return len(steps) ** 2 * math.exp(-log_batches) <= self.certainty

    @property
    def is_poisson_but_for_repeats(self) -> bool:
        """Whether each batch, when it was first used, was drawn as accounted."""
        if self.irregularity is None:
            return True
        return self.irregularity[0] == "repeated batches" and not (
            self.fixed_size or self._is_disjoint
        )

    def law(self, unamplified_claim: bool) -> Premise:
        """Whether the sampling is Poisson. An `unamplified_claim` holds whatever it is."""
        if self.irregularity is None:
            observed = "full batches" if self.rates.min() == 1 else "Poisson"
            return premises.held("sampling", "Poisson", observed)
        observed, words = self.irregularity
        if unamplified_claim:
            return premises.held("sampling", "any", observed)
        cause = f"{words}, but the accountant assumes Poisson sampling."
        if self.fixed_size or self._is_disjoint:
            cause += f" {_REMEDY}"
        return premises.failed("sampling", "Poisson", observed, cause, proves_loss=False)

    @property
    def real_over_accounted_rate(self) -> float:
        """The part of the accounted rate that the records can be taken to be sampled at."""
        trials, count = len(self.steps) * self.records, int(self.rows.sum())
        stated = self.training.drawn_rate / self.training.sample_rate
        if (
            count >= trials
            or upper_limit(count, trials, self.certainty) >= stated * self.rates.mean()
        ):
            return stated if self.rates.min() < 1 else 1.0
        return float(1 - upper_limit(trials - count, trials, self.certainty)) / self.rates.mean()

    def fixed_size_bound(self, steps: int, noise_ratio: float, delta: float) -> float:
        """A lower bound on the epsilon of the first `steps` steps, if their size is fixed."""
        if (
            (size := self.fixed_size) is None
            or self._has_copies
            or (self.repeats_batches and not self._is_disjoint)
        ):
            return 0.0
        full = [
            s for s, n in zip(self.training.steps[:steps], self.rows, strict=False) if n == size
        ]
        if not full or len(self.steps) < len(self.training.steps):
            return 0.0
        epoch, bounds = full[: self.records // size], []
        if self._is_disjoint or self.uses is None:
            epoch = epoch[: self.uses.first_repeat] if self.uses else epoch
            noise = noise_ratio * max(step.noise_multiplier for step in epoch)
            bounds.append(fixed_size.shuffled(noise, len(epoch), size / self.records, delta))
        if not self._is_disjoint:
            noise = noise_ratio * max(step.noise_multiplier for step in full)
            rate = -math.expm1(size * math.log1p(-1 / self.records))
            bounds.append(fixed_size.independent(noise, len(full), rate, delta))
        return min(bounds)

    @property
    def unamplified_mu(self) -> float:
        """The Gaussian-DP parameter that holds for these batches, whatever their law."""
        noises = np.sort([step.noise_multiplier for step in self.training.steps])
        if noises[0] == 0 or self._has_copies or self.training.copies > 1:
            return math.inf
        if self.uses is None or len(self.steps) < len(noises):
            return float(np.linalg.norm(1 / noises))
        return self.uses.within_a_step * float(np.linalg.norm(1 / noises[: self.uses.most]))
