"""Matrix products on tensor cores.

The columns of a matrix are cut into spans by its shape alone. Within a span, an output is one chain of mma over the
columns in order, with the weights as the first operand; the spans' sums are then added in order. No tile shape changes
that, so the tile can follow the batch.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.matmul.activations import MAX_PLANES, ZEROS
from warmslot.kernels.cuda.matmul.packing import PACKED_TYPES, TILE_ROWS, UNIT_BYTES, Packed
from warmslot.kernels.cuda.matmul.units import READ_UNIT, copy_units, shared_tile_bytes
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Bytes, Floats, Halves, Kernel, kernel
from warmslot.kernels.weights import BLOCK, LAYOUTS, QUANTISED, WeightType

SPAN_GRAIN_BLOCKS = 8  # a multiple of every tile's depth
BUSY_ROWS = 32768
"""About how many rows times spans keep a large GPU's memory busy."""

SPLIT_TOKENS = 512
"""Up to this many tokens each span has blocks and an output plane of its own. With more, one block adds them all."""


class Tile(NamedTuple):
    """What a block computes. Each of its warps has a grid of mma results, each of 16 rows and 8 tokens."""

    row_warps: int
    token_warps: int
    warp_rows: int
    warp_tokens: int
    depth: int  # blocks of columns in each stage of the pipeline
    stages: int

    @property
    def tiles(self) -> int:
        return self.row_warps * self.warp_rows

    @property
    def tokens(self) -> int:
        return self.token_warps * self.warp_tokens * 8

    def stage_bytes(self, kind: WeightType) -> int:
        return self.tiles * shared_tile_bytes(kind, self.depth) + self.tokens * self.depth * BLOCK * 2


