"""A file of records as a function of the user's would take it: a data frame, or arrays."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.readers import cells, files, tables
from dpaudit.readers.columns import Column, Format, Table

MOST_CELLS = 1_000_000
_TRUTH = {"true": True, "false": False}


def read(path: Path, form: Format) -> Any:
    """A table as a data frame, one array as itself, and several as a dict."""
    if form.sheet is not None:
        files.require_workbook([path], form.option("sheet"))
    if (arrays := files.read_arrays(path, MOST_CELLS)) is not None:
        return arrays if len(arrays) > 1 else next(iter(arrays.values()))
    if (frame := tables.read_parquet(path, MOST_CELLS)) is not None:  # It has its own types.
        return frame
    table = tables.read_table(path, MOST_CELLS, form)
    return pd.concat(
        [pd.Series(_typed(table, one), name=one.name) for one in table.columns], axis=1
    )


def _typed(table: Table, column: Column) -> Any:
    """Whole numbers, real numbers with NaN for a gap, truth values, or else text."""
    words, is_word = [cells.tidy(word) for word in column.words], column.codes >= 0
    if not is_word.any():
        if column.is_truth:
            return column.numbers.astype(bool)
        is_whole = column.is_whole and np.abs(column.numbers).max() < 2**53
        return column.numbers.astype(np.int64) if is_whole else column.numbers
    if set(words) <= cells.MISSING and not is_word.all():
        return column.numbers
    if is_word.mean() < 0.5:
        is_gap = column.mapped(lambda word: float(word in cells.MISSING)) == 1
        remedy = "Mend it, or save the table as Parquet, which keeps its columns' types."
        table.require(column, ~is_word | is_gap, "a number", remedy)
    if is_word.all() and set(words) <= _TRUTH.keys() | cells.BLANK:
        return [_TRUTH.get(words[code], math.nan) for code in column.codes]
    texts = [
        math.nan if tidy in cells.BLANK else w for w, tidy in zip(column.words, words, strict=True)
    ]
    return [
        texts[code] if code >= 0 else f"{number:.15g}"
        for code, number in zip(column.codes, column.numbers, strict=True)
    ]
