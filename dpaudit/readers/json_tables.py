"""JSON and JSON Lines as a table. A nested value's column is named by its path, as in `a.b`."""

import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.core.errors import AuditError
from dpaudit.readers.columns import Column, Table
from dpaudit.readers.files import LONGEST_LINE, MOST_CELLS, require_at_most

_MOST_VALUES, _MOST_COLUMNS = 4_000_000, 100_000
_SUBJECTS = ("name", "metric", "score", "signal", "statistic")

KeyPath = tuple[str, ...]


def read(content: str, path: Path) -> Table:
    first, _, rest = content.strip().partition("\n")
    if rest and first.rstrip().endswith(("}", "]")) and rest.lstrip().startswith(first[0]):
        return _of_lines(content.encode(), path)
    require_at_most(path, len(content), LONGEST_LINE, "bytes of JSON (use JSON Lines)")
    require_at_most(path, content.count(","), _MOST_VALUES, "values in JSON (use JSON Lines)")
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        raise AuditError(f"{path}, row {error.lineno}: not valid JSON ({error.msg}).") from None
    if isinstance(value, list) and not _is_wrapper(value):
        return _of_rows(path, value)
    value = value[0] if isinstance(value, list) else value
    if not (tables := list(itertools.islice(_tables(path, value, ()), _MOST_COLUMNS + 1))):
        return _of_rows(path, list(value.values()) if all(map(str.isdecimal, value)) else [value])
    require_at_most(path, len(tables), _MOST_COLUMNS, "columns")
    if len(tables) == 1 and not tables[0][1].named and len(tables[0][1].columns) > 1:
        return tables[0][1]  # One matrix, under whatever key.
    columns = [_under(keys, table, column) for keys, table in tables for column in table.columns]
    subject = next((value[key] for key in _SUBJECTS if isinstance(value.get(key), str)), "")
    return replace(Table.of(path, columns), subject=subject)


def _tables(path: Path, value: Any, keys: KeyPath) -> Iterator[tuple[KeyPath, Table]]:
    """Each list, and each of pandas' forms, with the keys that lead to it."""
    if _is_wrapper(value):
        yield from _tables(path, value[0], keys)
    elif isinstance(value, list) and value:
        yield keys, _of_rows(path, value)
    elif not isinstance(value, dict) or not value:
        return
    elif isinstance(value.get("data"), list) and "columns" in value:  # Pandas' "split".
        frame = pd.DataFrame(value["data"], columns=value["columns"], dtype=object)
        yield keys, Table.of_frame(path, frame)
    elif isinstance(value.get("data"), list) and value.keys() & {"schema", "index"}:
        yield keys, _of_rows(path, value["data"])
    elif _is_keyed(value):  # By column or by row, whichever has fewer.
        frame = pd.DataFrame(value, dtype=object)
        yield keys, Table.of_frame(path, frame if len(frame) >= len(frame.columns) else frame.T)
    else:
        for key, inner in value.items():
            yield from _tables(path, inner, (*keys, key))


def _is_wrapper(value: Any) -> bool:
    """Whether it is a list of one object, which holds lists and so is no row."""
    is_one = isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict)
    return is_one and any(isinstance(inner, list) for _, inner in _leaves(value[0]))


def _is_keyed(value: dict[str, Any]) -> bool:
    return all(
        isinstance(inner, dict)
        and inner
        and not any(isinstance(cell, dict | list) for cell in inner.values())
        for inner in value.values()
    )


def _under(keys: KeyPath, table: Table, column: Column) -> Column:
    if not keys:
        return column
    if table.named:
        return replace(column, name=".".join((*keys, column.name)), leaf=column.leaf or column.name)
    place = (column.name,) * (len(table.columns) > 1)
    return replace(column, name=".".join(keys + place), leaf=".".join(keys[-1:] + place))


def _leaves(row: dict[str, Any], keys: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*keys, key))
        else:
            yield (*keys, key), value


def _of_lines(content: bytes, path: Path) -> Table:
    lines = ((n, line) for n, line in enumerate(io.BytesIO(content), 1) if line.strip())
    parts: list[Table] = []
    keys: list[KeyPath] = []
    while batch := list(itertools.islice(lines, 200_000)):
        rows = []
        for number, line in batch:
            try:
                rows.append(json.loads(line.decode()))
            except json.JSONDecodeError as error:
                raise AuditError(f"{path}, row {number}: not valid JSON ({error.msg}).") from None
        parts.append(replace(_of_rows(path, rows, keys), lines=np.array([n for n, _ in batch])))
    return Table.joined(parts)


def _of_rows(path: Path, rows: list[Any], keys: list[KeyPath] | None = None) -> Table:
    """From objects, lists or single values. `keys`, if empty, is filled in for further rows."""
    if keys is None and not any(isinstance(row, dict | list) for row in rows):
        return Table.of(path, [Column.of_cells("1", rows)], named=False)
    cells = [dict(_leaves(row if isinstance(row, dict) else _numbered(row))) for row in rows]
    keys = [] if keys is None else keys
    keys += [] if keys else dict.fromkeys(itertools.chain.from_iterable(cells))
    require_at_most(path, len(rows) * len(keys), MOST_CELLS // 8, "cells")
    columns = [
        replace(Column.of_cells(".".join(key), [row.get(key) for row in cells]), leaf=key[-1])
        for key in keys
    ]
    return Table.of(path, columns, any(isinstance(row, dict) for row in rows))


def _numbered(row: Any) -> dict[str, Any]:
    return {str(i): cell for i, cell in enumerate(row if isinstance(row, list) else [row], 1)}
