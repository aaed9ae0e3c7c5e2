"""Membership inference on a causal language model, from a folder of transformers or peft."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from dpaudit.checkpoints.scoring import Checkpoint, scores_under
from dpaudit.core.errors import AuditError

_TOKENS = 1024
"""In one batch. Each has a logit for every word."""
_SAFE: dict[str, Any] = {"trust_remote_code": False}


def is_model(trained: Checkpoint) -> bool:
    """Whether the checkpoint is a folder that names its own architecture, and none is given."""
    if trained.model is not None or not isinstance(trained.weights, str | os.PathLike):
        return False
    return any(
        Path(trained.weights, name).is_file() for name in ("config.json", "adapter_config.json")
    )


def margins(
    folder: Path, references: Sequence[Any], texts: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    """[1 + references, texts]: the log odds of a text's typical token; and notes on the texts."""
    try:
        import transformers

        base, adapter = str(folder), folder / "adapter_config.json"
        if is_adapter := adapter.is_file():
            base = json.loads(adapter.read_bytes())["base_model_name_or_path"]
        config = transformers.AutoConfig.from_pretrained(base, **_SAFE)
        has_own = (folder / "tokenizer_config.json").is_file()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder if has_own else base, **_SAFE)
    except (ImportError, OSError, KeyError, TypeError, ValueError) as error:
        raise AuditError(f"checkpoint: {folder} cannot be loaded: {str(error)[:300]}") from None
    causal = transformers.AutoModelForCausalLM
    own = getattr(causal._model_mapping.get(type(config), None), "__name__", None)
    if own is None or own not in (config.architectures or [own]):
        raise AuditError(
            f"model: {folder} is no causal language model. Give --model FILE.py:factory."
        )
    ids = tokenizer(list(texts), verbose=False)["input_ids"]
    if not all(ids):
        raise AuditError(f"checkpoint: save its tokenizer in {folder} too, by `save_pretrained`.")
    start = tokenizer.bos_token_id
    ids = [row if start is None or row[0] == start else [start, *row] for row in ids]
    longest = min(getattr(config, "max_position_embeddings", None) or _TOKENS, 4 * _TOKENS)
    cut = sum(len(row) > longest for row in ids)

    def model() -> nn.Module:
        return (
            causal.from_pretrained(base, **_SAFE)
            if is_adapter
            else causal.from_config(config, **_SAFE)
        )

    rows = [row[:longest] for row in ids]
    found = scores_under(model, [folder, *references], lambda one: _margins(one, rows))
    return found, [f"{cut:,} texts were cut to their first {longest:,} tokens."] * bool(cut)


@torch.no_grad()
def _margins(model: nn.Module, rows: list[list[int]]) -> np.ndarray:
    """Each text has its own row, padded on the right, which no earlier token attends to."""
    model, likelihoods = model.float().eval(), np.zeros(len(rows))
    waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    while waiting:
        size = max(1, _TOKENS // len(rows[waiting[0]]))
        batch, waiting = waiting[:size], waiting[size:]
        padded = nn.utils.rnn.pad_sequence([torch.tensor(rows[i]) for i in batch], True, -100)
        logits = model(input_ids=padded.clamp(min=0), attention_mask=padded >= 0).logits[:, :-1]
        targets = padded[:, 1:]
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), reduction="none"
        )
        likelihoods[batch] = (-losses.view(targets.shape).sum(1) / (targets >= 0).sum(1)).numpy()
    return likelihoods - np.log(-np.expm1(np.minimum(likelihoods, -1e-12)))
