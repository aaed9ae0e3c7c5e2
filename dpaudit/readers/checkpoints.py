"""A model's saved weights: safetensors, or a state dict read with `weights_only`."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dpaudit.core.errors import AuditError

_WRAPPERS = re.compile(r"^(?:_module\.|module\.|_orig_mod\.)+")
_NESTS = ("state_dict", "model_state_dict", "module_state_dict", "model")


def read_state(source: Any) -> dict[str, Tensor]:
    """From a file, a module or a state dict, without the prefixes that wrappers add."""
    state = source.state_dict() if isinstance(source, nn.Module) else source
    if not isinstance(state, Mapping):
        state = _read(Path(source))
    for key in _NESTS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not any(isinstance(v, Tensor) for v in state.values()):
        raise AuditError(f"{source} holds no state dict. Save `model.state_dict()`.")
    return {
        _WRAPPERS.sub("", k): v.detach().cpu() for k, v in state.items() if isinstance(v, Tensor)
    }


def _read(path: Path) -> Any:
    from safetensors.torch import load_file

    if path.is_dir():
        path = path / "model.safetensors"
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        return load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise AuditError(f"Cannot read {path}: {error.strerror or error}.") from None
    except pickle.UnpicklingError:
        raise AuditError(
            f"{path} is not plain weights, and loading anything else could run code. Save "
            "`model.state_dict()`, with torch.save or as safetensors."
        ) from None
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise AuditError(f"{path} is not a whole checkpoint ({error}).") from None


def load_into(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Every tensor must be there, except one that is tied to another."""
    own = {_WRAPPERS.sub("", key): tensor for key, tensor in model.state_dict().items()}
    loaded = {own[key].data_ptr() for key in own if key in state}
    for key, tensor in own.items():
        if key not in state and tensor.data_ptr() not in loaded:
            raise AuditError(f"model: the checkpoint has no {key!r}. Is it this architecture's?")
        if key in state:
            if state[key].shape != tensor.shape:
                shapes = f"{tuple(state[key].shape)} in the checkpoint, {tuple(tensor.shape)} here"
                raise AuditError(f"model: {key!r} has the shape {shapes}.")
            tensor.copy_(state[key])
    if extra := [key for key in state if key not in own]:
        raise AuditError(f"model: it has no place for the checkpoint's {extra[0]!r}.")
