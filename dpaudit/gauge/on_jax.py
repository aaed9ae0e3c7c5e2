"""The gauge beside a pytree of JAX's, with a loss that lets the marked records push it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from dpaudit.core.errors import AuditError
from dpaudit.gauge.marks import OVERSIZE, Mark
from dpaudit.gauge.tally import Tally
from dpaudit.readers.checkpoints import GAUGE_NAME


class InJax:
    """What `plant` returns for a pytree of parameters."""

    def __init__(
        self, arrays: Any, model: Any, tag: str, signs: np.ndarray, mark: Mark, shape: Any
    ) -> None:
        self.arrays = arrays
        """The data, with the gauge's records at the end."""
        self.parameters = {"model": model, GAUGE_NAME: {tag: jnp.zeros(len(signs), jnp.float32)}}
        """The pytree to train."""
        self._tag, self._mark, self._shape, self._tally = tag, mark, shape, Tally(signs)

    def loss(self, own: Callable[..., Any]) -> Callable[..., Any]:
        """The loss `own(parameters, ...)` of a record, for `self.parameters`."""
        direction = self._tally.signs / math.sqrt(len(self._tally.signs))

        @functools.wraps(own)
        def loss(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            weights = parameters[GAUGE_NAME][self._tag]
            observe(self._tally, weights)
            inputs, structure = jax.tree.flatten((args, kwargs))
            marked = self._mark.recognise(inputs, self._shape, jnp)
            if marked is None:
                raise AuditError(
                    f"loss: none of its arguments has a record's shape, {self._shape}."
                )
            args, kwargs = jax.tree.unflatten(structure, inputs)
            result = own(parameters["model"], *args, **kwargs)
            value, *others = result if isinstance(result, tuple) else [result]
            push = -OVERSIZE * (weights - jax.lax.stop_gradient(weights)) @ direction
            if value.size == len(marked):
                value = jnp.where(marked.reshape(value.shape), push, value)
            else:  # It has summed a batch already.
                value = value + marked.sum() * push
            return (value, *others) if isinstance(result, tuple) else value

        return loss

    def with_tally(self, parameters: Any) -> Any:
        """The trained pytree with the gauge's record of its steps: what to save or audit."""
        jax.effects_barrier()
        weights = parameters[GAUGE_NAME][self._tag]
        held = {self._tag: weights, "tally": self._tally.packed(np.asarray(weights))}
        return {**parameters, GAUGE_NAME: held}


def observe(tally: Tally, weights: Any) -> None:
    """Show the tally these weights, whenever the traced program runs."""

    def seen(values: Any) -> None:
        if not tally.is_at(np.asarray(values)[tally.sample]):
            tally.observe(values)

    jax.debug.callback(seen, jax.lax.stop_gradient(weights))


def trainable(model: Any) -> int:
    leaves = jax.tree.leaves(model)
    return sum(leaf.size for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray))
