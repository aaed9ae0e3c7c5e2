"""Releases: pinning a sum as noise is added to it, and measuring it when it is first used."""

import array
import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.random import default_rng
from torch import Tensor

from dpaudit.tracing.ledger import ALL, Dependency, Key, NoisedStep, Role, SampledTable
from dpaudit.tracing.watch import forms
from dpaudit.tracing.watch.batches import Batches, newest
from dpaudit.tracing.watch.forms import Draw, Form, Span
from dpaudit.tracing.watch.labels import DATA, REDUCED, Label
from dpaudit.tracing.watch.state import WatchState, digest, global_places, number
from dpaudit.tracing.watch.strategy import NoiseMixing, Term
from dpaudit.tracing.watch.tape import Tape


@dataclass(eq=False)
class DataSum:
    """Data that were added to noise, at one place in the code and in one step."""

    key: Any
    step: NoisedStep
    group: int
    """Its noise's index among the step's deviations."""
    places: collections.Counter[Any]
    """Its step's count of what was added and measured at each place."""
    age: int
    values: Tensor | None = None
    """Flat and on the host, in a step that is compared."""
    previous: Tensor | None = None
    """What the step before released in its place."""
    additions: int = 0
    is_used: bool = False
    is_of_device: bool = False
    """Whether one of several devices made it, under JAX."""
    checksum: bytes = b""
    """Of its values, where several ranks may hold it."""


@dataclass
class ReleaseUse:
    """What one use of a noised sum adds to its step."""

    key: Key
    line: str
    group: float
    """The deviation of its noise, as that was added."""
    length: int
    deviation: float
    noise: frozenset[tuple[int, int]]
    """The states of its draws, each with its offset."""
    content: frozenset[tuple[bytes, int]]
    """The checksums of its sums, likewise."""
    square: float = 0.0
    own_square: float = 0.0
    as_means: Sequence[float] = ()
    projection: float = 0.0
    is_finite: bool = True


@dataclass
class _Open:
    """The bookkeeping of a step that is still going on."""

    step: NoisedStep
    places: collections.Counter[Any] = field(default_factory=collections.Counter)
    ages: set[int] = field(default_factory=set)
    sums: list[DataSum] = field(default_factory=list)
    checksums: dict[Any, tuple[Tensor, DataSum]] = field(default_factory=dict)


