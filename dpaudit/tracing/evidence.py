"""From a script's runs to its evidence: one cause, the status of each premise, and the findings."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from dpaudit.accountants import schedules
from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.rounding import up
from dpaudit.results.schema import ClaimSummary, Status, Upper
from dpaudit.tracing.ledger import Ledger
from dpaudit.tracing.pairs import PairedRun, Runs
from dpaudit.tracing.premises import epsilons, noise, parameters, preprocessing, updates
from dpaudit.tracing.premises.faults import MARK, Fault, at
from dpaudit.tracing.premises.mechanism import MeasuredMechanism
from dpaudit.tracing.premises.shifts import Shifts
from dpaudit.verdicts.claim import Claim, ClaimSettings
from dpaudit.verdicts.evidence import PREMISES, Evidence, Measurement, Premise

_ASSUMPTIONS = [
    "The runs took only some of the script's paths, and tried only some records. The largest shift "
    "among them stands for the sensitivity.",
    "Every epsilon here is an accountant's, for an observer of every step of the mechanism that "
    "was measured. None is an attack's.",
    "The number of records is public, and so is which labels and small categories occur. The "
    "framework's generators are sound.",
]
_CANNOT_SEE = (
    "This check cannot see the tuning behind the script, paths that its runs did not take, or what "
    "is released besides the weights."
)
_UNHELD = (
    "Two runs with the same data and the same randomness differ, so the script has randomness that "
    "dpaudit does not hold, such as the time, a thread or a generator of another library."
)


def evidence(
    runs: Runs, claimed: ClaimSettings, confirms: Callable[[PairedRun, bool], bool]
) -> tuple[Evidence, Claim | None]:
    """`confirms(pair, repeat)` makes a control run, and says whether the pair stands."""
    ran = MeasuredMechanism(runs, Shifts(runs.left_out, runs.swapped), claimed)
    is_measured = bool(runs.watch.steps) and any(shift.size for shift in ran.shifts.finite)
    unexplained = list(_unexplained(ran))
    faults, figures = list(unexplained), []
    if is_measured:
        faults += parameters.faults(ran)
        if not any(fault.is_proved for fault in faults):
            figures = epsilons.figures(ran)
            faults += epsilons.faults(ran, figures, bool(faults))
    if is_measured and ran.whole.irregular:  # Such batches can explain why no bound was found.
        faults.sort(key=lambda one: one.premise == "sensitivity" and not one.is_proved)
    if noise.is_tangled(runs.watch):  # A shift is then no measure of what a step reveals.
        faults = [replace(f, is_proved=False) if f.pair in runs.left_out else f for f in faults]
    faults = _confirmed(faults, confirms)
    fault = next((one for one in faults if one.is_proved), next(iter(faults), None))
    findings, voiding = _findings(runs, ran, is_measured)
    claim, cause = _claim(ran), fault.cause if fault else None
    rows = [*ran.inspections(faults), *(one.inspection for one in figures)] if is_measured else []
    is_explained = is_measured and not unexplained
    found = Evidence(
        [],
        "final-model",
        "add-remove",
        [*_ASSUMPTIONS, *_of_units(ran)],
        unit=runs.watch.unit,
        records=_records(runs.watch),
        stopped_after=len(runs.watch.steps) if runs.watch.stopped else None,
        warnings=list(_warnings(runs)),
        findings=findings if claim or not cause else [cause, *findings],
        voiding=voiding,
        premises=[Premise(row, "") for row in rows],
        statuses=_statuses(runs, faults, is_measured, voiding),
        measurement=_measurement(ran, is_measured, fault),
        refutation=cause if fault and fault.is_proved else None,
        powerless=cause,
        upper=Upper.of(ran.whole.upper(claimed.delta)) if is_explained else Upper(),
    )
    return found, claim


def _records(watch: Ledger) -> int | None:
    """The size of the data set, if every step drew on the same one, in one process."""
    sizes = {watch.tables[t].size for step in watch.steps for t in step.tables if t in watch.tables}
    tables = {step.tables for step in watch.steps}
    return sizes.pop() if len(sizes) == len(tables) == watch.processes == 1 else None


def _of_units(ran: MeasuredMechanism) -> Iterator[str]:
    if ran.runs.watch.units and ran.runs.watch.steps and (most := ran.whole.records[1]) > 1:
        yield f"No user has more than {most:,} rows, which is the most in these data."


def _unexplained(ran: MeasuredMechanism) -> Iterator[Fault]:
    """What keeps the weights from being explained by noised sums. A cause precedes its effects."""
    runs, watch = ran.runs, ran.runs.watch
    yield from noise.faults(watch)
    yield from updates.faults(runs, bool(ran.claimed.event or watch.engines))
    if not watch.steps:
        words = "No Gaussian noise was seen to be added to anything that depends on a batch."
        yield Fault("noise", words if runs.is_marked else f"{words} {MARK}")
    elif not runs.left_out:
        words = (
            "No sampler was seen to pick the records of a noised sum, so none could be left out."
        )
        yield Fault("sampling", f"{words} {MARK}")
    else:
        yield from ran.shifts.faults()
        yield from ran.shifts.of_outlier(runs.outlier)
        yield from ran.shifts.of_halves(runs.halves)
        if (
            any(step.pooled for step in watch.steps)
            and ran.shifts.finite
            and ran.whole.shares_a_sum
        ):
            words = f"Several samplers feed one noised sum{at(watch.steps[0].line)}"
            remedy = "Give each its own table, and pick its batch by indexing that."
            yield Fault("sampling", f"{words}, and may draw the same record. {remedy}")
    yield from preprocessing.faults(runs)
    yield from noise.of_small_batches(runs)


def _confirmed(faults: list[Fault], confirms: Callable[[PairedRun, bool], bool]) -> list[Fault]:
    """The fault that is reported must repeat beside a control. No other counts as proved."""
    chosen = next((fault for fault in faults if fault.is_proved), next(iter(faults), None))
    if chosen and chosen.pair and not confirms(chosen.pair, chosen.is_proved):
        unproved = [fault for fault in faults if fault.is_proved and not fault.pair]
        return [*unproved, Fault(chosen.premise, _UNHELD)]
    return [
        one if one is chosen or not one.pair else replace(one, is_proved=False) for one in faults
    ]


def _statuses(
    runs: Runs, faults: Sequence[Fault], is_measured: bool, voiding: dict[str, str]
) -> dict[str, Status]:
    found: dict[str, Status] = dict.fromkeys(PREMISES, "holds" if is_measured else "unsettled")
    found["other-updates"] = "holds" if runs.other_data and runs.other_data.is_same else "unsettled"
    found["preprocessing"] = "holds" if runs.replaced else "not-checked"
    found["secret-noise"] = "holds" if runs.watch.seeds and runs.reference else "not-checked"
    if runs.watch.stopped and is_measured:
        found["steps"] = "not-checked"
    if "fixed-seed" in voiding:
        found["secret-noise"] = "fails"
    for fault in sorted(faults, key=lambda fault: fault.is_proved):
        found[fault.premise] = "fails" if fault.is_proved else "unsettled"
    return found


def _findings(
    runs: Runs, ran: MeasuredMechanism, is_measured: bool
) -> tuple[list[str], dict[str, str]]:
    """Every finding, and by name those that void the claim until they are accepted."""
    watch, voiding, others = runs.watch, {}, []
    if seeded := noise.fixed_seed(runs):
        voiding["fixed-seed"] = seeded
    if runs.reference and (copies := preprocessing.duplicates(runs.reference)):
        others += [] if copies[1] else [copies[0]]
        voiding |= {"duplicates": copies[0]} if copies[1] else {}
    engines = (
        {one.step.claim[0] for one in ran.whole.steps if one.step.claim} if is_measured else ()
    )
    if len(engines) > 1 and ran.claimed.claim is None:
        others.append(
            f"{len(engines)} privacy engines read the same records, and each accounts only for its "
            "own steps. Their composed epsilon is "
            f"{up(ran.whole.upper(ran.claimed.delta).epsilon)}, and that is the one to publish if "
            "all their models are."
        )
    if watch.loaded:
        others.append(
            f"The script loads weights from {', '.join(watch.loaded[:5])}. What was spent on them "
            "is not covered: if they were trained on the private data, add that to the claim."
        )
    return [*voiding.values(), *others, *updates.other_outputs(runs, watch)], voiding


def _claim(ran: MeasuredMechanism) -> Claim | None:
    """The user's claim, or else that of the accounted steps. No attack is tested against it."""
    claimed, schedule = ran.claimed, ran.stated_schedule
    if not ran.is_claimed:
        return None
    if claimed.claim:
        summary = claimed.claim.summary
    else:
        steps = sum(event.steps for event in schedule)
        words = f"a schedule of Poisson DP-SGD with {steps:,} steps"
        if len(schedule) == 1:
            words = (
                f"Poisson DP-SGD with noise multiplier {schedule[0].noise_multiplier:.6g}, "
                f"sampling rate {schedule[0].sample_rate:.6g} and {steps:,} steps"
            )
        epsilon = schedules.account(schedule, claimed.delta).epsilon
        is_partial = ran.runs.watch.stopped
        summary = ClaimSummary(
            kind="curve", epsilon=epsilon, description=words, is_partial=is_partial
        )
        if len(schedule) == 1:
            summary = ClaimSummary.like(summary, sample_rate=schedule[0].sample_rate, steps=steps)
    least = min((event.noise_multiplier for event in schedule), default=None)
    summary = ClaimSummary.like(summary, noise_multiplier=least)
    return Claim(summary, TradeoffCurve.from_epsilon(summary.epsilon, claimed.delta))


