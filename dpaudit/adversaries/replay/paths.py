"""Walking a run's path again, through the mechanism's own code, with guessed answers."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.training import Block, Release
from dpaudit.engine.precision import double
from dpaudit.mechanisms.batches import BatchMechanism
from dpaudit.mechanisms.oracle import Oracle
from dpaudit.mechanisms.samplers import FixedSampling
from dpaudit.mechanisms.sampling import Part
from dpaudit.mechanisms.zeroth_order import ZerothOrder

STRIDE = 0.55
"""The part of the way to a new fit that one refinement goes. The whole way can diverge."""


@dataclass
class Replayer(Oracle):
    """An oracle that gives the published draws, and notes the path that its answers lead to."""

    block: Block
    draws: Tensor
    """[R, steps, K, ...]"""
    rows: list[Tensor] = field(default_factory=list)
    """For each step so far, the directions [R, K, P] that its answers weigh."""
    end: Tensor = field(init=False)
    """[R, P]: where the path ends."""
    kept = None

    @property
    def step(self) -> int:
        return len(self.rows)

    def draw(self, make: Callable[[], Tensor]) -> Tensor:
        return self.draws[:, self.step]

    def check_smoothing(self, smoothing: float, entry: float, at: Tensor, clip: float) -> None:
        """A guessed path may diverge, which says nothing about the user's settings."""

    def known(self, parts: Sequence[Part]) -> list[Part]:
        return [part for part in parts if part.records is self.block.shared]

    def canary(self, version: int) -> list[Part]:
        """The members' record (0) or the non-members' (1), which add/remove does not have."""
        records = self.block.canary.at(self.step)
        return [Part(records, np.array([version]), None)] if version < len(records) else []


@dataclass(frozen=True)
class Walker:
    """A mechanism, with a block of one run that holds all that the adversary knows."""

    mechanism: ZerothOrder
    block: Block

    def walk(self, oracle: Replayer) -> None:
        runs, steps = oracle.draws.shape[:2]
        block = replace(
            self.block,
            weights=self.block.weights.repeat(runs, axis=0),
            stops=[steps],
            public=copy.deepcopy(self.block.public),
            private=copy.deepcopy(self.block.private),
        )
        (release,) = self.mechanism.run(block, oracle)
        oracle.end = release.parameters

    def gains(self, release: Release) -> Tensor:
        gains = self.mechanism.gains(release.steps, len(self.block.shared))
        return release.parameters.new_tensor(gains)

    def score(self, member: Tensor, non_member: Tensor) -> Tensor:
        """The log-likelihood ratio [R] of a run, from each step's under the two worlds' records.

        Those are [R, steps], and against a step with neither.
        """
        mechanism, records = self.mechanism, len(self.block.shared)
        rates = [float(self.block.schedule.joins(step)) for step in range(member.shape[1])]
        if isinstance(mechanism, BatchMechanism) and mechanism.sampling != FixedSampling.name:
            rates = [mechanism.divisor(records) / records] * len(rates)
        rate = member.new_tensor(rates)
        first, second = (
            torch.logaddexp((-rate).log1p(), rate.log() + ratios) for ratios in (member, non_member)
        )
        return (first - second).sum(1).nan_to_num(0, math.inf, -math.inf)


@dataclass(frozen=True)
class RidgeRegression:
    """Ridge regression of a displacement on each run's own `rows` [R, N, P]."""

    rows: Tensor
    gram: Tensor
    """That of the rows or of the columns, whichever is smaller."""

    @classmethod
    def of(cls, steps: list[Tensor], gains: Tensor) -> "RidgeRegression":
        """From each step's directions [R, K, P], and the steps' `gains` [R or 1, steps]."""
        rows = torch.stack(steps, 1).mul_(gains[..., None, None]).flatten(1, 2)
        gram = rows @ rows.mT if rows.shape[1] <= rows.shape[2] else rows.mT @ rows
        return cls(rows, double(gram))

    def combined(self, coefficients: Tensor) -> Tensor:
        """[R, P]: the sum of the rows, each times its coefficient."""
        return (coefficients.flatten(1)[:, None] @ self.rows)[:, 0]

    def fit(self, target: Tensor, penalty: Tensor) -> Tensor:
        """[R, N]: the coefficients that best give `target` [R, P], under each run's `penalty`."""
        gram = self.gram.clone()
        diagonal = gram.diagonal(dim1=1, dim2=2)
        rounding = 8 * torch.finfo(target.dtype).eps * diagonal.amax(1, keepdim=True)
        diagonal += penalty.view(-1, 1).to(gram.device) + rounding + 1e-200
        factor = torch.linalg.cholesky_ex(gram).L

        def solve(vector: Tensor) -> Tensor:
            return torch.cholesky_solve(double(vector), factor).to(target.dtype).to(target.device)

        if self.rows.shape[1] <= self.rows.shape[2]:
            return solve(self.rows @ target[..., None])[..., 0]
        return (self.rows @ solve(target[..., None]))[..., 0]
