"""Printing a command's result, and nothing else, on standard output."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from dpaudit.core.errors import AuditError

_STATUS = {None: 0, "consistent": 0, "violated": 1, "inconclusive": 3}


class Finished(BaseException):
    """A verdict's exit status, carried past the argument parser, which has statuses of its own."""

    def __init__(self, status: int) -> None:
        self.status = status


def finish(
    function: Callable[..., Any], form: bool | str, /, *args: Any, **kwargs: Any
) -> NoReturn:
    """Call a public function, print its result, and exit with its verdict's status.

    `form` is whether to print JSON, or else the result's method that gives what is printed.
    All other output goes to standard error until the process ends, even that of C and of `atexit`.
    """
    output, encoding = os.dup(1), sys.stdout.encoding
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    try:
        result = function(*args, **kwargs)
    except KeyboardInterrupt as stop:
        print("Interrupted.", *getattr(stop, "__notes__", ["Nothing was kept."]), file=sys.stderr)
        raise Finished(2) from None
    except SystemExit as stop:
        raise AuditError(f"The audited code exited with {stop.code!r}, before a result.") from None
    shown = getattr(result, "to_json" if form is True else form or "__str__")()
    report = getattr(result, "report", None)
    ending = f"\nReport: {report}\n" if report else ""
    try:
        with open(output, "w", encoding=encoding, errors="replace") as file:
            file.write(f"{shown}\n{'' if form else ending}")
    except OSError as error:
        raise AuditError(f"Cannot write the result: {error.strerror}.{ending}".strip()) from None
    if form:
        with contextlib.suppress(OSError):
            sys.stderr.write(ending)
    raise Finished(_STATUS[result.verdict])
