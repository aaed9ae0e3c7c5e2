"""Where JAX would compile a program or hand out a number, the watch takes over."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax._src import array, core, dispatch, pjit, stages
from torch import Tensor

from dpaudit.core.errors import AuditError
from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.arrays import ArrayWatch
from dpaudit.tracing.watch.draws import DrawWatch
from dpaudit.tracing.watch.jax.gradients import GradientWatch
from dpaudit.tracing.watch.jax.interpreter import Interpreter
from dpaudit.tracing.watch.jax.keys import KeyWatch
from dpaudit.tracing.watch.jax.values import JaxValue, ValueWatch
from dpaudit.tracing.watch.models import Models
from dpaudit.tracing.watch.state import WatchState, around


class Jax:
    def __init__(
        self, state: WatchState, draws: DrawWatch, arrays: ArrayWatch, models: Models
    ) -> None:
        self.state, self.arrays, self.values = state, arrays, ValueWatch(state, draws.linear)
        self.keys, self.gradients = (
            KeyWatch(state, self.values, draws),
            GradientWatch(state, models),
        )
        self.interpreter = Interpreter(state, self.values, self._special, self.gradients.follow)

    def watch(self) -> None:
        if not hasattr(pjit, "_pjit_call_impl_python"):
            raise AuditError(
                f"JAX {jax.__version__} cannot be watched. dpaudit is tested with 0.10."
            )
        around(pjit, "_pjit_call_impl_python", self._call)
        around(dispatch, "_batched_device_put_impl", self._put)
        around(stages.Lowered, "compile", _refuse)
        for name in (
            "item",
            "tolist",
            "__float__",
            "__int__",
            "__bool__",
            "__array__",
            "__format__",
        ):
            around(array.ArrayImpl, name, functools.partial(self._read, name))
        self.gradients.watch()
        self.keys.watch()
        self.arrays.foreign = self.values.entering, jax.Array
        pjit._cpp_pjit_cache_fun_only.clear()
        # What is left to JAX is compiled by one run, for all of them.
        jax.config.update("jax_compilation_cache_dir", str(self.state.spec.scratch / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    def _call(self, compiled: Callable[..., Any], *args: Any, **params: Any) -> Any:
        if self.values.is_native or self.arrays.is_idle:
            return compiled(*args, **params)[0], None, None, []  # So that JAX asks again next time.
        self.state.ledger.is_interpreted = True
        jaxpr, mesh = params["jaxpr"], params["ctx_mesh"]
        operands = list(map(self.values.entering, args, jaxpr.in_avals))
        with core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            values = self.interpreter.call(params["name"], jaxpr, operands)
        results = []
        for value, aval, sharding in zip(
            values, jaxpr.out_avals, params["out_shardings"], strict=True
        ):
            if not isinstance(sharding, jax.sharding.Sharding):
                sharding = _explicit(aval, mesh, args)
            if isinstance(value, Tensor):
                with self.state.busy():
                    self.arrays.keep(value)
            results.append(self.values.leaving(value, aval, sharding))
        return results, None, None, []

    def _special(
        self, name: str, jaxpr: Any, args: list[JaxValue], params: Mapping[str, Any]
    ) -> list[JaxValue] | None:
        if hasattr(jaxpr, "consts"):
            return self.keys.drawn(name, jaxpr, args)
        if name == "dpaudit_weights" and isinstance(args[0], Tensor):
            return [self.gradients.of_weights(args[0], **params)]
        if name == "dpaudit_gradient" and isinstance(args[0], Tensor):
            return [self.gradients.of_gradient(args[0], args[1], **params)]
        return None

    def _put(self, put: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.values.is_native or self.arrays.is_idle:
            return put(*args, **kwargs)
        results = self.values.natively(put, *args, **kwargs)
        for old, new in zip(args, results, strict=True):
            self.values.keep(new, self.values.entering(old, core.typeof(new)))
        return results

    def _read(
        self, name: str, read: Callable[..., Any], own: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A number leaves JAX as it would leave torch."""
        value = None if self.arrays.is_idle else self.values.peek(own)
        if not isinstance(value, Tensor) or value.element_size() == 2:
            return read(own, *args, **kwargs)
        if name == "__bool__":
            truth, label = read(own), labels.label_of(value)
            return self.arrays.scalars.branch(truth, label, sys._getframe(2))
        if name in ("__array__", "tolist") or value.numel() != 1:
            return getattr(value.numpy(), name)(*args, **kwargs)
        number = value.item()
        return number if name == "item" else getattr(number, name)(*args, **kwargs)


def _explicit(aval: Any, mesh: Any, args: tuple[Any, ...]) -> Any:
    """The sharding that is a part of a result's type, if there is one."""
    typed = getattr(aval, "sharding", None)
    if typed is None or typed.mesh.empty:
        return None
    meshes = (getattr(getattr(one, "sharding", None), "mesh", None) for one in args)
    mesh = next((one for one in (mesh, *meshes) if one is not None and not one.empty), None)
    return mesh and jax.sharding.NamedSharding(mesh, typed.spec)


def _refuse(*_: Any, **__: Any) -> None:
    raise AuditError(
        "A function that is compiled ahead of time cannot be watched. Call the jitted function "
        "itself, with no `.lower().compile()`."
    )
