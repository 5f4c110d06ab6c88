"""The embedding look-up. It reads panels, so that a matmul may share its table."""

from functools import cache, partial
from typing import Any

from numba import types
from numba.extending import overload

from warmslot.kernels.cpu.isa.choice import ISA
from warmslot.kernels.cpu.isa.emit import F32, FLOATS, I8, I64, LANES, SHORTS, Emitter, Value, constant, vector
from warmslot.kernels.cpu.isa.simd import MEMORY, at, is_given, operation, row_at
from warmslot.kernels.cpu.matmul.codebooks import packed_block
from warmslot.kernels.cpu.matmul.packing import PANEL_ROWS, QUADS, packing_of
from warmslot.kernels.cpu.matmul.panels import Panels
from warmslot.kernels.cpu.matmul.rounding import rounding_for
from warmslot.kernels.cpu.matmul.unpack import PackedBlock, per_chunk, unpacked_parts
from warmslot.kernels.cpu.runtime.kernel import Argument, BoundKernel, Bytes, Floats, Ints, Kernel, Rows, Work
from warmslot.kernels.layouts import BLOCK, LAYOUTS, WeightType


def embed_kernel(table: Panels, **arguments: Argument) -> BoundKernel:
    """Work units are rows. A negative token looks up `stand_in`. If that is negative too, its row stays as it is."""
    return _embed(table.type).bind(
        table=table.data, factors=table.factors, codebook=table.codebook, columns=table.columns, **arguments
    )


def _dequantise(kind: WeightType, e: Emitter, operands: Value) -> None:
    """Writes one row of a panel's block as floats."""
    b, (start, codebook, row, out), rounding = e.b, operands, rounding_for(kind)
    block, lane = packed_block(e, kind, start, codebook, b.and_(row, I64(-LANES))), b.and_(row, I64(LANES - 1))
    if not rounding:
        for column in range(BLOCK):
            e.store(b.extract_element(block.floats(column), lane), out, 4 * column)
        return
    layout, floats = LAYOUTS[kind], vector(F32, 4)
    bias = constant(floats, 0 if layout.zero_points else rounding.bias)  # the offset has it otherwise
    for chunk in block.chunks():
        for group in range(QUADS // rounding.scale_quads):
            factors = _scales_and_offsets(e, kind, block, chunk, group)
            scale, offset = (e.splat(b.extract_element(each, lane), 4) for each in factors)
            for quad in range(group * rounding.scale_quads, (group + 1) * rounding.scale_quads):
                stored = b.bitcast(b.extract_element(block.read("quads", quad, chunk), lane), vector(I8, 4))
                levels = b.fsub((b.sitofp if ISA.takes_signed else b.uitofp)(stored, floats), bias)
                e.store(b.fadd(b.fmul(scale, levels), offset), e.at(out, chunk, 4 * BLOCK), 16 * quad)


def _scales_and_offsets(e: Emitter, kind: WeightType, block: PackedBlock, chunk: Value, group: int) -> list[Value]:
    b, layout = e.b, LAYOUTS[kind]
    if "sub_scales" in unpacked_parts(kind):
        sub_scales = b.trunc(block.read("sub_scales", group, chunk), SHORTS)
        scales = b.fmul(block.scales(0), b.sitofp(sub_scales, FLOATS))
    else:
        scales = block.read("scales", group, chunk)
    offsets = block.offsets(0) if layout.has_offsets else constant(FLOATS, -0.0)
    if layout.sub_offsets:
        sub_offsets = block.integers("sub_offsets", chunk * per_chunk(kind, "sub_scales") + group)
        offsets = b.fmul(offsets, b.sitofp(sub_offsets, FLOATS))
    return [scales, offsets]


def _read_block(kind: str, operands: Any) -> None:
    """Calls `_dequantise` for a weight type that is known at compile time."""


@overload(_read_block, prefer_literal=True, jit_options={"forceinline": True})
def _choose_reader(kind, operands):  # type: ignore[no-untyped-def]
    name = kind.literal_value

    @operation(types.none, MEMORY)
    def read(e: Emitter, operands: Value) -> None:
        e.call_new_function(f"dequantise_{name}", partial(_dequantise, name), operands)

    return lambda kind, operands: read(operands)


@cache
def _embed(kind: WeightType) -> Kernel:
    block_columns, block_bytes = packing_of(kind).columns, packing_of(kind).block_bytes

    def embed(
        work: Work, table: Bytes, factors: Floats, codebook: Ints, columns: int, tokens: Ints, stand_in: int, out: Rows
    ) -> None:
        blocks = columns // block_columns
        for row in range(work.first, work.last):
            token, target = stand_in if tokens[row] < 0 else tokens[row], row_at(out, row)
            if token < 0:
                continue
            for index in range(blocks):
                block = at(table, (token // PANEL_ROWS * blocks + index) * block_bytes)
                _read_block(kind, (block, codebook, token % PANEL_ROWS, at(target, index * block_columns)))
            if is_given(factors):
                for column in range(columns):
                    target[column] *= factors[token]

    return Kernel(embed)
