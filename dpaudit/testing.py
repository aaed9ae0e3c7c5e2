"""A privacy check for a test suite."""

from collections.abc import Callable
from typing import Any

from dpaudit.api.checking import check
from dpaudit.api.results import Place, Result


def assert_private(train: Place | Callable[..., Any], **options: Any) -> Result:
    """Fail unless `dpaudit.check(train, **options)` finds the claim consistent.

    An inconclusive check fails too, since it tested nothing. Passing is no proof of privacy.
    """
    __tracebackhide__ = True  # Pytest then points at the caller.
    options.setdefault("progress", False)
    result = check(train, **options)
    if result.verdict != "consistent":
        raise AssertionError(str(result))
    return result
