"""The same columns in several tables, whatever their order in each."""

import re
from collections import Counter
from collections.abc import Sequence

from dpaudit.core.errors import AuditError, listed
from dpaudit.readers import cells
from dpaudit.readers.columns import Column, Format, Table


def matched(tables: list[Table], drop: Sequence[str], form: Format) -> list[list[Column]]:
    """Each table's columns in the order of the first's, without those that `drop` names.

    Tables without names are matched by position.
    """
    first = tables[0]
    if len({table.named for table in tables}) > 1:
        bare, named = (next(t for t in tables if t.named == way) for way in (False, True))
        raise unnamed(named.source, bare.source)
    if len(tables) == 1:
        dropped = {id(first.column(name, form.option("drop"))) for name in drop}
        return [[column for column in first.columns if id(column) not in dropped]]
    unwanted = {_key(_to_drop(tables, name, form)) for name in drop}
    shared = set.intersection(*({_key(column) for column in table.columns} for table in tables))
    keyed = [_by_key(table, unwanted, shared, form) for table in tables]
    for table, columns in zip(tables, keyed, strict=True):
        if columns.keys() != keyed[0].keys():
            raise _differing((first, keyed[0]), (table, columns), form)
    return [[columns[key] for key in keyed[0]] for columns in keyed]


def unnamed(named: object, bare: object) -> AuditError:
    return AuditError(
        f"{named} names its columns and {bare} does not, so they cannot be matched. Save both in "
        "the same way."
    )


def _key(column: Column) -> str:
    return re.sub(r"[\s_]+", "_", cells.tidy(column.name))


def _to_drop(tables: list[Table], name: str, form: Format) -> Column:
    owner = next((table for table in tables if table.called(name)), tables[0])
    return (owner.called(name) or [owner.column(name, form.option("drop"))])[0]


def _by_key(table: Table, unwanted: set[str], shared: set[str], form: Format) -> dict[str, Column]:
    """A data frame's index, which only some files may have, needs no match."""
    columns = [
        column
        for column in table.columns
        if _key(column) not in unwanted
        and (_key(column) in shared or not (table.named and column.is_index and column.is_unnamed))
    ]
    counts = Counter(map(_key, columns))
    if twice := {repr(column.name): None for column in columns if counts[_key(column)] > 1}:
        raise AuditError(
            f"{table.source} has more than one column called {listed(twice)}, so its columns "
            f"cannot be matched by name. Rename them, or leave them out with {form.option('drop')}."
        )
    return {_key(column): column for column in columns}


def _differing(
    one: tuple[Table, dict[str, Column]], other: tuple[Table, dict[str, Column]], form: Format
) -> AuditError:
    parts = [
        f"only {table.source} has {listed(names, 160)}"
        for (table, ours), (_, theirs) in ((one, other), (other, one))
        if (names := [table.quoted(c) for key, c in ours.items() if key not in theirs])
    ]
    return AuditError(
        f"The files need the same columns, but {', and '.join(parts)}. Make them agree, or leave "
        f"columns out with {form.option('drop')}."
    )
