"""A *pass* multiplies some rows by several panels at once, block by block, and keeps its sums on the stack."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from warmslot.kernels.cpu.isa.emit import F32, FLOATS, I32, I64, LINE_BYTES, VECTOR_BYTES, Emitter, Value
from warmslot.kernels.cpu.isa.simd import MEMORY, operation
from warmslot.kernels.cpu.matmul.panels import PANEL_ROWS, PANEL_VECTORS
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.weights import BLOCK_BYTES

PASS_ROWS = 128
"""The most rows times panels of one call. Their float sums must stay in the first-level cache."""

SUMS_BYTES = PANEL_VECTORS * VECTOR_BYTES
AHEAD_BYTES = 1280
ROW_PREFETCH_BYTES = 2 * LINE_BYTES
"""Rows take turns to prefetch, so that the waiting is spread over the arithmetic, if there are enough of them."""


class Block(NamedTuple):
    """One block of a panel, with the input that it multiplies and the sums that it adds to."""

    weights: Value
    number: Value
    rows: Value
    x: Value
    x_stride: Value
    sums: Value
    step: Value  # each row's share of the weights' bytes


def sums_of(e: Emitter, sums: Value, row: Value) -> Value:
    return e.at(sums, e.b.mul(row, I64(SUMS_BYTES)))


def prefetch_share(e: Emitter, block: Block, row: Value, rows: int = 1) -> None:
    _prefetch(e, e.at(block.weights, e.b.mul(row, block.step)), rows * ROW_PREFETCH_BYTES)


def _prefetch(e: Emitter, start: Value, count: int) -> None:
    for offset in range(0, count, LINE_BYTES):
        e.prefetch(start, AHEAD_BYTES + offset, is_near=True)


def if_given(e: Emitter, pointer: Value) -> Any:
    """Returns the context of a branch that is taken unless the pointer is null."""
    return e.b.if_then(e.b.icmp_unsigned("!=", pointer, pointer.type(None)))


def _apply_factors(e: Emitter, sums: Value, factors: Value) -> None:
    for offset in range(0, SUMS_BYTES, VECTOR_BYTES):
        e.store(e.b.fmul(e.load(FLOATS, sums, offset), e.load(FLOATS, factors, offset)), sums, offset)


def _deliver(e: Emitter, sums: Value, out: Value, adds: Value) -> None:
    with e.b.if_else(e.b.icmp_signed("!=", adds, I64(0))) as branches:
        for is_adding, branch in zip((True, False), branches, strict=True):
            with branch:
                for offset in range(0, SUMS_BYTES, VECTOR_BYTES):
                    total = e.load(FLOATS, sums, offset)
                    e.store(e.b.fadd(total, e.load(FLOATS, out, offset)) if is_adding else total, out, offset)


def panel_product(kind: WeightType, add_block: Callable[[Emitter, WeightType, Block], None]) -> Any:
    block_bytes = PANEL_ROWS * BLOCK_BYTES[kind]

    def emit(e: Emitter, operands: Value) -> None:
        """out = x @ weights.T, or out += if `adds`, for `panels` panels that lie `gap` panels apart.

        `factors` has those of the weights' rows, or is null.
        """
        b, (rows, x, x_stride, weights, factors, panels, gap, blocks, out, out_stride, adds) = e.b, operands
        sums = b.alloca(F32, PANEL_ROWS * PASS_ROWS)
        sums.align = LINE_BYTES

        def places(panel: Value, row: Value) -> tuple[Value, Value]:
            target = b.gep(out, [b.add(b.mul(row, out_stride), b.mul(panel, b.mul(gap, I64(PANEL_ROWS))))])
            return sums_of(e, sums, b.add(b.mul(panel, rows), row)), target

        with cgutils.for_range(b, panels) as panel, cgutils.for_range(b, rows) as row:
            own, target = places(panel.index, row.index)
            for offset in range(0, SUMS_BYTES, VECTOR_BYTES):
                e.store(FLOATS(None), own, offset)
                e.prefetch(target, offset, is_near=True, is_write=True)  # another core may have read it last
        step = b.zext(b.udiv(I32(block_bytes), b.trunc(rows, I32)), I64)
        with cgutils.for_range(b, blocks) as block, cgutils.for_range(b, panels) as panel:
            number = b.add(b.mul(panel.index, b.mul(gap, blocks)), block.index)
            codes, own = e.at(weights, b.mul(number, I64(block_bytes))), sums_of(e, sums, b.mul(panel.index, rows))
            with b.if_then(b.icmp_signed(">", step, I64(ROW_PREFETCH_BYTES))):
                _prefetch(e, codes, block_bytes)
            add_block(e, kind, Block(codes, block.index, rows, x, x_stride, own, step))
        with cgutils.for_range(b, panels) as panel, cgutils.for_range(b, rows) as row:
            own, target = places(panel.index, row.index)
            with if_given(e, factors):
                _apply_factors(e, own, b.gep(factors, [b.mul(panel.index, b.mul(gap, I64(PANEL_ROWS)))]))
            _deliver(e, own, target, adds)

    @operation(types.none, MEMORY)
    def product(e: Emitter, operands: Value) -> None:
        e.call_new_function(f"panels_{kind}", emit, operands)

    return product
