"""Time DP-SGD on transformers per model and step on one core, as training.py does other networks.

The tokens and distilgpt2's weights are random, which changes no timing. The JAX peer has per-record
gradients by `vmap`, under `jit` and `scan`.
"""

import copy
import dataclasses
import functools

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from training import (
    best_times,
    job_for,
    on_one_core,
    opacus_trainer,
    operations,
    print_rows,
    products_alone,
    shown,
)

from dpaudit.tasks.settings import Supplied

TOKENS = 32


class LastToken(nn.Module):
    """A Hugging Face model of tokens, as a classifier of the state at its last one."""

    def __init__(self, body, head):
        super().__init__()
        self.body, self.head = body, head

    def forward(self, tokens):
        return self.head(self.body(tokens).last_hidden_state[:, -1])


def with_lora():
    """Frozen distilgpt2, with adapters of rank 8 on its attention."""
    import peft
    import transformers

    body = transformers.GPT2Model(transformers.GPT2Config(n_layer=6, use_cache=False))
    adapters = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return LastToken(peft.inject_adapter_in_model(adapters, body), nn.Linear(768, 2))


# The model, its words, the shape of a record's targets and their number, the batch, and the steps.
CASES = {
    "Transformer, classifying, 64": (None, 1000, (), 2, 64, 16),
    "Transformer, every next word, 64": (None, 1000, (TOKENS,), 1000, 64, 16),
    "LoRA on distilgpt2, 16": (with_lora, 50257, (), 2, 16, 4),
}


def jax_trainer(module, inputs, targets, steps):
    import jax  # It counts its cores when it is imported.
    import jax_peer

    arrays = {name: jax.numpy.asarray(p.detach().numpy()) for name, p in module.named_parameters()}
    start = {name: arrays[name] for name, p in module.named_parameters() if p.requires_grad}
    logits = jax_peer.gpt2_logits if isinstance(module, LastToken) else jax_peer.transformer_logits

    def loss(trained, tokens, target):
        found = jax.nn.log_softmax(logits(arrays | trained, tokens, target.ndim > 0))
        return -jax.numpy.take_along_axis(found, target[..., None], -1).mean()

    step = functools.partial(jax_peer.per_record_step, loss)
    return jax_peer.scanned(step, start, (inputs.numpy(), targets.numpy()), 1, steps)


def plain_trainer(module, inputs, targets, steps):
    module = copy.deepcopy(module).train()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)

    def train():
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(
                module(inputs).movedim(1, -1).flatten(0, -2), targets.flatten()
            ).backward()
            optimizer.step()

    return train


def case_job(model, words, shape, classes, batch, steps):
    rng = np.random.default_rng(0)
    data = (
        rng.integers(words, size=(4 * batch, TOKENS)),
        rng.integers(classes, size=(4 * batch, *shape)),
    )
    recipe = {
        "task": {"model": "transformer"},
        "mechanism": {"batch_size": batch, "steps": steps, "learning_rate": 0.01},
        "adversary": {"name": "random-dimension"},
    }
    job = job_for(recipe, Supplied(model and model(), data))
    # An audit has far more steps, over which it would spread the cost of its accuracy.
    return dataclasses.replace(job, problem=dataclasses.replace(job.problem, test=None))


def row(name, *case):
    job, (batch, steps), fewer = case_job(*case), case[-2:], 2
    shared, module = job.problem.shared, job.problem.plain.module
    given = module, shared.inputs[:batch], shared.targets[:batch]
    modes = "hooks", "ghost"
    peers = [plain_trainer(*given, fewer), jax_trainer(*given, fewer)]
    peers += [opacus_trainer(*given, mode, fewer) for mode in modes]
    ours, *times = best_times(functools.partial(job, 0), *peers, repeats=3)
    ours, (plain, jax, *by_mode) = (
        1e3 * ours / (job.block_size * steps),
        np.array(times) * 1e3 / fewer,
    )
    cells = [name, shown(plain), ", ".join(map(shown, by_mode)), shown(jax), shown(ours)]
    cells += [", ".join(f"{opacus / ours:.1f}x" for opacus in by_mode), f"{jax / ours:.1f}x"]
    return f"| {' | '.join(cells)} | {shown(1e3 * products_alone(operations(*given[:2])))} |"


if __name__ == "__main__":
    wanted = on_one_core(__doc__)
    print("| Model, batch | No privacy | Opacus: hooks, ghost | JAX | dpaudit ", end="")
    print("| Over Opacus | Over JAX | Products alone |\n" + "|---" * 8 + "|")
    print_rows(row, wanted, CASES)
