"""What a trained model's gauge shows of a claim."""

import math
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.checkpoints.manifest import Manifest
from dpaudit.checkpoints.scoring import Checkpoint
from dpaudit.core.errors import AuditError
from dpaudit.core.events import GaussianEvent
from dpaudit.gauge.design import Gauge
from dpaudit.gauge.on_torch import BESIDE_ADAPTER
from dpaudit.gauge.reading import Reading
from dpaudit.gauge.steps import StepSizes
from dpaudit.gauge.tally import Tally
from dpaudit.gauge.test import PRUNED, READS_LOW, GaugeTest
from dpaudit.readers import checkpoints, keras_files, weight_files
from dpaudit.readers.checkpoints import GAUGE_NAME
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence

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
    "noise than claimed. Per-layer clipping (give --clip-share), fewer steps than claimed and "
    "records that lose their mark all look the same."
)
_MISSHAPEN = (
    "The gauge's steps were far from Gaussian, as when updates are quantised, masked or cut to "
    "their signs. That reads as extra noise, and could hide a shortfall. Check the script instead."
)
_UNKNOWN_STEPS = (
    "The sizes of the gauge's steps are unknown, and so is its power. Declare the learning rate "
    "with --schedule."
)
_SMALL = (
    "Plant a new gauge, with the noise, rate and steps that really run, or with a larger budget or "
    "max_weights."
)


def evidence(manifest: Manifest, trained: Checkpoint, claimed: ClaimSettings) -> Evidence:
    if trained.reference is not None:
        raise AuditError("reference: the gauge starts at zero, and needs none.")
    event = claimed.event or GaussianEvent(**manifest.settings["plan"])
    weights, tally = _saved(manifest, trained.weights)
    told = trained.clip_share or manifest.settings["clip_share"]
    share = told or 1.0
    if weights.element_size() < 4:  # Its clipping may then have rounded upwards.
        share *= 1 + torch.finfo(weights.dtype).eps
    gauge = Gauge(manifest.settings["count"], len(manifest.member), share=share)
    rows, sizes = [weights.double().numpy().ravel()], StepSizes.declared(trained.schedule)
    rows += [*tally.sums] if tally and tally.covers(event.steps) else []
    is_tallied = len(rows) > 1
    reading = Reading.of(
        gauge, [np.array(rows) * manifest.signs], 1.0 if is_tallied else sizes.evenness
    )
    if tally:  # Whether it is used depends on the signs, so both readings are paid for.
        reading = replace(reading, winnings=reading.winnings - math.log(2))
    noise = reading.apparent_noise(event)
    steps_seen = tally.steps if tally and is_tallied else None
    test = GaugeTest(reading, steps_seen=steps_seen, cause=_cause(noise.value, event))
    conditions = [sizes.condition] * (not is_tallied) + ["clipping was flat"] * (told is None)
    warnings = [] if is_tallied else [_untallied(tally, event, claimed.event is not None)]
    if claimed.event and noise.value:
        warnings += noise.warnings(event.noise_multiplier)
    if claimed.event is None:
        warnings.append(
            f"The apparent noise rests on the planned sampling rate of {event.sample_rate:.4g} "
            f"and {event.steps:,} steps, as no others were given."
        )
    can_refute = claimed.claim and test.power(claimed.claim, claimed).by_design > 0
    unexplained = _unexplained(tally, event, trained) if can_refute else None
    return Evidence(
        [test],
        "transcript" if is_tallied else "final-model",
        "add-remove",
        [
            f"The model was trained once, on data with {gauge.records:,} identical records that "
            f"push {gauge.weights:,} added weights along secret signs.",
            'The claim tested is "this is Poisson DP-SGD with these parameters". The test holds '
            "for every training that meets it.",
            *[f"The gauge saw its own {steps_seen or 0:,} steps, and tallied them."] * is_tallied,
        ],
        warnings,
        tested=("noise",),
        powerless=_powerless(reading, claimed) or unexplained,
        if_too_small=_SMALL,
        if_too_weak=_WEAK,
        if_low=READS_LOW,
        noise=None if reading.is_pruned else noise,
        condition=" and ".join(conditions) or None,
        upper=claimed.upper,
        estimates=metrics.of_apparent_noise(noise, event, claimed),
    )


def _untallied(tally: Tally | None, event: GaussianEvent, is_claimed: bool) -> str:
    why = "The checkpoint has no tally of the gauge's steps, or was changed after it was saved"
    if tally and tally.has_unnoised_step:
        why = "The gauge saw a step that seems to have had no noise, such as a client's local step"
    elif tally and tally.has_jumped:
        why = "The gauge's weights jumped, as when they are replaced, averaged or noised afterwards"
    elif tally:
        given = "are claimed" if is_claimed else "were planned (give the real --steps)"
        why = f"The gauge saw {tally.steps:,} steps, and {event.steps:,} {given}"
    return (
        f"{why}, so only its final weights were read. In those, a decaying learning rate or weight "
        "decay looks like extra noise, and can hide a shortfall. --schedule declares the first."
    )


