"""A table's columns as a model's inputs."""

import numpy as np

from dpaudit.core.errors import AuditError, listed
from dpaudit.readers import cells, quantities
from dpaudit.readers.columns import Column, Format, Table
from dpaudit.readers.files import MOST_CELLS, require_at_most

_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MOST_CATEGORIES = 1000
_MOST_BANDS = 20
"""The most categories that may look like numbers, as `18-25` and `2nd` do."""


def read(
    table: Table, columns: list[Column], form: Format, as_given: bool
) -> tuple[np.ndarray, str]:
    """The inputs [rows, features], and what they were made from, in words.

    For a model that exists they stay `as_given`: only its owner knows if it takes 24% as 0.24.
    """
    if not columns:
        raise AuditError(f"{table.source} has no feature columns beside the label.")
    features, names, width = [], [], 0
    for column in columns:
        values, kind = _feature(table, column, form, as_given, width)
        features.append(values)
        names.append(table.stored(column) + f" ({kind})" * bool(kind))
        width += values.shape[1]
    inputs = np.concatenate(features, axis=1, dtype=np.float64)
    return inputs, f"{width:,} features from {listed(names)}"


def _feature(
    table: Table, column: Column, form: Format, as_given: bool, width: int
) -> tuple[np.ndarray, str]:
    dropping = f"leave the column out with {form.dropping(table.handle(column))}."
    remedy = f"{'Write it as the model takes it' if as_given else 'Mend it'}, or {dropping}"
    values, kind = column.mapped(lambda word: _TRUTH.get(word, np.nan)), ""
    is_numeric = as_given or np.isfinite(values).mean() > 0.5
    if not is_numeric and (found := quantities.read(table, column, form)):
        values, kind = found
    if is_numeric or kind:
        table.require(column, np.isfinite(values), "a finite number", remedy)
        return values[:, None], kind
    codes, words = table.categories(column, "a category", remedy)
    where, rows = f"{table.source}: the column {table.quoted(column)}", len(codes)
    if len(words) > _MOST_BANDS and quantities.look_numeric(words):
        ways = {cells.shape(word): repr(word) for word in words}
        raise AuditError(
            f"{where} seems to hold amounts or dates, but in no one form that dpaudit reads: "
            f"{listed(ways.values(), 130)}. Write plain numbers or YYYY-MM-DD, or {dropping}"
        )
    if len(words) > min(_MOST_CATEGORIES, max(rows / 2, 2)):
        raise AuditError(
            f"{where} has {len(words):,} different texts, too many for categories. You can "
            f"{dropping}"
        )
    require_at_most(table.source, rows * (width + len(words)), MOST_CELLS, "cells, as indicators")
    return codes[:, None] == np.arange(len(words)), f"{len(words)} categories"
