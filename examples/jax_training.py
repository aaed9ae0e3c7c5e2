"""DP-SGD with jax-privacy and Optax. Run it to train on the digits, or check the same `train`:

    dpaudit check examples/jax_training.py:adapter --arrays --records 1000 \
        --noise-multiplier 0.8 --sample-rate 0.01 --steps 100
"""

import functools

import jax
import jax_privacy
import numpy as np
import optax
from jax_privacy import batch_selection, noise_addition

NOISE, RATE, STEPS, CLIP = 0.8, 0.01, 100, 1.0
OPTIMIZER = optax.adam(0.05)


def privatizer(key):
    return noise_addition.gaussian_privatizer(stddev=NOISE * CLIP, prng_key=key)


def clipped_sum(loss):
    return jax_privacy.clipped_grad(loss, l2_clip_norm=CLIP, keep_batch_dim=False)


@functools.partial(jax.jit, static_argnums=0)
def step(loss, state, batch, is_padding):
    parameters, noise_state, optimizer_state = state
    total = clipped_sum(loss)(parameters, batch, is_padding_example=is_padding)
    noised, noise_state = privatizer(noise_state[0]).update(total, noise_state)
    updates, optimizer_state = OPTIMIZER.update(noised, optimizer_state)
    return optax.apply_updates(parameters, updates), noise_state, optimizer_state


def train(loss, parameters, data, seed):
    """`loss(parameters, record)` is one record's. `data` is a tree of arrays of records."""
    rng, records = np.random.default_rng(seed), len(jax.tree.leaves(data)[0])
    noise_state = privatizer(jax.random.key(rng.integers(2**31))).init(parameters)
    state = parameters, noise_state, OPTIMIZER.init(parameters)
    for rows in batch_selection.CyclicPoissonSampling(RATE, STEPS).batch_iterator(records, rng):
        # Padding keeps the shapes few, and an empty batch still gets its noise.
        rows = batch_selection.pad_to_multiple_of(np.append(rows, -1), 32)
        state = step(loss, state, jax.tree.map(lambda x, rows=rows: x[rows], data), rows < 0)
    return state[0]


# All that the check needs: the loss under which a record is its own gradient, and a seed.


def linear_loss(parameters, record):
    return sum((parameters[name] * record[name]).sum() for name in parameters)


def adapter(parameters, records):
    seed = np.random.randint(2**31)  # noqa: NPY002 (dpaudit seeds it, so a check can resume.)
    return train(linear_loss, parameters, records, seed)


if __name__ == "__main__":
    from sklearn.datasets import load_digits

    def cross_entropy(weights, record):
        return optax.softmax_cross_entropy_with_integer_labels(record[0] @ weights, record[1])

    images, labels = load_digits(return_X_y=True)
    weights = train(cross_entropy, np.zeros((64, 10), np.float32), (images / 16, labels), None)
    print(f"Training accuracy {((images @ weights).argmax(1) == labels).mean():.1%}")
