"""Which of a checkpoint's flat entries are weights, and which an optimizer's state or a log."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor

from dpaudit.core.errors import AuditError
from dpaudit.readers import flattening, weight_formats
from dpaudit.readers.pickled_values import ATTRIBUTES, Unread


def _words(words: str) -> re.Pattern[str]:
    """Matches a name that has one of `words`, alone or between underscores or the like."""
    return re.compile(rf"(?<![a-z])({words})(?![a-z])", re.I)


_MODEL = _words("models?|net|network|module|ema|swa|teacher|student|generator|discriminator")
_AVERAGE = _words("ema|swa|shadow")
_STATE_DICT = re.compile("state_dict|weights|params|parameters")
# What is under these names is no model, even if it has a model's keys.
_TRAINING = _words(
    "optim|optimi[sz]ers?|opt_state|schedulers?|scaler|criterion|loss_fn|loss_func(tion)?|grads?|"
    "gradients?|hyper_?parameters|hparams|args|config|cfg|extra_state"
)
# What is under these is no model, unless it has a model's keys.
_RECORDS = _words(
    "loss(es)?|metrics?|history|logs?|stats|results?|scores?|rng|random|batch|data|loops|callbacks|"
    "accountant|opt|meta(data)?|norm(ali[sz]ation)?"
)
_LOG = re.compile(r"(\w+_)?(loss(es)?|acc|accuracy|epochs?|rng(_states?)?|history)", re.I)
_SETTING = re.compile(
    r"(\w+_)?(steps?|iter(ation)?s?|lr|learning_rate|seed|epsilon|delta|noise_multiplier)", re.I
)
_PARAMETER = re.compile(r"(weight|bias)(_(ih|hh|orig|[gv]\b).*)?|.*[^.]\.[A-Za-z_\d]+")


def weights(entries: Mapping[str, Any]) -> dict[str, dict[str, Tensor]]:
    """The state dicts of weights among a file's `contents`, by their paths. The top's is "".

    A state dict that only repeats tensors of another is left out. So is a log among the weights.
    """
    groups = _groups(entries)
    return {
        place: {k: v for k, v in groups[place].items() if isinstance(v, Tensor) and not is_log(k)}
        for place in _places(entries, groups)
    }


def only_state(entries: Mapping[str, Any], origin: object) -> dict[str, Tensor]:
    """The tensors of the one state dict of weights, with any that are logged among them."""
    groups = _groups(entries)
    places = _places(entries, groups)
    if not places:
        raise AuditError(
            f"{origin} holds no state dict of weights. Save `model.state_dict()`. Other objects "
            "are not loaded, as that could run code."
        )
    if len(places) > 1:
        names = [repr(place[-60:]) if place else "its top level" for place in places]
        shown = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
        raise AuditError(
            f"{origin} holds several state dicts: {shown}. Save the one to audit alone, as in "
            '`torch.save(model.state_dict(), "weights.pt")`.'
        )
    return tensors_of(groups[places[0]], origin)


def tensors_of(state: Mapping[str, Any], origin: object) -> dict[str, Tensor]:
    """A state dict's tensors, none of which may be unread."""
    for key, value in state.items():
        if _is_unread_weight(key, value):
            raise weight_formats.unsupported(
                f"{key[-80:]!r} in {origin}", f"a {value.kind}", "Save plain, dense tensors."
            )
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def is_log(key: str) -> bool:
    """Whether a key among the weights is one such as `loss`, which no layer has."""
    return bool(_LOG.fullmatch(key))


def is_setting(key: str) -> bool:
    """Whether a key is one such as `step`: a note on training, unless the model has that buffer."""
    return bool(_SETTING.fullmatch(key))


def _groups(entries: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The entries of each dict."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, value in entries.items():
        if ATTRIBUTES not in path:
            place, key = flattening.split(path)
            groups[place][key] = value
    return groups


def _places(entries: Mapping[str, Any], groups: dict[str, dict[str, Any]]) -> list[str]:
    optimizers = {f"/{p}".partition("/param_groups/")[0] for p in entries if "param_groups/" in p}
    inside = tuple(f"{one}/{part}/" for one in optimizers for part in ("state", "param_groups"))
    parents = {place.rpartition("/")[0] for place in groups if place}
    ranks = {
        place: _likeness(place, group, place in parents)
        for place, group in groups.items()
        if not f"/{place}/".startswith(inside)
    }
    best = max([1, *ranks.values()])
    memory = {place: _memory(groups[place]) for place, rank in ranks.items() if rank == best}
    kept: list[str] = []
    holders: dict[Any, str] = {}
    for place in sorted(memory, key=lambda place: -len(memory[place])):
        holder = holders.get(next(iter(memory[place]), None))
        if holder is None or not memory[place] <= memory[holder]:
            kept.append(place)
            holders |= dict.fromkeys(memory[place] - holders.keys(), place)
    return sorted(kept)


def _likeness(place: str, group: dict[str, Any], has_dicts: bool) -> int:
    """How much a dict is like a state dict, from 0 to 3. Only the most alike count as weights."""
    parts = [part for part in place.split("/") if not _MODEL.search(part)]
    if any(_TRAINING.search(part) for part in parts):
        return 0
    if any(_is_unread_weight(key, value) for key, value in group.items()):
        return 3
    tensors = {k: v for k, v in group.items() if isinstance(v, Tensor) and not is_log(k)}
    depths = {k: v.dim() for k, v in tensors.items() if v.is_floating_point() or v.is_complex()}
    recorded = any(_RECORDS.search(part) for part in parts)
    for key, depth in depths.items():
        is_layers = key.rpartition(".")[2] in ("weight", "bias")
        if depth and _PARAMETER.fullmatch(key) and (is_layers or not recorded):
            return 3
    if recorded or not depths:
        return 0
    deepest, name = max(depths.values()), place.rpartition("/")[2]
    alone = not has_dicts and all(isinstance(value, Tensor) for value in group.values())
    if deepest > 1 and _AVERAGE.search(place):  # Even as a list, it may be the model that is meant.
        return 3
    if not alone or all(key.isdigit() for key in tensors):  # Among other things, or a list.
        return int(deepest > 0)
    if deepest > 1 or _MODEL.search(name) or _STATE_DICT.fullmatch(name):
        return 3
    return 1 + deepest


def _is_unread_weight(key: str, value: Any) -> bool:
    return isinstance(value, Unread) and "tensor" in value.kind and bool(_PARAMETER.fullmatch(key))


def _memory(group: dict[str, Any]) -> set[Any]:
    return {
        (v.data_ptr(), v.shape, v.stride()) if _is_dense(v) else id(v)
        for v in group.values()
        if isinstance(v, Unread) or (isinstance(v, Tensor) and v.numel())
    }


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and bool(value.data_ptr())
