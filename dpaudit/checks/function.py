"""The check of a training function: run a suite of probes through it, and gather the evidence."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dpaudit.checks import diagnosis, observations
from dpaudit.checks.observations import Sampling
from dpaudit.checks.probes import single
from dpaudit.checks.probes.base import MembershipProbe, ProbeCall
from dpaudit.checks.probes.gauge import GaugeProbe
from dpaudit.checks.suites import Plan, Suite
from dpaudit.core.events import GaussianEvent
from dpaudit.estimators import apparent_noise, auc
from dpaudit.estimators.apparent_noise import ApparentNoise
from dpaudit.estimators.gauge import PRUNED, Reading
from dpaudit.execution.resume import Arrays, Runner
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import Claim
from dpaudit.verdicts.evidence import Evidence, nan_lowest
from dpaudit.verdicts.tests import AttackTest, GaugeTest, Test

_ASSUMPTIONS = [
    "Each probe is a crafted model and data set, passed through the unmodified function and judged "
    "on the returned model alone. Other models may take other paths through the code.",
    "Neighbouring data sets have the same size: an absent canary leaves a record with no gradient.",
    "One false-alarm level and one confidence cover all the probes. The lower bounds are those of "
    "the probe that failed, or else of the first that has membership scores.",
]
_NO_TRACE = "The canaries left no trace in the returned model, so the check had no power."
_EXCESS = (
    "The canaries moved the model much less than the claim implies, so the code appears to have "
    "far more noise than claimed. Fewer steps, smaller batches and strong weight decay look alike."
)
_GENERAL = 0.6  # A fault is a general one if the first probe has this much of the best separation.
_STRONG = 0.7  # A gauge with less of its designed shift leaves the other probes more to explain.


@dataclass(frozen=True)
class FunctionCheck:
    runner: Runner
    suite: Suite
    claim: Claim

    def evidence(self) -> Evidence:
        """Run the probes. Whether one runs, and how often, depends only on other probes' runs."""
        suite, claimed = self.suite, self.suite.claimed
        pilot, twin = self._pilots()
        seeded = observations.same_noise(pilot, twin)
        sampling = Sampling.of(pilot, suite.records)
        reading = self._read_gauge(suite.gauge(seeded))
        plan = suite.plan(seeded, bool(pilot["added"]), brief=self._is_strong(reading))
        first, *others = self._run(plan, "Probing")
        unclipped = suite.seems_unclipped(first.scores, first.member)

        event = claimed.event or (sampling.run_for(claimed) if sampling else None)
        noise = self._apparent_noise(reading, first, event)
        cause = suite.cause(unclipped, noise.value if noise else None, sampling)
        first = dataclasses.replace(first, design=suite.design(event, first.scores, first.member))
        tests = [*self._main_tests(reading, first, cause, unclipped), *others]
        if unclipped and not seeded and all(map(self._passes, tests)):
            tests += self._run(suite.follow_up(), "Probing the clipping")

        seeding = [observations.SEEDED] if seeded else []
        warnings = list(seeding)
        if sampling and (shuffling := sampling.shuffling(claimed.event)):
            warnings.append(shuffling)
        if noise and noise.value and claimed.event:
            warnings += noise.warnings(claimed.event.noise_multiplier)
        return Evidence(
            tests,
            "final-model",
            "add-remove",
            [
                *_ASSUMPTIONS,
                *(f"Probe {test.name!r}: {test.description}" for test in tests),
                *suite.assumptions,
            ],
            warnings=warnings,
            findings=[*seeding, *self._findings(tests, unclipped, float(pilot["seconds"]))],
            premises=sampling.premises(claimed.event) if sampling else [],
            powerless=self._powerless(seeded, reading, first),
            if_too_small=suite.remedy,
            if_too_weak=_EXCESS,
            noise=noise,
            upper=claimed.upper,
            estimates=metrics.of_apparent_noise(noise, event, claimed) if noise and event else {},
        )

    def _pilots(self) -> list[Arrays]:
        """Two runs on the same data, each the first of its process.

        A seed that is set on import repeats only between processes.
        """
        calls = [ProbeCall(self.suite.pilot, index, self.suite.records) for index in (0, 1)]
        if self.runner.executor.side_by_side:
            return self.runner.run(calls)
        first = self.runner.run(calls[:1])
        self.runner.executor.restart()
        return first + self.runner.run(calls[1:])

    def _read_gauge(self, probe: GaugeProbe | None) -> Reading | None:
        if probe is None:
            return None
        calls = [ProbeCall(probe, index, self.suite.records) for index in range(probe.gauge.runs)]
        runs = self.runner.run(calls, "Measuring the noise")
        return Reading.of(probe.gauge, [run["along"] for run in runs])

    def _is_strong(self, reading: Reading | None) -> bool:
        if reading is None:
            return False
        return reading.shift >= _STRONG * reading.gauge.shift(self.claim.schedule)

    def _run(self, plan: Plan, label: str) -> list[AttackTest]:
        calls = [ProbeCall(probe, i, self.suite.records) for probe, n in plan for i in range(n)]
        results = iter(self.runner.run(calls, label))
        return [
            test
            for probe, runs in plan
            for test in self._tests(probe, [next(results) for _ in range(runs)])
        ]

    def _tests(self, probe: MembershipProbe, runs: list[Arrays]) -> Iterator[AttackTest]:
        for view in probe.views:
            part = slice(view.part[0], None, view.part[1])
            scores = nan_lowest(np.array([run["scores"][view.row, part] for run in runs]))
            member = np.array([run["member"][part] for run in runs])
            if member.all() or not member.any():
                continue
            sample = probe.sample(scores, member, self.suite.claimed.event is not None)
            # One fault can fail several probes. The strongest tells most, but for a buffer's.
            strength = min(3, auc.separation(sample.ranking.auc))
            yield AttackTest(
                sample,
                scores,
                member,
                weight=view.weight,
                name=view.name,
                description=view.description,
                cause=_failure(view.name, view.cause),
                priority=math.inf if isinstance(probe, single.Buffers) else strength,
            )

    def _main_tests(
        self, reading: Reading | None, first: AttackTest, cause: str, unclipped: bool
    ) -> Iterator[Test]:
        """The gauge's test and the first probe's, which both stand for a general fault."""
        priority = 1e9 if unclipped else max(first.priority, first.priority / _GENERAL)
        if reading is not None:
            yield GaugeTest(
                reading,
                weight=GaugeProbe.weight,
                name=GaugeProbe.name,
                description=GaugeProbe.description,
                cause=_failure(GaugeProbe.name, cause),
                priority=priority,
            )
        yield dataclasses.replace(first, cause=_failure(first.name, cause), priority=priority)

    def _apparent_noise(
        self, reading: Reading | None, first: AttackTest, event: GaussianEvent | None
    ) -> ApparentNoise | None:
        if event is None:
            return None
        if reading is not None and not reading.is_pruned:
            return reading.apparent_noise(event)
        unit = self.suite.gain * event.unit_shift
        return apparent_noise.of_canaries(first.scores, first.member, unit)

    def _passes(self, test: Test) -> bool:
        return test.p_value(self.claim) > self.suite.claimed.false_alarm

    def _findings(self, tests: list[Test], unclipped: bool, seconds: float) -> list[str]:
        suite, scored = self.suite, [test for test in tests if isinstance(test, AttackTest)]
        found = observations.findings(
            self.runner.executor, suite.records, suite.rate_for_divisor, seconds
        )
        if broken := [test.name for test in scored if not np.isfinite(test.scores).all()]:
            found.append(
                f"Some weights were not finite after {', '.join(broken)}. Those runs were kept."
            )
        if unclipped and self._passes(tests[0]):
            found.append(diagnosis.UNCLIPPED)
        return found

    def _powerless(self, seeded: bool, reading: Reading | None, first: AttackTest) -> str | None:
        if seeded:
            return "Its runs all drew the same noise."
        if reading is not None and reading.is_pruned:
            return PRUNED if reading.moved else _NO_TRACE
        if reading is not None and reading.at_chance:
            return _EXCESS
        if reading is None and auc.mu_lower(first.sample.ranking, 0.001) == 0:
            return _NO_TRACE
        return apparent_noise.UNKNOWN_RATE if first.design == 0 else None


def _failure(probe: str, cause: str) -> str:
    return f"The probe {probe!r} failed. {cause}"
