"""Files of records: reading one, and writing other records in its place."""

import csv
import gzip
import io
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dpaudit.core.errors import AuditError


def change(path: Path, changed: Callable[[Any], Any]) -> None:
    """Replace the file's records by what `changed` makes of them."""
    if path.suffix.lower() == ".gz":
        with tempfile.TemporaryDirectory() as folder:
            (plain := Path(folder, path.stem)).write_bytes(gzip.decompress(path.read_bytes()))
            change(plain, changed)
            path.write_bytes(gzip.compress(plain.read_bytes(), 1, mtime=0))
        return
    read, write = _format_of(path)
    if (content := changed(data := read(path))) is not data:
        write(content)


def _format_of(path: Path) -> tuple[Callable[[Path], Any], Callable[[Any], Any]]:
    """How to read a file of records, and how to write others in its place."""
    import pandas as pd

    suffix = path.suffix.lower()
    if suffix == ".npy":
        return np.load, lambda array: np.save(path, array)
    if suffix == ".npz":
        return lambda path: dict(np.load(path)), lambda arrays: np.savez(path, **arrays)
    if suffix in (".pt", ".pth"):
        return lambda path: torch.load(path, weights_only=True), lambda data: torch.save(data, path)
    if suffix == ".parquet":
        return pd.read_parquet, lambda frame: frame.to_parquet(path)
    if suffix == ".jsonl":
        return (
            lambda path: [
                json.loads(line) for line in path.read_bytes().splitlines() if line.strip()
            ],
            lambda rows: path.write_text("".join(f"{json.dumps(row)}\n" for row in rows)),
        )
    if suffix not in (".csv", ".tsv", ".txt"):
        raise AuditError(
            f"--data: {path.name} is no CSV, TSV, JSON Lines, Parquet, NPY, NPZ or PT file. Mark "
            "the data in the script instead, with dpaudit.private(...)."
        )
    return _delimited(path)


def _delimited(path: Path) -> tuple[Callable[[Path], Any], Callable[[Any], Any]]:
    """Text keeps its title, its header and the spelling of every cell that does not change."""
    from dpaudit.readers import cells, dialect
    from dpaudit.readers.columns import Format

    lines = path.read_bytes().decode("latin-1").splitlines()
    found = dialect.sniff(lines[:1000], path.name, Format())
    rows = [
        row for row in csv.reader(lines[found.skipped :], delimiter=found.separator) if any(row)
    ]
    if len(set(map(len, rows))) != 1:
        raise AuditError(f"--data: the rows of {path.name} differ in their number of cells.")

    def column(texts: tuple[str, ...]) -> Any:
        is_real = all(map(cells.is_number, texts)) and any("." in text for text in texts)
        return (
            np.array(texts, float) if is_real and not any("," in t for t in texts) else list(texts)
        )

    def write(columns: Mapping[str, Any]) -> None:
        text = io.StringIO()
        text.writelines(f"{line}\n" for line in lines[: found.skipped])
        writer = csv.writer(text, delimiter=found.separator, lineterminator="\n")
        for old, new in zip(rows, zip(*columns.values(), strict=True), strict=False):
            writer.writerow(
                o if isinstance(n, float) and float(o) == n else n
                for o, n in zip(old, new, strict=True)
            )
        path.write_bytes(text.getvalue().encode("latin-1"))

    names = found.names if found.names and len(set(found.names)) == len(rows[0]) else None
    columns = map(column, zip(*rows, strict=True))
    return lambda _: dict(zip(names or map(str, range(len(rows[0]))), columns, strict=True)), write
