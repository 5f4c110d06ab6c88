"""The quantised product for x86 without VNNI, which multiplies bytes into 16-bit sums.

Widening a sum costs as much as multiplying, so sums stay 16 bits wide for as long as they cannot overflow: a whole
block for Q4_0, and half a block for Q8_0, whose input `quantise.py` rounds to that end. With AVX-512, a block of 16
outputs takes 19 or 20 vector instructions.

With AVX-512, a block of weights is unpacked into registers once, and the rows of the input pass by it. AVX2's registers
cannot hold it, so there a tile of rows shares each load. Either way, each output adds its blocks one after another, in
a lane of its own.
"""

import inspect
from collections.abc import Callable
from functools import partial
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

TILE_HEIGHTS = (4, 2, 1)
AHEAD_BYTES = 1280
ROW_PREFETCH_BYTES = 2 * LINE_BYTES
"""Rows take turns to prefetch, so that the waiting is spread over the arithmetic, if there are enough of them."""

WORDS = vector(I16, 2 * LANES)
VECTOR_BYTES = 4 * LANES
SUMS_BYTES = PANEL_VECTORS * VECTOR_BYTES

Weights = Callable[[int], Value]
"""Of 16 rows of a panel, by the number of a quad of columns."""


def _halves(e: Emitter, value: Value) -> list[Value]:
    half = value.type.count // 2
    return [e.shuffle(value, value, part) for part in (range(half), range(half, 2 * half))]


