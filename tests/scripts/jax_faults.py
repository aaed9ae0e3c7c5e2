"""The jax-privacy example with one fault each, for `dpaudit check FILE.py:NAME --arrays`."""

import runpy
from pathlib import Path

import jax
import jax_privacy
import optax

EXAMPLE = Path(__file__).parents[2] / "examples/jax_training.py"


def variant(**replacements):
    adapter = runpy.run_path(str(EXAMPLE))["adapter"]
    adapter.__globals__.update(replacements)
    return adapter


def _one_key(key):
    def update(total, state):
        key, used = jax.random.split(state[0])
        return jax.tree.map(lambda g: g + 0.8 * jax.random.normal(used, g.shape), total), (key,)

    return optax.GradientTransformation(lambda parameters: (key,), update)


def _each_tensor(loss):
    def total(parameters, batch, **padding):
        def of(name):
            clipped = jax_privacy.clipped_grad(
                lambda one, record: loss(parameters | {name: one}, record),
                l2_clip_norm=1.0,
                keep_batch_dim=False,
            )
            return clipped(parameters[name], batch, **padding)

        return {name: of(name) for name in parameters}

    return total


low_noise = variant(NOISE=0.85 * 0.8)
one_key = variant(privatizer=_one_key)
per_tensor = variant(clipped_sum=_each_tensor)
