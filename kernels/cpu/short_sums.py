"""The quantised product for x86 without VNNI, which multiplies bytes into 16-bit sums.

Widening a sum costs as much as multiplying, so sums stay 16 bits wide for as long as they cannot overflow: a whole
block for Q4_0, and half a block for Q8_0, whose input `quantise.py` rounds to that end. With AVX-512, a block of 16
outputs takes 19 or 20 vector instructions.

A block of weights is unpacked into registers once, and the rows of the input pass by it. Each output still adds its
blocks one after another, in a lane of its own.
"""

import inspect
from functools import reduce
from typing import Any

from numba import types
from numba.core import cgutils

from warmslot.kernels.cpu.emit import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    LINE_BYTES,
    ROUNDER,
    Emitter,
    Value,
    constant,
    vector,
)
from warmslot.kernels.cpu.integer_dot import BYTES, QUADS, unsigned_weights
from warmslot.kernels.cpu.isa import ISA
from warmslot.kernels.cpu.panels import PANEL_ROWS, PANEL_VECTORS
from warmslot.kernels.cpu.quantise import INPUT_MULTIPLIERS_AT, INPUT_OFFSET_AT, INPUT_SCALE_AT, input_block_bytes
from warmslot.kernels.cpu.simd import MEMORY, operation
from warmslot.kernels.weights import BLOCK_BYTES, WeightType

PASS_ROWS = 128
"""The most rows times panels of one call. Their float sums lie on the stack, and must stay in the first-level cache."""

AHEAD_BYTES = 1280
LINES_PER_ROW = 2
"""Rows take turns to prefetch, so that the waiting is spread over the arithmetic, if there are enough of them."""

WORDS = vector(I16, 2 * LANES)
VECTOR_BYTES = 4 * LANES
SUMS_BYTES = PANEL_VECTORS * VECTOR_BYTES


def _multiply_pairs(e: Emitter, a: Value, b: Value) -> Value:
    """Adds the products of neighbours: unsigned bytes by signed ones into words, or words into 32 bits."""
    result, wide, narrow = (WORDS, "pmaddubs.w", "pmadd.ub.sw") if a.type == BYTES else (INTS, "pmaddw.d", "pmadd.wd")
    if ISA == "avx512":
        return e.call(f"llvm.x86.avx512.{wide}.512", result, a, b)
    half, half_result = a.type.count // 2, vector(result.element, result.count // 2)
    low, high = (
        e.call(f"llvm.x86.avx2.{narrow}", half_result, e.shuffle(a, a, part), e.shuffle(b, b, part))
        for part in (range(half), range(half, 2 * half))
    )
    return e.shuffle(low, high, range(result.count))


def _block_dot(e: Emitter, kind: WeightType, weights: list[Value], x: Value) -> Value:
    """ROUNDER + the exact sum over a block, as floats, for 16 rows of a panel."""

    def broadcast(offset: int, lanes: Value) -> Value:
        return e.b.bitcast(e.splat(e.load(I32, x, offset)), lanes)

    total, chains = broadcast(INPUT_OFFSET_AT, INTS), 2 if kind == "q8_0" else 1
    for chain in range(chains):
        products = [
            _multiply_pairs(e, weights[quad], broadcast(4 * quad, BYTES)) for quad in range(chain, QUADS, chains)
        ]
        multipliers = broadcast(INPUT_MULTIPLIERS_AT + 4 * chain, WORDS) if kind == "q8_0" else constant(WORDS, 1)
        total = e.b.add(total, _multiply_pairs(e, reduce(e.b.add, products), multipliers))
    return e.b.bitcast(total, FLOATS)


def _sums_of(e: Emitter, sums: Value, row: Value) -> Value:
    return e.at(sums, e.b.mul(row, I64(SUMS_BYTES)))


