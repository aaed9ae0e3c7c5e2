"""A run beside its reference, and all the runs of one check."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from dpaudit.tracing.ledger import Dependency, Ledger, NoisedStep, Output, RunSpec


@dataclass(frozen=True, eq=False)
class PairedRun:
    """A run whose releases were pinned to those of `reference`, and the spec that set it apart."""

    reference: Ledger
    other: Ledger
    spec: RunSpec

    @cached_property
    def steps(self) -> list[tuple[NoisedStep, NoisedStep]]:
        """The steps that both took."""
        theirs = {step.key: step for step in self.other.steps}
        return [(one, theirs[one.key]) for one in self.reference.steps if one.key in theirs]

    @property
    def compared(self) -> list[tuple[NoisedStep, NoisedStep]]:
        """Those whose sums were compared."""
        return [pair for pair in self.steps if pair[0].key in self.spec.roles]

    def outputs(self, of_weights: bool = True) -> Iterator[tuple[str, Output, Output]]:
        """Each file or model in both runs. Names with a date in them are matched by their order."""
        ours, theirs = (
            {name: one for name, one in ledger.outputs.items() if bool(one.digests) == of_weights}
            for ledger in (self.reference, self.other)
        )
        spare = iter([one for name, one in theirs.items() if name not in ours])
        for name, one in ours.items():
            yield name, one, theirs[name] if name in theirs else next(spare, Output())
        yield from (("a further file", Output(is_noised=one.is_noised), one) for one in spare)

    @cached_property
    def differing(self) -> list[tuple[str, Output, list[str]]]:
        """The files or models whose weights differ, with the tensors that do."""
        found = []
        for name, ours, theirs in self.outputs():
            keys = {**ours.digests, **theirs.digests}
            if tensors := [k for k in keys if ours.digests.get(k) != theirs.digests.get(k)]:
                found.append((name, ours, tensors))
        if self.spec.released:
            others = self.outputs(of_weights=False)
            found += [(name, a, []) for name, a, b in others if a.others != b.others]
        return found

    @property
    def differing_constants(self) -> list[tuple[str, str]]:
        """The files and tensors among those that no step trained, in a model that steps did."""
        noised = (
            found for found in self.differing if found[1].is_noised and not self.other.failure
        )
        return [(name, key) for name, one, keys in noised for key in keys if key not in one.trained]

    @property
    def has_same_steps(self) -> bool:
        return len(self.reference.steps) == len(self.other.steps) == len(self.steps)

    @property
    def rescaled(self) -> NoisedStep | None:
        """The first step whose noise has another deviation."""
        for ours, theirs in self.steps:
            if len(ours.deviations) != len(theirs.deviations):
                return ours
            if not np.allclose(ours.deviations, theirs.deviations, 1e-4, 0):
                return ours
        return None

    @property
    def is_same(self) -> bool:
        """Whether it published the same as its reference, by the same releases."""
        is_alike = self.has_same_steps and not self.differing and not self.rescaled
        return is_alike and not self.other.failure

    @property
    def is_comparable(self) -> bool:
        """Whether each compared step began from the reference's weights."""
        return self.is_same or (self.spec.pins_weights and self.has_same_steps)

    @property
    def keeps_sizes(self) -> bool:
        """Whether each table has as many records as in the reference."""
        theirs = self.other.tables
        ours = self.reference.tables.items()
        return all(name not in theirs or theirs[name].size == one.size for name, one in ours)

    @property
    def is_coupled(self) -> bool:
        """Whether every draw that could move a sum was held, or was the same in both."""
        return all(ours.draws == theirs.draws for ours, theirs in self.steps)

    @property
    def largest_shift(self) -> float:
        return float(np.max([theirs.shift for _, theirs in self.compared], initial=0))


@dataclass
class Runs:
    watch: Ledger
    count: int = 1
    """Of all the runs that were made."""
    private: frozenset[object] = frozenset()
    """The tables that hold private records."""
    caches: tuple[Path, ...] = ()
    """The files that were hidden from the runs, since the script makes them again."""
    left_out: list[PairedRun] = field(default_factory=list)
    other_data: PairedRun | None = None
    """Every private record is another."""
    other_inputs: PairedRun | None = None
    """So is every other input of a model, where the data are not marked."""
    other_files: list[PairedRun] = field(default_factory=list)
    """Where the data are not marked: a file that the sampled records come from holds others."""
    filtered: PairedRun | None = None
    """Other marked records, if they gave other weights but also a table of another size."""
    past_filter: PairedRun | None = None
    """If so: two sets of records that give one size."""
    trained_only: PairedRun | None = None
    """Only the marked rows that are sampled are others."""
    replaced: list[PairedRun] = field(default_factory=list)
    """A few marked records are others: with other labels, and then if need be with their own."""
    narrowed: PairedRun | None = None
    """No marked column of amounts keeps its least or its largest number."""
    nudged: PairedRun | None = None
    """Where records are filtered: every marked fraction has other last digits."""
    copied: PairedRun | None = None
    """Nearly all marked records are one and the same. It ends at the first step."""
    copied_again: PairedRun | None = None
    """The same with another record, if a filter dropped that one."""
    few_alone: PairedRun | None = None
    """The few other records of those runs fill the whole data set, up to the first step."""
    swapped: PairedRun | None = None
    """Where every user is in every step: the largest has other records."""
    halves: list[PairedRun] = field(default_factory=list)
    """Where every record is in every step: that again, and then each half of its change."""
    flipped: list[PairedRun] = field(default_factory=list)
    emptied: PairedRun | None = None
    outlier: PairedRun | None = None
    lone: PairedRun | None = None
    """The first batches have one record each, and the last of those has no gradient."""

    @property
    def is_marked(self) -> bool:
        return bool(self.watch.marked)

    @property
    def with_few_kept(self) -> list[PairedRun]:
        """The runs in which the same few marked records stay, and all others change."""
        pairs = self.copied, self.copied_again, self.other_data
        return [pair for pair in pairs if pair and pair.spec.change]

    def may_be_of_all_records(self, source: Dependency) -> bool:
        """Whether it was computed from unmarked rows that are as many as a private table's."""
        sizes = (table.size for name, table in self.watch.tables.items() if name in self.private)
        return source.kind in ("statistic", "table") and source.name in sizes

    @property
    def reference(self) -> Ledger | None:
        pairs = [*self.left_out, self.other_data]
        return next((pair.reference for pair in pairs if pair), None)
