"""What each route's result means, in plain words. A result's `route` chooses the class."""

from typing import Any, overload

from dpaudit.reports.routes import accountant, attacks, black_box, scripts, sweep
from dpaudit.reports.routes.base import AuditText, Text
from dpaudit.results.schema import AccountantTest, Collection, Outcome, Route

_OF_ONE_AUDIT: dict[Route, type[AuditText]] = {
    "recipe": attacks.RecipeText,
    "script": scripts.ScriptText,
    "inspections": scripts.InspectionsText,
    "probes": attacks.ProbesText,
    "black-box": black_box.BlackBoxText,
    "gauge": attacks.GaugeText,
    "canaries": attacks.CanariesText,
    "membership": attacks.MembershipText,
    "scores": attacks.ScoresText,
}


@overload
def of(result: Outcome) -> AuditText: ...
@overload
def of(result: Collection | AccountantTest) -> Text: ...
def of(result: Any) -> Text:
    if result.route == "sweep":
        return sweep.SweepText(result, list(map(of, result.points)))
    if result.route == "accountant":
        return accountant.AccountantText(result)
    return _OF_ONE_AUDIT[result.route](result)
