"""The matrix product over panels."""

from functools import cache
from typing import Any

from numba.extending import overload

from warmslot.kernels.cpu.isa import short_sums
from warmslot.kernels.cpu.isa.features import HAS_SHORT_SUMS, IS_ZEN, ISA, TUNING
from warmslot.kernels.cpu.isa.simd import at, optional_at, row_at
from warmslot.kernels.cpu.matmul import fp8, tiles
from warmslot.kernels.cpu.matmul.panels import PANEL_ROWS, PANEL_VECTORS
from warmslot.kernels.cpu.matmul.passes import PASS_ROWS, panel_product
from warmslot.kernels.cpu.matmul.quantise import rounding_for
from warmslot.kernels.cpu.runtime.kernel import Bytes, Floats, Kernel, Longs, Rows, Work
from warmslot.kernels.layouts import BLOCK, INTEGER_TYPES, WeightType
from warmslot.kernels.weights import BLOCK_BYTES, QUANTISED

STREAMS = TUNING.streams
STREAM_AHEAD_BYTES = 4096
"""Prefetching reads a plain stream 50% faster on a Skylake Xeon. On an EPYC with VNNI, F16 gains 10% and Q8_0 none."""

CODES_AHEAD_BYTES = 8192
"""Unpacking fills the CPU's window of instructions, which then holds too few loads to keep memory busy on its own."""

STREAMS_FEW_ROWS = ISA == "avx512-vnni" and not IS_ZEN
"""Whether few rows take passes and not tiles. One row of Q8_0 then runs 1.5x on Sapphire Rapids, 0.7x on Zen 4."""

TASK_BYTES = 1 << 19
"""The weights of one task. Each starts a new stream from memory, so smaller tasks cost more than they even out."""


def task_count(weight_bytes: int, threads: int) -> int:
    return threads * max(1, weight_bytes // TASK_BYTES // threads)


@cache
def matmul_kernel(kind: WeightType) -> Kernel:
    """Work units are panels. `x` is the output of `quantise` for the integer types, and float32 otherwise."""
    return _matmul_in_passes(kind) if _has_short_sums(kind) or kind == "fp8" else _matmul_in_tiles(kind)


def _has_short_sums(kind: WeightType) -> bool:
    return kind in INTEGER_TYPES and HAS_SHORT_SUMS


def _most_streamed_rows(kind: WeightType) -> int:
    """More rows are faster in tiles, and the narrower the codes, the sooner arithmetic outweighs the reading."""
    return BLOCK_BYTES[kind] // 4 if kind in QUANTISED else 1


def _tile(kind: str, rows: int, operands: Any) -> None:
    """Calls the tile for a weight type that is known at compile time."""


@overload(_tile, prefer_literal=True, jit_options={"forceinline": True})
def _choose_tile(kind, rows, operands):  # type: ignore[no-untyped-def]
    name = kind.literal_value
    if name in QUANTISED:
        tile = tiles.quantised_tile(name, TUNING.quantised_rows)
    else:
        tile = tiles.float_tile(name, TUNING.float_rows, PANEL_VECTORS)
    return lambda kind, rows, operands: tile(rows, operands)


def _stream(kind: str, *arguments: Any) -> None:
    """Multiplies by the panels of a `Work` in passes, each of which reads at up to `streams` places."""


@overload(_stream, prefer_literal=True, jit_options={"forceinline": True})
def _choose_stream(kind, *arguments):  # type: ignore[no-untyped-def]
    name = kind.literal_value
    add_block = fp8.add_block if name == "fp8" else short_sums.add_block if _has_short_sums(name) else tiles.add_block
    product = panel_product(name, add_block)
    block_bytes = PANEL_ROWS * BLOCK_BYTES[name]

    def stream(kind, *arguments):  # type: ignore[no-untyped-def]
        (first, last, _), streams, rows, x, x_stride, weights, factors, blocks, out, out_stride, adds = arguments
        gap = (last - first + streams - 1) // streams
        for panel in range(first, first + gap):
            packed, target = at(weights, panel * blocks * block_bytes), at(out, panel * PANEL_ROWS)
            own_factors, panels = optional_at(factors, panel * PANEL_ROWS), (last - panel + gap - 1) // gap
            product((rows, x, x_stride, packed, own_factors, panels, gap, blocks, target, out_stride, adds))

    return stream


def _matmul_in_passes(kind: WeightType) -> Kernel:
    """`x_stride` leads from one block of a rounded input to the next, or from one row of floats to the next."""
    is_rounded, input_bytes = kind in INTEGER_TYPES, rounding_for(kind).block_bytes

    def matmul(
        work: Work,
        weights: Bytes,
        factors: Floats,
        columns: int,
        x: Bytes,
        x_stride: int,
        row_count: Longs,
        out: Rows,
        residual: int,
    ) -> None:
        rows, blocks = row_count[0], columns // BLOCK
        passes = (rows + PASS_ROWS - 1) // PASS_ROWS
        for index in range(passes):
            row, end = rows * index // passes, rows * (index + 1) // passes
            streams = max(1, min(STREAMS, PASS_ROWS // 2 // (end - row)))
            inputs, target = at(x, row * (input_bytes if is_rounded else x_stride)), row_at(out, row)
            _stream(
                kind, work, streams, end - row, inputs, x_stride, weights, factors, blocks, target, out[1], residual
            )

    return Kernel(matmul)


def _matmul_in_tiles(kind: WeightType) -> Kernel:
    tile_rows = TUNING.quantised_rows if kind in QUANTISED else TUNING.float_rows
    streamed_rows = _most_streamed_rows(kind)
    term_columns = BLOCK if kind in QUANTISED else 1
    term_bytes = PANEL_ROWS * BLOCK_BYTES[kind] * term_columns // BLOCK
    stream_step = 0 if kind == "q8_0" else term_bytes
    stream_distance = CODES_AHEAD_BYTES if kind in QUANTISED else STREAM_AHEAD_BYTES

    def matmul(
        work: Work,
        weights: Bytes,
        factors: Floats,
        columns: int,
        x: Bytes,
        x_stride: int,
        row_count: Longs,
        out: Rows,
        residual: int,
    ) -> None:
        rows, terms = row_count[0], columns // term_columns
        if STREAMS_FEW_ROWS and rows <= streamed_rows:
            _stream(
                kind, work, STREAMS, rows, x, x_stride, weights, factors, columns // BLOCK, out[0], out[1], residual
            )
            return
        panel_bytes, tile_count = terms * term_bytes, (rows + tile_rows - 1) // tile_rows
        # Several tiles take turns to prefetch the next panel, so that none of them stalls. A lone one reads a stream.
        step, distance = (term_bytes + tile_count - 1) // tile_count, panel_bytes
        if tile_count == 1:
            step, distance = stream_step, stream_distance
        height = (rows + tile_count - 1) // tile_count
        for panel in range(work.first, work.last):
            packed, own_factors = at(weights, panel * panel_bytes), optional_at(factors, panel * PANEL_ROWS)
            for index in range(tile_count):
                row = index * height
                target = at(row_at(out, row), panel * PANEL_ROWS)
                ahead = at(packed, distance + index * step * terms)
                count, inputs = min(height, rows - row), at(x, row * x_stride)
                operands = inputs, x_stride, packed, term_bytes, terms, target, out[1], residual, ahead, step
                _tile(kind, count, (*operands, own_factors))

    return Kernel(matmul)
