"""Membership scores from other tools: one table, arrays, or two files."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.readers import cells
from dpaudit.readers.columns import Column, Table
from dpaudit.readers.files import read_arrays, read_table

MOST_SCORES = 20_000_000

_IN = "true t yes y in member members train training trained seen included positive wahr vrai"
_OUT = (
    "false f no n out nonmember nonmembers notmember test holdout heldout unseen excluded "
    "negative falsch faux"
)
_MEANINGS = dict.fromkeys(_IN.split(), 1.0) | dict.fromkeys(_OUT.split(), 0.0)
_LABEL_NAMES = (
    re.compile(
        r"(is_?)?member(s|ships?)?(_\w+)?|challenge_bits?|keep|solution|(is_)?in(_\w+)?|included"
    ),
    re.compile(r"labels?|split|world|y(_true)?|truth|bit|set"),
)
_SCORE_NAMES = re.compile(
    r"(^|_)(scores?|loss(es)?|predictions?|statistic|logit|confidence|llr)($|_)"
)
_LOWER = re.compile(r"(^|_)(loss(es)?|nll|perplexity|ppl|entropy|error|distance)($|_)")
_NEGATED = re.compile(r"(^-|(^|_)(neg|negative|negated|minus)_)")


@dataclass(frozen=True)
class Reading:
    """What the user says of a file, where it cannot be told."""

    score_column: str | None = None
    member_column: str | None = None
    member_label: str | None = None
    decimal: str | None = None


@dataclass(frozen=True)
class Scores:
    values: np.ndarray
    member: np.ndarray
    name: str
    """Of the scores' column or array."""
    notes: list[str] = field(default_factory=list)
    share_runs: bool = False
    """Whether the file says that some rows come from the same model."""

    @property
    def sounds_lower(self) -> bool:
        """Whether the name is that of something which is lower for a member, such as a loss."""
        key = cells.name_key(self.name)
        return bool(_LOWER.search(key)) and not _NEGATED.search(key) and self.name[:1] != "-"


def read_one(path: Path, reading: Reading) -> Scores:
    """Scores with their memberships, or the two worlds as two columns or arrays."""
    arrays = read_arrays(path, MOST_SCORES)
    if (
        arrays
        and len(arrays) == 2
        and not reading.member_column
        and (worlds := _two_worlds(list(arrays)))
    ):
        tables = [_of_arrays(path, {name: arrays[name]}, one_column=True) for name in worlds]
        return _joined([(t, t.columns[0]) for t in tables])
    table = (
        _of_arrays(path, arrays, False)
        if arrays
        else read_table(path, MOST_SCORES, reading.decimal)
    )
    named = {column.name: column for column in table.columns if not column.counts_rows}
    if len(named) == 2 and not reading.member_column and (worlds := _two_worlds(list(named))):
        return _joined([_until_blank(table, named[name]) for name in worlds])
    label = _label_column(table, reading)
    score = _score_column(table, reading, label)
    run = next((c for c in table.columns if cells.name_key(c.name) == "run"), None)
    shared = run is not None and bool(np.any(np.diff(np.sort(run.numbers)) == 0))
    return Scores(
        _numbers(table, score), _members(table, label, reading), score.name, table.notes, shared
    )


