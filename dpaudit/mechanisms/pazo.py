"""PAZO: DPZero's private queries, guided by gradients of public data."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from dpaudit.core.errors import AuditError
from dpaudit.core.events import Event
from dpaudit.core.training import Clipping, TaskInfo
from dpaudit.mechanisms import queries
from dpaudit.mechanisms.dpzero import DpZero, Step
from dpaudit.mechanisms.samplers import PoissonSampling

if TYPE_CHECKING:
    from torch import Tensor


class Pazo(DpZero):
    """PAZO's variants M (mix), P (subspace) and S (select), and dpaudit's own "fisher"."""

    defaults: ClassVar = DpZero.defaults | {"task.public_share": 0.05}
    # These directions depend on the iterates, so publishing them would reveal the iterates too.
    threat_models: ClassVar = ("final-model",)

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

    def entry_size(self, dimension: int) -> float:
        return dimension ** {"mix": -0.25, "fisher": 0, "select": 0}.get(self.variant, -0.5)

    def footprint(self, task: TaskInfo, width: int) -> int:
        each = 3 * task.dimension
        if self.variant == "select":
            each += width * self.batch_rows(task)
        return super().footprint(task, width) + self._wanted * each

    def estimate(self, step: Step) -> Tensor:
        import torch

        public = self._public_gradients(step)
        dimension = len(step.block.start)
        if self.variant == "select":
            return self._select(step, public)
        if self.variant == "mix":
            private = self.along(
                step, step.normal(self.directions, dimension, scale=dimension**-0.25)
            )
            return self.mix * public[:, 0] + (1 - self.mix) * private
        if self.variant == "fisher":
            information = public.square().mean(1, keepdim=True)
            information /= information.mean(2, keepdim=True).clamp_(min=1e-30)
            return self.along(
                step, step.normal(self.directions, dimension) * (information + self.ridge).rsqrt()
            )
        if self.variant == "subspace":
            basis = public / public.norm(dim=2, keepdim=True).clamp_(min=1e-30)
        else:
            basis = torch.linalg.qr(public.mT).Q.mT
        return self.along(step, step.normal(self.directions, self._wanted) @ basis)

    def _public_gradients(self, step: Step) -> Tensor:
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

    def _select(self, step: Step, candidates: Tensor) -> Tensor:
        """The public gradient, or a perturbation of the best one, with the lowest private loss."""

        def scores(gradients: Tensor) -> Tensor:
            points = step.parameters[:, None] - step.learning_rate * gradients
            sums = queries.loss_sums(step.parts, points, self.clip)
            return self.privatised(step, sums, self._wanted + 1)

        lowest, index = scores(candidates).min(dim=1, keepdim=True)
        best = candidates.take_along_dim(index[..., None], dim=1)
        extra = best + step.normal(1, best.shape[2], scale=self.perturbation)
        return extra[:, 0].where(scores(extra) < lowest, best[:, 0])

    def assumptions(self, task: TaskInfo) -> list[str]:
        words = "The public records are not protected, and their batches are shared by all runs."
        if self.variant == "fisher":
            words += " The Fisher variant is dpaudit's own extension of PAZO."
        return [*super().assumptions(task), words]
