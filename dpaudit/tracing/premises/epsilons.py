"""The epsilons that would be published, against bounds on that of the steps which really ran."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpaudit.accountants import schedules
from dpaudit.core.rounding import down, up
from dpaudit.estimators import batch_sizes
from dpaudit.results.schema import Inspection
from dpaudit.tracing.premises.faults import OWN_PART, POISSON, Fault, at
from dpaudit.tracing.premises.mechanism import MeasuredMechanism
from dpaudit.tracing.premises.spending import Measured, Spending


@dataclass(frozen=True)
class Figure:
    """An epsilon, and the steps that it has to cover."""

    name: str
    epsilon: float
    delta: float
    spending: Spending
    advice: str = ""
    """The likely fault, if it is refuted though the sampling is Poisson."""

    @cached_property
    def upper(self) -> float:
        found = self.spending.upper(self.delta).epsilon
        if found > self.epsilon and self.spending.is_plain:
            return min(found, schedules.fine_epsilon(self.spending.schedule, self.delta))
        return found

    @cached_property
    def lower(self) -> float:
        """It is 0 unless it is needed."""
        return 0.0 if self.upper <= self.epsilon else self.spending.lower(self.delta)

    @property
    def inspection(self) -> Inspection:
        return Inspection(
            name=f"{self.name}, at delta {self.delta:g}",
            claimed=self.epsilon,
            observed=f"{f'{down(self.lower)} to' if self.lower else 'at most'} {up(self.upper)}",
            holds=self.lower <= self.epsilon,
        )


def figures(ran: MeasuredMechanism) -> list[Figure]:
    claimed, found = ran.claimed, []
    if claimed.claim:
        name = "The claimed epsilon" if claimed.epsilon is None else "--epsilon"
        advice = f"{len(ran.engines)} engines read the same records, so their epsilons compose."
        epsilon, is_many = claimed.claim.summary.epsilon, len(ran.engines) > 1
        found.append(Figure(name, epsilon, claimed.delta, ran.whole, advice * is_many))
    # An earlier engine's epsilon was that of an earlier state of its model.
    last = {one.step.chain: _engine(one) for one in ran.measured if one.step.claim}
    for index in sorted({*last.values()}) if claimed.noise_multiplier is None else ():
        found += _of_engine(ran, index)
    if not found and ran.stated_schedule:
        epsilon = schedules.account(ran.stated_schedule, claimed.delta).epsilon
        found.append(Figure("The accounted epsilon", epsilon, claimed.delta, ran.whole))
    return found


def _engine(one: Measured) -> int:
    return one.step.claim[0] if one.step.claim else -1


def _of_engine(ran: MeasuredMechanism, index: int) -> Iterator[Figure]:
    """They must cover their model's whole training, unless the user has claimed that."""
    watch = ran.runs.watch
    engine, own = watch.engines[index], [one for one in ran.measured if _engine(one) == index]
    chains = {one.step.chain for one in own}
    model = own if ran.claimed.claim else [m for m in ran.measured if m.step.chain in chains]
    engines = sorted({*map(_engine, model)} - {-1})
    if engine.reported:
        epsilon, delta, after = engine.reported
        keys = {step.key for step in watch.steps[:after]}
        covered = [one for one in model if one.step.key in keys]
        advice = "The accountant underestimates epsilon, or did not see what ran."
        if (count := [*map(_engine, covered)].count(index)) < len(covered):
            advice = (
                f"It covers {count:,} of the {len(covered):,} steps that trained this model. Use "
                "one engine for the whole training."
            )
        yield Figure("get_epsilon", epsilon, delta, ran.spent(covered, engines), advice)
    if engine.target:
        is_shared = all(watch.engines[other].target == engine.target for other in engines)
        covered = model if is_shared else own
        advice = f"The model took {len(covered):,} steps: the noise was calibrated for fewer."
        yield Figure("target_epsilon", *engine.target, ran.spent(covered, engines), advice)