def _tiles(kind: WeightType) -> tuple[Tile, Tile, Tile]:
    """The first two take at most 56 KB of shared memory, so that an H100 holds four blocks on each multiprocessor."""

    def small(warp_tokens: int, depth: int) -> Tile:
        tile = Tile(4, 1, 1, warp_tokens, depth, 4)
        return tile._replace(stages=min(4, (56 << 10) // tile.stage_bytes(kind)))

    return small(1, 8 if kind in LAYOUTS else 4), small(4, 4 if kind in QUANTISED else 2), Tile(4, 2, 4, 8, 2, 3)


TILES = {kind: _tiles(kind) for kind in PACKED_TYPES}


class Spans(NamedTuple):
    blocks: int  # of columns, in each but the last
    planes: int  # in which a batch's sums are left


def spans_of(rows: int, columns: int, tokens: int) -> Spans:
    wanted, blocks = min(max(BUSY_ROWS // rows, 1), MAX_PLANES), columns // BLOCK
    each = -(-blocks // (wanted * SPAN_GRAIN_BLOCKS)) * SPAN_GRAIN_BLOCKS
    return Spans(each, -(-blocks // each) if tokens <= SPLIT_TOKENS else 1)


def plane_rows(rows: int, columns: int, most_tokens: int) -> int:
    """The most rows that a batch fills, over all its planes."""
    split_tokens = min(most_tokens, SPLIT_TOKENS)
    return max(split_tokens * spans_of(rows, columns, split_tokens).planes, most_tokens)


class Operands(NamedTuple):
    rows: int
    blocks: int
    x: Halves
    x_stride: int
    tokens: int
    out: Floats
    out_stride: int


def weight_copier(kind: WeightType, tile: Tile) -> Any:
    """A stage has a row of units for each tile, then a row of inputs for each token. This starts to copy the former."""
    unit_bytes, tile_bytes, depth = UNIT_BYTES[kind], shared_tile_bytes(kind, tile.depth), tile.depth
    warps, tiles = tile.row_warps * tile.token_warps, tile.tiles

    @device_function
    def copy_weights(stage: Any, weights: Any, origin: Any, operands: Any, block: Any) -> None:
        count, lane = min(depth, operands.blocks - block) * unit_bytes, p.thread_index() & 31
        for round_ in range(tiles // warps):
            own = round_ * warps + p.warp_index()
            number = p.block_index()[1] * tiles + own
            start, is_there = (number * operands.blocks + block) * unit_bytes, number * TILE_ROWS < operands.rows
            copy_units(stage + own * tile_bytes, weights, origin + start, count if is_there else 0, tile_bytes, lane)

    return copy_weights


def _input_copier(kind: WeightType, tile: Tile) -> Any:
    tile_bytes, tiles, tokens = shared_tile_bytes(kind, tile.depth), tile.tiles, tile.tokens
    chunks = tile.depth * 4  # of 16 bytes, in a token's row
    round_tokens = tile.row_warps * tile.token_warps * 32 // chunks

    @device_function
    def copy_inputs(stage: Any, operands: Any, block: Any) -> None:
        """Chunks change places within a row, so that the eight rows of a matrix lie in different banks."""
        chunk, first = p.thread_index() & (chunks - 1), p.block_index()[0] * tokens
        column = block * BLOCK + chunk * 8
        for round_ in range(tokens // round_tokens):
            own = round_ * round_tokens + p.thread_index() // chunks
            live = (first + own < operands.tokens) & (column < operands.blocks * BLOCK)
            address = stage + tiles * tile_bytes + (own * chunks + (chunk ^ own & 7)) * 16
            p.copy_async(address, operands.x, (first + own) * operands.x_stride + column, live)

    return copy_inputs


def stage_multiplier(kind: WeightType, tile: Tile) -> Any:
    unit_bytes, tile_bytes, read_unit = UNIT_BYTES[kind], shared_tile_bytes(kind, tile.depth), READ_UNIT[kind]
    row_warps, _, warp_rows, warp_tokens, depth, _ = tile
    tiles, token_bytes = tile.tiles, depth * BLOCK * 2
    mma = p.mma_bf16 if kind == "bf16" else p.mma_f16

    @device_function
    def multiply(sums: Any, stage: Any) -> None:
        lane, warp = p.thread_index() & 31, p.warp_index()
        units = stage + warp % row_warps * warp_rows * tile_bytes
        rows = stage + tiles * tile_bytes + (warp // row_warps * warp_tokens * 8 + (lane & 7)) * token_bytes
        inputs = registers(warp_tokens, (np.uint32(0), np.uint32(0), np.uint32(0), np.uint32(0)))
        for block in range(depth):
            for j in range(warp_tokens):
                inputs[j] = p.load_matrices(rows + j * 8 * token_bytes + ((block * 4 + (lane >> 3)) ^ lane & 7) * 16)
            for i in range(warp_rows):
                left, right = read_unit(units + i * tile_bytes + block * unit_bytes, lane)
                for j in range(warp_tokens):
                    sums[i * warp_tokens + j] = mma(left, (inputs[j][0], inputs[j][1]), sums[i * warp_tokens + j])
                for j in range(warp_tokens):
                    sums[i * warp_tokens + j] = mma(right, (inputs[j][2], inputs[j][3]), sums[i * warp_tokens + j])

    return multiply


def _flusher(tile: Tile) -> Any:
    (row_warps, _, warp_rows, warp_tokens, _, _), tiles, tokens = tile, tile.tiles, tile.tokens

    @device_function
    def flush(sums: Any, operands: Any, plane: Any, adds: Any) -> None:
        (token_block, row_block, _), lane, warp = p.block_index(), p.thread_index() & 31, p.warp_index()
        row = (row_block * tiles + warp % row_warps * warp_rows) * TILE_ROWS + (lane >> 2)
        token = token_block * tokens + warp // row_warps * warp_tokens * 8 + 2 * (lane & 3)
        rows_left, tokens_left = np.int32(operands.rows - row), np.int32(operands.tokens - token)
        at = p.opaque(plane + token * operands.out_stride + row)
        for j in range(warp_tokens):
            for odd in range(2):
                for i in range(2 * warp_rows):
                    value = sums[(i >> 1) * warp_tokens + j][2 * (i & 1) + odd]
                    live = (8 * i < rows_left) & (8 * j + odd < tokens_left)
                    p.store_float(operands.out, at + 8 * i, value, live & (not adds))
                    p.add_to(operands.out, at + 8 * i, value, live & adds)
                at += (7 if odd else 1) * operands.out_stride

    return flush


def _kernel(kind: WeightType, tile: Tile) -> Kernel:
    copy_weights, copy_inputs = weight_copier(kind, tile), _input_copier(kind, tile)
    multiply, flush = stage_multiplier(kind, tile), _flusher(tile)
    depth, stage_bytes, results = tile.depth, tile.stage_bytes(kind), tile.warp_rows * tile.warp_tokens
    await_oldest = p.copy_waiter(tile.stages - 2)

    @kernel(tile.row_warps * tile.token_warps * 32, lockstep=True, variant=f"{kind} {tile.tokens}")
    def matmul(weights: Bytes, operands: Operands, span: int, share: int, plane_stride: int, stages: int) -> None:
        """A block takes `share` blocks of columns: one span, or all. `stages` is the tile's, or 2."""
        plane, ring = p.block_index()[2], shared_start()
        first = plane * share
        end, lead = min(first + share, operands.blocks), (stages - 1) * depth
        for ahead in range(stages - 1):
            if first + ahead * depth < end:
                copy_weights(ring + ahead * stage_bytes, weights, 0, operands, first + ahead * depth)
        p.follow_previous_kernel()
        for ahead in range(stages - 1):
            if first + ahead * depth < end:
                copy_inputs(ring + ahead * stage_bytes, operands, first + ahead * depth)
            p.commit_copies()

        block, full, empty = first, 0, stages - 1
        while block < end:
            sums, start = registers(results, ZEROS), block
            while block < min(start + span, end):
                if stages > 2:
                    await_oldest()
                else:
                    p.await_copies()
                p.sync_block()
                if block + lead < end:
                    copy_weights(ring + empty * stage_bytes, weights, 0, operands, block + lead)
                    copy_inputs(ring + empty * stage_bytes, operands, block + lead)
                p.commit_copies()
                multiply(sums, ring + full * stage_bytes)
                block, empty, full = block + depth, full, full + 1 if full + 1 < stages else 0
            flush(sums, operands, plane * plane_stride, start != first)

    return matmul


KERNELS = {(kind, tile): _kernel(kind, tile) for kind in PACKED_TYPES for tile in TILES[kind]}


def tile_for(kind: WeightType, tokens: int) -> Tile:
    narrow, medium, wide = TILES[kind]
    return narrow if tokens <= narrow.tokens else medium if tokens <= 2 * medium.tokens else wide


def kernels_for(kind: WeightType, most_tokens: int) -> list[Kernel]:
    return [KERNELS[kind, tile] for tile in TILES[kind] if tile.tokens <= tile_for(kind, most_tokens).tokens]


def multiply(packed: Packed, x: torch.Tensor, tokens: int, spans: Spans, out: torch.Tensor, out_stride: int) -> None:
    """Leaves the products in `spans.planes` planes of `tokens` rows."""
    tile = tile_for(packed.type, tokens)
    stage_bytes = tile.stage_bytes(packed.type)
    stages = tile.stages if tile.stages * stage_bytes <= device.shared_bytes_per_block() else 2
    KERNELS[packed.type, tile].launch(
        (-(-tokens // tile.tokens), -(-len(packed.data) // tile.tiles), spans.planes),
        shared_bytes=stages * stage_bytes,
        weights=packed.data,
        operands=Operands(packed.rows, packed.blocks, x, x.shape[1], tokens, out, out_stride),
        span=spans.blocks,
        share=spans.blocks if spans.planes > 1 else packed.blocks,
        plane_stride=tokens * out_stride,
        stages=stages,
    )
