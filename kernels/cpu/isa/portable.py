"""The instruction set of any CPU: plain LLVM, in patterns that it maps to vector instructions where there are some."""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from warmslot.kernels.cpu.isa.emit import I8, I16, I32, I64, INTS, LANES, VECTOR_BYTES, Emitter, Value, constant, vector
from warmslot.kernels.cpu.isa.record import InstructionSet, Tuning, quad_by_quad

_WORDS = vector(I16, 2 * LANES)


def add_pairs(e: Emitter, total: Value | None, a: Value, b: Value) -> Value:
    products = e.b.mul(*(e.b.sext(e.b.bitcast(each, _WORDS), vector(I32, 2 * LANES)) for each in (a, b)))
    pairs = [e.shuffle(products, products, range(first, 2 * LANES, 2)) for first in (0, 1)]
    return e.b.add(total or INTS(None), e.b.add(*pairs))


def _add_quads(e: Emitter, total: Value | None, weights: Value, values: Value) -> Value:
    """Widens even and odd bytes in place."""
    b, eight = e.b, constant(_WORDS, 8)
    weights, values = b.bitcast(weights, _WORDS), b.bitcast(values, _WORDS)
    total = add_pairs(e, total, b.and_(weights, constant(_WORDS, 0xFF)), b.ashr(b.shl(values, eight), eight))
    return add_pairs(e, total, b.lshr(weights, eight), b.ashr(values, eight))


def _look_up(e: Emitter, table: Sequence[int], codes: Value) -> Value:
    entries, room = ir.Constant(vector(I8, len(table)), [*table]), cgutils.alloca_once(e.b, INTS)
    e.store(codes, room)
    with cgutils.for_range_slice(e.b, I64(0), I64(VECTOR_BYTES), I64(len(table))) as (offset, _):
        indices, found = e.load(entries.type, room, offset), entries.type(None)
        for lane in map(I32, range(len(table))):
            found = e.b.insert_element(found, e.b.extract_element(entries, e.b.extract_element(indices, lane)), lane)
        e.store(found, room, offset)
    return e.load(INTS, room)


PORTABLE = InstructionSet(
    "portable",
    set(),
    Tuning((2, 1), (1, 1), streams=4, attention_tile=(3, 1), code_tile=(1, 16), strip_vectors=1),
    quad_by_quad(_add_quads),
    add_pairs,
    _look_up,
)
