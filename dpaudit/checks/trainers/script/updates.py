"""Finding updates of a model by gradients that no noise was added to.

After each backward pass a sample of every gradient and weight is kept. An update is un-noised if an
optimizer steps on a gradient parallel to that sample, or if the weights move exactly along it.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dpaudit.checks.trainers.script.passes import Forward
from dpaudit.checks.trainers.script.records import Delivery, row_keys

_SAMPLED = 32
_PARALLEL = 0.99999


def _sample(x: Tensor) -> Tensor:
    values = x.detach().to_dense().reshape(-1) if x.is_sparse else x.detach().reshape(-1)
    return values[:: max(1, len(values) // _SAMPLED) | 1]


def _joined(samples: Iterable[Tensor]) -> Tensor:
    return torch.cat([x.to("cpu", torch.float64) for x in samples])


def _parallel(first: Tensor, second: Tensor, least: float = _PARALLEL) -> bool:
    return bool(first @ second > least * first.norm() * second.norm())


def _is_same(now: Tensor, earlier: Tensor) -> bool:
    """Whether two gradients agree but for their length. A few numbers could do so by chance."""
    return _parallel(now, earlier) if len(now) > 2 else bool(now.any()) and now.equal(earlier)


def _version(p: Tensor) -> int | None:
    return None if p.grad is None else p.grad._version


@dataclass(eq=False)
class Source:
    """The batch behind some gradients."""

    forward: Forward | None
    delivery: Delivery | None
    fresh: list[Delivery]
    """Batches that were delivered before it, and may be what it was made from."""
    size: int = 0
    rows: list[int] = field(default_factory=list)
    """Its number of rows and their `row_keys`, once they are needed."""
    private: bool = False
    """Whether a noised step used the same pass."""
    loose: bool = False
    """Whether its gradients are those of parameters that no called module holds."""


@dataclass(eq=False)
class Raw:
    """A parameter's gradient as the backward pass left it."""

    source: Source
    weights: Tensor
    gradients: list[Tensor]
    """Its sample, and then that of the clipped sum."""
    optimizer: Any = None
    """The optimizer that stepped on it."""


@dataclass(frozen=True, eq=False)
class Unnoised:
    parameters: list[Tensor]
    source: Source
    optimizer: Any


class Updates:
    def __init__(self) -> None:
        self.found: list[Unnoised] = []
        self._raw: dict[Tensor, Raw] = {}
        self._noised: dict[Tensor, Raw] = {}
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._versions: dict[Tensor, int | None] = {}

    def computing(self, private: set[Tensor]) -> None:
        """Note the gradients that there are before a backward pass, but for the `private` ones."""
        groups = (group for optimizer in self._stepped for group in optimizer.param_groups)
        self._versions = {
            p: _version(p) for group in groups for p in group["params"] if p not in private
        }

    def computed(self, forwards: Sequence[Forward], fresh: list[Delivery]) -> list[Source]:
        """Note the gradients of a backward pass through `forwards`."""
        self._raw, self._noised = {}, {}
        sources = [Source(forward, forward.delivery, fresh) for forward in forwards]
        for forward, source in zip(forwards, sources, strict=True):
            for p in forward.module.parameters():
                if p.grad is not None and (p not in self._raw or source.delivery):
                    self._raw[p] = Raw(source, _sample(p).clone(), [_sample(p.grad).clone()])
        changed = (p for p, version in self._versions.items() if _version(p) != version)
        if loose := {p: p.grad for p in changed if p not in self._raw and p.grad is not None}:
            sources.append(Source(None, None, [], loose=True))
            for one, grad in loose.items():
                self._raw[one] = Raw(sources[-1], _sample(one).clone(), [_sample(grad).clone()])
        return sources

    def noised(self, parameters: Sequence[Any], sums: Sequence[Tensor]) -> None:
        """Note that the clipped `sums` have been noised, and are now the parameters' gradients."""
        pairs = [(p, total) for p, total in zip(parameters, sums, strict=True) if p in self._raw]
        for p, total in pairs:
            raw = self._noised[p] = self._raw.pop(p)
            raw.gradients.append(_sample(total))
        # Noise too small to turn the sum is for the noise's own inspection to find.
        pairs = [(p, total) for p, total in pairs if p.grad is not None]
        noised = [_sample(p.grad) for p, _ in pairs]
        if pairs and _parallel(_joined(noised), _joined(_sample(t) for _, t in pairs), 0.999):
            self._noised = {}

    def stepping(self, optimizer: Any) -> None:
        """Note that `optimizer` is about to step."""
        self._stepped.add(optimizer)
        stepped = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        for known in (self._raw, self._noised):
            if not (ours := [p for p in stepped if p in known]):
                continue
            now = _joined(_sample(p.grad) for p in ours)
            earlier = zip(*(known[p].gradients for p in ours), strict=True)
            if any(_is_same(now, _joined(samples)) for samples in earlier):
                for p in ours:
                    known[p].optimizer = optimizer
                    self._raw[p] = known[p]

    def stepped(self) -> None:
        """After a noised step, watch for a further move along the raw gradients."""
        self.settle()
        for p, raw in self._noised.items():
            if raw.optimizer is None and p not in self._raw:
                self._raw[p] = Raw(raw.source, _sample(p).clone(), raw.gradients[:1])

    def settle(self) -> None:
        """Look whether the weights have moved along gradients that are still raw."""
        if not (raw := self._raw):
            return
        now = {p: _sample(p) for p in raw}
        if torch.equal(_joined(now.values()), _joined(one.weights for one in raw.values())):
            return
        moved = [p for p in raw if not torch.equal(now[p].cpu(), raw[p].weights.cpu())]
        guilty = [p for p in moved if raw[p].optimizer is not None]
        if by_hand := [p for p in moved if raw[p].optimizer is None]:
            descent = _joined(raw[p].weights for p in by_hand) - _joined(now[p] for p in by_hand)
            gradient = _joined(raw[p].gradients[0] for p in by_hand)
            if len(descent) > 2 and _parallel(descent, gradient, 0.999):
                guilty += by_hand
        for source in {raw[p].source: None for p in guilty}:
            if source.forward is not None:  # Keep what identifies its records, and free the batch.
                inputs, source.forward = source.forward.inputs, None
                source.size = next((len(x) for x in inputs if x.dim()), 0)
                source.rows = row_keys(inputs)
            parameters = [p for p in guilty if raw[p].source is source]
            self.found.append(Unnoised(parameters, source, raw[parameters[0]].optimizer))
        self._raw = {p: one for p, one in raw.items() if p not in set(moved)}
