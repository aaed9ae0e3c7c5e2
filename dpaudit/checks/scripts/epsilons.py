"""The epsilons that a user would publish, against bounds on that of the steps which really ran."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dpaudit.accountants import Accounting, schedules
from dpaudit.checks.scripts import log
from dpaudit.checks.scripts.noise import Noise
from dpaudit.checks.scripts.sampling import Batches
from dpaudit.core.events import Schedule
from dpaudit.core.rounding import down, up
from dpaudit.verdicts import premises
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Premise


@dataclass(frozen=True)
class Part:
    """The first `steps` steps of a training."""

    noise: Noise
    batches: Batches
    steps: int

    @property
    def noise_ratio(self) -> float:
        """The most that the real noise can be taken to exceed the accounted noise by."""
        low, high = self.noise.ratio_limits(self.batches.certainty)
        return high if low > 1 else 1.0

    def accounted(self) -> Iterator[log.Segment]:
        training = self.batches.training
        for step in training.steps[: self.steps]:
            yield step.noise_multiplier, training.rate_of(step), 1

    def at_most_private(self) -> Iterator[log.Segment]:
        """The Poisson steps, with the most noise and the least rate that they can be taken to have.

        Steps on one batch are one step with their noises averaged.
        """
        if not self.batches.is_poisson_but_for_repeats:
            return
        steps, by_batch = self.batches.training.steps, collections.defaultdict(list)
        for index, (noise, rate, _) in enumerate(self.accounted()):
            by_batch[steps[index].first if self.batches.repeats_batches else index].append(
                (noise, rate)
            )
        more, less = self.noise_ratio, self.batches.real_over_accounted_rate
        for group in by_batch.values():
            noises, rates = zip(*group, strict=True)
            yield more * max(noises) / math.sqrt(len(group)), less * min(rates), 1


@dataclass(frozen=True)
class Spending:
    """Steps that read the same records, after the `earlier` ones of a run that was resumed."""

    parts: Sequence[Part]
    earlier: Sequence[log.Segment]

    @property
    def schedule(self) -> Schedule:
        return schedules.merged([*self.earlier, *(s for p in self.parts for s in p.accounted())])

    @property
    def irregular(self) -> list[Part]:
        return [part for part in self.parts if part.batches.irregularity]

    def upper(self, delta: float) -> Accounting:
        """The bounds that hold for the batches that were seen, if the noise is as accounted."""
        if not self.irregular:
            return schedules.account(self.schedule, delta)
        mus = [event.unamplified_mu for event in schedules.merged(self.earlier)]
        mus += [part.batches.unamplified_mu for part in self.parts]
        return schedules.unamplified(math.hypot(*mus), delta)

    def lower(self, delta: float) -> float:
        """A lower bound for an observer of every step, on the worst data."""
        stretches = [*self.earlier, *(s for part in self.parts for s in part.at_most_private())]
        fixed = (p.batches.fixed_size_bound(p.steps, p.noise_ratio, delta) for p in self.irregular)
        return max([schedules.lower_bound(schedules.merged(stretches), delta), *fixed])


@dataclass(frozen=True)
class Figure:
    """An epsilon, and the steps that it is meant to cover."""

    name: str
    epsilon: float
    delta: float
    spending: Spending
    advice: str = ""
    """The likely fault, if it is refuted though the sampling is Poisson."""

    def premise(self) -> Premise:
        name, upper = (
            f"{self.name}, at delta {self.delta:g}",
            self.spending.upper(self.delta).epsilon,
        )
        if upper <= self.epsilon:
            return premises.held(name, self.epsilon, f"at most {up(upper)}")
        lower = self.spending.lower(self.delta)
        observed = f"{down(lower)} to {up(upper)}"
        if lower <= self.epsilon:
            return premises.held(name, self.epsilon, observed)
        cause = (
            f"{self.name} is {self.epsilon:.4g}, but on the worst data the steps that ran have an "
            f"epsilon of at least {down(lower)}."
        )
        holds = f"With the accounted noise, the epsilon that does hold is {up(upper)}."
        advice = self.advice
        for batches in (part.batches for part in self.spending.irregular[:1]):
            assert batches.irregularity is not None
            cause = (
                f"{batches.irregularity[1]}, but the accountant assumes Poisson sampling. {cause}"
            )
            advice = "That is the shuffling bound." if batches.fixed_size else ""
        cause = " ".join(filter(None, [cause, advice, holds]))
        return premises.failed(name, self.epsilon, observed, cause, proves_loss=True)


class Ledger:
    """What a run's engines spent. `parts` are its trainings' whole lengths, by engine."""

    def __init__(self, run: log.RunLog, parts: list[list[Part]], claimed: ClaimSettings) -> None:
        self.run, self.parts, self.claimed = run, parts, claimed
        groups = [[i for i in group if parts[i]] for group in run.sharing]
        self.groups = [group for group in groups if group]

    def spending(self, engines: Sequence[int], steps: float = math.inf) -> Spending:
        """That of the first `steps` steps of these engines.

        A later engine's loaded history is taken to repeat the steps of the ones before it.
        """
        parts = []
        for part in (part for index in engines for part in self.parts[index]):
            if steps > 0:
                parts.append(Part(part.noise, part.batches, int(min(steps, part.steps))))
            steps -= part.steps
        return Spending(parts, self.run.engines[engines[0]].earlier if engines else [])

    @property
    def costliest(self) -> list[int]:
        """The engines that together spend the most on one record."""
        return max(self.groups, key=self._epsilon, default=[])

    def _epsilon(self, engines: list[int]) -> float:
        return self.spending(engines).upper(self.claimed.delta).epsilon

    @property
    def is_unamplified(self) -> bool:
        """Whether the only figures are ones that hold without any amplification by sampling."""
        figures = [figure for i in range(len(self.parts)) for figure in self.of_engine(i)]
        figures += self.of_all()
        return self.claimed.event is None and all(
            figure.spending.upper(figure.delta).epsilon <= figure.epsilon for figure in figures
        )

    def of_engine(self, index: int) -> Iterator[Figure]:
        """An engine's own figures. They are moot if the user claims another noise."""
        engine, delta = self.run.engines[index], self.claimed.delta
        if self.claimed.noise_multiplier is not None or not self.parts[index]:
            return
        whole = self.spending([index])
        steps = sum(part.steps for part in whole.parts)
        covered = self.claimed.claim is not None or engine.target is not None
        if reported := engine.reported:
            advice = "The accountant underestimates epsilon, or did not see what ran."
            spending = self.spending([index], engine.reported_after)
            yield Figure("get_epsilon", reported.epsilon, reported.delta, spending, advice)
            covered |= engine.reported_after == steps
        if target := engine.target:
            advice = f"The script took {steps:,} steps: the noise was calibrated for less training."
            yield Figure("target_epsilon", target.epsilon, target.delta, whole, advice)
        if not covered and (accounted := schedules.merged([*engine.earlier, *engine.history])):
            epsilon = schedules.account(accounted, delta).epsilon
            advice = "The accountant's history is not what ran."
            yield Figure("The accounted epsilon", epsilon, delta, whole, advice)

    def of_all(self) -> Iterator[Figure]:
        """The figures for every engine that reads a record: the user's, or else their targets."""
        engines = self.costliest
        advice = f"{len(engines)} engines read the same records, so their epsilons compose."
        if claim := self.claimed.claim:
            name = "--epsilon" if self.claimed.epsilon is not None else "The claimed epsilon"
            epsilon, delta, spending = (
                claim.summary.epsilon,
                self.claimed.delta,
                self.spending(engines),
            )
            yield Figure(name, epsilon, delta, spending, advice if len(engines) > 1 else "")
            return
        targets = [self.run.engines[index].target for index in engines]
        if len(engines) > 1 and (target := targets[0]) and all(one == target for one in targets):
            advice += " If each target is for its own engine alone, give the total as --epsilon."
            name = "target_epsilon over all engines"
            yield Figure(name, target.epsilon, target.delta, self.spending(engines), advice)

    def steps(self, index: int) -> Premise:
        """Whether the engine's accountant saw every noised step."""
        noised = sum(part.steps for part in self.parts[index])
        accounted, cause = sum(steps for *_, steps in self.run.engines[index].history), None
        # An accountant that saw nothing may simply not be the one that the claim comes from.
        if noised > accounted and (accounted or self.claimed.claim is None):
            cause = f"The script takes {noised:,} steps, but its accountant saw {accounted:,}."
            if not accounted:
                cause += " If it is accounted for in another way, give that claim as --epsilon."
        return premises.inspected("steps", accounted, noised, cause, proves_loss=accounted > 0)

    def findings(self) -> Iterator[str]:
        if len(engines := self.costliest) > 1 and self.claimed.claim is None:
            alone = max(self._epsilon([index]) for index in engines)
            yield (
                f"{len(engines)} privacy engines read the same records. Each accounts only for its "
                f"own steps, with an epsilon of at most {up(alone)}. Their composed epsilon is "
                f"{up(self._epsilon(engines))}, and that is the one to publish."
            )
