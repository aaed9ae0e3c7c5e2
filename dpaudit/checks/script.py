"""The check of an unchanged Opacus script, against the claim of its own privacy engine."""

import sys
from dataclasses import dataclass

import numpy as np

from dpaudit.checks import diagnosis
from dpaudit.core.events import GaussianEvent
from dpaudit.estimators import apparent_noise
from dpaudit.estimators.samples import sample_of
from dpaudit.execution.resume import Arrays, Call, Runner
from dpaudit.results.schema import Inspection
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence, Premise, nan_lowest
from dpaudit.verdicts.tests import AttackTest

_MOST_CANARIES, _GRADIENT_NUMBERS = 2000, 50_000_000
_RUNS = (8, 12, 16, 24, 32)
_REMEDY = 'It needs more --runs, or the gauge: dpaudit.plant(..., "gauge").'
_CANNOT_SEE = (
    "This mode plants gradients just ahead of Opacus's clipping. It cannot see faults before that "
    "point (preprocessing, repeated records, layers that mix a batch, wrong per-record gradients), "
    "the real sampler, or anything that the script releases besides its final weights."
)


@dataclass(frozen=True)
class ScriptCall(Call):
    """One run of the script, with a canary on each of the weights `coordinates`."""

    index: int
    coordinates: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return f"script-{self.index:06d}"


def evidence(
    runner: Runner, claimed: ClaimSettings, runs: int | None
) -> tuple[Evidence, ClaimSettings]:
    """The evidence, and the claim: that of `claimed` if it has one, and else the engine's."""
    (first,) = _results(runner, [ScriptCall(0)], "Reading the claim")
    size, rate = int(first["parameters"]), float(first["history"][:, 1].max())
    # The canaries of one step must fit in memory beside the batch's own gradients.
    count = min(
        _MOST_CANARIES,
        max(size // 4, min(size, 2)),
        max(64, int(_GRADIENT_NUMBERS / (size * rate))),
    )
    runs = runs or _enough_runs(_claimed(claimed, [first]), _summary([first]), count)
    coordinates = tuple(first["quietest"][:count].tolist())
    results = _results(
        runner,
        [ScriptCall(i + 1, coordinates) for i in range(runs)],
        "Running the script",
    )

    event, claimed = _summary(results), _claimed(claimed, results)
    noise, rate, steps = event.noise_multiplier, event.sample_rate, event.steps
    scores = nan_lowest(np.array([result["scores"] for result in results]))
    member = np.array([result["member"] for result in results])
    apparent = apparent_noise.of_canaries(scores, member, event.unit_shift)
    design = (claimed.event or claimed.run_with(rate, steps)).linear_shift
    cause = _cause(first, apparent.value if apparent else None, claimed)
    found = Evidence(
        [AttackTest(sample_of(scores, member), scores, member, design, cause=cause)],
        "final-model",
        "add-remove",
        assumptions=[
            f"The privacy engine reported noise multiplier {noise:.6g}, clip norm "
            f"{float(first['clip']):.6g}, sampling rate {rate:.6g} and {steps} steps.",
            f"Each run has {count} gradient canaries, on the weights that the data moved least in "
            "a separate run. Each is a member by its own fair coin, and the bounds allow any "
            "dependence within a run.",
            "The score is how far a canary's weight moved from its start.",
        ],
        warnings=_warnings(results),
        findings=_findings(first, results, scores),
        upper=claimed.upper,
        premises=[_sampling(bool(first["poisson"]), rate)],
        if_too_small=_REMEDY,
        if_too_weak=_REMEDY,
        noise=apparent,
    )
    return found, claimed


def _summary(results: list[Arrays]) -> GaussianEvent:
    """The least private of all that the engines' accountants recorded."""
    histories = [result["history"] for result in results]
    return GaussianEvent(
        float(min(history[:, 0].min() for history in histories)),
        int(max(history[:, 2].sum() for history in histories)),
        float(min(1.0, max(history[:, 1].max() for history in histories))),
    )


def _claimed(claimed: ClaimSettings, results: list[Arrays]) -> ClaimSettings:
    if claimed.claim is not None:
        return claimed
    event = _summary(results)
    return ClaimSettings.of(
        **claimed.model_dump()
        | {k: getattr(event, k) for k in ("noise_multiplier", "sample_rate", "steps")}
    )


def _enough_runs(claimed: ClaimSettings, event: GaussianEvent, count: int) -> int:
    """The fewest runs that would catch half the noise, with a margin for the data's own pull."""
    claim, shift = claimed.claim, event.linear_shift
    assert claim is not None
    for runs in _RUNS:
        coins = np.resize([True, False], (runs, count))
        needed = sample_of(np.zeros(coins.shape), coins).detectable_separation(
            claim.curve, claimed.false_alarm
        )
        if needed <= shift / 0.55:
            return runs
    return _RUNS[-1]


def _results(runner: Runner, calls: list[ScriptCall], label: str) -> list[Arrays]:
    if sys.platform == "linux":
        return runner.run(calls, label)
    results = []
    for call in calls:  # Without a fork, only a new process gives the script a clean start.
        results += runner.run([call], f"{label} ({call.index})")
        runner.executor.restart()
    return results


def _cause(first: Arrays, apparent: float | None, claimed: ClaimSettings) -> str:
    if first["bypassed"]:
        return "The script steps the unwrapped optimizer, which neither clips nor adds noise."
    if first["steps"] > (accounted := int(first["history"][:, 2].sum())):
        return f"The script takes {first['steps']} steps, but its accountant saw {accounted}."
    words = diagnosis.of_noise(apparent, claimed.event, None, 0)
    return f"{words} In ghost mode, check also that the loss is the one that make_private returns."


def _sampling(poisson: bool, rate: float) -> Premise:
    seen = "Poisson" if poisson else "shuffled or fixed batches"
    return Premise(
        Inspection(name="sampling", claimed="Poisson", observed=seen, holds=poisson or rate == 1),
        "The script's batches come from a shuffle or a fixed order, but its accountant assumes "
        "Poisson sampling.",
    )


def _warnings(results: list[Arrays]) -> list[str]:
    warnings = [_CANNOT_SEE]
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
