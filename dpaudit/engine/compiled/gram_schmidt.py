"""Making a few long rows orthonormal in place. BLAS is several times slower on so thin a matrix."""

import functools

from dpaudit.engine.compiled.jit import FLOATS, INT, LANES, Code, Kernel, Pointer, Value

_CHAINS = 4  # Independent sums, to hide the latency of each addition.


@functools.lru_cache(maxsize=8)
def orthonormaliser(size: int) -> Kernel:
    """`apply(rows, runs, count)`, for single-precision `rows` [runs, count, size]."""
    code, whole = Code(FLOATS, INT, INT), size // LANES
    rows, runs, count = code.arguments

    def dot(first: Pointer, second: Pointer) -> Value:
        """In every lane."""
        sums = [code.variable() for _ in range(_CHAINS)]
        for start, length in code.blocks(whole, _CHAINS):
            for i, cell in enumerate(sums[:length]):
                cell[0] = first.vectors()[start + i].times(second.vectors()[start + i], cell[0])
        total = sum((cell[0] for cell in sums[1:]), sums[0][0])
        for bit in range(LANES.bit_length() - 1):
            total += total.lanes([lane ^ (1 << bit) for lane in range(LANES)])
        for i in range(whole * LANES, size):
            total += first[i] * second[i]
        return total

    def add(row: Pointer, other: Pointer, factor: Value) -> None:
        for i in code.range(whole):
            row.vectors()[i] = other.vectors()[i].times(factor, row.vectors()[i])
        if rest := size % LANES:
            ours, theirs = ((one + whole * LANES).vectors(rest) for one in (row, other))
            ours[0] = theirs[0].times(factor.lanes(range(rest)), ours[0])

    def scale(row: Pointer, factor: Value) -> None:
        for i in code.range(whole):
            row.vectors()[i] *= factor
        if rest := size % LANES:
            (row + whole * LANES).vectors(rest)[0] *= factor.lanes(range(rest))

    for run in code.range(runs):
        for index in code.range((run + 1) * count, run * count):
            row = rows + index * size
            for earlier in code.range(index, run * count):
                add(row, rows + earlier * size, 0 - dot(row, rows + earlier * size))
            scale(row, 1 / dot(row, row).through("sqrt"))
    return code.compiled()