def _saved(manifest: Manifest, source: Any) -> tuple[Tensor, Tally | None]:
    """The trained weights of this manifest's gauge, and its tally if that is whole."""
    found, tag = _entries(source), manifest.settings["tag"]
    if not found:
        raise AuditError(
            "checkpoint: it has no gauge. Save the whole model that plant was given or gave, "
            "before dpaudit.strip."
        )
    ours = [tensor for key, tensor in found.items() if tag in key.replace("/", ".").split(".")]
    if not ours or ours[0].numel() != len(manifest.member):
        raise AuditError(
            "manifest: it does not match this checkpoint, whose gauge was planted with another."
        )
    if any(not torch.equal(ours[0].nan_to_num(), other.nan_to_num()) for other in ours[1:]):
        raise AuditError(
            f"checkpoint: it holds several models ({', '.join(found)}). Save only one."
        )
    weights = ours[0].float().numpy().ravel()
    saved = (one.float().numpy() for key, one in found.items() if key.endswith("tally"))
    tallies = (Tally.unpacked(one, weights, manifest.signs) for one in saved)
    return ours[0], next(filter(None, tallies), None)


def _entries(source: Any) -> dict[str, Tensor]:
    """The gauge's tensors in a checkpoint of any framework."""
    found: Mapping[str, Any]
    if isinstance(source, Mapping) and isinstance(source.get(GAUGE_NAME), Mapping):
        found = {key: np.array(one, np.float32) for key, one in source[GAUGE_NAME].items()}
    elif "keras" in sys.modules and isinstance(source, sys.modules["keras"].Model):
        from dpaudit.gauge import on_keras

        found = on_keras.saved(source)
    elif isinstance(source, str | Path):
        found = _of_file(Path(source))
    else:
        found = checkpoints.read_state(source, only=GAUGE_NAME)
    return {key: torch.as_tensor(value) for key, value in found.items()}


def _of_file(path: Path) -> Mapping[str, Any]:
    if path.suffix in keras_files.SUFFIXES:
        try:
            found = keras_files.arrays(path)
        except (ImportError, OSError, KeyError, zipfile.BadZipFile) as error:
            raise AuditError(
                f"checkpoint: cannot read {path} as Keras saves it ({error})."
            ) from None
        return {key: one for key, one in found.items() if f"{GAUGE_NAME}/vars/" in key}
    folder = path if path.is_dir() else path.parent
    if (folder / BESIDE_ADAPTER).is_file() and weight_files.locate(
        path
    ).name in weight_files.ADAPTERS:
        return checkpoints.read_state(folder / BESIDE_ADAPTER)
    if path.suffix in (".pkl", ".pickle", ".npz"):  # A pytree is no state dict.
        entries = weight_files.contents(path).items()
        return {k: one for k, one in entries if GAUGE_NAME in k and isinstance(one, Tensor)}
    return checkpoints.read_state(path, only=GAUGE_NAME)


def _powerless(reading: Reading, claimed: ClaimSettings) -> str | None:
    if not reading.moved:
        return _UNMOVED
    if reading.is_pruned:
        return PRUNED
    if reading.at_chance:
        return _UNREACHED
    return _NEEDS_PARAMETERS if claimed.event is None else None


def _unexplained(tally: Tally | None, event: GaussianEvent, trained: Checkpoint) -> str | None:
    """What the gauge saw of its steps, if that could hide a shortfall."""
    if tally and tally.steps > event.steps + 1 and not tally.has_unnoised_step:
        return (
            f"The gauge's weights moved {tally.steps:,} times, but {event.steps:,} steps are "
            "claimed. Claim every noised step."
        )
    if tally is None or not tally.covers(event.steps):
        return _UNKNOWN_STEPS if trained.schedule is None and event.steps > 1 else None
    return _MISSHAPEN if tally.misshapen > tally.steps / 2 else None


def _cause(apparent: float | None, event: GaussianEvent) -> str:
    seen = "The gauge moved further than the claim allows"
    if apparent is not None and math.isfinite(apparent):
        seen = (
            f"The noise multiplier appears to be {apparent:.3g}, not {event.noise_multiplier:.3g}"
        )
    return (
        f"{seen}. Too little noise does that, and so do missing clipping, larger batches or more "
        "steps than claimed."
    )
