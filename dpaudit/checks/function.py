"""The check of a training function: run a suite of probes through it, and gather the evidence."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dpaudit.checks import diagnosis, observations
from dpaudit.checks.probes import gradients, single
from dpaudit.checks.probes.base import MembershipProbe, ProbeCall
from dpaudit.checks.suites import Plan, Suite
from dpaudit.estimators import auc
from dpaudit.execution.resume import Arrays, Runner
from dpaudit.verdicts.claim import Claim
from dpaudit.verdicts.evidence import Evidence, Test, nan_lowest

_ASSUMPTIONS = [
    "Each probe is a crafted model and data set, passed through the unmodified function and judged "
    "on the returned model alone. Other models may take other paths through the code.",
    "Neighbouring data sets have the same size: an absent canary leaves a record with no gradient.",
    "One false-alarm level and one confidence cover all the probes. The bounds and figures are "
    "those of the probe that failed, or else of the main one.",
]
_GENERAL = 0.6  # A fault is a general one if the main probe has this much of the best separation.


@dataclass(frozen=True)
class FunctionCheck:
    runner: Runner
    suite: Suite
    claim: Claim

    def evidence(self) -> Evidence:
        """Run the probes. Whether one runs depends only on other probes' runs."""
        suite, claimed = self.suite, self.suite.claimed
        pilot, twin = self._pilots()
        seeded = observations.same_noise(pilot, twin)
        sampling = observations.Sampling.of(pilot, suite.records)
        main, *others = self._run(suite.plan(seeded, bool(pilot["added"])), "Probing")
        unclipped = suite.seems_unclipped(main.scores, main.member)
        if unclipped and not seeded and all(map(self._passes, [main, *others])):
            others += self._run(suite.follow_up(), "Probing the clipping")
        apparent = self._apparent_noise(main, sampling)
        tests = [self._diagnosed(main, unclipped, apparent, sampling), *others]

        warnings = sampling.warnings(claimed.event) if sampling else []
        findings = observations.findings(
            self.runner.executor, suite.records, suite.rate_for_divisor, float(pilot["seconds"])
        )
        if broken := [test.name for test in tests if not np.isfinite(test.scores).all()]:
            findings.append(
                f"Some weights were not finite after {', '.join(broken)}. Those runs were kept."
            )
        if unclipped and self._passes(main):
            findings.append(diagnosis.UNCLIPPED)
        powerless = None
        if seeded:
            powerless = "Its runs all drew the same noise."
            warnings.insert(0, observations.SEEDED)
            findings.insert(0, observations.SEEDED)
        elif auc.mu_lower(main.sample.ranking, 0.001) == 0:
            powerless = (
                "The canaries left no trace in the returned model, so the attack had no power."
            )
        descriptions = [f"Probe {test.name!r}: {test.description}" for test in tests]
        return Evidence(
            tests,
            "final-model",
            "add-remove",
            [*_ASSUMPTIONS, *descriptions, *suite.assumptions],
            warnings=warnings,
            findings=findings,
            powerless=powerless,
            upper=claimed.upper,
            apparent_noise_multiplier=apparent,
        )

    def _passes(self, test: Test) -> bool:
        return test.p_value(self.claim) > self.suite.claimed.false_alarm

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

    def _run(self, plan: Plan, label: str) -> list[Test]:
        calls = [ProbeCall(probe, i, self.suite.records) for probe, n in plan for i in range(n)]
        results = iter(self.runner.run(calls, label))
        return [
            test
            for probe, runs in plan
            for test in self._tests(probe, [next(results) for _ in range(runs)])
        ]

    def _tests(self, probe: MembershipProbe, runs: list[Arrays]) -> Iterator[Test]:
        for reading in probe.readings:
            part = slice(reading.part[0], None, reading.part[1])
            scores = nan_lowest(np.array([run["scores"][reading.view, part] for run in runs]))
            member = np.array([run["member"][part] for run in runs])
            if member.all() or not member.any():
                continue
            sample = probe.sample(scores, member, self.suite.claimed.event is not None)
            # One fault can fail several probes. The strongest tells most, but for a buffer's.
            strength = min(3, auc.separation(sample.ranking.auc))
            yield Test(
                sample,
                scores,
                member,
                reading.weight,
                reading.name,
                reading.description,
                f"The probe {reading.name!r} failed. {reading.cause}",
                math.inf if isinstance(probe, single.Buffers) else strength,
            )

    def _diagnosed(
        self,
        main: Test,
        unclipped: bool,
        apparent: float | None,
        sampling: observations.Sampling | None,
    ) -> Test:
        """The main test, with the cause that its scores suggest, ranked as a general fault."""
        cause = main.cause
        if unclipped:
            cause = f"The probe {main.name!r} failed. {diagnosis.UNCLIPPED}"
        elif main.name == gradients.Noise.name:
            words = diagnosis.of_noise(
                apparent, self.suite.claimed.event, sampling, self.suite.records
            )
            cause = f"The probe {main.name!r} failed. {words}"
        priority = 1e9 if unclipped else max(main.priority, main.priority / _GENERAL)
        return dataclasses.replace(main, cause=cause, priority=priority)

    def _apparent_noise(self, main: Test, sampling: observations.Sampling | None) -> float | None:
        shift, event = self.suite.shift(main.scores, main.member), self.suite.claimed.event
        if event:
            return diagnosis.apparent_noise(shift, event.sample_rate, event.steps)
        if sampling and sampling.batches.mean() > 1:
            rate = sampling.batches.mean() / self.suite.records
            return diagnosis.apparent_noise(shift, rate, len(sampling.batches))
        return None
