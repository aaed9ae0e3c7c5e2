"""The ways in which scores can be given: as arrays, as files, or as bare counts."""

import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dpaudit.core.errors import AuditError
from dpaudit.estimators.counts import Counts
from dpaudit.estimators.one_run import Guesses
from dpaudit.estimators.ranks import Ranking
from dpaudit.readers import scores as reader
from dpaudit.readers.files import require_workbook
from dpaudit.results import migration
from dpaudit.results.store import Place


@dataclass(frozen=True)
class ScoreInputs:
    """The arguments of `estimate` that say where the scores are."""

    members: Any
    non_members: Any
    file: Place | Sequence[Place] | None
    memberships: Place | None
    reading: reader.ScoreOptions

    @property
    def files(self) -> list[Path]:
        if isinstance(self.file, str | os.PathLike):
            return [Path(self.file)]
        return [Path(file) for file in self.file or ()]

    @property
    def options(self) -> dict[str, Any]:
        """The flags that give this source on the command line, beside its `files`."""
        given = {"members": self.members, "non_members": self.non_members}
        # Scores from Python have no name on a command line.
        worlds = {k: _paths(v) or (None if v is None else object()) for k, v in given.items()}
        reading = vars(self.reading) | {"header": self.reading.header or None}
        reading["no_header"] = self.reading.header is False or None
        return worlds | {"memberships": self.memberships} | reading

    def read(self) -> reader.Scores:
        files, members, non_members = self.files, self.members, self.non_members
        inside, outside = _paths(members), _paths(non_members)
        if self.reading.sheet is not None:
            others = [*inside, *outside, *_paths(self.memberships)]
            require_workbook([*files, *others], "--sheet")
        if self.reading.in_column and (len(files) != 1 or inside or outside or self.memberships):
            raise AuditError("--in-column: it is for one file that holds both worlds.")
        if inside:
            files, members = [*inside, *files], None
        if members is None and files and outside and not self.memberships:
            return reader.read_worlds(files, outside, self.reading)
        if members is None and non_members is None:
            if self.memberships and len(files) == 1:
                return reader.read_apart(files[0], Path(self.memberships), self.reading)
            if not self.memberships and len(files) == 1:
                return _with_stored_copies(reader.read_one(files[0], self.reading), files[0])
            if not self.memberships and len(files) == 2 and len(inside) < 2:
                return reader.read_two(files[0], files[1], self.reading, not inside)
        if files or self.memberships or members is None or non_members is None:
            raise AuditError(
                "estimate: give one file, or two, or both worlds' scores, or the four counts."
            )
        size = sum(len(world) for world in (members, non_members) if hasattr(world, "__len__"))
        if size > reader.MOST_SCORES:
            raise AuditError(
                f"estimate: {size:,} scores are over the limit of {reader.MOST_SCORES:,}."
            )
        return reader.Scores(*Ranking.of(members, non_members).as_rows())


def _paths(world: Any) -> list[Path]:
    """The files that a world is given as, if it is not given as scores."""
    given = world if isinstance(world, list | tuple) else [world]
    if isinstance(world, list | tuple) and not all(map(_is_path, world)):
        return []
    return [Path(one) for one in given if isinstance(one, str | os.PathLike)]


def _is_path(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.exists(value))


def _with_stored_copies(scores: reader.Scores, path: Path) -> reader.Scores:
    copies = migration.copies_beside(path)
    return replace(scores, terms=replace(scores.terms, copies=copies)) if copies else scores


def confusion_matrix(values: Sequence[int]) -> Counts:
    """Validate the user's (TP, FN, FP, TN)."""
    try:
        counts = Counts(*map(operator.index, values))
    except TypeError:
        raise AuditError("counts: give all four whole numbers, TP, FN, FP and TN.") from None
    if min(values) < 0 or min(counts.sizes) == 0 or counts.runs > reader.MOST_SCORES:
        raise AuditError(
            "counts: none may be negative, each world needs a run, and their total may be at most "
            f"{reader.MOST_SCORES:,}."
        )
    return counts


def guess_counts(canaries: int | None, guesses: int | None, correct: int | None) -> Guesses:
    """Validate the user's counts from one run."""
    if canaries is None or guesses is None or correct is None:
        raise AuditError("correct: bare one-run counts need --guesses, --correct and --canaries.")
    if not 0 <= correct <= guesses <= canaries <= reader.MOST_SCORES or guesses == 0:
        raise AuditError(
            "guesses: there must be at least one, with 0 <= correct <= guesses <= canaries <= "
            f"{reader.MOST_SCORES:,} (got {correct}, {guesses} and {canaries})."
        )
    return Guesses(int(canaries), int(guesses), int(correct))
