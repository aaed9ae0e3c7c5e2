"""`run`, `init` and `report`."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dpaudit.api.results import AccountantResult, Place, Result, Sweep, present
from dpaudit.core.errors import AuditError
from dpaudit.core.settings import flatten
from dpaudit.game import evidence, verdict
from dpaudit.game import folder as folders
from dpaudit.game.result import Outcome
from dpaudit.recipes import loading, template
from dpaudit.reports import page, wording
from dpaudit.tasks.settings import Supplied


def run(
    recipe: loading.Source = None,
    settings: Mapping[str, Any] | None = None,
    *,
    model: Any = None,
    data: Any = None,
    loss: Callable[..., Any] | None = None,
    adversary: Any = None,
    out: Place | None = None,
    workers: int | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    progress: bool = True,
) -> Result | Sweep:
    """Train models with and without a canary, attack the final ones, and write a report.

    Args:
        recipe: A TOML file, or its content as a dict. The default is the built-in audit.
        settings: Dotted keys that override the recipe's, such as `{"mechanism.epsilon": 4}`.
        model: An `nn.Module`. Every run starts from a copy of its present parameters.
        data: `(inputs, targets)` as arrays or tensors, or a `Dataset` of such pairs.
        loss: `loss(outputs, targets)`, in place of cross-entropy.
        adversary: A gradient [P], a sequence of them [insertions, P], or a function of a `Setup`
            that returns either of those or a `Strategy`.
        out: The audit's folder, by default a new one under `dpaudit-out/`. If it holds this audit
            already, only the missing models are trained.
        workers: How many processes train. It never changes a score.
        device: "cpu", "cuda" or "cuda:N". A GPU draws other noise, so its scores differ.
        scheduler: The address of a Dask scheduler, whose workers then do the training.
        progress: Whether to show a progress bar on standard error.

    Raises:
        AuditError: For bad input. The message names the setting.
    """
    if workers is not None and workers < 1:
        raise AuditError(f"workers: should be at least 1 (got {workers}).")
    supplied = Supplied(model, data, loss, adversary)
    grid = loading.load(recipe, {**(settings or {}), **supplied.markers})

    from dpaudit.game import audit  # After the recipe is known to be good: this imports torch.
    from dpaudit.game.execution import Execution

    execution = Execution(workers, progress, str(device), scheduler)
    with audit.conduct(grid, supplied, Path(out) if out else None, execution) as finished:
        stored, points, folder = finished
        return present(stored, points, page.write(stored, points, folder))


def init(name: str = "default") -> str:
    """A commented recipe to start from, for the mechanism or the adversary called `name`."""
    return template.starter(name)


def report(*audits: Place, out: Place | None = None) -> Result | Sweep | AccountantResult:
    """Rebuild one report from the folders of stored audits, without training.

    One audit's report is rebuilt in its folder, unless `out` names another. Several audits get
    one verdict, which pays for their number.
    """
    places = list({Path(audit).resolve(): Path(audit) for audit in audits}.values())
    if not places:
        raise AuditError("report: name at least one audit's folder.")
    if len(places) == 1 and out is None and (search := evidence.load_search(places[0])):
        return AccountantResult.reported(search, places[0])
    loaded = [evidence.load(place) for place in places]
    stored, points = loaded[0]
    if len(places) > 1:
        names = [
            f"{place.resolve().name} {wording.label(point.outcome.swept)}".strip()
            for place, (_, some) in zip(places, loaded, strict=True)
            for point in some
        ]
        points = _labelled([point for _, some in loaded for point in some], names)
        level = min(result.false_alarm for result, _ in loaded)
        stored = verdict.collect([point.outcome for point in points], level, None)
    if len(places) == 1 and (out is None or Path(out).resolve() == places[0].resolve()):
        return present(stored, points, page.write(stored, points, places[0]))
    identity = {"command": "report"}  # A report holds no work, so another may replace it.
    folder = Path(out) if out else folders.DEFAULT_PARENT / "report"
    with folders.claimed(folder, identity):
        return present(stored, points, page.write(stored, points, folder))


def _labelled(points: list[evidence.Evidence], names: list[str]) -> list[evidence.Evidence]:
    """The points, labelled by the settings in which their recipes differ, or if many, by name."""
    recipes = [dict(flatten(point.outcome.recipe or {})) for point in points]
    shared = [key for key in recipes[0] if key != "false_alarm" and all(key in r for r in recipes)]
    varied = [key for key in shared if len({repr(recipe[key]) for recipe in recipes}) > 1]
    labels = [{key: recipe[key] for key in varied} for recipe in recipes]
    if len(varied) > 3:
        labels = [{"case": name} for name in names]
    if len(set(map(repr, labels))) < len(labels):
        labels = [{"audit": f"#{number}", **label} for number, label in enumerate(labels, 1)]
    return [
        dataclasses.replace(point, outcome=Outcome.like(point.outcome, swept=label))
        for point, label in zip(points, labels, strict=True)
    ]
