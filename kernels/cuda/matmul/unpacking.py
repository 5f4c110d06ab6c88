"""Kernels that read packed weights back as rows: the embedding, and whole matrices for torch to multiply."""

from typing import Any

from warmslot.kernels.cuda.matmul.activations import times, unpack_bf16
from warmslot.kernels.cuda.matmul.fragments import READ_FRAGMENT, copy_codebook, stage_bytes, stage_copier
from warmslot.kernels.cuda.matmul.gemm import factor_of
from warmslot.kernels.cuda.matmul.packing import Packed
from warmslot.kernels.cuda.matmul.records import NO_BITS, OVERREAD_BYTES
from warmslot.kernels.cuda.matmul.slabs import PACKED_TYPES, SLABS, TILE_ROWS
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Bytes, Floats, Ints, Kernel, Shorts, Words, kernel
from warmslot.kernels.cuda.runtime.step_inputs import INSERTED, ROW_FIELDS, TOKEN
from warmslot.kernels.layouts import BLOCK, WeightType

WARP_BLOCKS = 8


def _kernels(kind: WeightType) -> tuple[Kernel, Kernel]:
    slab, copy_stage, read_fragment = SLABS[kind], stage_copier(kind, WARP_BLOCKS), READ_FRAGMENT[kind]
    codebook_bytes, fragment_blocks, lane_words = slab.codebook_bytes, slab.fragment_blocks, slab.lane_words
    room = codebook_bytes + stage_bytes(kind, WARP_BLOCKS) + OVERREAD_BYTES
    widen = unpack_bf16 if kind == "bf16" else p.unpack_f16

    @device_function
    def load_stage(weights: Any, codebook: Any, tile: Any, blocks: Any, first: Any) -> Any:
        """Returns the address of the codebook, which the stage follows."""
        shared = shared_start()
        copy_codebook(shared, codebook, codebook_bytes)
        copy_stage(shared + codebook_bytes, weights, tile, blocks, first, True)
        p.commit_copies()
        p.await_copies()
        p.sync_block()
        return shared

    @kernel(32, lockstep=True, variant=kind, shared_bytes=room)
    def embed(
        weights: Bytes,
        codebook: Words,
        factors: Floats,
        has_factors: int,
        blocks: int,
        rows: Ints,
        drawn: Ints,
        stand_in: int,
        out: Floats,
        stride: int,
    ) -> None:
        p.follow_previous_kernel()
        (row, part, _), lane = p.block_index(), p.thread_index()
        token, first = p.load_int(rows, row * ROW_FIELDS + TOKEN), part * WARP_BLOCKS
        if token == INSERTED:
            token = stand_in
        if token == INSERTED:
            return
        if token < 0:
            token = p.load_int(drawn, ~token)
        shared, words = load_stage(weights, codebook, token >> 4, blocks, first), registers(lane_words, NO_BITS)
        factor, index = factor_of(factors, has_factors, token, True), 0
        while index * fragment_blocks < min(WARP_BLOCKS, blocks - first):
            read_fragment(words, shared + codebook_bytes, first, index, shared)
            at = row * stride + (first + index * fragment_blocks) * BLOCK + (lane & 3) * lane_words
            for i in range(0, lane_words, 4):
                left, right = (words[i + 1], words[i + 3]) if token & 8 else (words[i], words[i + 2])
                p.store_4_floats(out, at + i, times(widen(left) + widen(right), factor), lane >> 2 == token & 7)
            index += 1

    @kernel(32, lockstep=True, variant=kind, shared_bytes=room)
    def unpack(weights: Bytes, codebook: Words, blocks: int, out: Shorts) -> None:
        """Unpacks tiles into rows of bf16 if that is their type, and otherwise of f16. It leaves out any factors."""
        p.follow_previous_kernel()
        (part, tile, _), lane = p.block_index(), p.thread_index()
        first, stride, index = part * WARP_BLOCKS, blocks * BLOCK, 0
        shared, words = load_stage(weights, codebook, tile, blocks, first), registers(lane_words, NO_BITS)
        while index * fragment_blocks < min(WARP_BLOCKS, blocks - first):
            read_fragment(words, shared + codebook_bytes, first, index, shared)
            column = (first + index * fragment_blocks) * BLOCK + (lane & 3) * lane_words
            for i in range(0, lane_words, 8):
                for h in range(2):
                    eight = words[i + h], words[i + h + 2], words[i + h + 4], words[i + h + 6]
                    p.store_8_shorts(out, (tile * TILE_ROWS + 8 * h + (lane >> 2)) * stride + column + i, eight, True)
            index += 1

    return embed, unpack


_KERNELS = {kind: _kernels(kind) for kind in PACKED_TYPES}
EMBED, UNPACK = ({kind: pair[index] for kind, pair in _KERNELS.items()} for index in range(2))


def warps_for(packed: Packed) -> int:
    """Returns how many warps, each a block of its own, share a tile."""
    return -(-packed.blocks // WARP_BLOCKS)
