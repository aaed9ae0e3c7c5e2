"""The gauge as a kind of canary: its manifest, and planting it in a model and a data set."""

import functools
import math
import os
import sys
import textwrap
from typing import Any

import numpy as np
from torch import nn

from dpaudit.checkpoints import gauge_evidence, rows
from dpaudit.checkpoints.base import LOOKED_AT, Kind, Request
from dpaudit.checkpoints.manifest import Manifest
from dpaudit.checkpoints.scoring import Checkpoint
from dpaudit.core import marking
from dpaudit.core.errors import AuditError
from dpaudit.core.events import GaussianEvent
from dpaudit.gauge import marks, on_torch, sizing
from dpaudit.gauge.design import Gauge
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence
from dpaudit.verdicts.judge import LEAST_POWER


class GaugeKind(Kind):
    """Identical records that push many added weights, each along a secret sign."""

    name = "gauge"

    def settings(self, request: Request) -> dict[str, Any]:
        plan, budget = request.plan.event, request.budget
        if request.model is None or plan is None:
            raise AuditError(
                'kind: "gauge" needs model=, and the plan: noise_multiplier=, sample_rate= and '
                "steps=."
            )
        if plan.noise_multiplier == 0:
            raise AuditError(
                "noise_multiplier: give the noise that will be claimed, which is not 0."
            )
        _trainable(request.model)
        if (records := len(_dataset(request))) == 0:
            raise AuditError("dataset: it has no record.")
        layers = request.model.modules() if _stack(request.model) == "torch" else ()
        if request.head is not None and request.head not in layers:
            raise AuditError("head: it must be one of a torch model's own layers.")
        wanted = {"kind": self.name, "records": records, "plan": plan.described()}
        given = {"count": budget.count, "budget": budget.share, "max_weights": budget.weights}
        given = {key: np.asarray(value).item() for key, value in given.items() if value}
        return wanted | {"clip_share": request.clip_share} | given

    def draw(self, request: Request, rng: np.random.Generator) -> Manifest:
        dataset, model, plan = _dataset(request), request.model, request.plan.event
        assert plan is not None
        indices = rng.permutation(len(dataset))[:LOOKED_AT].tolist()
        try:
            seen = [dataset[index] for index in indices]
            inputs, strengths = [*map(rows.input_of, seen)], [*map(rows.loss_strength, seen)]
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
            raise AuditError(
                f"dataset: the gauge needs rows whose input is an array of floats or of token ids "
                f"({error}). Tokenise or convert them in the data set, not in the loader."
            ) from error
        chosen = max(range(len(seen)), key=lambda i: (strengths[i], inputs[i].size))
        embeds = inputs[chosen].dtype != np.uint8
        if _stack(model) == "torch":
            embeds = any(isinstance(one, nn.Embedding | nn.EmbeddingBag) for one in model.modules())
        mark, canary = marks.draw(inputs[chosen], inputs, rows.RecordArrays(dataset), embeds, rng)
        share, alarm = request.clip_share or 1.0, request.plan.false_alarm
        size = sizing.for_plan(plan, len(dataset), _trainable(model), request.budget, share, alarm)
        settings = self.settings(request) | {
            "count": size.records,
            "tag": f"m{rng.bytes(6).hex()}",
            "template": indices[chosen],
            "mark": mark.described(),
        }
        signs, none = rng.random(size.weights) < 0.5, np.zeros(0, np.int64)
        return Manifest(settings, canary[None], none, signs, none)

    def plant(self, request: Request, manifest: Manifest) -> Any:
        settings, dataset, model = manifest.settings, _dataset(request), request.model
        mark, shape = marks.from_description(settings["mark"]), manifest.inputs.shape[1:]
        gauge = settings["tag"], manifest.signs, mark, shape
        canary = functools.partial(_row, dataset[settings["template"]], manifest.inputs[0])
        marking.planted = settings["count"]
        if os.environ.get("RANK", "0") == "0":
            print(_announcement(request, manifest), file=sys.stderr)
        if _stack(model) == "torch":
            on_torch.attach(model, *gauge, request.head)
            return rows.Planted(dataset, manifest.removed, settings["count"], canary)
        arrays = dataset.followed_by(canary(0), settings["count"])
        if _stack(model) == "keras":
            from dpaudit.gauge import on_keras

            return on_keras.InKeras(arrays, on_keras.wrapped(model, *gauge))
        from dpaudit.gauge import on_jax

        return on_jax.InJax(arrays, model, *gauge)

    def evidence(self, manifest: Manifest, trained: Checkpoint, claimed: ClaimSettings) -> Evidence:
        return gauge_evidence.evidence(manifest, trained, claimed)


def _stack(model: Any) -> str:
    """On torch's back end, a model of Keras is a module too."""
    if "keras" in sys.modules and isinstance(model, sys.modules["keras"].Model):
        return "keras"
    return "jax" if "jax" in sys.modules and not isinstance(model, nn.Module) else "torch"


def _trainable(model: Any) -> int:
    """The number of weights that train, if the model can take a gauge."""
    if (stack := _stack(model)) == "torch":
        return sum(parameter.numel() for parameter in on_torch.trainable(model))
    if stack == "keras":
        from dpaudit.gauge import on_keras

        return on_keras.trainable(model)
    from dpaudit.gauge import on_jax

    if not (count := on_jax.trainable(model)):
        raise AuditError(f"model: a {type(model).__name__} is no module and no pytree of arrays.")
    return count


def _dataset(request: Request) -> Any:
    return request.dataset if _stack(request.model) == "torch" else rows.Columns(request.dataset)


def _row(template: Any, x: np.ndarray, index: int) -> Any:
    return rows.with_input(template, x)


def _announcement(request: Request, manifest: Manifest) -> str:
    """What was added, and what the planned run will be able to detect."""
    plan, records = GaussianEvent(**manifest.settings["plan"]), manifest.settings["records"]
    gauge = Gauge(manifest.settings["count"], len(manifest.member), share=request.clip_share or 1)
    needed = gauge.detectable_shift((plan,), request.plan.false_alarm)
    percent = math.floor(100 * gauge.shift((plan,)) / needed)
    batch = plan.sample_rate * (records + gauge.records)
    words = (
        f"dpaudit: the gauge adds {gauge.records:,} records ({gauge.records / records:.1%} of the "
        f"data set) and {gauge.weights:,} weights, which take {12e-6 * gauge.weights:.2g} MB in a "
        f"checkpoint. A loop that writes out per-record gradients needs "
        f"{math.ceil(4e-6 * batch * gauge.weights):,} MB more for a batch, and Opacus does not. At "
        f"noise multiplier {plan.noise_multiplier:.4g}, sampling rate {plan.sample_rate:.4g} and "
        f"{plan.steps:,} steps, we estimate that the run will detect noise that is "
        f"{100 - percent}% too small, four times in five."
    )
    if percent < 100 * LEAST_POWER:
        words += " That is too weak for a verdict of consistent: raise budget or max_weights."
    return textwrap.fill(words, 100)
