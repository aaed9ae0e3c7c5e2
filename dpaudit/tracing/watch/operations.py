"""The dispatch mode that sees every operation of torch, in any library and on any device."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dpaudit.tracing.ledger import Dependency
from dpaudit.tracing.watch import labels, linear
from dpaudit.tracing.watch.batches import FEWEST_RECORDS, NORMS
from dpaudit.tracing.watch.collectives import Collectives
from dpaudit.tracing.watch.draws import DrawWatch
from dpaudit.tracing.watch.labels import CONSTANT, DATA, GRADIENT, REDUCED, Label, join
from dpaudit.tracing.watch.scalars import Scalars
from dpaudit.tracing.watch.state import WatchState, as_array

aten = torch.ops.aten
_MOVES = (
    *("clone", "_to_copy", "copy_", "cat", "stack", "index", "index_select", "flip", "roll"),
    *("repeat", "constant_pad_nd", "reflection_pad2d", "index_put", "index_put_", "gather"),
)
_OVERWRITES = ("copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_")
_ACCUMULATES = ("add", "baddbmm", "index_add", "scatter_add", "cat", "stack", "sum", "mean")
_UNCHANGED = ("_unsafe_view", "set_", "resize_", "record_stream", "is_pinned", "is_same_size")
_FUSED = {"addmm": aten.mm.default, "addmv": aten.mv.default, "addcmul": aten.mul.Tensor}
_PRODUCTS = ("mm", "mv", "bmm", "addmm", "addmv", "baddbmm", "convolution", "_cdist_forward")
_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
_SEEDED = Label(GRADIENT)


class _Kind(NamedTuple):
    name: str
    is_view: bool
    is_random: bool
    takes_shape: bool
    """Whether its result depends on no argument's values."""
    reduces: bool
    library: str
    written: tuple[tuple[int, str], ...]
    """The arguments that it changes, by place and name."""


@functools.cache
def _kind(func: Any) -> _Kind:
    name, tags = func._overloadpacket.__name__, func.tags
    written = tuple(
        (place, one.name)
        for place, one in enumerate(func._schema.arguments)
        if one.alias_info and one.alias_info.is_write
    )
    if name.endswith("batch_norm") and not written:  # Their schemas do not say so.
        written = ((3, "running_mean"), (4, "running_var"))
    is_view = func.is_view or torch.Tag.inplace_view in tags or name in _UNCHANGED
    is_random = torch.Tag.nondeterministic_seeded in tags and "backward" not in name
    return _Kind(
        name,
        is_view or func.namespace == "profiler",
        is_random and not any(word in name for word in ("attention", "rnn", "lstm", "gru")),
        name.endswith("_like") or name.startswith("new_") or name == "zero_",
        torch.Tag.pointwise not in tags and name not in _MOVES,
        func.namespace,
        written,
    )


