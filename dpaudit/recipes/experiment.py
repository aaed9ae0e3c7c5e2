"""A recipe with its noise calibrated: its privacy event, its upper bounds and its claim."""

import dataclasses
import math
from dataclasses import dataclass

from dpaudit import accountants
from dpaudit.accountants.allocation import monte_carlo
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError
from dpaudit.core.events import AllocationEvent, Curvature, Event
from dpaudit.core.training import Schedule, ThreatModel
from dpaudit.mechanisms import Mechanism
from dpaudit.recipes.recipe import Recipe
from dpaudit.results.schema import STANDARDISED, Inspection, Upper
from dpaudit.tasks.settings import FROM_PYTHON, Supplied
from dpaudit.tasks.task import Task
from dpaudit.verdicts.claim import Claim
from dpaudit.verdicts.evidence import Premise

_STOPS = 8


@dataclass(frozen=True)
class Experiment:
    """Everything about an audit that needs no training. It is the mechanism's `TaskInfo`."""

    recipe: Recipe
    task: Task

    @classmethod
    def of(cls, recipe: Recipe, supplied: Supplied) -> "Experiment":
        experiment = cls(recipe, Task(recipe.task, recipe.general.seed, supplied))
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
        """Whether the user's code takes part, which can change while the recipe stays the same."""
        names = self.recipe.task.model, self.recipe.adversary.name
        supplied = self.task.supplied.loss is not None
        return supplied or any(name == FROM_PYTHON or plugins.is_plugin(name) for name in names)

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
    def schedule(self) -> Schedule:
        return self.recipe.adversary.schedule

    @property
    def threat_model(self) -> ThreatModel:
        return self.recipe.adversary.threat_model

    def curvature(self, radius: float) -> Curvature | None:
        return self.task.curvature(radius)

    @property
    def stops(self) -> list[int]:
        """The training lengths at which the models are scored, ending with the full one."""
        steps, period = self.recipe.mechanism.steps, self.recipe.adversary.period
        spread = {math.ceil(steps * (i + 1) / _STOPS) for i in range(_STOPS)}
        return sorted(stop for stop in spread if stop >= min(period, steps))

    def upper(self, steps: int) -> Upper:
        """The upper bounds and heuristics for training that stops after `steps` steps."""
        mechanism = self.recipe.mechanism.stopped_after(steps)
        event = mechanism.event(self)
        accounting = self._account(event)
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
        if isinstance(event, AllocationEvent) and 0 < accounting.epsilon < 100:
            middle, low, high = monte_carlo.estimate(event, delta)
            heuristics["monte_carlo"], intervals["monte_carlo"] = middle, (low, high)
        upper = Upper.of(
            accounting,
            heuristics=heuristics,
            heuristic_intervals=intervals,
            epsilon_upper_most_used=most_used,
        )
        premise = [STANDARDISED] if self.task.is_standardised else []
        return Upper.like(upper, warnings=[*upper.warnings, *premise])

    def claim(self) -> Claim:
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
        return Claim.of_curve(
            self._account(claimed.event(self)),
            f"the privacy curve of {claimed.name} with {settings}",
            trained.noise / claimed.noise if claimed.noise else math.inf,
        )

    def premises(self) -> list[Premise]:
        """The settings in which a claimed curve differs from the training.

        They hold if the accountant of the training as it really runs supports the claimed epsilon.
        """
        claimed, trained = self.recipe.claimed(), self.recipe.mechanism
        if not isinstance(claimed, Mechanism):
            return []
        stated, real = (self._account(one.event(self)).epsilon for one in (claimed, trained))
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

    def _account(self, event: Event) -> accountants.Accounting:
        return accountants.account(event, self.recipe.general.delta)

    def _noise_for(self, epsilon: float) -> float:
        return accountants.calibrate(
            lambda noise: self.recipe.mechanism.with_noise(noise).event(self),
            epsilon,
            self.recipe.general.delta,
            "mechanism.epsilon",
        )
