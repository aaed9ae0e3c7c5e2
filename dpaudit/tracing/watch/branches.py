"""The program's branches on data without noise, whose other side a paired run can take.

A test of a tensor or of a followed number is known by its label. A plain float has none, so the
operands of each test in the user's code are recorded, and those that differ on other data count.
"""

import ast
import collections
import functools
import importlib.machinery
import linecache
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import numpy as np

from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.labels import Label
from dpaudit.tracing.watch.state import State, around, is_users, is_users_file

_CHOOSERS = re.compile(r"early_stop|model_checkpoint|trainer_callback")
# It must work in a process that has no watch too, such as a worker that is sent the function.
_RECORDER = "getattr(__import__('sys'), '_dpaudit_operand', lambda value: value)"
_MOST_EARLY_TESTS = 50
"""A line that is tested more often than this before training is a filter on single records."""


class Branches:
    def __init__(self, state: State) -> None:
        self.state, self.ledger = state, state.ledger
        self.flipped: set[str] = set()
        self.early: collections.Counter[str] = collections.Counter()

    def taken(self, value: bool, label: Label | None, frame: FrameType) -> bool:
        """The side to take on a test of data."""
        if label is None or not labels.is_data(label) or self.state.calls or self.state.is_busy:
            return value
        code = frame.f_code
        if not (is_users(code) or _CHOOSERS.search(code.co_filename)):
            return value
        if (is_loop := _lines(code.co_filename).get(frame.f_lineno)) is None and is_users(code):
            return value
        line = self.state.named(frame)
        self.ledger.branches[line] = self.ledger.branches.get(line, frozenset()) | label.sources
        if line not in self.state.plan.flips or (is_loop and line in self.flipped):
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
            return followed(float(value), Label(labels.DATA)) if line in state.plan.flips else value

        def load(original: Callable[..., Any], loader: Any, name: str) -> Any:
            if not is_users_file(path := loader.get_filename(name)):
                return original(loader, name)
            return compiled(loader.get_data(path), path)

        sys._dpaudit_operand = operand  # type: ignore[attr-defined]
        around(importlib.machinery.SourceFileLoader, "get_code", load)

    def finish(self) -> None:
        for line, count in self.early.items():
            if count > _MOST_EARLY_TESTS:
                del self.ledger.tests[line]


def compiled(source: bytes, path: str) -> CodeType:
    """A file of the user's, with the operands of its tests recorded."""
    tree = ast.parse(source, path)
    tests = [] if b"numba" in source else _tests(tree)  # Numba could not compile the recorder.
    for node in [node for one in tests for node in ast.walk(one.test)]:
        if isinstance(node, ast.Compare) and isinstance(
            node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE
        ):
            node.left, *node.comparators = (
                _recorded(one, node) for one in (node.left, *node.comparators)
            )
    return compile(tree, path, "exec", dont_inherit=True)


def _recorded(operand: ast.expr, place: ast.expr) -> ast.expr:
    call = ast.Call(ast.parse(_RECORDER, mode="eval").body, [operand], [])
    for node in (call, *ast.walk(call.func)):
        ast.copy_location(node, place)
    return call


def _tests(tree: ast.AST) -> list[ast.If | ast.IfExp | ast.While]:
    """An `if` that ends in `raise` checks an assumption, and its other side publishes nothing."""
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.If | ast.IfExp | ast.While)
        if not (isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise))
    ]


@functools.cache
def _lines(file: str) -> dict[int, bool]:
    """The lines that hold a test, and whether it is that of a `while`."""
    return {
        line: isinstance(node, ast.While)
        for node in _tests(ast.parse("".join(linecache.getlines(file))))
        for line in range(node.test.lineno, (node.test.end_lineno or 0) + 1)
    }
