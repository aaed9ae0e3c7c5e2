"""What each tensor's memory depends on. A label follows the data from operation to operation."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpaudit.tracing.ledger import Dependency

DATA, REDUCED, GRADIENT = 1, 2, 4
"""It depends on data without noise; on more than single entries of them; on a backward pass."""
MOST_BATCHES, _MOST_PARTS = 1024, 512


class Label(NamedTuple):
    flags: int = 0
    batches: frozenset[Any] = frozenset()
    sources: frozenset[Dependency] = frozenset()
    chains: frozenset[int] = frozenset()
    """The trainings whose releases it depends on."""
    age: int = 0
    """The longest series of releases behind it."""
    line: str = ""
    """Where data reached weights without noise."""


CONSTANT = Label()
"""The label of what the program made from nothing. What it loaded has no label."""


@functools.lru_cache(maxsize=512)
def join(a: Label | None, b: Label | None) -> Label | None:
    if a is None or b is None:
        return a or b
    batches = a.batches | b.batches if len(a.batches) + len(b.batches) <= MOST_BATCHES else None
    return Label(
        a.flags | b.flags,
        max(a.batches, b.batches, key=len) if batches is None else batches,
        a.sources | b.sources,
        a.chains | b.chains,
        max(a.age, b.age),
        a.line or b.line,
    )


def of_source(source: Dependency, flags: int = 0) -> Label:
    return Label(flags, sources=frozenset([source]))


MARKED = of_source(Dependency("marked"), DATA)


def is_data(label: Label | None) -> bool:
    return label is not None and bool(label.flags & DATA)


def may_be_data(label: Label | None) -> bool:
    """That, or whether it comes from what may be a whole table."""
    return label is not None and (is_data(label) or any(s.kind == "table" for s in label.sources))


class Note:
    """What is known of one block of memory, which its views share."""

    __slots__ = (
        "batches",
        "beside_parts",
        "is_weight",
        "label",
        "origin",
        "parts",
        "spans",
        "tables",
    )

    def __init__(self) -> None:
        self.label: Label | None = None
        self.spans: list[Any] = []
        """The stretches that hold Gaussian noise which no release has used up."""
        self.parts: dict[tuple[int, int], Label | None] = {}
        """The stretches that were overwritten one by one, each with its own label."""
        self.beside_parts: Label | None = None
        """The label that they go with. They are void once it is replaced."""
        self.is_weight = False
        self.origin: Callable[[], Any] | None = None
        """What gives the NumPy array that owns this memory, or that it is a copy of."""
        self.batches: frozenset[Any] = frozenset()
        """For weights, the batches that changed them. These do not pass to what reads them."""
        self.tables: dict[Any, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def set(self, label: Label | None) -> None:
        if self.is_weight and label is not None and (label.batches or label.flags & GRADIENT):
            self.batches = (
                (self.batches | label.batches) if len(self.batches) < 64 else self.batches
            )
            label = label._replace(flags=label.flags & ~GRADIENT, batches=frozenset())
        self.label = label
        if self.parts:
            self.parts = {}

    def add(self, label: Label | None) -> None:
        parts = self.parts if self.label is self.beside_parts else {}
        self.set(join(self.label, label))
        if parts:
            self.parts = {place: join(own, label) for place, own in parts.items()}
            self.beside_parts = self.label

    def set_part(self, start: int, stop: int, size: int, label: Label | None) -> None:
        """Overwrite a stretch of a buffer of `size` entries, as of all a model's gradients."""
        parts = self.parts if self.label is self.beside_parts else {}
        self.set(join(self.label, label))
        if self.is_weight or len(parts) > _MOST_PARTS or not is_data(self.label):
            return
        if (start, stop) not in parts:
            parts = {(a, b): own for (a, b), own in parts.items() if b <= start or stop <= a}
        parts[start, stop] = label
        if sum(b - a for a, b in parts) == size:
            self.label = functools.reduce(join, parts.values())
        self.parts, self.beside_parts = parts, self.label

    def label_at(self, tensor: Tensor) -> Label | None:
        """That of a view of it."""
        if not self.parts or self.label is not self.beside_parts:
            return self.label
        start, stop = extent(local(tensor))
        if (start, stop) in self.parts:
            return self.parts[start, stop]
        inside = [(a, b) for a, b in self.parts if a < stop and start < b]
        if not inside or sum(min(b, stop) - max(a, start) for a, b in inside) < stop - start:
            return self.label
        return functools.reduce(join, map(self.parts.get, inside))


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor)


def extent(tensor: Tensor) -> tuple[int, int]:
    """The stretch of its memory that a tensor may cover."""
    start = int(tensor.storage_offset())
    return (start, start + tensor.numel()) if is_dense(tensor) else (0, 1 << 62)


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that `vmap` or `grad` has wrapped, or this rank's part of a sharded one."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return local(tensor)


def is_sharded(kind: type) -> bool:
    return kind.__name__ in ("DTensor", "AsyncCollectiveTensor")


def local(tensor: Tensor) -> Tensor:
    while is_sharded(type(tensor)):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])  # type: ignore[attr-defined]
    return tensor


def _memory(tensor: Tensor) -> Any:
    try:
        if type(tensor) is not Tensor:
            tensor = local(tensor)
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError, ValueError):  # It is sparse, lazy or wrapped.
        return tensor if (inner := unwrapped(tensor)) is tensor else _memory(inner)


def peek(tensor: Tensor) -> Note | None:
    return _memory(tensor).__dict__.get("_dpaudit")


def note_of(tensor: Tensor) -> Note:
    held = _memory(tensor).__dict__
    if (note := held.get("_dpaudit")) is None:
        note = held["_dpaudit"] = Note()
    return note


def attach(tensor: Tensor, note: Note) -> None:
    _memory(tensor).__dict__["_dpaudit"] = note


def label_of(tensor: Tensor) -> Label | None:
    return note.label_at(tensor) if (note := peek(tensor)) else None


def tensors_in(value: Any, depth: int = 5) -> Iterator[Tensor]:
    """The tensors in a batch or a checkpoint, however it is nested."""
    if isinstance(value, Tensor):
        yield local(value)
    elif depth and not isinstance(value, str | bytes | int | float | type):
        if isinstance(value, torch.nn.Module):
            value = [*value.parameters(), *value.buffers()]
        elif hasattr(value, "keys") and hasattr(value, "values") and callable(value.values):
            value = list(value.values())
        elif not isinstance(value, list | tuple):
            value = list(getattr(value, "__dict__", {}).values()) if depth > 3 else ()
        for part in value:
            yield from tensors_in(part, depth - 1)
