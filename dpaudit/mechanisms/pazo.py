"""PAZO: DPZero's private queries, guided by gradients of public data."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from dpaudit.core.errors import AuditError
from dpaudit.core.events import Event
from dpaudit.core.training import Clipping, TaskInfo
from dpaudit.mechanisms.dpzero import DpZero, EstimatorInputs
from dpaudit.mechanisms.oracle import ChoiceQuery
from dpaudit.mechanisms.samplers import PoissonSampling

if TYPE_CHECKING:
    from torch import Tensor


class Pazo(DpZero):
    """PAZO's variants M (mix), P (subspace) and S (select), and dpaudit's own "fisher"."""

    defaults: ClassVar = DpZero.defaults | {"task.public_share": 0.05}

    name: str = "pazo"
    smoothing: float = Field(0.01, gt=0, description="the radius of the two-point differences")
    variant: Literal["mix", "subspace", "orthonormal-subspace", "select", "fisher"] = Field(
        "mix", description="mix | subspace | orthonormal-subspace | select | fisher"
    )
    public_batch_size: int = Field(16, ge=1, description="public records in each public gradient")
    public_gradients: int = Field(3, ge=1, le=1000, description="how many, except for mix")
    mix: float = Field(0.5, ge=0, le=1, description="mix: the public gradient's weight")
    perturbation: float = Field(0.01, ge=0, description="select: the extra candidate's deviation")
    ridge: float = Field(1.0, gt=0, description="fisher: added to the information, over its mean")

    @property
    def _wanted(self) -> int:
        return 1 if self.variant == "mix" else self.public_gradients

    def event(self, task: TaskInfo) -> Event:
        amplified = isinstance(self.sampler, PoissonSampling)
        if self.variant == "select" and amplified and self.adjacency == "replace-one":
            raise AuditError(
                "mechanism.adjacency: the last query of 'select' is adaptive, which the "
                "replace-one accountant for Poisson sampling does not cover. Use add-remove."
            )
        if self.variant == "orthonormal-subspace" and self.public_gradients > task.dimension:
            raise AuditError("mechanism.public_gradients: more than the model's parameters.")
        return super().event(task)

    def gains(self, steps: int, records: int) -> np.ndarray:
        if self.variant == "select":
            return self.influence(steps, self.steps)
        return super().gains(steps, records) * (1 - self.mix if self.variant == "mix" else 1)

    def shortfall(self, dimension: int) -> str | None:
        if self.variant == "select":
            return (
                "A step of this variant shows only which candidate won, while its accountant "
                "charges for every noisy loss. A replay can read whether the perturbation was "
                "kept, which we estimate at 40% of that or less, so it needs far less noise to "
                "refute."
            )
        if "subspace" in self.variant:
            return (
                "This variant moves only within the span of its public gradients, which are so "
                "alike from step to step that the path cannot be rebuilt, and later steps undo the "
                "canary's push. A smaller learning rate leaves more of it."
            )
        return super().shortfall(dimension)

    def entry_size(self, dimension: int) -> float:
        return dimension ** {"mix": -0.25, "fisher": 0, "select": 0}.get(self.variant, -0.5)

    def footprint(self, task: TaskInfo, width: int) -> int:
        each = 3 * task.dimension
        if self.variant == "select":
            each += width * self.batch_rows(task)
        return super().footprint(task, width) + self._wanted * each

    def estimate(self, step: EstimatorInputs) -> Tensor:
        import torch

        public = self._public_gradients(step)
        dimension = len(step.block.start)
        if self.variant == "select":
            deviation = self.deviation(self._wanted + 1)
            query = ChoiceQuery(
                step.parts, step.parameters, public, step.learning_rate, self.clip, deviation
            )
            return step.oracle.choice(query, lambda: self._select(step, query))
        if self.variant == "mix":
            private = self.along(
                step, step.draw(self.directions, dimension, scale=dimension**-0.25)
            )
            return self.mix * public[:, 0] + (1 - self.mix) * private
        if self.variant == "fisher":
            information = public.square().mean(1, keepdim=True)
            information /= information.mean(2, keepdim=True).clamp_(min=1e-30)
            return self.along(
                step, step.draw(self.directions, dimension) * (information + self.ridge).rsqrt()
            )
        if self.variant == "subspace":
            basis = public / public.norm(dim=2, keepdim=True).clamp_(min=1e-30)
        else:
            basis = torch.linalg.qr(public.mT).Q.mT
        return self.along(step, step.draw(self.directions, self._wanted) @ basis)

    def _public_gradients(self, step: EstimatorInputs) -> Tensor:
        """[R, k, P]: the mean gradient of a batch from each of k equal parts of the public data."""
        records = step.block.public_records
        if records is None or len(records) < self._wanted:
            raise AuditError(
                f"task.public_share: pazo needs at least {self._wanted} public records."
            )
        gradients = step.parameters.new_zeros(self._wanted, *step.parameters.shape)
        for total, part in zip(
            gradients, np.array_split(np.arange(len(records)), self._wanted), strict=True
        ):
            rows = step.block.public.permutation(part)[: self.public_batch_size]
            records.add_gradients(step.parameters, rows, Clipping(), total)
            total /= len(rows)
        return gradients.transpose(0, 1)

    def _select(self, step: EstimatorInputs, query: ChoiceQuery) -> Tensor:
        """The public gradient, or a perturbation of the best one, with the lowest private loss."""

        def scores(gradients: Tensor) -> Tensor:
            return step.privatised(query.sums(step.parts, gradients), query.deviation)

        lowest, index = scores(query.candidates).min(dim=1, keepdim=True)
        best = query.candidates.take_along_dim(index[..., None], dim=1)
        extra = best + step.draw(1, best.shape[2], scale=self.perturbation)
        return extra[:, 0].where(scores(extra) < lowest, best[:, 0])

    def assumptions(self, task: TaskInfo) -> list[str]:
        words = "The public records are not protected, and their batches are shared by all runs."
        if self.variant == "fisher":
            words += " The Fisher variant is dpaudit's own extension of PAZO."
        return [*super().assumptions(task), words]
