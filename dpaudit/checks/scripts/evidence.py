"""The evidence from a script's runs: three tests, and the inspections of its premises."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dpaudit.accountants import schedules
from dpaudit.checks.scripts import leaks, log, noise
from dpaudit.checks.scripts.epsilons import Ledger, Part
from dpaudit.checks.scripts.gauge import GaugeReading
from dpaudit.checks.scripts.noise import Noise
from dpaudit.checks.scripts.sampling import Batches
from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.events import Schedule
from dpaudit.execution.resume import Runner
from dpaudit.results.schema import ClaimSummary, Estimate, Upper
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import Claim, ClaimSettings
from dpaudit.verdicts.evidence import Evidence, Premise
from dpaudit.verdicts.tests import InspectionTest

WEIGHTS = {"noise": 0.5, "gauge": 0.2, "sampling": 0.2}
"""Of the tests. The rest of the false-alarm level is shared by `_OTHER_USES` inspections."""
_OTHER_USES = 10
_DESCRIPTIONS = {
    "noise": "The noised sum minus the clipped sum, in each tensor and step, over the norm that "
    "the clipping really used.",
    "gauge": "Up to one record in eight also pushes added weights along secret signs, through the "
    "script's own backward pass, clipping and optimizer. Their final values are counted.",
    "sampling": "The records whose gradients reached each step, against the accounted rate.",
}
_ASSUMPTIONS = [
    "The bounds on epsilon in the table of premises are computed for an observer of every step and "
    "the worst data, as the accountant's claim is. They are not an attack's.",
    "The canaries take the place of their records' gradients, so whatever the script saved in this "
    "run is not a model to release.",
]
_CANNOT_SEE = (
    "This check cannot see what happens to the data before the model (statistics, selection, "
    "duplicates), the tuning behind the script, paths that this run did not take, or anything that "
    "the script releases besides its model."
)
_SEEDED = (
    "The script fixes its seed, so every run of it draws the same noise, and whoever knows the "
    "seed can subtract it."
)


@dataclass(frozen=True)
class _Inspected:
    """One training's inspections. `label` names its engine, if there are several."""

    training: log.Training
    label: str
    noise: Noise
    gauge: GaugeReading
    batches: Batches

    @classmethod
    def of(cls, training: log.Training, label: str, significance: float) -> "_Inspected":
        certainty = (1 - sum(WEIGHTS.values())) * significance / _OTHER_USES
        return cls(
            training,
            label,
            Noise(training, WEIGHTS["noise"] * significance),
            GaugeReading(training, WEIGHTS["gauge"] * significance),
            Batches(training, WEIGHTS["sampling"] * significance, certainty),
        )

    def premises(self, unamplified_claim: bool) -> Iterator[Premise]:
        training, certainty = self.training, self.batches.certainty
        size = self.noise.size(f"noise multiplier, {self.label}".removesuffix(", "))
        fresh = noise.freshness(training, certainty)
        yield from (size, fresh, *leaks.silent_weights(training), *leaks.divisor(training))
        if training.sensitivity:
            covered = self.noise.ratio_limits(certainty)[1]
            yield leaks.sensitivity(training, training.sensitivity, covered)
        if training.windows:
            yield self.gauge.premise(explained=size.proves_loss or fresh.proves_loss)
        yield from (self.batches.law(unamplified_claim), self.batches.rate())

    def faults(self) -> list[str]:
        found = [*self.training.faults, self.gauge.fault(self.noise)]
        if self.training.sensitivity is None and not self.training.faults:
            found.append("no batch could be replayed")
        return [fault for fault in found if fault]


def gather(
    runner: Runner, claimed: ClaimSettings, runs: int, stop_after: int | None
) -> tuple[Evidence, Claim]:
    """Run the script, each time in a new process, and return the evidence and the claim."""
    logs: list[log.RunLog] = []
    for index in range(runs):
        call = log.ScriptCall(index, stop_after, claimed.noise_multiplier)
        logs += map(log.RunLog.of, runner.run([call]))
        runner.executor.restart()
    return evidence_of(logs, claimed)


def evidence_of(runs: list[log.RunLog], claimed: ClaimSettings) -> tuple[Evidence, Claim]:
    """Each training of each run is tested by itself, with Bonferroni's correction."""
    trainings = [training for run in runs for training in run.trainings]
    count = max(1, sum(bool(training.steps) for training in trainings))
    inspected: list[_Inspected] = []
    ledgers: list[Ledger] = []
    premises: list[Premise] = []
    for run in runs:
        labels = [f"engine {i + 1}" * (len(run.engines) > 1) for i in range(len(run.engines))]
        ours = [
            _Inspected.of(training, labels[training.engine], claimed.false_alarm / count)
            for training in run.trainings
            if training.steps
        ]
        parts: list[list[Part]] = [[] for _ in run.engines]
        for one in ours:
            parts[one.training.engine].append(Part(one.noise, one.batches, len(one.training.steps)))
        ledgers.append(Ledger(run, parts, claimed))
        inspected += ours
        premises += _premises(ledgers[-1], ours, labels)

    def upper_of(ledger: Ledger) -> float:
        return ledger.spending(ledger.costliest).upper(claimed.delta).epsilon

    ledger = max(ledgers, key=upper_of)
    spending = ledger.spending(ledger.costliest)
    worst = min((one.noise for one in inspected), key=lambda n: n.p_value, default=None)
    claim = _claim(claimed, spending.schedule, worst)
    faults = list(dict.fromkeys(fault for one in inspected for fault in one.faults()))
    evidence = Evidence(
        _tests(inspected, len(runs)),
        "final-model",
        "add-remove",
        [*(f"Test {name!r}: {words}" for name, words in _DESCRIPTIONS.items()), *_ASSUMPTIONS],
        warnings=list(dict.fromkeys(_warnings(runs))),
        findings=list(dict.fromkeys([*ledger.findings(), *_findings(trainings)])),
        premises=_worst_of_each(premises),
        powerless=_powerless(faults) if inspected else "The script took no noised step.",
        if_too_small="It needs more steps.",
        noise=worst.apparent if worst else None,
        upper=Upper.of(spending.upper(claimed.delta)) if inspected else Upper(),
        estimates={} if spending.irregular else _estimates(worst, spending.schedule, claimed),
    )
    return evidence, claim


