"""The replay of PAZO-S, in which a step only chooses among candidates.

The public gradients are too alike to tell which was chosen. Whether the published perturbation was
added to it can be read from the final model, so the canary is built to sway that decision.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr

from dpaudit.adversaries.base import OVERSIZE, Setup
from dpaudit.adversaries.replay.paths import STRIDE, Replayer, RidgeRegression, Walker
from dpaudit.adversaries.steep import gradient_sums
from dpaudit.canaries.waves import SquareWaves
from dpaudit.core.events import sensitivity
from dpaudit.core.training import Canary, Release
from dpaudit.engine import gaussian_noise
from dpaudit.engine.precision import double
from dpaudit.mechanisms.oracle import ChoiceQuery
from dpaudit.mechanisms.pazo import Pazo

DESCRIPTION = (
    "The canary's loss is a square wave along a direction that the public gradients leave alone, "
    "so it sways whether a step keeps its perturbation."
)
_VARIANCE = 0.2  # About that of a candidate's indicator.
_DOUBT = 0.01  # No outcome is taken to be less likely, as the path is a guess.


def canary(setup: Setup, mechanism: Pazo) -> Canary:
    direction, start = _stillest(setup), setup.start
    heights = OVERSIZE * mechanism.clip * start.new_tensor([1, -1])
    heights = heights[: sensitivity(mechanism.adjacency)]

    def at(step: int) -> SquareWaves:
        jump = mechanism.rate_at(step, mechanism.steps) * mechanism.perturbation
        return SquareWaves(start, direction, 2.4 * jump or 1.0, heights)

    return Canary(at)


def _stillest(setup: Setup) -> Tensor:
    """The unit vector with the least public gradient: one parameter, or a whole tensor alike.

    Under a softmax, no gradient has a part along all of the last bias.
    """
    start, records = setup.start, setup.problem.public or setup.problem.shared
    points = start + 0.1 * gaussian_noise.normal(setup.rng, (8, len(start)), start)
    gradients = gradient_sums(records, points, 512)
    single = torch.zeros_like(start)
    single[gradients.square().sum(0).argmin()] = 1
    sizes = torch.tensor(setup.problem.layout.sizes)
    tensors = torch.diag(sizes**-0.5).repeat_interleave(sizes, 1).to(start)
    options = torch.cat([single[None], tensors])
    return options[(options @ gradients.T).square().sum(1).argmin()]


@dataclass(kw_only=True)
class _Path(Replayer):
    weights: Tensor
    """[R, steps, k + 1]: the guessed weight of each candidate, and then of the perturbation."""
    measures: bool
    chances: list[Tensor] = field(default_factory=list)
    """For each step [3, R]: that the perturbation is kept, with each world's record or neither."""

    def choice(self, query: ChoiceQuery, choose: Callable[[], Tensor]) -> Tensor:
        weights, perturbation = self.weights[:, self.step], self.draws[:, self.step]
        best = weights[:, None, :-1] @ query.candidates
        if self.measures:
            tried = torch.cat([query.candidates, best, best + perturbation], 1)
            known = query.sums(self.known(query.parts), tried)
            sums = known + torch.stack([query.sums(self.canary(i), tried) for i in range(3)])
            self.chances.append(_chance(double(sums) / max(query.deviation, 1e-2 * query.clip)))
        centred = query.candidates - query.candidates.mean(1, keepdim=True)
        self.rows.append(torch.cat([centred, perturbation], 1))
        return best[:, 0] + weights[:, -1:] * perturbation[:, 0]


def _chance(sums: Tensor) -> Tensor:
    """The chance that the perturbed candidate has the lowest noisy loss.

    `sums` [..., k + 2] are in deviations: the candidates', the best one's, and that one perturbed.
    """
    nodes, weights = map(sums.new_tensor, np.polynomial.hermite_e.hermegauss(15))
    losses, handicap = sums[..., :-2], sums[..., -1] - sums[..., -2]
    beaten = ndtr(losses[..., None, :, None] - losses[..., :, None, None] - nodes)
    is_best = beaten.prod(-2).sum(-2) / ndtr(-nodes) * weights / math.sqrt(2 * math.pi)
    return (is_best * ndtr(nodes - handicap[..., None])).sum(-1).clamp(_DOUBT, 1 - _DOUBT)


@dataclass(frozen=True)
class ChoiceReplay:
    """The log-likelihood ratio of the steps' decisions to keep or drop their perturbations."""

    walker: Walker
    iterations: int

    def __call__(self, release: Release) -> Tensor:
        mechanism, draws = self.walker.mechanism, release.directions
        assert isinstance(mechanism, Pazo) and draws is not None

        def walk(weights: Tensor, measures: bool) -> _Path:
            path = _Path(self.walker.block, draws, weights=weights, measures=measures)
            self.walker.walk(path)
            return path

        count = mechanism.public_gradients
        expected = draws.new_tensor([1 / count] * count + [1 / (count + 1)])
        weights = expected.expand(*draws.shape[:2], -1)
        for _ in range(math.ceil(self.iterations / 3)):
            path = walk(weights, False)
            ridge = RidgeRegression.of(path.rows, -self.walker.gains(release))
            miss = release.parameters - path.end
            target = miss + ridge.combined(weights - expected)
            fitted = expected + ridge.fit(target, miss.square().mean(1) / _VARIANCE).view_as(
                weights
            )
            weights = weights.lerp(fitted, STRIDE).clamp_(1e-6, 1)
            weights[..., :-1] /= weights[..., :-1].sum(2, keepdim=True)
        kept = weights[..., -1] = weights[..., -1] > 0.5
        chances = torch.stack(walk(weights, True).chances, 2)
        member, non_member, neither = chances.where(kept.to(chances.device), 1 - chances).log()
        return self.walker.score(member - neither, non_member - neither)
