"""The quantised product for x86 without VNNI, which multiplies bytes into 16-bit sums.

Widening a sum costs as much as multiplying, so sums stay 16 bits wide for as long as they cannot overflow: a whole
block for Q4_0, and half a block for Q8_0, whose input `quantise.py` rounds to that end. With AVX-512, a block of 16
outputs takes 19 or 20 vector instructions. Wider codes have shorter chains of sums, and a table whose levels could
overflow at once is split into two tables of four bits.

With AVX-512, a block of weights is unpacked into registers once, and the rows of the input pass by it. AVX2's registers
cannot hold it, so there a tile of rows shares each load. Either way, each output adds its blocks one after another, in
a lane of its own.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from numba.core import cgutils

from warmslot.kernels.cpu.isa.emit import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    ROUNDER,
    ROUNDER_BITS,
    VECTOR_BYTES,
    Emitter,
    Value,
    constant,
    vector,
)
from warmslot.kernels.cpu.isa.features import ISA
from warmslot.kernels.cpu.matmul.panels import PANEL_LAYOUTS, PANEL_VECTORS
from warmslot.kernels.cpu.matmul.passes import SUMS_BYTES, Block, prefetch_share, sums_of
from warmslot.kernels.cpu.matmul.quantise import (
    INPUT_CORRECTIONS_AT,
    INPUT_MULTIPLIERS_AT,
    INPUT_SCALE_AT,
    rounding_for,
)
from warmslot.kernels.cpu.matmul.unpack import (
    BYTES,
    QUADS,
    group_quads,
    load_offsets,
    load_scales,
    unpack,
    unsigned_table,
)
from warmslot.kernels.layouts import WeightType

TILE_HEIGHTS = (4, 2, 1)
WORDS = vector(I16, 2 * LANES)

LARGEST_LEVEL_SUM = (2**15 - 1) // 127
"""One 16-bit sum can take the products of unsigned levels that add up to this."""

Table = tuple[int, ...]
Weights = Callable[[Table, int], Value]
"""Gives the weights of 16 rows of a panel, for a table and the number of a quad of columns."""

Scaling = tuple[Value, Value, Value | None]
"""The factor and addend that turn a result of `_group_dots` into the sum times the weights' scale, and their offset."""


class _Chain(NamedTuple):
    """Quads whose products are added in 16 bits."""

    quads: range
    table: Table = ()
    factor: int = 1