def read_two(first: Path, second: Path, reading: Reading, second_is: str | None) -> Scores:
    """`second_is` "non-members" or "memberships". If it is None, the contents must tell."""
    tables = [_one_column_table(path, reading) for path in (first, second)]
    binary = [len(t.columns) == 1 and not np.isnan(_labels(t.columns[0])).any() for t in tables]
    if second_is is None and any(binary) and len(tables[0].lines) == len(tables[1].lines):
        if all(binary):
            raise AuditError(
                f"{second} could hold non-members' scores or the memberships of {first}. Name it "
                "with --non-members or --memberships."
            )
        second_is, tables = "memberships", tables[::-1] if binary[0] else tables
    if second_is != "memberships":
        if second_is is None and _two_worlds([first.stem, second.stem]) == (
            second.stem,
            first.stem,
        ):
            tables.reverse()
        found = _joined([(table, _score_column(table, reading, None)) for table in tables])
        found.notes.append(
            f"Read {tables[0].source} as members and {tables[1].source} as non-members."
        )
        return found
    scores, labels = tables
    if len(scores.lines) != len(labels.lines):
        sizes = " and ".join(f"{len(table.lines):,}" for table in tables)
        raise AuditError(f"{first} and {second} should have a row for each run, but have {sizes}.")
    column, member = (
        _score_column(scores, reading, None),
        _members(labels, _label_column(labels, reading), reading),
    )
    notes = [
        *scores.notes,
        *labels.notes,
        f"Read {labels.source} as the memberships of {scores.source}.",
    ]
    return Scores(_numbers(scores, column), member, column.name, notes)


def _one_column_table(path: Path, reading: Reading) -> Table:
    if arrays := read_arrays(path, MOST_SCORES):
        return _of_arrays(path, arrays, one_column=True)
    table = read_table(path, MOST_SCORES, reading.decimal, one_column=True)
    if not table.named and len(table.lines) == 1:  # All the values on one line.
        return Table(
            table.source, [Column.joined(table.columns)], np.ones(len(table.columns), int), False
        )
    return table


def _of_arrays(path: Path, arrays: dict[str, np.ndarray], one_column: bool) -> Table:
    """One column for each array. A matrix is a table if it is alone, and else has a row of
    augmentations for each record, which are averaged."""
    columns, notes = [], []
    for name, array in arrays.items():
        if array.dtype.names:
            columns += [Column.of(part, array[part].ravel()) for part in array.dtype.names]
        elif array.ndim == 2 and len(arrays) == 1 and not one_column:
            across = array if array.shape[0] == 2 < array.shape[1] else array.T
            columns += [Column.of(str(i + 1), values) for i, values in enumerate(across[:64])]
        elif array.size > max(array.shape, default=1) and array.dtype.kind in "fiu":
            notes.append(
                f"{path.name}: averaged each row of {name!r}, whose shape is {array.shape}."
            )
            columns.append(Column.of(name, array.reshape(len(array), -1).mean(axis=1)))
        else:
            columns.append(Column.of(name, array.ravel()))
    labelled = [c for c in columns if _LABEL_NAMES[0].fullmatch(cells.name_key(c.name))]
    rows = len((labelled or columns)[0].numbers)
    kept = [column for column in columns if len(column.numbers) == rows]
    if len(kept) < min(2, len(columns)) or rows == 0:
        sizes = ", ".join(f"{column.name} {len(column.numbers):,}" for column in columns)
        raise AuditError(
            f"{path}: expected a score and a membership for each row, but the lengths are {sizes}."
        )
    return Table(str(path), kept, np.arange(1, rows + 1), True, notes)


def _meaning(word: str) -> float:
    return _MEANINGS.get(re.sub(r"[\W_]", "", word), math.nan)


def _two_worlds(names: list[str]) -> tuple[str, str] | None:
    """The members' name and the non-members', if they tell, as loss_train and loss_test do."""

    def side(name: str) -> float:
        key = re.sub(r"(non|not|held|hold)_", r"\1", cells.name_key(name))
        sides = {_meaning(word) for word in key.split("_") if len(word) > 1} & {0.0, 1.0}
        return sides.pop() if len(sides) == 1 else math.nan

    sides = {side(name): name for name in names}
    return (sides[1], sides[0]) if sides.keys() == {0, 1} else None


def _until_blank(table: Table, column: Column) -> tuple[Table, Column]:
    """One of two columns of unequal length."""
    blank = column.mapped(lambda word: math.inf if word == "" else 0) == math.inf
    filled = np.flatnonzero(~(blank & (column.codes >= 0)))
    end = filled[-1] + 1 if len(filled) else 0
    return table, Column(column.name, column.numbers[:end], column.codes[:end], column.words)


