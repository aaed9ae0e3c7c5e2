"""The ways in which scores can be given: as arrays, as files, or as bare counts."""

import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.estimators.counts import Counts
from dpaudit.estimators.one_run import Guesses
from dpaudit.estimators.ranks import Ranking
from dpaudit.readers import scores as reader
from dpaudit.results.store import Place


@dataclass(frozen=True)
class Source:
    """The arguments of `estimate` that say where the scores are."""

    members: Any
    non_members: Any
    file: Place | Sequence[Place] | None
    memberships: Place | None
    reading: reader.Reading

    def __post_init__(self) -> None:
        if self.reading.decimal not in (None, ".", ","):
            raise AuditError("decimal: should be '.' or ','.")

    @property
    def files(self) -> list[Path]:
        if isinstance(self.file, str | os.PathLike):
            return [Path(self.file)]
        return [Path(file) for file in self.file or ()]

    @property
    def options(self) -> dict[str, Any]:
        """The flags that give this source on the command line, beside its `files`."""
        worlds = {"members": self.members, "non_members": self.non_members}
        return worlds | {"memberships": self.memberships} | vars(self.reading)

    def read(self) -> reader.Scores:
        files, members, non_members = self.files, self.members, self.non_members
        if isinstance(members, str | os.PathLike):
            files, members = [Path(members), *files], None
        second, second_is = non_members, "non-members"
        if self.memberships:
            second, second_is = self.memberships, "memberships"
        if members is None and len(files) == 1 and isinstance(second, str | os.PathLike):
            return reader.read_two(files[0], Path(second), self.reading, second_is)
        if members is None and second is None and len(files) == 1:
            return reader.read_one(files[0], self.reading)
        if members is None and second is None and len(files) == 2:
            return reader.read_two(files[0], files[1], self.reading, None)
        if files or self.memberships or members is None or non_members is None:
            raise AuditError(
                "estimate: give one file, or two, or both worlds' scores, or the four counts."
            )
        size = sum(len(world) for world in (members, non_members) if hasattr(world, "__len__"))
        if size > reader.MOST_SCORES:
            raise AuditError(
                f"estimate: {size:,} scores are over the limit of {reader.MOST_SCORES:,}."
            )
        return reader.Scores(*as_rows(Ranking.of(members, non_members)), "score")


def as_rows(ranking: Ranking) -> tuple[np.ndarray, np.ndarray]:
    """Both worlds' scores in one array, and whether each is a member's."""
    scores = np.concatenate([ranking.members, ranking.non_members])
    return scores, np.repeat([True, False], ranking.sizes)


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
