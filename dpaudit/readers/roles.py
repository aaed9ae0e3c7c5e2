"""Which column of a table of scores is which. One is taken only if no other could be meant."""

import math
import re

import numpy as np

from dpaudit.core.errors import AuditError, listed
from dpaudit.core.terms import Terms
from dpaudit.readers import cells
from dpaudit.readers.columns import Column, Table

_IN = (
    "true t yes y in member members train training trained seen included positive wahr vrai present"
)
_OUT = (
    "false f no n out nonmember nonmembers notmember test holdout heldout unseen excluded "
    "negative falsch faux absent testing"
)
_MEANINGS = dict.fromkeys(_IN.split(), 1.0) | dict.fromkeys(_OUT.split(), 0.0)
_HELD_OUT = {"val", "validation", "dev", "eval"}
"""Words for the non-members that may also mean something else, as in `val_in`."""
_RECORD = r"(_(the_)?(canary|canaries|target|record|example|sample|point)|$)"
_MEMBERSHIP = re.compile(
    r"(is_?|was_|true_)?(in_)?(member(s|ships?)?|in|train(ed|ing)?|seen|included)"
    r"(_(set|data|flag|label|bit|true|status|mask))?|challenge_bits?|keep|solution|split|world"
)
_OPPOSITE = re.compile(r"(^|_)(non|not|out|held|hold|test|unseen|excluded)")
_NO_MEMBERSHIP = re.compile(r"(^|_)(class|correct|sex|gender)($|_)")
_SCORE = re.compile(
    r"(^|_)(scores?|loss(es)?|pred(ictions?|icted)?|guess(es)?|statistic|logit|conf\w*|llr)($|_)"
)
_BOOKKEEPING = re.compile(
    r"|(\w+_)?(id|idx|index|row|no|nr|run|seed|fold|epoch|step|label|class|y)s?"
)
_LOWER = re.compile(r"(^|_)(loss(es)?|nll|perplexity|ppl|entropy|error|distance)($|_)")
_CURVE = re.compile(r"(^|_)(fprs?|tprs?|thresholds?|roc)($|_)")
_NEGATED = re.compile(r"(^|_)(neg|negative|negated|minus)_")
NAME_THE_WORLDS = (
    "If two columns are the members' and the non-members' scores, name them with --in-column and "
    "--out-column."
)


def meaning(word: str) -> float:
    """1 for a word that means a member, 0 for one that means a non-member, and otherwise NaN."""
    word = re.sub(r"[\W_]", "", word)
    return 0.0 if word in _HELD_OUT else _MEANINGS.get(word, math.nan)


def memberships(column: Column) -> np.ndarray:
    """1, 0, or NaN for a cell that says neither. With no zeros, -1 is a non-member."""
    values = column.mapped(meaning)
    values = values if (values == 0).any() else np.where(values == -1, 0, values)
    return np.where((values == 0) | (values == 1), values, np.nan)


def is_binary(column: Column) -> bool:
    """Whether all its cells, or all but a few faulty ones, could be memberships."""
    return bool(len(column.codes) and np.isfinite(memberships(column)).mean() > 0.8)


def side(name: str) -> float:
    """The world that a name such as loss_train or non-members stands for, as `meaning` gives it."""
    key = re.sub(rf"(?<![a-z])(without|no){_RECORD}", "out", cells.name_key(name))
    key = re.sub(rf"(?<![a-z])with{_RECORD}", "in", key)
    words = {word for word in re.sub(r"(non|not|held|hold)_", r"\1", key).split("_") if word[1:]}
    if sides := {meaning(word) for word in words - _HELD_OUT} & {0.0, 1.0}:
        return sides.pop() if len(sides) == 1 else math.nan
    return 0.0 if words & {*_HELD_OUT, "valid"} else math.nan


def world_columns(table: Table) -> tuple[Column, Column] | None:
    """The members' and the non-members' scores, if two names say so and nothing else is a score."""
    if any(column.key in ("epoch", "step", "iteration") for column in table.columns):
        return None  # The losses of a training log are no records' scores.
    columns = [c for c in table.columns if not (c.is_index or _CURVE.search(c.key))]
    scores = [c for c in columns if not _is_bookkeeping(c) and (c.codes < 0).any()]
    sides = [_side_of(column) for column in scores]
    if (sides.count(1), sides.count(0)) != (1, 1):
        return None
    inside, outside = scores[sides.index(1)], scores[sides.index(0)]
    if is_binary(inside.until_blank()) != is_binary(outside.until_blank()):
        return None  # One is the membership.
    rows = min(len(inside.codes), len(outside.codes))
    others = [c for c in columns if math.isnan(_side_of(c)) and len(c.codes) >= rows]
    if any(is_binary(c) or not (_is_bookkeeping(c) or (c.codes >= 0).all()) for c in others):
        return None
    return inside, outside


