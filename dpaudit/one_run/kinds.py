"""The kinds of canary that `plant` adds by fair coins, each with the attack that scores it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import nn

from dpaudit.attacks import membership
from dpaudit.canaries import head, records, rows
from dpaudit.canaries.manifest import Manifest
from dpaudit.core.errors import AuditError
from dpaudit.estimators.samples import ManyCanaries
from dpaudit.one_run.scoring import Checkpoint
from dpaudit.readers import checkpoints
from dpaudit.results.schema import Estimate
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import Levels

_LOOKED_AT = 2000  # Records read to learn the classes and the range of the features.

_Crafted = tuple[np.ndarray, np.ndarray]


class _Seen(NamedTuple):
    """A random sample of the records."""

    inputs: list[np.ndarray]
    targets: np.ndarray
    classes: int


class Kind(ABC):
    """One kind of canary: how it is made, planted and scored."""

    name: ClassVar[str]
    changes_model: ClassVar[bool] = False
    """Whether it adds weights to the model."""
    takes_records: ClassVar[bool] = False
    """Whether each canary is made from a record, which then leaves the data set."""
    needs: ClassVar[str] = "(input, class index) pairs"

    def draw(
        self, dataset: Any, count: int, classes: int | None, rng: np.random.Generator
    ) -> Manifest:
        """`count` canaries for `dataset`, and their coins."""
        order = rng.permutation(len(dataset))
        removed = order[: count if self.takes_records else 0]
        try:
            seen = [dataset[int(i)] for i in order[: max(_LOOKED_AT, len(removed))]]
            inputs = [rows.input_of(row) for row in seen]
            targets = self.targets(seen, inputs)
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
            raise AuditError(
                f"dataset: {self.name} canaries need {self.needs} ({error})."
            ) from error
        classes = classes or max(2, int(targets.max()) + 1)
        made, labels = self.craft(count, _Seen(inputs, targets, classes), rng)
        settings = {"kind": self.name, "count": count, "records": len(dataset)}
        member = rng.random(count) < 0.5
        return Manifest(settings, made.astype(inputs[0].dtype), labels, member, removed)

    def targets(self, seen: list[Any], inputs: list[np.ndarray]) -> np.ndarray:
        """The class indices that the model predicts in the rows `seen`."""
        return np.array([int(row[1]) for row in seen])

    @abstractmethod
    def craft(self, count: int, seen: _Seen, rng: np.random.Generator) -> _Crafted:
        """The canaries' inputs and labels."""

    def row(self, example: Any, inputs: np.ndarray, labels: np.ndarray, index: int) -> Any:
        """One of the canaries, in the form of the row `example`."""
        return rows.labelled(example, inputs[index], labels[index])

    def attach(self, model: nn.Module, manifest: Manifest) -> None:
        """Add its weights to `model`, if it `changes_model`."""
        raise NotImplementedError

    def score(self, manifest: Manifest, trained: Checkpoint) -> np.ndarray:
        """[canaries]: each one's membership score."""
        return trained.gain(
            lambda model: membership.margins(model, manifest.inputs, manifest.labels)
        )

    def estimates(self, sample: ManyCanaries, levels: Levels) -> dict[str, Estimate]:
        return metrics.of_one_run(sample, levels)


class Gradient(Kind):
    """A crafted gradient on a weight of its own, which is added to the model."""

    name = "gradient"
    changes_model = True

    def craft(self, count: int, seen: _Seen, rng: np.random.Generator) -> _Crafted:
        if seen.inputs[0].dtype.kind != "f":
            raise AuditError("kind: gradient canaries need floating-point inputs.")
        return head.marked_inputs(count, seen.inputs[0].shape), np.zeros(count, np.int64)

    def attach(self, model: nn.Module, manifest: Manifest) -> None:
        head.attach(model, len(manifest.member))

    def score(self, manifest: Manifest, trained: Checkpoint) -> np.ndarray:
        weights = checkpoints.read_state(trained.weights).get(f"{head.NAME}.layer.weight")
        if weights is None or weights.numel() != len(manifest.member):
            raise AuditError("checkpoint: it does not have the weights that this manifest planted.")
        return weights.double().numpy().ravel()

    def estimates(self, sample: ManyCanaries, levels: Levels) -> dict[str, Estimate]:
        return super().estimates(sample, levels) | metrics.of_cosines(sample, levels)


class Mislabelled(Kind):
    """A record taken out of the data set, with a wrong label."""

    name = "mislabelled"
    takes_records = True

    def craft(self, count: int, seen: _Seen, rng: np.random.Generator) -> _Crafted:
        return np.stack(seen.inputs[:count]), records.wrong_labels(
            seen.targets[:count], seen.classes, rng
        )


class Blank(Kind):
    """An empty input with a few features lit, and a random label."""

    name = "blank"

    def craft(self, count: int, seen: _Seen, rng: np.random.Generator) -> _Crafted:
        made = records.sparse_blanks(count, seen.inputs[0].shape, rng) * max(
            x.max() for x in seen.inputs
        )
        return made, rng.integers(seen.classes, size=count)


class Text(Kind):
    """Random tokens, scored by their likelihood under a causal language model."""

    name = "text"
    needs = "token ids"

    def targets(self, seen: list[Any], inputs: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(inputs)

    def craft(self, count: int, seen: _Seen, rng: np.random.Generator) -> _Crafted:
        return rng.integers(seen.classes, size=(count, len(seen.inputs[0]))), np.zeros(
            count, np.int64
        )

    def row(self, example: Any, inputs: np.ndarray, labels: np.ndarray, index: int) -> Any:
        return rows.text(example, inputs[index])

    def score(self, manifest: Manifest, trained: Checkpoint) -> np.ndarray:
        return trained.gain(lambda model: membership.log_likelihoods(model, manifest.inputs))


KINDS: dict[str, Kind] = {kind.name: kind for kind in (Gradient(), Mislabelled(), Blank(), Text())}
