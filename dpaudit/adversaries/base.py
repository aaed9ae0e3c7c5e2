"""What every adversary is given, and what it returns."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from dpaudit.core import memory, randomness
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.core.events import sensitivity
from dpaudit.core.settings import Settings, parse
from dpaudit.core.training import (
    Attack,
    Block,
    Canary,
    InsertionSchedule,
    Records,
    Release,
    TaskInfo,
    ThreatModel,
)
from dpaudit.mechanisms import Mechanism
from dpaudit.mechanisms.clipping import STABILITY

if TYPE_CHECKING:
    from torch import Tensor

    from dpaudit.tasks.problem import Problem

OVERSIZE = 8.0
"""Crafted gradients are this many clip norms long, so the mechanism's clipping sets their size."""


@dataclass(frozen=True)
class Strategy:
    """A canary and its attack, both fixed before any audited run."""

    canary: Canary
    """The records that differ between the worlds."""
    attack: Attack
    """A function from a release to one score for each run, which is higher for a member."""
    description: str
    """One sentence for the report."""
    canaries: int = 1
    """How many canaries each model has, each by its own coin and with its own score."""
    copies: int = 1
    """How many records share the one coin. Bounds are then corrected to one record."""
    shared: Records | None = None
    """Crafted records for both worlds, as many as the task's, to train on in their place."""
    threshold: float | None = None
    """A score above which the attack guesses "member", if it can name one before training."""
    not_gaussian: str | None = None
    """Why mu must not be read as an epsilon, if the scores are known not to be Gaussian."""
    is_linear: bool = False
    """Whether the canaries' losses are linear, so that each cancels in another's coupling."""


@dataclass(frozen=True)
class Setup:
    """The public knowledge that an adversary prepares from."""

    problem: Problem
    mechanism: Mechanism
    schedule: InsertionSchedule
    seed: int
    stops: Sequence[int]
    """The numbers of steps after which the attack will be asked for scores."""
    rng: np.random.Generator
    """The adversary's own stream, apart from those of the audited runs."""
    supplied: Any = None
    adversaries: Mapping[str, type[Adversary]] = field(default_factory=dict)

    @property
    def start(self) -> Tensor:
        """[P]: the parameters that every run starts from."""
        return self.problem.start

    @property
    def oversize(self) -> float:
        """A length of gradient to which the mechanism's clipping gives the whole clip norm."""
        clipping = self.mechanism.clipping_for(self.problem.layout.sizes)
        return OVERSIZE * (self.mechanism.clip if clipping.scale is None else 1e3 * STABILITY)

    def built_in(self, name: str, **settings: Any) -> Strategy:
        """The strategy of a built-in adversary, to reuse its canary or its attack."""
        if name not in self.adversaries:
            raise AuditError(f"adversary: no {name!r}. {suggestion(name, self.adversaries)}")
        if shared := settings.keys() & Adversary.model_fields:
            raise AuditError(f"adversary.{min(shared)}: give this key in the recipe.")
        adversary = parse(self.adversaries[name], settings, "adversary")
        if adversary.sees not in self.mechanism.threat_models:
            raise AuditError(f"adversary: {name!r} cannot attack {self.mechanism.name}.")
        return adversary.prepare(self)

    def shadows(
        self, runs: int, shared: Records | None = None, noiseless: bool = False
    ) -> Iterator[Release]:
        """Train runs without the canary, on the public batches, with the adversary's own noise."""
        from dpaudit.canaries.gradient import crafted

        mechanism = self.mechanism.with_noise(0.0) if noiseless else self.mechanism
        nothing = crafted(self.start.new_zeros(1, len(self.start)), mechanism.adjacency)
        weights = np.zeros((runs, 1, sensitivity(mechanism.adjacency)))
        block = self.block(Canary(nothing), weights, self.rng)
        return mechanism.train(block if shared is None else replace(block, shared=shared))

    def paired_shadows(self, pairs: int, canary: Canary) -> dict[int, Tensor]:
        """By stop, the parameters [2, pairs, P] of runs without `canary` and then with it.

        The two of a pair share their noise, so a few show the canary's effect clearly.
        """
        import torch

        size = len(self.start)
        versions = sensitivity(self.mechanism.adjacency)
        memory.require(16 * pairs * size * (len(self.stops) + 4), "adversary.shadows", "they")
        slots = len(canary.at(self.schedule.period - 1)) // versions
        found = {stop: self.start.new_empty(2, pairs, size) for stop in self.stops}
        for runs in torch.arange(pairs).split(max(1, min(64, 2**18 // size))):
            seed = np.random.SeedSequence(self.rng.integers(2**63, size=2).tolist())
            for member in (0, 1):
                in_world = [member] if versions == 1 else [member, 1 - member]
                weights = np.tile(in_world, (len(runs), slots, 1))
                block = self.block(canary, weights.astype(float), randomness.generator(seed))
                for release in self.mechanism.train(block):
                    found[release.steps][member, runs] = release.parameters
        return found

    def block(self, canary: Canary, weights: np.ndarray, private: np.random.Generator) -> Block:
        """The adversary's own runs on the audit's records and public batches."""
        return self.problem.block(canary, weights, self.schedule, self.stops, self.seed, private)

    def records(self, inputs: Tensor, targets: Tensor) -> Records:
        """Real examples under the task's model and loss, to use as a canary or in an attack."""
        from dpaudit.engine.network import NetworkRecords

        if not isinstance(shared := self.problem.shared, NetworkRecords):
            raise AuditError("adversary.name: this adversary needs a task with real records.")
        return NetworkRecords(shared.network, inputs.to(shared.inputs), targets.to(shared.targets))

    def pushing(self, gradient: Tensor, description: str) -> Strategy:
        """The strategy of one constant `gradient` [P], scored by the displacement along it."""
        from dpaudit.attacks.displacement import Displacement
        from dpaudit.canaries.gradient import crafted

        canary = Canary(crafted(gradient[None], self.mechanism.adjacency, self.start))
        direction = gradient / gradient.norm().clamp(min=1e-30)
        return Strategy(canary, Displacement(self.start, direction), description)


class Adversary(Settings):
    """A recipe's [adversary] section, which also prepares the strategy."""

    defaults: ClassVar[dict[str, Any]] = {}
    """Settings of other sections that change their default with it, as dotted keys."""
    starter: ClassVar[dict[str, Any]] = {}
    """Settings of other sections that make a good first recipe, as dotted keys."""
    stops: ClassVar[int] = 8
    """The number of training lengths at which the models are scored."""

    name: str
    period: int = Field(1, ge=1, description='with "fixed", the canary joins every period-th batch')
    insertions: int | None = Field(None, ge=1, description="the canary stops after this many")
    pretraining: int | None = Field(
        None, ge=1, le=10**7, description="steps without privacy that make a worst-case start"
    )

    @property
    def schedule(self) -> InsertionSchedule:
        return InsertionSchedule(self.period, self.insertions)

    @property
    def parameters(self) -> int:
        """How many it needs. A synthetic task's dimension is raised to this."""
        return 1

    @property
    def sees(self) -> ThreatModel:
        """Its `threat_model`, which a subclass may have as a constant or as a setting."""
        return getattr(self, "threat_model", None) or "final-model"

    def heuristics(self, mechanism: Mechanism, task: TaskInfo, delta: float) -> dict[str, float]:
        """Named epsilons that describe this adversary's own pair of worlds, and bound nothing."""
        return {}

    @abstractmethod
    def prepare(self, setup: Setup) -> Strategy:
        """Choose the canary and its attack, before any audited run."""
