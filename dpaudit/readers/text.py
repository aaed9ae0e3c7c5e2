"""Delimited text as a table, parsed in pieces so that a large file fits in memory."""

import io
import itertools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib import NumpyVersion

from dpaudit.core.errors import AuditError
from dpaudit.readers import cells
from dpaudit.readers.columns import Column, Format, Table
from dpaudit.readers.dialect import Dialect, sniff
from dpaudit.readers.files import MOST_CELLS, require_at_most

_SAMPLE_LINES, _SAMPLE_BYTES = 1000, 1 << 20
_CELLS_AT_ONCE = 1_000_000
_MOST_COLUMNS = 100_000
_SPARE_COLUMNS = 2  # Room for separators left at the end of a row.
# Pandas parses floats exactly from 3.1 on, where it deprecates this option.
_EXACT = {"float_precision": "round_trip"} if NumpyVersion(pd.__version__) < "3.1.0" else {}


def read(content: bytes, path: Path, form: Format) -> Table:
    """The table in `content`, which is UTF-8."""
    if form.one_column and b"\n" not in content.strip():  # All the values are on one line.
        content = re.sub(rb"[;\t]" if re.search(rb"[;\t]", content) else rb",? +|,", b"\n", content)
    file = io.BytesIO(content)
    head = [*itertools.islice(file, 12), *file.readlines(_SAMPLE_BYTES)][:_SAMPLE_LINES]
    widest = max(line.count(mark) for line in head for mark in b"\t;|,:")
    require_at_most(path, max(widest, max(map(len, head)) // 64), _MOST_COLUMNS, "columns")
    dialect = sniff([line.decode().rstrip("\n") for line in head], str(path), form)
    width, notes = dialect.width, [f"{path.name}: {words}" for words in dialect.notes]
    require_at_most(path, width, _MOST_COLUMNS, "columns")
    require_at_most(path, width * content.count(b"\n"), MOST_CELLS, "cells")
    file.seek(sum(map(len, head[: dialect.skipped])))
    names = [*(dialect.names or map(str, range(1, width + 1))), *[""] * width]
    marks = dialect.decimals + ["."] * width
    # The parser takes one mark. Columns that use the other one arrive as text and are read here.
    comma = "," in marks and dialect.separator != ","
    options = {
        "sep": r"\s+" if dialect.separator == " " else dialect.separator,
        "decimal": "," if comma else ".",
        "dtype": {i: str for i, mark in enumerate(marks) if mark == "," and not comma},
        **_EXACT,
        "header": None,
        "names": range(width + _SPARE_COLUMNS),
        "skipinitialspace": dialect.separator != " ",
        "skip_blank_lines": False,
        "keep_default_na": False,
        "na_values": [""],
        "low_memory": False,
    }
    parts, first = [], dialect.skipped + 1
    try:
        for frame in pd.read_csv(file, chunksize=max(1000, _CELLS_AT_ONCE // width), **options):
            if not isinstance(frame.index, pd.RangeIndex):  # Pandas took extra cells as an index.
                raise AuditError(f"{path}, row {first}: more cells than the {width} columns.")
            lines, first = np.arange(first, first + len(frame), dtype=np.int32), first + len(frame)
            keep = _rows_of_data(frame, dialect, form, path, lines, notes)
            frame = frame if keep.all() else frame[keep]
            columns = [_column(names[i], frame[i], marks[i]) for i in range(width)]
            parts.append(Table(str(path), columns, lines[keep], dialect.names is not None, notes))
    except pd.errors.ParserError as error:
        if found := re.search(r"(?:line|row) (\d+)", str(error)):
            problem = "an unclosed quote" if "EOF" in str(error) else "more cells than columns"
            row = int(found[1]) + dialect.skipped + ("EOF" in str(error))
            raise AuditError(f"{path}, row {row}: {problem}.") from None
        raise
    if not any(len(part.lines) for part in parts):
        raise AuditError(f"{path} has no rows of data.")
    return Table.joined(parts)


def _column(name: str, values: pd.Series, mark: str) -> Column:
    if values.dtype.kind == "f":
        column = Column.of(name, values)
        return replace(column, words=[""])  # Only an empty cell is NaN here.
    return Column.of(name, values if values.dtype.kind in "biu" else values.fillna(""), mark)


def _rows_of_data(
    frame: pd.DataFrame,
    dialect: Dialect,
    form: Format,
    path: Path,
    lines: np.ndarray,
    notes: list[str],
) -> np.ndarray:
    """Which rows are neither empty nor the header again."""
    empty = frame.isna().to_numpy(copy=True)
    repeats = np.full(len(frame), dialect.names is not None)
    for i in frame.columns:
        name = dialect.names[i] if dialect.names and i < len(dialect.names) else ""
        if frame[i].dtype.kind in "biuf":
            repeats &= empty[:, i] & (not name)
            continue
        codes, distinct = pd.factorize(frame[i])
        texts = np.array([*(cells.tidy(str(text)) for text in distinct), ""], dtype=object)
        empty[:, i] = np.isin(texts, ["", "\x1a"])[codes]
        repeats &= (texts == cells.tidy(name))[codes]
    if (extra := ~empty[:, dialect.width :].all(axis=1)).any():
        row = lines[extra][0]
        raise AuditError(f"{path}, row {row}: more cells than the {dialect.width} columns.")
    if repeats.sum() > 1 + len(frame) / 10:
        raise AuditError(
            f"{path}, row {lines[repeats][0]}: many rows equal the header. {form.ask_header}"
        )
    notes += [f"{path.name}: line {n} repeats the header, and was skipped." for n in lines[repeats]]
    return ~(empty.all(axis=1) | repeats)
