"""Adds LoRA adapters to a matmul's output. `kernels/low_rank.py` describes the two steps and their layout."""

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels import ops
from warmslot.kernels.cpu.isa.emit import LANES
from warmslot.kernels.cpu.isa.simd import at, fma, load, load_words, row_at, splat, store, sum_lanes
from warmslot.kernels.cpu.runtime.kernel import Argument, Floats, Ints, Kernel, Longs, Rows, Words, Work
from warmslot.kernels.cpu.runtime.plan import Counters, Plan
from warmslot.kernels.cpu.runtime.thread_pool import Phase
from warmslot.kernels.low_rank import BLOCK_RANK, MAX_ADAPTERS, TILE_FIELDS, LowRankLayout

TILE_COLUMNS = 4 * LANES


def add_adapters(plan: Plan, op: ops.Matmul, counters: Counters, scales: NDArray[np.float32]) -> None:
    layout = LowRankLayout(op.adapters, op.x.width, op.out.width, TILE_COLUMNS)
    x, weights = plan.array(op.x), layout.read()
    common: dict[str, Argument] = {
        "owners": layout.owners,
        "scales": scales,
        "row_count": plan.counts[counters.rows :],
        "shrunk": plan.scratch("shrunk", len(x), layout.rank),
    }
    shrink = _shrink.bind(downs=weights, x=x, columns=op.x.width, **common)
    expand = _expand.bind(ups=weights[layout.ups_start :], tiles=layout.tiles, out=plan.array(op.out), **common)
    plan.phases.append(Phase(counters.any_rows, len(layout.owners), plan.threads, [shrink]))
    plan.phases.append(Phase(counters.any_rows, len(layout.tiles), plan.threads, [expand]))


@Kernel
def _shrink(
    work: Work, downs: Words, x: Rows, columns: int, owners: Ints, scales: Floats, row_count: Longs, shrunk: Rows
) -> None:
    """Work units are blocks of the rank."""
    for row in range(row_count[0]):
        for block in range(work.first, work.last):
            scale = scales[row * MAX_ADAPTERS + owners[block]]
            if scale == 0:
                continue
            down, a, b, c, d = at(downs, block * BLOCK_RANK * columns), splat(0), splat(0), splat(0), splat(0)
            for i in range(0, columns, LANES):
                values = load(row_at(x, row), i)
                a, b = fma(values, load_words(down, i, 0), a), fma(values, load_words(down, columns + i, 0), b)
                c = fma(values, load_words(down, 2 * columns + i, 0), c)
                d = fma(values, load_words(down, 3 * columns + i, 0), d)
            own = at(row_at(shrunk, row), block * BLOCK_RANK)
            own[0], own[1] = sum_lanes(a) * scale, sum_lanes(b) * scale
            own[2], own[3] = sum_lanes(c) * scale, sum_lanes(d) * scale


@Kernel
def _expand(
    work: Work, ups: Words, tiles: Ints, owners: Ints, scales: Floats, row_count: Longs, shrunk: Rows, out: Rows
) -> None:
    """Work units are tiles. The last may reach into the padding of the output's rows."""
    for row in range(row_count[0]):
        for index in range(work.first, work.last):
            tile, is_adapted = at(tiles, index * TILE_FIELDS), False
            a, b, c, d = splat(0), splat(0), splat(0), splat(0)
            for block in range(tile[0], tile[1]):
                if scales[row * MAX_ADAPTERS + owners[block]] == 0:
                    continue
                is_adapted = True
                for part in range(BLOCK_RANK):
                    up = at(ups, ((tile[2] + block - tile[0]) * BLOCK_RANK + part) * TILE_COLUMNS)
                    value = splat(row_at(shrunk, row)[block * BLOCK_RANK + part])
                    a, b = fma(value, load_words(up, 0, 0), a), fma(value, load_words(up, LANES, 0), b)
                    c, d = fma(value, load_words(up, 2 * LANES, 0), c), fma(value, load_words(up, 3 * LANES, 0), d)
            if is_adapted:
                own = at(row_at(out, row), index * TILE_COLUMNS)
                store(own, 0, load(own, 0) + a)
                store(own, LANES, load(own, LANES) + b)
                store(own, 2 * LANES, load(own, 2 * LANES) + c)
                store(own, 3 * LANES, load(own, 3 * LANES) + d)
