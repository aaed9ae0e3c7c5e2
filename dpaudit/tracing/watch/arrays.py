"""NumPy's arithmetic. Noise and batches are arrays of a subclass, which is told of every operation.

A linear operation on noise is handed to torch, where it is followed. Any other is NumPy's own, and
passes on its operands' labels. A label can be lost, as among plain arrays and single numbers.
"""

import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dpaudit.tracing.watch import labels, memory, rewriting
from dpaudit.tracing.watch.batches import FEWEST_RECORDS, NORMS
from dpaudit.tracing.watch.labels import DATA, REDUCED, Label
from dpaudit.tracing.watch.scalars import Followed, Scalars
from dpaudit.tracing.watch.state import WatchState, around

_LINEAR: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "matmul": operator.matmul,
    "dot": operator.matmul,
    "stack": torch.stack,
    "concatenate": torch.cat,
    "copy": torch.clone,
    "flatten": lambda tensor: tensor.flatten().clone(),
    "astype": lambda tensor, kind: tensor.to(torch.from_numpy(np.zeros(0, kind)).dtype, copy=True),
    "reduce_add": torch.sum,
}
_SHAPE_ONLY = (
    *("shape", "ndim", "size", "result_type", "can_cast", "zeros_like", "ones_like", "empty_like"),
    *("full_like", "may_share_memory", "shares_memory", "iscomplexobj", "isrealobj"),
)
_MOVES = (
    *("getitem", "concatenate", "stack", "hstack", "vstack", "column_stack", "append", "copy"),
    *("flatten", "astype", "where", "clip", "pad", "take", "reshape", "ravel", "roll", "flip"),
    *("tile", "repeat", "nan_to_num", "round", "delete"),
)


