"""`estimate`: bounds from scores that the user already has. Nothing here imports torch."""

import math
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.api.results import Place, Result, published
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.estimators.counts import Counts
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.samples import IndependentRuns, Sample
from dpaudit.game import one_model, provenance, verdict
from dpaudit.game.evidence import Evidence
from dpaudit.game.result import Outcome
from dpaudit.game.stated import ClaimSettings
from dpaudit.readers import scores as reader

_DIRECTIONS = ("higher", "lower")
_INDEPENDENT = (
    "The bounds assume that each score comes from its own independent training run. If the scores "
    "are different records under one model, as from Privacy Meter or LiRA, use --one-run."
)
_FIXED = "The threshold behind the counts must have been fixed before these runs were scored."


def estimate(
    members: Any = None,
    non_members: Any = None,
    delta: float = 1e-5,
    confidence: float = 0.95,
    *,
    file: Place | Sequence[Place] | None = None,
    memberships: Place | None = None,
    counts: Sequence[int] | None = None,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    sample_rate: float | None = None,
    steps: int | None = None,
    false_alarm: float = 0.001,
    direction: str | None = None,
    one_run: bool = False,
    score_column: str | None = None,
    member_column: str | None = None,
    member_label: str | None = None,
    decimal: str | None = None,
    out: Place | None = None,
) -> Result:
    """Lower bounds on epsilon from membership scores, and a verdict if there is a claim.

    Give the scores in one of three ways: `members` and `non_members`; `file`; or `counts`.

    Args:
        members, non_members: Each world's scores, as arrays or as files.
        file: A table or NPZ of scores and memberships, or two files whose contents tell which is
            which. With `memberships`, a file of the scores alone.
        counts: (TP, FN, FP, TN) at a threshold that was fixed in advance.
        epsilon: The claim, if any. Or give `noise_multiplier`, `sample_rate` and `steps`.
        direction: Whether a member scores "higher" or "lower". The default is "higher", unless a
            file calls the scores a loss or the like.
        one_run: The scores are records of one model, each a member by a fair coin, and not
            independent runs.
        score_column, member_column, member_label, decimal: For a file that is ambiguous.
        out: A folder for the result and its report.
    """
    stated = ClaimSettings.among(locals())
    if direction not in (None, *_DIRECTIONS):
        raise AuditError(f"direction: {suggestion(str(direction), _DIRECTIONS)}")
    if decimal not in (None, ".", ","):
        raise AuditError("decimal: should be '.' or ','.")
    files = [Path(file)] if isinstance(file, str | os.PathLike) else [Path(f) for f in file or ()]
    reading = reader.Reading(score_column, member_column, member_label, decimal)
    given = {"members": members, "non_members": non_members, "memberships": memberships}
    given |= {"direction": direction, **vars(reading), **stated.model_dump()}
    tally = dict(
        zip(("tp", "fn", "fp", "tn"), () if counts is None else map(str, counts), strict=False)
    )
    command = provenance.call("estimate", [*files, *["--one-run"] * one_run], given | tally)
    context: dict[str, Any] = {
        "threat_model": "supplied-scores",
        "command": command,
        "versions": provenance.versions(),
    }
    if counts is not None:
        if files or members is not None or one_run or direction:
            raise AuditError("counts: they take the place of scores, a direction and --one-run.")
        return published(_judged(_counts(counts), stated, [_FIXED, _INDEPENDENT], context), out)

    scores = _gathered(members, non_members, files, memberships, reading)
    lower, notes = (
        direction == "lower" or (direction is None and scores.sounds_lower),
        list(scores.notes),
    )
    if lower and direction is None:
        notes.append(f"Took a lower {scores.name!r} to mean a member. --direction overrides that.")
    values = -scores.values if lower else scores.values
    if scores.member.all() or not scores.member.any():
        world = "members" if scores.member.all() else "non-members"
        raise AuditError(
            f"All {len(values):,} scores are of one class, {world}. A bound needs both."
        )
    if one_run or scores.share_runs:
        notes += ["Some rows share a run, so the one-run bounds were used."] * (not one_run)
        words = ["The scores are records of one model, not independent runs."]
        found = one_model.judge(
            values[None], scores.member[None], stated, words, warnings=notes, **context
        )
    else:
        sample = IndependentRuns(Ranking.of(values[scores.member], values[~scores.member]))
        found = _judged(sample, stated, [*notes, _INDEPENDENT], context, values, scores.member)
    return published(_checked_direction(found, lower), out)


def _gathered(
    members: Any,
    non_members: Any,
    files: list[Path],
    memberships: Place | None,
    reading: reader.Reading,
) -> reader.Scores:
    if isinstance(members, str | os.PathLike):
        files, members = [Path(members), *files], None
    second, second_is = (
        (memberships, "memberships") if memberships else (non_members, "non-members")
    )
    if members is None and len(files) == 1 and isinstance(second, str | os.PathLike):
        return reader.read_two(files[0], Path(second), reading, second_is)
    if members is None and second is None and len(files) in (1, 2):
        return (
            reader.read_two(files[0], files[1], reading, None)
            if files[1:]
            else reader.read_one(files[0], reading)
        )
    if files or memberships or members is None or non_members is None:
        raise AuditError(
            "estimate: give one file, or two, or both worlds' scores, or the four counts."
        )
    if (
        size := sum(len(w) for w in (members, non_members) if hasattr(w, "__len__"))
    ) > reader.MOST_SCORES:
        raise AuditError(f"estimate: {size:,} scores are over the limit of {reader.MOST_SCORES:,}.")
    ranking = Ranking.of(members, non_members)
    return reader.Scores(*_flattened(ranking), "score")


def _flattened(ranking: Ranking) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([ranking.members, ranking.non_members]), np.repeat(
        [True, False], ranking.sizes
    )


def _counts(values: Sequence[int]) -> Counts:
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


def _judged(
    sample: Sample,
    stated: ClaimSettings,
    warnings: list[str],
    context: dict[str, Any],
    *rows: np.ndarray,
) -> Evidence:
    claim = stated.claim
    assumptions = [words for words in warnings if words in (_FIXED, _INDEPENDENT)]
    outcome = verdict.judge(
        sample, stated, claim, stated.upper, assumptions=assumptions, warnings=warnings, **context
    )
    scores, member = rows or _flattened(sample.ranking)
    return Evidence(outcome, scores, member, claim.curve if claim else None)


def _checked_direction(found: Evidence, lower: bool) -> Evidence:
    """Trying the other direction silently would be a choice made on the scores."""
    outcome = found.outcome
    deviation = math.sqrt((1 / outcome.members + 1 / outcome.non_members) / 12)
    if outcome.auc > 0.5 - 3 * deviation:
        return found
    taken, other = _DIRECTIONS[::-1] if lower else _DIRECTIONS
    words = (
        f"The direction looks reversed: members were taken to score {taken}, but score {other} "
        f"(AUC {outcome.auc:.3f}). If that is what the score means, use --direction {other}."
    )
    changes: dict[str, Any] = {"warnings": [words, *outcome.warnings]}
    if outcome.verdict in ("consistent", "inconclusive"):
        changes |= {"verdict": "inconclusive", "cause": "The scores point the wrong way."}
    return Evidence(Outcome.like(outcome, **changes), found.scores, found.member, found.claim)
