"""The watch on a privacy engine: what its accountant holds, and the epsilons that it is given."""

from collections.abc import Callable
from typing import Any

from dpaudit.canaries import interception
from dpaudit.checks.scripts import log
from dpaudit.checks.trainers.script.training import WatchedTraining


def _segments(history: Any) -> list[log.Segment]:
    return [(float(noise), min(1.0, float(rate)), int(steps)) for noise, rate, steps in history]


class WatchedEngine:
    def __init__(self, engine: Any) -> None:
        self.engine, self.accountant = engine, engine.accountant
        self.trainings: list[WatchedTraining] = []
        self.target: log.Published | None = None
        self.reported: log.Published | None = None
        self.reported_after = 0
        self.earlier = self._history()
        """Steps from before this run, as when it resumes."""
        for name, ours in (("step", self._step), ("get_epsilon", self._get_epsilon)):
            interception.around_method(self.accountant, name, ours)

    def _history(self) -> list[log.Segment]:
        return _segments(getattr(self.engine.accountant, "history", []))

    def first_step_begins(self) -> None:
        self.earlier = self._history()

    def _step(self, call: Callable[..., Any], **values: Any) -> Any:
        """Tell the latest noised step that has no rate yet what the accountant was told."""
        waiting = [
            t.steps[-1] for t in self.trainings if t.steps and t.steps[-1].sample_rate is None
        ]
        if waiting:
            waiting[-1].sample_rate = min(1.0, float(values["sample_rate"]))
        return call(**values)

    def _get_epsilon(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        epsilon, delta = call(*args, **kwargs), kwargs.get("delta", next(iter(args), None))
        if delta is not None and 0 < delta < 1:
            self.reported = log.Published(epsilon=float(epsilon), delta=delta)
            self.reported_after = sum(len(training.steps) for training in self.trainings)
        return epsilon

    def summary(self) -> log.Engine:
        skipped, history = sum(steps for *_, steps in self.earlier), []
        for noise, rate, steps in self._history():
            if steps > skipped:
                history.append((noise, rate, steps - skipped))
            skipped = max(0, skipped - steps)
        return log.Engine(
            history=history,
            earlier=self.earlier,
            target=self.target,
            reported=self.reported,
            reported_after=self.reported_after,
        )
