"""`report`: one report from stored audits."""

from dpaudit.reports import rebuilding
from dpaudit.reports.display import AccountantResult, Result, Sweep
from dpaudit.results.store import Place


def report(*audits: Place, out: Place | None = None) -> Result | Sweep | AccountantResult:
    """Rebuild one report from the folders of stored audits, without training.

    One audit's report is rebuilt in its folder, unless `out` names another. Several audits get
    one verdict, which is corrected for their number.

    Example:
        >>> first = dpaudit.estimate(counts=(900, 100, 100, 900), epsilon=1.0, out="attack")
        >>> dpaudit.report("attack").verdict
        'violated'
    """
    return rebuilding.rebuild(audits, out)
