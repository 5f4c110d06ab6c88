"""The embedding look-up. It reads panels, so that a matmul may share its table."""

from functools import cache

import numpy as np
from numba import types

from warmslot.kernels.cpu.isa.emit import F32, I16, I32, LANES, Emitter, Value
from warmslot.kernels.cpu.isa.simd import MEMORY, at, is_given, operation, row_at
from warmslot.kernels.cpu.matmul.panels import PANEL_LAYOUTS, PANEL_ROWS, Panels
from warmslot.kernels.cpu.runtime.kernel import Argument, BoundKernel, Bytes, Floats, Ints, Kernel, Rows, Work
from warmslot.kernels.layouts import BLOCK, WeightType
from warmslot.kernels.weights import BLOCK_BYTES, QUANTISED


def embed_kernel(table: Panels, **arguments: Argument) -> BoundKernel:
    """Work units are rows. A negative token looks up `stand_in`. If that is negative too, its row stays as it is."""
    if table.type not in QUANTISED:
        return _embed_floats(table.type).bind(table=table.data, columns=table.columns, **arguments)
    layout = PANEL_LAYOUTS[table.type]
    return _embed_codes.bind(
        table=table.data,
        factors=table.factors,
        blocks=table.columns // BLOCK,
        block_bytes=PANEL_ROWS * layout.block_bytes,
        planes=np.array(layout.planes, np.int32),
        plane_count=len(layout.planes),
        groups=layout.groups,
        offset_bytes=layout.offset_bytes,
        is_float=layout.is_float,
        levels=layout.levels,
        **arguments,
    )


@operation(types.float32, MEMORY, types.boolean)
def _read_16_bits(e: Emitter, pointer: Value, is_bf16: Value) -> Value:
    shorts = e.splat(e.load(I16, pointer), LANES)
    return e.b.extract_element(e.b.select(is_bf16, e.widen("bf16", shorts), e.widen("f16", shorts)), I32(0))


@operation(types.float32, MEMORY)
def _read_float(e: Emitter, pointer: Value) -> Value:
    return e.load(F32, pointer)


@operation(types.int32, MEMORY)
def _read_word(e: Emitter, pointer: Value) -> Value:
    return e.load(I32, pointer)


@cache
def _embed_floats(kind: WeightType) -> Kernel:
    size, is_bf16 = BLOCK_BYTES[kind] // BLOCK, kind == "bf16"

    def embed(work: Work, table: Bytes, columns: int, tokens: Ints, stand_in: int, out: Rows) -> None:
        for row in range(work.first, work.last):
            panel, lane = divmod(stand_in if tokens[row] < 0 else tokens[row], PANEL_ROWS)
            if panel < 0:
                continue
            for column in range(columns):
                value = at(table, size * ((panel * columns + column) * PANEL_ROWS + lane))
                row_at(out, row)[column] = _read_float(value) if size == 4 else _read_16_bits(value, is_bf16)

    return Kernel(embed)


@Kernel
def _embed_codes(
    work: Work,
    table: Bytes,
    factors: Floats,
    blocks: int,
    block_bytes: int,
    planes: Ints,
    plane_count: int,
    groups: int,
    offset_bytes: int,
    is_float: int,
    levels: Floats,
    tokens: Ints,
    stand_in: int,
    out: Rows,
) -> None:
    """`unpack.py` says where a quad of columns lies."""
    head_bytes, quads = PANEL_ROWS * groups * (2 + offset_bytes), BLOCK // 4 // groups
    for row in range(work.first, work.last):
        panel, lane = divmod(stand_in if tokens[row] < 0 else tokens[row], PANEL_ROWS)
        if panel < 0:
            continue
        for index in range(blocks):
            block, target = at(table, (panel * blocks + index) * block_bytes), at(row_at(out, row), index * BLOCK)
            if is_float:
                for i in range(BLOCK):
                    target[i] = _read_float(at(block, 4 * lane)) * levels[block[(4 + i) * PANEL_ROWS + lane]]
                continue
            for group in range(groups):
                scale, offset = _read_16_bits(at(block, 2 * (group * PANEL_ROWS + lane)), False), np.float32(-0.0)
                if offset_bytes:
                    field = at(block, 2 * groups * PANEL_ROWS + offset_bytes * (group * PANEL_ROWS + lane))
                    offset = _read_16_bits(field, False) if offset_bytes == 2 else -scale * np.float32(field[0])
                for quad in range(group * quads, (group + 1) * quads):
                    codes = low_bits = 0
                    for plane in range(plane_count):
                        bits = planes[plane]
                        word = quad & (bits - 1)
                        stored = _read_word(at(block, head_bytes + 4 * ((low_bits + word) * PANEL_ROWS + lane)))
                        codes |= ((stored >> (quad - word)) & (0x01010101 * ((1 << bits) - 1))) << low_bits
                        low_bits += bits
                    for i in range(4):
                        target[4 * quad + i] = scale * levels[(codes >> (8 * i)) & 255] + offset
        if is_given(factors):
            for column in range(blocks * BLOCK):
                row_at(out, row)[column] *= factors[panel * PANEL_ROWS + lane]
