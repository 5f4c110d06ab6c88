"""Matrix products of rows that are grouped by expert.

A pair is a row and one of the experts that it chose, and is numbered row * used + rank. Each output is one chain of mma
over all columns, so neither the tile nor a pair's place in its group, which is a matter of chance, changes a bit.
"""

from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels.cuda.matmul.activations import ONE, ZEROS
from warmslot.kernels.cuda.matmul.fragments import copy_codebook, stage_bytes
from warmslot.kernels.cuda.matmul.gemm import (
    LARGE,
    SMALL,
    TILES,
    Operands,
    Tile,
    buffer_multiplier,
    factor_of,
    swizzled,
    weight_copier,
)
from warmslot.kernels.cuda.matmul.packing import Packed
from warmslot.kernels.cuda.matmul.slabs import PACKED_TYPES, SLABS, TILE_ROWS
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime import switches
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Bytes, Ints, Kernel, kernel
from warmslot.kernels.layouts import BLOCK, WeightType

SMALL_TILE, LARGE_TILE = 8, 64
"""The pairs in each of the two tiles."""

MOST_SMALL_TILE_PAIRS = 6
"""The most tokens per expert, on average, for the small tile. The large one reads the weights less often."""


class Groups(NamedTuple):
    """The pairs of each expert, cut into tiles."""

    counts: Ints  # the number of tiles, then of each expert's pairs; zeros between operations
    tiles: Ints  # for each tile, its expert and the index of its first pair among that expert's
    members: Ints  # for each expert, `room` for its pairs
    room: int
    experts: int
    tile_pairs: int


def tile_pairs_for(pairs: int, experts: int) -> int:
    is_small = pairs <= MOST_SMALL_TILE_PAIRS * experts or switches.is_set(switches.PLAIN_TILES)
    return SMALL_TILE if is_small else LARGE_TILE


def most_tiles(pairs: int, experts: int, tile_pairs: int) -> int:
    return min(pairs, experts) + max(pairs - experts, 0) // tile_pairs


def _tile(kind: WeightType, tile_pairs: int) -> Tile:
    return TILES[kind][SMALL if tile_pairs == SMALL_TILE else LARGE]