def faults(ran: MeasuredMechanism, published: list[Figure], is_in_doubt: bool) -> Iterator[Fault]:
    """If the mechanism `is_in_doubt` already, an epsilon that is unshown adds nothing."""
    yield from _of_sampler(ran, published)
    for one in published:
        if one.lower > one.epsilon:
            yield _refuted(ran, one)
        elif not is_in_doubt and _is_unshown(ran, one):
            words = f"{one.name} is {one.epsilon:.4g}, and the steps that ran can only be shown"
            words = f"{words} to have {up(one.upper)}."
            if ran.runs.watch.copies[1] > 1:
                yield Fault("sampling", f"Ranks may sample the same records. {words} {OWN_PART}")
            else:
                yield Fault("steps", f"{words} {one.advice}".strip())
        elif line := _may_continue(ran, one):
            yield Fault(
                "steps",
                f"{one.name} covers {len(one.spending.steps):,} steps, but their model starts from "
                f"values at {line} that may come from the earlier ones. Use one engine for the "
                "whole training, or claim the whole with --epsilon.",
            )


def _is_unshown(ran: MeasuredMechanism, one: Figure) -> bool:
    is_above = one.upper > one.epsilon * (1 + 10 * ran.shifts.tolerance)
    return is_above and (not one.spending.irregular or one.spending.bins is not None)


def _may_continue(ran: MeasuredMechanism, one: Figure) -> str | None:
    """Where its model gets values from outside torch, in the shape of earlier trained weights."""
    sources = (source for own in one.spending.steps for source in own.step.sources)
    line = next((source.line or "a library" for source in sources if source.kind == "weights"), "")
    if not line or ran.claimed.claim or len({own.step.chain for own in ran.whole.steps}) < 2:
        return None
    return line if ran.whole.upper(one.delta).epsilon > one.epsilon else None


def _refuted(ran: MeasuredMechanism, one: Figure) -> Fault:
    cause = (
        f"{one.name} is {one.epsilon:.4g}, but on the worst data the steps that ran have an "
        f"epsilon of at least {down(one.lower)}."
    )
    holds, pair = f"The epsilon that does hold is {up(one.upper)}.", ran.runs.left_out[0]
    if one.spending.irregular:
        words = f"{_law(one.spending)} {cause} That is the shuffling bound. {holds} {POISSON}"
        return Fault("sampling", words, True, pair)
    if (records := one.spending.records[0]) == ran.runs.watch.copies[0] > 1:
        words = f"{records} ranks each sample from the same records."
        return Fault("sampling", f"{words} {cause} {holds} {OWN_PART}", True, pair)
    if records > 1:
        words = (
            f"Rows are sampled and clipped one by one, and a user has up to {records:,} of them."
        )
        return Fault("sensitivity", f"{words} {cause} {holds} Clip whole users.", True, pair)
    noise = f"Their noise multiplier is {min(step.least for step in one.spending.steps):.4g}."
    words = f"{cause} {one.advice or noise} {holds}"
    return Fault("steps" if one.advice else "noise", words, True, pair)


def _of_sampler(ran: MeasuredMechanism, published: list[Figure]) -> Iterator[Fault]:
    """Batches that no Poisson draw chose support only a claim that needs no amplification."""
    watch, whole = ran.runs.watch, ran.whole
    if watch.repeated_draw:
        cause = f"The sampler{at(watch.repeated_draw)} draws the same batch again."
        yield Fault("sampling", f"{cause} Do not seed its generator anew.", True)
    if not whole.irregular or not ran.is_claimed or (whole.bins and not ran.stated_schedule):
        return
    if not watch.stopped and all(one.upper <= one.epsilon * (1 + 1e-3) for one in published):
        return
    rates = np.array([stated[1] for step in whole.irregular if (stated := ran.stated(step))])
    if len(rates) == len(ran.steps) and (table := whole.table).uses is not None:
        sizes, level = np.array([step.size for step in ran.steps]), ran.claimed.false_alarm
        if words := batch_sizes.excess(sizes, int(table.uses.max()), table.size, rates, level):
            yield Fault("sampling", f"{words} {POISSON}", ran.has_no_spare_noise)
    yield Fault("sampling", f"{_law(whole)} {POISSON}")


def _law(spending: Spending) -> str:
    line = at(next((s.line for s in spending.irregular[0].sources if s.kind == "rows"), ""))
    words = f"No Poisson draw was seen to choose the batches{line}"
    if spending.is_shuffled:
        words = f"The script shuffles its records{line}, or reads them in a fixed order"
    elif any(len(step.batches) > 1 for step in spending.irregular):
        words = f"One step takes several batches{line}"
    elif spending.fixed_size:
        words = f"The batches{line} have a fixed size of {spending.fixed_size:,}"
    return f"{words}, but the accountant assumes Poisson sampling."
