"""Numbers that leave their tensors."""

import collections
import dis
import math
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.branches import Branches
from dpaudit.tracing.watch.labels import Label
from dpaudit.tracing.watch.linear import Linear
from dpaudit.tracing.watch.state import WatchState, around

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_FINITENESS = ("isnan", "isinf", "isfinite")
_UFUNCS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"}
_COMPARE = dis.opmap["COMPARE_OP"]


class Followed:
    """A Python number with a label. If it holds noise, `tensor` has its value and its form."""

    scalars: "Scalars"
    label: Label | None
    tensor: Tensor | None
    is_read = False

    @property
    def plain(self) -> Any:
        return float.__float__(self) if isinstance(self, float) else int.__int__(self)  # type: ignore[arg-type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.plain), (self.plain,)

    def __hash__(self) -> int:
        return hash(self.plain)


def _method(name: str, is_reversed: bool = False) -> Callable[..., Any]:
    def method(self: Followed, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        others = tuple(float(one) if type(one) is np.float64 else one for one in others)
        operands = [self, *others][:: -1 if is_reversed else 1]
        return self.scalars.computed(name, operands, sys._getframe(1))

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS, "neg", "abs"):
    setattr(Followed, f"__{_name}__", _method(_name))
for _name in _ARITHMETIC:
    setattr(Followed, f"__r{_name}__", _method(_name, is_reversed=True))


class _Float(Followed, float):
    __hash__ = Followed.__hash__

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = _UFUNCS.get(ufunc.__name__)
        if name and all(isinstance(one, int | float | np.number) for one in args):
            numbers = [one.item() if isinstance(one, np.number) else one for one in args]
            if name != "truediv" or float(numbers[1]):
                return self.scalars.computed(name, numbers, sys._getframe(1))
        result = self.scalars.on_arrays(ufunc, method, args, kwargs)
        if ufunc.__name__ not in _FINITENESS:
            return result
        return np.bool_(self.scalars.branch(bool(result), self.label, sys._getframe(1)))


class _Int(Followed, int):
    __hash__ = Followed.__hash__


