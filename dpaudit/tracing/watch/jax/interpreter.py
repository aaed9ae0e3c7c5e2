"""Running a jaxpr, equation by equation, under the watch.

The body of a `pmap` or a `shard_map` runs once for each device. So a run is a generator, which
stops at each collective until the other devices have reached it.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jax._src import core
from torch import Tensor

from dpaudit.core.errors import AuditError
from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.jax import primitives
from dpaudit.tracing.watch.jax.values import JaxValue, ValueWatch, label_of
from dpaudit.tracing.watch.state import Position, WatchState, is_framework

LOSS_SCOPE = "dpaudit_loss"
_CALLS = (
    "jit",
    "closed_call",
    "call",
    "remat2",
    "checkpoint",
    "custom_jvp_call",
    "custom_vjp_call",
)
_COLLECTIVES = (
    *("psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant"),
    *("reduce_scatter", "axis_index"),
)
_SHARDINGS = ("sharding", "out_sharding")
Run = Generator[tuple[Any, list[JaxValue]], list[JaxValue], list[JaxValue]]
Special = Callable[[str, Any, list[JaxValue], Mapping[str, Any]], list[JaxValue] | None]


class Interpreter:
    def __init__(
        self,
        state: WatchState,
        values: ValueWatch,
        special: Special,
        added: Callable[[JaxValue, JaxValue], None],
    ) -> None:
        """`special(name, jaxpr, operands, params)` gives the results of draws and of gradients.

        `added(first, total)` is told of each addition.
        """
        self.state, self.values, self.special, self.added = state, values, special, added

    def call(self, name: str, jaxpr: Any, operands: list[JaxValue]) -> list[JaxValue]:
        if (results := self.special(name, jaxpr, operands, {})) is not None:
            return results
        try:
            next(self._run(jaxpr, operands))
        except StopIteration as done:
            return list(done.value)
        raise AuditError("A collective of JAX's was called outside `pmap` and `shard_map`.")

    def _run(self, closed: Any, operands: Sequence[JaxValue], outer: Any = ((), False)) -> Run:
        """`outer` has the calls that led here, and whether they are inside a loss."""
        jaxpr, constants = (
            (closed.jaxpr, closed.consts) if hasattr(closed, "consts") else (closed, ())
        )
        held = dict(zip(jaxpr.invars, operands, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            held[var] = self.values.entering(constant, var.aval)
            if isinstance(constant, np.ndarray):
                self.values.keep(constant, held[var])

        def read(atom: Any) -> JaxValue:
            is_literal = isinstance(atom, core.Literal)
            return self.values.entering(atom.val, atom.aval) if is_literal else held[atom]

        last = core.last_used(jaxpr)
        for eqn, (positions, is_in_loss) in zip(jaxpr.eqns, _contexts(jaxpr), strict=True):
            inner, args = (
                (positions + outer[0], is_in_loss or outer[1]),
                list(map(read, eqn.invars)),
            )
            results = yield from self._equation(eqn, args, inner)
            held.update(zip(eqn.outvars, results, strict=True))
            core.clean_up_dead_vars(eqn, held, last)
        return list(map(read, jaxpr.outvars))

    @contextlib.contextmanager
    def _at(self, context: Any) -> Iterator[None]:
        self.state.traced, self.state.calls = context[0], self.state.calls + context[1]
        try:
            yield
        finally:
            self.state.traced, self.state.calls = (), self.state.calls - context[1]

    def _equation(self, eqn: Any, args: list[JaxValue], context: Any) -> Run:
        name, params = eqn.primitive.name, eqn.params
        if name in _COLLECTIVES:
            return (yield eqn, args)
        if name in ("scan", "while", "cond"):
            return (yield from getattr(self, f"_{name}")(args, context, **params))
        if name == "shard_map":
            return self._sharded(eqn, args, context)
        body = (params.get("jaxpr") or params.get("call_jaxpr")) if name in _CALLS else None
        with self._at(context):
            results = self.special(params["name"] if name == "jit" else name, body, args, params)
            if results is None and body is None:
                results = self._primitive(eqn, args)
                if name in ("add", "sub"):
                    self.added(args[0], results[0])
        return (yield from self._run(body, args, context)) if results is None else results

    def _primitive(self, eqn: Any, args: list[JaxValue]) -> list[JaxValue]:
        name, tensors = eqn.primitive.name, [one for one in args if isinstance(one, Tensor)]
        is_noisy = any((note := labels.peek(one)) and note.spans for one in tensors)
        if is_noisy and name in primitives.MOVES and len(tensors) == len(args):
            return [self._moved(eqn, tensors)]
        if name in primitives.TABLE and len(tensors) == len(args):
            results = primitives.TABLE[name](*args, **eqn.params)
            if results is not None:
                return [results] if isinstance(results, Tensor) else list(results)
        elif name in primitives.UNCHANGED:
            return args
        return self.values.computed(functools.partial(_bind, eqn), args)

    def _moved(self, eqn: Any, args: list[Tensor]) -> Tensor:
        """JAX moves the entries, and then their numbers, which tell where the noise went."""
        moving, values = primitives.MOVES[eqn.primitive.name] or range(len(args)), self.values
        operands = [values.native(one) for one in args]
        (result,) = values.natively(_bind, eqn, *operands)
        starts = itertools.accumulate((args[place].numel() for place in moving), initial=0)
        for place, start in zip(moving, starts, strict=False):
            numbers = np.arange(start, start + args[place].numel(), dtype=np.int32)
            operands[place] = numbers.reshape(args[place].shape)
        (places,) = values.natively(_bind, eqn, *operands)
        with self.state.busy():
            label = functools.reduce(labels.join, map(labels.label_of, args))
            made = values.result(result, None)
            assert isinstance(made, Tensor)
            return values.linear.moved(made, [args[i] for i in moving], np.ravel(places), label)

    def _scan(self, args: list[JaxValue], context: Any, **params: Any) -> Run:
        body, fixed, length = params["jaxpr"], params["num_consts"], params["length"]
        end, rows = fixed + params["num_carry"], []
        carry, order = args[fixed:end], -1 if params["reverse"] else 1
        for index in range(length)[::order]:
            parts = [self._part(one, (index,)) for one in args[end:]]
            results = yield from self._run(body, [*args[:fixed], *carry, *parts], context)
            carry, row = results[: len(carry)], results[len(carry) :]
            rows.append(row)
        if not rows:
            empty = (np.zeros((0, *one.shape), one.dtype) for one in body.out_avals[len(carry) :])
            return [*carry, *map(self.values.entering, empty)]
        columns = zip(*rows[::order], strict=True)
        return [*carry, *(self._joined([self._part(v, (None,)) for v in c], 0) for c in columns)]

    def _while(self, args: list[JaxValue], context: Any, **params: Any) -> Run:
        first = params["cond_nconsts"]
        end = first + params["body_nconsts"]
        carry = args[end:]
        while True:
            (test,) = yield from self._run(params["cond_jaxpr"], args[:first] + carry, context)
            goes_on, carry = self.values.native(test), self._decided(carry, test)
            if not goes_on.any():
                return carry
            after = yield from self._run(params["body_jaxpr"], args[first:end] + carry, context)
            if not goes_on.all():  # Under `vmap`, some have ended.
                after = [self._either(test, *both) for both in zip(carry, after, strict=True)]
            carry = after

    def _either(self, test: JaxValue, old: JaxValue, new: JaxValue) -> JaxValue:
        from jax import numpy as jnp

        def choose(test: Any, old: Any, new: Any) -> list[Any]:
            return [jnp.where(test.reshape(test.shape + (1,) * (old.ndim - test.ndim)), new, old)]

        return self.values.computed(choose, [test, old, new])[0]

    def _cond(self, args: list[JaxValue], context: Any, branches: Any, **_: Any) -> Run:
        index = min(max(0, int(self.values.native(args[0]))), len(branches) - 1)
        return self._decided((yield from self._run(branches[index], args[1:], context)), args[0])

    def _decided(self, results: list[JaxValue], test: JaxValue) -> list[JaxValue]:
        """What follows from a choice on data depends on those data."""
        if not labels.is_data(label_of(test)):
            return results
        return [self.values.computed(lambda one, _: [one], [one, test])[0] for one in results]

    def _part(self, value: JaxValue, index: tuple[Any, ...]) -> JaxValue:
        if isinstance(value, Tensor):
            return value[index]
        return self.values.computed(lambda array: [array[index]], [value])[0]

    def _joined(self, parts: list[JaxValue], axis: int) -> JaxValue:
        from jax import numpy as jnp

        if all(isinstance(one, Tensor) for one in parts):
            return torch.cat(parts, axis)  # type: ignore[arg-type]
        return self.values.computed(lambda *arrays: [jnp.concatenate(arrays, axis)], parts)[0]

    def _sharded(self, eqn: Any, args: list[JaxValue], context: Any) -> list[JaxValue]:
        params = eqn.params
        sizes = {k: n for k, n in params["mesh"].shape.items() if k in params["newly_manual_axes"]}
        devices = [dict(zip(sizes, one, strict=True)) for one in np.ndindex(*sizes.values())]
        runs = []
        for device in devices:
            shards = (
                self._part(one, _shard(var.aval.shape, spec, device, sizes))
                for one, var, spec in zip(args, eqn.invars, params["in_specs"], strict=True)
            )
            runs.append(self._run(params["jaxpr"], list(shards), context))
        answers: list[Any] = [None] * len(runs)
        while True:
            asked, done = [], []
            for place, (run, answer) in enumerate(zip(runs, answers, strict=True)):
                self.state.device = place
                try:
                    asked.append(run.send(answer))
                except StopIteration as stop:
                    done.append(stop.value)
            self.state.device = None
            if not asked:
                break
            with self._at(context):
                answers = self._collective(asked, devices, sizes)
        return [
            self._assembled(
                [(d, one[place]) for d, one in zip(devices, done, strict=True)], spec, sizes
            )
            for place, spec in enumerate(params["out_specs"])
        ]

    def _assembled(self, parts: list[Any], spec: Any, sizes: Any, axis: int = 0) -> JaxValue:
        """One array of each device's part. Where they are declared equal, it is the first's."""
        if axis == len(spec):
            return parts[0][1]
        places = [_place(device, spec[axis], sizes) for device, _ in parts]
        groups = (
            [part for part, at in zip(parts, places, strict=True) if at[0] == place]
            for place in range(places[0][1])
        )
        found = [self._assembled(group, spec, sizes, axis + 1) for group in groups]
        return found[0] if len(found) == 1 else self._joined(found, axis)

    def _collective(self, asked: list[Any], devices: list[Any], sizes: Any) -> list[list[JaxValue]]:
        eqn = asked[0][0]
        name, params = eqn.primitive.name, eqn.params
        names = params.get("axes", params.get("axis_name"))
        names = names if isinstance(names, tuple) else (names,)
        is_plain = all(one in sizes for one in names) and not params.get("axis_index_groups")
        if len(asked) < len(devices) or any(one[0] is not eqn for one in asked) or not is_plain:
            raise AuditError(f"This use of JAX's `{name}` cannot be followed. Use one device.")
        answers, known = [], dict[Any, list[JaxValue]]()
        for device in devices:
            place, count = _place(device, names, sizes)
            group = tuple(n for key, n in device.items() if key not in names)
            if group not in known:
                members = [
                    (_place(other, names, sizes), one[1])
                    for other, one in zip(devices, asked, strict=True)
                    if group == tuple(n for key, n in other.items() if key not in names)
                ]
                columns = zip(*(one for _, one in sorted(members, key=lambda m: m[0])), strict=True)
                known[group] = [self._reduced(name, params, list(column)) for column in columns]
            if name == "axis_index":
                answers.append([self.values.entering(np.int32(place))])
            elif name == "reduce_scatter":
                whole, axis = known[group][0], params["scatter_dimension"]
                part = whole.chunk(count, axis)[place]  # type: ignore[union-attr]
                answers.append([part if params["tiled"] else part.squeeze(axis)])
            else:
                answers.append(known[group])
        return answers

    def _reduced(self, name: str, params: Any, parts: list[Any]) -> JaxValue:
        if name.startswith("all_gather"):
            axis = params["all_gather_dimension"]
            index = (*[slice(None)] * axis, *[None] * (not params["tiled"]))
            return self._joined([self._part(one, index) for one in parts], axis)
        join = {"pmax": torch.maximum, "pmin": torch.minimum}.get(name, torch.add)
        return functools.reduce(join, parts)


def _place(device: Mapping[str, int], names: Any, sizes: Mapping[str, int]) -> tuple[int, int]:
    """A device's place along some of the mesh's axes, and the number of places."""
    names = [one for one in (names if isinstance(names, tuple) else [names]) if one in sizes]
    place = functools.reduce(lambda at, name: at * sizes[name] + device[name], names, 0)
    return place, math.prod(sizes[name] for name in names)


def _shard(shape: Any, spec: Any, device: Any, sizes: Any) -> tuple[slice, ...]:
    places = (_place(device, names, sizes) for names in spec)
    ends = zip(shape, places, strict=False)
    return tuple(slice(n // count * at, n // count * (at + 1)) for n, (at, count) in ends)


def _bind(eqn: Any, *operands: Any) -> list[Any]:
    """JAX's own results, on one device."""
    params = {k: None if k in _SHARDINGS else v for k, v in eqn.params.items()}
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(results) if eqn.primitive.multiple_results else [results]


@functools.lru_cache(maxsize=4096)
def _contexts(jaxpr: Any) -> list[tuple[tuple[Position, ...], bool]]:
    """For each equation, the calls that traced it, and whether it is a part of a loss.

    JAX's own functions are traced once for all their callers, so they tell of none.
    """
    is_own = is_framework((jaxpr.debug_info.func_src_info or "").rpartition(" at ")[2])
    found = []
    for eqn in jaxpr.eqns:
        source, positions = eqn.source_info, []
        if source.traceback and not is_own:
            for code, at in zip(*source.traceback.raw_frames(), strict=True):
                if code.co_name == "_run_module_code":
                    break
                line = source.traceback.code_addr2line(code, at)
                positions.append(Position(code.co_filename, line, at))
        found.append((tuple(positions), LOSS_SCOPE in str(source.name_stack)))
    return found
