"""Adversaries that also craft the other records' losses: the worst case for a hidden state."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from dpaudit.accountants import ridge
from dpaudit.adversaries.base import OVERSIZE, Adversary, Setup, Strategy
from dpaudit.core import memory
from dpaudit.core.errors import AuditError
from dpaudit.core.training import Attack, Canary, Copies, TaskInfo
from dpaudit.mechanisms import Mechanism
from dpaudit.mechanisms.dp_sgd import DpSgd
from dpaudit.mechanisms.samplers import FixedSampling, PoissonSampling, Sampler, ShuffleSampling

if TYPE_CHECKING:
    from dpaudit.canaries.landscapes import Landscape

_NOT_GAUSSIAN = (
    "The ridge's output is not Gaussian: it falls into two clusters, and reveals little more than "
    "which. So epsilon_gaussian, which converts mu, is no lower bound here and can be far above "
    "the exact epsilon. The bound on mu and the assumption-free bound on epsilon hold."
)
_BATCH_PER_GAIN = 1000  # A register can then change by 100 in a step before clipping slows it.
_LEAST_GAIN = 20  # In deviations of the noise.


class _Crafting(Adversary):
    defaults: ClassVar[dict[str, Any]] = {"task.data": "flat"}
    parameters_each: ClassVar[int] = 1

    canaries: int | None = Field(
        None, ge=1, le=10**4, description="in each model, each on its own parameters and coin"
    )

    @property
    def count(self) -> int:
        return self.canaries or 1

    @property
    def parameters(self) -> int:
        return self.count * self.parameters_each

    def terms(self, setup: Setup) -> tuple[DpSgd, tuple[Any, float, float, int]]:
        """The mechanism, and the first arguments of a `Landscape` for it."""
        mechanism = setup.mechanism
        shared = setup.problem.shared
        if not isinstance(mechanism, DpSgd):
            raise AuditError(f"adversary.name: {self.name!r} crafts gradients, for dp-sgd only.")
        if mechanism.optimizer == "adam" or mechanism.clipping == "normalised":
            raise AuditError(
                f"adversary.name: {self.name!r} crafts gradients of exact sizes, which Adam and "
                "normalised clipping do not keep."
            )
        if not isinstance(shared, Copies):
            raise AuditError(f'task.data: {self.name!r} crafts every loss, so it must be "flat".')
        if self.count > 1 and self.count >= len(shared):
            raise AuditError(f"adversary.canaries: the task has only {len(shared):,} records.")
        unit = mechanism.learning_rate * mechanism.clip / mechanism.divisor(len(shared))
        return mechanism, (setup.start, unit, mechanism.clip, self.count)

    def upon(
        self, setup: Setup, landscape: Landscape, words: str, attack: Attack, **fields: Any
    ) -> Strategy:
        """Canaries that each push one of the first coordinates, among copies of `landscape`."""
        from dpaudit.canaries.gradient import crafted

        start, count = setup.start, self.count
        memory.require(24 * count * len(start), "adversary.canaries", "their gradients")
        gradients = start.new_zeros(count, len(start))
        gradients[range(count), range(count)] = OVERSIZE * setup.mechanism.clip
        if count > 1:
            words += (
                f" Each model has {count:,} such canaries, each with its own parameters and its "
                "own fair coin. The bounds allow any dependence within a model."
            )
        canary = Canary(crafted(gradients, setup.mechanism.adjacency, start))
        shared = Copies(landscape, len(setup.problem.shared))
        return Strategy(canary, attack, words, canaries=count, shared=shared, **fields)


def _pushes(mechanism: Mechanism) -> tuple[float, float]:
    """The canary's push in clip norms: in the members' world, and in the non-members'."""
    return 1.0, -1.0 if mechanism.adjacency == "replace-one" else 0.0


class Ridge(_Crafting):
    """One insertion, after which the other records drive the model away from a ridge."""

    starter: ClassVar = {
        "task.dimension": 1,
        "mechanism.steps": 25,
        "mechanism.batch_size": 16,
        "mechanism.noise_multiplier": 1.0,
    }

    name: str = "ridge"
    insertions: int | None = Field(1, ge=1, description="the canary stops after this many")
    slope: float = Field(1.0, ge=0, description="in clip norms: 0 is a flat loss")
    position: float | None = Field(
        None, description="in pushes of the canary: by default halfway between the worlds"
    )

    def _position(self, mechanism: Mechanism) -> float:
        return sum(_pushes(mechanism)) / 2 if self.position is None else self.position

    def prepare(self, setup: Setup) -> Strategy:
        from dpaudit.canaries import landscapes

        mechanism, terms = self.terms(setup)
        position, is_alone = self._position(mechanism), self.count == 1
        declared = ", and the ridge was declared as the threshold before training" * is_alone
        landscape = landscapes.Ridge(*terms, position, self.slope / math.sqrt(self.count))
        return self.upon(
            setup,
            landscape,
            f"The canary pushes one parameter by 1. Every other record's loss is a ridge at "
            f"{position:g} with a slope of {self.slope:g} clip norms. The score is the final "
            f"position{declared}.",
            attack=lambda release: landscape.positions(release.parameters)[:, : self.count],
            threshold=position if is_alone else None,
            not_gaussian=_NOT_GAUSSIAN if self.slope else None,
        )

    def heuristics(self, mechanism: Mechanism, task: TaskInfo, delta: float) -> dict[str, float]:
        if not isinstance(mechanism, DpSgd) or not isinstance(mechanism.sampler, FixedSampling):
            return {}
        if not mechanism.is_plain or not mechanism.noise_multiplier or mechanism.steps > 10_000:
            return {}
        joins = [self.schedule.joins(step) for step in range(mechanism.steps)]
        exact = ridge.epsilon(
            np.outer(joins, _pushes(mechanism)),
            mechanism.divisor(task.records) * min(self.slope, 1) / math.sqrt(self.count),
            self._position(mechanism),
            mechanism.noise_multiplier,
            delta,
        )
        return {} if exact is None else {"exact_landscape": exact}


