"""One report from stored audits, without training."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpaudit.core.errors import AuditError
from dpaudit.core.settings import flatten
from dpaudit.reports import wording
from dpaudit.reports.display import present
from dpaudit.reports.statement import joining
from dpaudit.reports.statement.declared import Declared
from dpaudit.reports.statement.display import Statement
from dpaudit.results import files, store
from dpaudit.results import folder as folders
from dpaudit.results.audit import Audit, Point
from dpaudit.results.schema import AccountantTest, Outcome
from dpaudit.results.store import Place, Store
from dpaudit.verdicts.judge import judge_together

_IDENTITY = {"command": "report"}  # A report holds no work, so another may replace it.


def _loaded(stored: Sequence[Place]) -> dict[Path, Audit]:
    places = {Path(folder).resolve(): Path(folder) for folder in stored}
    if not places:
        raise AuditError("report: name at least one audit's folder.")
    return {resolved: store.load(given) for resolved, given in places.items()}


def are_of_one_model(stored: Sequence[Place]) -> bool:
    """Whether these are different kinds of audit of the user's own training, and no comparison."""
    results = [
        files.read_json(path) for one in stored if (path := Path(one, "result.json")).is_file()
    ]
    kinds = {one.get("kind") for one in results}
    return len(kinds) > 1 and kinds <= {"check", "checkpoint", "membership", "estimate"}


def stated(
    stored: Sequence[Place], declared: Declared, require: Sequence[str], out: Place | None
) -> Statement:
    """The statement of the one model whose audits are in the folders `stored`."""
    audits, outcomes = _loaded(stored), {}
    for number, (folder, audit) in enumerate(audits.items(), 1):
        if not isinstance(audit.result, Outcome):
            raise AuditError(
                f"{audit.folder} holds a sweep or the test of an accountant, and a statement is "
                "about one model. Report it alone, with no --format."
            )
        is_unique = [one.name for one in audits].count(folder.name) == 1
        outcomes[folder.name if is_unique else f"{folder.name} {number}"] = audit.result
    verdict = _joined(audits).result.verdict
    found = Statement.like(joining.joined(outcomes, verdict, declared, require))
    if out is None:
        return found
    with Store.claimed(out, _IDENTITY):
        folders.remove_figures(Path(out))
        files.write(path := Path(out, "report.html"), found.to_html())
    return Statement.like(found, report=path)


def rebuild(stored: Sequence[Place], out: Place | None) -> Any:
    """The audits in the folders `stored` as one result, with its report in place or in `out`."""
    audits = _loaded(stored)
    audit, *others = audits.values()
    if not others and (out is None or Path(out).resolve() in audits):
        return present(audit)
    if others:
        audit = _joined(audits)
    folder = Path(out or folders.DEFAULT_PARENT / "report")
    with Store.claimed(folder, _IDENTITY):
        folders.remove_figures(folder)
        return present(dataclasses.replace(audit, folder=folder))


def _joined(audits: dict[Path, Audit]) -> Audit:
    """All the audits' points under one verdict, at the strictest of their false-alarm levels."""
    points, names = [], []
    for folder, audit in audits.items():
        if isinstance(audit.result, AccountantTest):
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