def _side_of(column: Column) -> float:
    """In a path such as `test_run.members.loss`, the last key that names a world counts."""
    names = column.name.split(".") if column.leaf else [column.name]
    return next((s for s in map(side, reversed(names)) if not math.isnan(s)), math.nan)


def _is_bookkeeping(column: Column) -> bool:
    return bool(_BOOKKEEPING.fullmatch(column.key)) and column.is_whole


def is_known_name(column: Column) -> bool:
    """Whether its name is one that tools give to scores or memberships, and so is no title."""
    key, name = column.key, cells.tidy(column.name)
    is_loose = _SCORE.search(key) or _LOWER.search(key) or not math.isnan(_side_of(column))
    is_known = _MEMBERSHIP.fullmatch(key) or (is_loose and len(name.split()) == 1)
    return bool(is_known) and name not in map(cells.tidy, column.words)


def sounds_lower(name: str) -> bool:
    """Whether it names something that is lower for a member, such as a loss."""
    key = cells.name_key(name)
    return bool(_LOWER.search(key)) and not _NEGATED.search(key) and name[:1] != "-"


def is_loss(subject: str) -> bool:
    """Whether a file's subject is such a thing itself, as "loss" is and "loss attack" is not."""
    return sounds_lower(subject) and sounds_lower(cells.name_key(subject).rpartition("_")[2])


def membership_column(table: Table, columns: list[Column]) -> Column:
    columns = [c for c in columns if not _SCORE.search(c.key) and c.key not in Terms.RANGES]
    named = [
        c
        for c in columns
        if _MEMBERSHIP.fullmatch(c.key)
        and not _OPPOSITE.search(c.key)
        and len({c.text(row) for row in range(min(len(c.codes), 1000))}) <= 8
    ]
    fitting = named or [c for c in columns if is_binary(c) or _could_group(c)]
    if len(fitting) == 1 and (named or _speaks_for_itself(fitting[0])):
        return fitting[0]
    has_numbers = sum(1 for c in table.columns if (c.codes < 0).any() and not is_binary(c)) > 1
    more = f" {NAME_THE_WORLDS}" * (has_numbers and not named)
    what, option = "says who is a member", "--member-column"
    if not fitting and has_numbers and not any((c.codes >= 0).all() for c in table.columns):
        names = listed(map(table.quoted, table.columns))
        raise AuditError(f"{table.source}: no column {what}, among {names}.{more}")
    raise AuditError(_question(table, fitting or table.columns, what, option) + more)


def _could_group(column: Column) -> bool:
    """Whether it could sort the rows into the two worlds, in words or numbers of its own."""
    if column.key == "run" or not column.is_whole:
        return False
    says_member = any(meaning(cells.tidy(word)) == 1 for word in column.words)
    return says_member or 2 <= len(column.counts) <= min(8, len(column.codes) / 2)


def _speaks_for_itself(column: Column) -> bool:
    is_other = _OPPOSITE.search(column.key) or _NO_MEMBERSHIP.search(column.key)
    return is_binary(column) and not is_other


def score_column(table: Table, columns: list[Column]) -> Column:
    columns = [
        c
        for c in columns
        if not (c.is_index or c.key in Terms.RANGES)
        and not _is_bookkeeping(c)
        and (_SCORE.search(c.key) or np.isnan(c.numbers[:10_000]).mean() < 0.5)
    ]
    real = [c for c in columns if not c.is_whole]
    if len(real) == 1 == sum(bool(_SCORE.search(c.key)) for c in columns):
        columns = real if _SCORE.search(real[0].key) else columns
    fitting = [c for c in columns if c.key in ("score", "scores")] or columns
    if len(fitting) != 1:
        raise AuditError(
            _question(table, fitting or table.columns, "holds the scores", "--score-column")
        )
    return fitting[0]


def _question(table: Table, columns: list[Column], what: str, option: str) -> str:
    names = listed(map(table.quoted, columns))
    return (
        f"{table.source}: cannot tell which column {what}, if any, among {names}. Name it with "
        f"{option}."
    )
