"""A file of texts: one on each line, or a column of a table."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpaudit.core.errors import AuditError
from dpaudit.readers import files

MOST_TEXTS = 1_000_000


def read_texts(path: Path, drop: Sequence[str] = ()) -> list[str]:
    """A table's texts are in its column `text`, or else in its only column of words."""
    import pandas as pd

    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with files.opened(path) as file:
        if suffix == ".parquet":
            return _column(pd.read_parquet(file), path, drop)
        text = files.read_text(file, path, MOST_TEXTS).removeprefix("\ufeff")
        if suffix in (".csv", ".tsv"):
            separator = "\t" if suffix == ".tsv" else ","
            table = pd.read_csv(io.StringIO(text), sep=separator, keep_default_na=False)
            if not isinstance(table.index, pd.RangeIndex) or ";" in table.columns[0]:
                raise AuditError(f"{path} needs a header, and {separator!r} between its columns.")
            return _column(table, path, drop)
        rows: Any = [line for line in text.split("\n") if line.strip()]
        if suffix in (".json", ".jsonl"):
            rows = json.loads(text) if text.lstrip()[:1] == "[" else [*map(json.loads, rows)]
        rows = [row if isinstance(row, dict) else {"text": row} for row in rows]
        return _column(pd.DataFrame(rows), path, drop)


def _column(table: Any, path: Path, drop: Sequence[str]) -> list[str]:
    names = [name for name in table.columns if name not in drop]
    names = [name for name in names if all(isinstance(cell, str) for cell in table[name])]
    names = [name for name in names if str(name).strip().lower() == "text"] or names
    if len(names) != 1:
        raise AuditError(
            f"{path} has {len(names)} columns that could be its texts. Call theirs 'text', or "
            "leave the others out with --drop."
        )
    if not (texts := [cell.strip() for cell in table[names[0]] if cell.strip()]):
        raise AuditError(f"{path} has no text.")
    return texts
