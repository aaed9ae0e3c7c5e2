"""Which column of training data is the label, and its classes."""

import itertools
import re
from collections.abc import Iterable

import numpy as np

from dpaudit.core.errors import AuditError, listed
from dpaudit.readers import cells
from dpaudit.readers.columns import Column, Format, Table

NAMES = ("label", "labels", "target", "targets", "class", "y")
_RIVAL = re.compile(r"(^|_)(labels?|targets?|outcome)($|_)")
_FEW = 20


def find(table: Table, columns: list[Column], form: Format, as_given: bool) -> Column:
    """The label among `columns`, if no other could be meant."""
    named = [column for column in columns if column.key in NAMES]
    others = [column for column in columns if column.key not in NAMES and not column.is_index]
    if not named:
        fitting = [column for column in others if _could_be_label(column, as_given)]
    else:
        # A passenger has a class, and a point has an x and a y.
        key = named[0].key
        is_loose = key == "class" or (key == "y" and any(c.key == "x" for c in others))
        rivals = [c for c in others if is_loose or _RIVAL.search(c.key)]
        fitting = named + [
            c for c in rivals if _could_be_label(c, as_given) and len(c.counts) <= _FEW
        ]
    if len(fitting) != 1:
        raise question(table.source, map(table.quoted, fitting or columns), form)
    return fitting[0]


def find_in_matrix(matrix: np.ndarray, source: object, form: Format, as_given: bool) -> int:
    """The index of the only column that could be the label."""
    columns = (Column.of("", values) for values in matrix.T)
    places = (i for i, column in enumerate(columns) if _could_be_label(column, as_given))
    if len(fitting := list(itertools.islice(places, 2))) != 1:
        raise AuditError(
            f"{source}: cannot tell which column is the label. Give its number, from 1 to "
            f"{matrix.shape[1]}, with {form.option('label')}."
        )
    return fitting[0]


def question(
    source: object, names: Iterable[str], form: Format, what: str = "column"
) -> AuditError:
    return AuditError(
        f"{source}: cannot tell which {what} is the label, among {listed(names)}. Name it with "
        f"{form.option('label')}."
    )


def _could_be_label(column: Column, as_given: bool) -> bool:
    """Whether its values repeat, and all but a few faulty ones are words or whole numbers.

    Training needs two classes, but records for a model that exists may all be of one.
    """
    if (np.abs(np.modf(column.numbers)[0]) > 0).mean() >= 0.2:
        return False
    return not _are_lone(counts := column.counts) and (as_given or len(counts) > 1)


def _are_lone(counts: np.ndarray) -> bool:
    return bool((counts == 1).sum() > max(10, counts.sum() / 2))


def classes(table: Table, column: Column, form: Format, as_given: bool) -> tuple[np.ndarray, int]:
    """Each row's class, numbered in sorted order unless `as_given`, and how many there are."""
    option = f"{form.option('label')} names the label's column."
    remedy = f"dpaudit reads classes, not real-valued targets. {option}"
    table.require(column, (column.codes >= 0) | (column.numbers % 1 == 0), "a class", remedy)
    labels, names = table.categories(column, "a class", "Fill it in, or remove the row.")
    if as_given:
        table.require(column, column.numbers >= 0, "a class index", option)
        return column.numbers.astype(int), len(names)
    if len(names) < 2 or _are_lone(counts := np.bincount(labels)):
        raise AuditError(
            f"{table.source}: the label {table.quoted(column)} has {len(names):,} different values "
            f"in {len(labels):,} records. {remedy}"
        )
    spellings = {word for word in column.words if cells.tidy(word) not in cells.BLANK}
    if len(spellings) > len(set(map(cells.tidy, spellings))):
        table.notes.append("The label's classes that differ only in case were joined.")
    if lone := (counts == 1).sum():
        table.notes.append(f"The label has only one record in {lone:,} of its classes.")
    return labels, len(names)
