"""One ledger from those of a script's ranks. The first rank's has counted all the releases."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpaudit.tracing.ledger import ALL, Ledger, NoisedStep, Output, SampledTable

_NATURAL = 0.05
"""The share of equal rows that may be different people's."""


def merged(launcher: Ledger, ranks: Sequence[Ledger]) -> Ledger:
    """`launcher` is the ledger of the process that started them, and read the files last."""
    whole = Ledger()
    for field in dataclasses.fields(Ledger):
        setattr(
            whole, field.name, _joined([getattr(one, field.name) for one in (*ranks, launcher)])
        )
    whole.processes, whole.peak_bytes = len(ranks), sum(one.peak_bytes for one in ranks)
    whole.engines = next((one.engines for one in ranks if one.engines), [])
    whole.loaded = [*dict.fromkeys(name for one in (*ranks, launcher) for name in one.loaded)]
    whole.loaded = [name for name in whole.loaded if not any(name in one.outputs for one in ranks)]
    whole.outputs, whole.tables = _outputs(launcher, ranks), {}
    whole.tests = {k: hash(tuple(one.tests.get(k, 0) for one in ranks)) for k in whole.tests}
    whole.inputs = {k: b"".join(one.inputs.get(k, b"") for one in ranks) for k in whole.inputs}
    whole.noise_draws = {
        k: sum(one.noise_draws.get(k, 0) for one in ranks) for k in whole.noise_draws
    }
    offsets = {}
    for name in dict.fromkeys(name for one in ranks for name in one.tables):
        parts = {rank: one.tables[name] for rank, one in enumerate(ranks) if name in one.tables}
        whole.tables[name], offsets[name] = _table(parts)
    _tell_samplers_apart(whole, ranks, offsets)
    if ALL in whole.apart:  # Each rank marked other records.
        whole.replaced = sum(one.replaced for one in ranks)
        whole.replaced_rows = sum(one.replaced_rows for one in ranks)
    by_key = [{step.key: step for step in one.steps} for one in ranks]
    whole.steps = [
        _step([own.get(s.key) for own in by_key], whole, offsets) for s in ranks[0].steps
    ]
    _count_uses(whole)
    for name in {n for s in whole.steps if s.rate and s.key[0] in whole.apart for n in s.tables}:
        parts = {rank: one.tables[name] for rank, one in enumerate(ranks) if name in one.tables}
        least, most = _copies([*parts.values()], whole)
        whole.copies = (
            max(whole.copies[0], least if whole.joins_gradients else 1),
            max(whole.copies[1], most),
        )
    return whole


def _joined(values: list[Any]) -> Any:
    """What any rank saw. Where they differ, the first rank's counts."""
    first = values[0]
    if isinstance(first, set):
        return set().union(*values)
    if isinstance(first, dict):
        keys = dict.fromkeys(key for one in values for key in one)
        return {key: _joined([one[key] for one in values if key in one]) for key in keys}
    if isinstance(first, frozenset):
        return frozenset().union(*values)
    if isinstance(first, bool | int | float):
        return max(values)
    return next((one for one in values if isinstance(one, np.ndarray) or one), first)


def _outputs(launcher: Ledger, ranks: Sequence[Ledger]) -> dict[str, Output]:
    """A rank knows what its files' weights depend on, unless they were written again."""
    known = {one.sha256: one for rank in ranks for one in rank.outputs.values() if one.is_file}
    found = {k: known.get(one.sha256, one) for k, one in launcher.outputs.items() if one.is_file}
    if not any(one.is_noised for one in found.values()):
        for rank, ledger in enumerate(ranks):
            held = {k: one for k, one in ledger.outputs.items() if not one.is_file}
            found |= {f"{name} on rank {rank}": one for name, one in held.items()}
    return found


def _is_same(first: SampledTable, second: SampledTable) -> bool:
    if first.digests is None or second.digests is None:
        return first.size == second.size
    return np.array_equal(first.digests, second.digests)


def _table(parts: dict[int, SampledTable]) -> tuple[SampledTable, dict[int, int]]:
    """The table that the ranks share, or their parts end to end; and where each rank's begins."""
    first, *others = tables = [*parts.values()]
    if all(_is_same(first, other) for other in others):
        return dataclasses.replace(first), dict.fromkeys(parts, 0)

    def joined(name: str) -> np.ndarray | None:
        some = [getattr(one, name) for one in tables]
        return None if any(one is None for one in some) else np.concatenate(some)

    starts = [*itertools.accumulate((one.size for one in tables), initial=0)]
    whole = dataclasses.replace(first, size=starts[-1], root=(first.root, "parts"), members=None)
    whole.digests, whole.first_cells = joined("digests"), joined("first_cells")
    whole.uses = joined("uses")
    return whole, dict(zip(parts, starts, strict=False))


