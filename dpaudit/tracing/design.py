"""Which steps the paired runs compare, and which record each of them leaves out."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from dpaudit.tracing.ledger import Dependency, Key, Ledger, NoisedStep, Role, holds_records
from dpaudit.tracing.pairs import PairedRun

_MOST_DATA_FILES, _LARGEST_DATA_FILE = 3, 1 << 30
_MOST_CACHES, _LARGEST_CACHE = 8, 1 << 24
GAINS = (100.0, 10_000.0)
_SHRUNK, _SMALL_FEATURES = 1e-3, 0.01
_SUM_BYTES = 1 << 30
_MOST_STEPS, _WINDOW, _EMPTIED = 400, 7, 3
_PLACES = (0, 3, 1, 4, 2, 5, 0, 6, 1, 7, 2)  # The first, middle and last record, and rare ones.


def roles(
    watch: Ledger,
    delta: float,
    turn: int = 0,
    on_features: bool = False,
    gains: Sequence[float] = GAINS,
) -> dict[Key, Role]:
    """A cycle of seven: real records, amplified ones, and a step that must not move.

    Small features leave the gradient to the biases, and large ones amplify a gradient that no
    backward pass gives. The first cycle has a large and a small batch. On marked data, the step
    that must not move has a small gain, since clipping would hide class weights.
    """
    steps = watch.steps
    if watch.stopped and any(step.pooled for step in steps):  # The last lack the others' shares.
        steps = [step for step in steps if step.pooled]
    if watch.rounding == 2.0**-10:  # Half precision overflows early.
        gains = [gain**0.35 for gain in gains]
    if any(one.lines.get(name) for one in watch.outputs.values() for name in one.digests):
        gains = [1.0, 1.0]  # Data reach the weights without noise, and a gain would wreck them.
    shrunk = _SHRUNK if any(len(step.deviations) > 1 for step in steps) else 1.0
    cycle = [1.0, gains[1], 1.0, gains[0], None, gains[1], shrunk]
    firsts = {tuple(step.deviations): step.key for step in reversed(steps)}.values()
    unusual = set(firsts) if 1 < len(firsts) <= len(steps) / 2 else set()
    found = {}
    for count, step in enumerate(_spread(steps, unusual), turn * min(len(steps), _WINDOW + 1)):
        gain = 1.0 if step.key in unusual and not turn else cycle[count % _WINDOW]
        if gain is None:
            found[step.key] = Role(gain=_SHRUNK if watch.marked else 1.0)
            continue
        scale = _SMALL_FEATURES if gain > 1 and count % _WINDOW == 5 else 1.0
        scale = gain if count % _WINDOW in (1, 3) and on_features else scale
        size = _unusual_size(watch, step, delta, count == 0) if count in (0, 2) else 0
        found[step.key] = Role(_PLACES[count % len(_PLACES)], gain, scale, size)
    return found


def _unusual_size(watch: Ledger, step: NoisedStep, delta: float, is_large: bool) -> int:
    """The extreme size that some batch of the training reaches with ten times delta's chance."""
    if not step.is_sampled or len(step.tables) != 1:
        return 0
    law = stats.binom(step.population, step.rate)
    chance = min(0.5, 10 * delta / len(watch.steps))
    return max(2, int(law.isf(chance) if is_large else law.ppf(chance)))


