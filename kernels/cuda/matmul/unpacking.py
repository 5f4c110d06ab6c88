"""Kernels that read packed weights back as rows: the embedding, and whole matrices for torch to multiply."""

from typing import Any

from warmslot.kernels.cuda.matmul.activations import unpack_bf16
from warmslot.kernels.cuda.matmul.fragments import READ_FRAGMENT, copy_fragments, shared_tile_bytes
from warmslot.kernels.cuda.matmul.gemm import factor_of
from warmslot.kernels.cuda.matmul.packing import FRAGMENT_BYTES, PACKED_TYPES, TILE_ROWS, Packed
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, shared_start
from warmslot.kernels.cuda.runtime.kernel import Bytes, Floats, Ints, Kernel, Words, kernel
from warmslot.kernels.cuda.runtime.step_inputs import INSERTED, ROW_FIELDS, TOKEN
from warmslot.kernels.layouts import BLOCK, WeightType

WARP_BLOCKS = 4


def _kernels(kind: WeightType) -> tuple[Kernel, Kernel]:
    fragment_bytes, read_fragment = FRAGMENT_BYTES[kind], READ_FRAGMENT[kind]
    room = shared_tile_bytes(kind, WARP_BLOCKS)
    widen = unpack_bf16 if kind == "bf16" else p.unpack_f16

    @device_function
    def load_tile(weights: Any, blocks: Any, tile: Any, first: Any, lane: Any) -> Any:
        fragments, count = shared_start(), min(WARP_BLOCKS, blocks - first) * fragment_bytes
        copy_fragments(fragments, weights, (tile * blocks + first) * fragment_bytes, count, room, lane)
        p.commit_copies()
        p.await_copies()
        p.sync_block()
        return fragments

    @kernel(32, lockstep=True, variant=kind, shared_bytes=room)
    def embed(
        weights: Bytes,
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
        fragments = load_tile(weights, blocks, token >> 4, first, lane)
        factor = factor_of(factors, has_factors, token, True)
        for block in range(WARP_BLOCKS):
            left, right = read_fragment(fragments + block * fragment_bytes, lane)
            words = (left[1], left[3], right[1], right[3]) if token & 8 else (left[0], left[2], right[0], right[2])
            at = row * stride + (first + block) * BLOCK + 2 * (lane & 3)
            for i in range(4):
                (a, b), live = widen(words[i]), (lane >> 2 == token & 7) & (first + block < blocks)
                p.store_2_floats(out, at + 8 * i, (p.mul(a, factor), p.mul(b, factor)), live)

    @kernel(32, lockstep=True, variant=kind, shared_bytes=room)
    def unpack(weights: Bytes, blocks: int, out: Words) -> None:
        """Unpacks tiles into rows of bf16 if that is their type, and otherwise of f16. It leaves out any factors."""
        p.follow_previous_kernel()
        (part, tile, _), lane = p.block_index(), p.thread_index()
        first, stride = part * WARP_BLOCKS, blocks * (BLOCK // 2)
        fragments = load_tile(weights, blocks, tile, first, lane)
        for block in range(WARP_BLOCKS):
            left, right = read_fragment(fragments + block * fragment_bytes, lane)
            words, at = left + right, (tile * TILE_ROWS + (lane >> 2)) * stride + (first + block) * (BLOCK // 2)
            for i in range(8):
                own = at + (i & 1) * 8 * stride + (i >> 1) * 4 + (lane & 3)
                p.store_word(out, own, words[i], first + block < blocks)

    return embed, unpack


_KERNELS = {kind: _kernels(kind) for kind in PACKED_TYPES}
EMBED, UNPACK = ({kind: pair[index] for kind, pair in _KERNELS.items()} for index in range(2))


def warps_for(packed: Packed) -> int:
    """Returns how many warps, each a block of its own, share a tile."""
    return -(-packed.blocks // WARP_BLOCKS)