def _add_block(e: Emitter, kind: WeightType, block: Value, rows: Value, x: Value, sums: Value, step: Value) -> None:
    """`step` is each row's share of the block's bytes."""
    b, vectors = e.b, range(PANEL_VECTORS)
    with b.if_then(b.icmp_signed(">", step, I64(LINES_PER_ROW * LINE_BYTES))):
        for offset in range(0, PANEL_ROWS * BLOCK_BYTES[kind], LINE_BYTES):
            e.prefetch(block, AHEAD_BYTES + offset, is_near=True)
    weights = [[unsigned_weights(e, kind, block, quad, v) for quad in range(QUADS)] for v in vectors]
    scales = [e.load_floats("f16", block, v * LANES * 2) for v in vectors]
    excesses = [b.fmul(scale, constant(FLOATS, -ROUNDER)) for scale in scales]  # exact, as a scale has 11 bits
    with cgutils.for_range(b, rows) as row:
        for line in range(LINES_PER_ROW):
            e.prefetch(e.at(block, b.mul(row.index, step)), AHEAD_BYTES + line * LINE_BYTES, is_near=True)
        values, own = e.at(x, b.mul(row.index, I64(input_block_bytes(kind)))), _sums_of(e, sums, row.index)
        input_scale = e.splat(e.load(F32, values, INPUT_SCALE_AT))
        terms = [e.fma(_block_dot(e, kind, weights[v], values), scales[v], excesses[v]) for v in vectors]
        for offset, term in zip(range(0, SUMS_BYTES, VECTOR_BYTES), terms, strict=True):
            e.store(e.fma(term, input_scale, e.load(FLOATS, own, offset)), own, offset)


def _deliver(e: Emitter, sums: Value, out: Value, adds: Value) -> None:
    with e.b.if_else(e.b.icmp_signed("!=", adds, I64(0))) as branches:
        for is_adding, branch in zip((True, False), branches, strict=True):
            with branch:
                for offset in range(0, SUMS_BYTES, VECTOR_BYTES):
                    total = e.load(FLOATS, sums, offset)
                    e.store(e.b.fadd(total, e.load(FLOATS, out, offset)) if is_adding else total, out, offset)


def panel_product(kind: WeightType) -> Any:
    block_bytes = PANEL_ROWS * BLOCK_BYTES[kind]

    def emit_product(
        e: Emitter,
        rows: Value,
        x: Value,
        x_stride: Value,
        weights: Value,
        panels: Value,
        gap: Value,
        blocks: Value,
        out: Value,
        out_stride: Value,
        adds: Value,
    ) -> None:
        """out = x @ weights.T, or out += if `adds`, for `panels` panels that lie `gap` panels apart."""
        b = e.b
        sums = b.alloca(F32, PANEL_ROWS * PASS_ROWS)
        sums.align = LINE_BYTES
        with cgutils.for_range(b, b.mul(panels, rows)) as row:
            for offset in range(0, SUMS_BYTES, VECTOR_BYTES):
                e.store(FLOATS(None), _sums_of(e, sums, row.index), offset)
        step = b.zext(b.udiv(I32(block_bytes), b.trunc(rows, I32)), I64)
        with cgutils.for_range(b, blocks) as block, cgutils.for_range(b, panels) as panel:
            number = b.add(b.mul(panel.index, b.mul(gap, blocks)), block.index)
            inputs, own = e.at(x, b.mul(block.index, x_stride)), _sums_of(e, sums, b.mul(panel.index, rows))
            _add_block(e, kind, e.at(weights, b.mul(number, I64(block_bytes))), rows, inputs, own, step)
        with cgutils.for_range(b, panels) as panel, cgutils.for_range(b, rows) as row:
            target = b.gep(out, [b.add(b.mul(row.index, out_stride), b.mul(panel.index, b.mul(gap, I64(PANEL_ROWS))))])
            _deliver(e, _sums_of(e, sums, b.add(b.mul(panel.index, rows), row.index)), target, adds)

    def product(e: Emitter, *arguments: Value) -> None:
        inner, parameters = e.call_new_function(f"panels_{kind}", arguments)
        emit_product(inner, *parameters)
        inner.b.ret_void()

    product.__signature__ = inspect.signature(emit_product)  # type: ignore[attr-defined]
    number = types.int64
    parameters = number, MEMORY, number, MEMORY, number, number, number, MEMORY, number, number
    return operation(types.none, *parameters)(product)