class Operations(TorchDispatchMode):
    supports_higher_order_operators = False

    def __init__(
        self,
        state: WatchState,
        draws: DrawWatch,
        scalars: Scalars,
        collectives: Collectives,
        recognise: Callable[[Tensor], None],
    ) -> None:
        super().__init__()
        self.state, self.batches, self.draws, self.scalars = state, draws.batches, draws, scalars
        self.linear, self.collectives, self.recognise = draws.linear, collectives, recognise
        collectives.compute = lambda func, *args: self._run(func, _kind(func), args, {})
        self.handlers = {
            **dict.fromkeys(linear.ADDITIONS, self.linear.add),
            **dict.fromkeys(linear.SCALINGS, self.linear.scale),
            **dict.fromkeys(linear.COPIES, self.linear.copy),
            **dict.fromkeys(linear.JOININGS, self.linear.join),
            "mm": self.linear.mix,
        }

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Compilation is off, and the guard against it is slow.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        state, kind = self.state, _kind(func)
        if types and any(map(labels.is_sharded, types)):
            return NotImplemented  # It comes back as operations on this rank's part.
        if kind.library == "_c10d_functional" and kind.name != "_wrap_tensor_autograd":
            with self:  # It comes back as one of c10d's own.
                return func._op_dk(_COMPOSITE, *args, **(kwargs or {}))
        if kind.name in ("lift_fresh", "copy_") and not state.is_busy:
            self.recognise(args[kind.name == "copy_"])
        if kind.is_view or state.is_busy:
            return func(*args, **kwargs) if kwargs else func(*args)
        state.is_busy = True
        state.operations += 1
        try:
            return self._run(func, kind, args, kwargs or {})
        finally:
            state.is_busy = False

    def _run(self, func: Any, kind: _Kind, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, scalars = kind.name, self.scalars
        if kind.library == "c10d" and self.state.is_rank:
            return self.collectives.handle(func, name, args)
        if kind.is_random:
            return self.draws.handle(func, name, args, kwargs)
        if name == "_local_scalar_dense":
            value = func(*args)
            found = scalars.taken_out(args[0], value)
            scalars.last = None if found is value else found
            return getattr(found, "plain", found)
        if scalars.recent and name in linear.ADDITIONS and type(args[1]) is float:
            number = scalars.recent.get(args[1])
            if number is not None and number.tensor is not None and func._overloadname == "Tensor":
                args = (args[0], self._cast(number.tensor, args[0]), *args[2:])
        if scalars.open and args and isinstance(args[0], Tensor) and args[0].numel() > 1:
            scalars.close()
        read = (*args, *(one for key, one in kwargs.items() if key != "out")) if kwargs else args
        label, is_loaded, noisy = self._read(() if kind.takes_shape else read)
        if noisy:
            if (result := self._linear(func, kind, args, kwargs)) is not None:
                if isinstance(result, Tensor):
                    self._note_update(result, labels.label_of(result))
                return None if kind.written and name.startswith("_foreach") else result
            if name in _OVERWRITES:
                noisy = [tensor for tensor in noisy if tensor is not args[0]]
            is_bare = [self.linear.use(tensor) for tensor in noisy]
            label = self._read(read)[0]
            if any(is_bare) and labels.is_data(label) and name.startswith(_ACCUMULATES):
                label = join(label, linear.unfollowed(self.state.line()))
        picked = None
        if name in ("index", "index_select", "masked_select"):
            args, picked = self._picked(name, args)
            label = picked or label
            func = aten.index.Tensor if isinstance(args[1], list) else func
        elif name in _OVERWRITES:
            label, is_loaded, _ = self._read(args[1:])
        result = func(*args, **kwargs)
        if picked and result.dim() > 1 and self.batches.is_rescaled(picked):
            self.batches.rescale(result, picked)
        if self.state.backwards:
            label = join(label, _SEEDED)
        if label is None or label is CONSTANT:
            label = self._of_loaded(kind, args, result) if is_loaded else CONSTANT
        elif kind.reduces and label.flags & DATA:
            label = _reduced(label)
            if isinstance(result, Tensor) and result.is_floating_point() and result.itemsize < 4:
                ledger = self.state.ledger
                ledger.rounding = max(ledger.rounding, torch.finfo(result.dtype).eps)
        if name in _PRODUCTS and not self.state.calls:
            label = self._with_tables(label, args)
        if name in NORMS:
            self.batches.count_norms(label, result.numel())
        if kind.written:
            self._overwrite(kind, args, kwargs, label)
        if label is not None and (not kind.written or name.endswith("batch_norm")):
            for part in (result,) if isinstance(result, Tensor) else labels.tensors_in(result, 2):
                labels.note_of(part).label = label
        if self.draws.uniform and name in ("lt", "le", "gt", "ge"):
            self.draws.compared(name, args, result)
        return result

    def _of_loaded(self, kind: _Kind, args: Sequence[Any], result: Any) -> Label | None:
        """The label of what is computed from unlabelled tensors, if it sums up their rows."""
        rows = args[0] if args else None
        if not kind.reduces or self.state.calls or not isinstance(rows, Tensor) or not rows.dim():
            return None
        is_summary = isinstance(result, Tensor) and result.shape[:1] != rows.shape[:1]
        if not is_summary or rows.requires_grad or len(rows) < FEWEST_RECORDS:
            return None
        return labels.of_source(Dependency("statistic", len(rows), self.state.line()))

    def _with_tables(self, label: Label | None, args: Sequence[Any]) -> Label | None:
        """A product's label, if a factor may be a whole table that no batch or model has shown."""
        factors = [(one, labels.peek(one)) for one in args if isinstance(one, Tensor)]
        has_weights = bool(label and label.chains) or any(one.requires_grad for one, _ in factors)
        for tensor, note in factors:
            own = note and note.label
            if tensor.dim() < 2 or tensor.requires_grad or (note and note.is_weight):
                continue
            if own and (own.flags or own.chains or not (has_weights or own.sources)):
                continue
            kind: Literal["table", "statistic"] = "table" if has_weights else "statistic"
            for size in {size for size in tensor.shape if size >= FEWEST_RECORDS}:
                label = join(label, labels.of_source(Dependency(kind, size, self.state.line())))
        return label

    def _cast(self, number: Tensor, like: Tensor) -> Tensor:
        if like.dim() or not like.is_floating_point():
            return number
        cast = self.linear.copy(aten._to_copy.default, "_to_copy", [number], {"dtype": like.dtype})
        return number.to(like.dtype) if cast is None else cast

    def _read(self, values: Sequence[Any]) -> tuple[Label | None, bool, list[Tensor]]:
        """The arguments' joint label, whether any has none, and those that hold noise."""
        label, is_loaded, noisy, recent = None, False, [], self.scalars.recent
        for value in values:
            if isinstance(value, Tensor):
                note = labels.peek(value)
                other = (note.label_at(value) if note.parts else note.label) if note else None
                if note and note.spans:
                    noisy.append(value)
                is_loaded = is_loaded or other is None
            elif type(value) is float and value in recent:
                other = recent[value].label
            elif type(value) in (list, tuple) and value and type(value[-1]) is not int:
                other, has_loaded, some = self._read(value)
                is_loaded, noisy = is_loaded or has_loaded, noisy + some
            else:
                continue
            if other is not label and other is not None:
                label = other if label is None or label is CONSTANT else join(label, other)
        return label, is_loaded, noisy

    def _linear(self, func: Any, kind: _Kind, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = kind.name.removeprefix("_foreach_")
        if name.rstrip("_") in _FUSED and (spans := self.linear.spans(args[0])):
            return self._fused(name, args, kwargs) if spans[0].form.is_bare else None
        if name not in self.handlers:
            return None
        if name == kind.name:
            return self.handlers[name](func, name, args, kwargs)
        if name == "clone":
            return None
        results = []
        for place, tensor in enumerate(args[0]):
            others = [one[place] if isinstance(one, list | tuple) else one for one in args[1:]]
            single = getattr(
                getattr(aten, name), "Tensor" if others and name != "copy_" else "default"
            )
            results.append(self._run(single, _kind(single), (tensor, *others), kwargs))
        return results

    def _fused(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Noise plus a product, in one operation, as its separate parts."""
        if "out" in kwargs or not labels.is_data(self._read(args[1:])[0]):
            return None

        def run(func: Any, *operands: Any, **options: Any) -> Any:
            return self._run(func, _kind(func), operands, options)

        product, in_place = run(_FUSED[name.rstrip("_")], *args[1:3]), name.endswith("_")
        noise = run((aten.mul_ if in_place else aten.mul).Tensor, args[0], kwargs.get("beta", 1))
        alpha = kwargs.get("alpha", kwargs.get("value", 1))
        return run((aten.add_ if in_place else aten.add).Tensor, noise, product, alpha=alpha)

    def _overwrite(
        self, kind: _Kind, args: Sequence[Any], kwargs: dict[str, Any], label: Label | None
    ) -> None:
        if kind.name.endswith("batch_norm") and not (len(args) > 5 and args[5] is True):
            return
        for place, key in kind.written:
            for tensor in labels.tensors_in(
                args[place] if place < len(args) else kwargs.get(key), 2
            ):
                note = labels.note_of(tensor)
                if note.spans or kind.name in _OVERWRITES or key == "out":
                    self.linear.write(tensor, [], label)
                else:
                    note.add(label)
                self._note_update(tensor, label)

    def _note_update(self, tensor: Any, label: Label | None) -> None:
        """Keep the line at which data first reach weights without noise."""
        if label is None or not label.flags & DATA or not isinstance(tensor, Tensor):
            return
        note = labels.note_of(tensor)
        if note.is_weight and note.label and not note.label.line:
            note.label = note.label._replace(line=self.state.line())

    def _picked(self, name: str, args: Sequence[Any]) -> tuple[Any, Label | None]:
        """The arguments of an indexing, and its label if it takes a batch from a table."""
        table, state = args[0], self.state
        index = args[1][0] if name == "index" else args[-1]
        is_rows = len(args[1]) == 1 if name == "index" else name != "index_select" or args[1] == 0
        if state.calls or state.backwards or state.fetches or not is_rows or index is None:
            return args, None
        note = labels.peek(table)
        own = (note and note.label) or CONSTANT
        if index.dim() != 1 or len(table) < FEWEST_RECORDS or (note and note.is_weight):
            return args, None
        if own.flags & GRADIENT or any(batch.is_poisson for batch in own.batches):
            return args, None
        if (of_index := labels.label_of(index)) and of_index.batches:
            return args, None
        is_mask = index.dtype in (torch.bool, torch.uint8)
        given = np.flatnonzero(as_array(index)) if is_mask else as_array(index).astype(np.int64)
        rows, draw = given % len(table), None
        if (given == -1).any():  # Padding, if the other rows are a draw's.
            draw = self.batches.draw_behind(given[given != -1], len(table))
        draw = draw or self.batches.draw_behind(rows, len(table), is_mask)
        if not draw and state.has_units:  # What is picked within a user's data is no batch.
            return args, None
        padding = len(given) - len(real := np.trim_zeros(given + 1, "b") - 1)
        rows = real if not draw and padding and "jax" in sys.modules else rows
        is_batch = not is_mask and 0 < len(rows) <= len(table) / 2 and not own.chains
        if draw is None and (not is_batch or any(one.is_fetched for one in own.batches)):
            return args, None
        batch, chosen = self.batches.picked(table, rows, draw)
        batch.is_seen = True
        batch.width = len(given)
        if not np.array_equal(chosen, rows):
            chosen = np.append(chosen, given[len(rows) :])
            args = table, [torch.from_numpy(chosen).to(index.device)]
        kept = frozenset(source for source in own.sources if source.kind == "marked")
        return args, join(batch.label, Label(sources=kept, chains=own.chains, age=own.age))


@functools.lru_cache(maxsize=256)
def _reduced(label: Label) -> Label:
    return label._replace(flags=label.flags | REDUCED)
