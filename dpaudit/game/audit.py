"""One audit, or a sweep of them, from recipe to stored evidence."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.samples import sample_of
from dpaudit.game import evidence, provenance, sources, verdict, workers
from dpaudit.game import folder as folders
from dpaudit.game.blocks import Job
from dpaudit.game.evidence import Evidence
from dpaudit.game.progress import progress
from dpaudit.game.result import Accuracy, Collection, Outcome, Stop
from dpaudit.game.study import Study
from dpaudit.tasks.task import Supplied

_ASSUMPTIONS = [
    "Each run is trained independently, and a fair coin decides whether it has the canary.",
    "The adversary knows the starting parameters, the other records and their batches, which all "
    "runs share.",
]
_OBSERVERS = {
    "final-model": "The attack sees only the final parameters.",
    "known-directions": "The attack sees the final parameters and, afterwards, every step's random "
    "directions. That is more than the final model reveals.",
    "transcript": "The attack sees the noisy sum of every step. This is another threat model than "
    "the final model's: it is the one that composition accountants assume.",
}
_ADJACENCY = {
    "add-remove": "Neighbouring data sets differ by the canary's presence. Its absence leaves a "
    "zero in its place, so the divisor of the batch never changes.",
    "replace-one": "Neighbouring data sets differ by replacing the canary with its opposite.",
}


@dataclass(frozen=True)
class Execution:
    """How to do the work. None of it affects a score."""

    workers: int | None = None
    progress: bool = True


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
    identity = {"sweep": [recipe.as_dict() for recipe in settled]}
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
    claim, job = study.claim(), Job.of(study)
    identity = {
        "recipe": study.recipe.as_dict(),
        "fingerprint": job.fingerprint(getattr(study.recipe.mechanism.event(study), "digest", "")),
    }
    folder = out or folders.default_for(study.recipe.mechanism.name, identity)
    versions = provenance.versions("torch", "dp-accounting")
    with folders.claimed(
        folder, identity, block_size=job.block_size, versions=versions
    ) as manifest:
        job = dataclasses.replace(job, block_size=manifest["block_size"])
        evidence.save_recipe(folder, study.recipe.as_dict(), manifest["versions"])
        runs = _train(job, folder, execution, label)
        context = {"command": command, "swept": swept or {}, "versions": manifest["versions"]}
        found = _assess(study, job, claim, runs, context)
        found.save(folder)
        yield found, folder


def final_scores(study: Study, execution: Execution) -> Ranking:
    """Train and attack, keeping nothing but each run's first score."""
    job = Job.of(study)
    if job.strategy.copies > 1:
        raise AuditError("adversary.copies: this needs worlds that differ by one record.")
    runs = _train(job, None, execution, "Training")
    scores, member = np.nan_to_num(runs["scores"][:, -1, 0], nan=-np.inf), runs["member"][:, 0]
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
    size = 12 * job.numbers_per_run * job.block_size
    with (
        progress(label, done, job.models, execution.progress) as advance,
        contextlib.closing(workers.run(job, missing, execution.workers, size)) as finished,
    ):
        for index, block in finished:
            if folder:
                folders.save_block(folder, f"{index:06d}", block)
            blocks[index] = block
            advance(job.runs_in(index))
    return {key: np.concatenate([blocks[i][key] for i in range(job.blocks)]) for key in blocks[0]}


def _assess(
    study: Study,
    job: Job,
    claim: verdict.Claim,
    runs: dict[str, np.ndarray],
    context: dict[str, Any],
) -> Evidence:
    recipe, member = study.recipe, runs["member"]
    if member[:, 0].all() or not member[:, 0].any():
        raise AuditError(f"models: all {len(member)} coins fell the same way. Train more models.")
    # A diverged run stays in the audit: dropping it could depend on its membership.
    scores = np.where(np.isnan(runs["scores"]), -np.inf, runs["scores"])
    findings = []
    if diverged := int((~runs["finite"] | np.isnan(runs["scores"][:, -1]).any(1)).sum()):
        findings.append(
            f"{diverged} of {len(member)} models ended with a parameter or score that is not "
            "finite. They were kept, and a NaN score ranks lowest."
        )
    samples = [sample_of(scores[:, i], member, job.strategy.copies) for i in range(len(job.stops))]
    uppers = [study.upper(steps) for steps in job.stops]
    trajectory = [
        Stop(steps=steps, **dict(verdict.lower_bounds(r, recipe.general)), **dict(upper))
        for steps, r, upper in zip(job.stops, samples, uppers, strict=True)
    ]
    outcome = verdict.judge(
        samples[-1],
        recipe.general,
        claim,
        uppers[-1],
        adjacency=recipe.mechanism.adjacency,
        threat_model=study.threat_model,
        assumptions=[
            job.strategy.description,
            _OBSERVERS[study.threat_model],
            *_ASSUMPTIONS,
            *recipe.mechanism.assumptions(study),
            _ADJACENCY[recipe.mechanism.adjacency],
        ],
        warnings=job.problem.warnings,
        findings=findings,
        accuracy=_accuracy(job, runs["accuracy"], member[:, 0]),
        trajectory=trajectory,
        recipe=recipe.as_dict(),
        **context,
    )
    return Evidence.of(outcome, scores[:, -1], member, samples[-1].tested(claim.curve))


def _accuracy(job: Job, accuracy: np.ndarray, member: np.ndarray) -> Accuracy | None:
    if job.problem.test is None or np.isnan(accuracy).any():
        return None
    return Accuracy(
        mean=accuracy.mean(),
        deviation=accuracy.std(),
        members=accuracy[member].mean(),
        non_members=accuracy[~member].mean(),
        held_out=job.problem.held_out,
        majority=int(job.problem.test.targets.bincount().max()) / len(job.problem.test),
    )
