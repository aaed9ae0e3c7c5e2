"""The gauge's weights under DP-SGD, simulated in NumPy, for checks that need thousands of runs.

Each ending turns the noisy sums [steps, runs, weights], in clip norms, into final weights.
"""

import math

import numpy as np


def noisy_sums(rng, gauge, event, runs, scale=None):
    """The sums along the signs, which are drawn too, and each step's canaries [steps, runs, 1]."""
    signs = rng.choice(np.float32([-1, 1]), (runs, gauge.weights))
    joined = rng.binomial(gauge.records, event.sample_rate, (event.steps, runs, 1))
    push = signs if scale is None else scale(signs * 1e4 / np.sqrt(gauge.weights))
    push = (push / np.linalg.norm(push, axis=1, keepdims=True)).astype(np.float32)
    sums = rng.standard_normal((event.steps, runs, gauge.weights), np.float32)
    sums *= event.noise_multiplier
    sums += joined.astype(np.float32) * push
    return signs, sums, joined


def sgd(sums, joined):
    return sums.sum(0)


def momentum(sums, joined):
    return np.tensordot(1 - 0.9 ** np.arange(len(sums), 0, -1), sums, 1)


def cosine(sums, joined):
    return np.tensordot(1 + np.cos(np.pi * np.arange(len(sums)) / len(sums)), sums, 1)


def adam(sums, joined):
    first, second, weights = np.zeros((3, *sums.shape[1:]), np.float32)
    for step, total in enumerate(sums, 1):
        first += 0.1 * (total - first)
        second += 0.001 * (total**2 - second)
        weights += first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
    return weights


def pruning(sums, joined):
    """The smallest 2% of the weights are set to zero."""
    weights = sums.sum(0)
    return weights * (np.abs(weights) > np.quantile(np.abs(weights), 0.02, axis=1, keepdims=True))


def knows_the_counts(sums, joined):
    """The best possible: each step is weighted by its number of canaries."""
    return (joined.astype(np.float32) * sums).sum(0)


def clamped(gradient):
    """A transform before the clipping, which rescales and clamps each coordinate."""
    return np.clip(3 * gradient, -1, 1)


ENDINGS = {
    "SGD": (sgd, None),
    "Momentum": (momentum, None),
    "Adam": (adam, None),
    "Cosine schedule": (cosine, None),
    "Pruning": (pruning, None),
    "Rescaling before the clipping": (sgd, clamped),
    "Knows each step's count": (knows_the_counts, None),
}


def movements(rng, gauge, event, runs, name="SGD"):
    """[runs, weights]: how far each weight moved along its own sign."""
    (ending, scale), found = ENDINGS[name], []
    at_once = max(1, 4_000_000 // (event.steps * gauge.weights))
    for start in range(0, runs, at_once):
        signs, sums, joined = noisy_sums(rng, gauge, event, min(at_once, runs - start), scale)
        found.append(ending(sums, joined) * signs)
    return np.concatenate(found)


def after_sgd(rng, gauge, event, runs):
    """The same law as `movements` under plain SGD, drawn without the steps."""
    uses = rng.binomial(gauge.records * event.steps, event.sample_rate, (runs, 1))
    deviation = event.noise_multiplier * np.sqrt(event.steps)
    return uses / np.sqrt(gauge.weights) + deviation * rng.standard_normal((runs, gauge.weights))


def many_canaries(kind, rng, runs, canaries):
    """Scores and memberships [runs, canaries]. Each canary alone has randomized response at e^1."""
    member = rng.random((runs, canaries)) < 0.5
    # One flip for a whole run makes its canaries as dependent as they can be.
    flips = rng.random((runs, 1 if "dependent" in kind else canaries)) < 1 / (1 + math.e)
    jitter = 0 if "ties" in kind else 0.5 * rng.random(member.shape)
    return (member ^ flips) + jitter, member


MANY_CANARIES = ("independent", "independent, ties", "dependent", "dependent, ties")
