"""Fine-tune distilgpt2 privately with LoRA, Opacus and the Trainer, and test its claim in one run.

    python examples/language_model.py                # consistent
    python examples/language_model.py --noise 0.56   # violated: 70% of the claimed noise

It needs `dpaudit[opacus,transformers]`, and takes a few minutes on a CPU. The text is the
documentation of Python's own keywords.
"""

import argparse
import secrets
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import torch
from opacus import PrivacyEngine
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
)

import dpaudit

NAME, LENGTH, RECORDS, HELD_OUT = "distilbert/distilgpt2", 8, 1200, 1000
CLAIMED_NOISE, BATCHES = 0.8, 50  # Opacus samples at one over the number of batches.


def load(tiny):
    """A model with LoRA on its last two blocks, and rows to train on and to hold out."""
    text = " ".join(" ".join(topics.values()).split())
    if tiny:
        config = GPT2Config(vocab_size=256, n_positions=LENGTH, n_embd=16, n_layer=2, n_head=2)
        model, tokens = GPT2LMHeadModel(config), list(text.encode())
    else:
        model = AutoModelForCausalLM.from_pretrained(NAME)
        tokens = AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"]
    texts = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    texts = texts[torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))]
    rows = [{"input_ids": ids, "labels": ids} for ids in texts[: RECORDS + HELD_OUT]]
    blocks = [model.config.n_layer - 2, model.config.n_layer - 1]
    lora = LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True, layers_to_transform=blocks)
    return get_peft_model(model, lora), rows[:RECORDS], rows[RECORDS:]


class PrivateTrainer(Trainer):
    def get_train_dataloader(self):
        return self.loader

    def training_step(self, *args, **kwargs):
        self.optimizer.zero_grad()  # The Trainer's own call leaves the per-record gradients.
        return super().training_step(*args, **kwargs)


def fine_tune(model, dataset, noise, epochs):
    """The Trainer's own AdamW and linear decay, unchanged. Returns the rate and the steps."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
        settings = TrainingArguments(
            folder, num_train_epochs=epochs, seed=secrets.randbits(32), **quiet
        )
        trainer, engine = PrivateTrainer(model, settings, train_dataset=dataset), PrivacyEngine()
        _, trainer.optimizer, trainer.loader = engine.make_private(
            module=model.train(),
            optimizer=trainer.create_optimizer(),
            data_loader=DataLoader(dataset, batch_size=len(dataset) // BATCHES),
            noise_multiplier=noise,
            max_grad_norm=1.0,
        )
        trainer.train()
    return engine.accountant.history[0][1:]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, default=CLAIMED_NOISE)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="a small random model, for a quick try")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    model, rows, _ = load(options.tiny)
    with tempfile.TemporaryDirectory() as folder:
        manifest, adapter = Path(folder, "secret.npz"), Path(folder, "adapter")
        dataset = dpaudit.plant(
            rows,
            manifest,
            "gauge",
            model=model,
            noise_multiplier=CLAIMED_NOISE,
            sample_rate=1 / BATCHES,
            steps=BATCHES * options.epochs,
        )
        rate, steps = fine_tune(model, dataset, options.noise, options.epochs)
        model.save_pretrained(adapter)

        # From here on only those files are needed, so this could be another day and machine.
        return dpaudit.audit_checkpoint(
            manifest, adapter, noise_multiplier=CLAIMED_NOISE, sample_rate=rate, steps=steps
        )


if __name__ == "__main__":
    print(main())
