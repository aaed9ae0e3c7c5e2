"""DP-SGD in JAX, and switches for correct forms and for faults: `in_jax.py SWITCH...`.

With none, it is correct, with noise 0.8, rate 0.05 and 14 steps.
"""

import os

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import functools
import pickle
import secrets
import sys

import jax
import jax_privacy
import numpy as np
import optax
from jax import numpy as jnp
from jax.sharding import PartitionSpec
from jax_privacy import batch_selection, noise_addition
from jax_privacy.matrix_factorization import toeplitz

SWITCHES = dict(word.partition("=")[::2] for word in sys.argv[1:])
RECORDS, STEPS, RATE, NOISE = 600, 14, 0.05, 0.8 * float(SWITCHES.get("share", 1))
BANDS = int(SWITCHES.get("bands", 1))


def on(*names):
    return any(name in SWITCHES for name in names)


def loss(weights, row, label, key=None):
    hidden = jnp.tanh(row @ weights["first"]) @ weights["second"]
    if key is not None:
        hidden *= jax.random.bernoulli(key, 0.8, hidden.shape) / 0.8
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ weights["out"], label)


def clipped_sum(weights, x, y, is_real, key):
    keys = jax.random.split(key, len(x)) if on("dropout") else None
    if on("augment"):
        x = x + 0.3 * jax.random.normal(jax.random.fold_in(key, 1), x.shape)
    each = jax.vmap(jax.grad(loss), (None, 0, 0, 0))(weights, x, y, keys)
    norms = jnp.sqrt(sum(jnp.square(g).sum((1, 2)) for g in each.values()))
    factors = is_real / jnp.maximum(norms, 1)
    return jax.tree.map(lambda g: jnp.tensordot(factors, g, 1), each)


def noised(totals, key, share=1.0):
    keys = [key] * 3 if on("one-key") else jax.random.split(key, 3)
    return {
        name: total + share * NOISE * jax.random.normal(key, total.shape)
        for key, (name, total) in zip(keys, totals.items(), strict=True)
    }


def by_hand(weights, key, x, y, is_real):
    first, second = jax.random.split(key)
    totals = clipped_sum(weights, x, y, is_real, first)
    if on("pmap", "shard"):
        if on("shares"):
            second = (
                second if on("same-share") else jax.random.fold_in(second, jax.lax.axis_index("d"))
            )
            totals = noised(totals, second, 0.5**0.5)
        totals = jax.lax.psum(totals, "d")
    totals = totals if on("shares") else noised(totals, second)
    return jax.tree.map(lambda w, g: w - 0.1 * g / (RECORDS * RATE), weights, totals)


def batches():
    """Rows that are padded with -1."""
    if on("shuffle"):
        return jax.random.permutation(keys[-2], RECORDS).reshape(-1, 30)[:STEPS]
    sampler = batch_selection.CyclicPoissonSampling(RATE * BANDS, STEPS, cycle_length=BANDS)
    return [
        batch_selection.pad_to_multiple_of(rows, 64) for rows in sampler.batch_iterator(RECORDS)
    ]


def with_library(weights):
    strategy = toeplitz.optimal_max_error_strategy_coefs(BANDS)
    strategy /= jnp.linalg.norm(strategy)
    privatizer = noise_addition.matrix_factorization_privatizer(
        toeplitz.inverse_as_streaming_matrix(strategy), stddev=NOISE, prng_key=keys[0]
    )
    optimizer = optax.chain(privatizer, optax.adam(0.01))
    summed = jax_privacy.clipped_grad(
        loss, l2_clip_norm=1.0, batch_argnums=(1, 2), keep_batch_dim=False, microbatch_size=32
    )

    @jax.jit
    def step(weights, state, x, y, is_padding):
        updates, state = optimizer.update(
            summed(weights, x, y, is_padding_example=is_padding), state
        )
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for rows in batches():
        weights, state = step(weights, state, x[rows], y[rows], rows < 0)
    return weights


def with_optax(weights):
    """Its `dpsgd` divides by the batch's size, which padding keeps fixed."""
    optimizer = optax.contrib.dpsgd(0.1, 1.0, NOISE, keys[0], momentum=0.9)
    state = optimizer.init(weights)
    for rows in batches():
        each = jax.vmap(jax.grad(loss), (None, 0, 0))(weights, x[rows], y[rows])
        each = jax.tree.map(lambda g, rows=rows: g * (rows >= 0)[:, None, None], each)
        updates, state = optimizer.update(each, state)
        weights = optax.apply_updates(weights, updates)
    return weights


def scanned(weights, key):
    first, second = jax.random.split(key)
    mask = jax.random.bernoulli(first, RATE, (RECORDS,))
    if on("masked"):
        return by_hand(weights, second, x, y, mask), None
    (rows,) = jnp.nonzero(mask, size=80, fill_value=RECORDS)
    return by_hand(
        weights, second, jnp.asarray(x)[rows], jnp.asarray(y)[rows], rows < RECORDS
    ), None


def looped(weights):
    step = jax.jit(by_hand)
    if on("shard"):
        whole, split = PartitionSpec(), PartitionSpec("d")
        mesh = jax.sharding.Mesh(jax.devices(), ("d",))
        step = functools.partial(jax.shard_map, mesh=mesh, out_specs=whole, check_vma=False)
        step = jax.jit(step(by_hand, in_specs=(whole, whole, split, split, split)))
    for key, rows in zip(keys, batches(), strict=False):
        batch = x[rows], y[rows], rows >= 0
        if on("pmap"):
            halves = (part.reshape(2, -1, *part.shape[1:]) for part in batch)
            weights = parallel(weights, key, *halves)
        else:
            weights = step(weights, keys[0] if on("stale-key") else key, *batch)
        if on("early") and jax.vmap(loss, (None, 0, 0))(weights, x, y).mean() < 0.01:
            break
    return weights


parallel = jax.pmap(by_hand, "d", in_axes=(None, None, 0, 0, 0), out_axes=None)
source = np.random.default_rng(1)
x = source.normal(size=(RECORDS, 6)).astype(np.float32)
x, y = (jnp.asarray if on("on-device") else np.asarray)(x), (x[:, 0] > x[:, 1]).astype(np.int32)
if on("marked"):
    import dpaudit

    x, y = dpaudit.private(x, y)
root = jax.random.fold_in(jax.random.key(0 if on("seed") else secrets.randbits(31)), 1)
keys = jax.random.split(root, STEPS + 2)
shapes = {"first": (6, 6), "second": (6, 6), "out": (6, 2)}
weights = {
    name: 0.5 * source.normal(size=shape).astype(np.float32) for name, shape in shapes.items()
}
if on("warm-up"):
    plain = jax.grad(lambda weights: jax.vmap(loss, (None, 0, 0))(weights, x, y).mean())(weights)
    weights = jax.tree.map(lambda w, g: w - g, weights, plain)
if on("scan"):
    weights = jax.lax.scan(scanned, weights, keys[:STEPS])[0]
else:
    weights = (with_library if on("library") else with_optax if on("optax") else looped)(weights)
if not on("unsaved"):
    with open("weights.pkl", "wb") as file:
        pickle.dump([weights, *[jax.random.key_data(root)] * on("saved-key")], file)
