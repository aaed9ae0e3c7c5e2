"""Hugging Face's conventions: the keys that transformers renames, and peft's adapters."""

import contextlib
import copy
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dpaudit.core.errors import AuditError
from dpaudit.readers import state_dicts
from dpaudit.readers.state_dicts import StateDict

# GPT-2's old mask, and the parts of BERT's pre-training that later tasks leave out.
_UNUSED = re.compile(r"\.masked_bias$|(^|\.)(pooler|cls\.seq_relationship)\.")
# An adapter's settings that do not affect its outputs, or that show in its keys.
_INCIDENTAL = re.compile(
    "auto_mapping|base_model_name_or_path|inference_mode|init_.*|.*dropout|peft_version|revision|"
    "runtime_config|task_type|(target|exclude)_modules|modules_to_save"
)


def transformer_in(model: nn.Module) -> Any:
    """The transformers model that has all of `model`'s weights, or None."""
    return _holder(model, "transformers.modeling_utils", "PreTrainedModel")


def _holder(model: nn.Module, library: str, name: str) -> Any:
    kind = getattr(sys.modules.get(library), name, ())  # Not imported means not in use.
    found = next((module for module in model.modules() if isinstance(module, kind)), None)
    return (
        found if found is not None and len(found.state_dict()) == len(model.state_dict()) else None
    )


def converted(model: Any, state: StateDict) -> StateDict:
    """`state` as `from_pretrained` would rename and convert it, with no weight initialised anew."""
    own, prefix = state_dicts.unwrapped(model.state_dict()), f"{model.base_model_prefix}."
    for key in state:
        if prefix + key in state and not {key, prefix + key} <= own.keys():
            raise AuditError(
                f"checkpoint: it has both {key!r} and {prefix + key!r}. Save only one."
            )
    if model.base_model is model and any(key.startswith(prefix) for key in state):
        state = {k: v for k, v in state.items() if k.startswith(prefix) or k in own}  # No head.
    try:
        fresh, report = _from_pretrained(model, state)
    except Exception as error:  # Such as a subclass whose constructor takes more than a config.
        if not (problem := state_dicts.mismatch(state, own)):
            return state
        raise AuditError(f"{problem} (transformers could not convert it: {error})") from None
    result = fresh.state_dict()
    for key in report["missing_keys"]:
        result.pop(key, None)
    for pattern in fresh._keys_to_ignore_on_load_missing or ():  # Absent from the report.
        for key in [key for key in result if re.search(pattern, key)]:
            if not {key, prefix + key, key.removeprefix(prefix)} & state.keys():
                del result[key]
    # What the stock class has no place for may fit a model whose layers were replaced.
    misshaped = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    for key in sorted([*report["unexpected_keys"], *misshaped]):
        if key not in own and _UNUSED.search(key):
            continue
        saved = next((k for k in (key, key.removeprefix(prefix), prefix + key) if k in state), None)
        if saved is None and key in own:
            raise AuditError(
                f"model: the checkpoint's {key!r} does not fit it. Build it as it was trained."
            )
        result[key] = state[saved] if saved else torch.empty(0)  # Refused later, as left over.
    return result


def _from_pretrained(model: Any, state: StateDict) -> tuple[Any, dict[str, Any]]:
    import transformers

    config = copy.deepcopy(model.config)
    config.tie_word_embeddings = False  # Tying would hide which of the two was saved.
    dtype = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    with _quiet():
        return type(model).from_pretrained(
            None,
            config=config,
            state_dict=dict(state),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **{dtype: model.dtype},
        )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' progress bar, and its report on a model that is thrown away."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def without_adapter(model: Any, state: StateDict) -> nn.Module:
    """A PeftModel's base model if `state` is a merged or pre-trained model's, or else `model`."""
    if _holder(model, "peft", "PeftModel") is not model or any("base_model." in k for k in state):
        return model
    return model.get_base_model() if model.active_peft_config.is_prompt_learning else model.unload()


def with_adapter(model: nn.Module, state: StateDict, folder: Path) -> nn.Module:
    """`model` with the adapter whose weights are `state`, wrapped as a PeftModel if it is none."""
    try:
        import peft
    except ImportError:
        raise AuditError(f"{folder} holds an adapter, which needs `pip install peft`.") from None
    if not (folder / "adapter_config.json").is_file():
        raise AuditError(f"{folder} has no adapter_config.json. Give the adapter's whole folder.")
    adapted = _holder(model, "peft", "PeftModel")
    if adapted is None and any(hasattr(module, "peft_config") for module in model.modules()):
        raise AuditError("model: it already has an adapter. Build the base model or a PeftModel.")
    try:
        config: Any = peft.PeftConfig.from_pretrained(str(folder))
        if config.peft_type == "XLORA":  # peft would open the files that its config names.
            raise AuditError(f"{folder} is a mixture of adapters. Save `model.state_dict()`.")
        if adapted is None:
            model = adapted = peft.get_peft_model(model, config)
        else:
            _require_same_settings(config.to_dict(), adapted.active_peft_config.to_dict())
        _load_adapter(adapted, state)
    except AuditError:
        raise
    except Exception as error:  # peft has no error type of its own.
        raise AuditError(
            f"model: peft cannot load the adapter in {folder} ({error}). Check that the folder is "
            "whole, and build the base model as it was trained."
        ) from None
    return model


def _require_same_settings(saved: dict[str, Any], own: dict[str, Any]) -> None:
    for key, value in saved.items():
        if own.get(key) != value and not _INCIDENTAL.fullmatch(key):
            raise AuditError(
                f"model: its adapter has {key}={own.get(key)!r}, and the checkpoint's has "
                f"{value!r}. Build it as it was trained, or build only the base model."
            )


def _load_adapter(model: Any, state: StateDict) -> None:
    import peft

    # An adapter may also carry some of the base model's weights, such as resized embeddings.
    extras = {key: tensor for key, tensor in model.state_dict().items() if key in state}
    own = extras | peft.get_peft_model_state_dict(
        model, adapter_name=model.active_adapter, save_embedding_layers=False
    )
    if problem := state_dicts.mismatch(state, state_dicts.unwrapped(own)):
        raise AuditError(problem)
    keys = state_dicts.unwrapped_keys(own)
    peft.set_peft_model_state_dict(
        model, {keys[name]: tensor for name, tensor in state.items()}, model.active_adapter
    )
    state_dicts.require_ties(state, state_dicts.unwrapped(own))
