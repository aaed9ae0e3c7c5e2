"""The unit of work: draw a block's memberships, train its runs, and score their releases."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from dpaudit.adversaries import ADVERSARIES
from dpaudit.adversaries.base import Setup, Strategy
from dpaudit.adversaries.custom import Custom
from dpaudit.adversaries.pretraining import pretrained
from dpaudit.adversaries.steep import gradient_sums
from dpaudit.core import memory, plugins, randomness
from dpaudit.core.errors import AuditError
from dpaudit.core.events import sensitivity
from dpaudit.core.training import InsertionSchedule, Release, ThreatModel
from dpaudit.engine import gaussian_noise, precision
from dpaudit.engine.network import NetworkRecords
from dpaudit.engine.seeding import seeded
from dpaudit.mechanisms import Mechanism
from dpaudit.mechanisms.noisy_zogd import NoisyZogd
from dpaudit.recipes.experiment import Experiment
from dpaudit.tasks.problem import Problem

BYTES_PER_NUMBER = 12  # With the copies that a step makes.
_CACHE_NUMBERS = 1 << 22
_LARGEST_BLOCK = 256
_SAMPLE_PAIRS = 2
_MOST_ROUNDING = 0.01  # Of a sum, in clip norms. More could make correct training look leaky.
_TINY_RUN = 32  # Below this many numbers a run costs less than the calls that train it.
_BYTES_PER_SCORE = 400  # Its value at every stop, and the estimators' working copies.


@contextlib.contextmanager
def repeatable(seed: np.random.SeedSequence, device: torch.device | None = None) -> Iterator[None]:
    """Run torch in full precision, with seeded dropout, and on one thread.

    Sums that are split among threads round differently.
    """
    threads = torch.get_num_threads()
    memory.keep_freed()
    torch.set_num_threads(1)
    try:
        with seeded(seed, device), precision.full(device), torch.no_grad():
            yield
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class Job:
    """All that the runs of an audit share. A worker receives it once."""

    seed: int
    models: int
    mechanism: Mechanism
    schedule: InsertionSchedule
    threat_model: ThreatModel
    stops: list[int]
    problem: Problem
    strategy: Strategy
    numbers_per_run: int
    block_size: int
    has_own_adversary: bool = False
    """Whether the strategy is the user's, whose code is known to work only on the CPU."""

    @classmethod
    def of(cls, experiment: Experiment) -> "Job":
        recipe, seed = experiment.recipe, experiment.recipe.general.seed
        own = randomness.audit_seed(seed, randomness.Stream.ADVERSARY)
        mechanism, schedule = recipe.mechanism, recipe.adversary.schedule
        with repeatable(own):
            problem = experiment.task.problem
            if torch.finfo(problem.start.dtype).eps * mechanism.summed(experiment) > _MOST_ROUNDING:
                raise AuditError(
                    f"task.precision: a sum of {mechanism.summed(experiment):,.0f} records would "
                    f"round the canary's share of it in {problem.start.dtype}. Use "
                    '"float64", or fewer records in a step.'
                )
            numbers = numbers_per_run(experiment)
            rng, supplied = randomness.generator(own), experiment.task.supplied.adversary
            notes: list[str] = []
            if steps := recipe.adversary.pretraining:
                problem, *notes = pretrained(problem, steps, rng)
            setup = Setup(
                problem, mechanism, schedule, seed, experiment.stops, rng, supplied, ADVERSARIES
            )
            strategy = _checked(recipe.adversary.prepare(setup), experiment)
        strategy = replace(strategy, description=" ".join([strategy.description, *notes]))
        if strategy.shared is not None:
            problem = replace(problem, shared=strategy.shared, test=None)
        # On a CPU the size depends on the recipe alone, and so do the scores.
        size = runs_per_block(numbers)
        models, stops = recipe.general.models, experiment.stops
        return cls(
            seed,
            models,
            mechanism,
            schedule,
            experiment.threat_model,
            stops,
            problem,
            strategy,
            numbers,
            size,
            isinstance(recipe.adversary, Custom),
        )

    def runs_in(self, index: int) -> int:
        return min(self.block_size, self.models - index * self.block_size)

    def __call__(self, index: int) -> dict[str, np.ndarray]:
        """Train and score one block.

        The arrays are `member` [R, canaries], `scores` [R, stops, canaries], `accuracy` [R] and
        `finite` [R].
        """
        return self.part(index, 0, self.block_size)

    def part(self, index: int, first: int, most: int) -> dict[str, np.ndarray]:
        """Up to `most` of a block's runs, from its `first`.

        Their coins are the block's, however it is divided. Their noise is this part's alone.
        """
        coins, private, dropout, parts = randomness.block_seed(self.seed, index).spawn(4)
        runs = self.runs_in(index)
        member = randomness.generator(coins).random((runs, self.strategy.canaries)) < 0.5
        if first or most < runs:
            private, dropout = parts.spawn(first + 1)[first].spawn(2)
        return self._trained(member[first : first + most], private, dropout)

    def sample(self) -> dict[str, np.ndarray]:
        """A few runs in each world, which are no part of the audit. They show what code it ran."""
        member = np.tile([[True], [False]], (_SAMPLE_PAIRS, self.strategy.canaries))
        seed = randomness.audit_seed(self.seed, randomness.Stream.SAMPLE)
        pieces = np.split(member, -(-len(member) // runs_per_block(self.numbers_per_run)))
        return joined([self._trained(piece, *seed.spawn(2)) for piece in pieces])

    def _trained(
        self, member: np.ndarray, private: np.random.SeedSequence, dropout: np.random.SeedSequence
    ) -> dict[str, np.ndarray]:
        versions = np.stack([member, ~member], axis=2)[..., : sensitivity(self.mechanism.adjacency)]
        weights = versions.repeat(self.strategy.copies, axis=1).astype(np.float32)
        block = self.problem.block(
            self.strategy.canary,
            weights,
            self.schedule,
            self.stops,
            self.seed,
            randomness.generator(private),
        )
        block = replace(block, threat_model=self.threat_model)
        scores = []
        with repeatable(dropout, block.start.device):
            for release in self.mechanism.train(block):
                scores.append(self._score(release))
            accuracy = self.problem.test.accuracy(release.parameters) if self.problem.test else None
        return {
            "member": member,
            "scores": np.stack(scores, axis=1),
            "accuracy": np.full(len(member), np.nan)
            if accuracy is None
            else accuracy.cpu().numpy(),
            "finite": release.parameters.isfinite().all(dim=1).cpu().numpy(),
        }

    def _score(self, release: Release) -> np.ndarray:
        with plugins.user_code("adversary.name: the attack"):
            found = self.strategy.attack(release)
            scores = np.asarray(found.cpu() if torch.is_tensor(found) else found, dtype=np.float64)
        shape = len(release.parameters), self.strategy.canaries
        if shape not in (scores.shape, (*scores.shape, 1)):
            raise AuditError(
                f"adversary.name: the attack must give one score per model, but gave the shape "
                f"{scores.shape} for {len(release.parameters)} models."
            )
        return scores.reshape(shape)

    def data_digest(self, more: str) -> str:
        """A digest of the records and of `more`, which no training enters."""
        digest, shared = hashlib.sha256(more.encode()), self.problem.shared
        for part in (shared.inputs, shared.targets) if isinstance(shared, NetworkRecords) else ():
            digest.update(part.contiguous().numpy().data)
        return digest.hexdigest()

    def fingerprint(self, more: str) -> str:
        """A digest of the data, the model and the adversary, which a recipe only names.

        Code is recognised by what it computes: the losses, gradients and scores at a fixed point.
        So the digest also changes with a processor or a release that rounds them differently.
        """
        digest, shared, start = (
            hashlib.sha256(more.encode()),
            self.problem.shared,
            self.problem.start,
        )
        seed = np.random.SeedSequence(0)
        with repeatable(seed):
            point = start + 0.01 * gaussian_noise.normal(
                randomness.generator(seed), (2, len(start)), start
            )
            parts = [start]
            if isinstance(shared, NetworkRecords):
                parts += [shared.inputs, shared.targets]
            for records in (shared, self.strategy.canary.at(self.schedule.period - 1)):
                parts.append(gradient_sums(records, point, 4))
            if self.threat_model == "final-model":  # Only built-in attacks see more.
                parts.append(torch.from_numpy(self._score(Release(point, self.mechanism.steps))))
        for part in parts:
            digest.update(part.contiguous().numpy().data)
        return digest.hexdigest()


def joined(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The arrays of all the runs of `parts`, in order."""
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def numbers_per_run(experiment: Experiment) -> int:
    """About how many numbers one run holds at once. Raises if they do not fit in memory."""
    mechanism = experiment.recipe.mechanism
    numbers = mechanism.footprint(experiment, experiment.task.problem.width)
    key = next((k for k in ("directions", "clients") if hasattr(mechanism, k)), "batch_size")
    memory.require(BYTES_PER_NUMBER * numbers, f"mechanism.{key}", "one step of one model")
    return numbers


def runs_per_block(numbers: int) -> int:
    """The runs in a block: as many as fit the cache, or for large models share a batch's cost."""
    runs = max(_CACHE_NUMBERS // numbers, min(32, 2 * _CACHE_NUMBERS // numbers), 1)
    return min(_LARGEST_BLOCK * (8 if numbers < _TINY_RUN else 1), 1 << runs.bit_length() - 1)


def _checked(strategy: Strategy, experiment: Experiment) -> Strategy:
    """The strategy, if the estimators and the accountants can vouch for it."""
    mechanism, slots = experiment.recipe.mechanism, strategy.canaries * strategy.copies
    if min(strategy.canaries, strategy.copies) > 1:
        raise AuditError("adversary: give several canaries or several copies of one, not both.")
    if slots > 1 and strategy.threshold is not None:
        raise AuditError("adversary: a declared threshold needs a single canary.")
    is_accounted = isinstance(mechanism, NoisyZogd) and slots == experiment.canaries
    needs_one = mechanism.rests_on_the_losses and not (strategy.is_linear and is_accounted)
    if slots > 1 and (needs_one or not mechanism.allows_groups):
        raise AuditError(f"adversary: this {mechanism.name} is accounted for a single canary only.")
    if strategy.shared is not None:
        if len(strategy.shared) != experiment.records:
            raise AuditError(
                f"adversary.name: it must craft all {experiment.records} shared records."
            )
        if mechanism.rests_on_the_losses:
            raise AuditError(
                f"adversary.name: the bounds of {mechanism.name} here rest on the task's losses."
            )
    size = experiment.recipe.general.models * strategy.canaries
    memory.require(_BYTES_PER_SCORE * size, "models", f"{size:,} scores")
    needed = slots * sensitivity(mechanism.adjacency)
    if len(strategy.canary.at(experiment.schedule.period - 1)) != needed:
        raise AuditError(
            f"adversary.name: under {mechanism.adjacency} adjacency the canary must have "
            f"{needed} record(s)."
        )
    return strategy
