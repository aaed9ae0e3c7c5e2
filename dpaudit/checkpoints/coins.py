"""The kinds of canary that are each included by a fair coin, with the attacks that score them."""

import dataclasses
import functools
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dpaudit.attacks import membership
from dpaudit.canaries import records
from dpaudit.checkpoints import head, rows
from dpaudit.checkpoints.base import LOOKED_AT, Kind, Request
from dpaudit.checkpoints.manifest import Manifest
from dpaudit.checkpoints.scoring import Checkpoint, nan_findings
from dpaudit.core.errors import AuditError
from dpaudit.estimators import apparent_noise
from dpaudit.estimators.samples import IndependentCoordinates, ManyCanaries
from dpaudit.readers import checkpoints
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import ONE_RUN_ASSUMPTION, Evidence, nan_lowest
from dpaudit.verdicts.tests import AttackTest

DEFAULT_COUNT = 1000
_USE_THE_GAUGE = 'The gauge tests a claim of DP-SGD from one run: dpaudit.plant(..., "gauge").'


class _Seen(NamedTuple):
    """A random sample of the records."""

    inputs: list[np.ndarray]
    labels: np.ndarray | None
    """Their class indices, if they have any."""
    classes: int | None
    """The user's number of classes, or of tokens."""

    def count_in(self, values: np.ndarray) -> int:
        return self.classes or max(2, int(values.max()) + 1)


