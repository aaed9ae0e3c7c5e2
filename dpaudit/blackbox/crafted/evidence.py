"""The check of training code: run a suite of probes through it, and gather the evidence."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from dpaudit.blackbox.crafted import causes, diagnosis, findings, piloting
from dpaudit.blackbox.crafted.probes import pilots, single
from dpaudit.blackbox.crafted.probing import Prober, failure
from dpaudit.blackbox.crafted.suites import Suite
from dpaudit.core.events import GaussianEvent
from dpaudit.estimators import apparent_noise, auc
from dpaudit.estimators.apparent_noise import ApparentNoise
from dpaudit.execution.resume import Arrays, Runner
from dpaudit.gauge.reading import Reading
from dpaudit.gauge.steps import StepSizes
from dpaudit.gauge.test import PRUNED, READS_LOW
from dpaudit.results.schema import Status
from dpaudit.verdicts import metrics, premises
from dpaudit.verdicts.evidence import PREMISES, Evidence, Premise
from dpaudit.verdicts.tests import AttackTest, Test

_ASSUMPTIONS = [
    "Each probe is a crafted model and data set, passed through the unmodified code and judged on "
    "the returned model alone. Other models may take other paths through the code.",
    "Neighbouring data sets have the same size: an absent canary leaves a record with no gradient.",
    "One false-alarm level and one confidence cover all the probes. The lower bounds are those of "
    "the probe that failed, or else of the first that has membership scores.",
]
_NO_TRACE = "The canaries left no trace in the returned model, so the check had no power."
_EXCESS = (
    "The canaries moved the model much less than the claim implies, so the code appears to have "
    "far more noise than claimed. Fewer steps, smaller batches and strong weight decay look alike."
)
_TOO_FEW = (
    "At this claim the canaries are too few to leave a trace. It needs more --runs or --records."
)
_UNWATCHED = (
    "Only the code's final models were judged, because {}. So its batches and steps were not "
    "seen, and shuffling accounted as Poisson sampling would go unnoticed."
)
_PAIRED = (
    "Paired runs watched the code train a small model on random records, and ran it again on "
    "others with every noised value held the same. They measured the premises."
)
Paired = Callable[[], Evidence | str]
"""Makes the paired runs, and gives their evidence or else why there is none."""
_STRONG = 0.7  # A gauge with less of its designed shift leaves the other probes more to explain.
_OUTLIER_RUNS = 128


def evidence(runner: Runner, suite: Suite, sizes: StepSizes, paired: Paired) -> Evidence:
    """Run the probes. Whether one runs, and how often, depends only on other probes' runs."""
    piloted = suite.pilot(runner)
    prober = Prober(runner, suite.claimed, piloted.setting, sizes)
    check = _Check(prober, dataclasses.replace(suite, setting=piloted.setting), piloted)
    if isinstance(watched := paired(), str):
        found = check.evidence(None)
        return dataclasses.replace(found, warnings=[*found.warnings, _UNWATCHED.format(watched)])
    return _joined(
        check.evidence(watched.measurement.sampling if watched.measurement else None), watched
    )


def _joined(probed: Evidence, watched: Evidence) -> Evidence:
    """Either can refute the claim. To support it, the paired runs must explain the weights."""
    statuses = dict(watched.statuses)
    for name, status in probed.statuses.items():
        if status in ("fails", "unsettled") and statuses[name] != "fails":
            statuses[name] = status
    voiding = {} if piloting.SEEDED in probed.findings else watched.voiding
    return dataclasses.replace(
        probed,
        assumptions=[*probed.assumptions, _PAIRED],
        findings=[*voiding.values(), *probed.findings],
        voiding=voiding,
        premises=[*watched.premises, *probed.premises],
        statuses=statuses,
        refutation=watched.refutation,
        powerless=watched.powerless
        or (probed.powerless if piloting.SEEDED in probed.findings else None),
        measurement=watched.measurement,
        noise=None,
        condition=None,
        estimates={},
        warnings=[words for words in probed.warnings if words != apparent_noise.READS_HIGH],
    )


