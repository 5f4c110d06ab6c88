"""The product with FP8 weights, whose levels span too wide a range for integer sums. The input stays float32.

A weight is its level times its scale, and each output adds its columns one after another. Few rows convert the codes as
they multiply. More rows convert a block once, to the stack, and then pass by it in tiles. Both give the same bits.
"""

from collections.abc import Callable, Iterable, Iterator

from numba.core import cgutils

from warmslot.kernels.cpu.isa.emit import (
    F32,
    FLOATS,
    I8,
    I64,
    LANES,
    LINE_BYTES,
    SHORTS,
    VECTOR_BYTES,
    Emitter,
    Value,
    constant,
    vector,
)
from warmslot.kernels.cpu.isa.features import TUNING
from warmslot.kernels.cpu.matmul.panels import PANEL_ROWS, PANEL_VECTORS
from warmslot.kernels.cpu.matmul.passes import SUMS_BYTES, Block, prefetch_share, sums_of
from warmslot.kernels.layouts import BLOCK, WeightType

FEW_ROWS = min(2, TUNING.float_rows)
TILE_HEIGHTS = [height for height in sorted({TUNING.float_rows, 4, 2, 1}, reverse=True) if height <= TUNING.float_rows]
UNROLLED_COLUMNS = 4

Column = Callable[[Value, int], Value]
"""Gives the weights of 16 rows of a panel, for a column of the block and the number of a vector."""


def add_block(e: Emitter, kind: WeightType, block: Block) -> None:
    """Adds a block's products to the sums of a pass. The input lies row by row."""
    b, room = e.b, cgutils.alloca_once(e.b, FLOATS, BLOCK * PANEL_VECTORS)
    scales = [e.load(FLOATS, block.weights, v * VECTOR_BYTES) for v in range(PANEL_VECTORS)]

    def converted(column: Value, v: int) -> Value:
        codes = e.load(vector(I8), e.at(block.weights, b.mul(column, I64(PANEL_ROWS))), 4 * PANEL_ROWS + v * LANES)
        # The shift leaves a copy of the sign in the exponent's top bit, which the mask clears.
        shorts = b.and_(b.shl(b.sext(codes, SHORTS), constant(SHORTS, 7)), constant(SHORTS, ~0x4000))
        return b.fmul(e.widen("f16", shorts), scales[v])

    def place(column: Value, v: int) -> Value:
        return e.at(room, b.add(b.mul(column, I64(SUMS_BYTES)), I64(v * VECTOR_BYTES)))

    with b.if_else(b.icmp_signed("<=", block.rows, I64(FEW_ROWS))) as (few, many):
        with few:
            _add_rows(e, block, converted, range(FEW_ROWS, 0, -1))
        with many:
            for column in _columns(e):
                for v in range(PANEL_VECTORS):
                    e.store(converted(column, v), place(column, v))
            _add_rows(e, block, lambda column, v: e.load(FLOATS, place(column, v)), TILE_HEIGHTS)


def _columns(e: Emitter) -> Iterator[Value]:
    """Emits a partly unrolled loop over a block's columns."""
    with cgutils.for_range_slice(e.b, I64(0), I64(BLOCK), I64(UNROLLED_COLUMNS)) as (first, _):
        yield from (e.b.add(first, I64(column)) for column in range(UNROLLED_COLUMNS))


def _add_rows(e: Emitter, block: Block, weights: Column, heights: Iterable[int]) -> None:
    b, done = e.b, I64(0)
    for height in heights:
        tiles = b.udiv(b.sub(block.rows, done), I64(height))
        with cgutils.for_range(b, tiles) as tile:
            _add_tile(e, block, weights, b.add(done, b.mul(tile.index, I64(height))), height)
        done = b.add(done, b.mul(tiles, I64(height)))


def _add_tile(e: Emitter, block: Block, weights: Column, row: Value, height: int) -> None:
    b, own, x = e.b, sums_of(e, block.sums, row), e.at(block.x, e.b.mul(block.number, I64(4 * BLOCK)))
    prefetch_share(e, block, row, height)
    inputs = [e.at(x, b.mul(b.add(row, I64(r)), block.x_stride)) for r in range(height)]
    for values in inputs:  # the rows are too many streams for the CPU to follow
        for offset in range(4 * BLOCK, 8 * BLOCK, LINE_BYTES):
            e.prefetch(values, offset)
    offsets = {(r, v): r * SUMS_BYTES + v * VECTOR_BYTES for r in range(height) for v in range(PANEL_VECTORS)}
    sums = {cell: cgutils.alloca_once_value(b, e.load(FLOATS, own, offset)) for cell, offset in offsets.items()}
    for column in _columns(e):
        right = [weights(column, v) for v in range(PANEL_VECTORS)]
        left = [e.splat(e.load(F32, values, b.mul(column, I64(4)))) for values in inputs]
        for (r, v), total in sums.items():
            b.store(e.fma(left[r], right[v], b.load(total)), total)
    for cell, offset in offsets.items():
        e.store(b.load(sums[cell]), own, offset)
