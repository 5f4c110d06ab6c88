"""Multiplies an encoder's float weights as 16-bit integers, of which x86 multiplies twice as many at a time.

Each row of the weights and of the input is scaled to a length just below the root of 2**31. By Cauchy and Schwarz no
sum can then overflow, so it is exact in any order. The rounding is about as fine as that of F16.
"""

import math
from collections.abc import Sequence

import numpy as np
from numba import types
from numpy.typing import NDArray

from warmslot.kernels import ops
from warmslot.kernels.cpu.isa.choice import ISA, TUNING
from warmslot.kernels.cpu.isa.emit import FLOATS, I32, INTS, LANES, SHORTS, VECTOR_BYTES, Emitter, Value
from warmslot.kernels.cpu.isa.simd import (
    MEMORY,
    at,
    fma,
    lanes_type,
    load,
    max_lanes,
    maximum,
    number,
    operation,
    row_at,
    splat,
    store,
    sum_lanes,
)
from warmslot.kernels.cpu.matmul.packing import PANEL_ROWS, PANEL_VECTORS
from warmslot.kernels.cpu.runtime.kernel import Floats, Kernel, Longs, Rows, Words, Work
from warmslot.kernels.cpu.runtime.memory import reserve_bytes
from warmslot.kernels.cpu.runtime.plan import Counters, Plan, floats
from warmslot.kernels.cpu.runtime.thread_pool import Phase
from warmslot.kernels.weights import Weight

TILE_ROWS, TILE_VECTORS = TUNING.word_tile or (1, 1)
PASS_ROWS = 8 * TILE_ROWS
"""This many rows stay in the CPU's cache while all the panels pass by."""

_LARGEST, _SMALLEST_STEP = 32766.0, 1e-30


def takes_words(op: ops.Matmul) -> bool:
    are_floats = all(weight.type in ("f32", "f16", "bf16") and not weight.has_factors for weight in op.weights)
    return bool(op.may_round and are_floats and TUNING.word_tile)


def add_word_matmul(plan: Plan, op: ops.Matmul, counters: Counters) -> None:
    x, columns = plan.array(op.x), op.x.width
    length = math.sqrt(2**31) - math.sqrt(columns)  # rounding lengthens a row by at most half of what is taken off
    weights, weight_steps = _packed(op.weights, length)
    # A row of `rounded` has its step, and then its integers from the next cache line on. A tile may read past the last.
    rounded = plan.scratch("words", len(x) + TILE_ROWS, LANES + columns // 2)
    plan.by_rows(counters.rows, _round.bind(x=x, columns=columns, length=floats(length), out=rounded))
    kernel = _multiply.bind(
        weights=weights.view(np.uint16),
        steps=weight_steps,
        columns=columns,
        x=rounded,
        row_count=plan.counts[counters.rows :],
        out=plan.array(op.out),
        residual=op.residual,
    )
    plan.phases.append(Phase(counters.any_rows, len(weights), plan.threads, [kernel]))


def _packed(weights: Sequence[Weight], length: float) -> tuple[NDArray[np.int16], NDArray[np.float32]]:
    """Returns the integers by panel, pair of columns and row, and what 1 stands for in each row."""
    rows, columns = sum(weight.rows for weight in weights), weights[0].columns
    values = np.zeros((rows + -rows % PANEL_ROWS, columns), np.float32)
    np.concatenate([weight.read_floats() for weight in weights], out=values[:rows])
    steps = np.maximum(np.linalg.norm(values, axis=1) / length, np.abs(values).max(axis=1) / _LARGEST)
    steps = np.maximum(steps, _SMALLEST_STEP).astype(np.float32)
    packed = reserve_bytes(2 * values.size).view(np.int16).reshape(-1, columns // 2, PANEL_ROWS, 2)
    packed[:] = np.rint(values / steps[:, None]).reshape(-1, PANEL_ROWS, columns // 2, 2).swapaxes(1, 2)
    return packed, steps


@operation(types.none, MEMORY, number, lanes_type)
def _store_rounded(e: Emitter, memory: Value, index: Value, lanes: Value) -> None:
    e.store(e.b.trunc(e.round(lanes)[1], SHORTS), e.at(memory, index, 2))


@Kernel
def _round(work: Work, x: Rows, columns: int, length: Floats, out: Rows) -> None:
    """Work units are rows."""
    for row in range(work.first, work.last):
        source, target, squares, largest = row_at(x, row), row_at(out, row), splat(0), splat(0)
        for i in range(0, columns, LANES):
            values = load(source, i)
            squares, largest = fma(values, values, squares), maximum(values * values, largest)
        by_length = math.sqrt(sum_lanes(squares)) / length[0]
        target[0] = max(by_length, math.sqrt(max_lanes(largest)) / _LARGEST, _SMALLEST_STEP)
        for i in range(0, columns, LANES):
            _store_rounded(at(target, LANES), i, load(source, i) * splat(1 / target[0]))


@operation(MEMORY, MEMORY, MEMORY, number, number)
def _tile_sums(e: Emitter, x: Value, weights: Value, x_stride: Value, pairs: Value) -> Value:
    """Returns a pointer to the sums, as floats, of a tile's rows with the first vectors of a panel."""
    rows = [e.b.gep(x, [e.b.mul(x_stride, x_stride.type(row))]) for row in range(TILE_ROWS)]
    sums = [[e.variable(INTS(None)) for _ in range(TILE_VECTORS)] for _ in rows]
    for pair in e.loop(pairs):
        own = e.at(weights, pair, PANEL_VECTORS * VECTOR_BYTES)
        vectors = [e.load(INTS, own, index * VECTOR_BYTES) for index in range(TILE_VECTORS)]
        for row, totals in zip(rows, sums, strict=True):
            values = e.splat(e.load(I32, e.at(row, pair, 4)))
            for vector, total in zip(vectors, totals, strict=True):
                e.b.store(ISA.add_pairs(e, e.b.load(total), vector, values), total)
    room = e.stack_vectors(TILE_ROWS * TILE_VECTORS)
    for index, total in enumerate(total for totals in sums for total in totals):
        e.store(e.b.sitofp(e.b.load(total), FLOATS), room, index * VECTOR_BYTES)
    return e.b.bitcast(room, x.type)


@Kernel
def _multiply(
    work: Work, weights: Words, steps: Floats, columns: int, x: Rows, row_count: Longs, out: Rows, residual: int
) -> None:
    """Work units are panels."""
    width = TILE_VECTORS * LANES
    for start in range(0, row_count[0], PASS_ROWS):
        for column in range(work.first * PANEL_ROWS, work.last * PANEL_ROWS, width):
            own = at(weights, (column - column % PANEL_ROWS) * columns + 2 * (column % PANEL_ROWS))
            for first in range(start, min(start + PASS_ROWS, row_count[0]), TILE_ROWS):
                sums = _tile_sums(at(row_at(x, first), LANES), own, x[1], columns // 2)
                for row in range(min(TILE_ROWS, row_count[0] - first)):
                    step, target = splat(row_at(x, first + row)[0]), at(row_at(out, first + row), column)
                    for i in range(0, width, LANES):
                        total = load(sums, row * width + i) * load(steps, column + i) * step
                        store(target, i, total + load(target, i) if residual else total)
