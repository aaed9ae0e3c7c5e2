"""The worst-case start: a model that already fits the data, so that their gradients are small."""

import dataclasses

import numpy as np
import torch

from dpaudit.core.errors import AuditError
from dpaudit.core.training import Clipping
from dpaudit.engine.network import NetworkRecords
from dpaudit.tasks.problem import Problem

_BATCH = 128
_LEARNING_RATE = 3e-3


def pretrained(problem: Problem, steps: int, rng: np.random.Generator) -> tuple[Problem, str]:
    """The problem with its start trained by Adam, without privacy, and a sentence that says so.

    It never meets the canary, so both worlds still start alike.
    """
    if not isinstance(problem.shared, NetworkRecords):
        raise AuditError("adversary.pretraining: this needs a task with real records.")
    records = problem.public or problem.shared
    parameters = problem.start[None].clone()
    optimizer = torch.optim.Adam([parameters], lr=_LEARNING_RATE)
    for _ in range(steps):
        rows = rng.choice(len(records), min(_BATCH, len(records)), replace=False)
        parameters.grad = torch.zeros_like(parameters)
        records.add_gradients(parameters, rows, Clipping(), parameters.grad)
        optimizer.step()
    if not parameters.isfinite().all():
        raise AuditError("adversary.pretraining: it diverged. Pass a pre-trained model instead.")
    which = "public" if problem.public else "other"
    words = (
        f"All runs start from a model trained for {steps} steps on the {which} records without "
        "privacy, and their accuracy includes what it learned."
    )
    return dataclasses.replace(problem, start=parameters[0].detach()), words
