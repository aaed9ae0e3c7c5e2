"""One report from stored audits, without training."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpaudit.core.errors import AuditError
from dpaudit.core.settings import flatten
from dpaudit.reports import wording
from dpaudit.reports.display import present
from dpaudit.results import folder as folders
from dpaudit.results import store
from dpaudit.results.audit import Audit, Point
from dpaudit.results.schema import Outcome, Search
from dpaudit.results.store import Place, Store
from dpaudit.verdicts.judge import judge_together


def rebuild(stored: Sequence[Place], out: Place | None) -> Any:
    """The audits in the folders `stored` as one result, with its report in place or in `out`."""
    places = {Path(folder).resolve(): Path(folder) for folder in stored}
    if not places:
        raise AuditError("report: name at least one audit's folder.")
    audits = {resolved: store.load(given) for resolved, given in places.items()}
    audit, *others = audits.values()
    if not others and (out is None or Path(out).resolve() in places):
        return present(audit)
    if others:
        audit = _joined(audits)
    identity = {"command": "report"}  # A report holds no work, so another may replace it.
    folder = Path(out or folders.DEFAULT_PARENT / "report")
    with Store.claimed(folder, identity):
        folders.remove_figures(folder)
        return present(dataclasses.replace(audit, folder=folder))


def _joined(audits: dict[Path, Audit]) -> Audit:
    """All the audits' points under one verdict, at the strictest of their false-alarm levels."""
    points, names = [], []
    for folder, audit in audits.items():
        if isinstance(audit.result, Search):
            raise AuditError(f"{audit.folder} holds the test of an accountant. Report it alone.")
        points += audit.points
        names += [f"{folder.name} {wording.label(p.outcome.swept)}".strip() for p in audit.points]
    false_alarm = min(audit.result.false_alarm for audit in audits.values())
    return judge_together(_labelled(points, names), false_alarm, "report", None)


def _labelled(points: list[Point], names: list[str]) -> list[Point]:
    """The points, labelled by the settings in which their recipes differ, or if many, by name."""
    recipes = [dict(flatten(point.outcome.recipe or {})) for point in points]
    shared = [key for key in recipes[0] if key != "false_alarm" and all(key in r for r in recipes)]
    varied = [key for key in shared if len({repr(recipe[key]) for recipe in recipes}) > 1]
    labels = [{key: recipe[key] for key in varied} for recipe in recipes]
    if len(varied) > 3 or not varied:
        labels = [{"case": name} for name in names]
    if len(set(map(repr, labels))) < len(labels):
        labels = [{"audit": f"#{number}", **label} for number, label in enumerate(labels, 1)]
    return [
        dataclasses.replace(point, outcome=Outcome.like(point.outcome, swept=label))
        for point, label in zip(points, labels, strict=True)
    ]
