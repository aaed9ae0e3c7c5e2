"""Choosing the fastest path that is right for a module, by trying each against plain autograd."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpaudit.core.errors import AuditError
from dpaudit.core.training import Clipping
from dpaudit.engine.chain import Chain
from dpaudit.engine.compiled import program
from dpaudit.engine.compiled.graph import Graph
from dpaudit.engine.layered import Layered
from dpaudit.engine.native import Native
from dpaudit.engine.network import Network
from dpaudit.engine.penalty import Penalised
from dpaudit.engine.recording import record
from dpaudit.engine.reference import Loss, Reference
from dpaudit.engine.tracing import find_links
from dpaudit.engine.validation import admit

_MOST_NAMED = 5
_LARGEST_FRAME = 1 << 30  # In bytes, for one tile of records.


def stack(
    module: nn.Module, inputs: Tensor, targets: Tensor, loss: Loss | None = None, l2: float = 0.0
) -> tuple[Network, list[str]]:
    """The stacked form of `module`, checked on the few records given, and warnings about its speed.

    The default loss is cross-entropy. `l2` |w|^2 / 2 is added to each record's.
    """
    admit(module, inputs)
    reference = Reference(module, loss or F.cross_entropy)
    if reference.layout.size == 0:
        raise AuditError("task.model: the model has no trainable parameters.")
    classifies = loss is None and targets.dim() == 1 and not targets.is_floating_point()
    chain = _chain(reference, inputs, targets) if classifies else None
    if chain and not l2:
        return _native(chain, reference, inputs, targets), []
    general, warnings = _general(Reference(module, reference.loss, l2), inputs, targets)
    if l2:
        fast = _native(chain, reference, inputs, targets) if chain else general
        return Penalised(fast, general, l2), warnings
    if classifies and not warnings:
        general = _native(general, reference, inputs, targets)
    return general, warnings


def unchecked(module: nn.Module, inputs: Tensor) -> Network | None:
    """The compiled form of a classifier, if it has one. It is for timing, and never for a bound."""
    graph, reference = _graph(module, inputs), Reference(module, F.cross_entropy)
    return Native(graph, inputs.shape[1:], reference) if graph else None


def _graph(module: nn.Module, inputs: Tensor) -> Graph | None:
    graph = record(module, inputs) if inputs.dtype == torch.float32 else None
    return (
        graph
        if graph and program.FrameLayout(graph, 0, "sum").frame_bytes <= _LARGEST_FRAME
        else None
    )


def _native(general: Network, reference: Reference, inputs: Tensor, targets: Tensor) -> Network:
    """The compiled form of the module if it has one, and otherwise `general`."""
    if (graph := _graph(reference.module, inputs)) is None:
        return general
    native = Native(graph, inputs.shape[1:], general)
    return native if _agrees(native, reference, inputs, targets) else general


def _chain(reference: Reference, inputs: Tensor, targets: Tensor) -> Chain | None:
    links = find_links(reference.module)
    if not links or inputs[0].numel() != reference.layout.shapes[links[0].weight][1]:
        return None
    chain = Chain(reference.layout, links)
    start = reference.layout.flatten(reference.module)[None]
    with torch.no_grad():
        ours, expected = (network.losses(start, inputs, targets) for network in (chain, reference))
    return chain if torch.allclose(ours, expected, 1e-4, 1e-5) else None


def _general(reference: Reference, inputs: Tensor, targets: Tensor) -> tuple[Network, list[str]]:
    _trial(reference, reference, inputs, targets, 1)  # The user's own errors surface here.
    layered = _layered(reference, inputs, targets, sharing=True)
    if isinstance(layered, str):
        layered = _layered(reference, inputs, targets, sharing=False)
    if isinstance(layered, str):
        kinds = [n for n, m in reference.module.named_modules() if isinstance(m, nn.RNNBase)]
        hint = f" For {_layers(reference.module, kinds)}, try opacus.layers." if kinds else ""
        return reference, [
            f"The model cannot be stacked ({layered}), so it trains one record at a time, which is "
            f"very slow.{hint}"
        ]
    if not layered.slow:
        return layered, []
    owners = [name.rpartition(".")[0] or name for name in layered.slow]
    return layered, [
        f"There is no fast path for {_layers(reference.module, owners)}. Those parameters take the "
        "slow one, which forms each record's gradient in full."
    ]


def _layered(reference: Reference, inputs: Tensor, targets: Tensor, sharing: bool) -> Layered | str:
    """The module layer by layer, or why it cannot be trained so."""
    start = reference.layout.flatten(reference.module).repeat(2, 1)
    try:
        layered = Layered(reference.module, reference.loss, inputs[0], reference.penalty, sharing)
        agrees = _agrees(layered, reference, inputs, targets)
        layered.add_gradients(start, inputs[:2], targets[:2], Clipping(), torch.zeros_like(start))
    except Exception as error:  # Whatever vmap cannot run, it fails on in its own way.
        return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
    return layered if agrees else "its gradients differ from autograd's"


def _trial(
    network: Any, reference: Reference, inputs: Tensor, targets: Tensor, pace: int
) -> Tensor:
    """The clipped sums of two unlike runs, in evaluation mode so that dropout is off."""
    start = reference.layout.flatten(reference.module)
    parameters = start + torch.tensor([[1e-4], [1e-2]]) * (pace * torch.arange(len(start))).sin()
    total = torch.zeros_like(parameters)
    network.training = False
    with torch.no_grad():
        network.add_gradients(parameters, inputs[:3], targets[:3], Clipping(1e-2), total)
    network.training = True
    return total / 1e-2


def _agrees(network: Network, reference: Reference, inputs: Tensor, targets: Tensor) -> bool:
    """Whether it gives autograd's gradients. Rounding can flip a ReLU, so it has a few tries."""
    for pace in (1, 2, 3):
        ours, expected = (_trial(n, reference, inputs, targets, pace) for n in (network, reference))
        if (ours - expected).abs().max() <= 1e-3 * expected.abs().max() + 1e-6:
            return True
    return False


def _layers(module: nn.Module, names: list[str]) -> str:
    kinds = {name: type(layer).__name__ for name, layer in module.named_modules()}
    shown = [f"{name!r} ({kinds.get(name, 'Parameter')})" for name in dict.fromkeys(names)]
    more = f" and {len(shown) - _MOST_NAMED} more" if len(shown) > _MOST_NAMED else ""
    return ", ".join(shown[:_MOST_NAMED]) + more
