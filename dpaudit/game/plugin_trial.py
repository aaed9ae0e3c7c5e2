"""A short trial of a user's mechanism, before its runs are taken to be independent.

A block trains many models in one tensor, so a slip can mix them or give them the same noise. The
audit would then accuse an algorithm that is correct.
"""

import contextlib
import hashlib
import inspect

import numpy as np
import torch
from torch import Tensor

from dpaudit.core import randomness
from dpaudit.core.errors import AuditError
from dpaudit.core.events import sensitivity
from dpaudit.core.training import Schedule
from dpaudit.game.blocks import Job, repeatable
from dpaudit.mechanisms.plugin import Plugin

_STEPS = 3


def digest(job: Job, mechanism: Plugin) -> str:
    """A hash of the mechanism's source and of what it computes. Raises if the trial fails."""
    first = _trained(job, [0, 0, 0], 0)
    if problem := _problem(job, first):
        raise AuditError(f"mechanism.name: {mechanism.label}.update {problem}")
    found = hashlib.sha256(first.numpy().data)
    for kind in type(mechanism).__mro__[: type(mechanism).__mro__.index(Plugin)]:
        with contextlib.suppress(TypeError, OSError):  # A class typed at a prompt has no source.
            found.update(inspect.getsource(kind).encode())
    return found.hexdigest()


def _problem(job: Job, first: Tensor) -> str | None:
    if not _same(first, _trained(job, [0, 0, 0], 0)):
        return (
            "gives other models when it is run again with the same seed. Draw its randomness from "
            "step.noise or from torch, and keep its memory in step.state."
        )
    if not _same(first[0], _trained(job, [0, 64, 64], 0)[0]):
        return (
            "mixes the models that are trained together: one changed with the others' canaries. "
            "Reduce over the last axis only, as in norm(dim=1, keepdim=True)."
        )
    by_run, by_seed = not _same(first[0], first[1]), not _same(first, _trained(job, [0, 0, 0], 1))
    if by_seed and not by_run:
        return "gives the same noise to all the models that are trained together. Use step.noise."
    if by_run and not by_seed:
        return "draws the same noise whatever the seed. Use step.noise, and set no seed."
    return None


def _same(first: Tensor, second: Tensor) -> bool:
    rounding = 8 * torch.finfo(first.dtype).eps
    return torch.allclose(first, second, rtol=rounding, atol=rounding, equal_nan=True)


def _trained(job: Job, copies: list[int], seed: int) -> Tensor:
    """[3, P]: short runs, with these weights for the members' canary."""
    slots = job.strategy.canaries * job.strategy.copies
    weights = np.zeros((len(copies), slots, sensitivity(job.mechanism.adjacency)), np.float32)
    weights[..., 0] = np.array(copies)[:, None]
    stream, stops = np.random.SeedSequence(seed), [min(_STEPS, job.mechanism.steps)]
    # Fixed batches have the canary in every step, however rarely the audit samples it.
    mechanism = job.mechanism.model_copy(update={"sampling": "fixed"})
    block = job.problem.block(
        job.strategy.canary, weights, Schedule(), stops, job.seed, randomness.generator(stream)
    )
    with repeatable(stream):
        return next(mechanism.train(block)).parameters
