"""The exact integer products of one block of a panel, where sums are 32 bits wide."""

from warmslot.kernels.cpu.emit import I8, I16, I32, INTS, LANES, LINE_BYTES, Emitter, Value, constant, vector
from warmslot.kernels.cpu.isa import ISA
from warmslot.kernels.cpu.panels import PANEL_ROWS, SCALES_BYTES
from warmslot.kernels.cpu.quantise import INPUT_OFFSET_AT
from warmslot.kernels.weights import BLOCK, WeightType

QUADS = BLOCK // 4
BYTES = vector(I8, 4 * LANES)


def block_dots(e: Emitter, kind: WeightType, inputs: list[Value], block: Value) -> dict[tuple[int, int], Value]:
    """For each input block and each 16 rows of the panel, the sums over the block's 32 columns."""
    dot = {"avx512-vnni": _Vnni, "portable": _Portable}[ISA]
    vectors = range(PANEL_ROWS // LANES)
    sums = {(r, v): dot(e, x) for r, x in enumerate(inputs) for v in vectors}
    for quad in range(QUADS) if kind == "q8_0" else (0, 4, 1, 5, 2, 6, 3, 7):
        weights = [unsigned_weights(e, kind, block, quad, v) for v in vectors]
        for r, x in enumerate(inputs):
            values = e.b.bitcast(e.splat(e.load(I32, x, 4 * quad)), BYTES)
            for v in vectors:
                sums[r, v].add(weights[v], values)
    return {cell: dot.total for cell, dot in sums.items()}


def unsigned_weights(e: Emitter, kind: WeightType, block: Value, quad: int, v: int) -> Value:
    """Four columns of 16 rows. A Q4_0 byte holds column i in its low half, and i + 16 in its high one."""
    stored = quad if kind == "q8_0" else quad % (QUADS // 2)
    words = e.load(INTS, block, SCALES_BYTES + stored * PANEL_ROWS * 4 + v * LINE_BYTES)
    if kind == "q4_0":
        words = e.b.and_(e.b.lshr(words, constant(INTS, 4 * (quad != stored))), constant(INTS, 0x0F0F0F0F))
    return e.b.bitcast(words, BYTES)


class _Dot:
    """A running sum that starts from the input's offset, which takes the weights' zero point out again."""

    def __init__(self, e: Emitter, input_block: Value) -> None:
        self.e = e
        self.total = e.splat(e.load(I32, input_block, INPUT_OFFSET_AT))

    def add(self, weights: Value, values: Value) -> None:
        raise NotImplementedError


class _Vnni(_Dot):
    def add(self, weights: Value, values: Value) -> None:
        operands = (self.e.b.bitcast(operand, INTS) for operand in (weights, values))
        self.total = self.e.call("llvm.x86.avx512.vpdpbusd.512", INTS, self.total, *operands)


class _Portable(_Dot):
    def add(self, weights: Value, values: Value) -> None:
        """Even and odd bytes are widened in place, in a pattern that LLVM maps to a multiply-add of pairs."""
        e, b = self.e, self.e.b
        shorts, wide = vector(I16, 2 * LANES), vector(I32, 2 * LANES)
        weights, values, eight = b.bitcast(weights, shorts), b.bitcast(values, shorts), constant(shorts, 8)
        even = b.and_(weights, constant(shorts, 0xFF)), b.ashr(b.shl(values, eight), eight)
        odd = b.lshr(weights, eight), b.ashr(values, eight)
        for left, right in even, odd:
            products = b.mul(b.sext(left, wide), b.sext(right, wide))
            pairs = [e.shuffle(products, products, range(first, 2 * LANES, 2)) for first in (0, 1)]
            self.total = b.add(self.total, b.add(*pairs))
