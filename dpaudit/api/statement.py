"""`statement`: the audits of one model, joined for a reviewer."""

from collections.abc import Mapping, Sequence
from typing import Any

from dpaudit.reports import rebuilding
from dpaudit.reports.statement.declared import Declared
from dpaudit.reports.statement.display import Statement
from dpaudit.results.store import Place
from dpaudit.verdicts.judge import Policy


def statement(
    *audits: Place,
    declare: Place | Mapping[str, Any] | None = None,
    require: str | Sequence[str] = (),
    out: Place | None = None,
) -> Statement:
    """Join the stored audits of one model into one statement, under one verdict.

    Args:
        audits: Their folders.
        declare: What no audit can see, as a TOML file or a dict.
        require: Premises that some audit must have checked, or the verdict is `inconclusive`.
        out: A folder for `report.html`. Without it nothing is written.

    Example:
        >>> first = dpaudit.estimate(counts=(900, 100, 100, 900), epsilon=1.0, out="attack")
        >>> print(dpaudit.statement("attack", declare={"name": "Our ranker"}).to_markdown())
        # Privacy statement for Our ranker
        ...
    """
    return rebuilding.stated(
        audits, Declared.of(declare), Policy.of(False, (), require).require, out
    )
