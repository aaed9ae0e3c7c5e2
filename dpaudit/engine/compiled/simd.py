"""Two small matrix products for Numba, written on explicit vectors of floats.

BLAS needs large matrices to reach its speed. These reach it on one model's layers, so a whole
step of that model can stay in the processor's first cache.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

from dpaudit.engine.compiled.kernels import kernel

# Wider vectors than the registers would leave too few of those for a product's running sums.
LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
TILE = 2 * LANES
"""Row lengths given to the products must be multiples of this."""

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDICES = ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    pass


_vector = _VectorType("dpaudit_vector")
extending.register_model(_VectorType)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, _VECTOR)
)


_intrinsic: Any = extending.intrinsic  # Untyped, because callers leave out `typing`.


def _address(context: Any, builder: Any, kind: Any, args: Any) -> Any:
    array = context.make_array(kind)(context, builder, args[0])
    item = cgutils.get_item_pointer(context, builder, kind, array, args[1:3])
    return builder.bitcast(item, _VECTOR.as_pointer())


@_intrinsic
def _load(typing: Any, array: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args), align=4)

    return _vector(array, types.intp, types.intp), emit


@_intrinsic
def _store(typing: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, array, args), align=4)

    return types.void(array, types.intp, types.intp, _vector), emit


@_intrinsic
def _fetch(typing: Any, array: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place, number = cgutils.voidptr_t, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [place, number, number, number])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [place], kind)
        address = builder.bitcast(_address(context, builder, array, args), place)
        builder.call(prefetch, [address, number(0), number(3), number(1)])  # Read, keep, data.

    return types.void(array, types.intp, types.intp), emit


@_intrinsic
def _splat(typing: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), args[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _INDICES([0] * LANES))

    return _vector(types.float32), emit


@_intrinsic
def _fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(
            builder.fmul(*args[:2], flags=["contract"]), args[2], flags=["contract"]
        )

    return _vector(_vector, _vector, _vector), emit


@_intrinsic
def _sum(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[0]
        for shift in (8, 4, 2, 1) if LANES == 16 else (4, 2, 1):
            turned = builder.shuffle_vector(
                total, total, _INDICES([i ^ shift for i in range(LANES)])
            )
            total = builder.fadd(total, turned)
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.float32(_vector), emit


@kernel
def product(left: np.ndarray, right: np.ndarray, out: np.ndarray, length: int, add: bool) -> None:
    """Set or `add` left @ right[:, :length] to out[:, :length], four rows by two vectors a time."""
    last = left.shape[0] - 1
    for x in range(0, length, TILE):
        y = x + LANES
        for a in range(0, last + 1, 4):
            # Past the end a row is computed twice, which is cheaper than a second kind of tile.
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
            ax = ay = bx = by = cx = cy = dx = dy = _splat(0)
            for row in (a, b, c, d):  # A large result is far away, and can arrive meanwhile.
                _fetch(out, row, x)
                _fetch(out, row, y + LANES - 1)
            for k in range(left.shape[1]):
                first, second = _load(right, k, x), _load(right, k, y)
                factor = _splat(left[np.uintp(a), k])
                ax, ay = _fma(factor, first, ax), _fma(factor, second, ay)
                factor = _splat(left[np.uintp(b), k])
                bx, by = _fma(factor, first, bx), _fma(factor, second, by)
                factor = _splat(left[np.uintp(c), k])
                cx, cy = _fma(factor, first, cx), _fma(factor, second, cy)
                factor = _splat(left[np.uintp(d), k])
                dx, dy = _fma(factor, first, dx), _fma(factor, second, dy)
            if add:
                one = _splat(1)
                ax, ay = _fma(one, _load(out, a, x), ax), _fma(one, _load(out, a, y), ay)
                bx, by = _fma(one, _load(out, b, x), bx), _fma(one, _load(out, b, y), by)
                cx, cy = _fma(one, _load(out, c, x), cx), _fma(one, _load(out, c, y), cy)
                dx, dy = _fma(one, _load(out, d, x), dx), _fma(one, _load(out, d, y), dy)
            for row, u, v in ((a, ax, ay), (b, bx, by), (c, cx, cy), (d, dx, dy)):
                _store(out, row, x, u)
                _store(out, row, y, v)


@kernel
def row_products(left: np.ndarray, right: np.ndarray, out: np.ndarray, length: int) -> None:
    """out[i, j] = left[i, :length] . right[j, :length], two rows by four at a time."""
    last = len(right) - 1
    for x in range(0, len(left), 2):
        y = min(x + 1, len(left) - 1)
        for a in range(0, last + 1, 4):
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
            ax = ay = bx = by = cx = cy = dx = dy = _splat(0)
            for k in range(0, length, LANES):
                first, second = _load(left, x, k), _load(left, y, k)
                ra, rb = _load(right, a, k), _load(right, b, k)
                rc, rd = _load(right, c, k), _load(right, d, k)
                ax, bx = _fma(ra, first, ax), _fma(rb, first, bx)
                cx, dx = _fma(rc, first, cx), _fma(rd, first, dx)
                ay, by = _fma(ra, second, ay), _fma(rb, second, by)
                cy, dy = _fma(rc, second, cy), _fma(rd, second, dy)
            for column, u, v in ((a, ax, ay), (b, bx, by), (c, cx, cy), (d, dx, dy)):
                out[x, column], out[y, column] = _sum(u), _sum(v)