def _multiply_pairs(e: Emitter, a: Value, b: Value) -> Value:
    """Adds the products of neighbours: unsigned bytes by signed ones into words, or words into 32 bits."""
    result, wide, narrow = (WORDS, "pmaddubs.w", "pmadd.ub.sw") if a.type == BYTES else (INTS, "pmaddw.d", "pmadd.wd")
    if ISA == "avx512":
        return e.call(f"llvm.x86.avx512.{wide}.512", result, a, b)
    half_result = vector(result.element, result.count // 2)
    pairs = zip(_halves(e, a), _halves(e, b), strict=True)
    low, high = (e.call(f"llvm.x86.avx2.{narrow}", half_result, *operands) for operands in pairs)
    return e.shuffle(low, high, range(result.count))


def _settled(e: Emitter, value: Value) -> Value:
    """LLVM would reorder a tile's integer sums, and then run out of AVX2's registers."""
    if ISA == "avx512":
        return value
    low, high = (e.pinned(half) for half in _halves(e, value))
    return e.shuffle(low, high, range(value.type.count))


def _block_dots(e: Emitter, kind: WeightType, weights: Weights, inputs: list[Value]) -> list[Value]:
    """For each input block: ROUNDER + its exact sums with the 16 rows, as floats."""

    def broadcast(x: Value, offset: int, lanes: Value) -> Value:
        return e.b.bitcast(e.splat(e.load(I32, x, offset)), lanes)

    totals: dict[int, Value] = {}
    chains = 2 if kind == "q8_0" else 1
    for chain in range(chains):
        words: dict[int, Value] = {}
        for quad in range(chain, QUADS, chains):
            columns = weights(quad)
            for r, x in enumerate(inputs):
                product = _multiply_pairs(e, columns, broadcast(x, 4 * quad, BYTES))
                words[r] = _settled(e, e.b.add(words[r], product) if r in words else product)
        for r, x in enumerate(inputs):
            factors = broadcast(x, INPUT_MULTIPLIERS_AT + 4 * chain, WORDS) if kind == "q8_0" else constant(WORDS, 1)
            widened = _multiply_pairs(e, words[r], factors)
            totals[r] = _settled(e, e.b.add(totals[r] if chain else broadcast(x, INPUT_OFFSET_AT, INTS), widened))
    return [e.b.bitcast(total, FLOATS) for total in totals.values()]


def _scaling(e: Emitter, block: Value, v: int) -> tuple[Value, Value]:
    """The factor and the addend that turn what `_block_dots` gives into the sum times the weights' scale."""
    scale = e.load_floats("f16", block, v * LANES * 2)
    return scale, e.b.fmul(scale, constant(FLOATS, -ROUNDER))  # exact, as a scale has 11 bits


def _accumulate(e: Emitter, term: Value, input_block: Value, sums: Value, offset: int) -> None:
    input_scale = e.splat(e.load(F32, input_block, INPUT_SCALE_AT))
    e.store(e.fma(term, input_scale, e.load(FLOATS, sums, offset)), sums, offset)


def _sums_of(e: Emitter, sums: Value, row: Value) -> Value:
    return e.at(sums, e.b.mul(row, I64(SUMS_BYTES)))


def _prefetch(e: Emitter, start: Value, count: int) -> None:
    for offset in range(0, count, LINE_BYTES):
        e.prefetch(start, AHEAD_BYTES + offset, is_near=True)


def _add_by_rows(e: Emitter, kind: WeightType, block: Value, rows: Value, x: Value, sums: Value, step: Value) -> None:
    b, vectors = e.b, range(PANEL_VECTORS)
    weights = [[unsigned_weights(e, kind, block, quad, v) for quad in range(QUADS)] for v in vectors]
    scalings = [_scaling(e, block, v) for v in vectors]
    with cgutils.for_range(b, rows) as row:
        _prefetch(e, e.at(block, b.mul(row.index, step)), ROW_PREFETCH_BYTES)
        values, own = e.at(x, b.mul(row.index, I64(input_block_bytes(kind)))), _sums_of(e, sums, row.index)
        terms = [e.fma(_block_dots(e, kind, weights[v].__getitem__, [values])[0], *scalings[v]) for v in vectors]
        for v, term in enumerate(terms):
            _accumulate(e, term, values, own, v * VECTOR_BYTES)


def _add_by_tiles(e: Emitter, kind: WeightType, block: Value, rows: Value, x: Value, sums: Value, step: Value) -> None:
    b, done = e.b, I64(0)
    for height in TILE_HEIGHTS:
        tiles = b.udiv(b.sub(rows, done), I64(height))
        with cgutils.for_range(b, tiles) as tile:
            row = b.add(done, b.mul(tile.index, I64(height)))
            _prefetch(e, e.at(block, b.mul(row, step)), height * ROW_PREFETCH_BYTES)
            _add_tile(e, kind, block, height, e.at(x, b.mul(row, I64(input_block_bytes(kind)))), _sums_of(e, sums, row))
        done = b.add(done, b.mul(tiles, I64(height)))


def _add_tile(e: Emitter, kind: WeightType, block: Value, height: int, x: Value, sums: Value) -> None:
    for v in range(PANEL_VECTORS):
        # Through new pointers, or LLVM would keep what it has loaded before, on the stack.
        source, values = e.pinned(block), e.pinned(x) if height > 1 else x
        inputs = [e.at(values, r * input_block_bytes(kind)) for r in range(height)]
        dots = _block_dots(e, kind, partial(unsigned_weights, e, kind, source, v=v), inputs)
        scaling = _scaling(e, source, v)
        for r, term in enumerate([e.fma(dot, *scaling) for dot in dots]):
            _accumulate(e, term, inputs[r], sums, r * SUMS_BYTES + v * VECTOR_BYTES)


def _add_block(e: Emitter, kind: WeightType, block: Value, rows: Value, x: Value, sums: Value, step: Value) -> None:
    """`step` is each row's share of the block's bytes."""
    with e.b.if_then(e.b.icmp_signed(">", step, I64(ROW_PREFETCH_BYTES))):
        _prefetch(e, block, PANEL_ROWS * BLOCK_BYTES[kind])
    (_add_by_rows if ISA == "avx512" else _add_by_tiles)(e, kind, block, rows, x, sums, step)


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
