"""A progress bar with the time remaining, on standard error."""

import contextlib
import datetime
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

_SECONDS_BETWEEN_LINES = 10
_PATIENCE = 3.0


@contextlib.contextmanager
def progress(label: str, done: int, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Show a bar, and yield a function to call with each amount of finished work."""
    console = Console(stderr=True)
    if not shown or done == total:
        yield lambda amount: None
    elif console.is_terminal or console.is_jupyter:
        columns = [bars.TextColumn("{task.description}", markup=False), bars.BarColumn()]
        columns += [bars.MofNCompleteColumn(), bars.TimeRemainingColumn(), bars.TextColumn("left")]
        with bars.Progress(*columns, console=console, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
    else:
        yield _Lines(label, done, total).advance


@contextlib.contextmanager
def waiting(label: str, shown: bool) -> Iterator[None]:
    """Say now and then what is going on, if work of unknown length lasts over a few seconds."""
    began, ended = time.monotonic(), threading.Event()

    def remind() -> None:
        pause = _PATIENCE
        while shown and not ended.wait(pause):
            with contextlib.suppress(OSError):
                print(
                    f"{label}, {time.monotonic() - began:.0f} s so far", file=sys.stderr, flush=True
                )
            pause = min(2 * pause, 6 * _SECONDS_BETWEEN_LINES)

    (thread := threading.Thread(target=remind, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class _Lines:
    """Progress as a line now and then, with no control codes, for a log file."""

    def __init__(self, label: str, done: int, total: int) -> None:
        self.label, self.first, self.done, self.total = label, done, done, total
        self.began, self.printed = time.monotonic(), -float(_SECONDS_BETWEEN_LINES)

    def advance(self, amount: int) -> None:
        self.done += amount
        elapsed = time.monotonic() - self.began
        if elapsed - self.printed >= _SECONDS_BETWEEN_LINES or self.done == self.total:
            seconds = elapsed * (self.total - self.done) / (self.done - self.first)
            left = datetime.timedelta(seconds=round(seconds))
            print(
                f"{self.label} {self.done}/{self.total}, {left} left", file=sys.stderr, flush=True
            )
            self.printed = elapsed