def _digits(kind: WeightType) -> dict[int, Table]:
    """Returns tables by their factors. The multiples of the tables add up to the unsigned levels."""
    table = unsigned_table(kind)
    if 2 * max(table, default=0) <= LARGEST_LEVEL_SUM:
        return {1: table}
    return {1: tuple(level % 16 for level in table), 16: tuple(level // 16 for level in table)}


def _chains(kind: WeightType, group: int) -> list[_Chain]:
    if rounding_for(kind).is_grouped:
        return [_Chain(range(first, QUADS, 2)) for first in range(2)]
    layout, chains = PANEL_LAYOUTS[kind], []
    quads = group_quads(layout, group)
    for factor, table in _digits(kind).items():
        length = LARGEST_LEVEL_SUM // (2 * max(table, default=2 ** sum(layout.planes) - 1))
        chains += [_Chain(quads[first : first + length], table, factor) for first in range(0, len(quads), length)]
    return chains


def _multiply_pairs(e: Emitter, a: Value, b: Value) -> Value:
    """Adds the products of neighbours: unsigned bytes by signed ones into words, or words into 32 bits."""
    result, wide, narrow = (WORDS, "pmaddubs.w", "pmadd.ub.sw") if a.type == BYTES else (INTS, "pmaddw.d", "pmadd.wd")
    if ISA == "avx512":
        return e.call(f"llvm.x86.avx512.{wide}.512", result, a, b)
    half_result = vector(result.element, result.count // 2)
    pairs = zip(e.halves(a), e.halves(b), strict=True)
    low, high = (e.call(f"llvm.x86.avx2.{narrow}", half_result, *operands) for operands in pairs)
    return e.shuffle(low, high, range(result.count))


def _settled(e: Emitter, value: Value) -> Value:
    """Pins a value, or LLVM would reorder a tile's integer sums and run out of AVX2's registers."""
    if ISA == "avx512":
        return value
    low, high = (e.pinned(half) for half in e.halves(value))
    return e.shuffle(low, high, range(value.type.count))


def _group_dots(e: Emitter, kind: WeightType, group: int, weights: Weights, inputs: list[Value]) -> list[Value]:
    """Returns for each input block ROUNDER + its exact sums with 16 rows, over the columns that share a scale."""

    def broadcast(x: Value, offset: int, lanes: Value) -> Value:
        return e.b.bitcast(e.splat(e.load(I32, x, offset)), lanes)

    def start(x: Value) -> Value:
        if PANEL_LAYOUTS[kind].has_offsets:
            return constant(INTS, ROUNDER_BITS)
        return broadcast(x, INPUT_CORRECTIONS_AT + 4 * group, INTS)

    totals: dict[int, Value] = {}
    for index, chain in enumerate(_chains(kind, group)):
        words: dict[int, Value] = {}
        for quad in chain.quads:
            columns = weights(chain.table, quad)
            for r, x in enumerate(inputs):
                product = _multiply_pairs(e, columns, broadcast(x, 4 * quad, BYTES))
                words[r] = _settled(e, e.b.add(words[r], product) if r in words else product)
        for r, x in enumerate(inputs):
            factors = constant(WORDS, chain.factor)
            if rounding_for(kind).is_grouped:
                factors = broadcast(x, INPUT_MULTIPLIERS_AT + 4 * index, WORDS)
            widened = _multiply_pairs(e, words[r], factors)
            totals[r] = _settled(e, e.b.add(totals[r] if index else start(x), widened))
    return [e.b.bitcast(total, FLOATS) for total in totals.values()]


def _scaling(e: Emitter, kind: WeightType, group: int, block: Value, v: int) -> Scaling:
    layout, scale = PANEL_LAYOUTS[kind], load_scales(e, block, group, v)
    offset = load_offsets(e, layout, block, group, v) if layout.has_offsets else None
    return scale, e.b.fmul(scale, constant(FLOATS, -ROUNDER)), offset  # exact, as a scale has 11 bits


def _accumulate(e: Emitter, group: int, dot: Value, scaling: Scaling, input_block: Value, sums: Value) -> None:
    scale, addend, offset = scaling
    total = e.fma(e.fma(dot, scale, addend), e.splat(e.load(F32, input_block, INPUT_SCALE_AT)), e.load(FLOATS, sums))
    if offset is not None:
        total = e.fma(offset, e.splat(e.load(F32, input_block, INPUT_CORRECTIONS_AT + 4 * group)), total)
    e.store(total, sums)


def _add_by_rows(e: Emitter, kind: WeightType, block: Block, x: Value) -> None:
    b, layout, tables = e.b, PANEL_LAYOUTS[kind], _digits(kind).values()
    at_once = PANEL_VECTORS // len(tables)  # as many as fit the registers
    for first in range(0, PANEL_VECTORS, at_once):
        vectors = range(first, first + at_once)
        weights = {v: _unpacked(e, kind, block.weights, v) for v in vectors}
        scalings = {(g, v): _scaling(e, kind, g, block.weights, v) for g in range(layout.groups) for v in vectors}
        with cgutils.for_range(b, block.rows) as row:
            if not first:
                prefetch_share(e, block, row.index)
            values = e.at(x, b.mul(row.index, I64(rounding_for(kind).block_bytes)))
            own = sums_of(e, block.sums, row.index)
            dots = {(g, v): _group_dots(e, kind, g, weights[v], [values])[0] for g, v in scalings}
            for (g, v), dot in dots.items():
                _accumulate(e, g, dot, scalings[g, v], values, e.at(own, v * VECTOR_BYTES))


def _unpacked(e: Emitter, kind: WeightType, block: Value, v: int) -> Weights:
    """Unpacks the whole block at this point of the code."""
    keys = [(table, quad) for table in _digits(kind).values() for quad in range(QUADS)]
    weights = {(table, quad): unpack(e, PANEL_LAYOUTS[kind], table, block, quad, v) for table, quad in keys}
    return lambda table, quad: weights[table, quad]


def _add_by_tiles(e: Emitter, kind: WeightType, block: Block, x: Value) -> None:
    b, done = e.b, I64(0)
    for height in TILE_HEIGHTS:
        tiles = b.udiv(b.sub(block.rows, done), I64(height))
        with cgutils.for_range(b, tiles) as tile:
            row = b.add(done, b.mul(tile.index, I64(height)))
            prefetch_share(e, block, row, height)
            values = e.at(x, b.mul(row, I64(rounding_for(kind).block_bytes)))
            for group, v in itertools.product(range(PANEL_LAYOUTS[kind].groups), range(PANEL_VECTORS)):
                _add_tile(e, kind, group, block.weights, v, height, values, sums_of(e, block.sums, row))
        done = b.add(done, b.mul(tiles, I64(height)))


def _add_tile(
    e: Emitter, kind: WeightType, group: int, block: Value, v: int, height: int, x: Value, sums: Value
) -> None:
    # Through new pointers, or LLVM would keep what it has loaded before, on the stack.
    source, values = e.pinned(block), e.pinned(x) if height > 1 else x
    inputs = [e.at(values, r * rounding_for(kind).block_bytes) for r in range(height)]
    dots = _group_dots(
        e, kind, group, lambda table, quad: unpack(e, PANEL_LAYOUTS[kind], table, source, quad, v), inputs
    )
    scaling = _scaling(e, kind, group, source, v)
    for r, dot in enumerate(dots):
        _accumulate(e, group, dot, scaling, inputs[r], e.at(sums, r * SUMS_BYTES + v * VECTOR_BYTES))


def add_block(e: Emitter, kind: WeightType, block: Block) -> None:
    """Adds a block's products to the sums of a pass. The input lies block by block."""
    x = e.at(block.x, e.b.mul(block.number, block.x_stride))
    (_add_by_rows if ISA == "avx512" else _add_by_tiles)(e, kind, block, x)
