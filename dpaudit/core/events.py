"""Privacy events: what a mechanism declares about itself, and all that an accountant sees."""

import functools
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator


def _usual_name(value: Any) -> Any:
    synonyms = {"zero-out": "add-remove", "add/remove": "add-remove", "substitute": "replace-one"}
    return synonyms.get(value, value) if isinstance(value, str) else value


Adjacency = Annotated[Literal["add-remove", "replace-one"], BeforeValidator(_usual_name)]


def sensitivity(adjacency: Adjacency) -> int:
    """How many clip norms apart the two worlds' contributions can be."""
    return 2 if adjacency == "replace-one" else 1


@dataclass(frozen=True)
class Event:
    """The base of all privacy events."""

    @property
    def unit(self) -> str:
        """Whom its guarantee protects."""
        return "record"

    @property
    def releases(self) -> "Event":
        """The event of the noised values themselves, whatever is then done with them."""
        return self

    def described(self) -> dict[str, Any]:
        """The fields that are plain values, by name."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        return {k: asdict(v) if isinstance(v, Curvature) else v for k, v in values.items()}


@dataclass(frozen=True)
class UnknownEvent(Event):
    """A user's mechanism that declares no event. No accountant covers it."""


@dataclass(frozen=True)
class GaussianEvent(Event):
    """`steps` adaptive Gaussian sums, each joined by the record with probability `sample_rate`."""

    noise_multiplier: float
    steps: int
    sample_rate: float = 1.0
    adjacency: Adjacency = "add-remove"

    @property
    def unamplified_mu(self) -> float:
        """The Gaussian-DP parameter if the record joined every step."""
        if self.steps == 0 or self.sample_rate == 0:
            return 0.0
        if self.noise_multiplier == 0:
            return math.inf
        return sensitivity(self.adjacency) * math.sqrt(self.steps) / self.noise_multiplier

    @property
    def linear_shift(self) -> float:
        """How far a constant gradient moves the final model, in deviations of the noise."""
        return self.sample_rate * self.unamplified_mu

    @property
    def unit_shift(self) -> float:
        """The `linear_shift` that a noise multiplier of 1 would give."""
        return self.sample_rate * sensitivity(self.adjacency) * math.sqrt(self.steps)


@dataclass(frozen=True)
class UnitEvent(Event):
    """A user with up to `records` records, each of which is sampled and clipped by itself."""

    each: GaussianEvent
    records: int

    @property
    def unit(self) -> str:
        return f"user with up to {self.records:,} records"

    def described(self) -> dict[str, Any]:
        return self.each.described() | {"records_per_unit": self.records}


NoiseSchedule = tuple[GaussianEvent, ...]
"""One run of Poisson DP-SGD, as stretches of steps that each have one noise and one rate."""


@dataclass(frozen=True)
class Curvature:
    """Constants of F, the sum of all the shared losses but one over the number of records."""

    strong_convexity: float
    smoothness: float
    lipschitz: float
    """The Lipschitz constant of each shared loss."""


@dataclass(frozen=True)
class Descent:
    """What DP-SGD does with its noisy sums, which only a bound on the final model needs.

    A step is w <- Project[w - learning_rate (sum / batch_size + weight_decay w)], before momentum.
    """

    learning_rate: float
    schedule: str
    momentum: float
    weight_decay: float
    optimizer: str
    radius: float
    clip: float
    clipping: str
    records: int
    batch_size: float
    full_batch: bool
    """Whether every record, the audited one included, is in every step."""
    hidden: bool
    """Whether only the final model is seen."""
    curvature: Curvature | None
    """The losses' constants on the ball, without the weight decay, if the task vouches for them."""


@dataclass(frozen=True)
class DpSgdEvent(Event):
    """DP-SGD: a descent along the noisy sums of another event.

    A user's accountant reads the fields of both parts as its own, as `described` lists them.
    """

    sums: Event
    descent: Descent

    @property
    def releases(self) -> Event:
        return self.sums

    def described(self) -> dict[str, Any]:
        return self.sums.described() | asdict(self.descent)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("sums", "descent"):
            raise AttributeError(name)
        return getattr(self.descent if hasattr(self.descent, name) else self.sums, name)


