"""A test on the mean of independent numbers in [0, 1], by betting against the null."""

import numpy as np
from scipy import special

# Fractions of the largest stake that can never lose everything, with half the money on the boldest:
# it is the best when runs agree closely, as runs with many canaries do.
_STAKES = np.array([0.99, 0.6, 0.3, 0.12, 0.04])
_MONEY = np.array([0.5, 0.125, 0.125, 0.125, 0.125])


def p_value(values: np.ndarray, mean: float) -> float:
    """The p-value of the null that each value's mean is at most `mean`.

    Under it the product of 1 + stake (value / mean - 1) has a mean of at most 1, so by Markov's
    inequality one over the wealth is a p-value.
    """
    growth = np.log1p(_STAKES[:, None] * (values / mean - 1)).sum(axis=1)
    return float(np.exp(min(0.0, -special.logsumexp(growth, b=_MONEY))))
