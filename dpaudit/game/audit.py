"""One audit, or a sweep of them, from recipe to stored result."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpaudit.core import imports
from dpaudit.core.errors import AuditError
from dpaudit.estimators import alpha_spending
from dpaudit.estimators.ranks import Ranking
from dpaudit.execution.options import Execution
from dpaudit.execution.progress import waiting
from dpaudit.execution.resume import Arrays, Runner, Stale
from dpaudit.game import assessment, plugin_trial, training
from dpaudit.game.blocks import Job
from dpaudit.mechanisms.plugin import Plugin
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.recipes.recipe import Recipe
from dpaudit.results import folder as folders
from dpaudit.results import provenance, redaction
from dpaudit.results.audit import Audit
from dpaudit.results.provenance import Provenance
from dpaudit.results.store import Place, Store
from dpaudit.tasks.settings import Supplied
from dpaudit.verdicts.claim import Claim
from dpaudit.verdicts.evidence import nan_lowest
from dpaudit.verdicts.judge import Policy, judge, judge_together

_FOR_FIGURES = "matplotlib.figure", "matplotlib.backends.backend_pdf", "fontTools.subset"


@dataclass(frozen=True)
class _Place:
    """The folder `out`, or else a default one."""

    out: Place | None
    passed_over: int = 0
    """The number of default folders that were found to hold audits of other code."""

    def folder(self, name: str, identity: folders.Identity) -> Place:
        variant = {"variant": self.passed_over} if self.passed_over else {}
        return self.out or folders.default_for(name, {**identity, **variant})


def run(
    grid: loading.Grid,
    supplied: Supplied,
    out: Place | None,
    execution: Execution,
    policy: Policy,
) -> Audit:
    """Run or resume the grid's audits in the folder `out`, or else in their default one."""
    training.require_device(execution)
    place = _Place(out)
    while True:
        try:
            if grid.is_sweep:
                return _sweep(grid, supplied, place, execution, policy)
            experiment = Experiment.of(grid.recipes[0], supplied).checked()
            command = provenance.command(grid.values, policy.options)
            return _point(experiment, place, execution, policy, command, {}, "Training")
        except folders.Taken:  # A sweep's points know more of the user's code than it does.
            if out or not grid.is_sweep:
                raise
        except Stale:
            if out:
                raise AuditError(
                    f"--out: {out} holds a different audit (its data, loss, model, mechanism or "
                    "adversary differ: a stored block does not repeat). Choose another folder."
                ) from None
        place = _Place(None, place.passed_over + 1)


def _sweep(
    grid: loading.Grid,
    supplied: Supplied,
    place: _Place,
    execution: Execution,
    policy: Policy,
) -> Audit:
    # Calibrating every point first refuses a bad one before any training.
    recipes = [Experiment.of(recipe, supplied).checked().recipe for recipe in grid.recipes]
    identity = {"sweep": [_identity(recipe) for recipe in recipes]}
    false_alarm = recipes[0].general.false_alarm
    corrected = {"false_alarm": false_alarm / len(recipes)}
    with Store.claimed(place.folder("sweep", identity), identity) as store:
        store.save_recipe(grid.as_dict(), provenance.versions("torch", "dp-accounting"))
        points = []
        for index, (swept, recipe) in enumerate(zip(grid.swept, recipes, strict=True)):
            general = recipe.general.model_copy(update=corrected)
            experiment = Experiment.of(dataclasses.replace(recipe, general=general), supplied)
            command = provenance.command(grid.values_at(swept) | corrected, policy.options)
            label = f"Point {index + 1} of {len(recipes)}: training"
            folder = _Place(store.point_folder(index))
            points += _point(experiment, folder, execution, policy, command, swept, label).points
        command = provenance.command(grid.as_dict(), policy.options)
        return store.save(judge_together(points, false_alarm, "run", command))


