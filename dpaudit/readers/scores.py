"""Membership scores from other tools: in one file, in one for each world, or beside their coins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from dpaudit.core.errors import AuditError, listed
from dpaudit.core.terms import Terms
from dpaudit.readers import cells, quantities, roles
from dpaudit.readers.columns import Column, Format, Table
from dpaudit.readers.files import read_arrays, require_at_most

MOST_SCORES = 20_000_000

_World = list[tuple[Table, Column]]


@dataclass(frozen=True)
class ScoreOptions:
    """What the user says of a file, where it cannot be told."""

    score_column: str | None = None
    member_column: str | None = None
    member_label: str | None = None
    decimal: str | None = None
    header: bool | None = None
    sheet: str | None = None
    in_column: str | None = None
    out_column: str | None = None

    def __post_init__(self) -> None:
        self.form()
        if (self.in_column is None) != (self.out_column is None):
            raise AuditError("--in-column and --out-column: give both, one for each world.")
        if self.in_column and (self.score_column or self.member_column or self.member_label):
            raise AuditError(
                "--in-column: with --out-column, it takes the place of --score-column, "
                "--member-column and --member-label."
            )

    def form(self, one_column: bool = False) -> Format:
        return Format(self.decimal, self.header, self.sheet, one_column=one_column)


@dataclass(frozen=True)
class Scores:
    values: np.ndarray
    member: np.ndarray
    sound_lower: bool = False
    """Whether the file calls the scores a loss or the like."""
    origin: str = ""
    """Where the scores and the memberships were found, in words that quote no cell."""
    notes: list[str] = field(default_factory=list)
    runs: np.ndarray | None = None
    """The model of each row, if the file says so."""
    terms: Terms = field(default_factory=Terms)


def read_one(path: Path, reading: ScoreOptions) -> Scores:
    """Scores with their memberships, or the two worlds as two columns or arrays."""
    table = _table(path, reading, one_column=False)
    if reading.in_column and reading.out_column:
        inside = table.column(reading.in_column, "--in-column")
        if inside is (outside := table.column(reading.out_column, "--out-column")):
            raise AuditError("--out-column: it names the same column as --in-column.")
        return _of_worlds([(table, inside)], [(table, outside)], reading)
    is_told = reading.member_column or reading.score_column
    if not is_told and (pair := roles.world_columns(table)):
        return _of_worlds([(table, pair[0])], [(table, pair[1])], reading)
    if len(table.columns) == 1:
        raise AuditError(
            f"{path} has one column. Give the memberships with --memberships, or the other world "
            "with --non-members."
        )
    label = _label(table, reading)
    others = [c for c in table.columns if c is not label and len(c.codes) == len(label.codes)]
    if not others:
        raise AuditError(
            f"{path}: each score needs a membership, but the lengths are {table.lengths}. "
            f"{roles.NAME_THE_WORLDS}"
        )
    score = _score(table, others, reading)
    if len(score.codes) != len(label.codes):
        raise AuditError(f"{path}: {score.name!r} and {label.name!r} have different lengths.")
    named = {column.key: column for column in others}
    origin = f"{path}: the score is {table.stored(score)} and the membership {table.stored(label)}"
    run = named.get("run")
    runs = None if run is None else np.where(run.codes < 0, run.numbers, -0.5 - run.codes)
    values, member = _numbers(table, score, reading), _members(table, label, reading)
    return Scores(
        values, member, _sounds_lower(table, score), origin, table.notes, runs, _terms(table, named)
    )


def read_worlds(
    members: Sequence[Path], non_members: Sequence[Path], reading: ScoreOptions
) -> Scores:
    """Each world's scores, joined from its files."""
    paths, parts = [*members, *non_members], []
    if len({path.resolve() for path in paths}) < len(paths):
        raise AuditError("members: a file is named twice, so its scores would count twice.")
    for path in paths:
        table = _table(path, reading, one_column=True)
        parts.append((table, _score(table, table.columns, reading)))
        require_at_most("estimate", sum(len(c.codes) for _, c in parts), MOST_SCORES, "scores")
    return _of_worlds(parts[: len(members)], parts[len(members) :], reading)


def read_apart(scores: Path, memberships: Path, reading: ScoreOptions) -> Scores:
    """The scores from one file, and their memberships from another."""
    table, labels = (_table(path, reading, one_column=True) for path in (scores, memberships))
    score, label = _score(table, table.columns, reading), _label(labels, reading, alone=True)
    if len(score.codes) != len(label.codes):
        sizes = f"{len(score.codes):,} and {len(label.codes):,}"
        raise AuditError(
            f"{scores} and {memberships} should have as many rows, but have {sizes}. If they are "
            "the two worlds, name them with --members and --non-members."
        )
    origin = f"{scores}: the score is {table.stored(score)} and the membership is in {memberships}"
    values, member = _numbers(table, score, reading), _members(labels, label, reading)
    notes = [*table.notes, *labels.notes]
    return Scores(values, member, _sounds_lower(table, score), origin, notes)


def read_two(first: Path, second: Path, reading: ScoreOptions, by_name: bool) -> Scores:
    """Two files, whose contents tell which is which. The members come first, but for `by_name`."""
    columns = [_table(path, reading, one_column=True).columns for path in (first, second)]
    columns = [[column for column in some if not column.is_index] for some in columns]
    binary = [len(c) == 1 and roles.is_binary(c[0]) for c in columns]
    if all(binary) and len(columns[0][0].codes) == len(columns[1][0].codes):
        raise AuditError(
            f"{second} could hold non-members' scores or the memberships of {first}. Name it with "
            "--non-members or --memberships."
        )
    if binary[0] != binary[1]:
        return read_apart(*((second, first) if binary[0] else (first, second)), reading)
    if by_name and (roles.side(first.stem), roles.side(second.stem)) == (0, 1):
        first, second = second, first
    return read_worlds([first], [second], reading)


