"""One audit, or a sweep of them, from recipe to stored evidence."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.estimators import looks
from dpaudit.estimators.ranks import Ranking
from dpaudit.game import assessment, evidence, provenance, sources, verdict
from dpaudit.game import folder as folders
from dpaudit.game.blocks import Job
from dpaudit.game.evidence import Evidence
from dpaudit.game.execution import Execution
from dpaudit.game.progress import progress
from dpaudit.game.recipe import Recipe
from dpaudit.game.result import Collection, Outcome
from dpaudit.game.study import Study
from dpaudit.tasks.task import Supplied

Finished = tuple[Outcome | Collection, list[Evidence], Path]


@contextlib.contextmanager
def conduct(
    grid: sources.Grid, supplied: Supplied, out: Path | None, execution: Execution
) -> Iterator[Finished]:
    """Run or resume the grid's audits. The folder stays locked while the caller adds to it."""
    if not grid.is_sweep:
        study = Study.of(grid.recipes[0], supplied).checked()
        with _point(study, out, execution, provenance.command(grid.values)) as (found, folder):
            yield found.outcome, [found], folder
        return
    # Settling every point first refuses a bad one before any training.
    settled = [Study.of(recipe, supplied).checked().recipe for recipe in grid.recipes]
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
            place, study = evidence.point_folder(folder, index), Study.of(recipe, supplied)
            with _point(study, place, execution, command, label, swept) as (found, _):
                points.append(found)
        collection = verdict.collect([p.outcome for p in points], level, provenance.command(values))
        folders.write(folder / "result.json", collection.to_json() + "\n")
        yield collection, points, folder


@contextlib.contextmanager
def _point(
    study: Study,
    out: Path | None,
    execution: Execution,
    command: str,
    label: str = "Training",
    swept: dict[str, Any] | None = None,
) -> Iterator[tuple[Evidence, Path]]:
    claim, job, general = study.claim(), Job.of(study), study.recipe.general
    identity = {
        "recipe": _identity(study.recipe),
        "fingerprint": job.fingerprint(getattr(study.recipe.mechanism.event(study), "digest", "")),
    }
    folder = out or folders.default_for(study.recipe.mechanism.name, identity)
    versions = provenance.versions("torch", "dp-accounting")
    extras = {"block_size": execution.block_size(job), "versions": versions}
    with folders.claimed(folder, identity, **extras) as manifest:
        job = dataclasses.replace(job, block_size=manifest["block_size"])
        evidence.save_recipe(folder, study.recipe.as_dict(), manifest["versions"])
        if not general.anytime:
            runs, share = _train(job, folder, execution, label), 1.0
        for models, share in looks.looks(general.models if general.anytime else 0):
            # Whole blocks only, so that a longer audit finds the same ones.
            grown = dataclasses.replace(job, models=models + -models % job.block_size)
            runs = {k: v[:models] for k, v in _train(grown, folder, execution, label).items()}
            if assessment.settled(study, job, claim, runs, share):
                break
        context = {"command": command, "swept": swept or {}, "versions": manifest["versions"]}
        found = assessment.assess(study, job, claim, runs, context, share)
        found.save(folder)
        yield found, folder


def _identity(recipe: Recipe) -> dict[str, Any]:
    """The settings that make two audits the same. An anytime audit may grow."""
    free = ("models", "precision") if recipe.general.anytime else ()
    return {key: value for key, value in recipe.as_dict().items() if key not in free}


def final_scores(study: Study, execution: Execution) -> Ranking:
    """Train and attack, keeping nothing but each run's first score."""
    job = Job.of(study)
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
