"""Which runs of the script are made, and in what order. Each depends on what the earlier showed."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import loky
import numpy as np

from dpaudit.core import memory
from dpaudit.core.errors import UserCodeError
from dpaudit.tracing import design, other_records
from dpaudit.tracing.launcher import Launcher
from dpaudit.tracing.ledger import ALL, Dependency, Ledger, Role, RunSpec
from dpaudit.tracing.pairing import Pairing, Reference
from dpaudit.tracing.pairs import PairedRun, Runs
from dpaudit.tracing.premises import shifts

_SPARE_STEPS, _LONE = 20, 3


@dataclass
class Experiments:
    launcher: Launcher
    spec: RunSpec
    """That of the watched run. Its seed is the paired runs'."""
    turns: int
    workers: int | None
    delta: float
    runs: Runs = field(init=False)

    def __post_init__(self) -> None:
        self.pairing = Pairing(self.launcher, self.delta)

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
        specs = [replace(start, name=self.pairing.named("cache"), caches=(file,)) for file in files]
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
        reference = self.pairing.reference(base, watch)
        other: dict[str, Any] = {"other_batches": True, "other_inputs": True}
        other["other_tables"] = reference.ledger.fingerprints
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
        pairs = reference.pairs(wanted)
        runs.halves = [pairs[f"copies-{half}"] for half in halves]
        runs.other_data, runs.left_out = pairs["other-data"], [pairs["leave-out"]] if sites else []
        runs.copied, runs.swapped = pairs.get("copies"), pairs.get("other-user")
        if reference.ledger.failure:
            return
        other_records.explain(runs, reference)
        if "one-record" in pairs:
            other_records.replace_few(runs, reference, pairs["one-record"])
        if runs.replaced and runs.other_data.is_same:
            other_records.try_filters(runs, reference)
        if runs.other_data.is_same:
            self._untaken_paths(runs, reference)
        if runs.other_data.is_same and not runs.is_marked and watch.processes == 1:
            for file in design.data_files(watch):
                changed = replace(base, data_file=file)
                runs.other_files += other_records.in_file(self.pairing, changed, watch)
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

    def _left_out(self, base: RunSpec, watch: Ledger, turn: int, *gains: Any) -> PairedRun:
        return self.pairing.reference(base, watch, turn, *gains).pair("leave-out", leave_out=True)

    def _untaken_paths(self, runs: Runs, first: Reference) -> None:
        """Take the other side of each branch on data, and draw batches that are unlike any."""
        reference, wanted = first.ledger, dict[str, dict[str, Any]]()

        def counts(source: Dependency) -> bool:
            is_private = design.is_private(source, runs.private, runs.other_data)
            is_table = source.kind == "table" and runs.may_be_of_all_records(source)
            is_data = is_table or source.kind in ("rows", "input")
            return is_private or (is_data and not runs.is_marked)

        branches = {**runs.watch.branches, **reference.branches}
        flips = frozenset(line for line, sources in branches.items() if any(map(counts, sources)))
        flips |= first.plain_branches(runs.other_data)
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
        pairs = first.pairs(wanted)
        runs.outlier = pairs.get("outlier")
        runs.lone, runs.emptied = pairs.get("lone-records"), pairs.get("empty-batches")
        tried = [pairs[name] for name in ("other-branches", "blank-arrays") if name in pairs]
        # A metric may refuse distorted numbers.
        runs.flipped = [one for one in tried if not (one.other.failure and distorted)]
        if flips and distorted and tried[0].other.failure:
            runs.flipped.append(first.pair("other-branches", flips=flips))

    def confirms(self, pair: PairedRun, repeat: bool) -> bool:
        """Whether the pair stands beside a control."""
        stands = self.pairing.references[pair.spec.reference].confirms(pair, repeat)
        self.runs.count = self.launcher.count
        return stands
