"""Matrix products on tensor cores.

The columns of a matrix are cut into splits (split-K) by its shape alone. Within a split, an output is one chain of mma
over the columns in a fixed order, with the weights as the first operand; the splits' sums are then added as a tree.
No tile shape changes that, so the product is batch-invariant although the tile follows the batch.
"""

from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels.cuda.matmul.activations import ONE, ZEROS
from warmslot.kernels.cuda.matmul.fragments import READ_FRAGMENT, copy_codebook, stage_bytes, stage_copier
from warmslot.kernels.cuda.matmul.packing import Packed
from warmslot.kernels.cuda.matmul.records import NO_BITS
from warmslot.kernels.cuda.matmul.slabs import PACKED_TYPES, SLABS, TILE_ROWS
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Bytes, Floats, Kernel, Shorts, Words, kernel
from warmslot.kernels.layouts import BLOCK, LAYOUTS, WeightType


class Tile(NamedTuple):
    """The part of a product that a block computes. Each warp has a grid of mma results of 16 rows and 8 tokens."""

    row_warps: int
    token_warps: int
    warp_rows: int
    warp_tokens: int
    depth: int  # the blocks of columns in each buffer of the copy pipeline
    buffers: int

    @property
    def tiles(self) -> int:
        return self.row_warps * self.warp_rows

    @property
    def tokens(self) -> int:
        return self.token_warps * self.warp_tokens * 8

    def buffer_bytes(self, kind: WeightType) -> int:
        return self.tiles * stage_bytes(kind, self.depth) + self.tokens * self.depth * BLOCK * 2

    def shared_bytes(self, kind: WeightType) -> int:
        """The type's codebook comes first, if it has one, and then the buffers."""
        return SLABS[kind].codebook_bytes + self.buffers * self.buffer_bytes(kind)

    def fitted(self, kind: WeightType) -> "Tile":
        """Returns the tile with only two buffers, unless the GPU has room for all."""
        return self if self.shared_bytes(kind) <= device.shared_bytes_per_block() else self._replace(buffers=2)


