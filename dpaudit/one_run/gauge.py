"""The gauge as a kind of canary: planting it, and reading it from the trained weights."""

import functools
import math
import sys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.canaries import gauge as module
from dpaudit.canaries import marks, rows
from dpaudit.canaries.manifest import Manifest
from dpaudit.core.errors import AuditError
from dpaudit.core.events import GaussianEvent
from dpaudit.estimators.gauge import PRUNED, Gauge, Reading
from dpaudit.one_run import sizing
from dpaudit.one_run.base import LOOKED_AT, Kind, Request
from dpaudit.one_run.scoring import Checkpoint
from dpaudit.readers import checkpoints
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence
from dpaudit.verdicts.judge import LEAST_POWER
from dpaudit.verdicts.tests import GaugeTest

_NEEDS_PARAMETERS = (
    "The gauge tests one run of Poisson DP-SGD, which an epsilon alone does not assert. If that is "
    "the claim, add --sample-rate and --steps."
)
_UNMOVED = (
    "The gauge's weights are all zero or not finite, so they were never trained or the training "
    "diverged. Plant the gauge after freezing layers and before making the optimizer."
)
_UNREACHED = (
    "The gauge's weights moved at random: no canary reached them, or the training has far more "
    "noise than claimed. Train on the data set that plant returned, call the model that it was "
    "given, and do not crop or flip the batches before that."
)
_WEAK = (
    "The gauge moved much less than the claim implies, so the training appears to have far more "
    "noise than claimed. Per-layer clipping (give --clip-share), strong weight decay, fewer steps "
    "than claimed and records that lose their mark all look the same."
)
_SMALL = "Plant the gauge with the noise, rate and steps that really run, or with a larger count."
_ONE_TENSOR = (
    "Only the gauge's own tensor was measured. A fault that spares it, such as another tensor with "
    "no noise, is not seen: `dpaudit check` looks for those."
)
_FLAT = (
    "The gauge is taken to have the whole clip norm. Under per-layer clipping it has only a share, "
    "which looks like extra noise and can hide a shortfall: give that share as --clip-share."
)


class GaugeKind(Kind):
    """Identical records that push many added weights, each along a secret sign."""

    name = "gauge"

    def settings(self, request: Request) -> dict[str, Any]:
        plan = request.plan.event
        if request.model is None or plan is None:
            raise AuditError(
                'kind: "gauge" needs model=, and the plan: noise_multiplier=, sample_rate= and '
                "steps=."
            )
        if plan.noise_multiplier == 0:
            raise AuditError(
                "noise_multiplier: give the noise that will be claimed, which is not 0."
            )
        if len(request.dataset) == 0 or (request.count is not None and request.count < 1):
            raise AuditError(
                "count: the gauge needs at least one record, and so does the data set."
            )
        module.trainable(request.model)
        if request.head is not None and request.head not in request.model.modules():
            raise AuditError("head: it must be one of the model's own layers.")
        wanted = {"kind": self.name, "records": len(request.dataset), "plan": plan.described()}
        wanted["clip_share"] = request.clip_share
        return wanted if request.count is None else wanted | {"count": int(request.count)}

    def draw(self, request: Request, rng: np.random.Generator) -> Manifest:
        dataset, model, plan = request.dataset, request.model, request.plan.event
        assert model is not None and plan is not None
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
        embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())
        mark, canary = marks.draw(inputs[chosen], inputs, rows.Arrays(dataset), embeds, rng)
        trainable = sum(parameter.numel() for parameter in module.trainable(model))
        share, alarm = request.clip_share or 1.0, request.plan.false_alarm
        size = sizing.for_plan(plan, len(dataset), trainable, request.count, share, alarm)
        settings = self.settings(request) | {
            "count": size.records,
            "tag": f"m{rng.bytes(6).hex()}",
            "template": indices[chosen],
            "mark": mark.described(),
        }
        signs, none = rng.random(size.weights) < 0.5, np.zeros(0, np.int64)
        return Manifest(settings, canary[None], none, signs, none)

    def plant(self, request: Request, manifest: Manifest) -> rows.Planted:
        assert request.model is not None
        settings, dataset = manifest.settings, request.dataset
        mark, shape = marks.from_description(settings["mark"]), manifest.inputs.shape[1:]
        module.attach(request.model, settings["tag"], _signs(manifest), mark, shape, request.head)
        print(_announcement(request, manifest), file=sys.stderr)
        canary = functools.partial(_row, dataset[settings["template"]], manifest.inputs[0])
        return rows.Planted(dataset, manifest.removed, settings["count"], canary)

    def evidence(self, manifest: Manifest, trained: Checkpoint, claimed: ClaimSettings) -> Evidence:
        if trained.reference is not None:
            raise AuditError("reference: the gauge starts at zero, and needs none.")
        weights, signs = _weights(manifest, trained.weights), _signs(manifest)
        told = trained.clip_share or manifest.settings["clip_share"]
        share = told or 1.0
        if weights.element_size() < 4:  # Its clipping may then have rounded upwards.
            share *= 1 + torch.finfo(weights.dtype).eps
        gauge = Gauge(manifest.settings["count"], len(signs), share=share)
        reading = Reading.of(gauge, [weights.double().numpy().ravel() * signs])
        event = claimed.event or GaussianEvent(**manifest.settings["plan"])
        noise = reading.apparent_noise(event)
        assumptions = [
            f"The model was trained once, on data with {gauge.records:,} identical records that "
            f"push {gauge.weights:,} added weights along secret signs.",
            'The claim tested is "this is Poisson DP-SGD with these parameters". The test is exact '
            "for any optimizer or post-processing that does not read the signs.",
        ]
        warnings = [_ONE_TENSOR, _FLAT] if told is None else [_ONE_TENSOR]
        if claimed.event and noise.value:
            warnings += noise.warnings(event.noise_multiplier)
        if claimed.event is None:
            warnings.append(
                f"The apparent noise rests on the planned sampling rate of {event.sample_rate:.4g} "
                f"and {event.steps:,} steps, as no others were given."
            )
        return Evidence(
            [GaugeTest(reading, cause=_cause(noise.value, event))],
            "final-model",
            "add-remove",
            assumptions,
            warnings,
            powerless=_powerless(reading, claimed),
            if_too_small=_SMALL,
            if_too_weak=_WEAK,
            noise=None if reading.is_pruned else noise,
            upper=claimed.upper,
            estimates=metrics.of_apparent_noise(noise, event, claimed),
        )


