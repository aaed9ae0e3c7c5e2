"""The claimed noise multiplier, sampling rate and steps, against those that were measured."""

from collections.abc import Iterator
from dataclasses import replace

from dpaudit.accountants import schedules
from dpaudit.tracing.premises.faults import OWN_PART, POISSON, Fault, at
from dpaudit.tracing.premises.mechanism import MeasuredMechanism
from dpaudit.tracing.premises.shifts import Shift


def faults(ran: MeasuredMechanism) -> Iterator[Fault]:
    """Each parameter that is less private than claimed, unless the others make up for it."""
    found = [*_of_noise(ran), *_of_rate(ran), *_of_steps(ran)]
    if found and ran.stated_schedule and not ran.runs.watch.stopped:
        claimed = schedules.account(ran.stated_schedule, ran.claimed.delta).epsilon
        if ran.whole.upper(ran.claimed.delta).epsilon <= claimed * (1 + 1e-6):
            return
    for fault in found:
        is_sure = fault.pair or ran.shifts.is_bounded or ran.has_no_spare_noise
        yield fault if is_sure else replace(fault, is_proved=False)


def _of_noise(ran: MeasuredMechanism) -> Iterator[Fault]:
    claims = {step.key: stated[0] for step in ran.steps if (stated := ran.stated(step))}
    shifts, limit = ran.shifts, 1 + ran.shifts.tolerance
    ratios = [shift.size * claims.get(shift.step.key, 0) for shift in shifts.proofs]
    typical, slack = shifts.typical(ratios)
    if max(ratios, default=0) > limit or typical > 1 + slack:
        largest = shifts.proofs[ratios.index(max(ratios))]
        yield _of_excess(ran, largest, claims[largest.step.key])
        return
    short = [one for one in ran.measured if one.least * limit < claims.get(one.step.key, 0)]
    if not short:
        return
    one = min(short, key=lambda one: one.least / claims[one.step.key])
    if shifts.grows and any(engine.clips for engine in ran.runs.watch.engines):
        cause = (
            f"What one record adds to the sum{at(one.step.line)} grows with its loss, so the "
            "engine's clipping is not in effect. Use the model, optimizer and loss that "
            "make_private returns."
        )
        yield Fault("sensitivity", cause, True, shifts.pairs[0])
        return
    how = "whose loss is amplified" if shifts.spread < limit else "that goes where noise is least"
    yield Fault(
        "sensitivity",
        f"The noise{at(one.step.line)} would be a multiplier of only {one.least:.4g}, and not the "
        f"claimed {claims[one.step.key]:.4g}, for a record {how}. No real record was seen to do "
        "that. Clip each record, and pay for everything that is noised.",
    )


