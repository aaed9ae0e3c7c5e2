"""A recipe with its noise calibrated: its privacy event, its upper bounds and its claim."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from dpaudit import accountants
from dpaudit.accountants import certified
from dpaudit.accountants.allocation import monte_carlo
from dpaudit.core import plugins
from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.errors import AuditError
from dpaudit.core.events import AllocationEvent, Curvature, Event, MinSepEvent, UnknownEvent
from dpaudit.core.training import InsertionSchedule, ThreatModel
from dpaudit.mechanisms import Mechanism
from dpaudit.mechanisms.plugin import Plugin
from dpaudit.recipes.recipe import Recipe
from dpaudit.results.schema import CONDITIONS, ClaimSummary, Condition, Inspection, Upper
from dpaudit.tasks.settings import FROM_PYTHON, Supplied
from dpaudit.tasks.task import Task
from dpaudit.verdicts.claim import Claim
from dpaudit.verdicts.evidence import Premise

_ASKED_DELTAS = [*np.geomspace(1e-8, 0.01, 13).tolist(), *np.linspace(0.02, 0.98, 49).tolist()]
_LOOSE = 1.15
_CERTIFY = (
    "The Monte Carlo estimate is well under the upper bound. For a bound near it, which takes "
    "about a minute, set upper_bounds.certified_monte_carlo = true."
)


@dataclass(frozen=True)
class Experiment:
    """Everything about an audit that needs no training. It is the mechanism's `TaskInfo`."""

    recipe: Recipe
    task: Task

    @classmethod
    def of(cls, recipe: Recipe, supplied: Supplied, is_trial: bool = False) -> "Experiment":
        if (loss := recipe.task.loss) is not None and supplied.loss is None:
            if loss == FROM_PYTHON:
                raise AuditError("task.loss: it came from Python. Pass `loss=` again.")
            if not plugins.is_plugin(loss):
                raise AuditError(f"task.loss: should be file.py:function (got {loss!r}).")
            supplied = dataclasses.replace(supplied, loss=plugins.load(loss, "task.loss"))
        experiment = cls(recipe, Task(recipe.task, recipe.general.seed, supplied, is_trial))
        if (epsilon := recipe.mechanism.epsilon) is not None:
            calibrated = recipe.mechanism.with_noise(experiment._noise_for(epsilon))
            experiment = cls(dataclasses.replace(recipe, mechanism=calibrated), experiment.task)
        experiment.recipe.mechanism.event(experiment)
        return experiment

    def checked(self) -> "Experiment":
        """The experiment, if it can be trained as well as accounted for."""
        mechanism = self.recipe.mechanism
        if self.schedule.insertions(mechanism.steps) == 0:
            raise AuditError(
                f"adversary.period: it is longer than the {mechanism.steps} steps, so the canary "
                "would never be used."
            )
        return self

    @property
    def has_own_code(self) -> bool:
        """Whether the user's code or canaries take part. They can change under the same recipe."""
        names = self.recipe.task.model, self.recipe.adversary.name, self.recipe.mechanism.name
        supplied = self.task.supplied.loss is not None or hasattr(self.recipe.adversary, "path")
        return supplied or any(name == FROM_PYTHON or plugins.is_plugin(name) for name in names)

    @property
    def own_code(self) -> list[object]:
        """The user's files and objects that take part."""
        task, adversary, supplied = self.recipe.task, self.recipe.adversary, self.task.supplied
        names = task.model, task.loss, adversary.name, self.recipe.mechanism.name
        given = [name for name in names if name and plugins.is_plugin(name)]
        objects = supplied.model, supplied.loss, supplied.adversary, supplied.mechanism
        return [*given, getattr(adversary, "path", None), *objects]

    @property
    def records(self) -> int:
        return self.task.records

    @property
    def identical(self) -> bool:
        return self.task.synthetic

    @property
    def dimension(self) -> int:
        return self.task.dimension

    @property
    def schedule(self) -> InsertionSchedule:
        return self.recipe.adversary.schedule

    @property
    def threat_model(self) -> ThreatModel:
        return self.recipe.adversary.sees

    @property
    def canaries(self) -> int:
        return getattr(self.recipe.adversary, "canaries", None) or 1

    def curvature(self, radius: float, left_out: int = 1) -> Curvature | None:
        return self.task.curvature(radius, left_out)

    @property
    def stops(self) -> list[int]:
        """The training lengths at which the models are scored, ending with the full one."""
        steps, period = self.recipe.mechanism.steps, self.recipe.adversary.period
        count = 1 if isinstance(self.recipe.mechanism, Plugin) else self.recipe.adversary.stops
        spread = {math.ceil(steps * (i + 1) / count) for i in range(count)}
        return sorted(stop for stop in spread if stop >= min(period, steps))

    def upper(self, steps: int) -> Upper:
        """The upper bounds and heuristics for training that stops after `steps` steps."""
        mechanism = self.recipe.mechanism.stopped_after(steps)
        event = mechanism.event(self)
        if isinstance(event, UnknownEvent):
            return Upper()
        accounting = self.accounting(steps)
        busiest = mechanism.busiest_event(self)
        most_used = None if busiest is None else self._account(busiest).epsilon
        if self.recipe.adversary.pretraining and (
            self.task.synthetic or not len(self.task.split.public)
        ):
            most_used = math.inf  # The start was trained on the other records, without privacy.
        intervals, delta = {}, self.recipe.general.delta
        heuristics = self.recipe.adversary.heuristics(mechanism, self, delta)
        if (linear := mechanism.on_linear_loss(self)) is not None:
            heuristics["linear_final_model"] = linear.epsilon(delta)
        if isinstance(sums := event.releases, AllocationEvent) and 0 < accounting.epsilon < 100:
            middle, low, high = monte_carlo.estimate(sums, delta)
            heuristics["monte_carlo"], intervals["monte_carlo"] = middle, (low, high)
        upper = Upper.of(
            accounting,
            heuristics=heuristics,
            heuristic_intervals=intervals,
            epsilon_upper_most_used=most_used,
        )
        conditions: list[Condition] = ["public-statistics"] if self.task.is_standardised else []
        conditions += ["declared-event"] if isinstance(mechanism, Plugin) else []
        warnings = [*upper.warnings, *(CONDITIONS[name] for name in conditions)]
        is_loose = accounting.epsilon > _LOOSE * heuristics.get("monte_carlo", math.inf)
        warnings += [_CERTIFY] if is_loose and not self._effort(event) else []
        return Upper.like(upper, warnings=warnings, upper_conditions=conditions)

    def accounting(self, steps: int | None = None) -> accountants.Accounting:
        """What dpaudit's accountants say of the training as it really runs, or of its start."""
        mechanism = self.recipe.mechanism
        whole = mechanism.event(self)
        return self._account(mechanism.stopped_after(steps).event(self) if steps else whole, whole)

    def epsilon_of(self, mechanism: Mechanism) -> float | None:
        """The epsilon that `mechanism` claims by its user's accountant, or else by its event."""
        if (own := mechanism.own_epsilon(self, self.recipe.general.delta)) is not None:
            return own
        event = mechanism.event(self)
        return None if isinstance(event, UnknownEvent) else self._account(event).epsilon

    def curve_of(self, mechanism: Mechanism) -> TradeoffCurve | None:
        """The trade-off curve that it claims in the same way."""
        delta, event = self.recipe.general.delta, mechanism.event(self)
        if mechanism.own_epsilon(self, delta) is None:
            return None if isinstance(event, UnknownEvent) else self._account(event).curve
        deltas = [delta, *(larger for larger in _ASKED_DELTAS if larger > delta)]
        epsilons = np.array([mechanism.own_epsilon(self, one) for one in deltas], float)
        return TradeoffCurve.from_points(epsilons, np.array(deltas))

    def claim(self) -> Claim | None:
        """The claim under test: the recipe's [claim], or else the mechanism's own curve."""
        claimed, trained = self.recipe.claimed(), self.recipe.mechanism
        if not isinstance(claimed, Mechanism):
            try:
                ratio = trained.noise / self._noise_for(claimed) if claimed > 0 else 0.0
            except AuditError:  # No noise gives this epsilon, so there is none to take a share of.
                ratio = 1.0
            return Claim.of_epsilon(claimed, self.recipe.general.delta, ratio)
        stated = {claimed.noise_key: f"{claimed.noise:.6g}", **self.recipe.claim}
        settings = ", ".join(f"{key} = {value}" for key, value in stated.items())
        epsilon, curve = self.epsilon_of(claimed), self.curve_of(claimed)
        if epsilon is None or curve is None:
            if self.recipe.claim:
                raise AuditError(
                    f"claim: {claimed.name} has no accountant and no privacy event, so its "
                    "settings make no claim. Give claim.epsilon."
                )
            return None
        words = f"the privacy curve of {claimed.short_name} with {settings}"
        accounting = None
        if claimed.own_epsilon(self, self.recipe.general.delta) is None:
            accounting = self._account(claimed.event(self))
        else:
            words += ", by its own accountant"
        summary = ClaimSummary(kind="curve", epsilon=epsilon, description=words)
        ratio = trained.noise / claimed.noise if claimed.noise else math.inf
        return Claim(summary, curve, ratio, accounting=accounting)

    def premises(self) -> list[Premise]:
        """The settings in which a claimed curve differs from the training.

        They hold if the accountant of the training as it really runs supports the claimed epsilon.
        """
        claimed, trained = self.recipe.claimed(), self.recipe.mechanism
        if not isinstance(claimed, Mechanism):
            return []
        stated, real = (self.epsilon_of(one) or 0.0 for one in (claimed, trained))
        pairs = {
            key: (getattr(claimed, key), getattr(trained, key))
            for key in type(trained).model_fields
        }
        return [
            Premise(
                Inspection(
                    name=key, claimed=said, observed=done, holds=real <= stated * (1 + 1e-4)
                ),
                f"The claim's accountant assumes {key} = {said}, but the training has {done}, so "
                "its premise is false. A stronger attack or more models might refute the claim.",
            )
            for key, (said, done) in pairs.items()
            if said != done
        ]

    def _effort(self, event: Event) -> float:
        """That of `certified_monte_carlo`, which only b-min-sep has without asking."""
        asked = self.recipe.upper_bounds.certified_monte_carlo
        effort = isinstance(event.releases, MinSepEvent) if asked is None else asked
        return float(effort) if isinstance(event.releases, certified.Certifiable) else 0.0

    def _account(self, event: Event, whole: Event | None = None) -> accountants.Accounting:
        """`event` may be the start of the run `whole`, whose certificate then covers it too."""
        found = accountants.account(event, delta := self.recipe.general.delta)
        if isinstance(whole := (whole or event).releases, certified.Certifiable) and self._effort(
            whole
        ):
            return accountants.with_certificate(found, whole, delta, self._effort(whole))
        if self.recipe.upper_bounds.certified_monte_carlo:
            why = "it is for balls-in-bins and b-min-sep sampling"
            return dataclasses.replace(found, refusals=found.refusals | {certified.NAME: why})
        return found

    def _noise_for(self, epsilon: float) -> float:
        mechanism, delta, key = (
            self.recipe.mechanism,
            self.recipe.general.delta,
            "mechanism.epsilon",
        )

        def event_at(noise: float) -> Event:
            return mechanism.with_noise(noise).event(self)

        if not isinstance(mechanism, Plugin):
            if effort := self._effort(event_at(1.0)):
                return accountants.calibrate_certified(
                    lambda noise: event_at(noise).releases, epsilon, delta, effort, key
                )
            return accountants.calibrate(event_at, epsilon, delta, key)
        if self.epsilon_of(mechanism) is None:
            raise AuditError(
                f"{key}: {mechanism.name} has no accountant and no privacy event to calibrate "
                "its noise by. To claim an epsilon, set claim.epsilon."
            )
        return accountants.least(
            lambda noise: self.epsilon_of(mechanism.with_noise(noise)) or 0.0, epsilon, key
        )
