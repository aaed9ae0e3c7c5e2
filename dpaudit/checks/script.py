"""The check of an unchanged Opacus script, against the claim of its own privacy engine."""

import sys
from typing import Any

import numpy as np

from dpaudit.checks import diagnosis
from dpaudit.checks.calls import Call, Runner
from dpaudit.core.events import GaussianEvent
from dpaudit.estimators.samples import sample_of
from dpaudit.game import verdict
from dpaudit.game.evidence import Evidence
from dpaudit.game.result import Outcome
from dpaudit.game.stated import ClaimSettings

_MOST_CANARIES, _GRADIENT_NUMBERS = 2000, 50_000_000
_RUNS = (8, 12, 16, 24, 32)
_CANNOT_SEE = (
    "This mode plants gradients just ahead of Opacus's clipping. It cannot see faults before that "
    "point (preprocessing, repeated records, layers that mix a batch, wrong per-record gradients), "
    "the real sampler, or anything that the script releases besides its final weights."
)

Arrays = dict[str, np.ndarray]


def conduct(runner: Runner, stated: ClaimSettings, runs: int | None, **context: Any) -> Evidence:
    """`stated` gives the levels, and a claim only if it is to replace the engine's."""
    (first,) = _results(runner, [Call("script", 0)], "Reading the claim")
    size, rate = int(first["parameters"]), float(first["history"][:, 1].max())
    # The canaries of one step must fit in memory beside the batch's own gradients.
    count = min(
        _MOST_CANARIES,
        max(size // 4, min(size, 2)),
        max(64, int(_GRADIENT_NUMBERS / (size * rate))),
    )
    runs = runs or _enough_runs(_claimed(stated, [first]), _summary([first]), count)
    coordinates = tuple(first["quietest"][:count].tolist())
    results = _results(
        runner,
        [Call("script", i + 1, coordinates=coordinates) for i in range(runs)],
        "Running the script",
    )

    event, stated = _summary(results), _claimed(stated, results)
    noise, rate, steps = event.noise_multiplier, event.sample_rate, event.steps
    claim = stated.claim
    assert claim is not None
    scores = np.array([result["scores"] for result in results])
    scores[np.isnan(scores)] = -np.inf
    member = np.array([result["member"] for result in results])
    outcome = verdict.judge(
        sample_of(scores, member),
        stated,
        claim,
        stated.upper,
        adjacency="add-remove",
        threat_model="final-model",
        assumptions=[
            f"The privacy engine reported noise multiplier {noise:.6g}, clip norm "
            f"{float(first['clip']):.6g}, sampling rate {rate:.6g} and {steps} steps.",
            f"Each run has {count} gradient canaries, on the weights that the data moved least in "
            "a separate run. Each is a member by its own fair coin, and the bounds allow any "
            "dependence within a run.",
            "The score is how far a canary's weight moved from its start.",
        ],
        warnings=_warnings(first, results),
        findings=_findings(first, results, scores),
        apparent_noise_multiplier=diagnosis.apparent_noise(
            diagnosis.separation(scores, member), rate, steps
        ),
        **context,
    )
    if outcome.verdict == "violated":
        outcome = Outcome.like(outcome, cause=_cause(first, outcome, stated))
    return Evidence.of(outcome, scores, member, claim.curve)


def _summary(results: list[Arrays]) -> GaussianEvent:
    """The least private of all that the engines' accountants recorded."""
    histories = [result["history"] for result in results]
    return GaussianEvent(
        float(min(history[:, 0].min() for history in histories)),
        int(max(history[:, 2].sum() for history in histories)),
        float(min(1.0, max(history[:, 1].max() for history in histories))),
    )


def _claimed(stated: ClaimSettings, results: list[Arrays]) -> ClaimSettings:
    if stated.claim is not None:
        return stated
    event = _summary(results)
    return ClaimSettings.of(
        **dict(stated)
        | {k: getattr(event, k) for k in ("noise_multiplier", "sample_rate", "steps")}
    )


def _enough_runs(stated: ClaimSettings, event: GaussianEvent, count: int) -> int:
    """The fewest that would catch half the noise, with a margin for the data's own pull."""
    claim, shift = stated.claim, event.sample_rate * event.unamplified_mu
    assert claim is not None
    for runs in _RUNS:
        coins = np.resize([True, False], (runs, count))
        needed = sample_of(np.zeros(coins.shape), coins).detectable_separation(
            claim.curve, stated.false_alarm
        )
        if needed <= shift / 0.55:
            return runs
    return _RUNS[-1]


def _results(runner: Runner, calls: list[Call], label: str) -> list[Arrays]:
    if sys.platform == "linux":
        return runner(calls, label)
    results = []
    for call in calls:  # Without a fork, only a new process gives the script a clean start.
        results += runner([call], f"{label} ({call.index})")
        runner.sandbox.restart()
    return results


def _cause(first: Arrays, outcome: Outcome, stated: ClaimSettings) -> str:
    if first["bypassed"]:
        return "The script steps the unwrapped optimizer, which neither clips nor adds noise."
    if first["steps"] > (accounted := int(first["history"][:, 2].sum())):
        return f"The script takes {first['steps']} steps, but its accountant saw {accounted}."
    words = diagnosis.of_noise(outcome.apparent_noise_multiplier, stated.event, None, 0)
    return f"{words} In ghost mode, check also that the loss is the one that make_private returns."


def _warnings(first: Arrays, results: list[Arrays]) -> list[str]:
    warnings = [_CANNOT_SEE]
    if not first["poisson"]:
        warnings.append(
            "The script's batches come from a shuffle or a fixed order, but its accountant assumes "
            "Poisson sampling. The canaries were sampled as the accountant assumes, so the "
            "verdict does not cover this."
        )
    if len({tuple(row) for result in results for row in result["history"][:, :2]}) > 1:
        warnings.append(
            "The noise or the rate varied. The claim tested takes the least private of each."
        )
    return warnings


def _findings(first: Arrays, results: list[Arrays], scores: np.ndarray) -> list[str]:
    findings = []
    if str(first["seed"]) == str(results[0]["seed"]) != "":
        findings.append(
            "The script fixes its seed, so every run of it draws the same noise, and whoever knows "
            "the seed can subtract it. The audit gave each run fresh noise."
        )
    if first["buffers_changed"]:
        findings.append(
            "Training changes the model's buffers, which get no noise and were not audited."
        )
    if not np.isfinite(scores).all():
        findings.append("Some weights were not finite. Those runs were kept.")
    return findings
