"""Which column of a table of scores is which. One is taken only if no other could be meant."""

import math
import re

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.core.terms import Terms
from dpaudit.readers import cells
from dpaudit.readers.columns import Column, Table

_IN = "true t yes y in member members train training trained seen included positive wahr vrai"
_OUT = (
    "false f no n out nonmember nonmembers notmember test holdout heldout unseen excluded "
    "negative falsch faux"
)
_MEANINGS = dict.fromkeys(_IN.split(), 1.0) | dict.fromkeys(_OUT.split(), 0.0)
_MEMBERSHIP = re.compile(
    r"(is_?|was_|true_)?(in_)?(member(s|ships?)?|in|train(ed|ing)?|seen|included)"
    r"(_(set|data|flag|label|bit|true|status|mask))?|challenge_bits?|keep|solution|split|world"
)
_OPPOSITE = re.compile(r"(^|_)(non|not|out|held|hold|test|unseen|excluded)")
_SCORE = re.compile(
    r"(^|_)(scores?|loss(es)?|pred(ictions?|icted)?|guess(es)?|statistic|logit|conf\w*|llr)($|_)"
)
_BOOKKEEPING = re.compile(
    r"|(\w+_)?(id|idx|index|row|no|nr|run|seed|fold|epoch|step|label|class|y)s?"
)
_LOWER = re.compile(r"(^|_)(loss(es)?|nll|perplexity|ppl|entropy|error|distance)($|_)")
_NEGATED = re.compile(r"(^|_)(neg|negative|negated|minus)_")


def meaning(word: str) -> float:
    """1 for a word that means a member, 0 for one that means a non-member, and otherwise NaN."""
    return _MEANINGS.get(re.sub(r"[\W_]", "", word), math.nan)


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
    key = re.sub(r"(non|not|held|hold)_", r"\1", cells.name_key(name))
    sides = {meaning(word) for word in key.split("_") if len(word) > 1} & {0.0, 1.0}
    return sides.pop() if len(sides) == 1 else math.nan


def sounds_lower(name: str) -> bool:
    """Whether it names something that is lower for a member, such as a loss."""
    key = cells.name_key(name)
    return bool(_LOWER.search(key)) and not _NEGATED.search(key) and name[:1] != "-"


def membership_column(table: Table, columns: list[Column]) -> Column:
    columns = [c for c in columns if not _SCORE.search(c.key) and c.key not in Terms.RANGES]
    binary = [c for c in columns if is_binary(c)]
    named = [
        c
        for c in columns
        if _MEMBERSHIP.fullmatch(c.key)
        and not _OPPOSITE.search(c.key)
        and len({c.text(row) for row in range(min(len(c.codes), 1000))}) <= 8
    ]
    fitting = named or binary
    if len(fitting) != 1 or _OPPOSITE.search(fitting[0].key):
        raise _ambiguous(table, fitting or table.columns, "says who is a member", "--member-column")
    return fitting[0]


def score_column(table: Table, columns: list[Column]) -> Column:
    columns = [
        c
        for c in columns
        if not (c.is_index or c.key in Terms.RANGES)
        and not (_BOOKKEEPING.fullmatch(c.key) and c.is_whole)
        and (_SCORE.search(c.key) or np.isnan(c.numbers[:10_000]).mean() < 0.5)
    ]
    real = [c for c in columns if not c.is_whole]
    if len(real) == 1 == sum(bool(_SCORE.search(c.key)) for c in columns):
        columns = real if _SCORE.search(real[0].key) else columns
    fitting = [c for c in columns if c.key in ("score", "scores")] or columns
    if len(fitting) != 1:
        raise _ambiguous(table, fitting or table.columns, "holds the scores", "--score-column")
    return fitting[0]


def _ambiguous(table: Table, columns: list[Column], what: str, option: str) -> AuditError:
    names = ", ".join(repr(column.name[:40]) for column in columns[:20])
    return AuditError(
        f"{table.source}: cannot tell which column {what}, if any, among {names}. Name it with "
        f"{option}."
    )
