"""Moves the bits of a file's blocks to their places in panels. One kernel serves all types, from tables."""

from functools import cache

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from warmslot.kernels.cpu.isa.choice import ISA
from warmslot.kernels.cpu.isa.emit import I32, I64, LINE_BYTES, Emitter, Value, vector
from warmslot.kernels.cpu.isa.simd import MEMORY, at, number, operation, prefetch
from warmslot.kernels.cpu.matmul.packing import PANEL_ROWS, moves, packing_of
from warmslot.kernels.cpu.runtime.kernel import Bytes, Ints, Kernel, Longs
from warmslot.kernels.layouts import INTEGER_TYPES, WeightType, bytes_of

_ROW_WORDS = vector(I32, PANEL_ROWS)


def repack(kind: WeightType, rows: NDArray[np.uint8], panels: NDArray[np.uint8]) -> None:
    """Fills the panels, and gives them rows of zeros if there are too few. It releases the GIL."""
    units, moved = _tables(kind)
    size = bytes_of(kind, packing_of(kind).columns)
    rows = rows if rows.strides[1] == 1 else np.ascontiguousarray(rows)
    assert panels.nbytes == -(-len(rows) // PANEL_ROWS) * (rows.shape[1] // size) * packing_of(kind).block_bytes
    words = np.empty((-(-size // 4), PANEL_ROWS), np.int32)
    source = rows, rows.strides[0], len(rows), rows.shape[1] // size, size
    _repack.as_function(*source, units, len(units), moved, words, panels)()


@cache
def _tables(kind: WeightType) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns each unit's (bytes, bits to flip, end of its moves), and each move's (source word, rotation, mask)."""
    packing = packing_of(kind)
    size, flips = bytes_of(kind, packing.columns), np.zeros(len(packing.unit_bytes), np.int64)
    sources = np.concatenate([field.bits.ravel() for field in packing.fields.values()])
    sources += np.where(sources >= size // 4 * 32, -size % 4 * 8, 0)  # the last word ends with the block
    masks = moves(sources, np.concatenate([packing.places[name].ravel() for name in packing.fields]))
    for name, field in packing.fields.items():
        # Fields become unsigned, but codes of a whole byte become what the products take.
        is_wanted_signed = ISA.takes_signed and name == "codes" and field.width == 8 and kind in INTEGER_TYPES
        if field.is_signed != is_wanted_signed:
            units, bits = np.divmod(packing.places[name][:, -1], 32)
            np.bitwise_or.at(flips, units, 1 << bits)
    in_order = sorted(masks, key=lambda move: move[1])
    ends = np.searchsorted([unit for _, unit, _ in in_order], np.arange(len(flips)), side="right")
    moved = [(word, shift % 32, masks[word, unit, shift]) for word, unit, shift in in_order]
    return np.stack([packing.unit_bytes, flips, ends], axis=1), np.array(moved, np.int64)


@operation(types.int32, MEMORY, number)
def _word_at(e: Emitter, data: Value, offset: Value) -> Value:
    return e.load(I32, data, offset)


@operation(types.none, MEMORY, MEMORY, number, MEMORY, MEMORY)
def _write_unit(e: Emitter, words: Value, moved: Value, first_move: Value, unit: Value, out: Value) -> None:
    b = e.b
    size, flips, end = (e.load(I64, unit, 8 * index) for index in range(3))
    total = e.variable(e.splat(b.trunc(flips, I32), PANEL_ROWS))
    for index in e.loop(b.sub(end, first_move)):
        word, rotation, mask = (e.load(I32, e.at(moved, b.add(first_move, index), 24), 8 * i) for i in range(3))
        bits = e.load(_ROW_WORDS, e.at(words, b.zext(word, I64), 4 * PANEL_ROWS))
        bits = e.call(f"llvm.fshl.v{PANEL_ROWS}i32", _ROW_WORDS, bits, bits, e.splat(rotation, PANEL_ROWS))
        b.store(b.xor(b.load(total), b.and_(bits, e.splat(mask, PANEL_ROWS))), total)
    for own_size in 1, 2, 4:
        with b.if_then(b.icmp_signed("==", size, I64(own_size))):
            e.store(b.trunc(b.load(total), vector(ir.IntType(8 * own_size), PANEL_ROWS)), out)


@Kernel
def _repack(
    rows: Bytes,
    row_stride: int,
    row_count: int,
    blocks: int,
    block_bytes: int,
    units: Longs,
    unit_count: int,
    moved: Longs,
    words: Ints,
    out: Bytes,
) -> None:
    """`words` takes a block of 32 rows word by word, so that each move serves them all."""
    for first in range(0, row_count, PANEL_ROWS):
        for block in range(blocks):
            for row in range(PANEL_ROWS):
                source = at(rows, (first + row) * row_stride + block * block_bytes)
                for offset in range(0, block_bytes, LINE_BYTES):
                    prefetch(source, PANEL_ROWS * row_stride + offset)
                for word in range((block_bytes + 3) // 4):
                    offset = min(4 * word, block_bytes - 4)
                    words[word * PANEL_ROWS + row] = _word_at(source, offset) if first + row < row_count else 0
            for unit in range(unit_count):
                _write_unit(words, moved, units[3 * unit - 1] if unit else 0, at(units, 3 * unit), out)
                out = at(out, PANEL_ROWS * units[3 * unit])