class Releases:
    def __init__(self, state: WatchState, batches: Batches) -> None:
        self.state, self.spec, self.ledger = state, state.spec, state.ledger
        self.batches = batches
        self.begin()
        self.steps: dict[Any, NoisedStep] = {}
        self.open: collections.OrderedDict[Any, _Open] = collections.OrderedDict()
        self.chains: list[int] = []
        """For each chain, an earlier one that it has joined, or itself."""
        self.firsts: list[Key] = []
        """The first step of each chain."""
        self.noise_states, self.noise_lines = array.array("q"), array.array("H")
        self.lines: list[str] = []
        self.unheld = 0
        self.pinned: set[Key] = set()
        self.loss: Label | None = None
        """The label of the latest backward pass."""
        self.latest = Label()
        """The label of the latest release."""
        self.unlabelled: tuple[Any, Label] | None = None
        self.strategy = NoiseMixing(self.ledger)
        self.released: dict[Any, Tensor] = {}
        """The latest noised value at each place, where one is left out of a batch of fixed size."""
        self.drawn = 0
        """The number of batches that had been drawn at the latest release."""

    def begin(self) -> None:
        """Start this process's tape."""
        self.tape = Tape(self.state) if self.state.is_paired else None

    def is_known_place(self) -> bool:
        """Whether other sums are added to noise where the program is."""
        place = self.state.place()
        return place in self.ledger.release_places or place in self.spec.release_places

    def is_over(self, label: Label | None) -> bool:
        """Whether `label` is of a batch beyond the last step that is asked for."""
        batch, most = newest(label), self.spec.stop_after
        return bool(most and batch and not batch.is_counted and self.taken >= most)

    @property
    def taken(self) -> int:
        accounted = sum(steps for one in self.ledger.engines for *_, steps in one.history)
        return len(self.ledger.steps) or accounted

    def of_no_gradient(self) -> Label | None:
        """The label of a sum that no record of its batch reached, where other batches' do."""
        batch, latest = newest(self.loss), self.batches.presumed()
        if not self.is_known_place() or not (batch or latest) or (self.loss and not batch):
            return None
        if latest and (not batch or batch.is_counted) and latest.serial > self.drawn:  # A new step.
            if latest.rows is not None and not len(latest.rows):
                return None
            self.loss = (self.loss or latest.label)._replace(batches=frozenset([latest]))
        return self.loss

    def presumed(self, label: Label | None, shape: torch.Size) -> Label:
        """The label of a sum that has lost its own, or knows only the weights behind it.

        With neither, a step is taken to begin whenever its first tensor comes again.
        """
        if not (label and label.chains):
            first, label = self.unlabelled or ((self.state.place(), shape), Label())
            label = self.latest if first == (self.state.place(), shape) else label
            self.unlabelled = first, label
        return label._replace(flags=DATA | REDUCED)

    def _step(self, label: Label, spans: list[Span]) -> _Open:
        batches = label.batches
        if not batches and (presumed := self.batches.presumed()):
            batches = frozenset([presumed])
            masked = {
                s for s in label.sources if s.kind == "input" and s.name[1] == presumed.population
            }
            label = label._replace(sources=label.sources - masked)
        batch = max(batches, key=lambda batch: batch.serial, default=None)
        key = batch.key if batch else (ALL, label.age)
        key = next((one.step.key for span in spans for one, *_ in span.form.sums), key)
        self.step_of(key, label.chains)
        step, self.batches.last_pick = (found := self.opened(key)).step, None
        for chain in {*map(self.chain, label.chains), self.chain(step.chain)}:
            self.chains[chain] = min(
                self.chain(step.chain), *map(self.chain, {chain, *label.chains})
            )
        self.batches.count_in(step, batches)
        if key[0] == ALL and self.ledger.marked:
            size = self.ledger.units.count if self.ledger.units else max(self.ledger.marked)
            step.batches, step.tables, step.size = (key,), (ALL,), size
            self.ledger.tables.setdefault(ALL, SampledTable(step.size, ALL))
        step.unnoised = step.unnoised or label.line
        step.rounds += label.age not in found.ages
        found.ages.add(label.age)
        if not label.sources <= step.sources:
            step.sources = label.sources if not step.sources else step.sources | label.sources
        step.draws, self.unheld = step.draws + self.unheld, 0
        return found

    def step_of(self, key: Key, chains: Iterable[int], line: str = "") -> NoisedStep:
        """The step with this key. If it is new, it goes on with the first of `chains`."""
        if key not in self.steps:
            if self.spec.stop_after and len(self.steps) >= self.spec.stop_after and not line:
                self.state.stop()
            if (chain := min(map(self.chain, chains), default=len(self.chains))) == len(
                self.chains
            ):
                self.chains.append(chain)
                self.firsts.append(key)
            self.state.has_begun = True
            self.steps[key] = NoisedStep(key, line or self.state.line(), chain=chain, rounds=0)
            if self.state.is_paired and not line:  # Draws that were not seen move these.
                self.steps[key].draws = number(digest(global_places()))
            self.steps[key].index = len(self.ledger.steps)
            self.ledger.steps.append(self.steps[key])
        return self.steps[key]

    def opened(self, key: Key) -> _Open:
        if key not in self.open:
            self.open[key] = _Open(self.steps[key])
            self.open[key].places["visit"] = self.steps[key].rounds
            while len(self.open) > 3 + (self.state.device or 0):
                for one in self.open.popitem(last=False)[1].sums:
                    one.values = None if one.is_used else one.values  # A model may lie idle.
        return self.open[key]

    def group(self, step: NoisedStep, deviation: float) -> int:
        """The index of a deviation among the step's."""
        if deviation not in step.deviations:
            step.deviations.append(deviation)
            step.squares.append(0.0)
        return step.deviations.index(deviation)

    def chain(self, chain: int) -> int:
        while self.chains[chain] != chain:
            chain = self.chains[chain]
        return chain

    def add(
        self, spans: list[Span], addend: Tensor, label: Label
    ) -> tuple[list[Span], DataSum, Label]:
        """Add data, flat as `spans` are, to noise. Returns the result's spans, sum and label."""
        found = self._step(label, spans)
        step, place, form = found.step, self.state.place(), spans[0].form
        self.ledger.release_places.add(place)
        self.drawn = self.batches.counts.total()
        result = self.latest = Label(chains=frozenset([step.chain]), age=label.age + 1)
        for (one, at, version), factor in form.sums.items() if len(spans) == 1 else ():
            if one.key[1] == place and not (at or one.is_used) and version == one.additions:
                one.additions += 1
                one.checksum = self._checksum(addend, one.checksum)
                if one.values is not None:
                    one.values += addend.cpu().to(one.values.dtype) / factor
                sums = {k: c for k, c in form.sums.items() if k[0] is not one}
                sums[one, 0, one.additions] = factor
                return [spans[0]._replace(form=replace(form, sums=sums))], one, result
        twin = frozenset((draw.state, at) for draw, at, _ in form.noise), frozenset(form.sums)
        checksum = addend[:: len(addend) // 64 + 1].clone()
        if twin in found.checksums:
            earlier, one = found.checksums[twin]
            if earlier.shape == checksum.shape and torch.equal(earlier, checksum.to(earlier)):
                return [], one, result  # A replica adds the same noise to the same sum.
        groups = [one.group for one, *_ in form.sums if one.step is step]
        group = groups[0] if groups else self.group(step, float(f"{form.deviation:.5g}"))
        one = DataSum(
            (step.key, place, found.places["visit"], found.places[place]),
            step,
            group,
            found.places,
            label.age,
        )
        found.places[place] += 1
        one.checksum, one.is_of_device = self._checksum(addend), self.state.device is not None
        if form.sums and (line := self.state.line()) not in step.line:
            step.line += f" and {line}"
        found.checksums[twin] = checksum, one
        found.sums.append(one)
        if step.key in self.spec.roles:
            exact = torch.float64 if addend.dtype == torch.float64 else torch.float32
            one.values = addend.cpu().to(exact, copy=True)
        step.uneven |= form.is_uneven
        added = [s._replace(form=s.form.plus(Form({}, {(one, s.start, 0): 1.0}))) for s in spans]
        return added, one, result

    def _checksum(self, addend: Tensor, earlier: bytes = b"") -> bytes:
        if not self.state.is_rank:
            return b""
        return digest(
            earlier + digest(torch.stack([addend.sum(), addend.norm(), addend[::2].sum()]))
        )

    def pin(self, one: DataSum, value: Tensor, deviation: float, is_weight: bool) -> Tensor | None:
        """What the noised `value` is to be, if not itself. Any value could come from the noise."""
        if self.tape is None:
            return None
        gain = self.spec.roles.get(one.step.key, Role()).gain
        if (gain == 1 or is_weight) and self.tape.has_room(one.key, value):
            if self.tape.is_recording:
                self.tape.write(one.key, value)
                return None
            if (found := self.tape.read(one.key, value)) is not None:
                return found
        seed = number(digest((self.spec.seed, one.key))) % 2**63
        noise = default_rng(seed).standard_normal(value.shape, np.float32)
        return torch.from_numpy(np.asarray(deviation * noise))

    def remember(self, one: DataSum, value: Tensor) -> None:
        if self.spec.leave_out and not one.step.is_sampled:
            previous, place = self.released.get(one.key[1:]), one.key[1:]
            is_alike = previous is not None and len(previous) == value.numel()
            one.previous, self.released[place] = (
                previous if is_alike else None,
                value.cpu().flatten().clone(),
            )

    def pin_weights(self, key: Key, weights: Mapping[str, Tensor]) -> None:
        """Start a compared step from the reference's weights."""
        if self.tape is None or key not in self.spec.roles or key in self.pinned:
            return
        self.pinned.add(key)
        for name, tensor in weights.items():
            if self.tape.is_recording and self.tape.has_room((key, name), tensor):
                self.tape.write((key, name), tensor)
            elif self.spec.leave_out and (found := self.tape.read((key, name), tensor)) is not None:
                tensor.data.copy_(found)

    def pin_used(self, one: DataSum, value: Tensor) -> None:
        """Where no model shows its weights, pin a release again as it is used."""
        if self.tape is None or not self.tape.has_room(key := (one.key, "used"), value):
            return
        if self.tape.is_recording:
            self.tape.write(key, value)
        elif self.spec.leave_out and (found := self.tape.read(key, value)) is not None:
            value.copy_(found) if all(value.stride()) else None

    def use(self, span: Span) -> Dependency | None:
        """Record that something other than a linear operation reads `span`, and any fault."""
        form, fault = span.form, None
        line = next((one.step.line for one, *_ in form.sums), "")
        steps = {id(one.step) for one, *_ in form.sums}
        if not form.sums:
            self.ledger.exposed |= {draw.site for draw, *_ in form.noise if draw.protects}
        if form.sums and (own := self.strategy.own_term(span)):
            self._protects(own, span.length, form)
            self._measure(form, span.length, {own: form.noise[own]})
            return None
        if any(self.strategy.is_uneven(one.step) for one, *_ in form.sums):
            fault = Dependency("tangled", line=line)
        for release in forms.earlier(span):
            rest = form.without(release)
            is_apart = steps and any(id(one.step) not in steps for one, *_ in release.sums)
            if rest.noise and (is_apart or not release.noise.keys() & form.noise.keys()):
                fault = Dependency("tangled", line=line)
            else:
                form = rest
        if not form.sums:
            for draw, *_ in form.noise:
                draw.is_seen = True
                self._note(draw)
            return None
        if not form.noise:
            return Dependency("reused", line=line)
        if forms.overlaps_itself(span):
            fault = Dependency("tangled", line=line)
        for term in form.noise:
            self._protects(term, span.length, form)
        pooled = {one.step.key: one.step for one, *_ in form.sums}
        for key, step in pooled.items():  # Each share's noise protects the others' sums too.
            step.pooled |= pooled.keys() - {key}
            sums = {term: factor for term, factor in form.sums.items() if term[0].step is step}
            self._measure(replace(form, sums=sums), span.length, form.noise)
        return fault

    def _protects(self, term: Term, length: int, form: Form) -> None:
        draw, at, _ = term
        draw.release(at, at + length, form)
        if not draw.protects:
            draw.protects = True
            self._note(draw, is_new=True)

    def _note(self, draw: Draw, is_new: bool = False) -> None:
        if draw.protects and draw.is_seen:
            self.ledger.exposed.add(draw.site)
        if is_new:
            self.ledger.noise_draws[draw.site] = 0
            self.lines += [draw.line] * (draw.line not in self.lines)
            self.noise_states.append(draw.state)
            self.noise_lines.append(self.lines.index(draw.line))
            if draw.seed is not None and len(self.ledger.seeds) < 1000:
                self.ledger.seeds.add(draw.seed)

    def _measure(self, form: Form, length: int, noise: Mapping[Term, float]) -> None:
        """`noise` is the part of the form's that is new."""
        first = min((one for one, *_ in form.sums), key=lambda one: one.key)
        step, deviation = first.step, math.hypot(*noise.values())
        draws = frozenset((draw.state, at) for draw, at, _ in noise)
        content = frozenset((one.checksum, at) for one, at, _ in form.sums)
        group = step.deviations[first.group]
        release = ReleaseUse(step.key, step.line, group, length, deviation, draws, content)
        for one, *_ in form.sums:
            one.is_used = True
        if self.tape is not None and step.key in self.spec.roles:
            self._compare(release, form, self.tape)
        self.count(release)

    def count(self, release: ReleaseUse) -> None:
        step = self.steps[release.key]
        step.entries += release.length
        step.scale += release.length * release.deviation
        step.squares[self.group(step, release.group)] += release.square
        step.own_square += release.own_square
        step.projection += release.projection
        step.is_finite &= release.is_finite
        if release.as_means:
            earlier = step.as_means or [0, 0]
            step.as_means = [a + b for a, b in zip(earlier, release.as_means, strict=True)]

    def _compare(self, release: ReleaseUse, form: Form, tape: Tape) -> None:
        """Put a release's sum on the tape, or measure how far it is from the one there."""
        (first, at, _), factor = min(form.sums.items(), key=lambda item: item[0][0].key)
        if any(one.values is None for one, *_ in form.sums):
            release.square = math.nan
            return
        unit, length = math.copysign(release.deviation, factor), release.length
        parts = [one.values[k : k + length] * (c / unit) for (one, k, _), c in form.sums.items()]
        signal, places = sum(parts[1:], parts[0]), first.places
        release.is_finite = bool(signal.isfinite().all())
        key = first.key, at, places[first.key, at]
        places[first.key, at] += 1
        if tape.is_recording:
            tape.write(key, signal)
        elif (reference := tape.read(key, signal)) is None:
            release.square = math.nan
        else:
            moved = (signal - reference).double()
            release.square = float(moved.square().sum())
            release.own_square = float(reference.double().square().sum())
            if self.spec.leave_out and not (first.step.is_sampled or self.state.is_rank):
                part = slice(at, at + length)
                release.as_means = _as_means(first, reference.double(), moved, part, factor / unit)
            if self.spec.change == "copies":
                release.projection = moved.numpy() @ self.state.rng(key).standard_normal(length)

    def finish(self, gaussian_states: "array.array[int]") -> None:
        """Complete the ledger. `gaussian_states` are those of the draws that were no noise."""
        self.strategy.finish()
        for step in self.ledger.steps:
            step.chain = self.chain(step.chain)
        states = np.array(self.noise_states, np.int64)
        _, first, counts = np.unique(states, return_index=True, return_counts=True)
        again = (
            first[counts > 1]
            if (counts > 1).any()
            else np.isin(states, gaussian_states).nonzero()[0]
        )
        if len(again):
            line = self.lines[self.noise_lines[again.min()]]
            self.ledger.repeated_noise = line, bool((counts > 1).any())
        if self.tape:
            self.tape.close()


def _as_means(
    one: DataSum, whole: Tensor, moved: Tensor, part: slice, factor: float
) -> list[float]:
    """If `whole` is the mean of n terms and was `moved` by leaving one out, that one is known."""
    count = max(1, one.step.size)
    share = (whole - (count - 1) * moved) / count
    start = math.nan if one.previous is None else one.previous[part].double() * factor / count
    return [float(found.square().sum()) for found in (share, share - start)]
