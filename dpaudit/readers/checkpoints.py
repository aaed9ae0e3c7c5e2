"""A model's saved weights, as torch, transformers, peft, Lightning and Opacus write them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dpaudit.readers import huggingface, state_dicts, weight_files

GAUGE_NAME = "dpaudit_gauge"


def read_state(source: Any, only: str = "") -> dict[str, Tensor]:
    """A checkpoint's tensors, without the parts of their keys that wrappers add.

    Args:
        source: A file, a folder from `save_pretrained`, a module or a state dict.
        only: Read just the keys that contain this text, of which there may be none.
    """
    if file := _file(source):
        return state_dicts.unwrapped(weight_files.read(file, only))
    saved = source.state_dict() if isinstance(source, nn.Module) else source
    return state_dicts.unwrapped(weight_files.tensors_in(saved, only, "The checkpoint"))


def load_into(model: nn.Module, source: Any) -> nn.Module:
    """Load a checkpoint into `model`, and return the module to score.

    A weight that is missing, mis-shaped or left over is an error. An adapter relies on `model` for
    its base weights, and may change its layers, so give each checkpoint a fresh model.

    Args:
        model: The architecture, which is changed in place.
        source: As for `read_state`.
    """
    state, file = read_state(source), _file(source)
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


def _file(source: Any) -> Path | None:
    return None if isinstance(source, nn.Module | Mapping) else weight_files.locate(Path(source))
