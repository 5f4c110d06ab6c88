"""Implements --fast-prefill, which gives large prefill steps to torch's matmul and attention."""

import torch

from warmslot.kernels.cuda.attention.pool import Pool
from warmslot.kernels.cuda.matmul.activations import BF16, F16, F32, INPUT_SCALE, Target, saturated_f16
from warmslot.kernels.cuda.matmul.packing import Packed, input_form
from warmslot.kernels.cuda.matmul.slabs import TILE_ROWS
from warmslot.kernels.cuda.matmul.unpacking import UNPACK, warps_for
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime.step_inputs import ChunkPlace
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.kv_spec import KvHeads
from warmslot.kernels.layouts import BLOCK
from warmslot.kernels.paging import PAGE_TOKENS, pages_for

LEAST_ROWS = 256
"""The fewest rows for which torch's matmul saves more time than unpacking the weights costs."""

MAX_HEAD_SIZE = 256  # the most that torch's flash attention takes

UNPACKED_BYTES = 256 << 20
"""A larger matrix is unpacked and multiplied in slices."""

_MOST_TILES = (1 << 16) - 1  # the most blocks that a grid has along y
_DTYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}


def _tile_elements(packed: Packed) -> int:
    return TILE_ROWS * packed.blocks * BLOCK


def _slice_tiles(packed: Packed) -> int:
    return min(max(UNPACKED_BYTES // (2 * _tile_elements(packed)), 1), len(packed.data), _MOST_TILES)


def unpacked_elements(packed: Packed) -> int:
    return _slice_tiles(packed) * _tile_elements(packed)


def gathered_elements(kv: KvHeads, limits: EngineLimits) -> int:
    return pages_for(limits.context_tokens) * PAGE_TOKENS * 2 * kv.kv_heads * kv.head_size


def multiply(packed: Packed, x: torch.Tensor, out: torch.Tensor, scratch: torch.Tensor) -> None:
    """Writes x @ weights.T to `out`. `x` holds 16-bit rows, and `out` as many rows of float32."""
    dtype, columns, step = _DTYPES[input_form(packed.type)], packed.blocks * BLOCK, _slice_tiles(packed)
    for tile in range(0, len(packed.data), step):
        tiles = packed.data[tile : tile + step]
        grid = warps_for(packed), len(tiles)
        UNPACK[packed.type].launch(grid, weights=tiles, codebook=packed.codebook, blocks=packed.blocks, out=scratch)
        first, end = tile * TILE_ROWS, min((tile + step) * TILE_ROWS, packed.rows)
        weights = scratch[: (end - first) * columns].view(dtype).view(-1, columns)
        device.multiply(x.view(dtype), weights.T, out[:, first:end])
    if packed.factors is not None:
        out[:, : packed.rows] *= packed.factors


def attend(
    chunk: ChunkPlace,
    work: torch.Tensor,
    qkv: torch.Tensor,
    heads: int,
    pool: Pool,
    layer: int,
    out: Target,
    scratch: torch.Tensor,
) -> None:
    """Computes one chunk's attention with torch's flash attention, on a contiguous copy of its pages."""
    rows, end = slice(chunk.row, chunk.row + chunk.length), chunk.position + chunk.length
    width = heads * pool.kv.heads(layer).head_size
    keys, values = pool.gather(layer, work[chunk.table :][: pages_for(end)], scratch)[:, None, :, :end]
    queries = saturated_f16(qkv[rows, :width]).unflatten(1, (heads, -1)).transpose(0, 1)[None]
    mixed = device.attend_causally(queries, keys, values)[0].transpose(0, 1)
    target = out.data.view(_DTYPES[out.form])[rows, :width].unflatten(1, (heads, -1))
    torch.mul(mixed, 1.0 if out.form == F32 else float(INPUT_SCALE), out=target)
