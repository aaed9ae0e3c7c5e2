"""A small ReLU chain's losses and clipped gradient sum, as compiled loops over the runs.

It is the arithmetic of `chain.py`, with one model at a time kept in the cache from its first
product to its last. Arrays are [features, records], and all layers' rows share one array.
"""

import numpy as np

from dpaudit.engine.compiled.kernels import exp, kernel, log
from dpaudit.engine.compiled.simd import TILE, product, row_products

_F = np.float32
_SET, _ADD = np.False_, np.True_  # Python's own would each compile the product anew.
_RECORDS_AT_ONCE = 512
_LINE = 16  # Floats in a cache line.


@kernel
def add_clipped_sum(
    parameters: np.ndarray,
    layers: np.ndarray,
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    clip: np.float32,
    total: np.ndarray,
) -> None:
    """Add to `total` [R, P] the clipped gradients of `inputs` [B, features], times `weights`.

    `weights` is [R, B] or [1, B]. Each row of `layers` gives a layer's numbers of inputs and
    outputs, and where its weight and its bias (or -1) start in `parameters` [R, P].
    """
    features, ends, widest = layers[0, 0], _ends(layers), 0
    for layer in range(len(layers)):
        widest = max(widest, layers[layer, 1])
    scratch = _aligned(widest, _padded(max(widest, features)))
    for first in range(0, len(inputs), _RECORDS_AT_ONCE):
        count = min(_RECORDS_AT_ONCE, len(inputs) - first)
        n = _padded(count)
        rows, columns, labels = _staged(inputs[first : first + count], targets[first:])
        values, errors, work = _aligned(ends[-1], n), _aligned(ends[-1], n), _aligned(np.intp(5), n)
        input_norms, norms, factors = work[0], work[1], work[2]
        _squares(columns, input_norms, _F(layers[0, 3] >= 0), n)
        for run in range(len(parameters)):
            _forward(parameters[run], layers, ends, columns, values, n)
            _backward(parameters[run], layers, ends, labels, values, errors, work[3:], n)
            _norms(layers, ends, values, errors, input_norms, norms, work[3:], n)
            counts = weights[run % len(weights), first : first + count]
            for i in range(count):
                factors[i] = counts[i] * (
                    clip / np.sqrt(norms[i]) if norms[i] > clip * clip else _F(1)
                )
            _add_sums(layers, ends, rows, columns, values, errors, factors, scratch, total[run], n)