def _tell_samplers_apart(whole: Ledger, ranks: Sequence[Ledger], offsets: dict[Any, Any]) -> None:
    """A sampler is one for all ranks, if they draw the same rows of the same records."""
    for site in whole.drawn:
        drawing = tuple(rank for rank, one in enumerate(ranks) if site in one.drawn)
        steps = [step for step in ranks[drawing[0]].steps if step.key[0] == site != ALL]
        is_split = any(any(offsets[name].values()) for step in steps for name in step.tables)
        draws, seeds = zip(*(ranks[rank].drawn[site] for rank in drawing), strict=True)
        if len(drawing) > 1 and (is_split or len(set(draws)) > 1):
            whole.apart[site] = drawing
            seeds = tuple(seed for seed in seeds if seed is not None)
            is_tied = len(set(draws)) < len(draws) or len(set(seeds)) < len(seeds)
            if is_tied and any(step.is_sampled for step in steps):
                whole.tied_draw = ":".join(site.split(":")[:2])


def _step(parts: list[NoisedStep | None], whole: Ledger, offsets: dict[Any, Any]) -> NoisedStep:
    own = {rank: one for rank, one in enumerate(parts) if one is not None}
    step, steps = dataclasses.replace(own[0]), [*own.values()]
    for name in ("sources", "unnoised", "claim", "rounds", "uneven", "norms", "population"):
        setattr(step, name, _joined([getattr(one, name) for one in steps]))
    step.draws, step.is_apart = sum(one.draws for one in steps), all(one.is_apart for one in steps)
    step.tables = tuple(dict.fromkeys(name for one in steps for name in one.tables))
    rates = [one.rate for one in steps if one.batches]
    step.rate = None if None in rates or not rates else max(filter(None, rates), default=0.0)
    if step.key[0] in whole.apart and step.key[0] != ALL:
        step.size, step.norms = sum(one.size for one in steps), sum(one.norms for one in steps)
        step.bin, step.rows = None, None
        if len(step.tables) == 1 and all(one.rows is not None for one in steps):
            starts = offsets[step.tables[0]]
            step.rows = np.concatenate([one.rows + starts[rank] for rank, one in own.items()])
    return step


def _count_uses(whole: Ledger) -> None:
    """Count again how often each record is used, if ranks take their own batches with no draw."""
    for name, table in whole.tables.items():
        steps = [step for step in whole.steps if name in step.tables]
        if not any(step.rate is None and step.key[0] in whole.apart for step in steps):
            continue
        table.uses, table.disjoint_steps = np.zeros(table.size, np.int32), 0
        for count, step in enumerate(steps):
            if step.rows is None:
                table.uses, step.repeats = None, step.repeats * whole.processes
            elif table.uses is not None:
                rows, times = np.unique(step.rows, return_counts=True)
                step.repeats = int(times.max(initial=1))
                table.disjoint_steps += table.disjoint_steps == count and not table.uses[rows].any()
                table.uses[rows] += times.astype(np.int32)


def _copies(parts: list[SampledTable], whole: Ledger) -> tuple[int, int]:
    """The least and the most ranks whose own Poisson draws can pick one record."""
    if any(one.digests is None for one in parts):
        return 1, len(parts)
    digests = [one.digests for one in parts if one.digests is not None]
    is_partial = any(one.taken is not None for one in parts)
    if is_partial:  # Each rank keeps only a part of what it draws.
        digests = [
            d if t.taken is None else d[t.taken] for d, t in zip(digests, parts, strict=True)
        ]
    distinct = [np.unique(one) for one in digests]
    holders = np.unique(np.concatenate(distinct), return_counts=True)[1]
    if not len(holders) or (shared := float(np.mean(holders > 1))) == 0:
        return 1, 1
    repeated = max(
        1 - len(few) / max(1, len(one)) for few, one in zip(distinct, digests, strict=True)
    )
    is_same = all(_is_same(parts[0], one) for one in parts)
    if not is_partial and (is_same or (shared > 1 - _NATURAL and repeated < _NATURAL)):
        return int(np.median(holders)), int(holders.max())
    if shared > _NATURAL + 2 * len(parts) * repeated or (is_partial and not repeated):
        return 1, int(holders.max())
    whole.shared_records += 0 if repeated else int(np.sum(holders > 1))
    return 1, 1
