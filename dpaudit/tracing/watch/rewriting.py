"""The user's code, compiled so that the watch sees what no operation of torch shows.

That is the plain floats that it tests, the arrays that it names or indexes, and the lists of
arrays that it hands to NumPy. Each passes through a function in `sys`, if the process has a watch.
"""

import ast
import functools
import importlib.machinery
import re
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, Literal

from dpaudit.tracing.watch.state import around, is_users_file

Hook = Literal["operand", "table", "numpy", "bound"]
_SAMPLERS = re.compile(r"jax_privacy.keras_api|data_adapters.array_(data_adapter|slicing)")
"""The libraries' files that take batches from arrays."""
GATHERERS = ("array", "asarray", "sum", "mean", "average")
"""NumPy's functions that read a list of arrays without telling them."""
_is_installed = False


def hook(name: Hook, function: Callable[[Any], Any]) -> None:
    setattr(sys, f"_dpaudit_{name}", function)


def install() -> None:
    """Rewrite the files that are imported from now on."""
    global _is_installed

    def load(original: Callable[..., Any], loader: Any, name: str) -> Any:
        if is_users_file(path := loader.get_filename(name)) or _SAMPLERS.search(path):
            return compiled(loader.get_data(path), path)
        return original(loader, name)

    def translate(
        original: Callable[..., Any], loader: Any, source: Any, path: Any, **how: Any
    ) -> Any:
        is_own = isinstance(source, bytes) and is_users_file(str(path)) and not how
        return compiled(source, str(path)) if is_own else original(loader, source, path, **how)

    if not _is_installed:
        _is_installed = True
        around(importlib.machinery.SourceFileLoader, "get_code", load)
        around(importlib.machinery.SourceFileLoader, "source_to_code", translate)


@functools.lru_cache(maxsize=8)
def compiled(source: bytes, path: str) -> CodeType:
    tree = ast.parse(source, path)
    if b"numba" not in source:  # It could not compile the hooks.
        _rewrite(tree, is_users_file(path))
    return compile(tree, path, "exec", dont_inherit=True)


def tests(tree: ast.AST) -> list[ast.If | ast.IfExp | ast.While]:
    """An `if` that ends in `raise` checks an assumption, and its other side publishes nothing."""
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.If | ast.IfExp | ast.While)
        if not (isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise))
    ]


def _rewrite(tree: ast.AST, is_users: bool) -> None:
    nodes = list(ast.walk(tree))
    hints = (getattr(node, field, None) for node in nodes for field in ("annotation", "returns"))
    kept = {node for hint in hints if hint for node in ast.walk(hint)}
    tested = {node for one in tests(tree) if is_users for node in ast.walk(one.test)}
    for node in (node for node in nodes if node not in kept):
        match node:
            case ast.Compare(ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE(), *_]):
                if node in tested:
                    operands = (node.left, *node.comparators)
                    node.left, *node.comparators = (_through("operand", one) for one in operands)
            case ast.Assign() if is_users:
                node.value = _through("bound", node.value)
            case ast.Subscript(ctx=ast.Load() | ast.Store()):
                node.value = _through("table", node.value)
            case ast.Call(func=ast.Attribute(value=ast.Name("np" | "numpy"), attr=name)):
                if name in GATHERERS:
                    node.func = _through("numpy", node.func)


def _through(name: Hook, value: ast.expr) -> ast.expr:
    """It must work in a process that has no watch too, such as a worker that is sent a function."""
    found = f"__import__('sys').__dict__.get('_dpaudit_{name}', lambda value: value)"
    call = ast.Call(ast.parse(found, mode="eval").body, [value], [])
    for node in (call, *ast.walk(call.func)):
        ast.copy_location(node, value)
    return call
