"""`test_accountant`: search for a setting at which an accountant's epsilon is too low."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import loky

from dpaudit.api.results import AccountantResult, Place
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.estimators.ranks import Ranking
from dpaudit.game import folder as folders
from dpaudit.game import provenance
from dpaudit.game.result import Search
from dpaudit.game.sandbox import Sandbox
from dpaudit.game.stated import ClaimSettings
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.refutation import adapters, cases, search

_THREAT_MODELS = ("transcript", "final-model")


def test_accountant(
    accountant: str | Callable[..., float],
    recipe: loading.Source = None,
    settings: Mapping[str, Any] | None = None,
    *,
    threat_model: str | None = None,
    noise_multiplier: Sequence[float] | None = None,
    sample_rate: Sequence[float] | None = None,
    steps: Sequence[int] | None = None,
    delta: Sequence[float] | None = None,
    false_alarm: float = 0.001,
    timeout: float = 15.0,
    out: Place | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> AccountantResult:
    """Try to refute an accountant.

    Args:
        accountant: `epsilon(noise_multiplier, sample_rate, steps, delta)` or `epsilon(event,
            delta)`, as a function, as `"file.py:function"`, or by a built-in name such as
            `"opacus:prv"`. It runs in other processes.
        recipe, settings: As for `run`. The settings tested are the sweep's points, or without a
            sweep the recipe at three levels of noise. With no recipe they are a grid of Poisson
            sampling, whose axes the lists `noise_multiplier` to `delta` replace.
        threat_model: With a recipe, whom the accountant's guarantee is for. "transcript" tests
            its arithmetic against the worst case. "final-model" trains and attacks models, and is
            the only fair test of a hidden-state bound.
        false_alarm: The chance that the whole search refutes a right accountant.
        timeout: Seconds for one answer. A slower one is a finding.
    """
    ClaimSettings.of(false_alarm=false_alarm)
    name = accountant if isinstance(accountant, str) else None
    axes = {
        "noise_multiplier": noise_multiplier,
        "sample_rate": sample_rate,
        "steps": steps,
        "delta": delta,
    }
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
        train = functools.partial(_scores, workers, progress)
        asked = cases.of_recipe(
            name, loading.load(recipe, settings), threat_model, false_alarm, train
        )
    label = name or getattr(accountant, "__name__", "the accountant")
    prepare = functools.partial(adapters.server, accountant, cases.only_poisson(asked))
    if out:  # A search is cheap to repeat, so a later one of the same accountant may replace it.
        folders.require_free(Path(out), identity := {"test-accountant": label})
    with Sandbox(prepare, workers or min(loky.cpu_count(), 4), timeout) as sandbox:
        answers, findings = search.ask(sandbox, asked, progress)
    refuted = [answer for answer in answers if answer.refuted]
    tested = sum(
        answer.epsilon_claimed is not None and answer.epsilon_lower > 0 for answer in answers
    )
    found = Search(
        verdict="violated" if refuted else "consistent" if tested else "inconclusive",
        accountant=label,
        threat_model=threat_model or "transcript",
        false_alarm=false_alarm,
        counterexample=max(
            refuted, key=lambda a: a.epsilon_lower - (a.epsilon_claimed or 0), default=None
        ),
        answers=answers,
        findings=findings,
        versions=provenance.versions(),
    )
    if not out:
        return AccountantResult.like(found)
    with folders.claimed(Path(out), identity):
        folders.write(Path(out, "result.json"), found.to_json() + "\n")
        return AccountantResult.reported(found, Path(out))


test_accountant.__test__ = False  # type: ignore[attr-defined]  # Pytest must not collect it.


def _scores(workers: int | None, progress: bool, experiment: Experiment) -> Ranking:
    from dpaudit.game import audit
    from dpaudit.game.execution import Execution

    return audit.final_scores(experiment, Execution(workers, progress))