def _point(
    experiment: Experiment,
    place: _Place,
    execution: Execution,
    policy: Policy,
    command: str,
    swept: dict[str, Any],
    label: str,
) -> Audit:
    # The user's code could import the same modules, and meet them half made.
    ahead = imports.meanwhile(*() if experiment.has_own_code else _FOR_FIGURES)
    with waiting("Preparing the model and the adversary", execution.progress), ahead:
        recipe, claim, job = experiment.recipe, experiment.claim(), Job.of(experiment)
        digest = _digest(experiment, job)
        job, execution = training.placed(job, execution)
    fingerprint, data = job.fingerprint(digest), job.data_digest(digest)
    identity = {"recipe": _identity(recipe), "fingerprint": fingerprint}
    extras = {
        "data": data,
        "block_size": training.block_size(job, execution),
        "versions": provenance.versions("torch", "dp-accounting"),
    }
    folder = place.folder(job.mechanism.short_name, identity)
    if stored := _rounded_otherwise(Path(folder), data, experiment):
        identity["fingerprint"] = stored
    with Store.claimed(folder, identity, extras) as store:
        job = dataclasses.replace(job, block_size=store.manifest["block_size"])
        if recipe.general.anytime:  # Whole blocks only, so that a longer audit finds the same ones.
            job = dataclasses.replace(job, models=job.models + -job.models % job.block_size)
        hashes = provenance.hashes(*experiment.own_code) | provenance.own_hash()
        versions = store.manifest["versions"]
        stated = map(redaction.settings, (recipe.as_dict(), swept))
        origin = Provenance("recipe", command, versions, hashes, *stated)
        store.save_recipe(recipe.as_dict(), origin.versions)
        with training.executor(job, execution) as executor:
            is_foreign = identity["fingerprint"] != fingerprint
            runner = Runner(
                executor, store, execution.progress, experiment.has_own_code, is_foreign
            )
            runs, weight = _train(experiment, job, claim, runner, label)
        evidence = assessment.evidence(experiment, job, runs, weight)
        return store.save(Audit.of(judge(evidence, claim, recipe.general, origin, policy)))


def _rounded_otherwise(folder: Path, data: str, experiment: Experiment) -> str | None:
    """The stored fingerprint, if only rounding may set it apart. A stored block will tell."""
    stored = folders.stored_manifest(folder)
    if stored.get("data") is None:  # Without a digest of the data, only a block can tell.
        may_be_ours = Store(folder).load_block(training.BlockCall(0, 0, 0).name) is not None
    else:
        may_be_ours = stored["data"] == data and not experiment.has_own_code
    return stored.get("identity", {}).get("fingerprint") if may_be_ours else None


def _train(
    experiment: Experiment, job: Job, claim: Claim | None, runner: Runner, label: str
) -> tuple[Arrays, float]:
    """The runs, and the part of each significance level that their analysis may spend."""
    general = experiment.recipe.general
    if not general.anytime:
        return training.train(job, general.models, runner, label), 1.0
    for models, weight in alpha_spending.interim_analyses(general.models):
        runs = training.train(job, models, runner, label)
        if assessment.can_stop(general, job, claim, runs, weight):
            break
    return runs, weight


def _digest(experiment: Experiment, job: Job) -> str:
    """What tells the mechanism apart, beyond its settings: a user's code, or a strategy matrix."""
    if isinstance(job.mechanism, Plugin):
        return plugin_trial.digest(job, job.mechanism)
    return getattr(job.mechanism.event(experiment).releases, "digest", "")


def _identity(recipe: Recipe) -> dict[str, Any]:
    """The settings that make two audits the same. An anytime audit may grow."""
    free = ["upper_bounds", *["models", "precision"] * recipe.general.anytime]
    values = provenance.identity(recipe.as_dict())
    return {key: value for key, value in values.items() if key not in free}


def final_scores(experiment: Experiment, execution: Execution) -> Ranking:
    """Train and attack, keeping nothing but each run's first score."""
    job, execution = training.placed(Job.of(experiment), execution)
    if job.strategy.copies > 1:
        raise AuditError("adversary.copies: this needs worlds that differ by one record.")
    _digest(experiment, job)  # It refuses a user's mechanism whose runs are not independent.
    with training.executor(job, execution) as executor:
        runs = training.train(job, job.models, Runner(executor, Store(), execution.progress))
    scores, member = nan_lowest(runs["scores"])[:, -1, 0], runs["member"][:, 0]
    return Ranking.of(scores[member], scores[~member])
