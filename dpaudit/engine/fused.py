"""A small ReLU chain's clipped gradient sum as one compiled loop over the runs.

It is the arithmetic of `chain.py`, with one model at a time kept in the cache from its first
product to its last. Arrays are [features, records], and all layers' rows share one array.
"""

import math

import numpy as np

from dpaudit.core.kernels import kernel, polynomial
from dpaudit.engine.vectors import LANES, TILE, product, row_products

_F = np.float32
_RECORDS_AT_ONCE = 512
_EXPONENTIAL = tuple(_F(1 / math.factorial(k)) for k in range(7, -1, -1))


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
    features, ends, widest = layers[0, 0], np.empty(len(layers), np.intp), 0
    for layer in range(len(layers)):
        ends[layer] = layers[layer, 1] + (ends[layer - 1] if layer else 0)
        widest = max(widest, layers[layer, 1])
    scratch = _aligned(widest, _padded(max(widest, features)))
    for first in range(0, len(inputs), _RECORDS_AT_ONCE):
        count = min(_RECORDS_AT_ONCE, len(inputs) - first)
        n = _padded(count)
        rows, columns = _aligned(count, _padded(features)), _aligned(features, n)
        values, errors, work = _aligned(ends[-1], n), _aligned(ends[-1], n), _aligned(np.intp(6), n)
        input_norms, norms, factors, labels = work[0], work[1], work[2], work[3]
        for i in range(count):  # Loops compile much faster than assignments to slices.
            labels[i] = targets[first + i]
            for j in range(features):
                rows[i, j] = columns[j, i] = inputs[first + i, j]
        _squares(columns, input_norms, _F(layers[0, 3] >= 0), n)
        for run in range(len(parameters)):
            _errors(parameters[run], layers, ends, columns, labels, values, errors, work[4:], n)
            _norms(layers, ends, values, errors, input_norms, norms, work[4:], n)
            counts = weights[run % len(weights), first : first + count]
            for i in range(count):
                factors[i] = counts[i] * (
                    clip / np.sqrt(norms[i]) if norms[i] > clip * clip else _F(1)
                )
            _add_sums(layers, ends, rows, columns, values, errors, factors, scratch, total[run], n)


@kernel
def _padded(size: int) -> int:
    return (size + TILE - 1) // TILE * TILE


@kernel
def _aligned(rows: int, length: int) -> np.ndarray:
    """Zeros whose rows start on cache lines, an odd number apart to spread over its sets."""
    stride = length + LANES
    flat = np.zeros(rows * stride + LANES, np.float32)
    skip = (LANES - np.intp(flat.ctypes.data) // 4 % LANES) % LANES
    return flat[skip : skip + rows * stride].reshape(rows, stride)


@kernel
def _errors(
    model: np.ndarray,
    layers: np.ndarray,
    ends: np.ndarray,
    columns: np.ndarray,
    labels: np.ndarray,
    values: np.ndarray,
    errors: np.ndarray,
    spare: np.ndarray,
    n: int,
) -> None:
    """The forward pass into `values`, and the backward pass into `errors`."""
    seen = columns
    for layer in range(len(layers)):
        before, after, weight, bias = layers[layer]
        out = values[ends[layer] - after : ends[layer]]
        product(model[weight : weight + after * before].reshape(after, before), seen, out, n)
        floor = _F(0) if layer < len(layers) - 1 else _F(-np.inf)
        for unit in range(after):
            shift = model[bias + unit] if bias >= 0 else _F(0)
            for i in range(n):
                value = out[unit, i] + shift
                out[unit, i] = floor if value < floor else value
        seen = out
    _softmax_error(seen, labels, errors[ends[-1] - len(seen) :], spare[0], spare[1], n)
    for layer in range(len(layers) - 1, 0, -1):
        before, after, weight, _ = layers[layer]
        start = ends[layer - 1]
        matrix = model[weight : weight + after * before].reshape(after, before)
        out, active = errors[start - before : start], values[start - before : start]
        product(matrix.T, errors[start : start + after], out, n)
        for unit in range(before):
            for i in range(n):
                out[unit, i] = _F(0) if active[unit, i] <= 0 else out[unit, i]


@kernel
def _softmax_error(
    logits: np.ndarray,
    labels: np.ndarray,
    out: np.ndarray,
    top: np.ndarray,
    mass: np.ndarray,
    n: int,
) -> None:
    for i in range(n):
        top[i], mass[i] = logits[0, i], _F(0)
    for unit in range(1, len(logits)):
        for i in range(n):
            top[i] = logits[unit, i] if logits[unit, i] > top[i] else top[i]
    for unit in range(len(logits)):
        for i in range(n):
            out[unit, i] = _exp(logits[unit, i] - top[i])
            mass[i] += out[unit, i]
    for unit in range(len(logits)):
        for i in range(n):
            out[unit, i] = out[unit, i] / mass[i] - (_F(1) if labels[i] == _F(unit) else _F(0))


@kernel
def _exp(x: np.float32) -> np.float32:
    """For x <= 0. Below -40 it is 0, which keeps slow denormal numbers out of the products."""
    twos = np.floor((x if x > _F(-40) else _F(-40)) * _F(1 / math.log(2)) + _F(0.5))
    power = np.int32((np.int32(twos) + 127) << 23).view(np.float32)
    return _F(0) if x < _F(-40) else power * polynomial(_EXPONENTIAL, x - twos * _F(math.log(2)))


@kernel
def _squares(block: np.ndarray, out: np.ndarray, start: np.float32, n: int) -> None:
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
        if layer == 0 and before > LANES:
            product(error[:, : len(rows)], rows, scratch, _padded(before))
        else:
            row_products(error, seen, scratch, n)
        matrix = total[weight : weight + after * before].reshape(after, before)
        for unit in range(after):
            for j in range(before):
                matrix[unit, j] += scratch[unit, j]
        seen = values[ends[layer] - after : ends[layer]]