def _measurement(ran: MeasuredMechanism, is_measured: bool, fault: Fault | None) -> Measurement:
    """The noise of the least noisy step. Without a bound, that is what real records showed."""
    shifts, runs = ran.shifts, ran.runs.count
    if not is_measured:
        is_zero = fault is not None and fault.is_proved and not ran.runs.watch.steps
        return Measurement(runs, 0.0, (0.0, 0.0), 1.0) if is_zero else Measurement(runs)
    sizes = [one.size for one in shifts.finite if shifts.is_bounded or one.gain == 1]
    typical, slack = shifts.typical(sizes)
    value = 1 / typical if typical else math.inf
    least = min(value, *(one.least for one in ran.measured)) if shifts.is_bounded else 0.0
    limit = 1 + slack
    rate, steps = float(np.mean(ran.rates or [1.0])), len(ran.whole.steps)
    return Measurement(runs, value, (least, value * limit), 1 / limit**2, (min(1.0, rate), steps))


def _warnings(runs: Runs) -> Iterator[str]:
    yield _CANNOT_SEE
    watch, reference = runs.watch, runs.reference
    if watch.stopped and watch.steps:
        yield (
            f"--stop-after ended the script after {len(watch.steps):,} steps. That leaves out all "
            "that comes later: changes of noise, clip norm or batches, other updates, and whether "
            "the whole training overspends its epsilon. The measured epsilon is for those steps."
        )
    elif reference and reference.stopped and len(reference.steps) < len(watch.steps):
        yield (
            f"The paired runs covered the first {len(reference.steps):,} of {len(watch.steps):,} "
            "steps. The later ones were watched, but no record was left out of them."
        )
    if runs.caches:
        yield (
            f"The script makes {', '.join(file.name for file in runs.caches)} if that is missing, "
            "so it was checked without it. What is in your copy was not checked."
        )
    if watch.is_interpreted:
        yield "JAX's programs were run one operation at a time, so XLA is trusted to agree."
    if watch.is_compiled:
        yield "The script ran uncompiled, so torch.compile is trusted to keep its meaning."
    if not watch.is_sealed or (reference and not reference.is_sealed):
        yield (
            "This system has no sandbox, so the runs worked in a copy of the folder. Native code "
            "or another program could still have written outside it."
        )
    if runs.other_data and runs.other_data.is_same and not (runs.is_marked or runs.other_files):
        yield (
            "The private data are not marked, and no run with other records in their file could be "
            "compared. So the sampled table was followed, but not all that is computed from its "
            "earlier forms. Mark them with dpaudit.private(...)."
        )
