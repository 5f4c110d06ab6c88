"""The instruction sets of x86. An operation takes the lanes of a register first: 16 for AVX-512, and 8 for AVX2."""

from collections.abc import Sequence
from functools import partial

from llvmlite import ir

from warmslot.kernels.cpu.isa.emit import I8, I16, I32, INTS, Emitter, Value, vector
from warmslot.kernels.cpu.isa.features import IS_ZEN
from warmslot.kernels.cpu.isa.record import InstructionSet, Tuning, quad_by_quad


def _add_fused(name: str, lanes: int, e: Emitter, total: Value | None, a: Value, b: Value) -> Value:
    instruction = partial(e.call, f"llvm.x86.avx512.{name}.{32 * lanes}", vector(I32, lanes))
    return e.by_registers(lanes, instruction, total or INTS(None), a, b)


def _add_in_two(part: Value, lanes: int, e: Emitter, total: Value | None, a: Value, b: Value) -> Value:
    """Multiplies parts of 8 or 16 bits into sums of twice the width, and adds those to the total."""
    names = ("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512") if part == I8 else ("avx2.pmadd.wd", "avx512.pmaddw.d.512")
    parts = vector(part, 32 * lanes // part.width)
    sums = vector(ir.IntType(2 * part.width), parts.count // 2)

    def add(total: Value, *operands: Value) -> Value:
        products = e.call(f"llvm.x86.{names[lanes == 16]}", sums, *(e.b.bitcast(each, parts) for each in operands))
        # Unless each sum is pinned, LLVM reorders a tile's additions and runs out of registers.
        return e.pinned(e.b.bitcast(e.b.add(e.b.bitcast(total, sums), products), total.type))

    return e.by_registers(lanes, add, total or INTS(None), a, b)


def _look_up(lanes: int, e: Emitter, table: Sequence[int], codes: Value) -> Value:
    name = "llvm.x86.avx512.pshuf.b.512" if lanes == 16 else "llvm.x86.avx2.pshuf.b"
    tables = ir.Constant(vector(I8, 4 * lanes), [*table] * (lanes // 4))

    def look_up(own: Value) -> Value:
        return e.b.bitcast(e.call(name, tables.type, tables, e.b.bitcast(own, tables.type)), own.type)

    return e.by_registers(lanes, look_up, codes)


# With AVX-512, a Zen reads one stream faster than four.
_WIDE = Tuning(
    (8, 2), (6, 2), 1 if IS_ZEN else 4, attention_tile=(6, 4), code_tile=(6, 16), strip_vectors=4, word_tile=(12, 2)
)
_NARROW = Tuning(
    (6, 1), (4, 1), streams=4, attention_tile=(6, 1), code_tile=(3, 8), strip_vectors=2, outer_rows=2, word_tile=(6, 1)
)

AVX2 = InstructionSet(
    "avx2",
    {"avx2", "fma", "f16c"},
    _NARROW,
    quad_by_quad(partial(_add_in_two, I8, 8)),
    partial(_add_in_two, I16, 8),
    partial(_look_up, 8),
    has_short_sums=True,
)
AVX_VNNI = InstructionSet(
    "avx-vnni",
    AVX2.features | {"avxvnni"},
    _NARROW._replace(integer_tile=(5, 1)),
    quad_by_quad(partial(_add_fused, "vpdpbusd", 8)),
    partial(_add_fused, "vpdpwssd", 8),
    partial(_look_up, 8),
)
AVX512 = InstructionSet(
    "avx512",
    AVX2.features | {"avx512f", "avx512bw"},
    _WIDE,
    quad_by_quad(partial(_add_in_two, I8, 16)),
    partial(_add_in_two, I16, 16),
    partial(_look_up, 16),
    has_short_sums=True,
)
AVX512_VNNI = InstructionSet(
    "avx512-vnni",
    AVX512.features | {"avx512vnni"},
    _WIDE,
    quad_by_quad(partial(_add_fused, "vpdpbusd", 16)),
    partial(_add_fused, "vpdpwssd", 16),
    partial(_look_up, 16),
)
