"""Single-precision Gaussian noise, compiled so that many generators run side by side."""

import math

import numpy as np

from dpaudit.engine.compiled.kernels import kernel, log, polynomial

LANES = 64
_F, _U = np.float32, np.uint64
# Taylor coefficients, highest power first. Each series is within 1e-7 on the range it serves.
_SINE = tuple(_F((-1) ** k / math.factorial(2 * k + 1)) for k in range(5, -1, -1))
_COSINE = tuple(_F((-1) ** k / math.factorial(2 * k)) for k in range(6, -1, -1))


@kernel
def fill(seeds: np.ndarray, scale: np.float32, out: np.ndarray) -> None:
    """Fill `out` with N(0, scale^2) from LANES SFC64 generators, started at `seeds` [3, LANES].

    Box and Muller's transform turns each 64 bits into two numbers: 31 bits for the radius, so the
    tails end at 6.6 deviations, 32 for an angle in a half circle, and one for its side.
    """
    a, b, c = seeds[0], seeds[1], seeds[2]
    spare, halves = np.empty(2 * LANES, np.float32), np.empty((2, LANES), np.int32)
    for start in range(0, len(out), 2 * LANES):
        whole = start + 2 * LANES <= len(out)
        piece = out[start : start + 2 * LANES] if whole else spare
        counter = _U(start // (2 * LANES))
        for lane in range(LANES):
            bits = a[lane] + b[lane] + counter
            a[lane] = b[lane] ^ (b[lane] >> _U(11))
            b[lane] = c[lane] + (c[lane] << _U(3))
            c[lane] = ((c[lane] << _U(24)) | (c[lane] >> _U(40))) + bits
            halves[0, lane], halves[1, lane] = np.int32(bits), np.int32(bits >> _U(32))
        for lane in range(LANES):  # Apart from the 64-bit work, twice as many fit in a register.
            low, high = halves[0, lane], halves[1, lane]
            uniform = (_F(np.int32(low & 0x7FFFFFFF)) + _F(0.5)) * _F(2.0**-31)
            radius = scale * np.sqrt(abs(_F(2) * log(uniform)))
            angle = _F(high) * _F(math.pi * 2.0**-32)
            piece[lane] = radius * angle * polynomial(_SINE, angle * angle)
            piece[LANES + lane] = (-radius if low < 0 else radius) * polynomial(
                _COSINE, angle * angle
            )
        if not whole:
            for i in range(len(out) - start):
                out[start + i] = spare[i]