@dataclass(frozen=True)
class _Check:
    prober: Prober
    suite: Suite
    piloted: piloting.Piloted

    def evidence(self, sampling: diagnosis.Sampling | None) -> Evidence:
        prober, suite, claimed = self.prober, self.suite, self.suite.claimed
        seeded, outlier = self.piloted.seeded, single.Outlier()
        dense = suite.setting.dense
        started, blank, contrast = prober.attempt(
            [
                (pilots.StartProbe(), 1 if dense else 0),
                (pilots.EmptyProbe(), 1),
                (outlier, 2),
            ]
        )
        gauges = prober.gauges(suite.gauges(seeded))
        reading = next((test.reading for test in gauges.values()), None)
        strength = self._strength(reading)
        plan = suite.plan(seeded, brief=strength >= _STRONG)
        first, *others = prober.tests(plan, "Probing")
        others += self._buffers()
        changes_others = [] if seeded else self._outlier(outlier, contrast)
        preprocessing = [_preprocessing(test) for test in changes_others]
        unclipped = self.piloted.unclipped or suite.seems_unclipped(first.scores, first.member)
        unclipped &= all(premise.inspection.holds for premise in preprocessing)

        event = claimed.event or (
            claimed.run_with(*sampling) if sampling and sampling[0] < 1 else None
        )
        noise = self._apparent_noise(reading, first, event)
        cause = suite.cause(unclipped, noise.value if noise else None, sampling)
        design = prober.sizes.evenness * suite.design(event, first.scores, first.member)
        first = dataclasses.replace(first, design=design, cause=failure(first.name, cause))
        tests: list[Test] = [
            dataclasses.replace(test, cause=failure(probe.name, probe.cause or cause))
            for probe, test in gauges.items()
        ]
        has_its_noise = bool(tests) and prober.passes(tests[0]) and strength < 1.1
        tests += [first, *others, *changes_others]
        if unclipped and not seeded and all(map(prober.passes, tests)):
            tests += [t for plan in suite.follow_up() for t in prober.follow_up(*plan)]

        seeding = [piloting.SEEDED] if seeded else []
        return Evidence(
            tests,
            "final-model",
            "add-remove",
            [
                *_ASSUMPTIONS,
                *(f"Probe {test.name!r}: {test.description}" for test in tests),
                *suite.assumptions,
            ],
            warnings=[*seeding, *self._warnings(noise)],
            findings=[*seeding, *self._findings(tests, unclipped)],
            premises=[
                *preprocessing,
                *map(_start, started),
                *(_noise_without_gradient(run) for run in blank if strength > 0),
            ],
            blame=causes.ranked(tests, first, unclipped, has_its_noise),
            statuses=self._statuses(tests, preprocessing),
            powerless=self._powerless(reading, first),
            if_too_small=suite.remedy,
            if_too_weak=_EXCESS,
            if_low=READS_LOW if reading else "",
            noise=noise,
            readings=[
                test.reading.apparent_noise(claimed.event)
                for test in gauges.values()
                if claimed.event and not test.reading.is_pruned
            ],
            condition=prober.sizes.condition,
            upper=claimed.upper,
            estimates=metrics.of_apparent_noise(noise, event, claimed) if noise and event else {},
        )

    def _statuses(self, tests: list[Test], preprocessing: list[Premise]) -> dict[str, Status]:
        """A probe that fails does not tell whether the noise or the clipping is to blame."""
        found: dict[str, Status] = dict.fromkeys(PREMISES, "not-checked")
        status: Status = "holds" if all(map(self.prober.passes, tests)) else "unsettled"
        found |= {"noise": status, "sensitivity": status}
        if preprocessing:
            holds = all(one.inspection.holds for one in preprocessing)
            found["preprocessing"] = "holds" if holds else "unsettled"
        return found | ({"secret-noise": "fails"} if self.piloted.seeded else {})

    def _strength(self, reading: Reading | None) -> float:
        """A gauge's shift, over the one that the claim implies."""
        if reading is None or reading.at_chance:
            return 0.0
        return reading.shift / reading.expected(self.prober.claim.schedule)

    def _buffers(self) -> list[AttackTest]:
        if self.piloted.seeded or not self.piloted.has_buffers:
            return []
        return self.prober.follow_up(single.Buffers(), self.suite.buffer_runs)

    def _outlier(self, probe: single.Outlier, contrast: list[Arrays]) -> list[AttackTest]:
        """The test of preprocessing, if one run with the outlier and one without differ greatly."""
        if len(contrast) < 2 or not probe.differ(*contrast):
            return []
        following = single.Outlier(usual=float(contrast[1]["moved"]))
        return self.prober.follow_up(following, _OUTLIER_RUNS, first=len(contrast))

    def _apparent_noise(
        self, reading: Reading | None, first: AttackTest, event: GaussianEvent | None
    ) -> ApparentNoise | None:
        if event is None:
            return None
        if reading is not None and not reading.is_pruned:
            return reading.apparent_noise(event)
        unit = self.prober.sizes.evenness * self.suite.gain * event.unit_shift
        return apparent_noise.of_canaries(first.scores, first.member, unit)

    def _warnings(self, noise: ApparentNoise | None) -> Iterator[str]:
        event = self.suite.claimed.event
        if noise and noise.value and event:
            yield from noise.warnings(event.noise_multiplier)
        if refused := self.prober.refused:
            yield f"The code failed on these probes, which were left out: {', '.join(refused)}."

    def _findings(self, tests: list[Test], unclipped: bool) -> Iterator[str]:
        executor, setting = self.prober.runner.executor, self.suite.setting
        seconds = min(executor.timeout, 5 + 10 * self.piloted.seconds)
        yield from findings.of_inputs(executor, setting, seconds)
        if rate := self.suite.rate_for_divisor:
            yield from findings.of_divisor(executor, setting, rate, seconds)
        scored = [test for test in tests if isinstance(test, AttackTest)]
        if broken := [test.name for test in scored if not np.isfinite(test.scores).all()]:
            yield f"Some weights were not finite after {', '.join(broken)}. Those runs were kept."
        if unclipped and self.prober.passes(tests[0]):
            yield diagnosis.UNCLIPPED

    def _powerless(self, reading: Reading | None, first: AttackTest) -> str | None:
        if self.piloted.seeded:
            return "Its runs all drew the same noise."
        if reading is not None and reading.is_pruned:
            return PRUNED if reading.moved else _NO_TRACE
        if reading is not None and reading.at_chance:
            gauge = reading.gauge
            expected = gauge.shift(self.prober.claim.schedule) * math.sqrt(gauge.total)
            return _EXCESS if expected > 10 else _TOO_FEW
        if reading is None and auc.mu_lower(first.sample.ranking, 0.001) == 0:
            return _NO_TRACE
        return apparent_noise.UNKNOWN_RATE if first.design == 0 else None


def _preprocessing(test: AttackTest) -> Premise:
    name, claimed = "one record's effect on the others", "none"
    if test.sample.ranking.auc < 0.99:
        return premises.held(name, claimed, "none found")
    return premises.failed(name, claimed, "large", single.Outlier.views[0].cause)


def _start(run: Arrays) -> Premise:
    cause = None
    if not run["kept"]:
        cause = (
            "The result does not depend on the parameters that the code is given. Starting weights "
            "of its own cannot be told from noise, so it must start from those."
        )
    return premises.inspected("start", "as given", "other" if cause else "as given", cause)


def _noise_without_gradient(blank: Arrays) -> Premise:
    name, cause = "noise without a gradient", None
    if not (moved := bool(blank["noise"].any())):
        cause = "Weights that get no gradient get no noise, so those that move show what was used."
    return premises.inspected(name, "added", "added" if moved else "none", cause)