class Scalars:
    def __init__(self, state: WatchState, linear: Linear, branches: Branches) -> None:
        self.state, self.linear, self.ledger = state, linear, state.ledger
        self.branch = branches.taken
        self.recent: collections.OrderedDict[float, Followed] = collections.OrderedDict()
        """Torch takes a number's value alone, by which it is known again."""
        self.open: list[Tensor] = []
        self.last: Followed | None = None
        self.escaped: dict[object, str] = {}
        self.distorted: dict[str, tuple[int, float]] = {}
        self.blanked = 0
        self.on_arrays: Callable[..., Any]
        """What computes a ufunc of a followed number."""

    def followed(self, value: Any, label: Label | None, tensor: Tensor | None = None) -> Any:
        is_known = label is not None and (label.flags or label.chains or label.sources)
        if type(value) not in (int, float) or not (is_known or tensor is not None):
            return value
        made = (_Float if isinstance(value, float) else _Int)(value)
        made.scalars, made.label, made.tensor = self, label, tensor
        if isinstance(value, float) and not (value * 1024).is_integer() and value == value:
            self.recent[value] = made
            if len(self.recent) > 64:
                self.recent.popitem(last=False)
        return made

    def taken_out(self, tensor: Tensor, value: Any) -> Any:
        """The number in a tensor, with all that is known of it."""
        label, copy = labels.label_of(tensor), None
        if isinstance(value, float) and (spans := self.linear.spans(tensor)):
            copy = self.linear.write(_scalar(value), spans, label)
            if spans[0].form.sums:
                self.open.append(copy)
            self.escaped |= {d.site: d.line for d, *_ in spans[0].form.noise if not d.is_early}
        else:
            self.linear.use(tensor)
        if self._read_out(label) and copy is None:
            value = self._distorted(value, label)
        return self.followed(value, label, copy)

    def _read_out(self, label: Label | None) -> bool:
        """Note that data leave a tensor, and return whether this run distorts them."""
        if not label or not labels.may_be_data(label) or self.state.calls or self.state.backwards:
            return False
        if not label.sources <= self.ledger.read_out.keys():
            self.ledger.read_out = (
                dict.fromkeys(label.sources, self.state.line()) | self.ledger.read_out
            )
        return bool(label.sources & self.state.spec.distorted)

    def _distorted(self, value: Any, label: Label | None) -> Any:
        """A choice among numbers need be no branch, as with `argmax`. So one run reverses their
        order, and makes some huge and some tiny. A count is changed only if a model made it."""
        is_count = type(value) is int and label and label.chains
        if not (is_count or (type(value) is float and 0 < abs(value) < math.inf)):
            return value
        count, first = self.distorted.get(place := self.state.place(), (0, value))
        self.distorted[place] = count + 1, first
        if is_count:
            return max(0, 2 * first - value)
        return value * {4: 1e6, 6: 1e-9}.get(
            count % 7, min(1e6, max(1e-6, abs(first / value))) ** 3
        )

    def _distorted_array(self, tensor: Tensor, label: Label | None) -> Tensor:
        """A model's predictions are reversed too, which reverses every metric of them."""
        is_predicted, tensor = label and label.chains and tensor.numel() > 1, tensor.detach()
        if self.state.spec.blanks:
            self.blanked += 1
            return tensor * (
                math.nan if self.blanked % 2 == 0 and tensor.is_floating_point() else False
            )
        if not tensor.is_floating_point():
            classes = max(2, int(tensor.max()) + 1) if is_predicted else 0
            return ((tensor + 1) % classes).to(tensor.dtype) if classes else tensor
        size = self._distorted(float(tensor.abs().mean()), label)
        tensor = tensor.max() + tensor.min() - tensor if is_predicted else tensor
        own = float(tensor.abs().mean())
        return tensor * (size / own) if 0 < own < math.inf else tensor

    def as_tensor(self, value: Any) -> Any:
        if not isinstance(value, Followed):
            return value
        if value.tensor is not None:
            return value.tensor
        return self.linear.write(_scalar(value.plain), [], value.label)

    def close(self) -> None:
        """The program has gone on to tensors, so nothing more is added to these numbers."""
        while self.open:
            tensor = self.open.pop()
            if not all(
                one.is_used for s in labels.note_of(tensor).spans for one, *_ in s.form.sums
            ):
                self.linear.use(tensor)

    def computed(self, name: str, operands: list[Any], frame: FrameType) -> Any:
        known = [one for one in operands if isinstance(one, Followed)]
        plain = [one.plain if isinstance(one, Followed) else one for one in operands]
        value, label = getattr(operator, name)(*plain), None
        if self.state.is_busy:
            return value
        if any(one.tensor is not None for one in known):
            with self.state.busy():
                for one in known:  # What is read twice is in use, as a weight is by each record.
                    if one.is_read and one.tensor is not None and _is_noised(one.tensor):
                        self.linear.use(one.tensor)
                        one.label, one.tensor = labels.label_of(one.tensor), None
                    one.is_read = True
                if (result := self._linear(name, operands)) is not None:
                    if _is_noised(result):
                        self.open.append(result)
                    return self.followed(result.item(), labels.label_of(result), result)
                for one in known:
                    if one.tensor is not None:
                        self.linear.use(one.tensor)
        for one in known:
            label = labels.join(label, one.label)
        if name in _COMPARISONS:
            is_test = frame.f_code.co_code[frame.f_lasti] == _COMPARE
            return self.branch(value, label, frame) if is_test else value
        return self.followed(value, label)

    def _linear(self, name: str, operands: list[Any]) -> Tensor | None:
        name = "div" if name == "truediv" else name
        if name not in ("add", "sub", "mul", "div", "neg"):
            return None
        first, *others = map(self.as_tensor, operands)
        args = [first if isinstance(first, Tensor) else _scalar(first), *others]
        step = self.linear.add if name in ("add", "sub") else self.linear.scale
        return step(getattr(torch, name), name, args, {})

    def watch(self) -> None:
        def item(original: Callable[..., Any], tensor: Tensor) -> Any:
            self.last = None
            value = original(tensor)
            return value if self.last is None or self.state.is_busy else self.last

        def truth(original: Callable[..., Any], tensor: Tensor) -> bool:
            return self.branch(original(tensor), labels.label_of(tensor), sys._getframe(2))

        def test(original: Callable[..., Any], value: Any) -> bool:
            label = value.label if isinstance(value, Followed) else None
            label = labels.label_of(value) if isinstance(value, Tensor) else label
            return self.branch(original(value), label, sys._getframe(2))

        def export(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not self.state.is_busy and (note := labels.peek(tensor)) and note.spans:
                draws = [
                    d for span in note.spans if not span.form.sums for d, *_ in span.form.noise
                ]
                self.escaped |= {draw.site: draw.line for draw in draws if not draw.is_early}
                with self.state.busy():
                    self.linear.use(labels.unwrapped(tensor))
            if not self.state.is_busy and labels.may_be_data(label := labels.label_of(tensor)):
                with self.state.busy():
                    self.ledger.exports_arrays |= tensor.is_floating_point() and tensor.numel() > 1
                    if self._read_out(label):
                        tensor = self._distorted_array(tensor, label)
            return original(tensor, *args, **kwargs)

        def shown(original: Callable[..., Any], tensor: Tensor, **kwargs: Any) -> str:
            self._read_out(labels.label_of(tensor))
            return original(tensor, **kwargs)

        around(Tensor, "__repr__", shown)
        for name, ours in (
            ("item", item),
            ("__bool__", truth),
            ("numpy", export),
            ("tolist", export),
        ):
            around(Tensor, name, ours)
        for name in _FINITENESS:
            around(math, name, test)

    def finish(self) -> None:
        self.close()
        loose = [line for site, line in self.escaped.items() if site not in self.ledger.noise_draws]
        self.ledger.loose_noise = self.ledger.loose_noise or next(iter(loose), "")


def _is_noised(tensor: Tensor) -> bool:
    return any(span.form.sums for span in labels.note_of(tensor).spans)


def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")
