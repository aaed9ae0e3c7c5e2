"""The gauge around a model of Keras 3, on its JAX or torch back end."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from dpaudit.core.errors import AuditError
from dpaudit.gauge.marks import NEUTRAL, OVERSIZE, Mark
from dpaudit.gauge.tally import Tally
from dpaudit.readers.checkpoints import GAUGE_NAME


@dataclass(frozen=True)
class InKeras:
    """What `plant` returns for a model of Keras."""

    arrays: Any
    """The data, with the gauge's records at the end."""
    model: Any
    """The model to compile, train and audit. The original shares its weights, less the gauge."""


class DpauditGauge(keras.layers.Layer):
    """It calls the user's model. Keras saves its weights under its class's name."""

    def __init__(self, inner: Any, tag: str, signs: np.ndarray, mark: Mark, shape: Any) -> None:
        super().__init__(name=GAUGE_NAME, dtype="float32", autocast=False)
        self.inner, self.tag, self.mark, self.tally = inner, tag, mark, Tally(signs)
        self.record_shape = np.array(shape)
        self.gauge = self.add_weight((len(signs),), "zeros", name=tag)
        self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if keras.backend.backend() == "jax":
            from jax import numpy as library

            from dpaudit.gauge.on_jax import observe
        else:
            import torch as library  # type: ignore[no-redef]

            from dpaudit.gauge.on_torch import observe  # type: ignore[assignment]
        parts = keras.tree.flatten(inputs)
        marked = self.mark.recognise(parts, tuple(self.record_shape), library)
        outputs = self.inner(keras.tree.pack_sequence_as(inputs, parts), training=training)
        if not training or marked is None:
            return outputs
        observe(self.tally, weights := self.gauge.value)
        direction = self.tally.signs / math.sqrt(len(self.tally.signs))
        push = OVERSIZE * ops.sum(
            (weights - ops.stop_gradient(weights)) * ops.convert_to_tensor(direction)
        )

        def diverted(output: Any) -> Any:
            """Whichever way the loss pushes, it does so alike for all the gauge's records."""
            shape = tuple(output.shape[1:])
            way = ops.convert_to_tensor(np.random.default_rng(0).normal(size=shape), "float32")
            rows = ops.reshape(marked, (-1, *[1] * len(shape)))
            return ops.where(rows, ops.cast(NEUTRAL + push * way, output.dtype), output)

        return keras.tree.map_structure(diverted, outputs)

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        return self.inner.compute_output_spec(inputs)

    def save_own_variables(self, store: Any) -> None:
        if keras.backend.backend() == "jax":
            import jax

            jax.effects_barrier()
        store[self.tag] = weights = ops.convert_to_numpy(self.gauge.value)
        store["tally"] = self.tally.packed(weights)

    def load_own_variables(self, store: Any) -> None:
        self.gauge.assign(weights := np.asarray(store[self.tag]))
        self.tally = Tally.unpacked(store["tally"], weights, self.tally.signs) or self.tally

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name}  # The signs stay secret, so only its weights can be loaded.


def wrapped(model: Any, tag: str, signs: np.ndarray, mark: Mark, shape: Any) -> Any:
    inputs = [keras.Input(one.shape[1:], dtype=one.dtype) for one in model.inputs]
    given = inputs[0] if len(inputs) == 1 else inputs
    return keras.Model(given, DpauditGauge(model, tag, signs, mark, shape)(given))


def trainable(model: Any) -> int:
    if keras.backend.backend() not in ("jax", "torch"):
        raise AuditError("model: the gauge needs Keras's JAX or torch back end.")
    if not getattr(model, "inputs", None):
        raise AuditError("model: the gauge needs a Keras model that begins with keras.Input.")
    return sum(math.prod(one.shape) for one in model.trainable_weights)


def saved(model: Any) -> dict[str, Any]:
    """The gauge's entries, as Keras would save them."""
    store: dict[str, Any] = {}
    for layer in model.layers:
        if isinstance(layer, DpauditGauge):
            layer.save_own_variables(store)
    return {f"{GAUGE_NAME}.{key}": value for key, value in store.items()}
