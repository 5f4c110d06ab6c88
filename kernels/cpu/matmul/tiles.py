"""Small matrix products whose sums stay in registers.

Each output adds its terms one after another, in its own lane. So the shape of the tile that it falls in, which
varies with the batch and the CPU, cannot change its bits.
"""

from collections.abc import Callable
from typing import Any

from numba.core import cgutils

from warmslot.kernels.cpu.isa.emit import F32, FLOATS, I64, LANES, LINE_BYTES, VECTOR_BYTES, Emitter, Value
from warmslot.kernels.cpu.isa.features import HAS_SHORT_SUMS
from warmslot.kernels.cpu.isa.integer_dot import group_dots
from warmslot.kernels.cpu.isa.simd import row_tile
from warmslot.kernels.cpu.matmul.panels import PANEL_LAYOUTS, PANEL_ROWS, PANEL_VECTORS
from warmslot.kernels.cpu.matmul.passes import Block, if_given, prefetch_share, sums_of
from warmslot.kernels.cpu.matmul.quantise import INPUT_CORRECTIONS_AT, INPUT_SCALE_AT, rounding_for
from warmslot.kernels.cpu.matmul.unpack import load_offsets, load_scales
from warmslot.kernels.layouts import BLOCK, WeightType
from warmslot.kernels.weights import BLOCK_BYTES, QUANTISED

NEAR_PREFETCH_ROWS = 3 if HAS_SHORT_SUMS else 0
"""A tile of up to this many rows waits for memory and soon reaches what it prefetches, so it prefetches into L1."""

Cell = tuple[int, int]  # (row, vector)
AddTerm = Callable[[Emitter, list[Value], Value, Value, dict[Cell, Value]], dict[Cell, Value]]
"""(emitter, the rows of A, the index of the term, its part of B, the sums) -> the new sums"""


def float_tile(kind: WeightType, max_rows: int, vectors: int) -> Any:
    term_bytes = vectors * LANES * BLOCK_BYTES[kind] // BLOCK
    return _tile(kind, _float_term(kind, vectors), max_rows, vectors, term_bytes, NEAR_PREFETCH_ROWS)


def quantised_tile(kind: WeightType, max_rows: int) -> Any:
    near_rows = 0 if kind == "q8_0" else max_rows
    return _tile(kind, _quantised_term(kind), max_rows, PANEL_VECTORS, PANEL_ROWS * BLOCK_BYTES[kind], near_rows)


