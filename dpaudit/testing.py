"""A privacy check for a test suite."""

from collections.abc import Callable, Sequence
from typing import Any

from dpaudit.api.check import check
from dpaudit.reports.display import Result
from dpaudit.results.store import Place


def assert_private(
    train: Place | Callable[..., Any] | None = None, arguments: Sequence[str] = (), **options: Any
) -> Result:
    """Fail unless `dpaudit.check(train, arguments, **options)` finds the claim consistent.

    `train` is a function, or a script that takes `arguments`.
    An inconclusive check fails too, since it tested nothing. Passing is no proof of privacy.
    """
    __tracebackhide__ = True  # Pytest then points at the caller.
    options.setdefault("progress", False)
    result = check(train, arguments, **options)
    if result.verdict != "consistent":
        raise AssertionError(str(result))
    return result