def _premises(ledger: Ledger, inspected: list[_Inspected], labels: list[str]) -> Iterator[Premise]:
    irregular = any(one.batches.irregularity for one in inspected)
    unamplified = irregular and ledger.is_unamplified
    for one in inspected:
        yield from _labelled(one.premises(unamplified), one.label)
    for training in ledger.run.trainings:
        yield from _labelled(
            [leaks.updates(training), leaks.buffers(training)], labels[training.engine]
        )
    for index, label in enumerate(labels):
        figures = [figure.premise() for figure in ledger.of_engine(index)]
        yield from _labelled([ledger.steps(index), *figures], label)
    yield from (figure.premise() for figure in ledger.of_all())


def _labelled(premises: Iterable[Premise], label: str) -> Iterator[Premise]:
    for premise in premises:
        if label and premise.cause:
            premise = dataclasses.replace(premise, cause=f"{label.capitalize()}: {premise.cause}")
        yield premise


def _worst_of_each(premises: list[Premise]) -> list[Premise]:
    """One row for each name: a refutation before a doubt, and a doubt before a pass."""

    def gravity(premise: Premise) -> tuple[bool, bool]:
        return not premise.inspection.holds, premise.proves_loss

    rows: dict[str, Premise] = {}
    for premise in premises:
        name = premise.inspection.name
        rows[name] = max(rows.get(name, premise), premise, key=gravity)
    return list(rows.values())


def _tests(inspected: list[_Inspected], runs: int) -> list[InspectionTest]:
    p_values = {
        "noise": [one.noise.p_value for one in inspected],
        "gauge": [one.gauge.p_value for one in inspected],
        "sampling": [one.batches.p_value for one in inspected],
    }
    ratio = min((one.noise.detectable_ratio for one in inspected), default=0.0)
    return [
        InspectionTest(
            min(1.0, min(values, default=1.0) * max(1, len(values))),
            ratio,
            runs,
            weight=WEIGHTS[name],
            name=name,
            description=_DESCRIPTIONS[name],
        )
        for name, values in p_values.items()
    ]


def _claim(claimed: ClaimSettings, schedule: Schedule, worst: Noise | None) -> Claim:
    """The user's claim, or else that of the accounted steps. No attack is tested against it."""
    least = min(worst.multipliers) if worst else None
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
        summary = ClaimSummary(kind="curve", epsilon=epsilon, description=words)
    summary = ClaimSummary.like(summary, noise_multiplier=least)
    return Claim(summary, TradeoffCurve.from_epsilon(summary.epsilon, claimed.delta))


def _estimates(
    worst: Noise | None, schedule: Schedule, claimed: ClaimSettings
) -> dict[str, Estimate]:
    """The epsilon at the measured noise, if that is too little."""
    if worst is None or not worst.is_short or len(schedule) != 1 or worst.apparent is None:
        return {}
    return metrics.of_apparent_noise(worst.apparent, schedule[0], claimed)


def _powerless(faults: list[str]) -> str | None:
    if not faults:
        return None
    return (
        f"dpaudit could not confirm that its own instruments worked: {'; '.join(faults)}. Check "
        "the training as a function, or plant the gauge and use `dpaudit checkpoint`."
    )


def _warnings(runs: list[log.RunLog]) -> Iterator[str]:
    yield _CANNOT_SEE
    for run in runs:
        if run.stopped:
            yield (
                f"--stop-after ended the script after {sum(len(t.steps) for t in run.trainings):,} "
                "steps. That leaves out all that comes later: changes of noise, clip norm or "
                "batches, further engines, and whether the whole training overspends its epsilon. "
                "Every epsilon here is for those steps alone."
            )
        for training in run.trainings:
            yield from leaks.warnings(training)
            if 0 < (foreign := sum(step.foreign for step in training.steps)) < len(training.steps):
                yield (
                    f"{foreign:,} noised steps read another data set, so their batches were not "
                    "inspected."
                )


def _findings(trainings: list[log.Training]) -> Iterator[str]:
    for training in trainings:
        if training.fixed_seed:
            yield _SEEDED
        if training.changed_buffers:
            yield (
                f"Training changes the model's buffers, such as {training.changed_buffers[0]}, "
                "which get no noise of their own."
            )
        if not training.finite:
            yield "Some of the final weights are not finite."
