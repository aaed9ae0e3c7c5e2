"""The test of an accountant, from its cases to a stored result."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import loky

from dpaudit.accountant_tests import adapters, cases, search
from dpaudit.accountant_tests.lower_bounds import FromScores
from dpaudit.accountant_tests.training import CurveTest
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.estimators.ranks import Ranking
from dpaudit.execution.options import Execution
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.results import folder as folders
from dpaudit.results import provenance
from dpaudit.results.audit import Audit
from dpaudit.results.schema import AccountantTest, Answer
from dpaudit.results.store import Place, Store
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence
from dpaudit.verdicts.judge import decide

_THREAT_MODELS = ("transcript", "final-model")


def run(
    accountant: str | Callable[..., float],
    recipe: loading.RecipeSource,
    settings: Mapping[str, Any] | None,
    *,
    threat_model: str | None,
    axes: Mapping[str, Sequence[float] | None],
    false_alarm: float,
    timeout: float,
    out: Place | None,
    execution: Execution,
    train: Callable[[Experiment, Execution], Ranking],
) -> Audit:
    """Search for a counterexample. `train` gives the scores of an experiment's final models."""
    ClaimSettings.of(false_alarm=false_alarm)
    name = accountant if isinstance(accountant, str) else None
    if recipe is None and not settings and threat_model in (None, "transcript"):
        asked = cases.poisson(name, axes)
    elif any(axes.values()):
        raise AuditError(
            "With a recipe, its [sweep] gives the settings to test, and the flags do not."
        )
    elif threat_model not in _THREAT_MODELS:
        hint = suggestion(threat_model or "", _THREAT_MODELS)
        raise AuditError(
            f"--threat-model: say which observer the accountant's guarantee is for. {hint}"
        )
    else:
        grid = loading.load(recipe, settings)
        asked = cases.of_recipe(
            name, grid, threat_model, false_alarm, lambda experiment: train(experiment, execution)
        )
    label = name or getattr(accountant, "__name__", "the accountant")
    # A search is cheap to repeat, so a later one of the same accountant may replace it.
    identity = {"test-accountant": label}
    if out:
        folders.require_free(Path(out), identity)
    prepare = functools.partial(adapters.server, accountant, cases.only_poisson(asked))
    with execution.for_user_code(prepare, min(loky.cpu_count(), 4), timeout) as executor:
        answers, findings = search.ask(executor, asked, execution.progress)
    curves: list[CurveTest] = []
    if threat_model == "final-model":
        answers, curves = _with_curves(asked, answers)
    evidence = _evidence(answers, curves, threat_model or "transcript")
    needed = [curve.models_needed or math.inf for curve in curves]
    refuted = [a for a in answers if a.refuted] or [a for a in answers if a.refuted_jointly]
    ruling = decide(evidence)
    words = [accountant, *([] if recipe is None else [recipe])]
    options: dict[str, Any] = {key: [*values] for key, values in axes.items() if values}
    options |= {"set": provenance.overrides(settings or {}), "threat_model": threat_model}
    options |= {"false_alarm": false_alarm, "timeout": timeout}
    result = AccountantTest(
        kind="test-accountant",
        verdict=ruling.verdict,
        cause=ruling.cause,
        accountant=label,
        threat_model=evidence.threat_model,
        false_alarm=false_alarm,
        counterexample=max(refuted, key=_shortfall, default=None),
        models=sum(curve.models for curve in curves) or None,
        detectable_noise_ratio=min((curve.noise_ratio for curve in curves), default=None),
        models_needed=None if math.inf in needed else max(map(int, needed), default=None),
        answers=answers,
        findings=findings,
        command=provenance.call("test-accountant", words, options),
        date=provenance.today(),
        hashes=provenance.own_hash() if label == "dpaudit" else provenance.hashes(accountant),
        versions=provenance.versions(*([label.partition(":")[0]] * (label in adapters.BUILT_IN))),
    )
    with Store.claimed(out, identity) as store:
        return store.save(Audit(result))


def _shortfall(answer: Answer) -> float:
    return answer.epsilon_lower - (answer.epsilon_claimed or 0)


def _by_event(answers: Sequence[Answer]) -> list[list[Answer]]:
    groups: dict[str, list[Answer]] = {}
    for answer in answers:
        event = repr([value for key, value in answer.setting.items() if key != "delta"])
        groups.setdefault(event, []).append(answer)
    return list(groups.values())


def _with_curves(
    asked: Sequence[search.Case], answers: list[Answer]
) -> tuple[list[Answer], list[CurveTest]]:
    """Test each event's answers together, and mark them with what that shows."""
    marked, curves = [], []
    for group in _by_event(answers):
        scores = next(case for case in asked if case.setting == group[0].setting).lower_bound()
        assert isinstance(scores, FromScores)
        curves.append(curve := CurveTest.of(group, scores))
        marked += [
            Answer.like(a, tested=a.tested and curve.has_power, refuted_jointly=curve.refuted)
            for a in group
        ]
    return marked, curves


def _evidence(answers: list[Answer], curves: list[CurveTest], threat_model: str) -> Evidence:
    """Most of the answers must be finite, and training must have power at every setting."""
    finite = sum(
        math.isfinite(a.epsilon_claimed or 0) for a in answers if a.epsilon_claimed is not None
    )
    groups, powerless = _by_event(answers), None
    settled = sum(any(answer.tested for answer in group) for group in groups)
    if 2 * finite <= len(answers):
        powerless = (
            f"The accountant gave a finite answer at only {finite} of {len(answers)} settings."
        )
    elif curves and settled < len(groups):
        powerless = (
            f"The training had 80% power against half the noise at only {settled} of its "
            f"{len(groups)} settings. It needs more models, a stronger adversary or a tighter "
            "accountant."
        )
    elif not any(answer.epsilon_lower for answer in answers):
        powerless = "Our lower bound is 0 at every setting, so no answer could have been refuted."
    refuted = any(answer.refuted or answer.refuted_jointly for answer in answers)
    return Evidence([], threat_model, counterexample=refuted, powerless=powerless)