def _tiles(kind: WeightType) -> tuple[Tile, ...]:
    """Returns the tiles of 8, 32, 64 and 128 tokens. The first two take at most 56 KB, so an H100 has room for four."""

    def small(warp_tokens: int, depth: int) -> Tile:
        tile = Tile(4, 1, 1, warp_tokens, depth, 4)
        return tile._replace(buffers=min(4, ((56 << 10) - SLABS[kind].codebook_bytes) // tile.buffer_bytes(kind)))

    is_narrow = kind in LAYOUTS and LAYOUTS[kind].code_bits < 8
    few = small(1, 8 if is_narrow else 4), small(4, 4 if kind in LAYOUTS else 2)
    return *few, Tile(4, 1, 2, 8, 2, 3), Tile(4, 2, 4, 8, 2, 3)


TILES = {kind: _tiles(kind) for kind in PACKED_TYPES}
SMALL, MEDIUM, LARGE, WIDE = range(4)  # the indexes of a type's tiles


class Operands(NamedTuple):
    rows: int
    blocks: int
    x: Shorts
    x_stride: int
    tokens: int
    out: Floats
    out_stride: int
    factors: Floats
    has_factors: int
    codebook: Words

    @classmethod
    def of(cls, packed: Packed, rows: int, x: Any, x_stride: int, tokens: int, out: Any, out_stride: int) -> "Operands":
        has_factors = int(packed.factors is not None)
        return cls(
            rows, packed.blocks, x, x_stride, tokens, out, out_stride, packed.factors, has_factors, packed.codebook
        )


@device_function
def factor_of(factors: Any, has_factors: Any, row: Any, live: Any) -> Any:
    return p.choose(has_factors != 0, p.load_float(factors, row, live & (has_factors != 0)), ONE)


def weight_copier(kind: WeightType, tile: Tile) -> Any:
    """Makes a function that starts to copy weights. A buffer has each tile's stage, then each token's inputs."""
    copy_stage, tile_bytes = stage_copier(kind, tile.depth), stage_bytes(kind, tile.depth)
    warps, tiles = tile.row_warps * tile.token_warps, tile.tiles

    @device_function
    def copy_weights(buffer: Any, weights: Any, first_tile: Any, operands: Any, block: Any) -> None:
        for round_ in range(tiles // warps):
            own = round_ * warps + p.warp_index()
            number = p.block_index()[1] * tiles + own
            is_there = number * TILE_ROWS < operands.rows
            copy_stage(buffer + own * tile_bytes, weights, first_tile + number, operands.blocks, block, is_there)

    return copy_weights


@device_function
def swizzled(chunk: Any, token: Any) -> Any:
    """Returns where 16 bytes of a token's inputs lie in its row of a buffer.

    Eight lanes load at once, from two neighbouring tokens: four chunks of each, in a run or every other one. Either way
    this puts them in different banks.
    """
    return 16 * (chunk ^ 5 * (token & 1))


def _input_copier(kind: WeightType, tile: Tile) -> Any:
    tile_bytes, tiles, tokens = stage_bytes(kind, tile.depth), tile.tiles, tile.tokens
    chunks = tile.depth * 4  # the 16-byte chunks in a token's row
    round_tokens = tile.row_warps * tile.token_warps * 32 // chunks

    @device_function
    def copy_inputs(buffer: Any, operands: Any, block: Any) -> None:
        chunk, first = p.thread_index() & (chunks - 1), p.block_index()[0] * tokens
        column = block * BLOCK + chunk * 8
        for round_ in range(tokens // round_tokens):
            own = round_ * round_tokens + p.thread_index() // chunks
            live = (first + own < operands.tokens) & (column < operands.blocks * BLOCK)
            address = buffer + tiles * tile_bytes + own * chunks * 16 + swizzled(chunk, own)
            p.copy_async(address, operands.x, (first + own) * operands.x_stride + column, live)

    return copy_inputs


def buffer_multiplier(kind: WeightType, tile: Tile) -> Any:
    read_fragment, lane_words, eights = READ_FRAGMENT[kind], SLABS[kind].lane_words, SLABS[kind].fragment_blocks
    row_warps, _, warp_rows, warp_tokens, depth, _ = tile
    tiles, tile_bytes, token_bytes = tile.tiles, stage_bytes(kind, depth), depth * BLOCK * 2
    mma, input_count = p.mma_bf16 if kind == "bf16" else p.mma_f16, eights * warp_tokens

    @device_function
    def multiply(sums: Any, buffer: Any, block: Any, codebook: Any) -> None:
        """A lane takes the same columns of its token's inputs as of the weights, eight in each load."""
        lane, warp = p.thread_index() & 31, p.warp_index()
        stages = buffer + warp % row_warps * warp_rows * tile_bytes
        rows = buffer + tiles * tile_bytes + (warp // row_warps * warp_tokens * 8 + (lane >> 2)) * token_bytes
        inputs, words = registers(input_count, (NO_BITS, NO_BITS, NO_BITS, NO_BITS)), registers(lane_words, NO_BITS)
        for index in range(depth // eights):
            for k in range(input_count):
                chunk = (4 * index + (lane & 3)) * eights + k // warp_tokens
                inputs[k] = p.shared_4_words(rows + k % warp_tokens * 8 * token_bytes + swizzled(chunk, lane >> 2))
            for i in range(warp_rows):
                read_fragment(words, stages + i * tile_bytes, block, index, codebook)
                for m in range(2 * eights):
                    four = words[4 * m], words[4 * m + 1], words[4 * m + 2], words[4 * m + 3]
                    for j in range(warp_tokens):
                        eight, at = inputs[(m >> 1) * warp_tokens + j], i * warp_tokens + j
                        sums[at] = mma(four, (eight[2], eight[3]) if m & 1 else (eight[0], eight[1]), sums[at])

    return multiply


def _writer(tile: Tile, put: Any, is_checked: bool) -> Any:
    """Makes a function that gives each of a lane's sums to `put`. If it `is_checked`, it stops at the edge."""
    warp_tokens, lane_rows = tile.warp_tokens, 2 * tile.warp_rows

    @device_function
    def write(sums: Any, factors: Any, operands: Any, at: Any, rows_left: Any, tokens_left: Any) -> None:
        for j in range(warp_tokens):
            for odd in range(2):
                for i in range(lane_rows):
                    value = p.mul(sums[(i >> 1) * warp_tokens + j][2 * (i & 1) + odd], factors[i])
                    live = (8 * i < rows_left) & (8 * j + odd < tokens_left) if is_checked else True
                    put(operands.out, at + 8 * i, value, live)
                at = p.opaque(at + (7 if odd else 1) * operands.out_stride)

    return write


def _flusher(tile: Tile) -> Any:
    """A checked addition compiles to a branch, so a block inside the product writes its sums without any check."""
    (row_warps, _, warp_rows, warp_tokens, _, _), tiles, tokens = tile, tile.tiles, tile.tokens
    lane_rows, is_wide = 2 * warp_rows, tile.warp_rows > 1
    store, add = (_writer(tile, put, False) for put in (p.store_float, p.add_to))
    store_at_edge, add_at_edge = (_writer(tile, put, True) for put in (p.store_float, p.add_to))

    @device_function
    def flush(sums: Any, operands: Any, partial: Any, adds: Any) -> None:
        (token_block, row_block, _), lane, warp = p.block_index(), p.thread_index() & 31, p.warp_index()
        row = (row_block * tiles + warp % row_warps * warp_rows) * TILE_ROWS + (lane >> 2)
        token = token_block * tokens + warp // row_warps * warp_tokens * 8 + 2 * (lane & 3)
        rows_left, tokens_left = np.int32(operands.rows - row), np.int32(operands.tokens - token)
        at, factors = p.opaque(partial + token * operands.out_stride + row), registers(lane_rows, ONE)
        for i in range(lane_rows):
            factors[i] = factor_of(operands.factors, operands.has_factors, p.opaque(row) + 8 * i, 8 * i < rows_left)
        has_all_rows = (row_block + 1) * tiles * TILE_ROWS <= operands.rows
        if is_wide and has_all_rows and (token_block + 1) * tokens <= operands.tokens:
            if adds:
                add(sums, factors, operands, at, rows_left, tokens_left)
            else:
                store(sums, factors, operands, at, rows_left, tokens_left)
        elif adds:
            add_at_edge(sums, factors, operands, at, rows_left, tokens_left)
        else:
            store_at_edge(sums, factors, operands, at, rows_left, tokens_left)

    return flush


def _kernel(kind: WeightType, tile: Tile) -> Kernel:
    copy_weights, copy_inputs = weight_copier(kind, tile), _input_copier(kind, tile)
    multiply, flush = buffer_multiplier(kind, tile), _flusher(tile)
    depth, buffer_bytes, results = tile.depth, tile.buffer_bytes(kind), tile.warp_rows * tile.warp_tokens
    await_oldest, codebook_bytes = p.copy_waiter(tile.buffers - 2), SLABS[kind].codebook_bytes

    @kernel(tile.row_warps * tile.token_warps * 32, lockstep=True, variant=f"{kind} {tile.tokens}")
    def matmul(
        weights: Bytes, operands: Operands, split: int, block_range: int, partial_stride: int, buffers: int
    ) -> None:
        """A block takes `block_range` blocks of columns: one split or more. `buffers` is the tile's number, or 2."""
        partial, codebook = p.block_index()[2], shared_start()
        first, shared = partial * block_range, codebook + codebook_bytes
        end, lead = min(first + block_range, operands.blocks), (buffers - 1) * depth
        for ahead in range(buffers - 1):
            if first + ahead * depth < end:
                copy_weights(shared + ahead * buffer_bytes, weights, 0, operands, first + ahead * depth)
        p.follow_previous_kernel()
        copy_codebook(codebook, operands.codebook, codebook_bytes)
        for ahead in range(buffers - 1):
            if first + ahead * depth < end:
                copy_inputs(shared + ahead * buffer_bytes, operands, first + ahead * depth)
            p.commit_copies()

        block, full, empty = first, 0, buffers - 1
        while block < end:
            sums, start = registers(results, ZEROS), block
            while block < min(start + split, end):
                if buffers > 2:
                    await_oldest()
                else:
                    p.await_copies()
                p.sync_block()
                if block + lead < end:
                    copy_weights(shared + empty * buffer_bytes, weights, 0, operands, block + lead)
                    copy_inputs(shared + empty * buffer_bytes, operands, block + lead)
                p.commit_copies()
                multiply(sums, shared + full * buffer_bytes, block, codebook)
                block, empty, full = block + depth, full, full + 1 if full + 1 < buffers else 0
            flush(sums, operands, partial * partial_stride, start != first)

    return matmul


KERNELS = {(kind, tile): _kernel(kind, tile) for kind in PACKED_TYPES for tile in TILES[kind]}
