"""The check of a function `train(model, dataset) -> model`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.checks import diagnosis, observations, probes
from dpaudit.checks.calls import Call, Runner
from dpaudit.estimators import auc
from dpaudit.estimators.samples import IndependentCoordinates, Sample, sample_of
from dpaudit.game import verdict
from dpaudit.game.evidence import Evidence
from dpaudit.game.result import Outcome, ProbeRecord
from dpaudit.game.stated import ClaimSettings

_ASSUMPTIONS = [
    "Each probe is a crafted model and data set, passed through the unmodified function and judged "
    "on the returned model alone. Other models may take other paths through the code.",
    "Neighbouring data sets have the same size: an absent canary leaves a record with no gradient.",
    "One false-alarm level and one confidence cover all the probes. The bounds and figures are "
    "those of the probe that failed, or else of the main one.",
]
_AS_DP_SGD = (
    'The claim tested is "this code is DP-SGD with these parameters", under which canaries on '
    "separate weights are independent. The lower bounds do not assume it."
)


@dataclass(frozen=True, eq=False)
class Tested:
    test: probes.Test
    scores: np.ndarray
    """[runs, canaries]"""
    member: np.ndarray
    sample: Sample
    p_value: float


@dataclass(frozen=True)
class FunctionCheck:
    runner: Runner
    stated: ClaimSettings
    claim: verdict.Claim
    records: int
    runs: int
    zeroth_order: bool

    def conduct(self, **context: Any) -> Evidence:
        pilot, twin = self._pilots()
        seeded = observations.same_noise(pilot, twin)
        sampling = observations.Sampling.of(pilot, self.records)
        tested = self._probe(seeded, bool(pilot["added"]))
        main, event = tested[0], self.stated.event
        failed = [one for one in tested if one.p_value <= self.stated.false_alarm]
        shown = self._most_telling(failed, main) if failed else main
        outcome = verdict.judge(
            shown.sample,
            self.stated,
            self.claim,
            self.stated.upper,
            shown.test.weight,
            adjacency="add-remove",
            threat_model="final-model",
            assumptions=self._assumptions(tested),
            warnings=[observations.SEEDED] * seeded
            + (sampling.warnings(event) if sampling else []),
            findings=self._findings(tested, seeded, float(pilot["seconds"])),
            apparent_noise_multiplier=(apparent := self._apparent(main, sampling)),
            probes=[
                ProbeRecord(
                    name=t.test.name,
                    description=t.test.description,
                    runs=len(t.scores),
                    auc=t.sample.ranking.auc,
                    p_value=t.p_value,
                    failed=t in failed,
                )
                for t in tested
            ],
            **context,
        )
        changes: dict[str, Any] = {"p_value": min(one.p_value for one in tested)}
        if failed:
            cause = shown.test.cause
            if shown.test.name == "noise":
                cause = (
                    diagnosis.UNCLIPPED
                    if self._unclipped(main)
                    else diagnosis.of_noise(apparent, event, sampling, self.records)
                )
            changes["cause"] = f"The probe {shown.test.name!r} failed. {cause}"
        elif seeded:
            changes |= {"verdict": "inconclusive", "cause": "Its runs all drew the same noise."}
        elif auc.mu_lower(main.sample.ranking, 0.001) == 0:
            cause = "The canaries left no trace in the returned model, so the attack had no power."
            changes |= {"verdict": "inconclusive", "cause": cause}
        curve = shown.sample.tested(self.claim.curve)
        return Evidence.of(Outcome.like(outcome, **changes), shown.scores, shown.member, curve)

    def _pilots(self) -> list[dict[str, np.ndarray]]:
        """Two runs on the same data, each the first of its process, as a seed set on import
        repeats only between processes."""
        calls = [Call("blank" if self.zeroth_order else "pilot", i, self.records) for i in (0, 1)]
        if not self.runner.sandbox.side_by_side:
            first = self.runner(calls[:1])
            self.runner.sandbox.restart()
            return first + self.runner(calls[1:])
        return self.runner(calls)

    @property
    def _copies(self) -> int:
        """Zeroth-order canaries share one scalar, so many would drown each other. Copies of one
        add up, and about two deviations of separation is where the test is sharpest."""
        if self.stated.event is None:
            return 1
        mu = auc.separation(self.claim.curve.auc)
        return max(1, min(round(2 / max(mu, 1e-3)), 64, self.records))

    def _probe(self, seeded: bool, has_buffers: bool) -> list[Tested]:
        """Whether a probe runs depends only on other probes' runs, and its share is kept for it."""
        suite = probes.ZEROTH_ORDER if self.zeroth_order else probes.FIRST_ORDER
        few = 1 if seeded else math.ceil(self.runs / 8)
        plan = {"noise": 1 if seeded else self.runs, "spread": few, "tensors": few, "biases": few}
        if self.zeroth_order:
            plan = {"slope": 2 if seeded else max(2, self.runs)}
        if has_buffers and not seeded:
            plan["buffers"] = max(
                2, self.runs * (1 if self.zeroth_order else 2 if self.stated.event else 8)
            )
        tested = self._run(plan, suite, "Probing")
        passed = all(one.p_value > self.stated.false_alarm for one in tested)
        if passed and not seeded and self._unclipped(tested[0]):
            tested += self._run({"opposed": 28 * self.runs}, suite, "Probing the clipping")
        return tested

    def _unclipped(self, main: Tested) -> bool:
        return not self.zeroth_order and diagnosis.size_matters(main.scores, main.member)

    def _run(self, plan: dict[str, int], suite: list[probes.Test], label: str) -> list[Tested]:
        copies = {probe: self._copies if probe == "slope" else 1 for probe in plan}
        calls = [
            Call(p, i, self.records, copies[p]) for p, runs in plan.items() for i in range(runs)
        ]
        results, tested = self.runner(calls, label), []
        for test in (test for test in suite if test.probe in plan):
            runs = [
                result
                for call, result in zip(calls, results, strict=True)
                if call.probe == test.probe
            ]
            part = slice(test.part[0], None, test.part[1])
            scores = np.array([run["scores"][test.view, part] for run in runs])
            scores[np.isnan(scores)] = -np.inf  # Kept: dropping a run could depend on its canaries.
            member = np.array([run["member"][part] for run in runs])
            if member.all() or not member.any():
                continue
            if self.stated.event and test.probe not in probes.ONE_PER_RUN:
                sample: Sample = IndependentCoordinates(scores, member)
            else:
                sample = sample_of(scores, member, copies[test.probe])
            p_value = sample.p_value(sample.tested(self.claim.curve)) / test.weight
            tested.append(Tested(test, scores, member, sample, min(1.0, p_value)))
        return tested

    def _most_telling(self, failed: list[Tested], main: Tested) -> Tested:
        """One fault can fail several probes. It is a general one if none far outdoes the main."""

        def strength(one: Tested) -> float:
            return (
                math.inf
                if one.test.name == "buffers"
                else min(3, auc.separation(one.sample.ranking.auc))
            )

        best = max(failed, key=strength)
        general = strength(main) > 0.6 * strength(best) or self._unclipped(main)
        return main if main in failed and general and best.test.name != "buffers" else best

    def _apparent(self, main: Tested, sampling: observations.Sampling | None) -> float | None:
        shift, event = diagnosis.separation(main.scores, main.member), self.stated.event
        if self.zeroth_order:  # Gaussian directions pass on sqrt(2 / pi) of a steep canary's push.
            shift /= self._copies * math.sqrt(2 / math.pi)
        if event:
            return diagnosis.apparent_noise(shift, event.sample_rate, event.steps)
        if sampling and sampling.batches.mean() > 1:
            rate = sampling.batches.mean() / self.records
            return diagnosis.apparent_noise(shift, rate, len(sampling.batches))
        return None

    def _findings(self, tested: list[Tested], seeded: bool, seconds: float) -> list[str]:
        rate = None if self.zeroth_order else self.stated.sample_rate or 0.1
        found = observations.findings(self.runner.sandbox, self.records, rate, seconds)
        if broken := sorted(
            {one.test.probe for one in tested if not np.isfinite(one.scores).all()}
        ):
            found.append(
                f"Some weights were not finite after {', '.join(broken)}. Those runs were kept."
            )
        if self._unclipped(tested[0]) and tested[0].p_value > self.stated.false_alarm:
            found.append(diagnosis.UNCLIPPED)
        return [observations.SEEDED] * seeded + found

    def _assumptions(self, tested: list[Tested]) -> list[str]:
        words = [*_ASSUMPTIONS, *(f"Probe {t.test.name!r}: {t.test.description}" for t in tested)]
        if self.zeroth_order and self._copies > 1:
            words.append(
                f"Members have {self._copies} copies of the canary. The claim is widened to that "
                "group by group privacy, and the bounds are for one record."
            )
        return words + [_AS_DP_SGD] * (self.stated.event is not None and not self.zeroth_order)
