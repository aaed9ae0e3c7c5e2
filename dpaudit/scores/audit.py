"""From the user's scores or counts to a stored result."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dpaudit.core import wrong_files
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.estimators.fixed_threshold import FixedThreshold
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.samples import IndependentRuns, ManyCanaries, Sample
from dpaudit.readers.scores import Scores
from dpaudit.results import provenance, store
from dpaudit.results.audit import Audit
from dpaudit.results.provenance import Provenance
from dpaudit.results.schema import GAUSSIAN_CONDITION, NOT_GAUSSIAN, Estimate
from dpaudit.scores import sources
from dpaudit.scores.sources import ScoreInputs
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import NO_DESIGN, ONE_RUN_ASSUMPTION, UNKNOWN_SPLIT, Evidence
from dpaudit.verdicts.judge import Policy, judge
from dpaudit.verdicts.tests import AttackTest, GuessTest, Test

_DIRECTIONS = ("higher", "lower")
_INDEPENDENT = (
    "The bounds assume that each score comes from its own independent training run. If the scores "
    "are different records under one model, as from Privacy Meter or LiRA, use --one-run."
)
_LOWER = (
    "The scores are called a loss or the like, so a lower one was taken to mean a member. "
    "--direction overrides that."
)
_FIXED = "The threshold behind the counts must have been fixed before these runs were scored."
_DECLARED = "The number of guesses must have been fixed before any membership was looked at."
_COINS = (
    "Bare counts cannot show whether the coins were fair. If they may not have been, as many "
    'guesses must say "out" as say "in".'
)
_BY_RUN = "Each run is taken to be an independent training, with several records that have coins."
_ONE_MODEL = "The scores are records of one model, not independent runs."


@dataclass(frozen=True)
class OneRun:
    """The arguments of `estimate` for the records of one model."""

    asked: bool
    guesses: int | None
    correct: int | None
    canaries: int | None

    @property
    def options(self) -> dict[str, int | None]:
        return {"guesses": self.guesses, "correct": self.correct, "canaries": self.canaries}

    @property
    def is_counts(self) -> bool:
        return self.correct is not None or self.canaries is not None

    def __post_init__(self) -> None:
        for key, value in self.options.items():
            if value is not None and not self.asked:
                raise AuditError(f"{key}: this is for the records of one model. Add --one-run.")
            if value is not None and not isinstance(value, numbers.Integral):
                raise AuditError(f"{key}: should be a whole number (got {value!r}).")


def run(
    source: ScoreInputs,
    counts: Sequence[int] | None,
    claimed: ClaimSettings,
    policy: Policy,
    direction: str | None,
    one_run: OneRun,
    out: store.Place | None,
) -> Audit:
    """Judge the scores of `source`, or else a confusion matrix or the counts of one run."""
    if direction not in (None, *_DIRECTIONS):
        raise AuditError(f"direction: {suggestion(str(direction), _DIRECTIONS)}")
    for file in (Path(one) for one in source.files if isinstance(one, str | Path)):
        if remedy := wrong_files.advice(file, "script", "recipe", "weights"):
            raise AuditError(f"estimate: {file} holds no scores. {remedy}")
    options = source.options | {"direction": direction} | claimed.model_dump() | one_run.options
    has_scores = source.files or source.members is not None or direction
    if counts is not None:
        if has_scores or one_run.asked:
            raise AuditError("counts: they take the place of scores, a direction and --one-run.")
        evidence = _of_counts(counts, claimed)
        options |= dict(zip(("tp", "fn", "fp", "tn"), map(str, counts), strict=True))
    elif one_run.is_counts:
        if has_scores:
            raise AuditError("correct: with --canaries, it takes the place of scores.")
        evidence = _of_guesses(one_run, claimed)
    else:
        evidence = _of_scores(source, claimed, direction, one_run)
    words = [*source.files, "--one-run"] if one_run.asked else source.files
    command = provenance.call("estimate", words, options | policy.options)
    named = [source.options.get(key) for key in ("members", "non_members", "memberships")]
    files = [file for one in named for file in (one if isinstance(one, list) else [one])]
    hashes = provenance.hashes(*source.files, *files)
    origin = Provenance("scores", command, provenance.versions(), hashes)
    return store.save_scored(judge(evidence, claimed.claim, claimed, origin, policy), out)


def _evidence(
    test: Test,
    claimed: ClaimSettings,
    assumptions: list[str],
    warnings: list[str],
    powerless: str | None = None,
    estimates: dict[str, Estimate] | None = None,
) -> Evidence:
    return Evidence(
        [test],
        "supplied-scores",
        assumptions=assumptions,
        warnings=[*warnings, NO_DESIGN] if claimed.claim else warnings,
        powerless=powerless,
        if_too_small="It needs more scores.",
        if_too_weak="It needs a stronger attack, or more scores.",
        upper=claimed.upper,
        estimates=estimates or {},
    )


def _of_guesses(one_run: OneRun, claimed: ClaimSettings) -> Evidence:
    found = sources.guess_counts(one_run.canaries, one_run.guesses, one_run.correct)
    return _evidence(
        GuessTest(found), claimed, [_DECLARED, ONE_RUN_ASSUMPTION], [_DECLARED, _COINS]
    )


def _of_counts(values: Sequence[int], claimed: ClaimSettings) -> Evidence:
    test = AttackTest.of_counts(sources.confusion_matrix(values))
    return _evidence(test, claimed, [_FIXED, _INDEPENDENT], [_FIXED, _INDEPENDENT])


def _of_scores(
    source: ScoreInputs, claimed: ClaimSettings, direction: str | None, one_run: OneRun
) -> Evidence:
    read = source.read()
    member, warnings, terms = read.member, list(read.notes), read.terms
    lower = direction == "lower"
    if direction is None and read.sound_lower:
        lower = True
        warnings.append(_LOWER)
    scores = -read.values if lower else read.values
    if member.all() or not member.any():
        world = "members" if member.all() else "non-members"
        raise AuditError(
            f"All {len(scores):,} scores are of one class, {world}. A bound needs both."
        )
    estimates: dict[str, Estimate] = {}
    rows = _rows_by_run(read.runs, len(scores), one_run.asked)
    is_unknown = terms.unknown_split and not one_run.asked
    if rows is None or is_unknown:
        ranking = Ranking.of(scores[member], scores[~member])
        sample: Sample = IndependentRuns(ranking, terms.copies)
        if terms.declared_threshold is not None and not lower:
            sample = FixedThreshold(ranking, terms.copies, terms.declared_threshold)
        test = AttackTest(sample, scores[:, None], member[:, None], weight=terms.alpha_share)
        assumptions = [] if is_unknown else [_INDEPENDENT]
        warnings += assumptions
    else:
        guesses = _declared(
            terms.declared_guesses if one_run.guesses is None else one_run.guesses, scores
        )
        if terms.copies > 1:
            raise AuditError("copies: this column needs one score for each run, and no --one-run.")
        if (len(rows) - 1) * rows.shape[1] > 20 and (member[rows] == member[rows[0]]).all():
            raise AuditError(
                "Every run has the same memberships, which fair coins would not give. Bounds from "
                "them would measure the difference between the two sets of records."
            )
        many = ManyCanaries(scores[rows], member[rows], terms.fair_coins, guesses)
        test = AttackTest(many, many.scores, many.member, weight=terms.alpha_share)
        assumptions = [_ONE_MODEL if len(rows) == 1 else _BY_RUN, ONE_RUN_ASSUMPTION]
        if not one_run.asked:
            warnings.append(f"Some rows share a run. {assumptions[0]}")
        if guesses is not None:
            assumptions.append(_DECLARED)
            warnings.append(_DECLARED)
        estimates = metrics.of_one_run(many, claimed) if len(rows) == 1 else {}
    reversal = _reversal(test.sample.ranking, lower)
    powerless = "The scores point the wrong way." if reversal else None
    warnings = [reversal, *warnings] if reversal else warnings
    return replace(
        _evidence(test, claimed, assumptions, warnings, powerless, estimates),
        read=[_what_was_read(read, lower)] if read.origin else [],
        no_bound=UNKNOWN_SPLIT.format(flag="--one-run") if is_unknown else None,
        gaussian_condition=NOT_GAUSSIAN if terms.not_gaussian else GAUSSIAN_CONDITION,
    )


def _what_was_read(read: Scores, lower: bool) -> str:
    members, count = int(read.member.sum()), len(read.member)
    words = (
        f"{count:,} scores, of {members:,} members and {count - members:,} non-members, from "
        f"{read.origin}. A member scores {'lower' if lower else 'higher'}."
    )
    terms = ", ".join(f"{key} = {value:g}" for key, value in read.terms.columns().items())
    return f"{words} The bounds allow for {terms}." if terms else words


def _rows_by_run(runs: np.ndarray | None, count: int, one_run: bool) -> np.ndarray | None:
    """[runs, canaries]: each run's rows, or None if every row is a run of its own.

    Runs of unequal sizes are taken as one, which together they are.
    """
    if one_run:
        return np.arange(count)[None]
    if runs is None or (sizes := np.unique(runs, return_counts=True)[1]).max() == 1:
        return None
    if sizes.min() < sizes.max():
        return np.arange(count)[None]
    return np.argsort(runs, kind="stable").reshape(len(sizes), -1)


def _declared(guesses: int | None, scores: np.ndarray) -> int | None:
    if guesses is not None and (guesses % 2 or not 2 <= guesses <= len(scores)):
        raise AuditError(
            f"guesses: should be an even number from 2 to the {len(scores):,} scores, as half go "
            f"to each end (got {guesses})."
        )
    return guesses


def _reversal(ranking: Ranking, lower: bool) -> str | None:
    """A warning if the scores point the wrong way.

    They are never flipped silently, as that would be a choice made on the scores.
    """
    deviation = math.sqrt(sum(1 / size for size in ranking.sizes) / 12)
    if ranking.auc > 0.5 - 3 * deviation:
        return None
    taken, other = _DIRECTIONS[::-1] if lower else _DIRECTIONS
    return (
        f"The direction looks reversed: members were taken to score {taken}, but score {other} "
        f"(AUC {ranking.auc:.3f}). If that is what the score means, use --direction {other}."
    )