def _spread(steps: Sequence[NoisedStep], unusual: set[Key]) -> list[NoisedStep]:
    """As many steps as there is room for, in windows from the start to the end of training."""
    size = max((4 * step.entries for step in steps), default=0)
    windows = max(2, min(_MOST_STEPS, _SUM_BYTES // max(size, 1)) // _WINDOW)
    starts = np.linspace(0, max(0, len(steps) - _WINDOW), windows).astype(int)
    chosen = {start + offset for start in starts for offset in range(_WINDOW)}
    extra = [i for i, step in enumerate(steps) if step.key in unusual][: _WINDOW * windows]
    return [steps[index] for index in sorted({*chosen, *extra}) if index < len(steps)]


def turns(watch: Ledger, asked: int) -> int:
    """The pairs that it takes to go through the cycle, in a training of very few steps."""
    return max(asked, -(-_WINDOW // max(1, len(watch.steps))))


def of_one_draw(ledger: Ledger) -> list[NoisedStep]:
    """The steps whose batch a Poisson draw took from one table."""
    return [step for step in ledger.steps if step.rate and len(step.tables) == 1]


def emptied(watch: Ledger, reference: Ledger, delta: float) -> list[Key]:
    """The batches that are likeliest to be empty, if any of the training's may well be.

    They are the reference's, since the watched run may also have drawn some a second time.
    """

    def chances(ledger: Ledger) -> dict[Key, float]:
        steps = of_one_draw(ledger)
        return {s.key: (1 - (s.rate or 0)) ** ledger.tables[s.tables[0]].size for s in steps}

    if sum(chances(watch).values()) <= delta:
        return []
    found = chances(reference)
    return sorted(found, key=found.__getitem__)[-_EMPTIED:]


def alike_in_size(sizes: Sequence[int]) -> tuple[int, int] | None:
    """The places of two equal sizes: the largest, and then neighbours, which differ the most."""
    pairs = itertools.combinations(range(len(sizes)), 2)
    equal = [(a, b) for a, b in pairs if sizes[a] == sizes[b] > 0]
    return max(equal, key=lambda pair: (sizes[pair[0]], (pair[1] - pair[0]) % 2), default=None)


def private_tables(watch: Ledger) -> frozenset[object]:
    """Those whose rows get noise, or a Poisson draw; and any that shares a record with them."""
    named = {name for step in watch.steps for name in step.tables} or set(watch.drawn_tables)
    if not named:  # No noise at all, so whatever trains the weights is what a claim is about.
        sources = (
            s for one in watch.outputs.values() for some in one.sources.values() for s in some
        )
        named = {source.name for source in sources if source.kind == "rows"}
    tables = [watch.tables[name] for name in named if name in watch.tables]
    return frozenset(named) | {
        name
        for (name, one), other in itertools.product(watch.tables.items(), tables)
        if name not in named and one.root == other.root and one.members is not None
        if other.members is not None and np.isin(one.members, other.members).any()
    }


def data_files(watch: Ledger) -> list[Path]:
    """The largest few files that the records may have been read from."""
    return list(filter(holds_records, _opened(watch, _LARGEST_DATA_FILE)))[:_MOST_DATA_FILES]


def possible_caches(watch: Ledger, data_file: Path | None) -> list[Path]:
    """What an earlier run may have written: the newest small files, and folders of just those."""
    if not watch.marked:  # The largest holds the records, unless it has no room for them.
        records = max((table.size for table in watch.tables.values()), default=0)
        data_file = next((one for one in data_files(watch) if one.stat().st_size > records), None)
    files = [path for path in _opened(watch, _LARGEST_CACHE) if path != data_file and path.suffix]
    files = sorted(files, key=lambda path: -path.stat().st_mtime_ns)[:_MOST_CACHES]
    folders = dict.fromkeys(path.parent for path in files)
    is_own = [all(one in files for one in folder.iterdir()) for folder in folders]
    return [*files, *itertools.compress(folders, is_own)]


def _opened(watch: Ledger, most_bytes: int) -> list[Path]:
    files = (path.resolve() for path in sorted(watch.opened) if path.name not in watch.loaded)
    sizes = {path: path.stat().st_size for path in files if path.is_file()}
    return sorted((path for path in sizes if sizes[path] <= most_bytes), key=lambda p: -sizes[p])


def is_private(
    source: Dependency, private: frozenset[object], other_data: PairedRun | None
) -> bool:
    """Whether a source is marked or sampled, or changed along with the marked data."""
    if source.kind == "marked" or (source.kind == "rows" and source.name in private):
        return True
    if other_data is None or other_data.spec.change is None:
        return False
    return other_data.reference.inputs.get(source.name) != other_data.other.inputs.get(source.name)


def same_records(pair: PairedRun) -> dict[Key, np.ndarray]:
    """The reference's batches by the other run's row numbers, if its records have moved."""
    places, found = {}, {}
    for name, ours in pair.reference.tables.items():
        theirs = pair.other.tables.get(name)
        if theirs is None or ours.digests is None or theirs.digests is None:
            continue
        order = np.argsort(theirs.digests, kind="stable")
        place = order[np.searchsorted(theirs.digests[order], ours.digests) % len(order)]
        own = np.arange(ours.size) % theirs.size
        place = np.where(theirs.digests[own] == ours.digests, own, place)
        is_kept = theirs.digests[place] == ours.digests
        if (place != np.arange(ours.size))[is_kept].any():
            places[name] = np.where(is_kept, place, -1)
    for step in pair.reference.steps:
        if step.rows is not None and step.tables[-1] in places:
            rows = places[step.tables[-1]][step.rows]
            rows = np.where(rows < 0, rows.max(initial=0), rows)
            found[step.key] = rows if step.rate is None else np.unique(rows)
    return found
