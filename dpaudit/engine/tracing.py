"""Recognising a chain of linear layers in any module, however its `forward` is written."""

import dataclasses
import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from dpaudit.engine.chain import Activation, Link

_RELUS = {nn.ReLU, F.relu, torch.relu, "relu"}
_ELEMENTWISE = {
    *(nn.Tanh, nn.Sigmoid, nn.GELU, nn.ELU, nn.SELU, nn.SiLU, nn.LeakyReLU, nn.Softplus, nn.Mish),
    *(torch.tanh, torch.sigmoid, F.gelu, F.elu, F.selu, F.silu, F.leaky_relu, F.softplus, F.mish),
    *("tanh", "sigmoid"),
}
_FLATTENS = {nn.Flatten, torch.flatten, torch.reshape, "flatten", "view", "reshape"}
_SHAPE_QUERIES = {"size", getattr, operator.getitem}
_LOG_SOFTMAX = {nn.LogSoftmax, F.log_softmax, torch.log_softmax, "log_softmax"}


def find_links(module: nn.Module) -> list[Link] | None:
    """The module as links, or None if it is anything else. The caller verifies the result."""
    if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in module.modules()):
        return None
    if type(module) is nn.Linear:
        return [Link("weight", None if module.bias is None else "bias")]
    try:
        graph = fx.Tracer().trace(module.train())
    except Exception:  # Tracing runs the user's code on proxies, and may fail in any way.
        return None
    links: list[Link] = []
    first, *nodes, last = graph.nodes
    current = first
    for node in nodes:
        layer = module.get_submodule(node.target) if node.op == "call_module" else None
        kind = node.target if layer is None else type(layer)
        if kind in _SHAPE_QUERIES and not links:
            continue
        if not node.args or node.args[0] is not current:
            return None
        current = node
        if kind is nn.Linear:
            bias = None if getattr(layer, "bias", None) is None else f"{node.target}.bias"
            links.append(Link(f"{node.target}.weight", bias))
        elif kind in _RELUS | _ELEMENTWISE and links and links[-1].activation is None:
            links[-1] = dataclasses.replace(links[-1], activation=_activation(node, layer, kind))
        elif not (
            kind is nn.Identity
            or (kind is nn.Dropout and getattr(layer, "p", None) == 0)
            or (kind in _FLATTENS and not links)
            or (kind in _LOG_SOFTMAX and node is nodes[-1])  # Cross-entropy does not notice it.
        ):
            return None
    used = [name for link in links for name in (link.weight, link.bias) if name]
    trained = [name for name, p in module.named_parameters() if p.requires_grad]
    if not links or links[-1].activation or last.args != (current,):
        return None
    return links if sorted(used) == sorted(trained) else None


def _activation(node: fx.Node, layer: nn.Module | None, kind: Any) -> Activation:
    if kind in _RELUS:
        return torch.relu
    if layer is not None:
        return layer
    function = getattr(torch, kind) if isinstance(kind, str) else kind
    return functools.partial(_call, function, node.args[1:], dict(node.kwargs))


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], value: Tensor) -> Tensor:
    return function(value, *args, **kwargs)
