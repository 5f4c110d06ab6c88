"""Vector operations as LLVM IR.

A vector has 16 lanes on every CPU, and LLVM splits it over narrower registers. So sums are grouped the same way
on all of them.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from warmslot.kernels.cpu.isa.features import CONVERTS_F16

LANES = 16
VECTOR_BYTES = 4 * LANES
LINE_BYTES = 64
LARGEST_F16, LARGEST_BF16 = 65504.0, float.fromhex("0x1.fep127")
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
"""The floats near this one are the integers, and their bits count up with them."""

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
Value = Any  # llvmlite has no type annotations


def vector(element: Value, count: int = LANES) -> Value:
    return ir.VectorType(element, count)


FLOATS, INTS, SHORTS = vector(F32), vector(I32), vector(I16)


def constant(kind: Value, value: float) -> Value:
    return ir.Constant(kind, [value] * kind.count)


class Emitter:
    """Wraps an IR builder with vector operations. Offsets are in bytes, as Python or IR integers."""

    def __init__(self, builder: Value) -> None:
        self.b = builder

    def at(self, pointer: Value, index: Value, stride: int = 1) -> Value:
        offset = I64(index * stride) if isinstance(index, int) else self.b.mul(index, I64(stride))
        return self.b.gep(self.b.bitcast(pointer, I8.as_pointer()), [offset])

    def load(self, kind: Value, pointer: Value, offset: Value = 0) -> Value:
        return self.b.load(self.b.bitcast(self.at(pointer, offset), kind.as_pointer()), align=1, typ=kind)

    def store(self, value: Value, pointer: Value, offset: Value = 0) -> None:
        self.b.store(value, self.b.bitcast(self.at(pointer, offset), value.type.as_pointer()), align=1)

    def variable(self, value: Value) -> Value:
        """Returns a pointer to the value. LLVM keeps it in a register, also from one round of a loop to the next."""
        return cgutils.alloca_once_value(self.b, value)

    def stack_vectors(self, count: int) -> Value:
        with self.b.goto_entry_block():
            room = self.b.alloca(FLOATS, count)
        room.align = LINE_BYTES
        return room

    def loop(self, count: Value) -> Iterator[Value]:
        """Yields an index once. What is emitted meanwhile runs `count` times."""
        with cgutils.for_range(self.b, I64(count) if isinstance(count, int) else count) as loop:
            yield loop.index

    def equals(self, value: Value, number: int) -> Value:
        return self.b.icmp_signed("==", value, value.type(number))

    def call(self, name: str, result: Value, *operands: Value) -> Value:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), operands)

    def call_new_function(self, name: str, emit: Callable[..., None], arguments: Value) -> None:
        """Calls a new function with the members of a tuple. `emit(emitter, parameters)` writes its body.

        LLVM may neither inline it nor unroll its loops: either would push sums out of the registers.
        """
        operands = cgutils.unpack_tuple(self.b, arguments)
        signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        function = ir.Function(self.b.module, signature, self.b.module.get_unique_name(name))
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.add("optsize")
        self.b.call(function, operands)
        emit(inner := Emitter(ir.IRBuilder(function.append_basic_block())), function.args)
        inner.b.ret_void()

    def prefetch(self, pointer: Value, offset: Value = 0, is_near: bool = False, is_write: bool = False) -> None:
        """Prefetches into L1 if `is_near`, and otherwise into L2. The pointer need not be valid."""
        hints = I32(int(is_write)), I32(3 if is_near else 2), I32(1)
        self.call("llvm.prefetch.p0", ir.VoidType(), self.at(pointer, offset), *hints)

    def keep_order(self) -> None:
        """Lets LLVM move no load or prefetch across this point. It emits no instruction."""
        self.b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def opaque(self, pointer: Value) -> Value:
        """Returns the pointer in a register of its own, so that LLVM does not derive it anew in every round."""
        return self.b.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)

    def pinned(self, value: Value) -> Value:
        """Returns the pointer or x86 vector in a register at this very point, and hides its origin from LLVM."""
        register = "=v,0" if isinstance(value.type, ir.VectorType) else "=r,0"
        return self.b.asm(ir.FunctionType(value.type, [value.type]), "", register, [value], side_effect=True)

    def shuffle(self, a: Value, b: Value, order: Any) -> Value:
        order = list(order)
        return self.b.shuffle_vector(a, b, ir.Constant(vector(I32, len(order)), order))

    def halves(self, value: Value) -> list[Value]:
        half = value.type.count // 2
        return [self.shuffle(value, value, part) for part in (range(half), range(half, 2 * half))]

    def by_registers(self, lanes: int, operation: Callable[..., Value], *operands: Value) -> Value:
        """Applies an operation on registers of so many lanes to each part of the operands."""
        if operands[0].type.count == lanes:
            return operation(*operands)
        halves = zip(*map(self.halves, operands), strict=True)
        low, high = (self.by_registers(lanes, operation, *half) for half in halves)
        return self.shuffle(low, high, range(2 * low.type.count))

    def splat(self, scalar: Value, count: int = LANES) -> Value:
        empty = vector(scalar.type, count)(None)
        return self.shuffle(self.b.insert_element(empty, scalar, I32(0)), empty, [0] * count)

    def lanes_below(self, end: Value) -> Value:
        return self.b.icmp_signed("<", ir.Constant(INTS, list(range(LANES))), self.splat(self.b.trunc(end, I32)))

    def lanes_between(self, first: Value, end: Value) -> Value:
        return self.b.and_(self.b.not_(self.lanes_below(first)), self.lanes_below(end))

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        """Returns a * b + c, which is always fused if the CPU can fuse, and never if it cannot."""
        return self.call(f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)

    def maximum(self, a: Value, b: Value) -> Value:
        """Returns `b` where either is NaN."""
        return self.b.select(self.b.fcmp_ordered(">", a, b), a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        return self.b.select(self.b.fcmp_ordered("<", a, b), a, b)

    def absolute(self, a: Value) -> Value:
        return self.call("llvm.fabs.v16f32", FLOATS, a)

    def reduce(self, lanes: Value, combine: Any) -> Value:
        while (half := lanes.type.count // 2) > 0:
            lanes = combine(self.shuffle(lanes, lanes, range(half)), self.shuffle(lanes, lanes, range(half, 2 * half)))
        return self.b.extract_element(lanes, I32(0))

    def round(self, lanes: Value) -> tuple[Value, Value]:
        """Rounds to the nearest even, as floats and as integers. Adding ROUNDER pushes the fraction out."""
        shifted = self.b.fadd(lanes, constant(FLOATS, ROUNDER))
        integers = self.b.sub(self.b.bitcast(shifted, INTS), constant(INTS, ROUNDER_BITS))
        return self.b.fsub(shifted, constant(FLOATS, ROUNDER)), integers

    def load_floats(self, kind: str, pointer: Value, offset: Value = 0) -> Value:
        if kind == "f32":
            return self.load(FLOATS, pointer, offset)
        return self.widen(kind, self.load(SHORTS, pointer, offset))

    def widen(self, kind: str, shorts: Value) -> Value:
        b = self.b
        if kind == "f16" and CONVERTS_F16:
            return b.fpext(b.bitcast(shorts, vector(ir.HalfType())), FLOATS)
        high = b.shl(b.zext(shorts, INTS), constant(INTS, 16))
        if kind == "bf16":
            return b.bitcast(high, FLOATS)
        placed = b.and_(b.ashr(high, constant(INTS, 3)), constant(INTS, 0x8FFFFFFF))
        return b.fmul(b.bitcast(placed, FLOATS), constant(FLOATS, 2.0**112))

    def to_bf16(self, lanes: Value) -> Value:
        """Rounds to the nearest even, and keeps the result finite as `to_f16` does."""
        b, sixteen = self.b, constant(INTS, 16)
        lanes = self.minimum(self.maximum(lanes, constant(FLOATS, -LARGEST_BF16)), constant(FLOATS, LARGEST_BF16))
        bits = b.bitcast(lanes, INTS)
        odd = b.and_(b.lshr(bits, sixteen), constant(INTS, 1))
        return b.trunc(b.lshr(b.add(b.add(bits, odd), constant(INTS, 0x7FFF)), sixteen), SHORTS)

    def to_f16(self, lanes: Value) -> Value:
        """Rounds to the nearest even. The result is always finite, so that a masked value times zero is zero."""
        b = self.b
        lanes = self.minimum(self.maximum(lanes, constant(FLOATS, -LARGEST_F16)), constant(FLOATS, LARGEST_F16))
        if CONVERTS_F16:
            return b.bitcast(b.fptrunc(lanes, vector(ir.HalfType())), SHORTS)
        size = self.absolute(lanes)
        bits = b.bitcast(size, INTS)
        odd = b.and_(b.lshr(bits, constant(INTS, 13)), constant(INTS, 1))
        normal = b.lshr(b.add(b.add(bits, odd), constant(INTS, 0xFFF - (112 << 23))), constant(INTS, 13))
        _, subnormal = self.round(b.fmul(size, constant(FLOATS, 2.0**24)))
        unsigned = b.select(b.fcmp_ordered("<", size, constant(FLOATS, 2.0**-14)), subnormal, normal)
        sign = b.and_(b.lshr(b.bitcast(lanes, INTS), constant(INTS, 16)), constant(INTS, 0x8000))
        return b.trunc(b.or_(unsigned, sign), SHORTS)
