"""The replay of training that steps along directions by noisy slopes.

The final model is linear in the noisy sums, given the path, so they follow by least squares. That
is exact if all the noise is directional, the directions are fewer than the parameters, and nothing
else moves the model. Otherwise the fit and the path are refined in turn.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dpaudit.adversaries.replay.paths import STRIDE, Replayer, RidgeRegression, Walker
from dpaudit.core.training import Release
from dpaudit.engine.precision import double
from dpaudit.mechanisms.oracle import SlopeQuery
from dpaudit.mechanisms.pazo import Pazo


@dataclass(frozen=True)
class _Drift:
    """A guess at the isotropic noise: step t adds `shares[:, t]` times `total` [R, P]."""

    shares: Tensor
    total: Tensor


@dataclass(kw_only=True)
class _Path(Replayer):
    answers: Tensor | None
    """[R, steps, K]: the guessed noisy sums. By default, the known records' own."""
    drift: _Drift | None = None
    measures: bool = True
    """Whether to evaluate the private records, which is most of the cost."""
    sums: list[Tensor] = field(default_factory=list)
    pushes: list[Tensor] = field(default_factory=list)
    shrinks: list[Tensor] = field(default_factory=list)
    deviation: float = 0.0

    def slopes(self, query: SlopeQuery, noised: Callable[[Tensor], Tensor]) -> Tensor:
        self.deviation = max(query.deviation, 1e-2 * query.clip)
        if self.measures:
            self.sums.append(query.sums(self.known(query.parts)))
            self.pushes.append(query.sums(self.canary(0)))
        answer = self.sums[-1] if self.answers is None else self.answers[:, self.step]
        self.rows.append(query.directions)
        return answer * query.unit

    def isotropic(self, make: Callable[[], Tensor], step_size: float) -> Tensor:
        if self.drift is None:
            return torch.zeros_like(self.rows[-1][:, 0])
        return self.drift.shares[:, self.step - 1, None] / step_size * self.drift.total

    def project(self, parameters: Tensor, radius: float | None) -> None:
        if radius is not None:
            self.shrinks.append((radius / parameters.norm(dim=1)).clamp_(max=1))
            parameters.mul_(self.shrinks[-1][:, None])

    @property
    def known_sums(self) -> Tensor:
        return torch.stack(self.sums, 1)

    @property
    def taken(self) -> Tensor:
        return self.known_sums if self.answers is None else self.answers

    @property
    def surviving(self) -> Tensor:
        """[R, steps]: the share of each step that the projections leave."""
        if not self.shrinks:
            return self.draws.new_ones(self.draws.shape[:2])
        return torch.stack(self.shrinks[::-1], 1).cumprod(1).flip(1)


@dataclass(frozen=True)
class SlopeReplay:
    """The log-likelihood ratio of the canary's slopes, in what the known records leave over."""

    walker: Walker
    iterations: int

    def __call__(self, release: Release) -> Tensor:
        path = self._rebuilt(release)
        remainders = double(self._fit(release, path, path.known_sums)[0]) / path.deviation
        pushes = double(torch.stack(path.pushes, 1)) / path.deviation
        along, energy = (pushes * remainders).sum(2), pushes.square().sum(2) / 2
        opposed = self.walker.mechanism.adjacency == "replace-one"
        return self.walker.score(along - energy, -along - energy if opposed else 0 * along)

    def _rebuilt(self, release: Release) -> _Path:
        mechanism, draws = self.walker.mechanism, release.directions
        assert draws is not None

        def walk(answers: Tensor | None, drift: _Drift | None, measures: bool) -> _Path:
            path = _Path(self.walker.block, draws, answers=answers, drift=drift, measures=measures)
            self.walker.walk(path)
            return path

        if isinstance(mechanism, Pazo) and "subspace" in mechanism.variant:
            return walk(None, None, True)  # Its directions are too alike for the fit to converge.
        is_linear = not isinstance(mechanism, Pazo) and not getattr(mechanism, "radius", None)
        if is_linear and mechanism.shortfall(len(self.walker.block.start)) is None:
            path = walk(draws.new_zeros(draws.shape[:3]), None, False)
            return walk(self._fit(release, path, path.taken, damped=False)[0], None, True)
        path = walk(None, None, True)
        expected = path.known_sums
        for left in reversed(range(1 if is_linear else self.iterations)):
            remainders, drift = self._fit(release, path, expected, damped=not is_linear)
            answers = path.taken.lerp(expected + remainders, STRIDE if left else 1.0)
            path = walk(answers, drift, not left)
        return path

    def _fit(
        self, release: Release, path: _Path, expected: Tensor, damped: bool = True
    ) -> tuple[Tensor, _Drift]:
        """The posterior means of the sums' excess over `expected`, and of the isotropic noise.

        If it is `damped`, the path's own error counts as further isotropic noise.
        """
        surviving, miss = path.surviving, release.parameters - path.end
        ridge = RidgeRegression.of(path.rows, -self.walker.gains(release) * surviving)
        target = miss + ridge.combined(path.taken - expected)
        if path.drift is not None:
            target += (surviving * path.drift.shares).sum(1, keepdim=True) * path.drift.total
        each = self.walker.mechanism.isotropic_deviation(miss.shape[1]) ** 2
        variance = each * surviving.square().sum(1) + damped * miss.square().mean(1)
        excess = ridge.fit(target, variance / path.deviation**2)
        shares = each * surviving / (variance[:, None] + 1e-30)
        return excess.view_as(expected), _Drift(shares, target - ridge.combined(excess))
