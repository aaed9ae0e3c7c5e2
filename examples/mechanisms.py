"""Standard mechanisms, correct and broken. Each takes a vector of answers to queries.

    dpaudit check examples/mechanisms.py:sparse_vector_4 --neighbours examples/mechanisms.py:TEN \
        --epsilon 0.7 --delta 0

The sparse-vector variants are numbered as by Lyu, Su and Li, and stop at one answer above a
threshold of 1. Variants 1 and 2 are private, and so are `noisy_max`, `histogram` and `laplace`.
"""

import numpy as np

EPSILON = 0.7
THRESHOLD = 1.0
rng = np.random.default_rng()


def moved_together(size):
    """Pairs in which one record has moved every answer by 1, up or down."""
    ones, place = np.ones(size), np.arange(size)
    ups = [place >= 0, place == 0, place == size - 1, place < size // 2]
    return [(ones, ones + sign * np.where(up, 1, -1)) for up in ups for sign in (1, -1)]


FIVE, TEN = moved_together(5), moved_together(10)
ONE_BIN = [(np.ones(5), np.array([count, 1, 1, 1, 1])) for count in (0.0, 2.0)]
ONE_COUNT = [(0.0, 1.0)]


def laplace(count, epsilon=EPSILON):
    return count + rng.laplace(0, 1 / epsilon)


def histogram(counts, epsilon=EPSILON):
    return counts + rng.laplace(0, 1 / epsilon, len(counts))


def histogram_inverted(counts, epsilon=EPSILON):
    return counts + rng.laplace(0, epsilon, len(counts))


def noisy_max(answers, epsilon=EPSILON):
    return int((answers + rng.laplace(0, 2 / epsilon, len(answers))).argmax())


def noisy_max_exponential(answers, epsilon=EPSILON):
    return int((answers + rng.exponential(2 / epsilon, len(answers))).argmax())


def noisy_max_value(answers, epsilon=EPSILON):
    return max((answers + rng.laplace(0, 2 / epsilon, len(answers))).tolist())


def noisy_max_value_exponential(answers, epsilon=EPSILON):
    return max((answers + rng.exponential(2 / epsilon, len(answers))).tolist())


def _stream(answers, threshold_scale, answer_scale, stops=True, tells=False):
    threshold = THRESHOLD + rng.laplace(0, threshold_scale)
    released = []
    for answer in (answers + rng.laplace(0, answer_scale, len(answers))).tolist():
        is_above = answer >= threshold
        released.append(answer if tells and is_above else is_above)
        if stops and is_above:
            break
    return released


def sparse_vector_1(answers, epsilon=EPSILON):
    return _stream(answers, 2 / epsilon, 4 / epsilon)


def sparse_vector_2(answers, epsilon=EPSILON, cutoff=2):
    """It draws the threshold again after each answer above it, so it is shown with two."""
    released = []
    for _ in range(cutoff):
        rest = answers[len(released) :]
        released += _stream(rest, 2 * cutoff / epsilon, 4 * cutoff / epsilon)
    return released


def sparse_vector_3(answers, epsilon=EPSILON):
    """It releases the noisy answer itself."""
    return _stream(answers, 2 / epsilon, 2 / epsilon, tells=True)


def sparse_vector_4(answers, epsilon=EPSILON):
    """Its answers get too little noise."""
    return _stream(answers, 4 / epsilon, 4 / (3 * epsilon))


def sparse_vector_5(answers, epsilon=EPSILON):
    """Its answers get no noise, and it never stops."""
    return _stream(answers, 2 / epsilon, 0, stops=False)


def sparse_vector_6(answers, epsilon=EPSILON):
    """It never stops."""
    return _stream(answers, 2 / epsilon, 2 / epsilon, stops=False)
