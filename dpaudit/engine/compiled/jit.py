"""A small notation for loops over vectors of floats, and its compiler.

Python code that uses these objects runs once, and writes machine code as it goes. So Python's own
loops and conditions are decided while compiling, and only `Code.range` loops in the result:

    for i in code.range(count):
        out[i] = left[i] * right[i] + 1

Operations are never reordered, so a result depends only on the processor. Nothing is kept on disk.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir

binding.initialize_native_target()
binding.initialize_native_asmprinter()
_FEATURES = binding.get_host_cpu_features()

LANES = 16 if _FEATURES.get("avx512f") else 8 if _FEATURES.get("avx") else 4
"""The floats in one of the processor's vectors."""
REGISTERS = 16 if _FEATURES.get("sse2") and LANES < 16 else 32

INT, INT32, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
VECTOR = ir.VectorType(FLOAT, LANES)
INTS, FLOATS, VECTORS = INT.as_pointer(), FLOAT.as_pointer(), VECTOR.as_pointer()


def _operator(real: str, whole: str, swapped: bool = False) -> Callable[[Any, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        operands = self._alike(other)[:: -1 if swapped else 1]
        return self._new(getattr(self.builder, real if self._is_real else whole)(*operands))

    return apply


def _comparison(sign: str) -> Callable[[Any, Any], Value]:
    def compare(self: Value, other: Any) -> Value:
        test = self.builder.fcmp_ordered if self._is_real else self.builder.icmp_signed
        return self._new(test(sign, *self._alike(other)))

    return compare


class Value:
    """A number or a vector. A number that meets a vector is repeated in every lane."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    __add__ = __radd__ = _operator("fadd", "add")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__, __gt__, equals = map(_comparison, ("<", "<=", ">", "=="))

    def __bool__(self) -> bool:
        raise TypeError("A value is not known while compiling: use `select`.")

    def constant(self, number: float) -> Value:
        """`number`, in the type of this value."""
        return self._new(self._alike(number)[1])

    def select(self, chosen: Value, otherwise: Value | float) -> Value:
        """`chosen` where this comparison holds, and `otherwise` elsewhere."""
        return self._new(self.builder.select(self.value, *chosen._alike(otherwise)))

    def at_most(self, limit: Value) -> Value:
        return (self < limit).select(self, limit)

    def times(self, factor: Value | float, plus: Value | float) -> Value:
        """self x `factor` + `plus`, for vectors, in one instruction where there is one."""
        return self.through("fmuladd", factor, plus)

    def through(self, function: str, *others: Value | float) -> Value:
        """One of LLVM's own functions, such as sqrt, of this vector and `others`."""
        operands = [self.value, *(self._alike(other)[1] for other in others)]
        vector = self.value.type
        name, kind = f"llvm.{function}.v{vector.count}f32", [vector] * len(operands)
        declared = self.builder.module.declare_intrinsic(name, (), ir.FunctionType(vector, kind))
        return self._new(self.builder.call(declared, operands))

    def cast(self, instruction: str, element: Any) -> Value:
        """This vector with its lanes turned into the type `element` by LLVM's `instruction`."""
        kind = ir.VectorType(element, self.value.type.count)
        return self._new(getattr(self.builder, instruction)(self.value, kind))

    def lanes(self, chosen: Sequence[int] | np.ndarray, after: Value | None = None) -> Value:
        """The `chosen` lanes of this vector, which those of `after` follow."""
        indices = ir.VectorType(INT32, len(chosen))([int(lane) for lane in chosen])
        second = self if after is None else after
        return self._new(self.builder.shuffle_vector(self.value, second.value, indices))

    def _splat(self, count: int) -> Any:
        one = ir.VectorType(self.value.type, 1)(ir.Undefined)
        first = self._new(self.builder.insert_element(one, self.value, INT32(0)))
        return first.lanes([0] * count).value

    @property
    def _is_real(self) -> bool:
        return getattr(self.value.type, "element", self.value.type) == FLOAT

    def _new(self, value: Any) -> Value:
        return Value(self.builder, value)

    def _alike(self, other: Value | float) -> list[Any]:
        kind = self.value.type
        if not isinstance(other, Value):
            number = float(other) if self._is_real else int(other)
            return [self.value, kind([number] * kind.count if hasattr(kind, "count") else number)]
        if kind == other.value.type:
            return [self.value, other.value]
        if hasattr(kind, "count"):
            return [self.value, other._splat(kind.count)]
        return [self._splat(other.value.type.count), other.value]


Index = Value | int


class Pointer:
    """An address. Offsets count whatever it points to, and no bounds are checked."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        steps = offset.value if isinstance(offset, Value) else INT(int(offset))
        return Pointer(self.builder, self.builder.gep(self.value, [steps], inbounds=True))

    def __getitem__(self, offset: Index) -> Value:
        found = self.builder.load((self + offset).value, align=4)
        return Value(self.builder, self.builder.sext(found, INT) if found.type == INT32 else found)

    def __setitem__(self, offset: Index, value: Value) -> None:
        is_short = self.value.type.pointee == INT32
        stored = self.builder.trunc(value.value, INT32) if is_short else value.value
        self.builder.store(stored, (self + offset).value, align=4)

    def vectors(self, lanes: int = LANES) -> Pointer:
        """This address of numbers, as that of vectors of them."""
        kind = ir.VectorType(self.value.type.pointee, lanes).as_pointer()
        return Pointer(self.builder, self.builder.bitcast(self.value, kind))

    def floats(self) -> Pointer:
        """This address of vectors, as that of their floats."""
        return Pointer(self.builder, self.builder.bitcast(self.value, FLOATS))

    def integers(self) -> Pointer:
        """This address of vectors, as that of integers of the same size."""
        return Pointer(self.builder, self.builder.bitcast(self.value, INT32.as_pointer()))

    def prefetch(self) -> None:
        """Start to bring this address into the second cache."""
        kind = ir.FunctionType(ir.VoidType(), [FLOATS, INT32, INT32, INT32])
        function = self.builder.module.declare_intrinsic("llvm.prefetch", [FLOATS], kind)
        self.builder.call(function, [self.floats().value, INT32(0), INT32(2), INT32(1)])


class Code:
    """A function that is being written, whose `arguments` have the types `kinds`."""

    def __init__(self, *kinds: Any, caller: Code | None = None) -> None:
        self.module: Any = ir.Module() if caller is None else caller.module
        self.tables: list[np.ndarray] = [] if caller is None else caller.tables
        name = self.module.get_unique_name("kernel")
        self.function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), kinds), name)
        self.function.attributes.add("noinline")  # Small functions compile faster.
        self._top, self.builder = (ir.IRBuilder(self.function.append_basic_block()) for _ in "ab")
        self._top.position_before(self._top.branch(self.builder.block))
        self.arguments: list[Any] = [
            (Pointer if argument.type.is_pointer else Value)(self.builder, argument)
            for argument in self.function.args
        ]

    def vector(self, number: float) -> Value:
        return Value(self.builder, VECTOR([float(number)] * LANES))

    def variable(self, start: Value | float = 0.0) -> Pointer:
        """A place for a vector, read and written at the offset 0. It becomes a register."""
        start = start if isinstance(start, Value) else self.vector(start)
        place = Pointer(self.builder, self._top.alloca(start.value.type))
        place[0] = start
        return place

    def table(self, numbers: Any) -> Pointer:
        """The address of a constant array of integers."""
        self.tables.append(np.ascontiguousarray(numbers, np.int32))
        address = INT(self.tables[-1].ctypes.data)
        return Pointer(self.builder, self.builder.inttoptr(address, INT32.as_pointer()))

    def range(self, stop: Index, start: Index = 0, step: int = 1) -> Iterator[Value]:
        """A loop in the compiled code. Python runs its body once, and may not break out of it."""
        first, last = (n.value if isinstance(n, Value) else INT(int(n)) for n in (start, stop))
        builder, before = self.builder, self.builder.block
        body, after = (self.function.append_basic_block() for _ in "ab")
        builder.cbranch(builder.icmp_signed("<", first, last), body, after)
        builder.position_at_end(body)
        index = builder.phi(INT)
        index.add_incoming(first, before)
        yield Value(builder, index)
        following = builder.add(index, INT(step), flags=["nsw"])
        index.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, last), body, after)
        builder.position_at_end(after)

    def blocks(self, count: int, most: int) -> Iterator[tuple[Value, int]]:
        """A loop over `count` items in nearly equal blocks of at most `most`: (first, size)."""
        size, larger = divmod(count, -(-count // most))
        edges = 0, larger * (size + 1), count
        for (start, stop), step in zip(itertools.pairwise(edges), (size + 1, size), strict=True):
            if start < stop:
                for first in self.range(stop, start, step):
                    yield first, step

    def call(self, write: Callable[..., None], *arguments: Value | Pointer) -> None:
        """Call a function of its own, which `write(code, *its arguments)` writes."""
        callee = Code(*(argument.value.type for argument in arguments), caller=self)
        callee.function.linkage = "internal"
        write(callee, *callee.arguments)
        callee.builder.ret_void()
        self.builder.call(callee.function, [argument.value for argument in arguments])

    def compiled(self) -> Kernel:
        self.builder.ret_void()
        return Kernel(self)


class Kernel:
    """Compiled code. It takes contiguous arrays for pointers, and holds Python's lock."""

    def __init__(self, code: Code) -> None:
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            binding.get_host_cpu_name(), _FEATURES.flatten(), opt=2, jit=True
        )
        code.module.triple, code.module.data_layout = machine.triple, str(machine.target_data)
        module = binding.parse_assembly(str(code.module))
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        options = binding.create_pipeline_tuning_options(2)
        passes.run(module, binding.create_pass_builder(machine, options))
        self._engine, self._tables = binding.create_mcjit_compiler(module, machine), code.tables
        self._engine.finalize_object()
        numbers = {INT: ctypes.c_int64, FLOAT: ctypes.c_float}
        kinds: list[Any] = [numbers.get(a.type, ctypes.c_void_p) for a in code.function.args]
        address = self._engine.get_function_address(code.function.name)
        self._function = ctypes.PYFUNCTYPE(None, *kinds)(address)

    def __call__(self, *arguments: np.ndarray | float) -> None:
        self._function(*[a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments])