def _table(path: Path, reading: ScoreOptions, one_column: bool) -> Table:
    """A lone matrix is a table. Any other has a row of augmentations for each record."""
    if (arrays := read_arrays(path, 3 * MOST_SCORES)) is None:
        from dpaudit.readers.tables import read_table  # Pandas is slow to import.

        table = read_table(path, MOST_SCORES, reading.form(one_column))
        told = reading.score_column, reading.member_column, reading.in_column, reading.out_column
        typed = [column for name in told if name for column in table.called(name)]
        return table.vouched([*typed, *filter(roles.is_known_name, table.columns)])
    columns, notes = [], []
    for name, array in arrays.items():
        if array.dtype.names:
            columns += [Column.of(part, array[part].ravel()) for part in array.dtype.names]
        elif array.ndim == 2 and len(arrays) == 1 and not one_column:
            across = array if array.shape[0] == 2 < array.shape[1] else array.T
            require_at_most(path, len(across), 64, "columns")
            columns += [Column.of(str(i + 1), values) for i, values in enumerate(across)]
        elif array.size > max(array.shape, default=1) and array.dtype.kind in "fiu":
            notes.append(f"{path.name}: averaged each row of {name!r}, of shape {array.shape}.")
            columns.append(Column.of(name, array.reshape(len(array), -1).mean(axis=1)))
        elif array.ndim:
            require_at_most(path, array.size, MOST_SCORES, "scores")
            columns.append(Column.of(name, array.ravel()))
    return replace(Table.of(path, columns), notes=notes).vouched(columns)


def _label(table: Table, reading: ScoreOptions, alone: bool = False) -> Column:
    if reading.member_column:
        return table.column(reading.member_column, "--member-column")
    if len(table.columns) == 1:
        return table.columns[0]
    score = None if alone else reading.score_column and _score(table, [], reading)
    return roles.membership_column(table, [c for c in table.columns if c is not score])


def _score(table: Table, columns: list[Column], reading: ScoreOptions) -> Column:
    if reading.score_column:
        return table.column(reading.score_column, "--score-column")
    if len(columns) == len(table.columns) == 1:
        return columns[0]
    return roles.score_column(table, columns)


def _sounds_lower(table: Table, column: Column) -> bool:
    return roles.sounds_lower(column.name) or roles.is_loss(table.subject)


def _of_worlds(members: _World, non_members: _World, reading: ScoreOptions) -> Scores:
    parts = [*members, *non_members]
    lower = {_sounds_lower(*part) for part in parts}
    if len(lower) > 1 and not reading.in_column:
        names = listed(dict.fromkeys(repr(column.name) for _, column in parts))
        raise AuditError(f"{names} seem to be different kinds of score. Give them one name.")
    is_padded = members[0][0] is non_members[0][0]  # As the shorter of one table's columns is.
    values = [_numbers(table, column, reading, is_padded) for table, column in parts]
    member = np.arange(sum(map(len, values))) < sum(map(len, values[: len(members)]))
    places = [
        " and ".join(f"{table.stored(column)} of {table.source}" for table, column in world)
        for world in (members, non_members)
    ]
    notes = list(dict.fromkeys(note for table, _ in parts for note in table.notes))
    origin = f"{places[0]} as members, and {places[1]} as non-members"
    return Scores(np.concatenate(values), member, any(lower), origin, notes)


def _numbers(
    table: Table, column: Column, reading: ScoreOptions, is_padded: bool = False
) -> np.ndarray:
    values = column.numbers
    if (column.codes >= 0).any() and (found := quantities.read(table, column, reading.form())):
        values = found[0] if found[1] == "amounts" else values
    values = values[: len(column.until_blank().codes)] if is_padded else values
    table.require(column, ~np.isnan(values), "a score that is a number and not NaN")
    return values


def _members(table: Table, column: Column, reading: ScoreOptions) -> np.ndarray:
    if reading.member_label is None:
        labels, expected = roles.memberships(column), "1/0, true/false or in/out"
        remedy = "Name the value that means a member with --member-label, or see --member-column."
        table.require(column, ~np.isnan(labels), expected, remedy)
        return labels == 1
    wanted, words = cells.tidy(reading.member_label), sorted(set(map(cells.tidy, column.words)))
    codes = column.mapped(lambda word: math.nan if word in cells.BLANK else words.index(word) + 0.5)
    value = words.index(wanted) + 0.5 if wanted in words else cells.number(wanted, ".")
    member = codes == (value if not math.isnan(value) else roles.meaning(wanted))
    is_known = member | np.isin(codes, codes[~member][:1])
    table.require(column, is_known, f"{reading.member_label!r} or one other label")
    return member


def _terms(table: Table, named: dict[str, Column]) -> Terms:
    """The constant columns that dpaudit adds to its own scores."""
    found = {}
    for key, (kind, least, most) in Terms.RANGES.items():
        if column := named.get(key):
            values = column.mapped(roles.meaning)
            good = (values == values[0]) & (least <= values) & (values <= most)
            table.require(column, good, f"one number from {least:g} to {most:g} in every row")
            found[key] = kind(values[0])
    return Terms(**found)
