"""The gauge's weights under DP-SGD, simulated in NumPy, for checks that need thousands of runs."""

import dataclasses
import math

import numpy as np

from dpaudit.gauge.reading import Reading
from dpaudit.gauge.tally import Tally


@dataclasses.dataclass(frozen=True)
class Training:
    adam: bool = False
    momentum: float = 0.0
    decay: float = 0.0
    """The share of the weights that a step of the full size takes off."""
    schedule: str = "constant"
    masks: bool = False
    """Whether only the smaller half of the weights trains, which then has the whole clip norm."""
    local_steps: bool = False
    """Whether the gauge also sees a step with no noise, which is undone, in each round."""

    def rate(self, progress):
        rates = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return rates.get(self.schedule, 1.0)

    def run(self, rng, gauge, event):
        """The signs, the final weights, and the gauge's tally of them."""
        signs = rng.choice(np.float32([-1, 1]), gauge.weights)
        weights, first, second = np.zeros((3, gauge.weights), np.float32)
        tally, mask = Tally(signs), np.ones(gauge.weights, np.float32)
        for step, joined in enumerate(rng.binomial(gauge.records, event.sample_rate, event.steps)):
            tally.observe(weights)
            if self.local_steps and joined:
                tally.observe(weights + signs)
            if self.masks:
                mask = (abs(weights) <= np.median(abs(weights))).astype(np.float32)
            noise = event.noise_multiplier * rng.standard_normal(gauge.weights, np.float32)
            total = mask * (int(joined) / math.sqrt(mask.sum()) * signs + noise)
            move = first = (0.9 if self.adam else self.momentum) * first + total
            if self.adam:
                second = 0.999 * second + 0.001 * total**2
                move = first / np.sqrt(second / (1 - 0.999 ** (step + 1)) + 1e-12)
                move *= 0.1 / (1 - 0.9 ** (step + 1))
            weights = weights + self.rate(step / event.steps) * (move - self.decay * weights)
        tally.observe(weights)
        return signs, weights, tally

    def reading(self, rng, gauge, event):
        signs, weights, tally = self.run(rng, gauge, event)
        rows = [weights, *[*tally.sums] * tally.covers(event.steps)]
        return Reading.of(gauge, [rows * signs])


TRAININGS = {
    "SGD": Training(),
    "Adam": Training(adam=True),
    "Masking": Training(masks=True),
    "Local steps": Training(local_steps=True),
    "SGD, linear decay": Training(schedule="linear"),
    "SGD, cosine decay": Training(schedule="cosine"),
    "Momentum, weight decay": Training(momentum=0.9, decay=0.02),
    "AdamW, linear decay": Training(adam=True, decay=0.02, schedule="linear"),
    "AdamW, cosine decay": Training(adam=True, decay=0.02, schedule="cosine"),
}


def after_sgd(rng, gauge, event):
    """Each run's movements along the signs under plain SGD, drawn without the steps."""
    uses = rng.binomial(gauge.records * event.steps, event.sample_rate, (gauge.runs, 1))
    noise = rng.standard_normal((gauge.runs, gauge.weights))
    return uses / np.sqrt(gauge.weights) + event.noise_multiplier * np.sqrt(event.steps) * noise


def many_canaries(kind, rng, runs, canaries):
    """Scores and memberships [runs, canaries]. Each canary alone has randomized response at e^1."""
    member = rng.random((runs, canaries)) < 0.5
    # One flip for a whole run makes its canaries as dependent as they can be.
    flips = rng.random((runs, 1 if "dependent" in kind else canaries)) < 1 / (1 + math.e)
    jitter = 0 if "ties" in kind else 0.5 * rng.random(member.shape)
    return (member ^ flips) + jitter, member


MANY_CANARIES = ("independent", "independent, ties", "dependent", "dependent, ties")
