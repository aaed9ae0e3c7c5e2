"""Running probes through the user's code, and making tests of their runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dpaudit.blackbox.crafted.probes.base import MembershipProbe, Probe, ProbeCall, Setting
from dpaudit.blackbox.crafted.probes.gauge import GaugeProbe
from dpaudit.blackbox.game import Game, interim_analyses
from dpaudit.estimators import auc
from dpaudit.execution.resume import Arrays
from dpaudit.gauge.reading import Reading
from dpaudit.gauge.steps import StepSizes
from dpaudit.gauge.test import GaugeTest
from dpaudit.verdicts.evidence import nan_lowest
from dpaudit.verdicts.tests import AttackTest


def failure(probe: str, cause: str) -> str:
    return f"The probe {probe!r} failed. {cause}"


@dataclass(frozen=True)
class Prober(Game):
    setting: Setting
    sizes: StepSizes
    refused: list[str] = field(default_factory=list)
    """The optional probes on which the code failed."""

    def _calls(self, plan: Sequence[tuple[Probe, int]], first: int = 0) -> list[ProbeCall]:
        return [ProbeCall(probe, first + i, self.setting) for probe, n in plan for i in range(n)]

    def require(
        self, plan: Sequence[tuple[Probe, int]], label: str = "", first: int = 0
    ) -> list[list[Arrays]]:
        """Each probe's runs, which are numbered from `first`."""
        results = iter(self.runner.run(self._calls(plan, first), label))
        return [[next(results) for _ in range(runs)] for _, runs in plan]

    def attempt(self, plan: Sequence[tuple[Probe, int]]) -> list[list[Arrays]]:
        """Each probe's runs, or none if the code cannot take its model or its data.

        Code on plain arrays has nothing to refuse, so its failures are errors.
        """
        if self.setting.dense:
            return self.require(plan)
        results = iter(self.runner.executor.attempt(self._calls(plan)))
        found = [[next(results) for _ in range(runs)] for _, runs in plan]
        self.refused.extend(
            p.name for (p, _), runs in zip(plan, found, strict=True) if None in runs
        )
        return [[] if None in runs else runs for runs in found]

    def gauges(self, probes: Sequence[GaugeProbe]) -> dict[GaugeProbe, GaugeTest]:
        found = self.require([(probe, probe.gauge.runs) for probe in probes], "Measuring the noise")
        return {one: self._gauge_test(one, runs) for one, runs in zip(probes, found, strict=True)}

    def _gauge_test(self, probe: GaugeProbe, runs: list[Arrays]) -> GaugeTest:
        """A gauge that may take more runs has two analyses, each with half its weight."""

        def analysis() -> GaugeTest:
            gauge, along = replace(probe.gauge, runs=len(runs)), [run["along"] for run in runs]
            return GaugeTest(
                Reading.of(gauge, along, self.sizes.evenness),
                probe.most_runs,
                weight=probe.weight / (2 if probe.most_runs else 1),
                name=probe.name,
                description=probe.description,
            )

        test = analysis()
        is_near = probe.gauge.p_value(test.reading.winnings, self.claim.schedule) < 0.3
        if probe.most_runs and self.passes(test) and is_near:
            more = [(probe, probe.most_runs - len(runs))]
            runs = runs + self.require(more, "Measuring it again", len(runs))[0]
            return analysis()
        return test

    def tests(self, plan: Sequence[tuple[MembershipProbe, int]], label: str) -> list[AttackTest]:
        found = zip(plan, self.require(plan, label), strict=True)
        return [test for (probe, _), runs in found for test in self._tests(probe, runs)]

    def follow_up(self, probe: MembershipProbe, most: int, first: int = 0) -> list[AttackTest]:
        """A group-sequential test, which stops once it rejects, or `most` runs surely would not."""
        runs: list[Arrays] = []

        def analyse(count: int, weight: float) -> list[AttackTest]:
            label = f"Following up with {probe.name!r}"
            runs.extend(self.require([(probe, count - len(runs))], label, first + len(runs))[0])
            return list(self._tests(probe, runs, weight))

        return self.until_decided(
            interim_analyses(most), analyse, lambda test: self._is_futile(test, most)
        )

    def _is_futile(self, test: AttackTest, most: int) -> bool:
        """Whether the scores are far less separated than `most` runs need in order to reject."""
        hoped = auc.measured(test.sample.ranking) + 2 * 2 / np.sqrt(test.runs)
        return bool(hoped < self.claim.separation() + 3 * 2 / np.sqrt(most))

    def _tests(
        self, probe: MembershipProbe, runs: list[Arrays], weight: float = 1.0
    ) -> Iterator[AttackTest]:
        for view in probe.views:
            part = slice(view.part[0], None, view.part[1])
            scores = nan_lowest(np.array([run["scores"][view.row, part] for run in runs]))
            member = np.array([run["member"][part] for run in runs])
            if member.all() or not member.any():
                continue
            sample = probe.sample(scores, member, self.claimed.event is not None)
            yield AttackTest(
                sample,
                scores,
                member,
                weight=view.weight * weight,
                name=view.name,
                description=view.description,
                cause=failure(view.name, view.cause),
            )