def _of_excess(ran: MeasuredMechanism, shift: Shift, claimed: float) -> Fault:
    """The cause of a shift beyond the claim. The first rule that fits is taken."""
    step, shifts, unit = shift.step, ran.shifts, ran.runs.watch.unit
    moved = (
        f"A real {unit if ran.whole.records[1] == 1 else 'record'} moves the noised "
        f"sum{at(step.line)} by {shift.size * claimed:.3g} times the clip norm that the claim "
        "allows."
    )
    if shift.pair is ran.runs.swapped:
        cause = (
            f"Other data for the largest {unit} move the noised sum{at(step.line)} by "
            f"{2 * shift.size * claimed:.3g} clip norms, where the claim allows 2. Clip all that a "
            f"{unit} adds, and give each the same weight, not its number of examples."
        )
        return Fault("sensitivity", cause, True, shift.pair)
    if unit != "record" and ran.whole.records[1] == 1 and not shifts.is_usual(shift):
        cause = (
            f"{moved} Its rows may be clipped one by one, or its update weighted by its number of "
            f"examples. Clip all that a {unit} adds, and give each the same weight."
        )
        return Fault("sensitivity", cause, True, shift.pair)
    if step.rounds > 1 == len(step.deviations) and step.entries > 1.9 * min(
        s.entries // s.rounds for s in ran.steps
    ):
        cause = f"The same batch is used in {step.rounds} steps{at(step.line)}. {POISSON}"
        return Fault("sampling", cause, True, shift.pair)
    if ran.runs.watch.strategy is not None:
        cause = (
            f"Steps share their noise{at(step.line)}, so later ones help to undo it. That leaves a "
            f"multiplier of {1 / shift.size:.4g}, and {claimed:.4g} is claimed. Scale the noise by "
            "the longest column of the strategy matrix, or draw it afresh for each step."
        )
        return Fault("noise", cause, True, shift.pair)
    if len(step.deviations) > 1:
        low, high = min(step.deviations), max(step.deviations)
        cause = (
            f"{moved} Its parts get unequal noise, from {low:.4g} to {high:.4g}, which together is "
            "too little noise. Pay for every tensor and every count."
        )
        return Fault("noise", cause, True, shift.pair)
    if shifts.is_usual(shift) and (ranks := ran.runs.watch.processes) > 1:
        cause = (
            f"There is too little noise{at(step.line)}: that of all {ranks} ranks together is a "
            f"multiplier of {1 / shift.size:.4g}, and {claimed:.4g} is claimed. Shares add up in "
            f"variance, so each needs the whole deviation over sqrt({ranks}). Noise that is added "
            "after the all-reduce must be the same on every rank. A record that several ranks "
            "hold counts once for each."
        )
        return Fault("noise", cause, True, shift.pair)
    if shifts.is_usual(shift):
        cause = (
            f"There is too little noise{at(step.line)}: it is a multiplier of "
            f"{1 / shift.size:.4g}, and {claimed:.4g} is claimed. Its deviation must be the "
            "multiplier times the norm that all of one record's gradients, together, are clipped "
            "to. Views or copies of a record that are clipped apart count once each."
        )
        return Fault("noise", cause, True, shift.pair)
    counted = [one for one in ran.steps if one.norms and one.size > 3]
    if counted and not shifts.grows and all(one.norms < 0.75 * one.size for one in counted):
        cause = (
            f"{moved} A batch of {counted[0].size:,} has only {counted[0].norms:,} norms taken, "
            "as when the means of microbatches are clipped. One record then changes a whole "
            "clipped term, and may regroup the others. Clip each record by itself."
        )
        return Fault("sensitivity", cause, True, shift.pair)
    why = "It counts twice, its norm is computed wrongly, or it changes what its batch-mates add"
    why = "Its gradient is not clipped" if shifts.grows else why
    cause = f"{moved} {why}. Clip each record once, by itself."
    return Fault("sensitivity", cause, True, shift.pair)


def _of_rate(ran: MeasuredMechanism) -> Iterator[Fault]:
    records = ran.whole.records[0]
    for step in ran.steps:
        if (stated := ran.stated(step)) and step.rate and records > 1:
            rate = 1 - (1 - step.rate) ** records
            if rate > stated[1] * 1.001 and ran.runs.watch.copies[0] == records:
                yield Fault(
                    "sampling",
                    f"{records} ranks each sample from the same records, so one is in the "
                    f"sum{at(step.line)} at the rate {rate:.3g}, not {stated[1]:.3g}, and may "
                    f"count {records} times. {OWN_PART}",
                    True,
                )
                return
            if rate > stated[1] * 1.001:
                yield Fault(
                    "sensitivity",
                    f"Rows are sampled and clipped one by one{at(step.line)}, but the claim is "
                    f"about users. One with {records:,} rows is in a batch at the rate {rate:.3g}, "
                    f"not {stated[1]:.3g}, and may be in it several times. Sample and clip whole "
                    f"users, or claim what `dpaudit account --records-per-unit {records}` gives.",
                    True,
                )
                return
        if stated and step.rate and step.rate > stated[1] * 1.001:
            yield Fault(
                "sampling",
                f"The batches that are noised{at(step.line)} are larger than accounted for: they "
                f"are drawn at the rate {step.rate:.4g}, and {stated[1]:.4g} is claimed.",
                True,
            )
            return


def _of_steps(ran: MeasuredMechanism) -> Iterator[Fault]:
    watch, stated = ran.runs.watch, ran.stated_steps
    if ran.claimed.event:
        keys = {step.key for step in watch.steps}  # An empty batch may have been drawn again.
        if (taken := sum(one.step.key in keys for one in ran.whole.steps)) > stated:
            cause = f"One record can be in {taken:,} noised steps, but {stated:,} are claimed."
            yield Fault("steps", f"{cause} Account for all of them.", ran.whole.is_certain)
    elif watch.engines and not (ran.engines or ran.claimed.claim):
        yield Fault("steps", "The script's accountant saw no step. Give its claim with --epsilon.")
    elif ran.engines and (taken := len(watch.steps)) > stated + watch.stopped:
        cause = f"The script takes {taken:,} noised steps, but its accountant saw {stated:,}."
        yield Fault("steps", f"{cause} Keep its history for the whole training.", True)
