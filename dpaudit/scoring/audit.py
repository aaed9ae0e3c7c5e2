"""From the user's scores or counts to a stored result."""

import math
from collections.abc import Sequence

from dpaudit.core.errors import AuditError, suggestion
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.samples import IndependentRuns, ManyCanaries
from dpaudit.results import provenance, store
from dpaudit.results.audit import Audit
from dpaudit.results.provenance import Provenance
from dpaudit.results.schema import Estimate
from dpaudit.scoring import sources
from dpaudit.scoring.sources import Source
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import ONE_RUN_ASSUMPTION, Evidence, Test
from dpaudit.verdicts.judge import judge

_DIRECTIONS = ("higher", "lower")
_THREAT_MODEL = "supplied-scores"
_INDEPENDENT = (
    "The bounds assume that each score comes from its own independent training run. If the scores "
    "are different records under one model, as from Privacy Meter or LiRA, use --one-run."
)
_FIXED = "The threshold behind the counts must have been fixed before these runs were scored."
_ONE_MODEL = "The scores are records of one model, not independent runs."


def conduct(
    source: Source,
    counts: Sequence[int] | None,
    claimed: ClaimSettings,
    direction: str | None,
    one_run: bool,
    out: store.Place | None,
) -> Audit:
    """Judge the scores of `source`, or else the confusion matrix `counts`."""
    if direction not in (None, *_DIRECTIONS):
        raise AuditError(f"direction: {suggestion(str(direction), _DIRECTIONS)}")
    options = source.options | {"direction": direction} | claimed.model_dump()
    if counts is None:
        evidence = _of_scores(source, claimed, direction, one_run)
    elif source.files or source.members is not None or one_run or direction:
        raise AuditError("counts: they take the place of scores, a direction and --one-run.")
    else:
        evidence = _of_counts(counts, claimed)
        options |= dict(zip(("tp", "fn", "fp", "tn"), map(str, counts), strict=True))
    words = [*source.files, "--one-run"] if one_run else source.files
    origin = Provenance(provenance.call("estimate", words, options), provenance.versions())
    return store.save_scored(judge(evidence, claimed.claim, claimed, origin), out)


def _of_counts(values: Sequence[int], claimed: ClaimSettings) -> Evidence:
    counts = sources.confusion_matrix(values)
    scores, member = sources.as_rows(counts.ranking)
    return Evidence(
        [Test(counts, scores[:, None], member[:, None])],
        _THREAT_MODEL,
        assumptions=[_FIXED, _INDEPENDENT],
        warnings=[_FIXED, _INDEPENDENT],
        upper=claimed.upper,
    )


def _of_scores(
    source: Source, claimed: ClaimSettings, direction: str | None, one_run: bool
) -> Evidence:
    read = source.read()
    member, warnings = read.member, list(read.notes)
    lower = direction == "lower"
    if direction is None and read.sounds_lower:
        lower = True
        warnings.append(f"Took a lower {read.name!r} to mean a member. --direction overrides that.")
    scores = -read.values if lower else read.values
    if member.all() or not member.any():
        world = "members" if member.all() else "non-members"
        raise AuditError(
            f"All {len(scores):,} scores are of one class, {world}. A bound needs both."
        )
    estimates: dict[str, Estimate] = {}
    if one_run or read.share_runs:
        if not one_run:
            warnings.append("Some rows share a run, so the one-run bounds were used.")
        sample = ManyCanaries(scores[None], member[None])
        test = Test(sample, sample.scores, sample.member)
        assumptions = [_ONE_MODEL, ONE_RUN_ASSUMPTION]
        estimates = metrics.of_one_run(sample, claimed)
    else:
        ranking = Ranking.of(scores[member], scores[~member])
        test = Test(IndependentRuns(ranking), scores[:, None], member[:, None])
        assumptions = [_INDEPENDENT]
        warnings.append(_INDEPENDENT)
    reversal = _reversal(test.sample.ranking, lower)
    return Evidence(
        [test],
        _THREAT_MODEL,
        assumptions=assumptions,
        warnings=[reversal, *warnings] if reversal else warnings,
        powerless=reversal and "The scores point the wrong way.",
        upper=claimed.upper,
        estimates=estimates,
    )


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
