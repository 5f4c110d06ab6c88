"""Adds LoRA adapters to a matmul's output. `kernels/low_rank.py` describes the two steps and their layout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels import ops
from warmslot.kernels.cpu.isa.emit import LANES
from warmslot.kernels.cpu.isa.simd import (
    at,
    fma,
    helper,
    load,
    load_words,
    max_lanes,
    maximum,
    prefetch,
    row_at,
    splat,
    store,
    sum_lanes,
)
from warmslot.kernels.cpu.runtime.kernel import Argument, Floats, Ints, Kernel, Longs, Rows, Words, Work
from warmslot.kernels.cpu.runtime.plan import Counters, Plan
from warmslot.kernels.cpu.runtime.thread_pool import Phase
from warmslot.kernels.low_rank import BLOCK_RANK, MAX_ADAPTERS, TILE_FIELDS, LowRankLayout

TILE_COLUMNS, TILE_ROWS = 4 * LANES, 4
"""Rows with the same scales share the loads of the weights. Each row's sums are the same either way."""

AHEAD_WORDS = 1024


def add_adapters(plan: Plan, op: ops.Matmul, counters: Counters, scales: NDArray[np.float32]) -> None:
    layout = LowRankLayout(op.adapters, op.x.width, op.out.width, TILE_COLUMNS)
    x, weights = plan.array(op.x), layout.read()
    common: dict[str, Argument] = {
        "owners": layout.owners,
        "scales": scales,
        "row_count": plan.counts[counters.rows :],
        "shrunk": plan.scratch("shrunk", len(x), layout.rank),
    }
    shrink = _shrink.bind(
        downs=weights, x=x, columns=op.x.width, blocks=len(layout.owners), tasks=plan.threads, **common
    )
    expand = _expand.bind(ups=weights[layout.ups_start :], tiles=layout.tiles, out=plan.array(op.out), **common)
    plan.phases.append(Phase(counters.any_rows, plan.threads, plan.threads, [shrink]))
    plan.phases.append(Phase(counters.any_rows, len(layout.tiles), plan.threads, [expand]))


@helper
def _alike_rows(scales: Floats, row: int, rows: int) -> int:
    """Returns TILE_ROWS if that many rows from this one on have the same scales, and otherwise 1."""
    if row + TILE_ROWS > rows:
        return 1
    own, differences = at(scales, row * MAX_ADAPTERS), splat(0)
    for i in range(0, (TILE_ROWS - 1) * MAX_ADAPTERS, LANES):
        first, second = load(own, i), load(own, i + MAX_ADAPTERS)
        differences = maximum(differences, maximum(first - second, second - first))
    return TILE_ROWS if max_lanes(differences) == 0 else 1


@helper
def _four(words: Words, index: int, stride: int) -> Any:
    prefetch(words, index + AHEAD_WORDS)
    prefetch(words, index + AHEAD_WORDS + 2 * stride)
    a, b = load_words(words, index, 0), load_words(words, index + stride, 0)
    return a, b, load_words(words, index + 2 * stride, 0), load_words(words, index + 3 * stride, 0)


@helper
def _add_times(sums: Any, four: Any, value: Any) -> Any:
    a, b = fma(value, four[0], sums[0]), fma(value, four[1], sums[1])
    return a, b, fma(value, four[2], sums[2]), fma(value, four[3], sums[3])


@helper
def _put_sums(target: Floats, sums: Any, scale: float) -> None:
    target[0], target[1] = sum_lanes(sums[0]) * scale, sum_lanes(sums[1]) * scale
    target[2], target[3] = sum_lanes(sums[2]) * scale, sum_lanes(sums[3]) * scale


@helper
def _add_to(target: Floats, sums: Any) -> None:
    for i in range(4):
        store(target, i * LANES, load(target, i * LANES) + sums[i])


@Kernel
def _shrink(
    work: Work,
    downs: Words,
    x: Rows,
    columns: int,
    blocks: int,
    tasks: int,
    owners: Ints,
    scales: Floats,
    row_count: Longs,
    shrunk: Rows,
) -> None:
    """There is a work unit for each task. Many rows are divided among them, and otherwise the blocks are dealt out."""
    row, end, is_by_rows = 0, row_count[0], row_count[0] >= 4 * TILE_ROWS * tasks
    if is_by_rows:
        row, end = end * work.first // tasks, end * work.last // tasks
    while row < end:
        count = _alike_rows(scales, row, end)
        for block in range(blocks):
            scale = scales[row * MAX_ADAPTERS + owners[block]]
            if scale == 0 or not (is_by_rows or work.first <= block % tasks < work.last):
                continue
            down, own, target = at(downs, block * BLOCK_RANK * columns), row_at(x, row), row_at(shrunk, row)
            a = b = c = d = splat(0), splat(0), splat(0), splat(0)
            if count == 1:
                for i in range(0, columns, LANES):
                    a = _add_times(a, _four(down, i, columns), load(own, i))
            else:
                for i in range(0, columns, LANES):
                    four = _four(down, i, columns)
                    a, b = _add_times(a, four, load(own, i)), _add_times(b, four, load(own, x[1] + i))
                    c, d = _add_times(c, four, load(own, 2 * x[1] + i)), _add_times(d, four, load(own, 3 * x[1] + i))
                _put_sums(at(target, shrunk[1] + block * BLOCK_RANK), b, scale)
                _put_sums(at(target, 2 * shrunk[1] + block * BLOCK_RANK), c, scale)
                _put_sums(at(target, 3 * shrunk[1] + block * BLOCK_RANK), d, scale)
            _put_sums(at(target, block * BLOCK_RANK), a, scale)
        row += count


@Kernel
def _expand(
    work: Work, ups: Words, tiles: Ints, owners: Ints, scales: Floats, row_count: Longs, shrunk: Rows, out: Rows
) -> None:
    """Work units are tiles. The last may reach into the padding of the output's rows."""
    row, stride = 0, shrunk[1]
    while row < row_count[0]:
        count = _alike_rows(scales, row, row_count[0])
        for index in range(work.first, work.last):
            tile, is_adapted = at(tiles, index * TILE_FIELDS), False
            a = b = c = d = splat(0), splat(0), splat(0), splat(0)
            for block in range(tile[0], tile[1]):
                if scales[row * MAX_ADAPTERS + owners[block]] == 0:
                    continue
                is_adapted, own = True, at(row_at(shrunk, row), block * BLOCK_RANK)
                for part in range(BLOCK_RANK):
                    four = _four(ups, ((tile[2] + block - tile[0]) * BLOCK_RANK + part) * TILE_COLUMNS, LANES)
                    a = _add_times(a, four, splat(own[part]))
                    if count > 1:
                        b = _add_times(b, four, splat(own[stride + part]))
                        c = _add_times(c, four, splat(own[2 * stride + part]))
                        d = _add_times(d, four, splat(own[3 * stride + part]))
            if is_adapted:
                target = at(row_at(out, row), index * TILE_COLUMNS)
                _add_to(target, a)
                if count > 1:
                    _add_to(at(target, out[1]), b)
                    _add_to(at(target, 2 * out[1]), c)
                    _add_to(at(target, 3 * out[1]), d)
        row += count
