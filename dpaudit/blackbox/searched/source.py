"""Writing values as Python source, and evaluating what was written."""

import ast
import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

MODULES = {"json": json, "np": np, "pd": pd, "re": re}
"""The modules that source may name."""


def literal(value: Any) -> str | None:
    """Source that equals `value`, if that is made of plain values alone."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
        value = value.item()
    if type(value) in (tuple, list):
        items = [literal(item) for item in value]
        if None in items:
            return None
        inside = ", ".join(map(str, items))
        return f"[{inside}]" if type(value) is list else f"({inside}{',' * (len(items) == 1)})"
    if type(value) is float and not math.isfinite(value):
        return repr(value).replace("nan", "np.nan").replace("inf", "np.inf")
    return repr(value) if type(value) in (type(None), bool, int, float, str, bytes) else None


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits in the middle of the gap, or `low` if it has no middle."""
    quarter = high / 4 - low / 4
    middle = low + 2 * quarter
    if low + quarter <= 0 <= high - quarter and high > 0:
        return 0.0
    for digits in range(16):
        if (
            abs((value := float(f"{middle:.{digits}e}")) - middle) <= quarter
            and low <= value < high
        ):
            return value
    return low


@functools.lru_cache(maxsize=1024)
def _compiled(body: str) -> Any:
    tree = ast.parse(f"lambda output: {body}", mode="eval")
    _Once().visit(tree)
    return compile(ast.fix_missing_locations(tree), "<dpaudit>", "eval")


class _Once(ast.NodeTransformer):
    """Makes each call only where it first stands. A score can repeat a costly one in every term."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}

    def visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, ast.Call | ast.ListComp | ast.DictComp):
            return self.generic_visit(node)
        if (key := ast.dump(node)) in self.names:
            return ast.Name(self.names[key], ast.Load())
        if isinstance(node, ast.Call):
            self.generic_visit(node)
        name = self.names[key] = f"_{len(self.names)}"
        return ast.NamedExpr(ast.Name(name, ast.Store()), node)


def function(body: str, names: dict[str, Any]) -> Callable[[Any], Any]:
    """The expression `body`, as a function of `output`."""
    return eval(_compiled(body), names)
