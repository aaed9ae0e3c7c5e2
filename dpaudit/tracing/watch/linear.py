"""Linear operations on noise. Adding data to it opens a release, and any other use closes it."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.tracing.ledger import Dependency
from dpaudit.tracing.watch import forms, labels
from dpaudit.tracing.watch.forms import Span
from dpaudit.tracing.watch.labels import (
    CONSTANT,
    DATA,
    GRADIENT,
    REDUCED,
    Label,
    Note,
    extent,
    is_dense,
)
from dpaudit.tracing.watch.releases import Releases
from dpaudit.tracing.watch.state import WatchState

_MOST_DRAWS = 4096
ADDITIONS = {"add": 1, "add_": 1, "sub": -1, "sub_": -1, "rsub": -1}
SCALINGS = ("mul", "mul_", "div", "div_", "neg", "neg_")
COPIES = ("clone", "_to_copy", "copy_")
JOININGS = ("cat", "stack", "sum", "mean")


def _order(tensor: Tensor) -> tuple[int, ...]:
    """Its dimensions, in the order in which they lie in memory."""
    return tuple(sorted((d for d, n in enumerate(tensor.shape) if n > 1), key=tensor.stride)[::-1])


def _flat(tensor: Tensor, like: Tensor) -> Tensor:
    if like.is_contiguous() and tensor.shape == like.shape:
        return tensor.reshape(-1)
    order = _order(like)
    ones = [d for d in range(like.dim()) if d not in order]
    return tensor.expand(like.shape).permute((*ones, *order)).reshape(-1)


def _size(first: Tensor, second: Tensor | None = None) -> int:
    """The number of entries in an element-wise result."""
    if second is None or first.shape == second.shape:
        return first.numel()
    return torch.broadcast_shapes(first.shape, second.shape).numel()


def _has_sums(spans: Sequence[Span]) -> bool:
    return any(span.form.sums for span in spans)


class Linear:
    """Each operation returns None, having changed nothing, if it is not linear in the noise."""

    def __init__(self, state: WatchState, releases: Releases) -> None:
        self.state, self.releases = state, releases
        self.unused: dict[int, weakref.ref[Any]] = {}
        """The memory that may hold an open release, oldest first."""

    def spans(self, tensor: Any) -> list[Span] | None:
        """Those that cover a tensor, from its first entry, if there is noise in it to follow."""
        if not isinstance(tensor, Tensor) or not (note := labels.peek(tensor)) or not note.spans:
            return None
        if any(draw.is_early and draw.is_seen for draw, *_ in note.spans[0].form.noise):
            self.use(
                tensor
            )  # These are starting weights or made-up data, of which a copy was used.
            return None
        start, stop = extent(tensor)
        found = [p for s in forms.within(note.spans, start, stop) for p in forms.pieces(s)]
        if found and not any(span.form.noise or span.form.sums for span in found):
            note.spans = forms.outside(note.spans, start, stop)
            return None
        is_whole = sum(span.length for span in found) == stop - start
        if found and (not is_whole or len(found[0].form.noise) > _MOST_DRAWS):
            self.use(tensor)
        return [span.moved(-start) for span in found] if found and is_whole else None

    def write(self, tensor: Tensor, spans: Sequence[Span], label: Label | None) -> Tensor:
        """Record the new content of a tensor."""
        note, (start, stop) = labels.note_of(tensor), extent(tensor)
        kept = forms.outside(note.spans, start, stop)
        note.spans = sorted([*kept, *(span.moved(start) for span in spans)], key=lambda s: s.start)
        if tensor.nbytes == tensor.untyped_storage().nbytes():
            note.set(label)
        elif is_dense(tensor):
            note.set_part(start, stop, tensor.untyped_storage().nbytes() // tensor.itemsize, label)
        else:
            note.add(label)
        if _has_sums(spans):
            self.unused.pop(id(note), None)
            self.unused[id(note)] = weakref.ref(
                tensor.untyped_storage(), self._forgetting(id(note))
            )
        return tensor

    def _forgetting(self, key: int) -> Callable[[Any], None]:
        return lambda ref: self.unused.get(key) is ref and self.unused.pop(key)  # type: ignore[return-value]

    def use(self, tensor: Tensor) -> bool:
        """Close what a tensor holds. Returns whether that was a sum with nothing public in it."""
        if not (note := labels.peek(tensor)) or not note.spans:
            return False
        start, stop = extent(tensor)
        spans = forms.within(note.spans, start, stop) if self.state.spec.pins_weights else []
        sums = [one for span in spans for one, *_ in span.form.sums if not one.is_used]
        is_bare = self._use(note, start, stop)
        if sums and not (self.state.ledger.has_modules or self.state.spec.keeps_shapes):
            self.releases.pin_used(sums[0], tensor)
        return is_bare

    def use_all(self, note: Note) -> bool:
        return self._use(note, 0, 1 << 62)

    def _use(self, note: Note, start: int, stop: int) -> bool:
        inside, kept = forms.within(note.spans, start, stop), []
        note.spans = forms.outside(note.spans, start, stop)
        for span in (piece for whole in inside for piece in forms.pieces(whole)):
            form = span.form
            if (form.noise or form.sums) and (fault := self.releases.use(span)):
                note.add(labels.of_source(fault))
            # Noise that was only looked at, as for its norm, can still be added to a sum.
            is_fresh = form.is_bare and not any(draw.is_early for draw, *_ in form.noise)
            if form.noise and is_fresh and not (form.sums or note.is_weight):
                kept.append(span)
        note.spans = sorted(note.spans + kept, key=lambda span: span.start)
        return any(span.form.is_bare for span in inside)

    def finish(self) -> None:
        """Close the releases that nothing used, but not the earlier values of one that was."""
        for ref in reversed([*self.unused.values()]):
            note = (storage := ref()) and storage.__dict__.get("_dpaudit")
            for span in note.spans[:] if note else ():
                if note.is_weight or not all(one.is_used for one, *_ in span.form.sums):
                    self._use(note, span.start, span.stop)

    def _aligned(self, tensor: Tensor, spans: list[Span], like: Tensor) -> list[Span] | None:
        """The spans of an operand, in the order of the result's memory."""
        if tensor.numel() != like.numel():
            return None
        if tensor.is_contiguous() and like.is_contiguous():
            return spans
        if (order := _order(tensor.expand(like.shape))) == _order(like):
            return spans
        if len(spans) == 1 and not spans[0].form.sums:
            return [spans[0]._replace(form=spans[0].form.reordered((order, _order(like))))]
        return None

    def copy(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        source = args[1] if name == "copy_" else args[0]
        kind = args[0].dtype if name == "copy_" else kwargs.get("dtype") or source.dtype
        if not (spans := self.spans(source)) or not kind.is_floating_point:
            return None
        if name == "copy_" and not (is_dense(args[0]) and self._aligned(source, spans, args[0])):
            return None
        label, result = labels.label_of(source), func(*args, **kwargs)
        if (moved := self._aligned(source, spans, result)) is None:
            self.use(source)
        return self.write(result, moved or [], label)

    def scale(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value, factor = args[0], -1.0 if name.startswith("neg") else args[1]
        if name.startswith("mul") and self.spans(factor) and not self.spans(value):
            value, factor = factor, value
        if kwargs.keys() - {"out"} or not (spans := self.spans(value)) or self.spans(factor):
            return None
        if kwargs and not (is_dense(kwargs["out"]) and kwargs["out"].shape == value.shape):
            return None
        label, is_uneven = labels.label_of(value), False
        if isinstance(factor, Tensor):
            if _size(value, factor) != value.numel():
                return None
            label, sizes = labels.join(label, labels.label_of(factor)), factor
            if factor.numel() > 1:
                is_bare = all(span.form.is_bare for span in spans) and not _has_sums(spans)
                if not is_bare or (labels.is_data(label) and factor.dtype != torch.bool):
                    return None
                if is_uneven := bool((factor != factor.reshape(-1)[0]).any()):
                    sizes = factor[factor != 0].float().abs().sort(descending="div" in name)[0]
            factor = float(sizes.reshape(-1)[0])
        if isinstance(factor, complex) or not math.isfinite(factor) or not is_dense(args[0]):
            return None
        if name.startswith("div") and not (factor := factor and 1 / factor):
            return None
        spans, label = forms.scaled(spans, float(factor)), label if factor else _released(label)
        if is_uneven:
            spans = [span._replace(form=replace(span.form, is_uneven=True)) for span in spans]
        if name.endswith("_") and not self._aligned(value, spans, args[0]):
            return None
        result = func(*args, **kwargs)
        if (moved := self._aligned(value, spans, result)) is None:
            self.use(value)
        return self.write(result, moved or [], label)

    def join(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Concatenate, stack, sum or average, along the first dimension."""
        parts = list(args[0]) if name in ("cat", "stack") else [args[0]]
        along = args[1] if len(args) > 1 else 0 if parts[0] is not args[0] else None
        is_first = along in (0, [0]) or (parts[0].dim() == 1 and along in (None, -1, [-1], []))
        found = [self.spans(part) if part.is_contiguous() else None for part in parts]
        if "out" in kwargs or not is_first or not all(found) or not parts[0].numel():
            return None
        result, label, spans = func(*args, **kwargs), None, list[Span]()
        for part, some in zip(parts, found, strict=True):
            label = labels.join(label, labels.label_of(part))
            spans += [span.moved(spans[-1].stop if spans else 0) for span in some or ()]
        if name in ("sum", "mean"):
            width, whole = result.numel(), spans
            rows = whole[-1].stop // width
            spans = forms.mixed(whole, width, [1 if name == "sum" else 1 / rows] * rows)
            label = _released(label) if _has_sums(spans) else label
        return self.write(result, spans, label)

    def moved(
        self, result: Tensor, parts: Sequence[Tensor], places: np.ndarray, label: Label | None
    ) -> Tensor:
        """Record a tensor whose entries are those at `places` of some tensors, laid end to end."""
        whole, start = list[Span](), 0
        for part in parts:
            spans = self.spans(part) if part.is_contiguous() else None
            spans = spans or ([] if part.any() else [Span(0, part.numel(), forms.NOTHING)])
            whole, start = whole + [span.moved(start) for span in spans], start + part.numel()
        ends = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist(), len(places)]
        spans = [
            span.moved(first - int(places[first]))
            for first, last in itertools.pairwise(ends[:_MOST_DRAWS])
            for span in forms.within(whole, int(places[first]), int(places[last - 1]) + 1)
        ]
        if sum(span.length for span in spans) < len(places):
            for part in parts:
                self.use(part)
                label = labels.join(label, labels.label_of(part))
            spans = []
        return self.write(result, spans, label)

    def mix(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A public matrix times rows of noise, as correlates the noise of several steps."""
        matrix, rows = args
        is_public = not labels.is_data(labels.label_of(matrix)) and not self.state.calls
        if kwargs or not is_public or len(matrix) not in (1, len(rows)) or self.spans(matrix):
            return None
        spans = self.spans(rows) if rows.is_contiguous() and len(rows) <= _MOST_DRAWS else None
        if not spans or _has_sums(spans) or not all(span.form.is_bare for span in spans):
            return None
        width = rows.shape[1]
        mixed = [
            span.moved(place * width)
            for place, factors in enumerate(matrix.tolist())
            for span in forms.mixed(spans, width, factors)
        ]
        label = labels.join(labels.label_of(matrix), labels.label_of(rows))
        return self.write(func(*args), mixed, label)

    def add(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        alpha = ADDITIONS[name] * kwargs.get("alpha", args[2] if len(args) > 2 else 1)
        operands, factors = [args[0], args[1]], [1.0, float(alpha)][:: -1 if name == "rsub" else 1]
        target = kwargs.get("out", args[0] if name.endswith("_") else None)
        found = [self.spans(one) for one in operands]
        is_apart = all(found) and _steps(found[0]) and _steps(found[1]) - _steps(found[0])
        if is_apart and not _are_shares(found[0] + found[1]):  # type: ignore[operator]
            self.use(operands[0])  # Two steps' releases stay apart.
            found[0] = None
        tensors = [one for one in operands if isinstance(one, Tensor)]
        size = _size(*tensors)
        if not any(found) or any(
            s and one.numel() != size for s, one in zip(found, operands, strict=True)
        ):
            return None
        result = func(*args, **kwargs) if target is None else None
        like = result if target is None else target
        assert like is not None
        for side, one in enumerate(operands):
            found[side] = found[side] and self._aligned(one, found[side], like)  # type: ignore[arg-type]
            if found[side] is None or not is_dense(like) or like.numel() != size:
                found[side] = None
                if isinstance(one, Tensor):
                    self.use(one)
        label = None
        for one in tensors:
            label = labels.join(label, labels.label_of(one))
        parts = [forms.scaled(s, f) for s, f in zip(found, factors, strict=True) if s]
        spans = forms.summed(*parts) if len(parts) == 2 else next(iter(parts), [])

        def compute() -> Tensor:
            return func(*args, **kwargs) if result is None else result

        if len(parts) != 1:
            if _has_sums(spans):
                label = self._merged(operands, found)
            return self.write(compute(), spans, label)
        side = 0 if found[0] else 1
        noise, addend, factor = operands[side], operands[1 - side], factors[1 - side]
        data = self._as_data(addend, spans, factor, target is not None, size)
        if data is None or not all(span.form.noise for span in spans):
            return self._plain(noise, addend, spans, label, compute)
        addend = addend if isinstance(addend, Tensor) else like.new_tensor(addend)
        holes = noise == 0 if spans[0].form.is_uneven and not _has_sums(spans) else None
        exposed = holes is not None and bool((holes & (addend != 0)).any())
        deviation, noise_label = spans[0].form.deviation, labels.label_of(noise)
        flat, is_weight = _flat(addend, like), labels.note_of(addend).is_weight
        spans, one, released = self.releases.add(
            spans, flat if factor == 1 else factor * flat, data
        )
        result = compute()
        if (pinned := self.releases.pin(one, result, deviation, is_weight)) is not None:
            pinned = pinned.to(result)
            result.copy_(pinned if holes is None else torch.where(holes, result, pinned))
        self.releases.remember(one, result)
        unpinned = labels.join(noise_label, data if exposed else None)
        label = _released(labels.join(released, unpinned)) if labels.is_data(unpinned) else released
        return self.write(result, spans, label)

    def _merged(self, operands: Sequence[Tensor], found: Sequence[Any]) -> Label | None:
        """The label of a sum of two noisy values. Noise that joins a release is a part of it."""
        first, second = (
            labels.label_of(one) if _has_sums(spans) else _released(labels.label_of(one))
            for one, spans in zip(operands, found, strict=True)
        )
        return labels.join(first, second)

    @property
    def is_early_sum(self) -> bool:
        """Whether noise that precedes any batch or call of a model can be that of a release."""
        return self.state.spec.sums_everything and bool(self.state.ledger.marked)

    def _as_data(
        self, addend: Any, spans: list[Span], factor: float, in_place: bool, size: int
    ) -> Label | None:
        """The label of what is added to noise, if it is a sum that the noise protects."""
        note = labels.peek(addend) if isinstance(addend, Tensor) else None
        label, state = (note and note.label_at(addend)) or CONSTANT, self.state
        signs = [c for span in spans for c in span.form.sums.values()]
        if note and note.is_weight:
            if signs or not note.batches or not label.flags:
                return None
            label, note.batches = label._replace(batches=note.batches), frozenset()
            return label
        if type(addend) is float and spans[0].form.is_bare and self.releases.is_known_place():
            return label  # A plain number, in a sum that began as its noise.
        if signs and not in_place and signs[0] * factor < 0:
            return None  # The sum is taken out again, as to log the noise.
        if signs and all(label.age > one.age for span in spans for one, *_ in span.form.sums):
            return None  # It was computed with this step's weights, as when a bias is added.
        is_sampled = any(one.step.rate for span in spans for one, *_ in span.form.sums)
        if is_sampled and not label.batches and "marked" not in {s.kind for s in label.sources}:
            return None  # It may be public, and is no part of the batch's sum.
        if label.flags & GRADIENT and (label.flags & DATA or not signs):
            return label
        is_inside = state.calls or state.fetches or state.losses
        is_early = any(draw.is_early for draw, *_ in spans[0].form.noise)
        if is_inside or (is_early and not (self.is_early_sum or label.batches)):
            return None
        if label.flags & DATA and label.flags & REDUCED and (size == 1 or not addend.requires_grad):
            return label
        if size > 1 and not (signs or label.flags):
            return self.releases.of_no_gradient()
        # A number whose label was lost on its way through Python.
        is_number = size == 1 and not signs and not label.chains
        return label if is_number and (addend != 0 or self.releases.is_known_place()) else None

    def _plain(
        self, noise: Tensor, addend: Any, spans: list[Span], label: Label | None, compute: Any
    ) -> Tensor:
        """Noise plus something that it does not protect."""
        note = labels.peek(addend) if isinstance(addend, Tensor) else None
        if (
            isinstance(addend, Tensor)
            and not _has_sums(spans)
            and not (note and note.label is CONSTANT)
        ):
            self.state.note_noise(addend.shape)
            if self.state.has_begun and spans[0].form.is_bare and not self.state.calls:
                early = (draw.line for draw, *_ in spans[0].form.noise if draw.is_early)
                self.state.ledger.loose_noise = self.state.ledger.loose_noise or next(early, "")
        if note and labels.is_data(note.label_at(addend)) and not note.is_weight:
            self.use(noise)
            spans = []
        elif any(span.form.is_bare for span in spans):
            is_tensor = isinstance(addend, Tensor)
            if (note and note.is_weight) or (bool(addend.any()) if is_tensor else addend):
                spans = [span._replace(form=replace(span.form, is_bare=False)) for span in spans]
        return self.write(compute(), spans, label)


def _steps(spans: Sequence[Span] | None) -> set[int]:
    return {id(one.step) for span in spans or () for one, *_ in span.form.sums}


def _are_shares(spans: Sequence[Span]) -> bool:
    """Whether they are unread sums of different tables' batches, taken at the same weights."""
    sums = [one for span in spans for one, *_ in span.form.sums]
    if any(one.is_used or one.age != sums[0].age or not one.step.rate for one in sums):
        return False
    tables = [
        name for step in {id(one.step): one.step for one in sums}.values() for name in step.tables
    ]
    is_unseen = (
        all(isinstance(name, tuple) and name[1] < 0 for name in tables) and sums[0].is_of_device
    )
    return all(span.form.is_bare for span in spans) and (is_unseen or len({*tables}) == len(tables))


def _released(label: Label | None) -> Label | None:
    """The label without the draws that are a release's noise."""
    if label is None:
        return None
    return label._replace(sources=frozenset(s for s in label.sources if s.kind != "draw"))


def unfollowed(line: str) -> Label:
    """The label of data that joined noise in a way that is not followed."""
    return labels.of_source(Dependency("draw", None, line))