class _Recording(_Crafting):
    room: ClassVar[float]
    """The batch over the gain, for each root of the canaries, so that no push is clipped."""

    def recorder_terms(self, setup: Setup, sampler: type[Sampler]) -> tuple[DpSgd, tuple[Any, ...]]:
        """The mechanism, and the first arguments of a `Recorder` for it."""
        mechanism, terms = self.terms(setup)
        if not isinstance(mechanism.sampler, sampler):
            raise AuditError(f'mechanism.sampling: {self.name!r} attacks "{sampler.name}" only.')
        if not mechanism.is_plain:
            raise AuditError(
                f"adversary.name: {self.name!r} needs a constant learning rate, with no momentum "
                "or weight decay, which would disturb what it stores."
            )
        if setup.start.element_size() < 8:
            raise AuditError(f'task.precision: {self.name!r} needs "float64" to store its ratio.')
        batch = mechanism.divisor(len(setup.problem.shared))
        noise = mechanism.noise_multiplier
        per_gain = max(_BATCH_PER_GAIN, self.room * math.sqrt(self.count))
        if batch < (least := per_gain * _LEAST_GAIN * max(noise, 1)):
            raise AuditError(
                f"task.records: {self.name!r} needs batches of {least:,.0f} records or more, so "
                f"that its pushes escape clipping. `dpaudit init {self.name}` gives a recipe."
            )
        variance = max(noise**2, 0.05)  # Less noise would ask for pushes that get clipped.
        return mechanism, (*terms, batch, batch / per_gain, variance, _pushes(mechanism))


class LikelihoodRatio(_Recording):
    """Under Poisson sampling, a loss that stores every step's evidence in the last iterate."""

    starter: ClassVar = {
        "task.records": 10**8,
        "task.dimension": 2,
        "mechanism.sampling": "poisson",
        "mechanism.sample_rate": 0.1,
        "mechanism.steps": 100,
        "mechanism.noise_multiplier": 1.0,
    }

    parameters_each: ClassVar = 2
    room: ClassVar = 20

    name: str = "likelihood-ratio"

    def prepare(self, setup: Setup) -> Strategy:
        from dpaudit.canaries.landscapes import PoissonRecorder

        mechanism, terms = self.recorder_terms(setup, PoissonSampling)
        records = len(setup.problem.shared)
        recorder = PoissonRecorder(*terms, rate=mechanism.divisor(records) / records)  # type: ignore[misc]
        return self.upon(
            setup,
            recorder,
            "The canary pushes one parameter. The other records read it after each step, and add "
            "that step's log-likelihood ratio to a second one. The score is the stored total.",
            attack=lambda release: recorder.log_ratio(release.parameters),
        )


class Shuffle(_Recording):
    """An attack on shuffling, in which the other records oppose the canary and store evidence."""

    starter: ClassVar = LikelihoodRatio.starter | {
        "task.dimension": 4,
        "mechanism.sampling": "shuffle",
        "mechanism.sample_rate": 0.01,
    }

    parameters_each: ClassVar = 4
    room: ClassVar = 300

    name: str = "shuffle"

    def prepare(self, setup: Setup) -> Strategy:
        from dpaudit.canaries.landscapes import ShuffleRecorder

        mechanism, terms = self.recorder_terms(setup, ShuffleSampling)
        records = len(setup.problem.shared)
        recorder = ShuffleRecorder(*terms, batches=records // int(mechanism.divisor(records)))  # type: ignore[misc]
        return self.upon(
            setup,
            recorder,
            "The canary pushes one parameter and every other record pushes against it, which "
            "marks the batch that the canary displaces one of them from. They also store the "
            "log-likelihood ratio of the steps in three more parameters. The score is that ratio.",
            attack=lambda release: recorder.log_ratio(release.parameters),
        )
