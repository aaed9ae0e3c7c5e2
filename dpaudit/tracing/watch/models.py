"""Calls of models and their backward passes: their inputs, and their weights."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import eager_transforms
from torch.utils import _pytree as pytree

from dpaudit.tracing.ledger import Dependency
from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.batches import key_of
from dpaudit.tracing.watch.labels import DATA, Label, Note
from dpaudit.tracing.watch.releases import Releases
from dpaudit.tracing.watch.state import WatchState, around, digest

_MOST_MODELS = 16
_LOADED = ({"statistic"}, {"table"}, {"statistic", "table"}, {"weights"})
_PATIENCE = 500
"""The batches that may train weights before any noise is seen, unless --stop-after says more."""


class Models:
    def __init__(self, state: WatchState, releases: Releases) -> None:
        self.state, self.releases, self.batches = state, releases, releases.batches
        self.called: collections.OrderedDict[int, tuple[nn.Module, dict[str, Tensor]]]
        self.called = collections.OrderedDict()
        """The latest models, each with the weights that it was last seen to be called with."""
        self.arrays: dict[str, Tensor] = {}
        """The latest weights of JAX's, by their place in the tree that is differentiated."""
        self.unnoised = 0
        self.last_trained: object = None

    def watch(self) -> None:
        around(nn.Module, "_call_impl", self._call)
        around(torch.autograd, "_engine_run_backward", self._backward)
        around(eager_transforms, "grad_and_value_impl", self._loss)
        if self.state.is_paired:  # Fused kernels draw their dropout out of sight.
            around(nn.functional, "scaled_dot_product_attention", _without_dropout)

    def _call(self, call: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = self.state
        if state.calls or state.is_busy or state.fetches or state.backwards:
            return call(model, *args, **kwargs)
        with state.busy():
            is_model = self._keep(model)
            borrowed: list[tuple[Note, Label | None]] = []
            if is_model:
                args, label = self._inputs(args, kwargs, borrowed)
                if state.spec.pins_weights:
                    self._pin(model, label)
        if is_model and self.releases.is_over(label):
            state.stop()
        state.has_begun |= is_model
        state.ledger.has_modules |= is_model
        state.calls += 1
        try:
            result = call(model, *args, **kwargs)
        finally:
            state.calls -= 1
            for note, earlier in reversed(borrowed):
                note.label = earlier
        role = self.batches.role(label) if is_model and state.spec.gain_on == "outputs" else None
        if role and role.gain != 1:
            state.ledger.is_amplified = True
            return pytree.tree_map_only(Tensor, lambda one: _times(one, role.gain), result)
        return result

    def _loss(self, differentiate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.state.losses += 1
        try:
            return differentiate(*args, **kwargs)
        finally:
            self.state.losses -= 1

    def _keep(self, model: nn.Module) -> bool:
        """Mark a module's weights, and return whether it has any."""
        first = next(model.parameters(), None)
        if first is None or nn.parameter.is_lazy(first):
            return first is not None
        if id(model) not in self.called or not labels.note_of(first).is_weight:
            named = [*model.named_parameters(), *model.named_buffers()]
            self.called[id(model)] = model, {key: labels.unwrapped(one) for key, one in named}
            for _, tensor in named:
                note = labels.note_of(tensor)
                note.is_weight = True
                note.set(note.label)
        self.called.move_to_end(id(model))
        if len(self.called) > _MOST_MODELS:
            self.called.popitem(last=False)
        return True

    def _pin(self, model: nn.Module, label: Label | None) -> None:
        weights = self.called.get(id(model), (model, {}))[1]
        for tensor in weights.values():
            label = labels.join(label, labels.label_of(tensor))
        with torch._C._DisableFuncTorch():
            self.releases.pin_weights(key_of(label), weights)

    def _inputs(
        self, args: Any, kwargs: Any, borrowed: list[tuple[Note, Label | None]]
    ) -> tuple[Any, Label | None]:
        """Label, for the length of the call, the inputs that no batch is known to have given."""
        state, whole = self.state, None
        tensors = [labels.unwrapped(one) for one in labels.tensors_in((args, kwargs), 4)]
        for tensor in tensors:
            whole = labels.join(whole, labels.label_of(tensor))
        for tensor in tensors:
            note = labels.note_of(tensor)
            label = note.label
            is_marked = label and label.flags & DATA and not label.flags & labels.REDUCED
            is_loaded = label is None or (
                not label.chains and {source.kind for source in label.sources} in _LOADED
            )
            if note.is_weight or (label and label.batches) or not (is_marked or is_loaded):
                continue
            size = len(tensor) if tensor.dim() else 1
            if batch := self.batches.presumed(size) or (
                tensor.dim() < 2 and self.batches.presumed(1)
            ):
                if tensor.dim() > 1:
                    self.batches.masks(batch, tensor)
                added = batch.label
                if args and args[0] is tensor and tensor.dim() and self.batches.is_rescaled(added):
                    args = (tensor := self.batches.rescale(tensor.clone(), added), *args[1:])
                    note = labels.note_of(tensor)
            elif whole and whole.batches and not tensor.is_floating_point():
                continue  # Positions or a mask, beside a batch.
            else:
                source = Dependency("input", (state.place(), size), state.line())
                if source.name not in state.ledger.inputs and len(state.ledger.inputs) < 1000:
                    state.ledger.inputs[source.name] = digest(tensor)
                added = labels.of_source(source, DATA)
                if state.spec.other_inputs and args and args[0] is tensor and size > 1:
                    rows = state.rng(source.name).integers(max(2, size // 10), size=size)
                    args = (tensor := tensor[torch.from_numpy(rows).to(tensor.device)], *args[1:])
                    note = labels.note_of(tensor)
            borrowed.append((note, label))
            note.label = labels.join(label, added)
            whole = labels.join(whole, note.label)
        return args, whole

    def _backward(
        self, run: Callable[..., Any], losses: Any, seeds: Any, *args: Any, **kw: Any
    ) -> Any:
        state, label = self.state, None
        if state.is_busy or state.backwards:
            return run(losses, seeds, *args, **kw)
        for loss in labels.tensors_in(losses, 2):
            label = labels.join(label, labels.label_of(loss))
        self.differentiated(label)
        if (role := self.batches.role(label)) and role.gain != 1 and state.spec.gain_on == "losses":
            state.ledger.is_amplified = True
            seeds = tuple(None if seed is None else seed * role.gain for seed in seeds)
        state.backwards += 1
        try:
            return run(losses, seeds, *args, **kw)
        finally:
            state.backwards -= 1

    def differentiated(self, label: Label | None) -> None:
        """Note a gradient, and stop a script that shows no sign of noise."""
        self.state.has_begun = self.state.ledger.has_backward = True
        self.releases.loss = label
        spec, batches = self.state.spec, label.batches if label else None
        if self.state.ledger.steps or spec.real or (batches and batches == self.last_trained):
            return
        self.unnoised, self.last_trained = self.unnoised + 1, batches
        accounted = self.releases.taken
        if self.unnoised > max(_PATIENCE, spec.stop_after or 0) or accounted >= (
            spec.stop_after or 50
        ):
            self.state.stop()


def _times(tensor: Tensor, gain: float) -> Tensor:
    return tensor * gain if tensor.is_floating_point() else tensor


def _without_dropout(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("dropout_p", None)
    return attend(*args[:4], *[0.0] * (len(args) > 4), *args[5:], **kwargs)
