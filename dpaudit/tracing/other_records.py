"""The further runs on other records, which find what depends on them before or beside a batch."""

from dataclasses import replace

import numpy as np

from dpaudit.tracing import design
from dpaudit.tracing.ledger import Ledger, RunSpec
from dpaudit.tracing.pairing import Pairing, Reference
from dpaudit.tracing.pairs import PairedRun, Runs
from dpaudit.tracing.premises import preprocessing

_MOST_BLOCKS = 8


def explain(runs: Runs, reference: Reference) -> None:
    """If other data gave other weights, find out which data did."""
    if (pair := runs.other_data) is None or pair.is_same:
        return
    if pair.spec.other_tables and (
        pair.other.failure or not pair.keeps_sizes or preprocessing.reshaped(pair)
    ):  # Sizes are public, and the script may not take every table.
        runs.other_data = reference.like(pair, "other-inputs", other_tables={})
        explain(runs, reference)
        return
    if not runs.is_marked:
        runs.other_inputs = pair
    elif pair.other.failure or (not pair.keeps_sizes and preprocessing.reshaped(pair)):
        return
    elif pair.keeps_sizes:
        runs.trained_only = _trained_only(reference)
        return
    # A filter may keep another number of records, which is taken as public.
    runs.other_data = reference.pair("other-batches", other_batches=True)
    if runs.is_marked:
        found = _past_filter(reference, runs.watch)
        runs.filtered, runs.past_filter = pair, found[1] if found else None


def _trained_only(reference: Reference) -> PairedRun | None:
    """Replace only the marked rows that are sampled, if some are not."""
    tables = reference.ledger.tables.values()
    cells = [table.first_cells for table in tables if table.first_cells is not None]
    for digests in reversed(reference.ledger.marked.values()) if cells else ():
        if 0 < (trained := np.isin(digests, np.concatenate(cells))).sum() < len(trained):
            return reference.pair("other-training-data", change="trained", trained=trained)
    return None


def _past_filter(first: Reference, watch: Ledger) -> tuple[Reference, PairedRun] | None:
    """Two data sets of which a filter keeps as many records, though they are far apart.

    In each, most records are copies of one. The two should both be kept, or else both dropped.
    """
    base, pairing = replace(first.spec, reference=None, change="block"), first.pairing
    start, sizes = replace(base, roles={}, stop_after=1), list[int]()
    for at in range(0, _MOST_BLOCKS, 2):
        specs = [replace(start, name=pairing.named("block"), copied=at + k) for k in (0, 1)]
        sizes += map(_records, pairing.launcher.run(specs))
        if (chosen := design.alike_in_size(sizes)) and sizes[chosen[0]] >= _records(watch):
            break
    if not chosen:
        return None
    reference = pairing.reference(replace(base, copied=chosen[0]), watch)
    pair = reference.pair("other-block", copied=chosen[1])
    return (reference, pair) if pair.keeps_sizes and not pair.other.failure else None


def _records(ledger: Ledger) -> int:
    """The size of the largest table that its first step was sampled from."""
    names = (name for step in ledger.steps[:1] for name in step.tables)
    return max((ledger.tables[name].size for name in names), default=0)


def in_file(pairing: Pairing, base: RunSpec, watch: Ledger) -> list[PairedRun]:
    """Put other records in a file that the script reads, since it may also use them unseen."""
    first = reference = pairing.reference(base, watch)
    pair = reference.pair("other-file", change="all", is_unusual=True)
    if pair.differing_constants and _has_other_rows(pair):
        return [pair]
    if is_filtered := bool(pair.other.failure) or not pair.keeps_sizes:
        found = _past_filter(first, watch)
        if not found or (pair.other.failure and not _has_other_rows(found[1])):
            return []
        reference, pair = found
    elif not _has_other_rows(pair):
        return []
    if not pair.is_same:
        return [pair]
    found_too = [narrowed(first, is_filtered), _nudged(first) if is_filtered else None]
    if flips := reference.plain_branches(pair):
        pair = reference.pair("other-branches", flips=flips)
    pairs = (one for one in (*found_too, pair) if one and not one.other.failure)
    return [one for one in pairs if one.keeps_sizes or one.differing_constants]


def _has_other_rows(pair: PairedRun) -> bool:
    """Where the sampled rows could not be read, the sums tell."""
    new, total = preprocessing.changed_rows(pair)
    return bool(new if total else pair.largest_shift)


def narrowed(reference: Reference, may_drop: bool) -> PairedRun | None:
    """Take away each column's least and largest number, if the runs so far may have kept them.

    If a shape changes, that was a category's code.
    """
    if not (may_drop or reference.ledger.has_counts) or reference.ledger.processes > 1:
        return None
    pair = reference.pair("narrower-range", change="ends")
    return None if pair.other.failure or preprocessing.reshaped(pair) else pair


def _nudged(reference: Reference) -> PairedRun:
    """Change each fraction too little for a filter to notice, but enough to move a statistic."""
    return reference.pair("last-digits", change="digits")


def try_filters(runs: Runs, reference: Reference) -> None:
    """The runs that show whether a marked record is kept for its own content alone."""
    keeps_sizes = not runs.filtered and all(pair.keeps_sizes for pair in runs.with_few_kept)
    may_drop = not keeps_sizes or _records(runs.watch) < max(runs.watch.marked)
    runs.narrowed = narrowed(reference, may_drop)
    runs.nudged = None if keeps_sizes else _nudged(reference)
    if may_drop and runs.watch.unit == "record" and runs.watch.processes == 1:
        runs.few_alone = reference.pair("few-alone", change="few", stop_after=1)
        if runs.copied and _records(runs.copied.other) < _records(runs.watch) / 2:
            runs.copied_again = reference.like(runs.copied, "copies", copied=1)


def replace_few(runs: Runs, reference: Reference, pair: PairedRun) -> None:
    """Couple the batches by their records. If new labels fail, try the records' own."""
    for change in ("records", "same-labels"):
        if pair.spec.change != change:
            pair = reference.pair("one-record", change=change)
        if pair.reference.processes == 1 and (rows := design.same_records(pair)):
            pair = reference.like(pair, "one-record", rows=rows)
        runs.replaced.append(pair)
        if not (pair.other.failure or preprocessing.may_be_a_random_split(pair)):
            return
