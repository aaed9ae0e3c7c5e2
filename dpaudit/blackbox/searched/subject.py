"""What the function is run on: the user's data with crafted neighbours, or the user's own pairs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.blackbox.searched import columns, neighbours, witness
from dpaudit.blackbox.searched.bounds import Bound
from dpaudit.blackbox.searched.layout import DataLayout
from dpaudit.blackbox.searched.neighbours import Pair
from dpaudit.blackbox.searched.screenings import Screenings
from dpaudit.blackbox.searched.source import MODULES, literal
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError, listed
from dpaudit.readers import cells, data_sets
from dpaudit.readers.columns import Format

_MOST_PAIRS = 1000
_POINTS = "lambda count: np.resize({}, (count or {}, 5)).T"
_LEVELS = ("typical", "low", "high", "lowest", "highest")


@dataclass(frozen=True)
class Subject:
    given: dict[str, Any]
    """The user's `data` or `neighbours`, by that name."""
    loading: dict[str, str]
    """The source that gets it again, if it came from a file."""
    definitions: dict[str, str]
    """The source of `rows`, of `build` which makes data of rows, and of `points` for a model."""
    start: Pair
    """Data on which the function must work."""
    crafted: Screenings | None = None
    read: str | None = None
    has_names: bool = True
    """Whether the columns' names are surely no record."""

    def pairs(self) -> list[Pair]:
        if self.crafted:
            return self.crafted.pairs()
        return neighbours.given(len(self.given["neighbours"]))

    def shown(self, pair: Pair, event: str, show_data: bool) -> tuple[Pair, str, dict[str, str]]:
        """The pair, the event and the definitions, as a witness may hold them."""
        names, definitions = MODULES | self.given, dict(self.definitions)
        if show_data and self.crafted:
            rows = witness.written(eval(definitions["rows"], names))
            return pair, event, self.loading | definitions | ({"rows": rows} if rows else {})
        if show_data:
            first, second = (
                witness.written(eval(s, names)) or s for s in (pair.first, pair.second)
            )
            return replace(pair, first=first, second=second), event, self.loading | definitions
        if self.crafted:
            roots = {"rows": eval(definitions["rows"], names)}
            if not self.has_names:
                roots["list(data.columns)"] = list(self.given["data"].columns)
        else:
            roots = {source: eval(source, names) for source in (pair.first, pair.second)}
        hidden = witness.Secrets(roots).hidden
        if self.crafted:
            pair = replace(pair, first=hidden(pair.first), second=hidden(pair.second))
            definitions["points"] = hidden(definitions["points"])
            if not self.has_names:
                definitions["build"] = _BY_ITS_OWN_COLUMNS
        return pair, hidden(event), self.loading | definitions


_BY_ITS_OWN_COLUMNS = (
    "lambda rows: pd.DataFrame(rows, columns=data.columns, dtype=object).astype(data.dtypes)"
)


def of_pairs(pairs: Any) -> Subject:
    loading = {}
    if isinstance(pairs, str | os.PathLike):
        if not plugins.is_plugin(name := os.fspath(pairs)):
            raise AuditError("neighbours: name a list of pairs as FILE.py:NAME.")
        pairs, loading["neighbours"] = plugins.load(name, "neighbours"), witness.loading(name)
    if not isinstance(pairs, list | tuple) or not 0 < len(pairs) <= _MOST_PAIRS:
        raise AuditError(f"neighbours: should be a list of 1 to {_MOST_PAIRS:,} pairs (a, b).")
    for index, pair in enumerate(pairs):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise AuditError(f"neighbours: entry {index} is not a pair (a, b) of data sets.")
    points = {"points": _POINTS.format([0.5, 0, 1, -10, 10], 1)}
    return Subject({"neighbours": list(pairs)}, loading, points, neighbours.given(1)[0])


def of_data(
    data: Any, form: Format, bounds: Mapping[str, Bound], replaces: bool, fewest: int | None
) -> Subject:
    loading, name, has_names = {}, None, True
    if isinstance(data, str | os.PathLike):
        name = os.fspath(data)
        options = {"header": form.header, "decimal": form.decimal, "sheet": form.sheet}
        written = "".join(f", {k}={v!r}" for k, v in options.items() if v is not None)
        loading["data"] = f"dpaudit.read_data({name!r}{written})"
        data = data_sets.read(Path(name), form)
        if isinstance(data, pd.DataFrame) and not form.header:
            has_names = any(
                kind.kind in "biuf" and not cells.is_number(str(column))
                for column, kind in data.dtypes.items()
            )
    elif form != Format():
        raise AuditError("data: header, decimal and sheet are for a file.")
    layout = DataLayout.of(data)
    labels = [repr(one) if has_names else f"column {i}" for i, one in enumerate(layout.names, 1)]
    if isinstance(data, np.ndarray) and not data.dtype.names:
        labels = [f"column {one}" for one in layout.names]
    found = columns.of(layout, eval(layout.to_rows, MODULES | {"data": data}), bounds, labels)
    numeric = [one for one in found if one.is_numeric]
    points = ", ".join(getattr(one, level) for one in numeric for level in _LEVELS)
    definitions = {
        "rows": layout.to_rows,
        "build": f"lambda rows: {layout.build}",
        "points": _POINTS.format(f"[{points or literal(0.5)}]", max(len(numeric), 1)),
    }
    is_sized = replaces and fewest is None
    crafted = Screenings(found, layout.length, replaces, fewest or 0, is_sized)
    kinds = [f"{one.name} ({'numbers' if one.is_numeric else 'categories'})" for one in found]
    read = name and f"{layout.length:,} records from {Path(name).name}: {listed(kinds)}."
    start = Pair("build(rows)", "build(rows)", "your records")
    return Subject({"data": data}, loading, definitions, start, crafted, read, has_names)
