"""Curvature and Lipschitz constants that a task can vouch for. They are computed, never guessed."""

import math

import numpy as np

from dpaudit.core.events import Curvature

_ROUNDING = 1 + 1e-6  # Covers the rounding of single-precision data and of the eigenvalue.


def of_quadratic(
    least: float, most: float, records: int, radius: float, canaries: int = 1
) -> Curvature:
    """The constants of the quadratic task, whose curvatures run from `least` to `most`."""
    steepest = most * records / max(records - 1, 1) * radius if most else 0.0
    share = max(records - canaries, 0) / max(records - 1, 1) if canaries > 1 else 1
    return Curvature(least * share, most * share, steepest)


def of_logistic(
    inputs: np.ndarray, regularization: float, radius: float, canaries: int = 1
) -> Curvature:
    """Constants of softmax regression with a bias, and regularization |w|^2 / 2 in each loss.

    With x an input and a 1 appended, the gradient of the cross-entropy is (p - y) x^T, of norm at
    most sqrt(2) |x|, and its Hessian lies between 0 and x x^T / 2 for each class.
    """
    records = len(inputs)
    flat = inputs.reshape(records, -1).astype(np.float64)
    extended = np.hstack([flat, np.ones((records, 1))])
    spread = float(np.linalg.eigvalsh(extended.T @ extended)[-1]) / records
    longest = math.sqrt(np.einsum("ij,ij->i", extended, extended).max())
    least = regularization * max(records - canaries, 0) / records
    steepest = math.sqrt(2) * longest * _ROUNDING + regularization * radius
    return Curvature(least, least + spread / 2 * _ROUNDING, steepest)