def _kernel(kind: WeightType, tile: Tile) -> Kernel:
    copy_weights, multiply = weight_copier(kind, tile), buffer_multiplier(kind, tile)
    row_warps, _, warp_rows, warp_tokens, depth, most_buffers = tile
    tiles, buffer_bytes, codebook_bytes = tile.tiles, tile.buffer_bytes(kind), SLABS[kind].codebook_bytes
    inputs_at, chunks, await_oldest = tiles * stage_bytes(kind, depth), depth * 4, p.copy_waiter(most_buffers - 2)
    round_pairs, lane_rows = row_warps * 32 // chunks, 2 * warp_rows
    rounds, results, lane_pairs = tile.tokens // round_pairs, warp_rows * warp_tokens, 2 * warp_tokens

    @device_function
    def copy_inputs(buffer: Any, operands: Any, sources: Any, count: Any, block: Any) -> None:
        """Starts to copy the pairs' inputs, in the order that `multiply` expects."""
        chunk = p.thread_index() & (chunks - 1)
        column = block * BLOCK + chunk * 8
        for round_ in range(rounds):
            own = round_ * round_pairs + p.thread_index() // chunks
            address = buffer + inputs_at + own * chunks * 16 + swizzled(chunk, own)
            at = sources[round_] + column
            p.copy_async(address, operands.x, at, (own < count) & (column < operands.blocks * BLOCK))

    @device_function
    def flush(sums: Any, operands: Any, pairs: Any, count: Any, first_row: Any) -> None:
        (_, row_block, part), lane = p.block_index(), p.thread_index() & 31
        row = (row_block * tiles + p.warp_index() * warp_rows) * TILE_ROWS + (lane >> 2)
        factors = registers(lane_rows, ONE)
        for i in range(lane_rows):
            own = row + 8 * i
            factors[i] = factor_of(operands.factors, operands.has_factors, first_row + own, own < operands.rows)
        for j in range(lane_pairs):
            at = np.int64(pairs[j]) * operands.out_stride + part * operands.rows + row
            is_there = 8 * (j >> 1) + 2 * (lane & 3) + (j & 1) < count
            for i in range(lane_rows):
                value = p.mul(sums[(i >> 1) * warp_tokens + (j >> 1)][2 * (i & 1) + (j & 1)], factors[i])
                p.store_float(operands.out, at + 8 * i, value, is_there & (row + 8 * i < operands.rows))

    @kernel(row_warps * 32, lockstep=True, variant=f"{kind} {tile.tokens}")
    def expert_matmul(weights: Bytes, operands: Operands, groups: Groups, row_pairs: int, buffers: int) -> None:
        """The grid is tiles of pairs, blocks of an expert's rows, and matrices. `row_pairs` pairs share a row of x."""
        p.follow_previous_kernel()
        (number, _, part), codebook = p.block_index(), shared_start()
        expert, first = p.load_int(groups.tiles, 2 * number), p.load_int(groups.tiles, 2 * number + 1)
        if number >= p.load_int(groups.counts, 0):
            return
        origin, shared = (part * groups.experts + expert) * (operands.rows >> 4), codebook + codebook_bytes
        copy_codebook(codebook, operands.codebook, codebook_bytes)
        for ahead in range(buffers - 1):
            if ahead * depth < operands.blocks:
                copy_weights(shared + ahead * buffer_bytes, weights, origin, operands, ahead * depth)

        members, count = expert * groups.room + first, p.load_int(groups.counts, 1 + expert) - first
        sources, pairs = registers(rounds, np.int64(0)), registers(lane_pairs, np.uint32(0))
        for round_ in range(rounds):
            own = round_ * round_pairs + p.thread_index() // chunks
            pair = np.int64(p.load_word(groups.members, members + own, own < count))
            sources[round_] = p.quotient(pair, row_pairs) * operands.x_stride
        for ahead in range(buffers - 1):
            if ahead * depth < operands.blocks:
                copy_inputs(shared + ahead * buffer_bytes, operands, sources, count, ahead * depth)
            p.commit_copies()
        for j in range(lane_pairs):
            own = 8 * (j >> 1) + 2 * (p.thread_index() & 3) + (j & 1)
            pairs[j] = p.load_word(groups.members, members + own, own < count)

        sums, block, full, empty, lead = registers(results, ZEROS), 0, 0, buffers - 1, (buffers - 1) * depth
        while block < operands.blocks:
            if buffers > 2:
                await_oldest()
            else:
                p.await_copies()
            p.sync_block()
            if block + lead < operands.blocks:
                copy_weights(shared + empty * buffer_bytes, weights, origin, operands, block + lead)
                copy_inputs(shared + empty * buffer_bytes, operands, sources, count, block + lead)
            p.commit_copies()
            multiply(sums, shared + full * buffer_bytes, block, codebook)
            block, empty, full = block + depth, full, full + 1 if full + 1 < buffers else 0
        flush(sums, operands, pairs, count, (part * groups.experts + expert) * operands.rows)

    return expert_matmul


KERNELS = {
    (kind, pairs): _kernel(kind, _tile(kind, pairs)) for kind in PACKED_TYPES for pairs in (SMALL_TILE, LARGE_TILE)
}


def multiply(packed: Packed, operands: Operands, groups: Groups, row_pairs: int) -> None:
    """The operands' rows are one expert's, and their tokens are pairs. Stacked matrices' results lie side by side."""
    tile, matrices = _tile(packed.type, groups.tile_pairs), packed.rows // (groups.experts * operands.rows)
    tiles = most_tiles(operands.tokens, groups.experts, groups.tile_pairs)
    grid = tiles, -(-operands.rows // (tile.tiles * TILE_ROWS)), matrices
    tile = tile._replace(buffers=2) if switches.is_set(switches.PLAIN_TILES) else tile.fitted(packed.type)
    where: dict[str, Any] = {"weights": packed.data, "operands": operands, "groups": groups, "row_pairs": row_pairs}
    variant = KERNELS[packed.type, groups.tile_pairs]
    variant.launch(grid, shared_bytes=tile.shared_bytes(packed.type), buffers=tile.buffers, **where)
