"""Multiplies one step of a panel by some rows, tile by tile, and prefetches the weights that come next."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from numba import types

from warmslot.kernels.cpu.isa.choice import TUNING
from warmslot.kernels.cpu.isa.emit import FLOATS, I64, LANES, LINE_BYTES, VECTOR_BYTES, Emitter, Value
from warmslot.kernels.cpu.isa.record import Cells
from warmslot.kernels.cpu.isa.simd import MEMORY, operation
from warmslot.kernels.cpu.matmul.codebooks import packed_block
from warmslot.kernels.cpu.matmul.merges import STACK_DEPTH, STEP_COLUMNS
from warmslot.kernels.cpu.matmul.packing import PANEL_ROWS, PANEL_VECTORS, packing_of
from warmslot.kernels.cpu.matmul.prefetcher import Prefetcher
from warmslot.kernels.cpu.matmul.products import Tile, add_products, new_sums
from warmslot.kernels.cpu.matmul.rounding import rounding_for
from warmslot.kernels.cpu.matmul.unpack import PackedBlock, UnpackedBlock, unpacked_parts
from warmslot.kernels.layouts import BLOCK, WeightType

STACK_FLOATS = STACK_DEPTH * PANEL_ROWS
"""The size of a row's stack of sums."""


class Operands(NamedTuple):
    rows: Value
    x: Value  # the step's part of the first row
    x_stride: Value  # in bytes, from one row of floats to the next; rounded rows follow each other
    weights: Value
    blocks: Value  # only the last step of a row can have fewer than fill it
    codebook: Value
    sums: Value  # the place on the first row's stack where the result goes
    merges: Value  # the number of sums from there upwards that it adds first


def unpacking_turns(kind: WeightType) -> int:
    """Returns about how many rows could be multiplied in the time that unpacking takes."""
    return int(not unpacked_parts(kind).keys().isdisjoint(("quads", "floats")))


def step_product(kind: WeightType) -> Any:
    """Returns an operation that takes a tuple of the `Operands`, followed by the four arguments of a `Prefetcher`."""

    def product(e: Emitter, operands: Value) -> None:
        is_alone = e.b.icmp_signed("==", e.b.extract_value(operands, 0), I64(1))
        with e.b.if_else(is_alone) as (one, many):
            with one:
                e.call_new_function(f"row_{kind}", lambda e, given: _Step(e, kind, given).add_one_row(), operands)
            with many:
                e.call_new_function(f"rows_{kind}", lambda e, given: _Step(e, kind, given).add_rows(), operands)

    return operation(types.none, MEMORY)(product)


class _Step:
    def __init__(self, e: Emitter, kind: WeightType, operands: Value) -> None:
        self._e, self._kind, self._given = e, kind, Operands(*operands[:-4])
        self._packing, self._rounding = packing_of(kind), rounding_for(kind)
        self._prefetcher = Prefetcher(e, *operands[-4:])
        self._room: Value = None
        self._most_blocks = STEP_COLUMNS // self._packing.columns
        self._block_vectors = sum(unpacked_parts(kind).values())

    def add_one_row(self) -> None:
        at_once = 1 if "entries" in self._packing.fields else TUNING.row_vectors
        for first in range(0, PANEL_VECTORS, at_once):
            self._add_tile(I64(0), 1, range(first, first + at_once))

    def add_rows(self) -> None:
        e, b = self._e, self._e.b
        self._room = e.stack_vectors(PANEL_VECTORS * self._most_blocks * self._block_vectors)
        for block in self._blocks():
            for v in e.loop(PANEL_VECTORS):
                self._unpacked(block, v).fill(lambda: self._prefetcher.take_turns(unpacking_turns(self._kind)))
        tallest, vectors = TUNING.integer_tile if self._rounding else TUNING.float_tile
        done = I64(0)
        for height in sorted({tallest, *(height for height in (4, 2, 1) if height < tallest)}, reverse=True):
            count, at_once = b.udiv(b.sub(self._given.rows, done), I64(height)), tallest * vectors // height
            for index in e.loop(count):
                for first in range(0, PANEL_VECTORS, at_once):
                    own = range(first, min(PANEL_VECTORS, first + at_once))
                    self._add_tile(b.add(done, b.mul(index, I64(height))), height, own)
            done = b.add(done, b.mul(count, I64(height)))

    def _blocks(self) -> Iterator[Value]:
        return self._e.loop(self._given.blocks) if self._most_blocks > 1 else iter([0])

    def _packed(self, block: Value, v: Value) -> PackedBlock:
        e, given = self._e, self._given
        first_row = LANES * v if isinstance(v, int) else e.b.mul(v, I64(LANES))
        start = e.at(given.weights, block, self._packing.block_bytes)
        return packed_block(e, self._kind, start, given.codebook, first_row)

    def _unpacked(self, block: Value, v: Value) -> UnpackedBlock:
        e, size = self._e, self._block_vectors * VECTOR_BYTES
        room = e.at(e.at(self._room, v, self._most_blocks * size), block, size)
        return UnpackedBlock(e, self._kind, room, self._packed(block, v))

    def _add_tile(self, row: Value, height: int, vectors: range) -> None:
        e, b, given, rounding = self._e, self._e.b, self._given, self._rounding
        row_bytes = I64(rounding.step_bytes) if rounding else given.x_stride
        block_bytes = rounding.step_bytes // self._most_blocks if rounding else 4 * BLOCK
        first = e.opaque(e.at(given.x, b.mul(row, row_bytes)))
        rows = [e.at(first, row_bytes, r) for r in range(height)]
        totals = new_sums(e, FLOATS, height, len(vectors), is_outer=bool(rounding and rounding.columns == BLOCK))
        for block in self._blocks():
            inputs = [e.at(x, block, block_bytes) for x in rows]
            if self._room and not rounding and not vectors.start:  # the rows are too many streams for the CPU to follow
                for x in inputs:
                    for offset in range(0, block_bytes, LINE_BYTES):
                        e.prefetch(e.at(x, row_bytes, height), offset)
            if not self._room and not vectors.start:
                self._packed(block, 0).prefetch_scales()
            weights = [(self._unpacked if self._room else self._packed)(block, v) for v in vectors]
            pace = self._prefetcher.in_turns if self._room else self._prefetcher.evenly
            prefetch = partial(next, pace(self._packing, len(totals)))
            add_products(e, rounding, Tile(weights, inputs, totals, prefetch))
        self._merge(totals, e.at(e.at(given.sums, row, 4 * STACK_FLOATS), vectors.start, VECTOR_BYTES))

    def _merge(self, totals: Cells, sums: Value) -> None:
        e, b, merges = self._e, self._e.b, self._given.merges
        offsets = {(r, v): 4 * STACK_FLOATS * r + VECTOR_BYTES * v for r, v in totals}
        for index in e.loop(merges):
            top = e.at(sums, b.sub(b.sub(merges, index), I64(1)), 4 * PANEL_ROWS)
            for cell, total in totals.items():
                b.store(b.fadd(e.load(FLOATS, top, offsets[cell]), b.load(total)), total)
        for cell, total in totals.items():
            e.store(b.load(total), sums, offsets[cell])
