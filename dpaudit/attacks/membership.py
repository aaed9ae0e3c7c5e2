"""Membership inference on one trained model, calibrated on reference models.

The attacks work from the margin z = log p - log(1 - p), with p the true label's probability.
"""

from typing import TypeVar

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn
from torch.nn import functional as F

_RECORDS_AT_ONCE = 256
_TEXTS_AT_ONCE = 8

Values = TypeVar("Values", np.ndarray, Tensor)
Fit = tuple[Values | float, float]
"""A Gaussian's centre and deviation."""


def _logits(model: nn.Module, inputs: Tensor) -> Tensor:
    like = next(model.parameters())
    output = model(inputs.to(like) if inputs.is_floating_point() else inputs.to(like.device))
    return getattr(output, "logits", output).cpu()


@torch.no_grad()
def margins(model: nn.Module, inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each record's margin z under `model`."""
    model.eval()
    logits = torch.cat(
        [_logits(model, x) for x in torch.from_numpy(inputs).split(_RECORDS_AT_ONCE)]
    ).double()
    chosen = torch.from_numpy(labels)[:, None]
    return (
        logits.gather(1, chosen)[:, 0] - logits.scatter(1, chosen, -torch.inf).logsumexp(1)
    ).numpy()


@torch.no_grad()
def log_likelihoods(model: nn.Module, tokens: np.ndarray) -> np.ndarray:
    """The mean log-probability of each next token of `tokens` [texts, length]."""
    model.eval()
    return np.concatenate(
        [
            -F.cross_entropy(_logits(model, x)[:, :-1].float().mT, x[:, 1:], reduction="none")
            .mean(1)
            .numpy()
            for x in torch.from_numpy(tokens).long().split(_TEXTS_AT_ONCE)
        ]
    ).astype(np.float64)


def gaussian_log_ratio(values: Values, outside: Fit[Values], inside: Fit[Values]) -> Values:
    """LiRA's score: the log density of `values` under `inside`, less that under `outside`.

    The log ratio of the deviations is left out. It is a constant, and the bounds use only ranks.
    """

    def squared_distance(fit: Fit[Values]) -> Values:
        centre, deviation = fit
        return ((values - centre) / deviation) ** 2

    return (squared_distance(outside) - squared_distance(inside)) / 2


def lira(target: np.ndarray, references: np.ndarray, trained_on: np.ndarray | None) -> np.ndarray:
    """The scores of LiRA, the likelihood-ratio attack, from `references` [models, records].

    `trained_on` [models, records] says which reference had which record. Without it none did, and
    the score is the target's margin in deviations of theirs. Variances are pooled over records.
    """

    def fit(chosen: np.ndarray) -> tuple[np.ndarray, float]:
        values = np.where(chosen, references, np.nan)
        centres = np.nanmedian(values, axis=0)
        return centres, float(np.nanstd(values - centres)) or 1.0

    if trained_on is None:
        centres, deviation = fit(np.ones_like(references, bool))
        return (target - centres) / deviation
    return gaussian_log_ratio(target, outside=fit(~trained_on), inside=fit(trained_on))


def rmia_ratios(
    target: np.ndarray, references: np.ndarray, trained_on: np.ndarray | None, a: float
) -> np.ndarray:
    """Offline RMIA's ratio p / ((1 + a) / 2 mean p_out + (1 - a) / 2)."""
    outside = np.ones_like(references, bool) if trained_on is None else ~trained_on
    typical = special.expit(references).mean(axis=0, where=outside)
    return special.expit(target) / ((1 + a) / 2 * typical + (1 - a) / 2)


def rmia(ratios: np.ndarray, population: np.ndarray) -> np.ndarray:
    """RMIA's scores: the share of the population's ratios that each of `ratios` exceeds."""
    return np.searchsorted(np.sort(population), ratios) / len(population)
