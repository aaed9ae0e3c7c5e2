"""Fine-tune distilgpt2 with Opacus, and audit it from that one run. Needs `dpaudit[transformers]`.

    python canaries/language_model.py               # with DP-SGD
    python canaries/language_model.py --noise 0     # without noise, while claiming the same epsilon

The text is the documentation of Python's own keywords. Only the last block is trained.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import torch
from opacus import PrivacyEngine
from safetensors.torch import save_model
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import dpaudit

NAME, LENGTH, CLAIMED_NOISE = "distilbert/distilgpt2", 12, 0.8


def load(tiny):
    """A model, and the text as its tokens."""
    text = " ".join(topics.values())[:30_000]
    if tiny:
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=256, n_positions=LENGTH, n_embd=32, n_layer=1, n_head=2)
        return GPT2LMHeadModel(config), list(text.encode())
    tokens = AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"]
    return AutoModelForCausalLM.from_pretrained(NAME), tokens


def fine_tune(model, dataset, noise, epochs):
    model.requires_grad_(False).train()
    block = model.transformer.h[-1].requires_grad_(True)
    engine = PrivacyEngine()
    _, optimizer, loader = engine.make_private(
        module=block,
        optimizer=torch.optim.Adam(block.parameters(), lr=1e-3),
        data_loader=DataLoader(dataset, batch_size=32),
        noise_multiplier=noise,
        max_grad_norm=1.0,
    )
    for _ in range(epochs):
        for tokens in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:]).backward()
            optimizer.step()
    return engine.accountant.history[0][1:]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, default=CLAIMED_NOISE)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="a small random model, for a quick try")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    model, tokens = load(options.tiny)
    texts = torch.tensor(tokens[: 300 * LENGTH]).view(-1, LENGTH)
    with tempfile.TemporaryDirectory() as folder:
        manifest, weights = Path(folder, "secret.npz"), Path(folder, "model.safetensors")
        dataset = dpaudit.plant(texts, manifest, "text", 500, classes=model.config.vocab_size)
        rate, steps = fine_tune(model, dataset, options.noise, options.epochs)
        save_model(model, weights)

        # From here on only the two files are needed, so this could be another day and machine.
        before, _ = load(options.tiny)
        claim = {"noise_multiplier": CLAIMED_NOISE, "sample_rate": rate, "steps": steps}
        return dpaudit.audit_checkpoint(manifest, weights, before, reference=before, **claim)


if __name__ == "__main__":
    print(main())
