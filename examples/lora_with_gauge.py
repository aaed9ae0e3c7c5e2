"""Train LoRA adapters privately with the gauge planted, for a statement that two audits cover.

    dpaudit check examples/lora_with_gauge.py --keep --out script
    dpaudit checkpoint secret.npz adapter --noise-multiplier 0.8 --sample-rate 0.02 --steps 50 \
        --out gauge
    dpaudit report script gauge

It needs `dpaudit[opacus,transformers]`. The model is a tiny GPT-2, so that it takes seconds.
"""

from pydoc_data.topics import topics

import torch
from opacus import PrivacyEngine
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import dpaudit

NOISE, BATCHES = 0.8, 50

text = " ".join(" ".join(topics.values()).split()).encode()
texts = torch.tensor(list(text[: 1200 * 16])).view(1200, 16)
config = GPT2Config(vocab_size=256, n_positions=16, n_embd=16, n_layer=1, n_head=2)
model = get_peft_model(GPT2LMHeadModel(config), LoraConfig(r=4, fan_in_fan_out=True))
dataset = dpaudit.plant(
    [{"input_ids": ids, "labels": ids} for ids in texts],
    "secret.npz",
    "gauge",
    model=model,
    noise_multiplier=NOISE,
    sample_rate=1 / BATCHES,
    steps=BATCHES,
)
private, optimizer, loader = PrivacyEngine().make_private(
    module=model.train(),
    optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1),
    data_loader=DataLoader(dataset, batch_size=-(-len(dataset) // BATCHES)),
    noise_multiplier=NOISE,
    max_grad_norm=1.0,
)
for batch in loader:
    optimizer.zero_grad()
    private(**batch).loss.backward()
    optimizer.step()
model.save_pretrained("adapter")
