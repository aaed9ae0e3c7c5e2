"""The test of an accountant, from its cases to a stored result."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import loky

from dpaudit.core.errors import AuditError, suggestion
from dpaudit.estimators.ranks import Ranking
from dpaudit.execution.options import Execution
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.refutation import adapters, cases, search
from dpaudit.results import folder as folders
from dpaudit.results import provenance
from dpaudit.results.audit import Audit
from dpaudit.results.schema import Answer, Search
from dpaudit.results.store import Place, Store
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence
from dpaudit.verdicts.judge import decide

_THREAT_MODELS = ("transcript", "final-model")


def conduct(
    accountant: str | Callable[..., float],
    recipe: loading.Source,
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
    evidence = _evidence(answers, threat_model or "transcript")
    ruling = decide(evidence)
    result = Search(
        kind="test-accountant",
        verdict=ruling.verdict,
        cause=ruling.cause,
        accountant=label,
        threat_model=evidence.threat_model,
        false_alarm=false_alarm,
        counterexample=max((a for a in answers if a.refuted), key=_shortfall, default=None),
        answers=answers,
        findings=findings,
        versions=provenance.versions(),
    )
    with Store.claimed(out, identity) as store:
        return store.save(Audit(result))


def _shortfall(answer: Answer) -> float:
    return answer.epsilon_lower - (answer.epsilon_claimed or 0)


def _evidence(answers: list[Answer], threat_model: str) -> Evidence:
    """A setting is settled if one of the deltas asked there could be tested."""
    settled: dict[str, bool] = {}
    for answer in answers:
        event = repr([value for key, value in answer.setting.items() if key != "delta"])
        settled[event] = settled.get(event, False) or bool(answer.tested)
    powerless, count = None, f"{sum(settled.values())} of its {len(settled)} settings"
    if threat_model == "final-model" and not all(settled.values()):
        powerless = (
            f"The training had 80% power against half the noise at only {count}. It needs more "
            "models, a stronger adversary or less noise."
        )
    elif 2 * sum(settled.values()) <= len(settled) or not any(a.epsilon_lower for a in answers):
        powerless = f"The accountant gave a finite answer at {count}, and too few could be tested."
    refuted = any(answer.refuted for answer in answers)
    return Evidence([], threat_model, counterexample=refuted, powerless=powerless)
