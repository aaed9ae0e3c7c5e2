"""Delimited text and JSON Lines as tables, read in pieces so that large files fit in memory."""

import gzip
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from dpaudit.core.errors import AuditError
from dpaudit.readers import cells
from dpaudit.readers.columns import Column, Table
from dpaudit.readers.dialect import Dialect, encoding_of, sniff

_SAMPLE_LINES = 1000
_CELLS_AT_ONCE = 1_000_000
_SPARE_COLUMNS = 2  # Room for separators left at the end of a row.

Piece = tuple[list[Column], np.ndarray]


def read(path: Path, most_rows: int, decimal: str | None, one_column: bool) -> Table:
    with _open(path, "rb") as raw:
        head = raw.read(1 << 16)
    encoding = encoding_of(head)
    with _open(path, "rt", encoding=encoding, errors="replace") as file:
        lines = [line.rstrip("\n") for line in itertools.islice(file, _SAMPLE_LINES)]
        if any("\0" in line for line in lines):
            raise AuditError(f"{path} is not a text file. Save it as CSV, JSON Lines, NPY or NPZ.")
        file.seek(0)
        notes: list[str] = []
        if "".join(lines).lstrip().startswith(("{", "[")):
            return _assemble(path, _json_pieces(file, path), most_rows, True, notes)
        dialect = sniff(lines, str(path), decimal, one_column)
        if dialect.titles:
            numbers = ", ".join(map(str, dialect.titles))
            notes.append(f"{path.name}: read line {numbers} as a title, not as data.")
        pieces = _delimited_pieces(file, path, dialect, notes)
        return _assemble(path, pieces, most_rows, dialect.names is not None, notes)


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def _assemble(
    path: Path, pieces: Iterator[Piece], most_rows: int, named: bool, notes: list[str]
) -> Table:
    parts, lines = [], []
    for columns, numbers in pieces:
        parts.append(columns)
        lines.append(numbers.astype(np.int32))
        if sum(map(len, lines)) > most_rows:
            raise AuditError(f"{path} has more than the limit of {most_rows:,} rows.")
    if not sum(map(len, lines)):
        raise AuditError(f"{path} has no rows of data.")
    columns = [Column.joined([part.pop(0) for part in parts]) for _ in range(len(parts[0]))]
    used = [c for c in columns if (c.codes < 0).any() or any(c.words) or (named and c.name)]
    return Table(str(path), used, np.concatenate(lines), named, notes)


def _delimited_pieces(
    file: IO[str], path: Path, dialect: Dialect, notes: list[str]
) -> Iterator[Piece]:
    for _ in range(dialect.skipped):
        file.readline()
    width = dialect.width
    names = dialect.names or [str(i + 1) for i in range(width)]
    names = names + [""] * (width - len(names))
    marks = dialect.decimals + ["."] * (width - len(dialect.decimals))
    # The parser takes one mark. Columns that use the other one arrive as text and are read here.
    comma = "," in marks and dialect.separator != ","
    size, first = max(1000, _CELLS_AT_ONCE // width), dialect.skipped + 1
    options = {
        "sep": r"\s+" if dialect.separator == " " else dialect.separator,
        "decimal": "," if comma else ".",
        "dtype": {i: str for i, mark in enumerate(marks) if mark == "," and not comma},
        "header": None,
        "names": range(width + _SPARE_COLUMNS),
        "skipinitialspace": dialect.separator != " ",
        "skip_blank_lines": False,
        "keep_default_na": False,
        "na_values": [""],
        "low_memory": False,
    }
    try:
        for frame in pd.read_csv(file, chunksize=size, **options):
            if not isinstance(frame.index, pd.RangeIndex):  # Pandas took extra cells as an index.
                raise AuditError(f"{path}, row {first}: more cells than the {width} columns.")
            lines, first = np.arange(first, first + len(frame)), first + len(frame)
            keep = _rows_of_data(frame, dialect, path, lines, notes)
            frame = frame if keep.all() else frame[keep]
            yield [_column(names[i], frame[i], marks[i]) for i in range(width)], lines[keep]
    except pd.errors.EmptyDataError:
        return
    except pd.errors.ParserError as error:
        if found := re.search(r"(?:line|row) (\d+)", str(error)):
            problem = "an unclosed quote" if "EOF" in str(error) else "more cells than columns"
            row = int(found[1]) + dialect.skipped + ("EOF" in str(error))
            raise AuditError(f"{path}, row {row}: {problem}.") from None
        raise AuditError(f"{path}: {error}") from None


def _column(name: str, values: pd.Series, mark: str) -> Column:
    if values.dtype.kind == "f":
        column = Column.of(name, values)
        return Column(name, column.numbers, column.codes, [""])  # Only an empty cell is NaN here.
    return Column.of(name, values if values.dtype.kind in "biu" else values.fillna(""), mark)


def _rows_of_data(
    frame: pd.DataFrame, dialect: Dialect, path: Path, lines: np.ndarray, notes: list[str]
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
    notes += [f"{path.name}: line {n} repeats the header, and was skipped." for n in lines[repeats]]
    return ~(empty.all(axis=1) | repeats)


def _json_pieces(file: IO[str], path: Path) -> Iterator[Piece]:
    rows, names = _json_rows(file, path), None
    while batch := list(itertools.islice(rows, 200_000)):
        names = names or list(dict.fromkeys(name for _, row in batch for name in row))
        columns = [Column.of(n, _json_values([row.get(n) for _, row in batch])) for n in names]
        yield columns, np.array([line for line, _ in batch])


def _json_values(values: list[Any]) -> np.ndarray:
    if set(map(type, values)) <= {bool, int, float}:
        return np.array(values, dtype=np.float64)
    return np.array(["" if value is None else str(value) for value in values], dtype=object)


def _json_rows(file: IO[str], path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line: JSON Lines, or one JSON list of objects or object of lists."""
    for line, text in enumerate(file, 1):
        if not text.strip():
            continue
        try:
            row = json.loads(text)
        except ValueError as error:
            if text.strip()[0] not in "[{" or line > 5 or (row := _whole_json(file)) is None:
                raise AuditError(f"{path}, row {line}: not valid JSON ({error}).") from None
        if isinstance(row, dict) and row and all(isinstance(v, list) for v in row.values()):
            if len({len(values) for values in row.values()}) > 1:
                raise AuditError(f"{path}: its lists have different lengths.")
            row = [dict(zip(row, v, strict=True)) for v in zip(*row.values(), strict=True)]
        for place, item in enumerate(row, 1) if isinstance(row, list) else [(line, row)]:
            yield place, item if isinstance(item, dict) else {"value": item}


def _whole_json(file: IO[str]) -> Any:
    file.seek(0)
    try:
        return json.load(file)
    except ValueError:
        return None
