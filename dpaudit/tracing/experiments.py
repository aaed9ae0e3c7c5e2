"""Which runs of the script are made, and in what order. Each depends on what the earlier showed."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import loky
import numpy as np

from dpaudit.core import memory
from dpaudit.core.errors import UserCodeError
from dpaudit.tracing import design
from dpaudit.tracing.launcher import Launcher
from dpaudit.tracing.ledger import ALL, Dependency, Ledger, Role, RunSpec
from dpaudit.tracing.pairs import PairedRun, Runs
from dpaudit.tracing.premises import preprocessing, shifts

_SPARE_STEPS = 20
_LONE, _MOST_BLOCKS = 3, 8


@dataclass
class Experiments:
    launcher: Launcher
    spec: RunSpec
    """That of the watched run. Its seed is the paired runs'."""
    turns: int
    workers: int | None
    delta: float
    names: set[str] = field(default_factory=set)
    controls: dict[str | None, RunSpec] = field(default_factory=dict)
    """For each reference, the spec of a run that would repeat it."""

    runs: Runs = field(init=False)

    def run(self) -> Runs:
        """Every run. A real one comes last, so that the others do not find its files."""
        first = replace(
            self.spec, seed=None, real=False, name="trial" if self.spec.real else self.spec.name
        )
        watch = self._required(first)
        if caches := self._caches(watch):
            self.spec = replace(self.spec, caches=caches)
            watch = self._required(replace(first, caches=caches, name="without-caches"))
        if is_plain := not watch.steps and bool(watch.noised_statistic) and not watch.has_backward:
            self.spec = replace(self.spec, sums_everything=True)
        directions = frozenset(watch.presumed & watch.exposed)
        if is_perturbed := bool(directions and watch.noise_draws.keys() - directions):
            self.spec = replace(self.spec, directions=directions)
        if (
            is_plain or is_perturbed or watch.coins
        ):  # What it has learnt lets a second watch see more.
            self.spec = replace(self.spec, coins=watch.coins)
            watch = self._required(replace(self.spec, seed=None, real=False, name="second-watch"))
        runs = self.runs = Runs(watch, caches=self.spec.caches)
        runs.private = design.private_tables(watch)
        if watch.steps or runs.private or watch.marked:
            self._paired(runs)
        if self.spec.real:
            runs.watch = self._required(replace(self.spec, seed=None, stop_after=None))
        self._forget_chance_seeds(runs)
        runs.count = self.launcher.count
        return runs

    def _caches(self, watch: Ledger) -> tuple[Path, ...]:
        """The files that the script makes if they are missing. They may hold private statistics."""
        files = design.possible_caches(watch, self.spec.data_file)
        start = replace(self.spec, seed=None, real=False, stop_after=1, is_offline=True)
        specs = [replace(start, name=self._named("cache"), caches=(file,)) for file in files]
        starts = zip(files, self.launcher.run(specs), strict=True)
        return tuple(
            file
            for file, one in starts
            if any(made.resolve().is_relative_to(file) for made in one.early_files)
        )

    def _forget_chance_seeds(self, runs: Runs) -> None:
        """Keras draws many short seeds, so two runs can share one. A fixed one comes again."""
        seeds = runs.watch.seeds
        shared = seeds & runs.reference.seeds if runs.reference else set()
        if 0 < len(shared) < len(seeds) / 4:
            spec = replace(self.spec, seed=None, real=False, name="seeds")
            (again,) = self.launcher.run([spec])
            if not again.failure and len(again.steps) == len(runs.watch.steps):
                seeds -= shared - again.seeds

    def _required(self, spec: RunSpec) -> Ledger:
        (ledger,) = self.launcher.run([spec])
        if ledger.failure:
            raise UserCodeError(ledger.failure)
        return ledger

    def _paired(self, runs: Runs) -> None:
        watch, cores = runs.watch, loky.cpu_count()
        fitting = 1 if watch.on_accelerator else memory.capacity() // (2 * watch.peak_bytes + 1)
        self.launcher.workers = self.workers or max(1, min(cores, 2, fitting))
        if watch.processes > 1:  # Two runs would ask for the same port.
            self.launcher.workers = 1
        sites = {key[0] for step in watch.steps for key in step.batches}
        base = replace(
            self.spec,
            real=False,
            threads=max(1, cores // self.launcher.workers),
            stop_after=self.spec.stop_after or 2 * len(watch.steps) + _SPARE_STEPS,
            samplers=frozenset(sites or watch.poisson),
            release_places=frozenset(watch.release_places),
            private=runs.private,
            apart=watch.apart,
            per_record=frozenset(watch.per_record),
            pins_weights=not all(step.is_sampled or step.bin for step in watch.steps),
            keeps_shapes=watch.is_interpreted and watch.has_backward and not watch.has_modules,
            gain_on="losses"
            if watch.has_backward
            else "outputs"
            if watch.has_modules
            else "features",
        )
        follower, reference = self._reference(base, watch, 0)
        other: dict[str, Any] = {"other_batches": True, "other_inputs": True}
        other["other_tables"] = reference.fingerprints
        if runs.is_marked:
            other = {"change": "all", "is_unusual": True}
        wanted: dict[str, dict[str, Any]] = {"other-data": other}
        if sites:
            wanted["leave-out"] = {"leave_out": True}
        if runs.is_marked and watch.steps:
            wanted["one-record"] = {"change": "records", "is_unusual": True}
            wanted["copies"] = {"change": "copies", "is_unusual": True, "stop_after": 1}
        if sites == {ALL} and watch.unit != "record":
            wanted["other-user"] = {"change": "unit"}
        halves = (None, 0, 1) if sites == {ALL} and watch.unit == "record" else ()
        for half in halves:
            wanted[f"copies-{half}"] = {"change": "copies", "half": half, "stop_after": 1}
        pairs = self._follow(follower, reference, wanted)
        runs.halves = [pairs[f"copies-{half}"] for half in halves]
        runs.other_data, runs.left_out = pairs["other-data"], [pairs["leave-out"]] if sites else []
        runs.copied, runs.swapped = pairs.get("copies"), pairs.get("other-user")
        if reference.failure:
            return
        self._explain(runs, follower, reference)
        if "one-record" in pairs:
            self._replace(runs, pairs["one-record"])
        if runs.replaced and runs.other_data.is_same:
            runs.lowered = self._lowered(follower, reference)
        if runs.other_data.is_same:
            self._untaken_paths(runs, follower, reference)
        if runs.other_data.is_same and not runs.is_marked and watch.processes == 1:
            for file in design.data_files(watch):
                self._other_file(runs, replace(base, data_file=file))
        if sites and runs.left_out[0].is_comparable:
            if watch.has_backward and shifts.Shifts(runs.left_out).clips_before_backward:
                base = replace(base, gain_on="features")
                runs.left_out = [self._left_out(base, watch, 0)]
            turns = design.turns(watch, self.turns)
            for turn in range(1, turns):
                runs.left_out.append(self._left_out(base, watch, turn))
            if shifts.Shifts(runs.left_out).needs_more_gain:
                gains = [gain * 1e4 for gain in design.GAINS]
                runs.left_out.append(self._left_out(base, watch, turns, gains))

    def _reference(
        self, base: RunSpec, watch: Ledger, turn: int, *gains: Any
    ) -> tuple[RunSpec, Ledger]:
        """A reference run, and the spec of a run that would repeat it."""
        assert base.seed is not None
        roles, name = (
            design.roles(watch, self.delta, turn, base.gain_on != "losses", *gains),
            self._named("reference"),
        )
        spec = replace(base, name=name, seed=base.seed + 2**32 * turn, turn=turn, roles=roles)
        self.controls[name] = replace(spec, reference=name)
        return self.controls[name], self.launcher.run([spec])[0]

    def _left_out(self, base: RunSpec, watch: Ledger, turn: int, *gains: Any) -> PairedRun:
        return self._one(*self._reference(base, watch, turn, *gains), "leave-out", leave_out=True)

    def _named(self, name: str) -> str:
        numbered = (name, *(f"{name}-{n}" for n in range(2, len(self.names) + 3)))
        self.names.add(found := next(one for one in numbered if one not in self.names))
        return found

    def _follow(
        self, spec: RunSpec, reference: Ledger, wanted: dict[str, dict[str, Any]]
    ) -> dict[str, PairedRun]:
        specs = [replace(replace(spec, **how), name=self._named(k)) for k, how in wanted.items()]
        ledgers = [reference] * len(specs) if reference.failure else self.launcher.run(specs)
        pairs = (PairedRun(reference, *both) for both in zip(ledgers, specs, strict=True))
        found = dict(zip(wanted, pairs, strict=True))
        for name, pair in found.items():
            if pair.other.failure and pair.spec.is_unusual and not reference.failure:
                found[name] = self._one(pair.spec, reference, name, is_unusual=False)
        return found

    def _one(self, spec: RunSpec, reference: Ledger, name: str, **how: Any) -> PairedRun:
        return self._follow(spec, reference, {name: how})[name]

    def _explain(self, runs: Runs, spec: RunSpec, reference: Ledger) -> None:
        """If other data gave other weights, find out which data did."""
        if (pair := runs.other_data) is None or pair.is_same:
            return
        if pair.spec.other_tables and (
            pair.other.failure or not pair.keeps_sizes or preprocessing.reshaped(pair)
        ):  # Sizes are public, and the script may not take every table.
            runs.other_data = self._one(pair.spec, reference, "other-inputs", other_tables={})
            self._explain(runs, spec, reference)
            return
        if not runs.is_marked:
            runs.other_inputs = pair
        elif pair.other.failure:
            return
        elif pair.keeps_sizes:
            cells = [t.first_cells for t in reference.tables.values() if t.first_cells is not None]
            for digests in reference.marked.values() if cells else ():
                if 0 < (trained := np.isin(digests, np.concatenate(cells))).sum() < len(trained):
                    how = {"change": "trained", "trained": trained}
                    runs.trained_only = self._one(spec, reference, "other-training-data", **how)
            return
        elif preprocessing.reshaped(pair):
            return
        # A filter may keep another number of records, which is taken as public.
        runs.other_data = self._one(spec, reference, "other-batches", other_batches=True)
        if runs.is_marked:
            runs.past_filter = self._past_filter(runs, replace(spec, reference=None))

    def _past_filter(self, runs: Runs, base: RunSpec) -> PairedRun | None:
        """Two data sets of which a filter keeps as many records, though they are far apart.

        In each, most records are copies of one. The two should both be kept, or else both dropped.
        """
        base, sizes = replace(base, change="block"), list[int]()
        start, kept = replace(base, roles={}, stop_after=1), _records(runs.watch)
        for first in range(0, _MOST_BLOCKS, 2):
            specs = [replace(start, name=self._named("block"), copied=first + k) for k in (0, 1)]
            sizes += map(_records, self.launcher.run(specs))
            if (chosen := design.alike_in_size(sizes)) and sizes[chosen[0]] >= kept:
                break
        if not chosen:
            return None
        spec, reference = self._reference(replace(base, copied=chosen[0]), runs.watch, 0)
        pair = self._one(spec, reference, "other-block", copied=chosen[1])
        return pair if pair.keeps_sizes and not pair.other.failure else None

    def _other_file(self, runs: Runs, base: RunSpec) -> None:
        """Put other records in a file that the script reads, since it may also use them unseen."""
        spec, reference = self._reference(base, runs.watch, 0)
        pair = self._one(spec, reference, "other-file", change="all", is_unusual=True)
        if pair.other.failure or not pair.keeps_sizes:
            found = self._past_filter(runs, base)
            if not found or (pair.other.failure and not _has_other_rows(found)):
                return
            pair, spec, reference = found, self.controls[found.spec.reference], found.reference
        elif not _has_other_rows(pair):
            return
        if pair.is_same and pair.spec.change == "all":
            runs.other_files += filter(None, [self._lowered(spec, reference)])
        if pair.is_same and (flips := self._plain_branches(pair, spec, reference)):
            pair = self._one(spec, reference, "other-branches", flips=flips)
        runs.other_files += [pair] * (not pair.other.failure)

    def _lowered(self, spec: RunSpec, reference: Ledger) -> PairedRun | None:
        """Lower each column's maximum. If a size or a shape changes, that was a category's code."""
        if not reference.has_counts or reference.processes > 1:
            return None
        pair = self._one(spec, reference, "lower-maximum", change="top")
        is_code = pair.other.failure or not pair.keeps_sizes or preprocessing.reshaped(pair)
        return None if is_code else pair

    def _replace(self, runs: Runs, pair: PairedRun) -> None:
        """Couple the batches by their records. If new labels fail, try the records' own."""
        for change in ("records", "same-labels"):
            if pair.spec.change != change:
                pair = self._one(
                    pair.spec,
                    pair.reference,
                    "one-record",
                    change=change,
                    rows={},
                    is_unusual=False,
                )
            if pair.reference.processes == 1 and (rows := design.same_records(pair)):
                pair = self._one(pair.spec, pair.reference, "one-record", rows=rows)
            runs.replaced.append(pair)
            if not (pair.other.failure or preprocessing.may_be_a_random_split(pair)):
                return

    def _untaken_paths(self, runs: Runs, spec: RunSpec, reference: Ledger) -> None:
        """Take the other side of each branch on data, and draw batches that are unlike any."""
        wanted: dict[str, dict[str, Any]] = {}

        def counts(source: Dependency) -> bool:
            is_private = design.is_private(source, runs.private, runs.other_data)
            is_table = source.kind == "table" and runs.may_be_of_all_records(source)
            is_data = is_table or source.kind in ("rows", "input")
            return is_private or (is_data and not runs.is_marked)

        branches = {**runs.watch.branches, **reference.branches}
        flips = frozenset(line for line, sources in branches.items() if any(map(counts, sources)))
        flips |= self._plain_branches(runs.other_data, spec, reference)
        distorted = frozenset(filter(counts, reference.read_out))
        if flips or distorted:
            wanted["other-branches"] = {"flips": flips, "distorted": distorted}
        if distorted and reference.exports_arrays:
            wanted["blank-arrays"] = {"distorted": distorted, "blanks": True}
        if keys := design.emptied(runs.watch, reference, self.delta):
            wanted["empty-batches"] = {"rows": dict.fromkeys(keys, np.zeros(0, np.int64))}
        if steps := design.of_one_draw(reference):
            rows = {step.key: np.array([row]) for row, step in enumerate(steps[:_LONE])}
            last = reference.steps.index(steps[len(rows) - 1])
            roles = dict.fromkeys(rows, Role()) | {reference.steps[last].key: Role(gain=0.0)}
            wanted["outlier"] = {"has_outlier": True, "stop_after": 1}
            wanted["lone-records"] = {"rows": rows, "roles": roles, "stop_after": last + 2}
        pairs = self._follow(spec, reference, wanted)
        runs.outlier = pairs.get("outlier")
        runs.lone, runs.emptied = pairs.get("lone-records"), pairs.get("empty-batches")
        tried = [pairs[name] for name in ("other-branches", "blank-arrays") if name in pairs]
        # A metric may refuse distorted numbers.
        runs.flipped = [one for one in tried if not (one.other.failure and distorted)]
        if flips and distorted and tried[0].other.failure:
            runs.flipped.append(self._one(spec, reference, "other-branches", flips=flips))

    def _plain_branches(
        self, other_data: PairedRun | None, spec: RunSpec, reference: Ledger
    ) -> frozenset[str]:
        """The lines that test floats which change with the data, and not with the time alone."""

        def differing(pair: PairedRun | None) -> frozenset[str]:
            theirs = pair.other.tests if pair else {}
            return frozenset(k for k, v in reference.tests.items() if theirs.get(k, v) != v)

        lines = differing(other_data)
        return lines and lines - differing(self._one(spec, reference, "control"))

    def confirms(self, pair: PairedRun, repeat: bool) -> bool:
        """Whether a run that changes nothing equals the reference, and `pair` happens again."""
        wanted = {"control": vars(self.controls[pair.spec.reference])}
        pairs = self._follow(pair.spec, pair.reference, wanted | ({"repeat": {}} if repeat else {}))
        self.runs.count = self.launcher.count
        control, size = pairs["control"], np.nan_to_num(pair.largest_shift)
        if not control.is_same or control.largest_shift > shifts.UNMOVED * size:
            return False
        again = pairs.get("repeat", pair)
        is_as_large = abs(np.nan_to_num(again.largest_shift) - size) <= shifts.UNMOVED * size
        return again.is_same == pair.is_same and is_as_large


def _has_other_rows(pair: PairedRun) -> bool:
    """Where the sampled rows could not be read, the sums tell."""
    new, total = preprocessing.changed_rows(pair)
    return bool(new if total else pair.largest_shift)


def _records(ledger: Ledger) -> int:
    """The size of the largest table that its first step was sampled from."""
    names = (name for step in ledger.steps[:1] for name in step.tables)
    return max((ledger.tables[name].size for name in names), default=0)
