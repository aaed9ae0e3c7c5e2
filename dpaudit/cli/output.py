"""Printing a command's result, and nothing else, on standard output."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

_STATUS = {None: 0, "consistent": 0, "violated": 1, "inconclusive": 3}


class Finished(BaseException):
    """A verdict's exit status, carried past the argument parser, which has statuses of its own."""

    def __init__(self, status: int) -> None:
        self.status = status


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect standard output by its descriptor, which covers the user's libraries too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def finish(function: Callable[..., Any], as_json: bool, /, *args: Any, **kwargs: Any) -> NoReturn:
    """Call a public function, print its result, and exit with its verdict's status."""
    try:
        with _stdout_to_stderr():
            result = function(*args, **kwargs)
    except KeyboardInterrupt as stop:
        print("Interrupted.", *getattr(stop, "__notes__", ["Nothing was kept."]), file=sys.stderr)
        raise Finished(2) from None
    shown = result.to_json() if as_json else str(result)
    encoding = sys.stdout.encoding or "utf-8"
    with contextlib.suppress(BrokenPipeError):
        print(shown.encode(encoding, "replace").decode(encoding))
        if report := getattr(result, "report", None):
            print(f"\nReport: {report}", file=sys.stderr if as_json else sys.stdout)
    raise Finished(_STATUS[result.verdict])
