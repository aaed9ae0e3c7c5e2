"""The program's branches on data without noise, whose other side a paired run can take.

A test of a tensor or of a followed number is known by its label. A plain float has none, so the
operands of each test in the user's code are recorded, and those that differ on other data count.
"""

import ast
import collections
import functools
import linecache
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from dpaudit.tracing.watch import labels, rewriting
from dpaudit.tracing.watch.labels import Label
from dpaudit.tracing.watch.state import WatchState, is_users

_CHOOSERS = re.compile(r"early_stop|model_checkpoint|trainer_callback")
_MOST_EARLY_TESTS = 50
"""A line that is tested more often than this before training is a filter on single records."""


class Branches:
    def __init__(self, state: WatchState) -> None:
        self.state, self.ledger = state, state.ledger
        self.flipped: set[str] = set()
        self.early: collections.Counter[str] = collections.Counter()

    def taken(self, value: bool, label: Label | None, frame: FrameType) -> bool:
        """The side to take on a test of data."""
        if label is None or not labels.may_be_data(label) or self.state.calls or self.state.is_busy:
            return value
        code = frame.f_code
        if not (is_users(code) or _CHOOSERS.search(code.co_filename)):
            return value
        if (is_loop := _lines(code.co_filename).get(frame.f_lineno)) is None and is_users(code):
            return value
        line = self.state.named(frame)
        self.ledger.branches[line] = self.ledger.branches.get(line, frozenset()) | label.sources
        if line not in self.state.spec.flips or (is_loop and line in self.flipped):
            return value
        self.flipped.add(line)
        return not value

    def watch(self, followed: Callable[[float, Label], Any]) -> None:
        """`followed(value, label)` gives a float a label, so that its test comes to `taken`."""
        state, tests = self.state, self.ledger.tests

        def operand(value: Any) -> Any:
            is_plain = type(value) is float or isinstance(value, np.floating)
            if not (is_plain and state.is_paired) or state.calls or state.fetches or state.is_busy:
                return value
            line = state.named(sys._getframe(1))
            self.early[line] += not state.has_begun
            tests[line] = hash((tests.get(line, 0), float(value).hex()))
            return followed(float(value), Label(labels.DATA)) if line in state.spec.flips else value

        rewriting.hook("operand", operand)

    def finish(self) -> None:
        for line, count in self.early.items():
            if count > _MOST_EARLY_TESTS:
                del self.ledger.tests[line]


def skips(frame: FrameType) -> bool:
    """Whether the comparison that is running passes a record over if it is true."""
    return _skipping(frame.f_code.co_filename).get(frame.f_lineno, False)


@functools.cache
def _skipping(file: str) -> dict[int, bool]:
    return {
        node.test.lineno: isinstance(node.body[-1], ast.Continue)
        != isinstance(node.test, ast.UnaryOp)
        for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
        if isinstance(node, ast.If)
    }


@functools.cache
def _lines(file: str) -> dict[int, bool]:
    """The lines that hold a test, and whether it is that of a `while`."""
    return {
        line: isinstance(node, ast.While)
        for node in rewriting.tests(ast.parse("".join(linecache.getlines(file))))
        for line in range(node.test.lineno, (node.test.end_lineno or 0) + 1)
    }