@dataclass(frozen=True)
class RedrawnEvent(Event):
    """Gaussian steps, of which the record joins one in each epoch, drawn anew each time."""

    noise_multiplier: float
    steps: int
    batches_per_epoch: int
    adjacency: Adjacency = "add-remove"

    @property
    def epochs(self) -> int:
        """The number begun. Stopping within one is post-processing."""
        return -(-self.steps // self.batches_per_epoch)


@dataclass(frozen=True)
class ZerothOrderEvent(Event):
    """The final model of Noisy-ZOGD. The fields are the mechanism's settings, and the task's."""

    noise_std: float
    steps: int
    records: int
    dimension: int
    directions: int
    orthonormal: bool
    directional_share: float
    learning_rate: float
    radius: float
    smoothing: float
    clip: float
    adjacency: Adjacency
    curvature: Curvature | None


@dataclass(frozen=True)
class FederatedEvent(Event):
    """`steps` rounds in which each of `clients` sends a bounded message with Gaussian noise."""

    noise_multiplier: float
    steps: int
    clients: int
    adjacency: Adjacency
    noise_in_memory: bool
    raw_start: bool
    """Whether the memories start from the clients' first gradients."""

    @property
    def unit(self) -> str:
        return "client"


@dataclass(frozen=True)
class AllocationEvent(Event):
    """A matrix mechanism whose record falls in one of several bins, once, for all epochs.

    Its outputs are dominated by the even mixture of N(m_i, sigma^2 I) against N(0, sigma^2 I),
    where m_i is the i-th column of `means`, and sigma the noise multiplier.
    """

    noise_multiplier: float
    steps: int
    batches_per_epoch: int
    strategy: str
    digest: str = field(repr=False)
    """A hash of `means`, so that events can be compared."""
    means: np.ndarray = field(repr=False, compare=False)
    """[steps, bins]: the sum of the strategy's columns at each bin's steps."""
    adjacency: Adjacency = "add-remove"
    times: Callable[[np.ndarray], np.ndarray] = field(default=np.asarray, repr=False, compare=False)
    """The product with the strategy matrix."""

    @property
    def matrix(self) -> np.ndarray:
        """[steps, steps]: the strategy matrix C. The steps' noise is C^-1 z."""
        return self.times(np.eye(self.steps))

    @functools.cached_property
    def gram(self) -> np.ndarray:
        """[bins, bins]: the inner products of the means, over sigma^2. They fix the privacy."""
        return self.means.T @ self.means / self.noise_multiplier**2

    @functools.cached_property
    def factor(self) -> np.ndarray:
        """The upper-triangular F with F^T F = `gram`: Cholesky's, but defined at any rank."""
        return np.asarray(np.linalg.qr(self.means, mode="r")) / self.noise_multiplier


@dataclass(frozen=True)
class MinSepEvent(Event):
    """A banded matrix mechanism whose record rests for `min_sep` - 1 steps after each of its own.

    When it is free it joins each step with one chance. It starts as if this had always gone on, and
    so is in every step with the probability `sample_rate`.
    """

    noise_multiplier: float
    steps: int
    sample_rate: float
    min_sep: int
    strategy: str
    digest: str = field(repr=False)
    """A hash of `diagonals`, so that events can be compared."""
    diagonals: np.ndarray = field(repr=False, compare=False)
    """[bands, steps]: the strategy's C[t + j, t], which is 0 past the last step."""
    adjacency: Adjacency = "add-remove"

    @property
    def chance(self) -> float:
        return min_sep_law(self.sample_rate, self.min_sep)[0]

    @property
    def first_free(self) -> np.ndarray:
        return min_sep_law(self.sample_rate, self.min_sep)[1]


def min_sep_law(sample_rate: float, min_sep: int) -> tuple[float, np.ndarray]:
    """The chance that a free record joins a step, and that it is first free in each early step."""
    free = 1 - (min_sep - 1) * sample_rate
    return min(sample_rate / free, 1.0), np.array([free, *[sample_rate] * (min_sep - 1)])
