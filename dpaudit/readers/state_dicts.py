"""Matching a checkpoint's keys to a model's, so that every weight is loaded and none is lost."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from dpaudit.core.errors import AuditError

StateDict = dict[str, Tensor]

_WRAPPERS = ("_module", "_orig_mod")  # Opacus and torch.compile.


def unwrapped_keys(keys: Iterable[str]) -> dict[str, str]:
    """{name: key}, where a name is a key without the parts that wrappers add, at any depth.

    `module` is DataParallel's only where it has no siblings. Otherwise it is the model's own.
    """
    paths = {key: [part for part in key.split(".") if part not in _WRAPPERS] for key in keys}
    children = defaultdict(set)
    for path in paths.values():
        for depth, part in enumerate(path):
            if not part.startswith("dpaudit_"):  # These may have been added to the wrapper.
                children[tuple(path[:depth])].add(part)
    names: dict[str, str] = {}
    for key, path in paths.items():
        name = ".".join(
            part
            for depth, part in enumerate(path)
            if part != "module" or children[tuple(path[:depth])] != {"module"}
        )
        if names.setdefault(name, key) != key:
            raise AuditError(
                f"checkpoint: {names[name]!r} and {key!r} could both be {name!r}. Save only one."
            )
    return names


def unwrapped(state: Mapping[str, Tensor]) -> StateDict:
    """The tensors of `state`, under their unwrapped names."""
    keys = unwrapped_keys(key for key, value in state.items() if isinstance(value, Tensor))
    return {name: state[key] for name, key in keys.items()}


def aligned(state: StateDict, own: StateDict) -> StateDict:
    """`state` under the names in `own`, where one network is nested in the other's.

    Only a prefix that every key has is removed or added, so that no weight is left out.
    """
    options = [{key.removeprefix(p): v for key, v in state.items()} for p in _prefixes(state)]
    options += [{p + key: v for key, v in state.items()} for p in _prefixes(own)]
    return max(options, key=lambda option: len(option.keys() & own.keys()))


def _prefixes(keys: Collection[str]) -> list[str]:
    """The prefixes that all of `keys` have, from the empty one to the longest."""
    first = next(iter(keys), "")
    prefixes = ["", *(first[: end + 1] for end, letter in enumerate(first) if letter == ".")]
    return [prefix for prefix in prefixes if all(key.startswith(prefix) for key in keys)]


def mismatch(state: StateDict, own: StateDict) -> str | None:
    """Why `state` does not fit the model's tensors `own`, if it does not.

    Every tensor must be there, except one that is tied to another.
    """
    loaded = {_memory(own[key]) for key in own.keys() & state.keys()} - {None}
    extra = [key for key in state if key not in own]
    for key, tensor in own.items():
        if key not in state and _memory(tensor) not in loaded:
            return f"model: the checkpoint has no {key!r}. {_remedy(key, extra)}"
        if key in state and state[key].shape != tensor.shape:
            return (
                f"model: {key!r} has the shape {tuple(state[key].shape)} in the checkpoint, "
                f"{tuple(tensor.shape)} here. Build the model as it was trained."
            )
    if extra:
        return (
            f"model: it has no place for the checkpoint's {extra[0]!r}. Build the model as it was "
            "trained."
        )
    return None


def _remedy(missing: str, extra: list[str]) -> str:
    if any(".base_layer." in key for key in extra):
        return "It is from peft, so build the PeftModel, or give the adapter's folder."
    if nested := [key for key in extra if key.endswith(f".{missing}")]:
        return (
            f"It has {' and '.join(map(repr, nested[:2]))}, among other parts. Build the whole "
            "module that was saved, or save this part alone."
        )
    return "Build the model as it was trained."


def _memory(tensor: Tensor) -> tuple[torch.device, int, int] | None:
    """What tied tensors have in common. Empty and meta tensors are all at 0, and are not tied."""
    if not tensor.numel() or not tensor.data_ptr():
        return None
    return tensor.device, tensor.data_ptr(), tensor.numel()


def load(model: nn.Module, state: StateDict) -> None:
    """Copy `state`, which has unwrapped names, into `model`. It must fit exactly."""
    own = unwrapped(model.state_dict())
    if problem := mismatch(state, own):
        raise AuditError(problem)
    keys = unwrapped_keys(model.state_dict())
    model.load_state_dict({keys[name]: tensor for name, tensor in state.items()}, strict=False)
    require_ties(state, own)


def require_ties(state: StateDict, own: StateDict) -> None:
    """Refuse `state`, once loaded into `own`, if one of its tensors has overwritten another."""
    sharing = defaultdict(list)
    for key, tensor in own.items():
        if key in state and _memory(tensor):
            sharing[tensor.device, tensor.untyped_storage().data_ptr()].append(key)
    for keys in (keys for keys in sharing.values() if len(keys) > 1):
        for key in keys:
            if not torch.allclose(own[key], state[key].to(own[key]), 0, 0, equal_nan=True):
                other = min(
                    (other for other in reversed(keys) if other != key),
                    key=lambda other: abs(own[other].data_ptr() - own[key].data_ptr()),
                )
                raise AuditError(
                    f"model: it ties {key!r} to {other!r}, but the checkpoint has different values "
                    "for them. Build the model untied, as it was trained (in transformers, with "
                    "`tie_word_embeddings=False`)."
                )