class Array(np.ndarray):
    arrays: ClassVar["ArrayWatch"]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.arrays.ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func.__name__ in ("sum", "mean"):  # They come back as ufuncs.
            return func._implementation(*args, **kwargs)
        return self.arrays.computed(func._implementation, func.__name__, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self.arrays.read(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.arrays.write(self, index, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.arrays.leaving(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))


def _method(name: str) -> Callable[..., Any]:
    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        return self.arrays.computed(getattr(np.ndarray, name), name, (self, *args), kwargs)

    return method


for _name in ("astype", "copy", "flatten", "dot", "take", "repeat", "round", "tolist", "item"):
    setattr(Array, _name, _method(_name))


class _Table:
    """A plain array that the user's code is about to index."""

    __slots__ = ("array",)

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __getitem__(self, index: Any) -> Any:
        return Array.arrays.read(self.array, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        Array.arrays.write(self.array, index, value)


class _Records:
    """A tensor, list or data set from which the user's code may be about to take one record."""

    __slots__ = ("records",)

    def __init__(self, records: Any) -> None:
        self.records = records

    def __getitem__(self, index: Any) -> Any:
        Array.arrays.batches.fetched(self.records, index)
        return self.records[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.records[index] = value


class ArrayWatch:
    def __init__(self, state: WatchState, scalars: Scalars) -> None:
        self.state, self.scalars, self.linear = state, scalars, scalars.linear
        self.batches = self.linear.releases.batches
        self.open: list[Tensor] = []
        """Releases that may be read unseen, and are then closed when their step is over."""
        self.steps = 0
        self.foreign: tuple[Callable[[Any], Any], type] | None = None
        """What gives a tensor for an array of JAX's, and their type, once that is imported."""

    @property
    def is_idle(self) -> bool:
        return self.state.is_busy or threading.current_thread() is not threading.main_thread()

    def watch(self) -> None:
        Array.arrays, self.scalars.on_arrays = self, self.ufunc
        rewriting.hook("table", self._indexed)
        rewriting.hook("numpy", lambda function: functools.partial(self._gathered, function))
        for name in ("from_numpy", "as_tensor", "tensor"):
            around(torch, name, self._to_torch)

    def _indexed(self, value: Any) -> Any:
        if type(value) is np.ndarray or (type(value) is np.memmap and value.nbytes < 1 << 30):
            return _Table(value)
        return _Records(value) if self.batches.may_fetch_from(value) else value

    def of_tensor(self, tensor: Tensor) -> Any:
        with self.state.busy():
            values = tensor.numpy()
            memory.remember(values, labels.label_of(tensor))
            self.keep(tensor)
            return (
                _followed(values) if values.ndim else self.scalars.taken_out(tensor, values.item())
            )

    def marked(self, data: Any, label: Label) -> Any:
        """Give a label to each array in the user's data, and return those data."""
        if type(data) in (list, tuple) and data and not isinstance(data[0], int | float | str):
            return type(data)(self.marked(part, label) for part in data)
        if type(data) is dict:
            return {key: self.marked(part, label) for key, part in data.items()}
        if memory.is_numeric(data) and type(data) in (np.ndarray, Array):
            data = np.array(data)  # Memory of its own, as it may be a part of a larger table.
            memory.note_of(data).label = label
            memory.seen(data := data.view(Array), is_lasting=True)
            return data
        is_foreign = self.foreign and isinstance(data, self.foreign[1])
        for tensor in labels.tensors_in(
            self.foreign[0](data) if self.foreign and is_foreign else data
        ):
            note = labels.note_of(tensor)
            note.label, note.spans = label, []
        return data

    def leaving(self, array: np.ndarray) -> np.ndarray:
        """The plain array, for something that reads it out of sight."""
        if not self.is_idle:
            with self.state.busy():
                self._use(array)
        return np.asarray(array)

    def ufunc(self, ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{method}_{ufunc.__name__}"
        is_pointwise = method == "__call__" and not ufunc.signature
        return self.computed(getattr(ufunc, method), name, args, kwargs, is_pointwise)

    def computed(
        self, call: Any, name: str, args: Any, kwargs: dict[str, Any], is_pointwise: bool = False
    ) -> Any:
        def native() -> Any:
            return call(*_plain(args), **{key: _plain(one) for key, one in kwargs.items()})

        if self.is_idle or name in _SHAPE_ONLY:
            return native()
        self.state.operations += 1
        operands = list(_operands([args, *(v for k, v in kwargs.items() if k != "out")]))
        is_noisy = name in _LINEAR and any(map(_is_noisy, operands))
        if is_noisy and (result := self._linear(name, args, kwargs)) is not None:
            return result
        with self.state.busy():
            result = native()
            parts = result if isinstance(result, list | tuple) else [result]
            first = next((one for one in operands if isinstance(one, np.ndarray)), None)
            if "out" in kwargs or not all(_is_view(part, first) for part in parts[:1]):
                is_sum = name == "add" and self.batches.is_of_batch(1)  # One record at a time.
                is_sum |= name in ("add", "subtract") and self.state.has_units
                label = self._joined(operands, is_sum or not (is_pointwise or name in _MOVES))
                if name in NORMS:
                    self.batches.count_norms(label, np.size(result))
                self._label(args[:1] if name == "copyto" else parts[:64], label, "out" in kwargs)
        if isinstance(result, list | tuple) and name != "tolist" and type(result) in (list, tuple):
            return type(result)(map(_followed, result))
        return _followed(result)

    def _joined(self, operands: Sequence[Any], reduces: bool) -> Label | None:
        label, is_bare = None, False
        for one in operands:
            is_bare |= self._use(one)
            label = labels.join(
                label, one.label if isinstance(one, Followed) else memory.label_of(one)
            )
        is_summary = reduces and label and label.flags & DATA
        return label._replace(flags=label.flags | REDUCED) if label and is_summary else label

    def _label(self, arrays: Sequence[Any], label: Label | None, is_old: bool) -> None:
        for array in filter(memory.is_numeric, arrays if label else ()):
            note = memory.note_of(array)
            if is_old and note.spans:
                self._use(array)
                note.spans = []
            note.add(label)
            memory.seen(array)
            memory.remember(array, note.label)

    def _use(self, one: Any) -> bool:
        if not _is_noisy(one):
            return False
        if isinstance(one, Followed):
            return one.tensor is not None and self.linear.use(one.tensor)
        tensor = memory.shadow(one)
        return (
            self.linear.use(tensor)
            if tensor is not None
            else self.linear.use_all(memory.note_of(one))
        )

    def _linear(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result as torch computes it, or None if that cannot be asked of torch."""
        (target,), axis = kwargs.get("out", (None,)), kwargs.get("axis")
        unusual = {k for k, v in kwargs.items() if v is not None and v is not (k == "where")}
        if unusual - {"out", "axis", "casting", "subok", "copy", "order"}:
            return None
        with self.state.busy():
            operands = [self._tensor(one) for one in args[: 1 if name == "copy" else None]]
            into = None if target is None else memory.shadow(target)
            if any(one is None for one in operands) or (target is not None and into is None):
                return None
            if name in ("add", "subtract"):
                self._presume(operands, is_in_place=target is args[0])
            elif name in ("matmul", "dot"):
                if not all(isinstance(one, Tensor) and 0 < one.dim() < 3 for one in operands):
                    return None
                if operands[0].dtype != operands[1].dtype:
                    return None
        result = _LINEAR[name](*operands, *([] if axis is None else [axis]))
        if into is not None:
            result = into.copy_(result)
        found = self.of_tensor(result)
        return found if target is None else target.view(Array)

    def _tensor(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return memory.shadow(value)
        if isinstance(value, list | tuple):
            parts = [memory.shadow(one) if isinstance(one, np.ndarray) else None for one in value]
            return None if any(one is None for one in parts) else parts
        if isinstance(value, Followed):
            return self.scalars.as_tensor(value)
        return value.item() if isinstance(value, np.generic) else value

    def _presume(self, operands: list[Any], is_in_place: bool) -> None:
        """Take an array that lost its label for a sum of data, if it is added to fresh noise.

        If it is public, pinning it does no harm, and no record moves it.
        """
        for side, other in enumerate(operands):
            spans = self.linear.spans(operands[1 - side])
            if not spans or not isinstance(other, Tensor) or self.linear.spans(other):
                continue
            form, label = spans[0].form, labels.label_of(other)
            is_fresh = form.is_bare and (not form.sums or (is_in_place and side == 1))
            is_sum = other.any() or self.linear.releases.is_known_place()
            if is_fresh and is_sum and not labels.is_data(label):
                is_early = any(draw.is_early for draw, *_ in form.noise)
                sites = {draw.site for draw, *_ in form.noise}
                if (
                    is_early and not self.linear.is_early_sum
                ) or sites & self.state.spec.directions:
                    continue
                self.state.ledger.presumed |= sites
                operands[side] = other = other.clone()
                labels.note_of(other).label = self.linear.releases.presumed(label, other.shape)

    def keep(self, tensor: Tensor) -> None:
        """Hold on to a tensor, if it has a release that may be read unseen."""
        if len(self.state.ledger.steps) != self.steps:
            self.steps = len(self.state.ledger.steps)
            self.open = [one for one in self.open[::-1] if not self._is_closed(one)][::-1]
        if (note := labels.peek(tensor)) and any(span.form.sums for span in note.spans):
            self.open.append(tensor)

    def _is_closed(self, tensor: Tensor) -> bool:
        sums = [one for span in labels.note_of(tensor).spans for one, *_ in span.form.sums]
        if all(one.is_used for one in sums):
            return True
        if is_over := all(one.step is not self.state.ledger.steps[-1] for one in sums):
            self.linear.use(tensor)
        return is_over

    def read(self, table: np.ndarray, index: Any) -> Any:
        rows, *rest = index if type(index) is tuple and index else (index,)
        is_one = isinstance(rows, int | np.integer) and not rest
        if is_one and table.ndim and self.batches.holds(int(rows), len(table)):
            return self.read(table, [rows])[0]
        if isinstance(rows, int | np.integer | slice) and not memory.peek(table):
            return np.asarray(table)[index]
        if self.is_idle or self.state.calls or self.state.fetches:
            return np.asarray(table)[index]
        is_plain = all(
            one is Ellipsis or (type(one) is slice and one == slice(None)) for one in rest
        )
        if is_plain and (picked := self._picked(table, rows)) is not None:
            return picked
        return self.computed(operator.getitem, "getitem", (table, index), {})

    def _picked(self, table: np.ndarray, rows: Any) -> Any:
        """Rows of a table are taken by torch, where a batch is recognised and designed."""
        is_many = isinstance(rows, list) or getattr(rows, "ndim", 0) == 1
        if not is_many or not table.ndim or len(table) < FEWEST_RECORDS:
            return None
        with self.state.busy():
            label = memory.label_of(rows) if isinstance(rows, np.ndarray) else None
            rows = np.asarray(rows) if len(rows) else np.zeros(0, np.int64)
            is_mask = rows.dtype == bool and len(rows) == len(table)
            is_rows = rows.dtype.kind in "iu" and abs(rows.astype(int)).max(initial=0) < len(table)
            if (
                rows.ndim != 1
                or not (is_mask or is_rows)
                or (tensor := memory.shadow(table)) is None
            ):
                return None
            index = torch.from_numpy(rows.astype(bool if is_mask else np.int64))
            labels.note_of(index).label = label
        picked = tensor[index]
        with self.state.busy():
            return _followed(picked.numpy())

    def write(self, target: np.ndarray, index: Any, value: Any) -> None:
        operands = [] if self.is_idle or not memory.is_numeric(target) else list(_operands(value))
        if (
            operands
            and _is_noisy(value)
            and isinstance(part := np.asarray(target)[index], np.ndarray)
        ):
            with self.state.busy():
                into = memory.shadow(part) if _is_view(part, target) else None
                source = self._tensor(value)
            if into is not None and source is not None:
                self.of_tensor(into.copy_(source))
                return
        np.asarray(target)[index] = value
        if operands:
            with self.state.busy():
                self._label([target], self._joined(operands, reduces=False), is_old=False)

    def _gathered(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A call that would read followed arrays unseen."""
        first = args[0] if args and not self.is_idle else None
        if isinstance(first, list | tuple) and any(isinstance(one, Array) for one in first):
            if len({np.shape(one) for one in first}) == 1:
                args = (first := np.stack(first), *args[1:])
        elif isinstance(first, list) and _are_followed_numbers(first):
            with self.state.busy():
                parts = [torch.as_tensor(self._tensor(one), dtype=torch.float64) for one in first]
            args = (first := self.of_tensor(torch.stack(parts)), *args[1:])
        if isinstance(first, Array) and function in (np.array, np.asarray):
            kind = kwargs.get("dtype", args[1] if args[1:] else None) or first.dtype
            if not (kwargs.keys() - {"dtype"} or args[2:]):
                return (
                    first if function is np.asarray and kind == first.dtype else first.astype(kind)
                )
        return function(*args, **kwargs)

    def _to_torch(self, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        data: Any = args[0] if args and not self.is_idle else None
        if memory.is_numeric(data) and not memory.peek(data) and self.state.has_begun:
            data = memory.like(data)  # A library may have copied it unseen.
        if not isinstance(data, np.ndarray) or not memory.peek(data):
            return convert(*args, **kwargs)
        with self.state.busy():
            made, tensor = convert(*args, **kwargs), memory.shadow(data)
        if tensor is None or made.requires_grad:
            with self.state.busy():
                labels.note_of(made).label = self._joined([data], reduces=False)
            return made
        return (
            tensor
            if made.data_ptr() == tensor.data_ptr()
            else made.copy_(tensor.reshape(made.shape))
        )


def _are_followed_numbers(values: list[Any]) -> bool:
    is_any = any(isinstance(one, Followed) for one in values)
    return is_any and all(isinstance(one, int | float) for one in values)


def _operands(value: Any, depth: int = 3) -> Iterator[Any]:
    if isinstance(value, Followed) or memory.is_numeric(value):
        yield value
    elif depth and isinstance(value, list | tuple):
        for part in value:
            yield from _operands(part, depth - 1)


def _plain(value: Any) -> Any:
    if isinstance(value, Array):
        return np.asarray(value)
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.plain if isinstance(value, Followed) else value


def _followed(value: Any) -> Any:
    """The array as one that is followed, if anything is known of it."""
    note = memory.peek(value) if type(value) is np.ndarray else None
    label = note and note.label
    is_known = note and (note.spans or (label and (label.flags or label.chains or label.sources)))
    if is_known:
        memory.seen(value := value.view(Array))
    return value


def _is_noisy(value: Any) -> bool:
    if isinstance(value, Followed):
        return value.tensor is not None
    return isinstance(value, np.ndarray) and bool((note := memory.peek(value)) and note.spans)


def _is_view(part: Any, whole: Any) -> bool:
    is_array = isinstance(part, np.ndarray) and whole is not None
    return is_array and np.may_share_memory(np.asarray(part), np.asarray(whole))
