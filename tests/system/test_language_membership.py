"""`membership` on a causal language model's folder, and two files of texts."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from helpers import cli_json

import dpaudit
from dpaudit import AuditError
from dpaudit.readers.texts import read_texts

WORDS = [f"w{number}" for number in range(40)]


@pytest.fixture
def texts():
    """Members and non-members. The model `base` is untrained, and `tuned` knows the members."""
    rng = np.random.default_rng(torch.manual_seed(0).initial_seed())
    texts = [" ".join(rng.choice(WORDS, rng.integers(5, 9))) for _ in range(120)]
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(["<s>", *WORDS], range(41), strict=True)), "<s>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", pad_token="<s>"
    )
    config = transformers.GPT2Config(vocab_size=41, n_positions=9, n_embd=32, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    ids = tokenizer(
        [f"<s> {text}" for text in texts[:60]], padding=True, return_tensors="pt"
    ).input_ids
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for folder, steps in (("base", 0), ("tuned", 60)):
        for _ in range(steps):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
        model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return texts[:60], texts[60:]


def test_memorised_texts_refute_a_claim(texts):
    Path("in.txt").write_text("\r\n".join(texts[0]), "utf-8-sig")
    Path("out.jsonl").write_text(
        "\n".join(json.dumps({"id": "a", "text": one}) for one in texts[1])
    )
    status, result = cli_json(
        "membership", "tuned", "in.txt", "out.jsonl", "--fair-coin", "--epsilon", 1
    )
    assert status == 1 and result["auc"] > 0.99 and "60 texts from in.txt." in result["read"]
    assert 0.35 < dpaudit.audit_membership("base", *texts).auc < 0.65


def test_an_adapters_scores_are_those_of_the_librarys_own_loss(texts):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, init_lora_weights=False, fan_in_fan_out=True
    )
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained("tuned"), config
    ).eval()
    model.save_pretrained("adapter")
    result = dpaudit.audit_membership("adapter", texts[0], [*texts[1], " ".join(WORDS)])
    assert "1 texts were cut to their first 9 tokens." in result.warnings
    for text, score in zip(texts[0][:5], np.ravel(result.scores), strict=False):
        ids = torch.tensor([[0, *(WORDS.index(word) + 1 for word in text.split())]])
        assert float(torch.logit(torch.exp(-model(ids, labels=ids).loss))) == pytest.approx(
            score, abs=1e-4
        )
    with pytest.raises(AuditError, match="needs texts"):
        dpaudit.audit_membership("tuned", (np.zeros((4, 2)), np.zeros(4)), texts[1])


def test_an_ambiguous_table_of_texts_gets_a_question():
    Path("a.csv").write_text('id,question,answer\n1,"Why, then?",So\n2,NA,No\n')
    with pytest.raises(AuditError, match="2 columns that could be"):
        read_texts(Path("a.csv"))
    assert read_texts(Path("a.csv"), ["answer"]) == ["Why, then?", "NA"]
