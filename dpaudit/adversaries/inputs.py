"""Adversaries who can plant only data: an input with a label, and a way to score it."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from dpaudit.adversaries.base import Adversary, Setup, Strategy
from dpaudit.canaries.records import wrong_labels
from dpaudit.core.errors import AuditError
from dpaudit.core.events import sensitivity
from dpaudit.core.training import Attack, Canary

if TYPE_CHECKING:
    from torch import Tensor

    from dpaudit.engine.network import NetworkRecords

Score = Literal["loss", "margin", "lira", "classifier"]
_SCORES = {
    "loss": "minus its loss",
    "margin": "the margin of its label's logit",
    "lira": "LiRA's likelihood ratio, fitted to {shadows} separate shadow runs",
    "classifier": "a logistic regression on the parameters, fitted to {shadows} separate shadow "
    "runs",
}
_SCORE_CHOICES = " | ".join(_SCORES)


class _InputCanary(Adversary):
    score: Score = Field("margin", description=_SCORE_CHOICES)
    copies: int = Field(
        1, ge=1, le=1024, description="of the canary; bounds are corrected to one record"
    )
    shadows: int = Field(256, ge=4, le=10**6, description="runs that calibrate lira or classifier")

    @abstractmethod
    def craft(self, setup: Setup, shared: NetworkRecords) -> tuple[Tensor, tuple[int, int], str]:
        """The input, its label for members and under replace-one for non-members, and its name."""

    def prepare(self, setup: Setup) -> Strategy:
        from dpaudit.engine.network import NetworkRecords

        shared = setup.problem.shared
        if not isinstance(shared, NetworkRecords) or setup.problem.classes is None:
            raise AuditError(f"adversary.name: {self.name!r} needs records that have classes.")
        example, labels, name = self.craft(setup, shared)
        versions = shared.targets.new_tensor(labels[: sensitivity(setup.mechanism.adjacency)])

        def repeated(times: int) -> NetworkRecords:
            inputs = example.expand(times * len(versions), *example.shape).contiguous()
            return NetworkRecords(shared.network, inputs, versions.repeat(times))

        canary = Canary(repeated(self.copies))
        words = f"The canary is {name}, labelled {labels[0]}. "
        words += f"The score is {_SCORES[self.score].format(shadows=self.shadows)}."
        if self.copies > 1:
            words += f" Members have {self.copies} copies; group privacy gives the bounds for one."
        return Strategy(canary, self._attack(setup, repeated(1), canary), words, copies=self.copies)

    def _attack(self, setup: Setup, records: NetworkRecords, canary: Canary) -> Attack:
        from dpaudit.attacks import calibrated, fit

        if self.score == "loss":
            return fit.LowLoss(records)
        if self.score == "margin":
            return fit.Margin(records)
        shadows = setup.paired_shadows(self.shadows // 2, canary)
        if self.score == "classifier":
            return calibrated.Classifier.fitted(shadows)
        statistic = fit.LogOdds(records) if len(records) == 1 else fit.Margin(records)
        return calibrated.Lira.fitted(statistic, shadows)


def _extreme_labels(setup: Setup, shared: NetworkRecords, example: Tensor) -> tuple[int, int]:
    """The classes that a model trained without noise finds least and most likely."""
    *_, reference = setup.shadows(1, noiseless=True)
    logits = shared.network.outputs(reference.parameters, example[None])[0, 0]
    order = logits[: setup.problem.classes].argsort(stable=True)
    return int(order[0]), int(order[-1])


class Mislabelled(_InputCanary):
    """A training record with a wrong label."""

    name: str = "mislabelled"

    def craft(self, setup: Setup, shared: NetworkRecords) -> tuple[Tensor, tuple[int, int], str]:
        classes = setup.problem.classes or 2
        row = int(setup.rng.integers(len(shared)))
        true = int(shared.targets[row])
        wrong = int(wrong_labels(true, classes, setup.rng))
        return shared.inputs[row], (wrong, true), f"a copy of record {row}, of class {true}"


class LossBaseline(Mislabelled):
    """The usual baseline: the mislabelled record, scored by its loss."""

    name: str = "loss"
    score: Score = Field("loss", description=_SCORE_CHOICES)


class Blank(_InputCanary):
    """An input of zeros, with the label that is least likely for it."""

    name: str = "blank"

    def craft(self, setup: Setup, shared: NetworkRecords) -> tuple[Tensor, tuple[int, int], str]:
        example = shared.inputs.new_zeros(shared.inputs.shape[1:])
        return example, _extreme_labels(setup, shared, example), "a blank input"


class ClipBkd(_InputCanary):
    """An input along the direction that the data use least, so that they do not undo its push."""

    name: str = "clipbkd"

    def craft(self, setup: Setup, shared: NetworkRecords) -> tuple[Tensor, tuple[int, int], str]:
        from dpaudit.canaries import inputs

        if not shared.inputs.is_floating_point():
            raise AuditError(f"adversary.name: {self.name!r} needs real inputs, not indices.")
        example = inputs.least_varying(shared.inputs)
        name = "an input along the data's least-used direction"
        return example, _extreme_labels(setup, shared, example), name


class Optimised(ClipBkd):
    """ClipBKD's input, then optimised on shadow models for a steady push that the data ignore."""

    name: str = "optimised"
    iterations: int = Field(100, ge=1, le=10**5, description="of the input's optimisation")

    def craft(self, setup: Setup, shared: NetworkRecords) -> tuple[Tensor, tuple[int, int], str]:
        import torch

        from dpaudit.canaries import inputs

        first, labels, _ = super().craft(setup, shared)
        models = torch.cat([release.parameters for release in setup.shadows(1)])
        rows = np.sort(setup.rng.permutation(len(shared))[:256])
        mechanism = setup.mechanism
        plain = setup.problem.plain
        assert plain is not None
        horizon = getattr(mechanism, "learning_rate", 1.0) * mechanism.steps
        example = inputs.optimised(
            first,
            labels[0],
            plain.logits,
            models,
            shared.inputs[rows],
            mechanism.clip,
            horizon,
            self.iterations,
        )
        return example, labels, "an input optimised on shadow models"
