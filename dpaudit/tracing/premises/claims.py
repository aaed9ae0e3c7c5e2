"""The claim against the mechanism that was measured: its noise, its sampling, its steps, its epsilons."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dpaudit.accountants import schedules
from dpaudit.core.events import Schedule
from dpaudit.core.rounding import down, up
from dpaudit.estimators import batch_sizes
from dpaudit.results.schema import Inspection
from dpaudit.tracing.ledger import Segment, Step
from dpaudit.tracing.pairs import Runs
from dpaudit.tracing.premises import spending
from dpaudit.tracing.premises.faults import Fault, at
from dpaudit.tracing.premises.shifts import Shift, Shifts
from dpaudit.tracing.premises.spending import Measured, Spending
from dpaudit.verdicts.claim import ClaimSettings

_POISSON = "Draw every batch by Poisson sampling, and train on the loader that does so."
_SAME = 2e-4  # A measured noise this near the claimed one is that one, less rounding.


@dataclass(frozen=True)
class Figure:
    """An epsilon that would be published, and the steps that it has to cover."""

    name: str
    epsilon: float
    delta: float
    spending: Spending
    advice: str = ""


@dataclass(frozen=True)
class Claims:
    runs: Runs
    shifts: Shifts
    claimed: ClaimSettings

    @cached_property
    def steps(self) -> list[Step]:
        """The watched steps, and the empty ones, in which nothing was added to the noise."""
        steps = list(self.runs.watch.steps)
        keys, like = {step.key for step in steps}, {step.key[0]: step for step in steps}
        empty = [key for key in self.runs.watch.empty_draws if key[0] in like and key not in keys]
        return steps + [replace(like[key[0]], key=key, size=0, claim=None) for key in empty]

    @property
    def engines(self) -> list[int]:
        """The accountants that the script told of any step."""
        return [index for index, one in enumerate(self.runs.watch.engines) if one.history]

    @property
    def exists(self) -> bool:
        return self.claimed.claim is not None or bool(self.runs.watch.engines)

    def stated(self, step: Step) -> tuple[float, float] | None:
        """The noise multiplier and the rate that are claimed for a step."""
        if self.claimed.noise_multiplier is not None and self.claimed.sample_rate is not None:
            return self.claimed.noise_multiplier, self.claimed.sample_rate
        return step.claim[1:] if step.claim else None

    @cached_property
    def measured(self) -> list[Measured]:
        largest, proved = (self.shifts.of_steps(self.steps, one) for one in (False, True))
        found = []
        for step, shift, real in zip(self.steps, largest, proved, strict=True):
            least = float(down(1 / shift, 5)) if shift else math.inf
            for noise in (one[1] for one in (step.claim, (0, *(self.stated(step) or (0,)))) if one):
                least = noise if abs(least - noise) <= _SAME * noise else least
            most = float(up((1 + self.shifts.tolerance) / real, 4)) if real else math.inf
            found.append(Measured(step, least, most))
        return found

    def spent(self, steps: Sequence[Measured], engines: Sequence[int] = ()) -> Spending:
        """A later engine's loaded history is taken to repeat the steps of the ones before it."""
        watch = self.runs.watch
        earlier = watch.engines[engines[0]].earlier if engines else []
        census = self.runs.reference or watch
        return spending.costliest(steps, watch, census, earlier, self.claimed.delta)

    @cached_property
    def whole(self) -> Spending:
        return self.spent(self.measured, self.engines)

    @cached_property
    def schedule(self) -> Schedule:
        """The claimed steps: the user's, or else those that the engines accounted for."""
        if self.claimed.event:
            return (self.claimed.event,)
        told: list[Segment] = [(*c[1:], 1) for one in self.whole.steps if (c := one.step.claim)]
        if len(self.engines) == 1 or not told:
            told = [
                part for index in self.engines for part in self.runs.watch.engines[index].history
            ]
        return schedules.merged([*self.whole.earlier, *told])

    @cached_property
    def figures(self) -> list[Figure]:
        claim, watch, found = self.claimed.claim, self.runs.watch, []
        if claim:
            name = "--epsilon" if self.claimed.epsilon is not None else "The claimed epsilon"
            advice = (
                f"{len(self.engines)} engines read the same records, so their epsilons compose."
            )
            many = len(self.engines) > 1
            found.append(
                Figure(name, claim.summary.epsilon, self.claimed.delta, self.whole, advice * many)
            )
        last = {one.step.chain: one.step.claim[0] for one in self.measured if one.step.claim}
        # An earlier engine's epsilon was that of an earlier state of the model.
        for index in sorted({*last.values()}) if self.claimed.noise_multiplier is None else ():
            engine = watch.engines[index]
            own = [one for one in self.measured if one.step.claim and one.step.claim[0] == index]
            chains = {one.step.chain for one in own}
            model = own if claim else [one for one in self.measured if one.step.chain in chains]
            others = sorted({one.step.claim[0] for one in model if one.step.claim} | {index})
            if engine.reported:
                keys = {step.key for step in watch.steps[: engine.reported[2]]}
                covered = [one for one in model if one.step.key in keys]
                advice = "The accountant underestimates epsilon, or did not see what ran."
                if (
                    count := sum(
                        one.step.claim is not None and one.step.claim[0] == index for one in covered
                    )
                ) < len(covered):
                    advice = (
                        f"It covers {count:,} of the {len(covered):,} steps that trained this model. "
                        "Use one engine for the whole training."
                    )
                found.append(
                    Figure("get_epsilon", *engine.reported[:2], self.spent(covered, others), advice)
                )
            if engine.target:
                is_alike = all(watch.engines[other].target == engine.target for other in others)
                covered = model if is_alike else own
                advice = (
                    f"The model took {len(covered):,} steps: the noise was calibrated for fewer."
                )
                found.append(
                    Figure("target_epsilon", *engine.target, self.spent(covered, others), advice)
                )
        if not found and self.schedule:
            epsilon = schedules.account(self.schedule, self.claimed.delta).epsilon
            found.append(Figure("The accounted epsilon", epsilon, self.claimed.delta, self.whole))
        return found

    @cached_property
    def _is_made_up_for(self) -> bool:
        """Whether what ran is as private as the claimed steps, though its parameters differ."""
        if not self.schedule or self.runs.watch.stopped:
            return False
        claimed = schedules.account(self.schedule, self.claimed.delta).epsilon
        return self.whole.upper(self.claimed.delta).epsilon <= claimed * (1 + 1e-6)

    def of_parameters(self) -> Iterator[Fault]:
        for fault in (*self._noise(), *self._rate(), *self._count()):
            if not self._is_made_up_for:
                yield fault

    def _noise(self) -> Iterator[Fault]:
        claims = {step.key: stated[0] for step in self.steps if (stated := self.stated(step))}
        limit, shifts = 1 + self.shifts.tolerance, self.shifts

        def ratio(shift: Shift) -> float:
            return shift.size * claims.get(shift.step.key, 0)

        proofs = [one for one in shifts.finite if one.is_proof]
        real, (typical, slack) = (
            max(proofs, key=ratio, default=None),
            shifts.typical([*map(ratio, proofs)]),
        )
        short = [m for m in self.measured if m.least * limit < claims.get(m.step.key, 0)]
        if real and (ratio(real) > limit or typical > 1 + slack):
            yield self._of_excess(real, claims[real.step.key])
        elif short and shifts.grows and any(engine.clips for engine in self.runs.watch.engines):
            cause = (
                f"What one record adds to the sum{at(short[0].step.line)} grows with its loss, so the "
                "engine's clipping is not in effect. Use the model, optimizer and loss that "
                "make_private returns."
            )
            yield Fault("sensitivity", cause, True, shifts.pairs[0])
        elif short:
            one = min(short, key=lambda one: one.least / claims[one.step.key])
            how = (
                "a record whose loss is amplified by hand"
                if shifts.spread < limit
                else ("a record that moves each tensor or count as far as any was seen to")
            )
            yield Fault(
                "sensitivity",
                f"The noise{at(one.step.line)} would be a multiplier of only {one.least:.4g}, and not "
                f"the claimed {claims[one.step.key]:.4g}, for {how}. No real record was seen to do "
                "that. Clip each record, and pay for everything that is noised.",
            )

    def _of_excess(self, shift: Shift, claimed: float) -> Fault:
        step, times = shift.step, shift.size * claimed
        moved = f"One record moves the noised sum{at(step.line)} by {times:.3g} times the clip norm"
        if (
            step.rounds > 1
            and step.entries > min(one.entries // one.rounds for one in self.steps) * 1.9
        ):
            cause = f"The same batch is used in {step.rounds} steps{at(step.line)}. {_POISSON}"
            return Fault("sampling", cause, True, shift.pair)
        if self.shifts.is_usual(shift) and len(step.deviations) == 1:
            cause = (
                f"There is too little noise{at(step.line)}: it is a multiplier of {1 / shift.size:.4g}, "
                f"and {claimed:.4g} is claimed. Its deviation must be the multiplier times the norm "
                "that all of one record's gradients, together, are clipped to."
            )
            return Fault("noise", cause, True, shift.pair)
        if len(step.deviations) > 1:
            low, high = min(step.deviations), max(step.deviations)
            cause = (
                f"{moved} that the claim allows: some tensors get too little noise, with a deviation "
                f"of {low:.4g} where others get {high:.4g}. Give each the noise of the whole norm."
            )
            return Fault("noise", cause, True, shift.pair)
        why = (
            "Its gradient is not clipped"
            if self.shifts.grows
            else (
                "It counts twice, its norm is computed wrongly, or it changes what its batch-mates add"
            )
        )
        cause = f"{moved} that the claim allows. {why}. Clip each record once, by itself."
        return Fault("sensitivity", cause, True, shift.pair)

    def _rate(self) -> Iterator[Fault]:
        for step in self.steps:
            if (stated := self.stated(step)) and step.rate and step.rate > stated[1] * 1.001:
                yield Fault(
                    "sampling",
                    f"The batches that are noised{at(step.line)} are larger than accounted for: they "
                    f"are drawn at the rate {step.rate:.4g}, and {stated[1]:.4g} is claimed.",
                    True,
                )
                return

    def _count(self) -> Iterator[Fault]:
        taken = len(self.whole.steps) if self.claimed.event else len(self.runs.watch.steps)
        accounted = self.accounted_steps
        if self.claimed.event and taken > accounted:
            cause = f"One record can be in {taken:,} noised steps, but {accounted:,} are claimed."
            yield Fault("steps", f"{cause} Account for all of them.", self.whole.is_certain)
        elif (
            not self.claimed.event and taken > accounted + self.runs.watch.stopped and self.engines
        ):
            cause = (
                f"The script takes {taken:,} noised steps, but its accountant saw {accounted:,}."
            )
            yield Fault("steps", f"{cause} Keep its history for the whole training.", True)

    @property
    def accounted_steps(self) -> int:
        if self.claimed.event:
            return self.claimed.event.steps
        return sum(steps for one in self.runs.watch.engines for *_, steps in one.history)

    def of_sampler(self) -> Iterator[Fault]:
        """Batches that no Poisson draw chose support only a claim that needs no amplification."""
        watch, whole = self.runs.watch, self.whole
        if watch.repeated_draw:
            cause = f"The sampler{at(watch.repeated_draw)} draws the same batch again."
            yield Fault("sampling", f"{cause} Do not seed its generator anew.", True)
        if not whole.irregular:
            return
        holds = [f.spending.upper(f.delta).epsilon <= f.epsilon * (1 + 1e-3) for f in self.figures]
        if all(holds) and not watch.stopped:
            return
        stated = [self.stated(step) for step in whole.irregular]
        rates, table = np.array([one[1] for one in stated if one]), whole.table
        if len(rates) == len(stated) and table.uses is not None and len(self.steps) == len(rates):
            sizes = np.array([step.size for step in whole.irregular])
            level = self.claimed.false_alarm / 2
            if words := batch_sizes.excess(sizes, int(table.uses.max()), table.size, rates, level):
                yield Fault("sampling", f"{words} {_POISSON}", True)
        if self.exists:
            words = f"{self.law}, but the accountant assumes Poisson sampling."
            yield Fault("sampling", f"{words} {_POISSON}")

    @property
    def law(self) -> str:
        whole = self.whole
        line = at(next((s.line for s in whole.irregular[0].sources if s.kind == "rows"), ""))
        if any(len(step.batches) > 1 for step in whole.irregular) and not whole.is_shuffled:
            return f"One step takes several batches{line}"
        if whole.is_shuffled:
            return f"The script shuffles its records{line}, or reads them in a fixed order"
        if whole.fixed_size:
            return f"The batches{line} have a fixed size of {whole.fixed_size:,}"
        return f"No Poisson draw was seen to choose the batches{line}"

    @cached_property
    def bounds(self) -> list[tuple[Figure, float, float]]:
        """Each figure, with bounds on the epsilon of its steps. The lower is 0 unless needed."""
        found = []
        for one in self.figures:
            upper = one.spending.upper(one.delta).epsilon
            is_refuted = any(lower > other.epsilon for other, lower, _ in found)
            lower = 0.0 if upper <= one.epsilon or is_refuted else one.spending.lower(one.delta)
            found.append((one, lower, upper))
        return found

    def of_epsilons(self) -> Iterator[Fault]:
        for one, lower, upper in self.bounds:
            if lower > one.epsilon:
                cause = (
                    f"{one.name} is {one.epsilon:.4g}, but on the worst data the steps that ran have "
                    f"an epsilon of at least {down(lower)}."
                )
                holds = f"The epsilon that does hold is {up(upper)}."
                pair = self.runs.left_out[0]
                if one.spending.irregular:
                    law = f"{self.law}, but the accountant assumes Poisson sampling."
                    words = f"{law} {cause} That is the shuffling bound. {holds} {_POISSON}"
                    yield Fault("sampling", words, True, pair)
                else:
                    noise = min(step.least for step in one.spending.steps)
                    advice = one.advice or f"Their noise multiplier is {noise:.4g}."
                    yield Fault(
                        "steps" if one.advice else "noise", f"{cause} {advice} {holds}", True, pair
                    )
            elif upper > one.epsilon * (1 + 10 * self.shifts.tolerance) and not self._is_as_stated(
                one
            ):
                if not one.spending.irregular:
                    yield Fault(
                        "steps",
                        f"{one.name} is {one.epsilon:.4g}, and the steps that ran can only be shown to "
                        f"have an epsilon of {up(upper)}. {one.advice}".strip(),
                    )

    def _is_as_stated(self, figure: Figure) -> bool:
        """Whether it is an accountant's own, for a schedule that ours can only bound loosely."""
        steps = figure.spending.steps
        is_own = len({one.step.claim and one.step.claim[0] for one in steps}) == 1
        return is_own and len(figure.spending.schedule) > 1 and figure.name != "--epsilon"

    def inspections(self, faults: Sequence[Fault]) -> Iterator[Inspection]:
        def row(name: str, claimed: object, observed: object, *premises: str) -> Inspection:
            holds = not any(fault.premise in premises for fault in faults)
            return Inspection(
                name=name,
                claimed="-" if claimed is None else claimed,
                observed=observed,
                holds=holds,
            )

        whole, stated = self.whole, [one for one in map(self.stated, self.steps) if one]
        noises, rates = zip(*stated, strict=True) if stated else ((), ())
        seen = [
            s.rate or s.size / self.runs.watch.tables[s.tables[0]].size
            for s in self.steps
            if s.tables and self.runs.watch.tables[s.tables[0]].size
        ]
        yield row(
            "noise multiplier",
            _span(noises),
            _span([m.least for m in self.measured]),
            "noise",
            "sensitivity",
        )
        yield row(
            "sampling",
            "Poisson" if stated else None,
            "other" if whole.irregular else "Poisson",
            "sampling",
        )
        yield row("sampling rate", _span(rates), _span(seen), *["sampling"] * (not whole.irregular))
        taken = len(whole.steps if self.claimed.event else self.steps)
        yield row("steps", self.accounted_steps or None, taken, "steps")
        worst = {one[0].name: one for one in sorted(self.bounds, key=lambda b: b[1] > b[0].epsilon)}
        for one, lower, upper in worst.values():
            observed = f"{down(lower)} to {up(upper)}" if lower else f"at most {up(upper)}"
            name = f"{one.name}, at delta {one.delta:g}"
            yield Inspection(
                name=name, claimed=one.epsilon, observed=observed, holds=lower <= one.epsilon
            )


def _span(values: Sequence[float]) -> float | str | None:
    """The one value, or the range of several in words."""
    if not values:
        return None
    low, high = min(values), max(values)
    return low if low == high else f"{low:.4g} to {high:.4g}"
