"""Single-precision Gaussian noise, compiled so that many generators run side by side."""

import functools
import math

from dpaudit.engine.compiled.elementary import log, polynomial
from dpaudit.engine.compiled.jit import FLOAT, FLOATS, INT, INT32, INTS, LANES, Code, Kernel

GENERATORS = 64
ROUND = 2 * GENERATORS
"""How many numbers are made at a time."""

_WIDTH = 4 * LANES  # Four registers' work in turn hides each instruction's latency.
# Taylor coefficients, highest power first. Each series is within 1e-7 on the range it serves.
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(5, -1, -1)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(6, -1, -1)]


@functools.cache
def filler() -> Kernel:
    """`fill(seeds, scale, out, rounds)`: `rounds` x ROUND draws of N(0, scale^2) into `out`.

    `seeds` [3, GENERATORS] start as many SFC64 generators. Box and Muller's transform turns each 64
    bits into two numbers: 31 bits for the radius, so the tails end at 6.6 deviations, 32 for an
    angle in a half circle, and one for its side.
    """
    code = Code(INTS, FLOAT, FLOATS, INT)
    seeds, scale, out, rounds = code.arguments
    for counter in code.range(rounds):
        for lane in code.range(GENERATORS, step=_WIDTH):
            state = [(seeds + lane + part * GENERATORS).vectors(_WIDTH) for part in range(3)]
            a, b, c = (part[0] for part in state)
            bits = a + b + counter
            state[0][0], state[1][0] = b ^ (b >> 11), c + (c << 3)
            state[2][0] = ((c << 24) | (c >> 40)) + bits
            low, high = bits.cast("trunc", INT32), (bits >> 32).cast("trunc", INT32)
            uniform = (low & 0x7FFFFFFF).cast("sitofp", FLOAT).times(2.0**-31, 2.0**-32)
            radius = log(uniform).through("fabs").through("sqrt") * (scale * math.sqrt(2))
            angle = high.cast("sitofp", FLOAT) * (math.pi * 2.0**-32)
            square, piece = angle * angle, out + counter * ROUND + lane
            piece.vectors(_WIDTH)[0] = radius * (angle * polynomial(_SINE, square))
            signed = radius.through("copysign", low.cast("bitcast", FLOAT))
            (piece + GENERATORS).vectors(_WIDTH)[0] = signed * polynomial(_COSINE, square)
    return code.compiled()
