"""The premise `preprocessing`: a marked record changes one row, and the steps that hold it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

import numpy as np
from scipy import stats

from dpaudit.tracing.ledger import Ledger, NoisedStep
from dpaudit.tracing.pairs import PairedRun, Runs
from dpaudit.tracing.premises.faults import Fault, at, crashed

_PREMISE: Final = "preprocessing"
_UNMOVED = 1e-5
_UNSPLIT = 0.97  # If a table has more of the marked records, no split is taken to follow a filter.
_STATISTIC = "Take statistics from public data, or fix them beforehand."
_FILTER = (
    "The number of records may depend on their content, as under a filter. Filter before marking "
    "the data."
)
_SPLIT = "If a random split follows a filter, split first."
_ONE_ROW = "Let each record give one row, and no copies, and take statistics from public data."


def reshaped(pair: PairedRun) -> str | None:
    """A tensor whose shape depends on the marked data."""
    for _, ours, theirs in pair.outputs():
        for key, shape in ours.shapes.items():
            if theirs.shapes.get(key, shape) != shape:
                return key
    return None


def _digests(ledger: Ledger) -> list[np.ndarray]:
    """Those of the records in each distinct table."""
    tables = (table.digests for table in ledger.tables.values() if table.digests is not None)
    return list({digests.tobytes(): digests for digests in tables}.values())


def changed_rows(pair: PairedRun) -> tuple[int, int]:
    """How many sampled rows are new or gone, and how many there are."""
    ours, theirs = _digests(pair.reference), _digests(pair.other)
    return max(_lacking(ours, theirs), _lacking(theirs, ours)), max(map(len, theirs), default=0)


def _lacking(tables: list[np.ndarray], others: list[np.ndarray]) -> int:
    """The rows of `others` that are not in the most alike of `tables`."""
    found: dict[int, int] = {}
    for other in others:
        alike = np.sort(max(tables, key=lambda one: np.isin(other, one).sum(), default=other))
        values, counts = np.unique(other, return_counts=True)
        excess = counts - (alike.searchsorted(values, "right") - alike.searchsorted(values))
        found |= dict(zip(values[excess > 0].tolist(), excess[excess > 0].tolist(), strict=True))
    return sum(found.values())


def _of_kept_rows(pair: PairedRun | None) -> Fault | None:
    """The few records that stayed, while all the others changed, must give the same rows."""
    if pair is None or pair.spec.change not in ("all", "copies") or pair.other.failure:
        return None
    ours, theirs = _digests(pair.reference), _digests(pair.other)
    if not ours or not theirs or (pair.other.units and len(ours[0]) <= pair.other.units.count):
        return None
    share = min(1, sum(map(len, ours)) / max(pair.reference.marked))
    share *= min(1, sum(map(len, theirs)) / max(pair.reference.marked))  # Sampled in both runs.
    same = np.isin(np.concatenate(ours), np.concatenate(theirs)).sum()
    words = "that stay the same give other rows when the rest change, as under"
    if not same and (1 - share) ** pair.other.kept < 1e-6:
        words = f"Records {words} scaling by the data's range, or a choice of columns."
        # A filter or a split may have taken a category away, and which of those occur is public.
        has_all = max(map(len, theirs)) >= max(pair.reference.marked)
        return Fault(_PREMISE, f"{words} {_STATISTIC}", has_all, pair)
    if pair.keeps_sizes and stats.binom.cdf(same, pair.other.unchanged, share) < 1e-4:
        words = f"Some records {words} a median that fills gaps, or a vocabulary of the data's."
        return Fault(_PREMISE, f"{words} {_STATISTIC}", pair=pair)
    return None


def _of_filter(runs: Runs) -> Fault | None:
    """The row that a record gives among a few others must be its row among any others too.

    A random split may hold it out, but no more often than it does in the largest table.
    """
    alone, pairs = runs.few_alone, runs.with_few_kept
    if alone is None or alone.other.failure or not _digests(alone.other):
        return None
    if not alone.keeps_sizes and (failed := next((p for p in pairs if p.other.failure), None)):
        # A filter by quartiles may keep no copy.
        return crashed(_PREMISE, failed, "when nearly all records are copies of one")
    ours, few, *others = (
        _digests(one) for one in (alone.reference, alone.other, *(p.other for p in pairs))
    )
    if not ours:
        return None
    share = max(len(one) for some in (ours, few, *others) for one in some) / max(runs.watch.marked)
    rows, counts = np.unique(np.concatenate(few), return_counts=True)
    is_ours = np.isin(rows, np.concatenate(ours))
    found = [(is_ours[counts > 2], min(1, share))]  # A rarer row may have had its own noise added.
    for theirs in filter(None, others):
        found.append(
            (np.isin(rows[is_ours], np.concatenate(theirs)), 1 if share > _UNSPLIT else share)
        )
    if all(stats.binom.cdf(stays.sum(), len(stays), chance) > 1e-4 for stays, chance in found):
        return None
    words = (
        "Whether a record is kept, or the row that it gives, depends on the other records. That "
        "happens if rare groups are removed, if outliers are found by a quantile or a z-score, or "
        "if gaps are filled with a median."
    )
    return Fault(_PREMISE, f"{words} {_STATISTIC}", pair=alone)


def _holds_no_change(pair: PairedRun, ours: NoisedStep, theirs: NoisedStep) -> bool:
    if pair.other.unit != "record":  # A table may hold only a part of what a user adds.
        return False
    if ours.rows is None or theirs.rows is None or len(ours.batches) != 1:
        return False
    first, second = pair.reference.tables[ours.tables[0]], pair.other.tables[theirs.tables[0]]
    if first.digests is None or second.digests is None:
        return False
    return np.array_equal(np.sort(first.digests[ours.rows]), np.sort(second.digests[theirs.rows]))


def _moved_unsampled(pair: PairedRun) -> list[NoisedStep]:
    """The steps that moved though every record in them is the same."""
    # Records that have moved are summed in another order.
    least = 0.01 * max(1, np.nan_to_num(pair.largest_shift)) if pair.spec.rows else _UNMOVED
    return [
        theirs
        for ours, theirs in pair.compared
        if _holds_no_change(pair, ours, theirs)
        and theirs.shift > least * min(1, theirs.own_square**0.5)  # A shrunk sum moves by less.
    ]


def may_be_a_random_split(pair: PairedRun) -> bool:
    """Whether other labels changed which rows are sampled, as a stratified split would."""
    new, total = changed_rows(pair)
    if new > pair.other.replaced_rows and min(total, *map(len, _digests(pair.reference))) >= max(
        pair.reference.marked
    ):
        return False  # No row is held out.
    is_some = pair.other.replaced_rows < new < 0.9 * total
    return is_some or not (pair.keeps_sizes or pair.is_same)


def faults(runs: Runs) -> Iterator[Fault]:
    for fault in _faults(runs):
        if fault.pair and _widths(fault.pair.reference) != _widths(fault.pair.other):
            fault = replace(fault, is_proved=False)  # Their rows' digests are of other columns.
        if line := runs.watch.noised_statistic:
            words = f"The rows depend on a statistic of the marked data, with noise from {line}"
            remedy = "Account for it apart, and mark the data after it has been applied."
            fault = Fault(_PREMISE, f"{words} whose privacy is not measured. {remedy}")
        yield fault


def _widths(ledger: Ledger) -> set[int]:
    return {table.width for table in ledger.tables.values() if table.digests is not None}


def _faults(runs: Runs) -> Iterator[Fault]:
    pairs = filter(None, [runs.other_data, *runs.replaced])
    if tensor := next(filter(None, map(reshaped, pairs)), None):
        yield Fault(
            _PREMISE,
            f"The shape of {tensor} depends on the marked data, as with classes or words that are "
            "counted from them. Fix it beforehand, from public data.",
        )
    pair = runs.narrowed
    if pair and (_changes_most_rows(pair) or (pair.keeps_sizes and not pair.is_same)):
        what = "most sampled rows" if _changes_most_rows(pair) else "the weights"
        words = f"Taking away each column's least and largest number changes {what}."
        yield Fault(_PREMISE, f"{words} {_STATISTIC}", pair=pair)
    elif pair and runs.watch.unit == "record" and _changes_other_rows(pair):
        words = (
            "Taking away each column's least and largest number changes other rows, as under a "
            "filter whose limit comes from them."
        )
        yield Fault(_PREMISE, f"{words} {_STATISTIC} {_SPLIT}", pair=pair)
    if not runs.replaced:
        return
    pair = runs.replaced[-1]
    if pair.other.failure:
        yield crashed(_PREMISE, pair, "with one record replaced")
        return
    (new, total), replaced = changed_rows(pair), pair.other.replaced
    moved = [theirs for _, theirs in pair.compared if theirs.shift > _UNMOVED]
    records = f"{replaced} marked record{'s' * (replaced > 1)}"
    if new > pair.other.replaced_rows:
        remedy = _STATISTIC if pair.keeps_sizes and new > total / 10 else _ONE_ROW
        remedy += f" {_SPLIT}" * (not pair.keeps_sizes)
        yield Fault(
            _PREMISE,
            f"Replacing {records} changes {new:,} of the {total:,} rows that are sampled, so one "
            f"record changes others before training. {remedy}",
            bool(moved) and not may_be_a_random_split(pair),
            pair,
        )
    elif (kept := _of_kept_rows(runs.other_data) or _of_kept_rows(runs.copied)) and kept.is_proved:
        yield kept
    elif pair.is_same and (unsampled := _moved_unsampled(pair)):
        yield Fault(
            _PREMISE,
            f"Replacing {records} moves {len(unsampled):,} noised sums{at(unsampled[0].line)} "
            f"whose batches do not hold them, as class weights from the data would. {_STATISTIC}",
            pair.is_coupled and new > 0,  # Else the rows that were read may be only a part.
            pair,
        )
    elif kept := kept or _of_filter(runs):
        yield kept
    elif not pair.is_same:
        words = f"Replacing {records} changes the weights, though every noised value is the same."
        yield Fault(_PREMISE, f"{words} {_STATISTIC if pair.keeps_sizes else _FILTER}", pair=pair)
    elif (not total or pair.other.unit != "record") and _is_too_many(pair, len(moved)):
        # Sorting would put other records in those steps, and so move them by far more.
        unit = max((one.largest_shift for one in runs.left_out), default=0)
        slight = [step for step in moved if step.shift < 0.05 * unit]
        yield Fault(
            _PREMISE,
            f"Replacing {records} moves {len(moved):,} of {len(pair.compared):,} noised sums, "
            f"which is more than they are sampled in. {_STATISTIC}",
            pair.is_coupled and len(slight) > len(moved) / 2 and _is_too_many(pair, len(slight)),
            pair,
        )
    elif pair is not (first := runs.replaced[0]) and _changes_other_rows(first):
        yield Fault(
            _PREMISE,
            "Replacing an extreme record, or changing a label, changes several sampled rows, as "
            "imputing, clipping at quantiles, balancing, or a split that is stratified or follows "
            "a filter does. If it is only a split, mark the training rows after it.",
            pair=first,
        )


def _changes_most_rows(pair: PairedRun) -> bool:
    """More than a random split could."""
    new, total = changed_rows(pair)
    return new > max(0.9 * total, pair.other.replaced_rows)


def _changes_other_rows(pair: PairedRun) -> bool:
    return not pair.other.failure and changed_rows(pair)[0] > pair.other.replaced_rows


def _is_too_many(pair: PairedRun, moved: int) -> bool:
    """For rows that could not be read: whether more steps moved than could well have held one."""
    expected = sum(min(1.0, pair.other.replaced * (a.rate or 1)) for a, _ in pair.compared)
    return moved > expected + 6 * expected**0.5 + 3


def duplicates(reference: Ledger) -> tuple[str, bool] | None:
    """A finding on equal rows, and whether they are too alike to be different people's."""
    if count := reference.shared_records:
        words = f"{count:,} of one rank's records are also another's, as when shards are padded."
        return f"{words} If they are the same people's, their epsilon is larger.", True
    for table in reference.tables.values():
        if table.digests is None or table.uses is None:
            continue
        counts = np.unique(table.digests, return_counts=True)[1]
        counts[np.flatnonzero(counts == reference.planted)[:1]] = 1  # They are nobody's.
        if counts.max() > 2 or len(counts) < 0.95 * counts.sum():
            words = (
                f"The sampled data hold exact duplicates, some {counts.max():,} times. If those "
                "are copies of one record, as from oversampling, its epsilon is larger."
            )
            return words, table.is_distinctive
    return None
