"""The path for any module that `vmap` can run: a fast rule for each layer that has one.

A matrix that is only ever multiplied by stays in one piece for all the records of a run, and its
gradients are kept as factors. Every other parameter gets a view of itself for each record, so
autograd gives its per-record gradients. That is the cheapest way for biases and norms, and the
slow one for the rest.
"""

import collections
import math
import warnings
from typing import Any

import torch
from torch import Tensor, func, nn
from torch.nn import functional as F

from dpaudit.core.errors import AuditError
from dpaudit.core.training import Clipping
from dpaudit.engine import layers
from dpaudit.engine.ghost import Gradients
from dpaudit.engine.layout import Layout, substituted
from dpaudit.engine.reference import Loss
from dpaudit.engine.routing import Router, unmapped

# How many numbers the layers may output at once: what fits the cache, or keeps a GPU busy.
_CPU_NUMBERS = 1 << 22
_GPU_NUMBERS = 1 << 25

Uses = dict[str, list[layers.Use]]


class Layered:
    """A `Network` for any module, with ghost clipping for each weight that allows it."""

    path = "layer by layer"

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        example: Tensor,
        penalty: float = 0.0,
        sharing: bool = True,
    ) -> None:
        """Trace `module` on `example`, one input. `penalty` and `training` are as in `Reference`.

        With `sharing`, what does not depend on a run's parameters is computed once for all runs.
        A module that then changes such a value in place cannot be run that way.
        """
        self.module = module
        self.loss = loss
        self.layout = Layout.of(module)
        self.penalty = penalty
        self.sharing = sharing
        self.training = True
        router = Router({name: module.get_parameter(name) for name in self.layout.shapes})
        sizes: list[int] = []
        with torch.no_grad(), router:
            for training in (False, True):
                module.train(training)(example[None].clone())
        self.factored = sorted(router.multiplied - router.elementwise - router.unknown)
        self.slow = sorted(router.unknown | (router.multiplied & router.elementwise))
        if penalty:  # It is no outer product.
            self.factored = []
        with torch.no_grad():
            self._forward(self.layout.flatten(module)[None], example[None], False, sizes)
        others = self.layout.size - sum(self.layout.shapes[n].numel() for n in self.factored)
        self.width = sum(sizes) + others

    def outputs(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        """[R, B, ...]: the module's outputs, in evaluation mode."""
        runs, records = self._chunk(parameters, inputs)
        return torch.cat(
            [
                torch.cat([self._forward(some, x, False)[0] for x in inputs.split(records)], dim=1)
                for some in parameters.split(runs)
            ]
        )

    def losses(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(self.outputs(parameters, inputs), targets)

    def add_gradients(
        self, parameters: Tensor, inputs: Tensor, targets: Tensor, clipping: Clipping, total: Tensor
    ) -> None:
        runs, records = self._chunk(parameters, inputs)
        for top in range(0, len(parameters), runs):
            for left in range(0, len(inputs), records):
                some = slice(top, top + runs)
                rows = slice(left, left + records)
                self._add(
                    parameters[some], inputs[rows], targets[rows], clipping[some, rows], total[some]
                )

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.loss is F.cross_entropy and targets.dim() > 1 and not targets.is_floating_point():
            logits = outputs.movedim(2, -1)  # As a language model makes them.
            wanted = targets.expand(len(outputs), *targets.shape)
            each = F.cross_entropy(logits.flatten(0, -2), wanted.flatten(), reduction="none")
            return each.view(*outputs.shape[:2], -1).sum(2) / (targets != -100).flatten(1).sum(1)

        def one(output: Tensor, target: Tensor) -> Tensor:
            return self.loss(output[None], target[None]).sum()

        return func.vmap(func.vmap(one), in_dims=(0, None))(outputs, targets)

    def _chunk(self, parameters: Tensor, inputs: Tensor) -> tuple[int, int]:
        """How many runs and records to take at once."""
        room = max(1, (_CPU_NUMBERS if parameters.is_cpu else _GPU_NUMBERS) // max(self.width, 1))
        records = math.ceil(len(inputs) / max(round(len(inputs) / max(room, 16)), 1))
        return max(1, room // records), records

    def _add(
        self, parameters: Tensor, inputs: Tensor, targets: Tensor, clipping: Clipping, total: Tensor
    ) -> None:
        with torch.enable_grad():
            outputs, uses, copies = self._forward(
                parameters.detach().requires_grad_(), inputs, True
            )
            loss = self._losses(outputs, targets).sum()
            edges: list[Any] = [use.edge for some in uses.values() for use in some]
            found = iter(torch.autograd.grad(loss, [*edges, *copies.values()], allow_unused=True))
        with torch.no_grad():
            factored = {}
            for name, some in uses.items():
                reached = [use.factors(error) for use in some if (error := next(found)) is not None]
                if reached:
                    rows = self.layout.shapes[name][0] // some[0].groups
                    factored[name] = Gradients(reached, rows)
            whole = {
                name: gradient.reshape(*gradient.shape[:2], -1)
                for name, gradient in zip(copies, found, strict=True)
                if gradient is not None
            }
            if self.penalty:
                named = self.layout.views(self.penalty * parameters)
                whole = {n: whole.get(n, 0) + v.reshape(len(v), 1, -1) for n, v in named.items()}
                whole = {name: g.expand(-1, len(inputs), -1) for name, g in whole.items()}
            norms = [gradients.squared_norms() for gradients in factored.values()]
            norms += [torch.linalg.vector_norm(g, dim=2).square_() for g in whole.values()]
            shape = len(parameters), len(inputs)
            each = clipping.by_tensor([one.expand(shape) for one in norms])
            factors = dict(zip([*factored, *whole], each, strict=True))
            into = self.layout.views(total)
            for name, gradients in factored.items():
                into[name] += uses[name][0].arranged(gradients.weighted_sum(factors[name]))
            for name, gradient in whole.items():
                into[name] += (factors[name][:, None] @ gradient).view_as(into[name])

    def _forward(
        self, parameters: Tensor, inputs: Tensor, learning: bool, sizes: list[int] | None = None
    ) -> tuple[Tensor, Uses, dict[str, Tensor]]:
        """The outputs [R, B, ...] and, if `learning`, each use of a factored weight and the other
        parameters' views [R, B, ...]."""
        named = self.layout.views(parameters)
        uses = collections.defaultdict(list)
        copies = {name: view for name, view in named.items() if name not in self.factored}
        if learning:
            copies = {
                name: view[:, None].expand(-1, len(inputs), *view.shape[1:])
                for name, view in copies.items()
            }

        def one(others: dict[str, Tensor], record: Tensor, token: Tensor) -> Tensor:
            def apply(
                key: str | Tensor, layer: layers.LayerRule, values: Tensor, bias: Tensor | None
            ) -> Tensor:
                def stacked(*whole: Tensor | None) -> Tensor:
                    weight = named[key] if isinstance(key, str) else key[None]
                    output, use = layer(whole[0], weight, *whole[1:])
                    if use is not None and isinstance(key, str):
                        uses[key].append(use)
                    if sizes is not None:
                        sizes.append(output.numel())
                    return output

                return unmapped(stacked, token, values, *[bias] * (bias is not None))

            router = Router({n: self.module.get_parameter(n) for n in self.factored}, apply)
            with substituted(self.module, others), router:
                output = self.module(record[None])
            if strays := router.unknown | router.elementwise:
                raise AuditError(
                    f"task.model: it uses {min(strays)} in different ways from call to call."
                )
            return output[0]

        by_record = func.vmap(one, (0 if learning else None, 0, 0), randomness="different")
        by_run = func.vmap(by_record, (0, None if self.sharing else 0, 0), randomness="different")
        self.module.train(learning and self.training)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            token = inputs.new_empty(len(parameters), len(inputs))
            given = inputs if self.sharing else inputs.expand(len(parameters), *inputs.shape)
            outputs = by_run(copies, given.clone(), token)  # It may change its input in place.
        return outputs, uses, copies