@kernel
def cross_entropy(
    parameters: np.ndarray,
    layers: np.ndarray,
    inputs: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Each record's loss under each run, into `out` [R, B]."""
    ends = _ends(layers)
    for first in range(0, len(inputs), _RECORDS_AT_ONCE):
        count = min(_RECORDS_AT_ONCE, len(inputs) - first)
        n = _padded(count)
        _, columns, labels = _staged(inputs[first : first + count], targets[first:])
        values, work = _aligned(ends[-1], n), _aligned(layers[-1, 1] + 2, n)
        top, mass = work[0], work[1]
        for run in range(len(parameters)):
            logits = _forward(parameters[run], layers, ends, columns, values, n)
            _exponentials(logits, work[2:], top, mass, n)
            for unit in range(len(logits)):
                for i in range(n):
                    top[i] -= logits[unit, i] if labels[i] == _F(unit) else _F(0)
            losses = out[run, first : first + count]
            for i in range(count):
                losses[i] = top[i] + (log(mass[i]) if mass[i] >= 1 else mass[i])  # NaN stays NaN.


@kernel
def _ends(layers: np.ndarray) -> np.ndarray:
    """Where each layer's rows end."""
    ends = np.empty(len(layers), np.intp)
    for layer in range(len(layers)):
        ends[layer] = layers[layer, 1] + (ends[layer - 1] if layer else 0)
    return ends


@kernel
def _staged(inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Padded copies of the inputs as rows and as columns, and of the labels."""
    count, features = inputs.shape
    rows, columns = _aligned(count, _padded(features)), _aligned(features, _padded(count))
    labels = np.zeros(_padded(count), np.float32)
    for i in range(count):  # Loops compile much faster than assignments to slices.
        labels[i] = targets[i]
        for j in range(features):
            rows[i, j] = inputs[i, j]
    for first in range(0, count, _LINE):
        for j in range(features):
            for i in range(first, min(first + _LINE, count)):
                columns[j, np.uintp(i)] = rows[np.uintp(i), j]
    return rows, columns, labels


@kernel
def _padded(size: int) -> int:
    return (size + TILE - 1) // TILE * TILE


@kernel
def _aligned(rows: int, length: int) -> np.ndarray:
    """Zeros whose rows start on cache lines, an odd number apart to spread over its sets."""
    stride = length + _LINE * (1 - length // _LINE % 2)
    flat = np.zeros(rows * stride + _LINE, np.float32)
    skip = (_LINE - np.intp(flat.ctypes.data) // 4 % _LINE) % _LINE
    return flat[skip : skip + rows * stride].reshape(rows, stride)


@kernel
def _forward(
    model: np.ndarray,
    layers: np.ndarray,
    ends: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    n: int,
) -> np.ndarray:
    """Each layer's output into `values`. Returns the logits' rows."""
    seen = columns
    for layer in range(len(layers)):
        before, after, weight, bias = layers[layer]
        out = values[ends[layer] - after : ends[layer]]
        product(model[weight : weight + after * before].reshape(after, before), seen, out, n, _SET)
        least = _F(0) if layer < len(layers) - 1 else _F(-np.inf)
        for unit in range(after):
            shift = model[bias + unit] if bias >= 0 else _F(0)
            for i in range(n):
                value = out[unit, i] + shift
                out[unit, i] = least if value < least else value
        seen = out
    return seen


@kernel
def _exponentials(
    logits: np.ndarray, out: np.ndarray, top: np.ndarray, mass: np.ndarray, n: int
) -> None:
    """exp(logits - top) into `out`, where `top` is the largest logit, and their sum `mass`."""
    for i in range(n):
        top[i], mass[i] = logits[0, i], _F(0)
    for unit in range(1, len(logits)):
        for i in range(n):
            top[i] = logits[unit, i] if logits[unit, i] > top[i] else top[i]
    for unit in range(len(logits)):
        for i in range(n):
            out[unit, i] = exp(logits[unit, i] - top[i])
            mass[i] += out[unit, i]


@kernel
def _backward(
    model: np.ndarray,
    layers: np.ndarray,
    ends: np.ndarray,
    labels: np.ndarray,
    values: np.ndarray,
    errors: np.ndarray,
    spare: np.ndarray,
    n: int,
) -> None:
    """The gradient of each record's loss at each layer's output, into `errors`."""
    last, mass = ends[-1] - layers[-1, 1], spare[1]
    out = errors[last:]
    _exponentials(values[last:], out, spare[0], mass, n)
    for unit in range(len(out)):
        for i in range(n):
            out[unit, i] = out[unit, i] / mass[i] - (_F(1) if labels[i] == _F(unit) else _F(0))
    for layer in range(len(layers) - 1, 0, -1):
        before, after, weight, _ = layers[layer]
        start = ends[layer - 1]
        matrix = model[weight : weight + after * before].reshape(after, before)
        out, active = errors[start - before : start], values[start - before : start]
        product(matrix.T, errors[start : start + after], out, n, _SET)
        for unit in range(before):
            for i in range(n):
                out[unit, i] = _F(0) if active[unit, i] <= 0 else out[unit, i]


@kernel
def _squares(block: np.ndarray, out: np.ndarray, start: np.float32, n: int) -> None:
    """Set `out` to `start` plus each column's squared norm."""
    for i in range(n):
        out[i] = start
    for unit in range(len(block)):
        for i in range(n):
            out[i] += block[unit, i] * block[unit, i]


@kernel
def _norms(
    layers: np.ndarray,
    ends: np.ndarray,
    values: np.ndarray,
    errors: np.ndarray,
    input_norms: np.ndarray,
    norms: np.ndarray,
    spare: np.ndarray,
    n: int,
) -> None:
    """Set `norms` to each record's squared gradient norm, by ghost clipping."""
    _squares(errors[: ends[0]], norms, _F(0), n)
    for i in range(n):
        norms[i] *= input_norms[i]
    for layer in range(1, len(layers)):
        start = ends[layer - 1]
        _squares(values[start - layers[layer, 0] : start], spare[0], _F(layers[layer, 3] >= 0), n)
        _squares(errors[start : ends[layer]], spare[1], _F(0), n)
        for i in range(n):
            norms[i] += spare[0, i] * spare[1, i]


@kernel
def _add_sums(
    layers: np.ndarray,
    ends: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    errors: np.ndarray,
    factors: np.ndarray,
    scratch: np.ndarray,
    total: np.ndarray,
    n: int,
) -> None:
    """Add each layer's gradients, weighted by `factors`, to one run's `total`."""
    seen = columns
    for layer in range(len(layers)):
        before, after, weight, bias = layers[layer]
        error = errors[ends[layer] - after : ends[layer]]
        for unit in range(after):
            summed = _F(0)
            for i in range(n):
                error[unit, i] *= factors[i]
                summed += error[unit, i]
            if bias >= 0:
                total[bias + unit] += summed
        matrix = total[weight : weight + after * before].reshape(after, before)
        if layer == 0 and before % TILE == 0:
            product(error[:, : len(rows)], rows, matrix, before, _ADD)
        else:
            if layer == 0 and before > 16:
                product(error[:, : len(rows)], rows, scratch, _padded(before), _SET)
            else:
                row_products(error, seen, scratch, n)
            for unit in range(after):
                for j in range(before):
                    matrix[unit, j] += scratch[unit, j]
        seen = values[ends[layer] - after : ends[layer]]
