"""A table from a file in any format that dpaudit reads."""

import csv
import io
import itertools
import json
import re
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from dpaudit.core.errors import AuditError
from dpaudit.readers import files, text
from dpaudit.readers.columns import Column, Format, Table
from dpaudit.readers.files import MOST_CELLS, require_at_most

_MOST_VALUES = 4_000_000


def read_table(path: Path, most_rows: int, form: Format) -> Table:
    """Parquet, xlsx, JSON, JSON Lines or delimited text."""
    with files.opened(path) as file:
        if files.starts_with(file, b"PAR1"):
            return _parquet(file, path, most_rows)
        is_sheet = files.starts_with(file, b"PK\x03\x04")
        content = _sheet(file, path) if is_sheet else files.read_text(file, path, most_rows)
        if content[:1000].lstrip().startswith(("{", "[")):
            table = _json(content, path)
        else:
            table = text.read(content.encode(), path, form)
    require_at_most(path, len(table.lines), most_rows, "rows")
    return table


def _parquet(file: IO[bytes], path: Path, most_rows: int) -> Table:
    import pyarrow.parquet

    sizes = (source := pyarrow.parquet.ParquetFile(file)).metadata
    groups = [sizes.row_group(i) for i in range(sizes.num_row_groups)]
    cells = sum(g.column(i).num_values for g in groups for i in range(sizes.num_columns))
    require_at_most(path, sizes.num_rows, most_rows, "rows")
    require_at_most(path, cells, MOST_CELLS // 2, "cells")
    require_at_most(path, sum(g.total_byte_size for g in groups), files.MOST_BYTES, "bytes")
    frame = source.read().to_pandas()
    return _of_frame(path, frame.reset_index() if any(frame.index.names) else frame)


def _sheet(file: IO[bytes], path: Path) -> str:
    """A workbook's only sheet with numbers, as text with tabs."""
    import openpyxl

    size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
    require_at_most(path, size, files.MOST_BYTES // 8, "bytes when unpacked")
    found = {}
    try:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            require_at_most(path, (sheet.max_row or 0) * (sheet.max_column or 0), 2**25, "cells")
            csv.writer(content := io.StringIO(), "excel-tab", lineterminator="\n").writerows(
                sheet.values
            )
            if re.search(r"(^|\t)-?\d[\d.,e+-]*(\t|$)", content.getvalue(), re.MULTILINE):
                found[sheet.title] = content.getvalue()
    except (KeyError, SyntaxError, TypeError) as error:
        raise ValueError(error) from None
    if len(found) != 1:
        raise AuditError(f"{path} should have one sheet with numbers, not {list(found) or 'none'}.")
    return found.popitem()[1]


def _json(content: str, path: Path) -> Table:
    first, _, rest = content.strip().partition("\n")
    if rest and first.rstrip().endswith(("}", "]")) and rest.lstrip().startswith(first[0]):
        return _json_lines(content.encode(), path)
    require_at_most(path, len(content), files.LONGEST_LINE, "bytes of JSON (use JSON Lines)")
    require_at_most(path, content.count(","), _MOST_VALUES, "values in JSON (use JSON Lines)")
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        raise AuditError(f"{path}, row {error.lineno}: not valid JSON ({error.msg}).") from None
    if (
        isinstance(value, dict)
        and isinstance(value.get("data"), list)
        and (value.keys() & {"schema", "columns", "index", "name"})
    ):
        if "columns" not in value:  # One of pandas' forms: a "table", or a series that is "split".
            return _of_rows(path, value["data"])
        return _of_frame(path, pd.DataFrame(value["data"], columns=value["columns"], dtype=object))
    if isinstance(value, list):
        return _of_rows(path, value)
    if lists := {name: items for name, items in value.items() if isinstance(items, list)}:
        return Table.of(path, [_column(name, items) for name, items in lists.items()])
    if not all(isinstance(inner, dict) for inner in value.values()):
        return _of_rows(path, list(value.values()) if all(map(str.isdecimal, value)) else [value])
    frame = pd.DataFrame(value, dtype=object)  # Keyed by column or by row, whichever has fewer.
    return _of_frame(path, frame if len(frame) >= len(frame.columns) else frame.T)


def _json_lines(content: bytes, path: Path) -> Table:
    lines = ((n, line) for n, line in enumerate(io.BytesIO(content), 1) if line.strip())
    parts: list[Table] = []
    while batch := list(itertools.islice(lines, 200_000)):
        rows = []
        for number, line in batch:
            try:
                rows.append(json.loads(line.decode()))
            except json.JSONDecodeError as error:
                raise AuditError(f"{path}, row {number}: not valid JSON ({error.msg}).") from None
        names = [column.name for column in parts[0].columns] if parts else None
        columns = _of_rows(path, rows, names).columns
        parts.append(Table(str(path), columns, np.array([number for number, _ in batch])))
    return Table.joined(parts)


def _of_rows(path: Path, rows: list[Any], names: list[str] | None = None) -> Table:
    """From objects, lists or single values."""
    named = any(isinstance(row, dict) for row in rows)
    cells: list[dict[Any, Any]] = [
        row
        if isinstance(row, dict)
        else dict(enumerate(row if isinstance(row, list) else [row], 1))
        for row in rows
    ]
    keys = dict.fromkeys(itertools.chain.from_iterable(cells))
    chosen = [name if named else int(name) for name in names] if names else keys
    require_at_most(path, len(rows) * len(chosen), MOST_CELLS // 8, "cells")
    return Table.of(path, [_column(key, [row.get(key) for row in cells]) for key in chosen], named)


def _of_frame(path: Path, frame: pd.DataFrame) -> Table:
    return Table.of(path, [_column(name, values) for name, values in frame.items()])


def _column(name: object, values: Any) -> Column:
    if isinstance(values, pd.Series) and values.dtype.kind in "biuf":
        return Column.of(str(name), values.to_numpy(float, na_value=np.nan))
    if set(map(type, values)) <= {bool, float}:
        return Column.of(str(name), np.array(values, np.float64))
    texts = ["" if value is None or value is pd.NA else str(value) for value in values]
    return Column.of(str(name), np.array(texts, dtype=object))
