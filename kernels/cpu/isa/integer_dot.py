"""The exact integer products of one block of a panel, where sums are 32 bits wide."""

from warmslot.kernels.cpu.isa.emit import I16, I32, INTS, LANES, Emitter, Value, constant, vector
from warmslot.kernels.cpu.isa.features import ISA
from warmslot.kernels.cpu.matmul.panels import PANEL_LAYOUTS, PANEL_VECTORS
from warmslot.kernels.cpu.matmul.quantise import INPUT_CORRECTIONS_AT
from warmslot.kernels.cpu.matmul.unpack import BYTES, group_quads, unpack, unsigned_table
from warmslot.kernels.layouts import WeightType


def group_dots(
    e: Emitter, kind: WeightType, group: int, inputs: list[Value], block: Value
) -> dict[tuple[int, int], Value]:
    """Returns, for each input block and each 16 rows of the panel, the sums over the columns that share a scale."""
    add = {"avx512-vnni": _add_vnni, "portable": _add_portable}[ISA]
    layout, vectors = PANEL_LAYOUTS[kind], range(PANEL_VECTORS)
    starts = [I32(0) if layout.has_offsets else e.load(I32, x, INPUT_CORRECTIONS_AT + 4 * group) for x in inputs]
    sums = {(r, v): e.splat(start) for r, start in enumerate(starts) for v in vectors}
    for quad in sorted(group_quads(layout, group), key=lambda quad: quad % layout.planes[0]):  # word by word
        weights = [unpack(e, layout, unsigned_table(kind), block, quad, v) for v in vectors]
        for r, x in enumerate(inputs):
            values = e.b.bitcast(e.splat(e.load(I32, x, 4 * quad)), BYTES)
            for v in vectors:
                sums[r, v] = add(e, sums[r, v], weights[v], values)
    return sums


def _add_vnni(e: Emitter, total: Value, weights: Value, values: Value) -> Value:
    return e.call("llvm.x86.avx512.vpdpbusd.512", INTS, total, e.b.bitcast(weights, INTS), e.b.bitcast(values, INTS))


def _add_portable(e: Emitter, total: Value, weights: Value, values: Value) -> Value:
    """Widens even and odd bytes in place, in a pattern that LLVM maps to a multiply-add of pairs."""
    b, shorts, wide = e.b, vector(I16, 2 * LANES), vector(I32, 2 * LANES)
    weights, values, eight = b.bitcast(weights, shorts), b.bitcast(values, shorts), constant(shorts, 8)
    even = b.and_(weights, constant(shorts, 0xFF)), b.ashr(b.shl(values, eight), eight)
    odd = b.lshr(weights, eight), b.ashr(values, eight)
    for left, right in even, odd:
        products = b.mul(b.sext(left, wide), b.sext(right, wide))
        pairs = [e.shuffle(products, products, range(first, 2 * LANES, 2)) for first in (0, 1)]
        total = b.add(total, b.add(*pairs))
    return total
