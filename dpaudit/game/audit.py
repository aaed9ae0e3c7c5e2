"""One audit, or a sweep of them, from recipe to stored evidence."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.estimators import alpha_spending
from dpaudit.estimators.ranks import Ranking
from dpaudit.game import assessment, evidence, provenance, verdict
from dpaudit.game import folder as folders
from dpaudit.game.blocks import Job
from dpaudit.game.evidence import Evidence
from dpaudit.game.execution import Execution
from dpaudit.game.progress import progress
from dpaudit.game.result import Collection, Outcome
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.recipes.recipe import Recipe
from dpaudit.tasks.settings import Supplied

Finished = tuple[Outcome | Collection, list[Evidence], Path]


@contextlib.contextmanager
def conduct(
    grid: loading.Grid, supplied: Supplied, out: Path | None, execution: Execution
) -> Iterator[Finished]:
    """Run or resume the grid's audits. The folder stays locked while the caller adds to it."""
    if not grid.is_sweep:
        experiment = Experiment.of(grid.recipes[0], supplied).checked()
        with _point(experiment, out, execution, provenance.command(grid.values)) as (found, folder):
            yield found.outcome, [found], folder
        return
    # Settling every point first refuses a bad one before any training.
    settled = [Experiment.of(recipe, supplied).checked().recipe for recipe in grid.recipes]
    values = grid.as_dict()
    identity = {"sweep": [_identity(recipe) for recipe in settled]}
    folder = out or folders.default_for("sweep", identity)
    with folders.claimed(folder, identity):
        evidence.save_recipe(folder, values, provenance.versions("torch", "dp-accounting"))
        level, points = settled[0].general.false_alarm, []
        for index, (swept, recipe) in enumerate(zip(grid.swept, settled, strict=True)):
            share = {"false_alarm": level / len(settled)}
            recipe = dataclasses.replace(recipe, general=recipe.general.model_copy(update=share))
            command = provenance.command(grid.values_at(swept) | share)
            label = f"Point {index + 1} of {len(settled)}: training"
            place, experiment = (
                evidence.point_folder(folder, index),
                Experiment.of(recipe, supplied),
            )
            with _point(experiment, place, execution, command, label, swept) as (found, _):
                points.append(found)
        collection = verdict.collect([p.outcome for p in points], level, provenance.command(values))
        folders.write(folder / "result.json", collection.to_json() + "\n")
        yield collection, points, folder


@contextlib.contextmanager
def _point(
    experiment: Experiment,
    out: Path | None,
    execution: Execution,
    command: str,
    label: str = "Training",
    swept: dict[str, Any] | None = None,
) -> Iterator[tuple[Evidence, Path]]:
    claim, job, general = experiment.claim(), Job.of(experiment), experiment.recipe.general
    identity = {
        "recipe": _identity(experiment.recipe),
        "fingerprint": job.fingerprint(
            getattr(experiment.recipe.mechanism.event(experiment), "digest", "")
        ),
    }
    folder = out or folders.default_for(experiment.recipe.mechanism.name, identity)
    versions = provenance.versions("torch", "dp-accounting")
    extras = {"block_size": execution.block_size(job), "versions": versions}
    with folders.claimed(folder, identity, **extras) as manifest:
        job = dataclasses.replace(job, block_size=manifest["block_size"])
        evidence.save_recipe(folder, experiment.recipe.as_dict(), manifest["versions"])
        if not general.anytime:
            runs, share = _train(job, folder, execution, label), 1.0
        for models, share in alpha_spending.interim_analyses(
            general.models if general.anytime else 0
        ):
            # Whole blocks only, so that a longer audit finds the same ones.
            grown = dataclasses.replace(job, models=models + -models % job.block_size)
            runs = {k: v[:models] for k, v in _train(grown, folder, execution, label).items()}
            if assessment.settled(experiment, job, claim, runs, share):
                break
        context = {"command": command, "swept": swept or {}, "versions": manifest["versions"]}
        found = assessment.assess(experiment, job, claim, runs, context, share)
        found.save(folder)
        yield found, folder


def _identity(recipe: Recipe) -> dict[str, Any]:
    """The settings that make two audits the same. An anytime audit may grow."""
    free = ("models", "precision") if recipe.general.anytime else ()
    return {key: value for key, value in recipe.as_dict().items() if key not in free}


def final_scores(experiment: Experiment, execution: Execution) -> Ranking:
    """Train and attack, keeping nothing but each run's first score."""
    job = Job.of(experiment)
    if job.strategy.copies > 1:
        raise AuditError("adversary.copies: this needs worlds that differ by one record.")
    runs = _train(job, None, execution, "Training")
    scores, member = assessment.ranked(runs)[:, -1, 0], runs["member"][:, 0]
    return Ranking.of(scores[member], scores[~member])


def _train(
    job: Job, folder: Path | None, execution: Execution, label: str
) -> dict[str, np.ndarray]:
    """Every run's record, in order: from the folder where it is there, else trained now."""
    blocks = {}
    for index in range(job.blocks):
        stored = folder and folders.load_block(folder, f"{index:06d}")
        if stored and np.shape(stored.get("scores", 0))[:2] == (job.runs_in(index), len(job.stops)):
            blocks[index] = stored
    missing = [index for index in range(job.blocks) if index not in blocks]
    done = sum(map(job.runs_in, blocks))
    with (
        progress(label, done, job.models, execution.progress) as advance,
        contextlib.closing(execution.train(job, missing)) as finished,
    ):
        for index, block in finished:
            if folder:
                folders.save_block(folder, f"{index:06d}", block)
            blocks[index] = block
            advance(job.runs_in(index))
    return {key: np.concatenate([blocks[i][key] for i in range(job.blocks)]) for key in blocks[0]}
