"""Multiplies a block of weights by a tile of rows, whose sums stay in registers.

Each output adds its terms one after another, in its own lane. So the shape of the tile that it falls in, which
varies with the batch and the CPU, cannot change its bits. `rounding.py` describes the quantised inputs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from warmslot.kernels.cpu.isa.choice import ISA, TUNING
from warmslot.kernels.cpu.isa.emit import (
    F32,
    FLOATS,
    I32,
    INTS,
    ROUNDER,
    ROUNDER_BITS,
    VECTOR_BYTES,
    Emitter,
    Value,
    constant,
)
from warmslot.kernels.cpu.isa.features import HAS_FMA
from warmslot.kernels.cpu.isa.record import Cells
from warmslot.kernels.cpu.matmul.packing import QUADS
from warmslot.kernels.cpu.matmul.rounding import MULTIPLIERS_AT, Rounding
from warmslot.kernels.cpu.matmul.unpack import PackedBlock, Part, UnpackedBlock
from warmslot.kernels.layouts import BLOCK, SUPERBLOCK


class Tile(NamedTuple):
    weights: Sequence[PackedBlock | UnpackedBlock]  # one for each vector
    inputs: list[Value]  # for each row, a pointer to its part that the block multiplies
    totals: Cells  # variables
    prefetch: Callable[[], None]  # to be called once for each quad

    def chunks(self) -> Iterator[Value]:
        return self.weights[0].chunks()

    def read(self, part: Part, index: int, chunk: Value = 0) -> list[Value]:
        return [vector.read(part, index, chunk) for vector in self.weights]


def new_sums(e: Emitter, kind: Value, rows: int, vectors: int, is_outer: bool) -> Cells:
    """Returns a variable for each cell, set to zero. An outer sum changes once for each chunk.

    If the registers cannot hold those too, they lie on the stack, which is faster than what LLVM does to spill them.
    """
    cells = [(r, v) for r in range(rows) for v in range(vectors)]
    if not is_outer or rows <= TUNING.outer_rows:
        return {cell: e.variable(kind(None)) for cell in cells}
    room = e.opaque(e.stack_vectors(len(cells)))
    sums = {cell: e.b.bitcast(e.at(room, index, VECTOR_BYTES), kind.as_pointer()) for index, cell in enumerate(cells)}
    for total in sums.values():
        e.b.store(kind(None), total)
    return sums


def add_products(e: Emitter, rounding: Rounding | None, tile: Tile) -> None:
    if not rounding:
        _add_floats(e, tile)
    elif rounding.columns == SUPERBLOCK:
        _add_superblock(e, rounding, tile)
    else:
        _add_blocks(e, rounding, tile)


def _broadcast(e: Emitter, kind: Value, inputs: list[Value], offset: int) -> list[Value]:
    return [e.splat(e.load(kind, x, offset)) for x in inputs]


def _add_fma(e: Emitter, total: Value, a: Value, b: Value) -> None:
    e.b.store(e.fma(a, b, e.b.load(total)), total)


def _dots(e: Emitter, tile: Tile, chunk: Value, chain: range, inputs: list[Value], starts: list[Value] | None) -> Cells:
    def read(quad: int) -> list[Value]:
        tile.prefetch()
        return tile.read("quads", quad, chunk)

    dots = ISA.interleaved.dots if ISA.interleaved and isinstance(tile.weights[0], UnpackedBlock) else ISA.dots
    return dots(e, read, chain, inputs, starts)


def _add_floats(e: Emitter, tile: Tile) -> None:
    for column in range(BLOCK):
        if column % 4 == 0:
            tile.prefetch()
        weights, values = tile.read("floats", column), _broadcast(e, F32, tile.inputs, 4 * column)
        for (r, v), total in tile.totals.items():
            _add_fma(e, total, values[r], weights[v])


def _add_blocks(e: Emitter, rounding: Rounding, tile: Tile) -> None:
    """Scales the integer sums of each 32 or 16 columns in floats."""
    for chunk in tile.chunks():
        inputs = [e.at(x, chunk, rounding.block_bytes) for x in tile.inputs]
        for group in range(QUADS // rounding.scale_quads):
            dots = _group_dots(e, rounding, tile, chunk, group, inputs)
            scales, addends = tile.read("scales", group, chunk), tile.read("addends", group, chunk)
            input_scales = _broadcast(e, F32, inputs, rounding.scale_at)
            for (r, v), total in tile.totals.items():
                _add_fma(e, total, _scaled(e, dots[r, v], scales[v], addends[v]), input_scales[r])
        if rounding.has_offsets:
            offsets, sums = tile.read("offsets", 0), _broadcast(e, F32, inputs, rounding.corrections_at)
            for (r, v), total in tile.totals.items():
                _add_fma(e, total, offsets[v], sums[r])


def _group_dots(e: Emitter, rounding: Rounding, tile: Tile, chunk: Value, group: int, inputs: list[Value]) -> Cells:
    """Returns the exact sums over the columns that share a scale, added to ROUNDER_BITS."""
    chains = [chain for chain in rounding.chains if chain.start // rounding.scale_quads == group]

    def starts() -> list[Value]:
        if rounding.has_offsets:
            return [constant(INTS, ROUNDER_BITS)] * len(inputs)
        return _broadcast(e, I32, inputs, rounding.corrections_at + 4 * group)

    if not ISA.has_short_sums:
        return _dots(e, tile, chunk, chains[0], inputs, starts())
    sums: Cells = {}
    for index, chain in enumerate(chains):
        words, first = _dots(e, tile, chunk, chain, inputs, None), starts()
        factors = [constant(INTS, 0x10001)] * len(inputs)
        if rounding.is_grouped:
            factors = _broadcast(e, I32, inputs, MULTIPLIERS_AT + 4 * index)
        sums = {(r, v): ISA.add_pairs(e, sums.get((r, v), first[r]), own, factors[r]) for (r, v), own in words.items()}
    return sums


def _scaled(e: Emitter, dot: Value, scale: Value, addend: Value) -> Value:
    """Returns a sum times its scale. As a float, `dot` is ROUNDER plus the sum, so an FMA needs no conversion."""
    shifted = e.b.bitcast(dot, FLOATS)
    return e.fma(shifted, scale, addend) if HAS_FMA else e.b.fmul(e.b.fsub(shifted, constant(FLOATS, ROUNDER)), scale)


def _add_superblock(e: Emitter, rounding: Rounding, tile: Tile) -> None:
    """Adds all 256 columns in integers, with their sub-scales, and then scales the sum once."""
    b, chains = e.b, rounding.chains
    sums = new_sums(e, INTS, len(tile.inputs), len(tile.weights), is_outer=True)
    for chunk in tile.chunks():
        inputs = [e.at(x, chunk, BLOCK) for x in tile.inputs]
        own_starts = [e.at(x, chunk, 4 * len(chains)) for x in tile.inputs]
        for index, chain in enumerate(chains):
            starts = _broadcast(e, I32, own_starts, rounding.corrections_at + 4 * index) if rounding.bias else None
            dots = _dots(e, tile, chunk, chain, inputs, starts)
            sub_scales = tile.read("sub_scales", chain.start // rounding.scale_quads, chunk)
            for (r, v), total in sums.items():
                b.store(_add_scaled(e, b.load(total), dots[r, v], sub_scales[v]), total)
    scales = tile.read("scales", 0)
    values = {(r, v): b.fmul(b.sitofp(b.load(total), FLOATS), scales[v]) for (r, v), total in sums.items()}
    if rounding.has_offsets:
        offsets, dots = tile.read("offsets", 0), _sub_offset_dots(e, rounding, tile)
        values = {(r, v): e.fma(b.sitofp(dots[r, v], FLOATS), offsets[v], own) for (r, v), own in values.items()}
    input_scales = _broadcast(e, F32, tile.inputs, rounding.scale_at)
    for (r, v), total in tile.totals.items():
        b.store(b.fmul(values[r, v], input_scales[r]), total)  # a step has no other block


def _add_scaled(e: Emitter, total: Value, dot: Value, sub_scale: Value) -> Value:
    return ISA.add_pairs(e, total, dot, sub_scale) if ISA.has_short_sums else e.b.add(total, e.b.mul(dot, sub_scale))


def _sub_offset_dots(e: Emitter, rounding: Rounding, tile: Tile) -> Cells:
    dots: Cells = {}
    for pair in range(SUPERBLOCK // 8 // rounding.scale_quads):
        sub_offsets = tile.read("sub_offset_pairs", pair)
        sums = _broadcast(e, I32, tile.inputs, rounding.corrections_at + 4 * pair)
        dots = {(r, v): ISA.add_pairs(e, dots.get((r, v)), sub_offsets[v], sums[r]) for r, v in tile.totals}
    return dots
