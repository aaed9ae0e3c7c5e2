"""Refusing modules that learn from records by any route but their gradients."""

import torch
from torch import Tensor, nn

from dpaudit.core.errors import AuditError


def admit(module: nn.Module, inputs: Tensor) -> None:
    """Raise if `module` cannot be audited. Else turn off its options that affect only speed."""
    for name, layer in module.named_modules():
        where = f"task.model: the layer {name!r} ({type(layer).__name__})"
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(
            layer, "track_running_stats", False
        ):
            raise AuditError(
                f"{where} mixes the records of a batch, which per-record clipping cannot bound. "
                "Use GroupNorm or LayerNorm: opacus.validators.ModuleValidator.fix(model) does so."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            if layer.max_norm is not None:
                raise AuditError(f"{where} rescales the rows that records use. Unset its max_norm.")
            layer.sparse = False
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False
    states = []
    for record in (inputs[:1], inputs[-1:]):  # The first call may fill a cache.
        with torch.no_grad():
            module.train()(record.clone())
        states.append({name: buffer.clone() for name, buffer in module.named_buffers()})
    for name, buffer in states[1].items():
        if not buffer.nan_to_num().equal(states[0].get(name, buffer).nan_to_num()):
            raise AuditError(
                f"task.model: training changes the buffer {name!r}, which is neither clipped nor "
                "noised, and which all runs would share. Remove that layer, or freeze the buffer."
            )