def _joined(worlds: list[tuple[Table, Column]]) -> Scores:
    values = [_numbers(table, column) for table, column in worlds]
    member = np.arange(len(values[0]) + len(values[1])) < len(values[0])
    notes = list(dict.fromkeys(note for table, _ in worlds for note in table.notes))
    return Scores(np.concatenate(values), member, worlds[0][1].name, notes)


def _labels(column: Column) -> np.ndarray:
    """1, 0, or NaN for a cell that says neither. With no zeros, -1 is a non-member."""
    values = column.mapped(_meaning)
    values = values if (values == 0).any() else np.where(values == -1, 0, values)
    return np.where((values == 0) | (values == 1), values, np.nan)


def _label_column(table: Table, reading: Reading) -> Column:
    if reading.member_column:
        return table.column(reading.member_column, "--member-column")
    columns = [c for c in table.columns if not c.counts_rows or len(table.columns) == 1]
    columns = [
        c
        for c in columns
        if not reading.score_column or c is not table.column(reading.score_column, "--score-column")
    ]
    binary = [c for c in columns if np.isfinite(_labels(c)[:10_000]).mean() > 0.8]
    for pattern in _LABEL_NAMES:
        named = [c for c in columns if pattern.fullmatch(cells.name_key(c.name))]
        named = [c for c in named if any(c is b for b in binary)] or [
            c for c in named if not _SCORE_NAMES.search(cells.name_key(c.name))
        ]
        if len(named) == 1:
            return named[0]
    if len(binary) == 1 and not re.search(
        r"(^|_)(non|not|out|test)", cells.name_key(binary[0].name)
    ):
        return binary[0]
    raise _ambiguous(table, "says who is a member", "--member-column")


def _score_column(table: Table, reading: Reading, label: Column | None) -> Column:
    if reading.score_column:
        return table.column(reading.score_column, "--score-column")
    others = [column for column in table.columns if column is not label]
    others = [column for column in others if not column.counts_rows] or others
    numeric = [column for column in others if np.isnan(column.numbers[:10_000]).mean() < 0.5]
    named = [column for column in others if _SCORE_NAMES.search(cells.name_key(column.name))]
    exact = [column for column in named if cells.name_key(column.name) in ("score", "scores")]
    for candidates in (others, exact, named, numeric):
        if len(candidates) == 1:
            return candidates[0]
    raise _ambiguous(table, "holds the scores", "--score-column")


def _ambiguous(table: Table, what: str, option: str) -> AuditError:
    names = ", ".join(repr(column.name[:40]) for column in table.columns[:20])
    return AuditError(
        f"{table.source}: cannot tell which column {what}, among {names}. Name it with {option}."
    )


def _numbers(table: Table, column: Column) -> np.ndarray:
    table.require(column, ~np.isnan(column.numbers), "a score that is a number and not NaN")
    return column.numbers


def _members(table: Table, column: Column, reading: Reading) -> np.ndarray:
    if reading.member_label is None:
        labels = _labels(column)
        table.require(
            column,
            ~np.isnan(labels),
            "a membership such as 1/0, true/false or in/out (see --member-label)",
        )
        return labels == 1
    wanted, words = cells.tidy(reading.member_label), sorted(set(map(cells.tidy, column.words)))
    codes = column.mapped(
        lambda word: math.nan if word in cells.MISSING else words.index(word) + 0.5
    )
    value = words.index(wanted) + 0.5 if wanted in words else cells.number(wanted, ".")
    member = codes == (value if not math.isnan(value) else _meaning(wanted))
    other = codes[~member][:1]
    table.require(
        column, member | np.isin(codes, other), f"{reading.member_label!r} or one other label"
    )
    return member
