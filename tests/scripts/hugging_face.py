"""Correct DP-SGD with LoRA under Hugging Face's Trainer: `hugging_face.py [SEED]`."""

import sys
import warnings

import torch
from opacus import PrivacyEngine
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

warnings.simplefilter("ignore")
config = GPT2Config(vocab_size=100, n_positions=8, n_embd=16, n_layer=1, n_head=2)
adapter = LoraConfig(r=4, target_modules=["c_attn"], lora_dropout=0.1, task_type="CAUSAL_LM")
model = get_peft_model(GPT2LMHeadModel(config), adapter).train()
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (2000, 8))]
engine = PrivacyEngine(accountant="rdp")
_, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3),
    data_loader=DataLoader(rows, batch_size=20),
    noise_multiplier=0.8,
    max_grad_norm=1.0,
)


class PrivateTrainer(Trainer):
    def get_train_dataloader(self):
        return loader

    def training_step(self, *args, **kwargs):
        optimizer.zero_grad()  # The Trainer's own call leaves the per-record gradients.
        return super().training_step(*args, **kwargs)


arguments = TrainingArguments(
    "trainer",
    seed=int([*sys.argv, 42][1]),
    num_train_epochs=1,
    max_grad_norm=0,
    save_steps=60,
    report_to=[],
    disable_tqdm=True,
)
PrivateTrainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()
model.save_pretrained("adapter")
print("epsilon", engine.get_epsilon(1e-5))
