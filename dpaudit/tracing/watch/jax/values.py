"""JAX's arrays as tensors, and back."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from jax._src import core
from jax._src.interpreters import pxla
from torch import Tensor

from dpaudit.tracing.watch import labels, memory
from dpaudit.tracing.watch.labels import CONSTANT, REDUCED, Label
from dpaudit.tracing.watch.linear import Linear
from dpaudit.tracing.watch.state import WatchState

_NAMES = ("bool", "int8", "int16", "int32", "int64", "uint8", "float16", "float32", "float64")
_MOST_KEYS = 4096
TYPES = {name: getattr(torch, name) for name in (*_NAMES, "bfloat16")}


@dataclass(eq=False)
class Opaque:
    """A value that torch cannot compute on, such as a key. JAX does that itself."""

    array: Any
    label: Label | None = None


JaxValue = Tensor | Opaque


def label_of(value: JaxValue) -> Label | None:
    return labels.label_of(value) if isinstance(value, Tensor) else value.label


class ValueWatch:
    def __init__(self, state: WatchState, linear: Linear) -> None:
        self.state, self.linear = state, linear
        self.known: dict[int, tuple[weakref.ref[Any], JaxValue]] = {}
        self.parents: dict[int, list[int]] = {}
        """For each key of the first steps, as a number, those that it was derived from."""
        self.is_native = False
        """Whether JAX is computing for the watch."""

    def peek(self, array: Any) -> JaxValue | None:
        return self.known.get(id(array), (None, None))[1]

    def keep(self, array: Any, value: JaxValue) -> None:
        key = id(array)
        self.known[key] = weakref.ref(array, lambda _: self.known.pop(key, None)), value

    def entering(self, array: Any, aval: Any = None) -> JaxValue:
        """An argument, or a constant, as a value of the type that the program expects."""
        if (value := self.peek(array)) is not None:
            return value
        kind = TYPES.get(str((aval or core.typeof(array)).dtype))
        with self.state.busy():
            if kind is None:
                return Opaque(array)
            if isinstance(array, int | float | np.generic):
                made = self._tensor(np.asarray(array), kind)
                recent = getattr(array, "label", None)
                labels.note_of(made).label = recent or CONSTANT
                if (source := getattr(array, "tensor", None)) is None:
                    return made
            else:
                plain = np.asarray(array)
                followed = plain if memory.peek(plain) else memory.like(plain)
                source = memory.shadow(plain if followed is None else followed)
                if source is None or isinstance(array, jax.Array):
                    made = self._tensor(plain, kind)
                    known = None if followed is None else memory.label_of(followed)
                    labels.note_of(made).label = known or memory.recall(plain)
                    if isinstance(array, jax.Array):
                        self.keep(array, made)
                    return made
        made = source.to(kind, copy=True).reshape(np.shape(array))
        ours, theirs = labels.note_of(made), labels.note_of(source)
        ours.tables = theirs.tables = {} if theirs.tables is None else theirs.tables
        ours.origin = theirs.origin
        return made

    def _tensor(self, array: np.ndarray, kind: torch.dtype) -> Tensor:
        is_odd = not memory.is_numeric(array)
        return memory.from_numpy(np.array(array, np.float32 if is_odd else None)).to(kind)

    def native(self, value: JaxValue) -> Any:
        """What JAX can compute on."""
        if isinstance(value, Opaque):
            return value.array
        with self.state.busy():
            if value.dtype == torch.bfloat16:
                return value.view(torch.int16).numpy().view(jax.numpy.bfloat16)
            return value.numpy()

    def leaving(self, value: JaxValue, aval: Any, sharding: Any) -> Any:
        array = self.native(value)
        with self.state.busy():
            if sharding is not None and not isinstance(array, core.Ref):
                array = self.natively(jax.device_put, array, sharding)
            elif isinstance(value, Tensor):
                device = jax.config.values["jax_default_device"]
                device = device if isinstance(device, jax.Device) else jax.local_devices()[0]
                place = jax.sharding.SingleDeviceSharding(device)
                array = pxla.batched_device_put(aval, place, [array], [device], committed=False)
            if isinstance(value, Tensor) and value.is_floating_point():
                memory.remember(self.native(value), labels.label_of(value))
        self.keep(array, value)
        return array

    def natively(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        was, self.is_native = self.is_native, True
        try:
            with self.state.busy():
                return function(*args, **kwargs)
        finally:
            self.is_native = was

    def computed(
        self, function: Callable[..., Any], operands: Sequence[JaxValue]
    ) -> list[JaxValue]:
        """The results of JAX's own computation, which depend on all the operands."""
        results = self.natively(function, *map(self.native, operands))
        with self.state.busy():
            label, is_loaded = None, False
            for one in operands:
                if isinstance(one, Tensor):
                    self.linear.use(one)
                    is_loaded |= labels.label_of(one) is None
                label = labels.join(label, label_of(one))
            if label and labels.is_data(label):
                label = label._replace(flags=label.flags | REDUCED)
            label = None if is_loaded and label is CONSTANT else label
            made = [self.result(one, label) for one in results]
            if len(self.state.ledger.steps) < 2 and (
                new := [k for v in made for k in self._keys(v)]
            ):
                old = [key for one in operands for key in self._keys(one)]
                self.parents |= dict.fromkeys({*new} - {*old} - self.parents.keys(), old[:8])
            return made

    def lineage(self, value: JaxValue) -> set[int]:
        """A key, with all that it came from. Any of them gives away its draws."""
        found, waiting = set(), self._keys(value)
        while waiting:
            found.add(key := waiting.pop())
            waiting += [one for one in self.parents.get(key, ()) if one not in found]
        return found

    def _keys(self, value: JaxValue) -> list[int]:
        words: Any = value.array if isinstance(value, Opaque) else np.zeros(0)
        if jax.dtypes.issubdtype(getattr(words, "dtype", float), jax.dtypes.prng_key):
            words = self.natively(jax.random.key_data, words)
        if np.shape(words)[-1:] != (2,) or words.dtype != np.uint32:
            return []
        return [a << 32 | b for a, b in np.asarray(words).reshape(-1, 2)[:_MOST_KEYS].tolist()]

    def result(self, array: Any, label: Label | None) -> JaxValue:
        kind = TYPES.get(str(getattr(array, "dtype", "")))
        if kind is None or isinstance(array, core.Ref):
            return Opaque(array, label)
        labels.note_of(made := self._tensor(np.asarray(array), kind)).label = label
        return made
