"""The user's data as a list of rows, and the way back from rows to the form that it came in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.blackbox.searched.source import literal
from dpaudit.core.errors import AuditError
from dpaudit.readers.data_sets import MOST_CELLS

MOST_COLUMNS = 2000
_ROWS = (list, tuple, np.ndarray)
_FORMS = "a data frame, a series, an array, a list, or a tuple or dict of those with a row each"


@dataclass(frozen=True)
class DataLayout:
    names: list[str]
    dtypes: list[Any]
    length: int
    to_rows: str
    """The source of the rows."""
    build: str
    """The source of such data, from `rows`."""

    @classmethod
    def of(cls, data: Any) -> "DataLayout":
        found = _of(data, "data", "rows")
        if not found.length or not found.names:
            raise AuditError("data: it is empty, and the search needs some records to start from.")
        if len(found.names) > MOST_COLUMNS or found.length * len(found.names) > MOST_CELLS:
            raise AuditError(
                f"data: the limits are {MOST_CELLS:,} cells and {MOST_COLUMNS:,} columns, as the "
                "function runs thousands of times. Give a sample: a few hundred records do."
            )
        return found


def _of(data: Any, name: str, rows: str) -> DataLayout:
    """`name` is the source of `data`, and `rows` that of the rows to build from."""
    if isinstance(data, pd.DataFrame):
        return _of_frame(data, name, rows)
    if isinstance(data, pd.Series):
        values = f"[row[0] for row in {rows}]"
        build = f"pd.Series({values}, dtype={name}.dtype, name={name}.name)"
        to_rows = f"[[value] for value in {name}]"
        return DataLayout([str(data.name or 0)], [data.dtype], len(data), to_rows, build)
    if isinstance(data, np.ndarray) and data.ndim and not data.dtype.names:
        width, kind = math.prod(data.shape[1:]), data.dtype
        # A text's type has no width, so that a longer one fits.
        build = f"np.array({rows}, {kind.kind if kind.kind in 'US' else kind.name!r})"
        build += f".reshape({', '.join(map(str, (-1, *data.shape[1:])))})"
        to_rows = f"{name}.reshape(-1, {width}).tolist()"
        return DataLayout(list(map(str, range(width))), [kind] * width, len(data), to_rows, build)
    if isinstance(data, np.ndarray) and data.ndim == 1:  # Its records have named fields.
        fields = list(data.dtype.names or ())
        build = f"np.array([tuple(row) for row in {rows}], {name}.dtype)"
        to_rows = f"[list(row) for row in {name}.tolist()]"
        return DataLayout(fields, [data.dtype[one] for one in fields], len(data), to_rows, build)
    if isinstance(data, list):
        return _of_list(data, name, rows)
    if isinstance(data, tuple | Mapping) and data:
        return _of_parts(data, name, rows)
    raise AuditError(
        f"data: it should be {_FORMS}, not {type(data).__name__}. For any other form, give the "
        "pairs as neighbours."
    )


def _of_frame(frame: pd.DataFrame, name: str, rows: str) -> DataLayout:
    if not frame.columns.is_unique:
        raise AuditError("data: two of its columns have the same name.")
    columns = literal(list(frame.columns)) or f"{name}.columns"
    types = {column: str(kind) for column, kind in frame.dtypes.items()}
    is_plain = "category" not in types.values() and literal(list(types))
    build = f"pd.DataFrame({rows}, columns={columns}, dtype=object)"
    build += f".astype({types!r})" if is_plain else f".astype({name}.dtypes)"
    to_rows = f"{name}.astype(object).to_numpy().tolist()"
    return DataLayout(list(map(str, frame.columns)), list(frame.dtypes), len(frame), to_rows, build)


def _of_list(data: list[Any], name: str, rows: str) -> DataLayout:
    first, is_sequence = next(iter(data), None), all(isinstance(row, _ROWS) for row in data)
    is_ragged = is_sequence and len(set(map(len, data))) > 1
    is_table = isinstance(first, dict) or (is_sequence and not is_ragged)
    frame = pd.DataFrame(data) if is_table else pd.Series(data).to_frame()
    if isinstance(first, dict):
        keys = literal(list(frame.columns)) or f"list({name}[0])"
        to_rows = f"[[row.get(key) for key in {keys}] for row in {name}]"
        build = f"[dict(zip({keys}, row)) for row in {rows}]"
    elif is_table and data:
        kinds = {list: "list", tuple: "tuple", np.ndarray: "np.array"}
        kind = kinds.get(type(data[0]), f"type({name}[0])._make")  # A named tuple.
        to_rows, build = f"[list(row) for row in {name}]", f"[{kind}(row) for row in {rows}]"
    else:
        to_rows, build = f"[[value] for value in {name}]", f"[row[0] for row in {rows}]"
    return DataLayout(list(map(str, frame.columns)), list(frame.dtypes), len(data), to_rows, build)


def _of_parts(data: tuple[Any, ...] | Mapping[Any, Any], name: str, rows: str) -> DataLayout:
    """Such as `(X, y)`: each record has a row in every part."""
    keys = list(data) if isinstance(data, Mapping) else list(range(len(data)))
    names: list[str] = []
    parts = []
    for key in keys:
        inner = f"{name}[{literal(key)}]"
        width = len(_of(data[key], inner, rows).names)
        own = f"[whole[{len(names)}:{len(names) + width}] for whole in {rows}]"
        parts.append(part := _of(data[key], inner, own))
        names += [f"{key}.{one}" for one in part.names] if width > 1 else [str(key)]
    if len({part.length for part in parts}) > 1:
        raise AuditError("data: its parts differ in length, so they cannot be one row a record.")
    builds = [part.build for part in parts]
    if isinstance(data, Mapping):
        build = "{" + ", ".join(map("{}: {}".format, map(literal, keys), builds)) + "}"
    else:
        build = f"({', '.join(builds)},)"
    to_rows = f"[sum(each, []) for each in zip({', '.join(part.to_rows for part in parts)})]"
    return DataLayout(names, [k for p in parts for k in p.dtypes], parts[0].length, to_rows, build)
