"""Whether an attack's ROC could be that of two Gaussians with one variance."""

import numpy as np
from scipy import special

from dpaudit.estimators.ranks import Ranking

_LEVEL = 0.01
_FEWEST = 10  # Scores of each world on each side of a threshold, for the normal approximation.
_LARGEST_ATOM = 0.25


def rejects_gaussian(ranking: Ranking) -> bool:
    """Whether the scores refute that shape. It decides what is shown, and never a verdict.

    On a Gaussian ROC, probit(TPR) - probit(FPR) is the same at every threshold. This is the
    chi-squared test of that, with the delta method's covariance.
    """
    worlds = ranking.members, ranking.non_members
    if min(ranking.sizes) < 2 * _FEWEST:
        return False
    middles = [s[np.linspace(0, len(s) - 1, 9).astype(int)] for s in worlds]
    atoms = [
        (np.searchsorted(s, at, "right") - np.searchsorted(s, at)).max() / len(s)
        for s, at in zip(worlds, middles, strict=True)
    ]
    if max(atoms) > _LARGEST_ATOM:
        return True
    low, high = max(s[_FEWEST] for s in worlds), min(s[-_FEWEST - 1] for s in worlds)
    inner = np.sort(np.concatenate([s[(low <= s) & (s <= high)] for s in worlds]))
    if len(inner) < 10 * _FEWEST:
        return False
    shares = np.array([0.002, 0.03, 0.2, 0.5, 0.8, 0.97, 0.998])
    thresholds = np.unique(inner[(shares * len(inner)).astype(int)])
    gaps, covariance = np.zeros(len(thresholds)), np.zeros((len(thresholds),) * 2)
    for scores, sign in zip(worlds, (-1, 1), strict=True):
        below = np.searchsorted(scores, thresholds) / len(scores)
        below = np.maximum(below, 1 / len(scores))
        probits = special.ndtri(below)
        slopes = np.sqrt(2 * np.pi) * np.exp(probits**2 / 2)
        joint = np.minimum.outer(below, below) - np.outer(below, below)
        gaps += sign * probits
        covariance += joint * np.outer(slopes, slopes) / len(scores)
    weights = np.linalg.pinv(covariance, hermitian=True)
    residuals = gaps - (weights @ gaps).sum() / weights.sum()
    return len(gaps) > 1 and special.chdtrc(len(gaps) - 1, residuals @ weights @ residuals) < _LEVEL