class _Crafted(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    settings: dict[str, Any] = {}


class CoinKind(Kind):
    """Canaries that are ordinary rows, scored by the trained model's margin on them."""

    changes_model: ClassVar[bool] = False
    """Whether it adds weights to the model."""
    takes_records: ClassVar[bool] = False
    """Whether each canary is made from a record, which then leaves the data set."""
    needs_labels: ClassVar[bool] = True

    def settings(self, request: Request) -> dict[str, Any]:
        count, size = (
            DEFAULT_COUNT if request.budget.count is None else request.budget.count,
            len(request.dataset),
        )
        if request.budget.share or request.budget.weights:
            raise AuditError(f'kind: budget and max_weights are for "gauge", not {self.name!r}.')
        if count < 2 or size == 0 or (self.takes_records and count > size):
            raise AuditError(f"count: cannot make {count} canaries for {size} records.")
        if self.changes_model != (request.model is not None):
            raise AuditError('model: pass it if, and only if, the kind is "gauge" or "gradient".')
        if request.plan.claim or request.head is not None or request.clip_share is not None:
            raise AuditError(
                f'kind: the plan, head and clip_share are for "gauge", not {self.name!r}.'
            )
        return {"kind": self.name, "count": count, "records": size}

    def draw(self, request: Request, rng: np.random.Generator) -> Manifest:
        settings, order = self.settings(request), rng.permutation(len(request.dataset))
        removed = order[: settings["count"] if self.takes_records else 0]
        seen = self._read(request, order[: max(LOOKED_AT, len(removed))])
        made = self.craft(settings["count"], seen, rng)
        member = rng.random(settings["count"]) < 0.5
        inputs = made.inputs.astype(seen.inputs[0].dtype)
        return Manifest(settings | made.settings, inputs, made.labels, member, removed)

    def _read(self, request: Request, indices: np.ndarray) -> _Seen:
        needs = "(input, class index) pairs" if self.needs_labels else "token ids"
        try:
            seen = [request.dataset[int(index)] for index in indices]
            inputs, labels = [*map(rows.input_of, seen)], [*map(rows.class_of, seen)]
            if None in labels and self.needs_labels:
                raise TypeError("it has no class index")
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
            raise AuditError(f"dataset: {self.name} canaries need {needs} ({error}).") from error
        return _Seen(inputs, None if None in labels else np.array(labels), request.classes)

    @abstractmethod
    def craft(self, count: int, seen: _Seen, rng: np.random.Generator) -> _Crafted: ...

    def plant(self, request: Request, manifest: Manifest) -> rows.Planted:
        # Only the members, so that the data set does not give the other canaries away.
        inputs, labels = manifest.inputs[manifest.member], manifest.labels[manifest.member]
        canary = functools.partial(self.row, request.dataset[0], inputs, labels)
        return rows.Planted(request.dataset, manifest.removed, len(inputs), canary)

    def row(self, example: Any, inputs: np.ndarray, labels: np.ndarray, index: int) -> Any:
        """One of the canaries, in the form of the row `example`."""
        return rows.with_input(example, inputs[index], labels[index])

    def score(self, manifest: Manifest, trained: Checkpoint) -> np.ndarray:
        """[canaries]: each one's membership score."""
        return trained.gain(
            lambda model: membership.margins(model, manifest.inputs, manifest.labels)
        )

    def evidence(self, manifest: Manifest, trained: Checkpoint, claimed: ClaimSettings) -> Evidence:
        if trained.clip_share is not None and not self.changes_model:
            raise AuditError(f"clip_share: {self.name} canaries add no weights to clip.")
        scores = self.score(manifest, trained)
        sample = ManyCanaries(nan_lowest(scores)[None], manifest.member[None])
        return Evidence(
            [AttackTest(sample, sample.scores, sample.member, design=0.0)],
            "final-model",
            "add-remove",
            [
                f"The model was trained once, on data with {len(scores):,} possible {self.name} "
                "canaries.",
                ONE_RUN_ASSUMPTION,
            ],
            findings=nan_findings(scores),
            powerless=(
                f"The strength of {self.name} canaries depends on the model, and cannot be told "
                f"from a lack of noise. So they can refute a claim, but not support one. "
                f"{_USE_THE_GAUGE}"
            ),
            upper=claimed.upper,
            estimates=metrics.of_one_run(sample, claimed),
        )


class Gradient(CoinKind):
    """A crafted gradient on a weight of its own, which is added to the model."""

    name = "gradient"
    changes_model = True

    def craft(self, count: int, seen: _Seen, rng: np.random.Generator) -> _Crafted:
        if seen.inputs[0].dtype.kind != "f":
            raise AuditError(
                f"kind: gradient canaries need floating-point inputs. {_USE_THE_GAUGE}"
            )
        return _Crafted(head.marked_inputs(count, seen.inputs[0].shape), np.zeros(count, np.int64))

    def plant(self, request: Request, manifest: Manifest) -> rows.Planted:
        assert request.model is not None
        head.attach(request.model, len(manifest.member))
        return super().plant(request, manifest)

    def score(self, manifest: Manifest, trained: Checkpoint) -> np.ndarray:
        found = list(checkpoints.read_state(trained.weights, only=head.NAME).values())
        if len(found) != 1 or found[0].numel() != len(manifest.member):
            raise AuditError("checkpoint: it does not have the weights that this manifest planted.")
        return found[0].double().numpy().ravel()

    def evidence(self, manifest: Manifest, trained: Checkpoint, claimed: ClaimSettings) -> Evidence:
        plain = super().evidence(manifest, trained, claimed)
        (test,), event = plain.tests, claimed.event
        assert isinstance(test, AttackTest) and isinstance(test.sample, ManyCanaries)
        scores, member = test.scores, test.member
        common = dataclasses.replace(
            plain,
            powerless=None,
            if_too_small=f"It needs more canaries. {_USE_THE_GAUGE}",
            if_too_weak=(
                "The canaries moved their weights less than the claim implies: the noise is "
                "larger, they did not reach the training, or the manifest is another checkpoint's."
            ),
            estimates={**plain.estimates, **metrics.of_cosines(test.sample, claimed)},
        )
        if event is None:
            return dataclasses.replace(common, powerless=apparent_noise.UNKNOWN_RATE)
        share = trained.clip_share or 1.0
        design = share * event.linear_shift
        return dataclasses.replace(
            common,
            tests=[AttackTest(IndependentCoordinates(scores, member), scores, member, design)],
            assumptions=[*plain.assumptions, IndependentCoordinates.ASSUMPTION],
            noise=apparent_noise.of_canaries(scores, member, share * event.unit_shift),
        )


class Mislabelled(CoinKind):
    """A record taken out of the data set, with a wrong label."""

    name = "mislabelled"
    takes_records = True

    def craft(self, count: int, seen: _Seen, rng: np.random.Generator) -> _Crafted:
        assert seen.labels is not None
        wrong = records.wrong_labels(seen.labels[:count], seen.count_in(seen.labels), rng)
        return _Crafted(np.stack(seen.inputs[:count]), wrong)


class Blank(CoinKind):
    """An empty input with a few features lit, and a random label."""

    name = "blank"

    def craft(self, count: int, seen: _Seen, rng: np.random.Generator) -> _Crafted:
        assert seen.labels is not None
        lit = records.sparse_blanks(count, seen.inputs[0].shape, rng)
        labels = rng.integers(seen.count_in(seen.labels), size=count)
        return _Crafted(lit * max(x.max() for x in seen.inputs), labels)


class Text(CoinKind):
    """Random tokens: for a causal language model, or with a random label for a classifier."""

    name = "text"
    needs_labels = False

    def craft(self, count: int, seen: _Seen, rng: np.random.Generator) -> _Crafted:
        if seen.inputs[0].dtype.kind == "f" or seen.inputs[0].ndim != 1:
            raise AuditError("dataset: text canaries need one sequence of token ids in each row.")
        vocabulary = seen.count_in(np.concatenate(seen.inputs))
        tokens = rng.integers(vocabulary, size=(count, len(seen.inputs[0])))
        if seen.labels is None:
            return _Crafted(tokens, np.zeros(count, np.int64))
        labels = rng.integers(max(2, int(seen.labels.max()) + 1), size=count)
        return _Crafted(tokens, labels, {"labelled": True})

    def row(self, example: Any, inputs: np.ndarray, labels: np.ndarray, index: int) -> Any:
        label = None if rows.class_of(example) is None else labels[index]
        return rows.with_text(example, inputs[index], label)

    def score(self, manifest: Manifest, trained: Checkpoint) -> np.ndarray:
        if manifest.settings.get("labelled"):
            return super().score(manifest, trained)
        return trained.gain(lambda model: membership.log_likelihoods(model, manifest.inputs))
