"""The matrix product over panels."""

from functools import cache
from typing import Any

from numba.extending import overload

from warmslot.kernels.cpu.isa.choice import TUNING
from warmslot.kernels.cpu.isa.emit import LANES, LINE_BYTES, Emitter, Value
from warmslot.kernels.cpu.isa.simd import MEMORY, at, helper, is_given, load, operation, optional_at, row_at, store
from warmslot.kernels.cpu.matmul.merges import STEP_COLUMNS, merges_of
from warmslot.kernels.cpu.matmul.packing import PANEL_ROWS, PANEL_VECTORS, packing_of
from warmslot.kernels.cpu.matmul.panels import Panels
from warmslot.kernels.cpu.matmul.prefetcher import PARTS
from warmslot.kernels.cpu.matmul.rounding import rounding_for
from warmslot.kernels.cpu.matmul.steps import STACK_FLOATS, step_product, unpacking_turns
from warmslot.kernels.cpu.runtime.kernel import Argument, Bytes, Floats, Ints, Kernel, Longs, Rows, Work
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.ranks.spans import Spans, cpu_spans

PASS_ROWS = 192
"""The most rows that pass by a step of weights once it is unpacked. Their sums are on the thread's stack."""

STREAMS = TUNING.streams
STREAMED_ROWS = 8
"""Up to this many rows wait for memory more than for arithmetic, so they read several panels at once."""

AHEAD_BYTES = 4096
"""A prefetch runs at least this far ahead of the weights in use, and at least a step."""

TASK_BYTES = 1 << 20
"""The weights of one task. Each starts a new stream from memory, so smaller tasks cost more than they even out."""


def task_count(weight_bytes: int, threads: int, panels: int = 0) -> int:
    """Prefers a somewhat smaller count if that leaves no task a panel beyond those of its streams."""
    most = max(1, weight_bytes // TASK_BYTES // threads)
    even = (each for each in range(most, most // 2, -1) if panels % (threads * each * STREAMS) == 0)
    return threads * next(even, most)


def weight_arguments(panels: Panels, spans: Spans = ()) -> dict[str, Argument]:
    """Returns the arguments of a matmul that depend on its weights."""
    return {
        "weights": panels.data,
        "factors": panels.factors,
        "codebook": panels.codebook,
        "merges": merges_of(spans or cpu_spans(panels.columns)),
        "columns": panels.columns,
    }


def _multiply_step(kind: str, operands: Any) -> None:
    """Calls the operation of `steps.py` for a weight type that is known at compile time."""


@overload(_multiply_step, prefer_literal=True, jit_options={"forceinline": True})
def _choose_step(kind, operands):  # type: ignore[no-untyped-def]
    product = step_product(kind.literal_value)
    return lambda kind, operands: product(operands)


@operation(MEMORY, MEMORY)
def _room_for_sums(e: Emitter, like: Value) -> Value:
    return e.b.bitcast(e.stack_vectors(PASS_ROWS * STACK_FLOATS // LANES), like.type)


@helper
def _deliver(sums: Floats, rows: int, factors: Floats, out: Floats, out_stride: int, residual: int) -> None:
    for row in range(rows):
        for i in range(0, PANEL_ROWS, LANES):
            total = load(sums, row * STACK_FLOATS + i)
            if is_given(factors):
                total = total * load(factors, i)
            store(out, row * out_stride + i, total + load(out, row * out_stride + i) if residual else total)


@cache
def matmul_kernel(kind: WeightType) -> Kernel:
    """Work units are panels. `x_stride` leads to the next step of a rounded input, or the next row of floats."""
    block_columns, block_bytes, rounding = packing_of(kind).columns, packing_of(kind).block_bytes, rounding_for(kind)
    rounded_bytes, step_blocks = rounding.step_bytes if rounding else 0, STEP_COLUMNS // block_columns
    chunk_bytes, unpacking = packing_of(kind).chunk_bytes, unpacking_turns(kind)

    def matmul(
        work: Work,
        weights: Bytes,
        factors: Floats,
        codebook: Ints,
        merges: Longs,
        columns: int,
        x: Bytes,
        x_stride: int,
        row_count: Longs,
        out: Rows,
        residual: int,
    ) -> None:
        sums, blocks, panels = _room_for_sums(factors), columns // block_columns, work.last - work.first
        row_step, step_stride = (rounded_bytes, x_stride) if rounded_bytes else (x_stride, 4 * STEP_COLUMNS)
        passes, panel_bytes = (row_count[0] + PASS_ROWS - 1) // PASS_ROWS, blocks * block_bytes
        for index in range(passes):
            row = row_count[0] * index // passes
            rows = row_count[0] * (index + 1) // passes - row
            share = PARTS * chunk_bytes // (STREAMS * PANEL_VECTORS * (rows + unpacking))
            # Panels that lie `gap` apart take turns step by step. Those that are left over go alone.
            gap = panels // STREAMS if rows <= STREAMED_ROWS else 0
            for turn in range(panels - (STREAMS - 1) * gap):
                streams = STREAMS if turn < gap else 1
                apart, pace = (gap * panel_bytes, 1) if streams > 1 else (LINE_BYTES, STREAMS)
                first, depth = work.first + turn + (STREAMS - streams) * gap, 0
                for step in range((blocks + step_blocks - 1) // step_blocks):
                    count, depth = min(step_blocks, blocks - step * step_blocks), depth - merges[step]
                    start = at(weights, first * panel_bytes + step * step_blocks * block_bytes)
                    piece, inputs = count * block_bytes // STREAMS, at(x, row * row_step + step * step_stride)
                    for stream in range(streams):
                        own = at(start, stream * gap * panel_bytes), count, codebook
                        top = at(sums, stream * rows * STACK_FLOATS + depth * PANEL_ROWS), merges[step]
                        ahead = at(start, max(AHEAD_BYTES, step_blocks * block_bytes) + stream * piece)
                        _multiply_step(kind, (rows, inputs, x_stride, *own, *top, ahead, apart, pace, share))
                    depth += 1
                for stream in range(streams):
                    column, own_sums = (first + stream * gap) * PANEL_ROWS, at(sums, stream * rows * STACK_FLOATS)
                    target = at(row_at(out, row), column)
                    _deliver(own_sums, rows, optional_at(factors, column), target, out[1], residual)

    return Kernel(matmul)
