"""Adds LoRA adapters to a matmul's partials. `kernels/low_rank.py` describes the two steps and their layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels import ops
from warmslot.kernels.cuda.matmul.activations import BF16, ONE, ZERO, ZEROS, Source, add_times, fetch, unpack_bf16
from warmslot.kernels.cuda.rows import warp_sum
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, Words, kernel
from warmslot.kernels.cuda.runtime.storage import Storage, stride_of
from warmslot.kernels.interface import SequenceChunk, adapter_scales
from warmslot.kernels.low_rank import BLOCK_RANK, MAX_ADAPTERS, TILE_FIELDS, LowRankLayout

TILE_COLUMNS, TILE_ROWS = 128, 4
SHRINK_WARPS = 8
_SUMS = TILE_ROWS * BLOCK_RANK


class Shrunk(NamedTuple):
    """What the two kernels share."""

    values: Floats  # (rows, rank); only those of an adapter with a scale in the row are written
    rank: int
    rows: int
    owners: Ints
    scales: Floats  # (rows, MAX_ADAPTERS)
    scale_bits: Ints  # the same memory, for a warp to branch on


@device_function
def _is_used(shrunk: Any, first_row: Any, owner: Any) -> Any:
    bits = 0
    for row in range(TILE_ROWS):
        bits |= p.load_int(shrunk.scale_bits, min(first_row + row, shrunk.rows - 1) * MAX_ADAPTERS + owner)
    return bits != 0


@device_function
def _add_dot(total: Any, a: Any, b: Any) -> Any:
    return p.fma(a[1], b[1], p.fma(a[0], b[0], total))


@kernel(32 * SHRINK_WARPS, lockstep=True, shared_bytes=4 * _SUMS * SHRINK_WARPS)
def shrink(x: Words, form: int, columns: int, downs: Words, shrunk: Shrunk) -> None:
    """A block multiplies a tile's rows by one block of the rank. Each thread has eight columns at a time."""
    p.follow_previous_kernel()
    first_row, block, lane = p.block_index()[0] * TILE_ROWS, p.block_index()[1], p.thread_index() & 31
    owner, first, totals = p.load_int(shrunk.owners, block), 0, shared_start()
    if not _is_used(shrunk, first_row, owner):
        return
    sums = registers(_SUMS, ZERO)
    while first < columns:
        column = first + 8 * p.thread_index()
        for row in range(TILE_ROWS):
            live = (column < columns) & (first_row + row < shrunk.rows)
            words = p.load_4_words(x, ((first_row + row) * columns + column) >> 1, live)
            for part in range(BLOCK_RANK):
                down = p.load_4_words(downs, ((block * BLOCK_RANK + part) * columns + column) >> 1, column < columns)
                for i in range(4):
                    pair = unpack_bf16(words[i]) if form == BF16 else p.unpack_f16(words[i])
                    sums[row * BLOCK_RANK + part] = _add_dot(sums[row * BLOCK_RANK + part], pair, p.unpack_f16(down[i]))
        first += 8 * 32 * SHRINK_WARPS
    for index in range(_SUMS):
        p.share_float(totals + 4 * (p.warp_index() * _SUMS + index), warp_sum(sums[index]), lane == 0)
    p.sync_block()
    total, row = ZERO, first_row + ((lane & (_SUMS - 1)) >> 2)
    for warp in range(SHRINK_WARPS):
        total = total + p.shared_float(totals + 4 * (warp * _SUMS + (lane & (_SUMS - 1))))
    live = (p.thread_index() < _SUMS) & (row < shrunk.rows)
    scale = p.load_float(shrunk.scales, row * MAX_ADAPTERS + owner, live)
    p.store_float(shrunk.values, row * shrunk.rank + block * BLOCK_RANK + (lane & 3), p.mul(total, scale), live)


@kernel(32, lockstep=True)
def expand(product: Source, ups: Words, tiles: Ints, shrunk: Shrunk) -> None:
    """A warp has one tile. It sums the product's partials into the first, so that no plan changes the order."""
    p.follow_previous_kernel()
    first_row, tile, lane = p.block_index()[0] * TILE_ROWS, p.block_index()[1], p.thread_index() & 31
    block, end = p.load_int(tiles, tile * TILE_FIELDS), p.load_int(tiles, tile * TILE_FIELDS + 1)
    at, column = p.load_int(tiles, tile * TILE_FIELDS + 2) * BLOCK_RANK * TILE_COLUMNS, tile * TILE_COLUMNS + 4 * lane
    sums, is_inside = registers(TILE_ROWS, ZEROS), column < product.stride
    while block < end:
        owner = p.load_int(shrunk.owners, block)
        if _is_used(shrunk, first_row, owner):
            for row in range(TILE_ROWS):
                own = min(first_row + row, shrunk.rows - 1)
                live = is_inside & (p.load_int(shrunk.scale_bits, own * MAX_ADAPTERS + owner) != 0)
                values = p.load_4_floats(shrunk.values, own * shrunk.rank + block * BLOCK_RANK + 0 * lane, live)
                for part in range(BLOCK_RANK):
                    word = (at + part * TILE_COLUMNS >> 1) + 2 * lane
                    a, b = p.unpack_f16(p.load_word(ups, word, is_inside))
                    c, d = p.unpack_f16(p.load_word(ups, word + 1, is_inside))
                    sums[row] = add_times(sums[row], (a, b, c, d), values[part])
        block, at = block + 1, at + BLOCK_RANK * TILE_COLUMNS
    for row in range(TILE_ROWS):
        live = is_inside & (first_row + row < shrunk.rows)
        total = add_times(fetch(product, first_row + row, column, live), sums[row], ONE)
        p.store_4_floats(product.partials, (first_row + row) * product.stride + column, total, live)


KERNELS = shrink, expand


def load_scales(table: torch.Tensor, sampled_only: bool, batch: Sequence[SequenceChunk]) -> None:
    device.upload(table, adapter_scales(batch, sampled_only))


class Adapters:
    """Holds one matmul's adapters on the device. `scales` is the table that `load_scales` fills."""

    def __init__(self, op: ops.Matmul, storage: Storage, scales: torch.Tensor) -> None:
        self._layout = layout = LowRankLayout(op.adapters, op.x.width, op.out.width, TILE_COLUMNS)
        self._storage, self._scales, self._columns, self._stride = storage, scales, op.x.width, stride_of(op.out)
        self._weights = storage.table(layout.size // 2, lambda: layout.read().view(np.int32))
        self._owners = storage.table(len(layout.owners), lambda: layout.owners)
        self._tiles = storage.table(layout.tiles.size, layout.tiles.ravel)
        storage.reserve("shrunk", storage.most_rows(op.out) * layout.rank)

    def launch(self, x: torch.Tensor, form: int, count: int, partials: int) -> None:
        """Leaves the whole product in the first partial. Like the matmul's, its input and result are scaled."""
        layout, scratch, row_tiles = self._layout, self._storage.scratch, -(-count // TILE_ROWS)
        shrunk = Shrunk(scratch["shrunk"], layout.rank, count, self._owners, self._scales, self._scales)
        grid = row_tiles, len(layout.owners)
        shrink.launch(grid, x=x, form=form, columns=self._columns, downs=self._weights, shrunk=shrunk)
        product = Source(scratch["partials"], self._stride, partials, count * self._stride)
        ups = self._weights[layout.ups_start // 2 :]
        expand.launch((row_tiles, len(layout.tiles)), product=product, ups=ups, tiles=self._tiles, shrunk=shrunk)
