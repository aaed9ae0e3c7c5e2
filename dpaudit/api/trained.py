"""`audit_checkpoint` and `audit_membership`: audits of one model that is already trained."""

import copy
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dpaudit.api.results import Place, Result, published
from dpaudit.attacks import membership
from dpaudit.canaries import head
from dpaudit.canaries.manifest import Manifest
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.estimators import one_run
from dpaudit.game import one_model, provenance
from dpaudit.game.stated import ClaimSettings
from dpaudit.readers import checkpoints
from dpaudit.readers.examples import read_examples
from dpaudit.tasks import data

_ATTACKS = ("loss", "lira", "rmia")
_RMIA_OFFSET = 0.3
_SPLIT = (
    "These figures bound epsilon only if a fair coin decided which records were members. If the "
    "two sets differ in source, time or preprocessing, they measure that difference instead."
)


def audit_checkpoint(
    manifest: Place,
    checkpoint: Any,
    model: Any = None,
    *,
    reference: Any = None,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    sample_rate: float | None = None,
    steps: int | None = None,
    delta: float = 1e-5,
    confidence: float = 0.95,
    false_alarm: float = 0.001,
    out: Place | None = None,
) -> Result:
    """Audit a model that was trained on a data set from `plant`.

    Args:
        manifest: The file that `plant` wrote.
        checkpoint: A state dict's file (torch or safetensors), a state dict, or the module itself.
        model: The architecture: a module, a factory, or `"file.py:factory"`. Gradient canaries
            and a `checkpoint` that is a module need none.
        reference: The weights before training, whose scores are subtracted. It sharpens the
            attack on a pre-trained model.
        epsilon: The claim, if any. Or give `noise_multiplier`, `sample_rate` and `steps`.
        out: A folder for the result and its report.
    """
    stated = ClaimSettings.among(locals())
    planted = Manifest.load(Path(manifest))
    kind = planted.settings["kind"]

    def score(module: nn.Module) -> np.ndarray:
        if kind == "text":
            return membership.log_likelihoods(module, planted.inputs)
        return membership.margins(module, planted.inputs, planted.labels)

    if kind == "gradient":
        weights = checkpoints.read_state(checkpoint).get(f"{head.NAME}.layer.weight")
        if weights is None or weights.numel() != len(planted.member):
            raise AuditError("checkpoint: it does not have the weights that this manifest planted.")
        scores = weights.double().numpy().ravel()
    else:
        scored = _under(model, [checkpoint] + [reference] * (reference is not None), score)
        scores = scored[0] - scored[1:].sum(axis=0)
    words = f"The model was trained once, on data with {len(scores):,} possible {kind} canaries."
    command = provenance.call(
        "checkpoint",
        [manifest, checkpoint],
        {"model": model, "reference": reference, **stated.model_dump()},
    )
    return _result(
        scores, planted.member, stated, words, out, cosines=kind == "gradient", command=command
    )


def audit_membership(
    checkpoint: Any,
    members: Any,
    non_members: Any,
    model: Any = None,
    *,
    attack: str = "loss",
    references: Sequence[Any] = (),
    trained_on: Any = None,
    population: Any = None,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    sample_rate: float | None = None,
    steps: int | None = None,
    delta: float = 1e-5,
    confidence: float = 0.95,
    false_alarm: float = 0.001,
    out: Place | None = None,
) -> Result:
    """Attack a classifier that was trained without canaries, on its own records.

    This bounds epsilon only if a fair coin split the records into members and non-members.

    Args:
        checkpoint, model: As for `audit_checkpoint`.
        members, non_members: Training and held-out records, about as many of each:
            `(inputs, labels)`, a `Dataset`, or a file, exactly as the model takes them.
        attack: "loss", or "lira" or "rmia", which need `references`.
        references: Other models trained the same way, as modules or checkpoints.
        trained_on: [references, records]: which reference had which record, members first. By
            default none had any. It must not depend on the audited model's own split.
        population: For "rmia", further records to compare with. By default, all those given.
    """
    stated = ClaimSettings.among(locals())
    if attack not in _ATTACKS:
        raise AuditError(f"attack: unknown attack {attack!r}. {suggestion(attack, _ATTACKS)}")
    if (attack == "loss") == bool(len(references)):
        raise AuditError(
            "references: 'lira' and 'rmia' need reference models, and 'loss' takes none."
        )
    sets = [_examples(part) for part in (members, non_members, population) if part is not None]
    count = len(sets[0]) + len(sets[1])
    member = np.arange(count) < len(sets[0])
    one_run.require_fair_coins(member)
    if len({part.inputs.shape[1:] for part in sets}) > 1:
        raise AuditError("non_members: their inputs do not have the shape of the members'.")
    inputs, labels = (
        np.concatenate([getattr(s, name) for s in sets]) for name in ("inputs", "targets")
    )
    margins = _under(
        model, [checkpoint, *references], lambda m: membership.margins(m, inputs, labels)
    )
    target, others = margins[0, :count], margins[1:, :count]
    if trained_on is not None:
        trained_on = np.asarray(trained_on, bool)
        if (
            trained_on.shape != others.shape
            or trained_on.all(axis=0).any()
            or not trained_on.any(axis=0).all()
        ):
            raise AuditError(
                f"trained_on: expected the shape {others.shape}, with each record in some "
                "references but not all."
            )
    scores = target
    if attack == "lira":
        scores = membership.lira(target, others, trained_on)
    elif attack == "rmia":
        ratios = membership.rmia_ratios(target, others, trained_on, _RMIA_OFFSET)
        beyond = membership.rmia_ratios(margins[0, count:], margins[1:, count:], None, _RMIA_OFFSET)
        scores = membership.rmia(ratios, ratios if population is None else beyond)
    words = f"The records of one trained model were scored by the {attack!r} attack."
    options = {
        "model": model,
        "attack": attack,
        "reference": list(references),
        **stated.model_dump(),
    }
    command = provenance.call("membership", [checkpoint, members, non_members], options)
    return _result(scores, member, stated, words, out, warnings=[_SPLIT], command=command)


def _examples(source: Any) -> data.Examples:
    if isinstance(source, str | os.PathLike):
        return data.checked(*read_examples(Path(source), None, None, renumber=False)[:2])
    return data.from_object(source)


def _under(model: Any, sources: list[Any], score: Callable[[nn.Module], np.ndarray]) -> np.ndarray:
    """[sources, records]: the scores under each module or checkpoint."""
    if isinstance(model, str):
        model = plugins.load(model, "model")
    if model is None:
        model = next((source for source in sources if isinstance(source, nn.Module)), None)
    if model is None:
        raise AuditError(
            "model: a checkpoint needs its architecture, as in --model FILE.py:factory."
        )
    with plugins.user_code("model"):
        module = copy.deepcopy(model) if isinstance(model, nn.Module) else model()
        scores = []
        for source in sources:
            checkpoints.load_into(module, checkpoints.read_state(source))
            scores.append(score(module))
    return np.array(scores)


def _result(
    scores: np.ndarray,
    member: np.ndarray,
    stated: ClaimSettings,
    words: str,
    out: Place | None,
    **context: Any,
) -> Result:
    missing = np.isnan(scores)
    findings = [f"{missing.sum()} scores were NaN. They were kept, and rank lowest."] * bool(
        missing.any()
    )
    found = one_model.judge(
        np.where(missing, -np.inf, scores)[None],
        member[None],
        stated,
        [words],
        adjacency="add-remove",
        threat_model="final-model",
        findings=findings,
        versions=provenance.versions("torch"),
        **context,
    )
    return published(found, out)
