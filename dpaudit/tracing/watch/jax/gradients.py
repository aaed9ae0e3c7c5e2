"""Differentiation. Two primitives mark the weights and each gradient in a traced program."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import torch
from jax._src import api, core, dispatch
from jax._src.interpreters import ad, batching, mlir
from torch import Tensor

from dpaudit.tracing.ledger import Dependency
from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.batches import newest
from dpaudit.tracing.watch.jax.interpreter import LOSS_SCOPE
from dpaudit.tracing.watch.jax.values import JaxValue, label_of
from dpaudit.tracing.watch.labels import DATA, GRADIENT, REDUCED, Label
from dpaudit.tracing.watch.models import Models
from dpaudit.tracing.watch.state import WatchState, around


def _identity(name: str) -> core.Primitive:
    """A primitive that returns its first operand."""
    made = core.Primitive(name)

    def batched(args: Any, axes: Any, **params: Any) -> Any:
        size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
        args = [batching.bdim_at_front(x, axis, size) for x, axis in zip(args, axes, strict=True)]
        return made.bind(*args, **params), 0

    dispatch.simple_impl(made)
    made.def_abstract_eval(lambda first, *_, **__: first)
    mlir.register_lowering(made, lambda context, first, *_, **__: [first])
    batching.primitive_batchers[made] = batched
    ad.primitive_jvps[made] = lambda args, tangents, **k: (made.bind(*args, **k), tangents[0])
    return made


_WEIGHTS, _GRADIENT = _identity("dpaudit_weights"), _identity("dpaudit_gradient")


class GradientWatch:
    def __init__(self, state: WatchState, models: Models) -> None:
        self.state, self.models, self.batches = state, models, models.batches
        self.names: dict[int, tuple[labels.Note, str]] = collections.OrderedDict()
        """The memory that lately held weights, each with their place in the tree."""
        self.zeroed: Tensor | None = None

    def watch(self) -> None:
        around(api, "vjp", self._vjp)

    def _vjp(self, vjp: Callable[..., Any], fun: Any, *primals: Any, **options: Any) -> Any:
        def loss(*args: Any) -> Any:
            self.state.calls += 1
            try:
                with jax.named_scope(LOSS_SCOPE):
                    return fun(*args)
            finally:
                self.state.calls -= 1

        def weights(path: Any, leaf: Any) -> Any:
            name = jax.tree_util.keystr(path[1:], simple=True, separator=".") or "weights"
            return _WEIGHTS.bind(leaf, name=name) if _is_real(leaf) else leaf

        output, pull, *aux = vjp(loss, *jax.tree.map_with_path(weights, primals), **options)
        return output, jax.tree_util.Partial(_marked, pull, jax.tree.leaves(output)[:1]), *aux

    def of_weights(self, weights: Tensor, name: str) -> Tensor:
        """What is differentiated is weights, unless it is a batch itself."""
        note = labels.note_of(weights)
        if not (note.label and note.label.batches) or note.label.flags & GRADIENT:
            with self.state.busy():
                self._hold(weights, name)
        return weights

    def follow(self, weights: JaxValue, updated: JaxValue) -> None:
        """Weights to which something is added stay those weights."""
        if isinstance(weights, Tensor) and isinstance(updated, Tensor):
            note, name = self.names.get(id(labels.peek(weights)), (None, ""))
            if note and weights.shape == updated.shape and not self.state.calls:
                self._hold(updated, name)

    def _hold(self, weights: Tensor, name: str) -> None:
        note = labels.note_of(weights)
        note.is_weight = True
        if note.label and labels.is_data(note.label) and not note.label.line:
            note.label = note.label._replace(line=self.state.line())
        note.set(note.label)
        self.models.arrays[name], self.names[id(note)] = weights, (note, name)
        if len(self.names) > 8 * len(self.models.arrays):
            del self.names[next(iter(self.names))]

    def of_gradient(self, gradient: Tensor, loss: JaxValue, is_first: bool) -> Tensor:
        """Give one leaf of a gradient its label, and what its batch's role asks for."""
        state, spec = self.state, self.state.spec
        with state.busy():
            label = self._of_data(labels.join(labels.label_of(gradient), label_of(loss)))
            if is_first:
                self.models.differentiated(label)
                self.zeroed = self._zeroed(label, loss) if isinstance(loss, Tensor) else None
            role, made = self.batches.role(label), gradient.clone()
            if role and role.gain != 1 and spec.gain_on == "losses":
                state.ledger.is_amplified = True
                made *= role.gain
            if self.zeroed is not None and made.shape[: self.zeroed.dim()] == self.zeroed.shape:
                made[self.zeroed] = 0
            state.ledger.per_record |= {s.name for s in label.sources if s.kind == "draw"}
            labels.note_of(made).label = label
        if self.models.releases.is_over(label):
            state.stop()
        return made

    def _of_data(self, label: Label | None) -> Label:
        """A gradient is of some data, even if they came in with no label."""
        if not (label and label.batches):
            kinds = {source.kind for source in label.sources} if label else set()
            batch = self.batches.recent[-1] if self.batches.recent else None
            if batch and not batch.is_seen and not batch.is_counted:
                label = labels.join(label, batch.label)
            elif "marked" not in kinds:
                source = Dependency("input", (self.state.place(), 0), self.state.line())
                label = labels.join(label, labels.of_source(source))
        assert label is not None
        return label._replace(flags=label.flags | DATA | REDUCED | GRADIENT)

    def _zeroed(self, label: Label, loss: Tensor) -> Tensor | None:
        """Which of these records is left out. Shapes are fixed, so its gradient is made zero."""
        if (batch := newest(label)) is None or batch.zeroed is None:
            return None
        place, batch.losses = batch.zeroed - batch.losses, batch.losses + loss.numel()
        return (torch.arange(loss.numel()) == place).reshape(loss.shape)


def _is_real(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating)


def _marked(pull: Callable[..., Any], losses: list[Any], *args: Any) -> Any:
    leaves, tree = jax.tree.flatten(pull(*args))
    real = [place for place, leaf in enumerate(leaves) if _is_real(leaf) and losses]
    for place in real:
        leaves[place] = _GRADIENT.bind(leaves[place], *losses, is_first=place == real[0])
    return jax.tree.unflatten(tree, leaves)
