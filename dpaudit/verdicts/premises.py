"""Making the rows of a table of inspections."""

from typing import Any

from dpaudit.results.schema import Inspection
from dpaudit.verdicts.evidence import Premise


def held(name: str, claimed: Any, observed: Any) -> Premise:
    return Premise(Inspection(name=name, claimed=claimed, observed=observed, holds=True), "")


def failed(name: str, claimed: Any, observed: Any, cause: str) -> Premise:
    inspection = Inspection(name=name, claimed=claimed, observed=observed, holds=False)
    return Premise(inspection, cause)


def inspected(name: str, claimed: Any, observed: Any, cause: str | None) -> Premise:
    """A premise that holds unless there is a `cause`, which may be empty."""
    if cause is None:
        return held(name, claimed, observed)
    return failed(name, claimed, observed, cause)
