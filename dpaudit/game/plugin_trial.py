"""A trial of a user's mechanism, before its runs are taken to be independent.

A block trains many models in one tensor, so a slip can mix them or give them the same noise. The
audit would then accuse an algorithm that is correct.
"""

import contextlib
import hashlib
import inspect

import numpy as np
import torch
from scipy import special
from torch import Tensor

from dpaudit.core import randomness
from dpaudit.core.errors import AuditError
from dpaudit.core.events import sensitivity
from dpaudit.game.blocks import Job, repeatable
from dpaudit.mechanisms.plugin import Plugin

_MOST_RUNS = 64
_FALSE_REFUSAL = 1e-6
_HEAVY = 64  # A weight for the canary that is sure to show, if one run reads another's.


def digest(job: Job, mechanism: Plugin) -> str:
    """A hash of the mechanism's source. Raises if the trial fails.

    Code that it calls is not covered, so a stored block is trained again before any is reused.
    """
    if problem := _problem(job, _trained(job, seed=0)):
        raise AuditError(f"mechanism.name: {mechanism.label}.update {problem}")
    found = hashlib.sha256()
    for kind in type(mechanism).__mro__[: type(mechanism).__mro__.index(Plugin)]:
        with contextlib.suppress(TypeError, OSError):  # A class typed at a prompt has no source.
            found.update(inspect.getsource(kind).encode())
    return found.hexdigest()


def _problem(job: Job, first: Tensor) -> str | None:
    if not _same(first[0], _trained(job, seed=0, others=_HEAVY)[0]):
        if _same(first, _trained(job, seed=0)):
            return (
                "mixes the models that are trained together: one changed with the others' "
                "canaries. Reduce over the last axis only, as in norm(dim=1, keepdim=True)."
            )
        return (
            "gives other models when it is run again with the same seed. Draw its randomness from "
            "step.noise or from torch, and keep its memory in step.state."
        )
    if _same(first, second := _trained(job, seed=1)):
        if _same(first, first[:1]):
            return None  # It has no noise at all, which the audit will show.
        return "draws the same noise whatever the seed. Use step.noise, and set no seed."
    # An analysis of variance: shared noise moves a block's mean more than its spread allows.
    runs, blocks = len(first), torch.stack([first, second]).double()
    between, within = blocks.mean(1).var(0).sum(), blocks.var(1).mean(0).sum()
    if runs * between > special.fdtri(1, 2 * runs - 2, 1 - _FALSE_REFUSAL) * within:
        return "gives the same noise to all the models that are trained together. Use step.noise."
    return None


def _same(first: Tensor, second: Tensor) -> bool:
    rounding = 8 * torch.finfo(first.dtype).eps
    return torch.allclose(first, second, rtol=rounding, atol=rounding, equal_nan=True)


def _trained(job: Job, seed: int, others: float = 0) -> Tensor:
    """[R, P]: runs of which all but the first have the canary with the weight `others`."""
    runs, slots = (
        min(_MOST_RUNS, max(job.block_size, 4)),
        job.strategy.canaries * job.strategy.copies,
    )
    weights = np.zeros((runs, slots, sensitivity(job.mechanism.adjacency)), np.float32)
    weights[1:, :, 0] = others
    stream = np.random.SeedSequence(seed)
    block = job.problem.block(
        job.strategy.canary,
        weights,
        job.schedule,
        job.stops,
        job.seed,
        randomness.generator(stream),
    )
    with repeatable(stream):
        return next(job.mechanism.train(block)).parameters
