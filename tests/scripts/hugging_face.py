"""Correct DP-SGD with LoRA under Hugging Face's Trainer: `hugging_face.py [bare]`.

It has noise 0.8, rate 0.05 and 20 steps. With `bare`, it uses Opacus's parts and no engine.
"""

import secrets
import sys
import warnings

import torch
from opacus import GradSampleModule, PrivacyEngine
from opacus.data_loader import DPDataLoader
from opacus.optimizers import DPOptimizer
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

warnings.simplefilter("ignore")
config = GPT2Config(vocab_size=100, n_positions=8, n_embd=16, n_layer=1, n_head=2)
adapter = LoraConfig(r=4, target_modules=["c_attn"], lora_dropout=0.1, task_type="CAUSAL_LM")
model = get_peft_model(GPT2LMHeadModel(config), adapter).train()
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (400, 8))]
engine = PrivacyEngine(accountant="rdp")
adam = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
noise = {"noise_multiplier": 0.8, "max_grad_norm": 1.0}
if "bare" in sys.argv:
    hooks, loader = GradSampleModule(model), DPDataLoader(rows, sample_rate=0.05)
    optimizer = DPOptimizer(adam, **noise, expected_batch_size=20)
else:
    hooks, optimizer, loader = engine.make_private(
        module=model, optimizer=adam, data_loader=DataLoader(rows, batch_size=20), **noise
    )


class PrivateTrainer(Trainer):
    def get_train_dataloader(self):
        return loader

    def training_step(self, *args, **kwargs):
        optimizer.zero_grad()  # The Trainer's own call leaves the per-record gradients.
        return super().training_step(*args, **kwargs)


arguments = TrainingArguments(
    "trainer",
    seed=secrets.randbits(32),
    num_train_epochs=1,
    max_grad_norm=0,
    save_steps=12,
    report_to=[],
    disable_tqdm=True,
)
PrivateTrainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()
model.save_pretrained("adapter")
if engine.accountant.history:
    print("epsilon", engine.get_epsilon(1e-5))