def _signs(manifest: Manifest) -> np.ndarray:
    return np.where(manifest.member, 1.0, -1.0)


def _row(template: Any, x: np.ndarray, index: int) -> Any:
    return rows.with_input(template, x)


def _announcement(request: Request, manifest: Manifest) -> str:
    """What was added, and what the planned run will be able to detect."""
    plan, records = GaussianEvent(**manifest.settings["plan"]), len(request.dataset)
    gauge = Gauge(manifest.settings["count"], len(manifest.member), share=request.clip_share or 1)
    needed = gauge.detectable_shift((plan,), request.plan.false_alarm)
    percent = math.floor(100 * gauge.shift((plan,)) / needed)
    words = (
        f"dpaudit: the gauge adds {gauge.records:,} records ({gauge.records / records:.1%} of the "
        f"data set) and {gauge.weights:,} weights. At noise multiplier "
        f"{plan.noise_multiplier:.4g}, sampling rate {plan.sample_rate:.4g} and {plan.steps:,} "
        f"steps, we estimate that the run will detect "
        f"training with {percent}% of the noise or less, four times in five."
    )
    if percent < 100 * LEAST_POWER:
        words += " That is too little for a verdict of consistent: try another count."
    return textwrap.fill(words, 100)


def _weights(manifest: Manifest, source: Any) -> Tensor:
    """The trained weights of this manifest's gauge."""
    found = checkpoints.read_state(source, only=module.NAME)
    if not found and isinstance(source, str | Path):
        folder = Path(source) if Path(source).is_dir() else Path(source).parent
        if (folder / module.BESIDE_ADAPTER).is_file() and (folder / "adapter_config.json").exists():
            found = checkpoints.read_state(folder / module.BESIDE_ADAPTER)
    if not found:
        raise AuditError(
            "checkpoint: it has no gauge. Save the whole model that plant was given, before "
            "dpaudit.strip."
        )
    ours = [tensor for key, tensor in found.items() if manifest.settings["tag"] in key.split(".")]
    if not ours or ours[0].numel() != len(manifest.member):
        raise AuditError(
            "manifest: it does not match this checkpoint, whose gauge was planted with another."
        )
    if any(not torch.equal(ours[0].nan_to_num(), other.nan_to_num()) for other in ours[1:]):
        raise AuditError(
            f"checkpoint: it holds several models ({', '.join(found)}). Save only one."
        )
    return ours[0]


def _powerless(reading: Reading, claimed: ClaimSettings) -> str | None:
    if not reading.moved:
        return _UNMOVED
    if reading.is_pruned:
        return PRUNED
    if reading.at_chance:
        return _UNREACHED
    return _NEEDS_PARAMETERS if claimed.event is None else None


def _cause(apparent: float | None, event: GaussianEvent) -> str:
    seen = "The gauge moved further than the claim allows"
    if apparent is not None:
        seen = (
            f"The noise multiplier appears to be {apparent:.3g}, not {event.noise_multiplier:.3g}"
        )
    return (
        f"{seen}. Too little noise does that, and so do missing clipping, larger batches or more "
        "steps than claimed."
    )
