"""A mechanism of your own: DP-SGD that takes its gradients where its momentum will carry it."""

from dpaudit.extend import Mechanism


class LookAhead(Mechanism):
    # Settings, and so keys of a recipe. `steps`, `clip`, the noise and the sampling are inherited.
    learning_rate: float = 0.3
    momentum: float = 0.5

    def update(self, step):
        """One step for many models at once. Each tensor is [models, parameters]."""
        velocity = self.momentum * step.state.get("velocity", 0)
        total = step.clipped_sum(self.clip, at=step.parameters + velocity)
        total += step.noise(self.noise_multiplier * self.clip)
        velocity = velocity - self.learning_rate * total / step.batch_size
        step.state["velocity"] = velocity
        return step.parameters + velocity

    def privacy_event(self, task):
        """The data enter only through one clipped, noisy sum in each step.

        With an analysis of your own, write `accountant(self, task, delta)` in place of this.
        """
        return self.gaussian_steps(task)