def add_block(e: Emitter, kind: WeightType, block: Block) -> None:
    """Adds a block's products to the sums of a pass, with the arithmetic of the tiles. The input lies row by row."""
    b, terms = e.b, 1 if kind in QUANTISED else BLOCK
    add_term = _quantised_term(kind) if kind in QUANTISED else _float_term(kind, PANEL_VECTORS)
    with cgutils.for_range(b, block.rows) as row:
        prefetch_share(e, block, row.index)
        values, own = b.gep(block.x, [b.mul(row.index, block.x_stride)]), sums_of(e, block.sums, row.index)
        weights = block.weights if kind in QUANTISED else e.pinned(block.weights)  # too many to keep for the next row
        sums = {(0, v): e.load(FLOATS, own, v * VECTOR_BYTES) for v in range(PANEL_VECTORS)}
        for term in range(terms):
            k = b.add(b.mul(block.number, I64(terms)), I64(term))
            sums = add_term(e, [values], k, e.at(weights, term * PANEL_ROWS * BLOCK_BYTES[kind] // terms), sums)
        for (_, v), total in sums.items():
            e.store(total, own, v * VECTOR_BYTES)


def _float_term(kind: WeightType, vectors: int) -> AddTerm:
    """A term is a column of float32 A times a row of B."""
    loaded_bytes = LANES * BLOCK_BYTES[kind] // BLOCK

    def add_term(e: Emitter, a_rows: list[Value], k: Value, b: Value, sums: dict[Cell, Value]) -> dict[Cell, Value]:
        right = [e.load_floats(kind, b, v * loaded_bytes) for v in range(vectors)]
        left = [e.splat(e.load(F32, row, e.b.mul(k, I64(4)))) for row in a_rows]
        return {(r, v): e.fma(left[r], right[v], total) for (r, v), total in sums.items()}

    return add_term


def _quantised_term(kind: WeightType) -> AddTerm:
    """A term is a block of quantised A times a block of a panel: exact integer sums, then scales and offsets."""
    layout = PANEL_LAYOUTS[kind]

    def add_term(e: Emitter, a_rows: list[Value], k: Value, b: Value, sums: dict[Cell, Value]) -> dict[Cell, Value]:
        inputs = [e.at(row, e.b.mul(k, I64(rounding_for(kind).block_bytes))) for row in a_rows]
        for group in range(layout.groups):
            dots = group_dots(e, kind, group, inputs, b)
            right = [load_scales(e, b, group, v) for v in range(PANEL_VECTORS)]
            left = [e.splat(e.load(F32, block, INPUT_SCALE_AT)) for block in inputs]
            sums = {
                (r, v): e.fma(e.b.sitofp(dots[r, v], FLOATS), e.b.fmul(left[r], right[v]), total)
                for (r, v), total in sums.items()
            }
            if layout.has_offsets:
                right = [load_offsets(e, layout, b, group, v) for v in range(PANEL_VECTORS)]
                left = [e.splat(e.load(F32, block, INPUT_CORRECTIONS_AT + 4 * group)) for block in inputs]
                sums = {(r, v): e.fma(left[r], right[v], total) for (r, v), total in sums.items()}
        return sums

    return add_term


def _tile(name: str, add_term: AddTerm, max_rows: int, vectors: int, term_bytes: int, near_rows: int) -> Any:
    def emit(rows: int, e: Emitter, operands: Value) -> None:
        """out = a @ b, or out += if `adds`. Each term prefetches the next `ahead_step` bytes from `ahead` on.

        One more operand may follow: a pointer to the factors of the product's columns, which may be null.
        """
        a, a_stride, b, b_stride, terms, out, out_stride, adds, ahead, ahead_step, *factors = operands
        a_rows = [e.opaque(e.b.gep(a, [e.b.mul(a_stride, I64(r))])) for r in range(rows)]
        sums = {(r, v): cgutils.alloca_once_value(e.b, FLOATS(None)) for r in range(rows) for v in range(vectors)}
        is_near = rows <= near_rows
        with cgutils.for_range(e.b, terms) as loop:
            _prefetch(e, e.at(ahead, e.b.mul(loop.index, ahead_step)), ahead_step, term_bytes, is_near)
            term = e.b.gep(b, [e.b.mul(loop.index, b_stride)])
            before = {cell: e.b.load(total) for cell, total in sums.items()}
            for cell, value in add_term(e, a_rows, loop.index, term, before).items():
                e.b.store(value, sums[cell])
        if factors:
            with if_given(e, factors[0]):
                for (_, v), total in sums.items():
                    e.b.store(e.b.fmul(e.b.load(total), e.load(FLOATS, factors[0], v * VECTOR_BYTES)), total)
        out_rows = [e.b.gep(out, [e.b.mul(out_stride, I64(r))]) for r in range(rows)]
        with e.b.if_then(e.b.icmp_signed("!=", adds, I64(0))):
            for (r, v), total in sums.items():
                e.b.store(e.b.fadd(e.b.load(total), e.load(FLOATS, out_rows[r], v * VECTOR_BYTES)), total)
        for (r, v), total in sums.items():
            e.store(e.b.load(total), out_rows[r], v * VECTOR_BYTES)

    return row_tile(f"tile_{name}_{vectors}", max_rows, emit)


def _prefetch(e: Emitter, pointer: Value, count: Value, most: int, is_near: bool) -> None:
    if most <= 2 * LINE_BYTES:  # a loop would cost more than a spare prefetch
        for offset in range(0, most, LINE_BYTES):
            e.prefetch(pointer, offset, is_near)
        return
    with cgutils.for_range_slice(e.b, I64(0), count, I64(LINE_BYTES)) as (offset, _):
        e.prefetch(pointer, offset, is_near)
