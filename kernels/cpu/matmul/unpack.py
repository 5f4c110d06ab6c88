"""Unpacks a panel's codes to unsigned bytes, for any layout. The products take the zero point out again."""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from warmslot.kernels.cpu.isa.emit import (
    FLOATS,
    I8,
    I32,
    I64,
    INTS,
    LANES,
    LINE_BYTES,
    Emitter,
    Value,
    constant,
    vector,
)
from warmslot.kernels.cpu.isa.features import ISA
from warmslot.kernels.cpu.matmul.panels import PANEL_LAYOUTS, PANEL_ROWS, zero_point
from warmslot.kernels.layouts import BLOCK, Layout, WeightType

QUADS = BLOCK // 4
BYTES = vector(I8, 4 * LANES)
TABLE_BYTES = 16


def unsigned_table(kind: WeightType) -> tuple[int, ...]:
    """Returns the unsigned level of each code, or nothing if the codes serve as they are."""
    return tuple(level + zero_point(kind) for level in PANEL_LAYOUTS[kind].table)


def group_quads(layout: Layout, group: int) -> range:
    return range(QUADS * group // layout.groups, QUADS * (group + 1) // layout.groups)


def load_scales(e: Emitter, block: Value, group: int, v: int) -> Value:
    """Loads a group's f16 scales for 16 rows of a panel."""
    return e.load_floats("f16", block, 2 * (group * PANEL_ROWS + v * LANES))


def load_offsets(e: Emitter, layout: Layout, block: Value, group: int, v: int) -> Value:
    """Loads the offsets that go with `load_scales`. A scale times a zero point is exact in float32."""
    start = 2 * layout.groups * PANEL_ROWS + layout.offset_bytes * (group * PANEL_ROWS + v * LANES)
    if not layout.has_zero_points:
        return e.load_floats("f16", block, start)
    zero_points = e.b.zext(e.load(vector(I8), block, start), INTS)
    return e.b.fmul(load_scales(e, block, group, v), e.b.sitofp(e.b.neg(zero_points), FLOATS))


def unpack(e: Emitter, layout: Layout, table: Sequence[int], block: Value, quad: int, v: int) -> Value:
    """Loads four columns of 16 rows. A plane of w bits has them in word `quad % w`, from bit `quad - quad % w` on."""
    b, codes, start, low_bits = e.b, None, layout.head_bytes * PANEL_ROWS, 0
    for bits in layout.planes:
        words = e.load(INTS, block, start + quad % bits * PANEL_ROWS * 4 + v * LINE_BYTES)
        if bits < 8:
            shift = quad - quad % bits - low_bits
            moved = (b.lshr if shift >= 0 else b.shl)(words, constant(INTS, abs(shift)))
            words = b.and_(moved, constant(INTS, 0x01010101 * (((1 << bits) - 1) << low_bits)))
        codes = words if codes is None else b.or_(codes, words)
        start, low_bits = start + 4 * bits * PANEL_ROWS, low_bits + bits
    codes = b.bitcast(codes, BYTES)
    return _look_up(e, table, codes) if table else codes


def _look_up(e: Emitter, table: Sequence[int], codes: Value) -> Value:
    def repeated(count: int) -> Value:
        return ir.Constant(vector(I8, count), [*table] * (count // TABLE_BYTES))

    if ISA == "portable":
        return _look_up_by_lanes(e, repeated(TABLE_BYTES), codes)
    if ISA == "avx2":
        low, high = (e.call("llvm.x86.avx2.pshuf.b", half.type, repeated(2 * LANES), half) for half in e.halves(codes))
        return e.shuffle(low, high, range(BYTES.count))
    return e.call("llvm.x86.avx512.pshuf.b.512", BYTES, repeated(BYTES.count), codes)


def _look_up_by_lanes(e: Emitter, table: Value, codes: Value) -> Value:
    """Looks up lane by lane, in a pattern that LLVM turns into a byte shuffle on a CPU that has one."""
    room = cgutils.alloca_once(e.b, BYTES)
    e.store(codes, room)
    with cgutils.for_range_slice(e.b, I64(0), I64(BYTES.count), I64(TABLE_BYTES)) as (offset, _):
        indices, found = e.load(table.type, room, offset), table.type(None)
        for lane in map(I32, range(TABLE_BYTES)):
            found = e.b.insert_element(found, e.b.extract_element(table, e.b.extract_element(indices, lane)), lane)
        e.store(found, room, offset)
    return e.load(BYTES, room)
