"""A model's saved weights, as torch, transformers, peft, Lightning and Opacus write them."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dpaudit.readers import flattening, huggingface, state_dicts, weight_entries, weight_files

GAUGE_NAME = "dpaudit_gauge"


def read_state(source: Any, only: str = "") -> dict[str, Tensor]:
    """A checkpoint's tensors, without the parts of their keys that wrappers add.

    Args:
        source: A file, a folder from `save_pretrained`, a module or a state dict.
        only: Read just the keys that contain this text, of which there may be none.
    """
    state = _state(source, only)
    if not _file(source):
        return state
    return {key: tensor for key, tensor in state.items() if not weight_entries.is_log(key)}


def load_into(model: nn.Module, source: Any) -> nn.Module:
    """Load a checkpoint into `model`, and return the module to score.

    A weight that is missing, mis-shaped or left over is an error. An adapter relies on `model` for
    its base weights, and may change its layers, so give each checkpoint a fresh model.

    Args:
        model: The architecture, which is changed in place.
        source: As for `read_state`.
    """
    state, file = _without_notes(_state(source, ""), model), _file(source)
    if not any(GAUGE_NAME in key for key in model.state_dict()):
        state = {key: tensor for key, tensor in state.items() if GAUGE_NAME not in key}
    if file and file.name in weight_files.ADAPTERS:
        return huggingface.with_adapter(model, state, file.parent)
    model = huggingface.without_adapter(model, state)
    transformer = huggingface.transformer_in(model)
    network = model if transformer is None else transformer
    own = state_dicts.unwrapped(network.state_dict())
    state = state_dicts.aligned(state, own)
    # Some of `save_pretrained`'s conversions keep the names, so a fit does not rule them out.
    pretrained = file and file.name in weight_files.PRETRAINED
    if transformer is not None and (pretrained or state_dicts.mismatch(state, own)):
        state = huggingface.converted(transformer, state)
    state_dicts.load(network, state)
    return model


def _state(source: Any, only: str) -> dict[str, Tensor]:
    if file := _file(source):
        return state_dicts.unwrapped(weight_files.read(file, only))
    if isinstance(source, nn.Module):
        state = weight_entries.tensors_of(source.state_dict(), "the module")
    else:
        state = weight_entries.only_state(flattening.flat(source), "The checkpoint")
    return state_dicts.unwrapped({k: v.detach().cpu() for k, v in state.items() if only in k})


def _without_notes(state: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """`state` without entries such as `loss` or `step`, unless the model has one of that name."""
    own = {key.rpartition(".")[2] for key in model.state_dict()}
    return {
        key: tensor
        for key, tensor in state.items()
        if key in own or not (weight_entries.is_log(key) or weight_entries.is_setting(key))
    }


def _file(source: Any) -> Path | None:
    return weight_files.locate(Path(source)) if isinstance(source, str | os.PathLike) else None
