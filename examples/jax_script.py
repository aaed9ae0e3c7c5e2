"""Banded matrix factorisation with jax-privacy, under `jit`. Check it unchanged:

dpaudit check examples/jax_script.py --epsilon 5.41

With `-- --noise 0.64`, the noise is 80% of what that epsilon needs, and the verdict is `violated`.
"""

import argparse
import secrets

import jax
import jax_privacy
import numpy as np
import optax
from jax_privacy import batch_selection, noise_addition
from jax_privacy.matrix_factorization import toeplitz
from sklearn.datasets import load_digits

BANDS, RATE, STEPS, CLIP = 4, 0.2, 16, 1.0
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--noise", type=float, default=0.8)
noise = parser.parse_args().noise

strategy = toeplitz.optimal_max_error_strategy_coefs(BANDS)
strategy /= np.linalg.norm(strategy)  # One record then moves the whole run by one clip norm.
privatizer = noise_addition.matrix_factorization_privatizer(
    toeplitz.inverse_as_streaming_matrix(strategy),
    stddev=noise * CLIP,
    prng_key=jax.random.key(secrets.randbits(31)),
)
optimizer = optax.chain(privatizer, optax.sgd(0.02))


def loss(weights, image, digit):
    return optax.softmax_cross_entropy_with_integer_labels(image @ weights, digit)


@jax.jit
def step(weights, state, images, digits, is_padding):
    clipped_sum = jax_privacy.clipped_grad(
        loss, l2_clip_norm=CLIP, batch_argnums=(1, 2), keep_batch_dim=False
    )
    total = clipped_sum(weights, images, digits, is_padding_example=is_padding)
    updates, state = optimizer.update(total, state)
    return optax.apply_updates(weights, updates), state


x, y = load_digits(return_X_y=True)
x, weights = x / 16, jax.numpy.zeros((64, 10))
state = optimizer.init(weights)
# The records are split into one part for each band, and the steps sample the parts in turn.
sampler = batch_selection.CyclicPoissonSampling(RATE, STEPS, cycle_length=BANDS)
for rows in sampler.batch_iterator(len(x)):
    rows = batch_selection.pad_to_multiple_of(rows, 160)
    weights, state = step(weights, state, x[rows], y[rows], rows < 0)
np.save("weights.npy", weights)
