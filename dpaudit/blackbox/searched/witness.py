"""A program of a few lines that shows an event's two frequencies, and holds none of the data."""

import ast
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.blackbox.searched.neighbours import Pair
from dpaudit.blackbox.searched.source import literal

_TOKEN = re.compile(r"\d+\.\d+|[^\W_]+")
_CASES = ("lower", "upper", "title")
_MOST_CELLS, _MOST_SHOWN, _MOST_RUNS = 2_000_000, 100_000, 200_000
_IMPORTS = {
    "copy": "import copy",
    "json": "import json",
    "re": "import re",
    "runpy": "import runpy",
    "sys": "import sys",
    "dpaudit": "import dpaudit",
    "np": "import numpy as np",
    "pd": "import pandas as pd",
}
_BODY = """first = {first}
second = {second}

def happens(data):
    try:
        output = {call}
    except Exception as error:
        output = error
    try:
        return bool({event})
    except Exception:
        return False

print([sum(happens(one) for _ in range({runs})) / {runs} for one in (first, second)])
"""


def loading(reference: str) -> str:
    """The source of the object that `file.py:name` names."""
    file, _, name = reference.rpartition(":")
    return f"runpy.run_path({file!r})[{name!r}]"


def program(
    pair: Pair,
    event: str,
    runs: int,
    definitions: Mapping[str, str],
    code: str | None,
    is_lazy: bool,
) -> str:
    """`definitions` are the source of names, of which each may use earlier ones."""
    runs = min(max(runs, 100), _MOST_RUNS)
    call = "list({})" if is_lazy else "{}"
    call = call.format("function(copy.deepcopy(data))")
    text = _BODY.format(call=call, first=pair.first, second=pair.second, event=event, runs=runs)
    if code:
        definitions = {"function": loading(code), **definitions}
    for name, written in reversed(list(definitions.items())):
        if name in _free_names(text):
            text = f"{name} = {written}\n{text}"
    if code:  # So that the file can import its neighbours.
        text = f"sys.path.append({os.path.dirname(code.rpartition(':')[0]) or '.'!r})\n{text}"
    used = _free_names(text)
    lines = [line for name, line in _IMPORTS.items() if name in used]
    if missing := [name for name in ("function", "data", "neighbours") if name in used]:
        lines.insert(0, f"# First define {' and '.join(missing)}, as given to dpaudit.check.")
    return "\n".join(lines) + "\n\n" + text


def _free_names(text: str) -> set[str]:
    """The names that the source uses and does not define."""

    def free(node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return {node.id}
        inner = set().union(*map(free, ast.iter_child_nodes(node)))
        if isinstance(node, ast.Lambda | ast.FunctionDef):
            return inner - {argument.arg for argument in node.args.args}
        return inner

    tree = ast.parse(text)
    assigned = [node.targets[0] for node in tree.body if isinstance(node, ast.Assign)]
    return free(tree) - {node.id for node in assigned if isinstance(node, ast.Name)}


def written(data: Any) -> str | None:
    """The source of the user's own data, for when they ask to see it."""
    found = literal(data)
    if isinstance(data, np.ndarray) and (values := literal(data.tolist())):
        found = f"np.array({values}, {data.dtype.str!r}).reshape({data.shape})"
    if isinstance(data, pd.DataFrame) and (values := literal(data.to_numpy(object).tolist())):
        found = f"pd.DataFrame({values}, columns={literal(list(data.columns))})"
    return found if found and len(found) <= _MOST_SHOWN else None


@dataclass(frozen=True)
class Secrets:
    """The cells of the user's data, which source is to name by their places and never to hold."""

    roots: Mapping[str, Any]
    """Where they are, by the source of each object."""

    def hidden(self, source: str) -> str:
        """The same expression, with each constant that comes from the data looked up in them."""
        secrets = self

        class Hiding(ast.NodeTransformer):
            def visit_Constant(self, node: ast.Constant) -> ast.AST:
                found = secrets._place(node.value)
                return ast.parse(found, mode="eval").body if found else node

        return ast.unparse(Hiding().visit(ast.parse(source, mode="eval")))

    def _place(self, value: Any) -> str | None:
        if isinstance(value, bytes):
            found = self._place(value.decode("latin1"))
            return self._cells.get(value) or (found and f"({found}).encode('latin1')")
        if isinstance(value, str):
            return self._cells.get(value) or self._in_pieces(value)
        if type(value) not in (int, float) or float(f"{value:.2g}") == value:
            return None  # A round number is nobody's.
        found = self._cells.get(value) or (self._cells.get(-value) and f"-{self._cells[-value]}")
        return found and f"{type(value).__name__}({found})"

    def _in_pieces(self, text: str) -> str | None:
        pieces, end = [], 0
        for token in _TOKEN.finditer(text):
            if found := self._token(token[0]):
                pieces += [repr(text[end : token.start()]), found]
                end = token.end()
        kept = [piece for piece in [*pieces, repr(text[end:])] if piece != "''"]
        return " + ".join(kept) if pieces else None

    def _token(self, token: str) -> str | None:
        if token[0].isdecimal() and (number := re.fullmatch(r"\d{1,15}(\.\d+)?", token)):
            value = float(token) if number[1] else int(token)
            if str(value) == token and (found := self._place(value)):
                return f"str({found})"
        if len(token) < 3 or (entry := self._words.get(token.casefold())) is None:
            return None
        word, found = entry
        cases = [f".{case}()" for case in _CASES if getattr(word, case)() == token]
        return found if word == token else found + next(iter(cases), "")

    @cached_property
    def _cells(self) -> dict[Any, str]:
        found = itertools.chain(*(_walk(value, name) for name, value in self.roots.items()))
        return dict(reversed(list(itertools.islice(found, _MOST_CELLS))))

    @cached_property
    def _words(self) -> dict[str, tuple[str, str]]:
        return {
            word.casefold(): (
                word,
                f"re.findall({_TOKEN.pattern!r}, {place})[{index}]" if word != cell else place,
            )
            for cell, place in self._cells.items()
            if isinstance(cell, str)
            for index, word in enumerate(_TOKEN.findall(cell))
        }


def _walk(value: Any, source: str) -> Iterator[tuple[Any, str]]:
    if isinstance(value, str | bytes | int | float | np.number):
        yield value, source
    elif isinstance(value, pd.DataFrame | pd.Series):
        yield from _walk(value.to_numpy(object), f"{source}.to_numpy(object)")
    elif isinstance(value, Mapping):
        yield from _walk(list(value), f"list({source})")
        yield from _walk(list(value.values()), f"list({source}.values())")
    elif isinstance(value, set | frozenset):
        yield from _walk(sorted(value, key=repr), f"sorted({source}, key=repr)")
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        for index, item in enumerate(value):
            yield from _walk(item, f"{source}[{index}]")
    elif value is not None:  # Such as a date.
        yield str(value), f"str({source})"
