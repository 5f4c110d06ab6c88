"""Applies the Hadamard rotation, and stores KV in a float or block type.

A lane has 8 channels, and a warp has a head, or one half of a head that is wider than that.
"""

from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels import kv_codec
from warmslot.kernels.cuda.attention.tiles import Keys, quad_sum
from warmslot.kernels.cuda.kv_quant.pool import BF16_ROWS, BLOCKS, GROUPS, Pages, Side
from warmslot.kernels.cuda.kv_quant.tail_table import Tail, tail_page
from warmslot.kernels.cuda.matmul.activations import LARGEST_F16, ONE, ZERO, Target, finite, finite_f16, put_4
from warmslot.kernels.cuda.rows import HEADS_PER_BLOCK, by_heads
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, kernel
from warmslot.kernels.cuda.runtime.step_inputs import PAGE, POSITION, ROW_FIELDS
from warmslot.kernels.paging import PAGE_TOKENS

WARP_CHANNELS = 256
_MIN_PEAK = np.float32(kv_codec.MIN_STEP)
_LOW_BYTE = np.float32(3 << 22)  # added to a small integer, leaves that in the lowest byte
_SIXTEEN, _BOTH_EIGHTS = np.float32(16), np.float32(0x88)


class Hadamard(NamedTuple):
    size: int
    gain: float

    @classmethod
    def of(cls, head_size: int) -> "Hadamard":
        return cls(size := kv_codec.hadamard_size(head_size), size**-0.5)


def grid_of(count: int, heads: int, head_size: int) -> tuple[int, ...]:
    return *by_heads(count, heads), -(-head_size // WARP_CHANNELS)


@device_function
def _place() -> Any:
    """Returns the lane's row, head and first channel."""
    row, block, half = p.block_index()
    return row, block * HEADS_PER_BLOCK + p.warp_index(), WARP_CHANNELS * half + 8 * (p.thread_index() & 31)


@device_function
def _load_head(values: Any, rows: Any, at: Any, live: Any) -> None:
    for first in range(0, 8, 4):
        four = p.load_4_floats(rows, at + first, live)
        for i in range(4):
            values[first + i] = four[i]


@device_function
def _rotate(values: Any, hadamard: Any) -> None:
    """Applies the Hadamard rotation with the sums of `kv_codec.hadamard`, in their order."""
    for bit in range(3):
        for i in range(8):
            if not i >> bit & 1:
                low, high = values[i], values[i + (1 << bit)]
                values[i], values[i + (1 << bit)] = low + high, low - high
    lanes = 1
    while 8 * lanes < hadamard.size:
        sign = p.choose(p.thread_index() & lanes, -ONE, ONE)
        for i in range(8):
            values[i] = p.fma(values[i], sign, p.shuffle_xor(values[i], lanes))
        lanes *= 2
    for i in range(8):
        values[i] = p.mul(values[i], hadamard.gain)


@device_function
def _store_floats(pool: Any, at: Any, values: Any, is_bf16: Any, live: Any) -> None:
    words = registers(4, np.uint32(0))
    for i in range(4):
        low, high = values[2 * i], values[2 * i + 1]
        words[i] = p.pack_bf16(low, high) if is_bf16 else finite_f16(low, high)
    p.store_8_shorts(pool, at, (words[0], words[1], words[2], words[3]), live)


@device_function
def _size(value: Any) -> Any:
    return p.maximum(value, -value)


@device_function
def _block_peak(values: Any) -> Any:
    """Returns the first value of the largest magnitude among those of four lanes."""
    peak = values[0]
    for i in range(1, 8):
        peak = p.choose(_size(values[i]) > _size(peak), values[i], peak)
    for bit in range(2):
        other, is_later = p.shuffle_xor(peak, 1 << bit), p.thread_index() >> bit & 1 == 1
        peak = p.choose((_size(other) > _size(peak)) | (_size(other) == _size(peak)) & is_later, other, peak)
    return peak


@device_function
def _four_bytes(levels: Any, first: Any) -> Any:
    a, b = p.float_bits(levels[first] + _LOW_BYTE), p.float_bits(levels[first + 1] + _LOW_BYTE)
    c, d = p.float_bits(levels[first + 2] + _LOW_BYTE), p.float_bits(levels[first + 3] + _LOW_BYTE)
    return p.pick_bytes(p.pick_bytes(a, b, 0x40), p.pick_bytes(c, d, 0x40), 0x5410)


@device_function
def _store_blocks(pages: Any, side: Any, head_at: Any, token: Any, channel: Any, values: Any) -> None:
    """Quantises a head to q8_0 or q4_0 and stores it. It overwrites `values`."""
    lane, reach, fit, squares = p.thread_index() & 31, np.float32(1 << side.bits - 1), ZERO, ZERO
    for i in range(8):
        values[i] = finite(values[i])
    peak = _block_peak(values)
    inverse = p.choose(_size(peak) > _MIN_PEAK, p.divide(-reach, peak), ZERO)
    for i in range(8):
        level = p.minimum(p.maximum(p.nearest(p.mul(values[i], inverse)), -reach), reach - ONE)
        fit, squares, values[i] = p.fma(values[i], level, fit), p.fma(level, level, squares), level
    scale, most = p.divide(quad_sum(fit), p.maximum(quad_sum(squares), ONE)), p.divide(LARGEST_F16, reach)
    scale = p.pack_f16(p.minimum(p.maximum(scale, -most), most), ZERO)  # so that every level is finite in f16
    block, live = token * (pages.head_size >> 5) + (channel >> 5), channel < pages.head_size
    p.store_short(pages.layer_kv, head_at + side.scales_at + block, scale, live & (lane & 3 == 0))
    if side.bits == 4:
        for i in range(8):
            values[i] = p.fma(p.shuffle_xor(values[i], 2), _SIXTEEN, values[i] + _BOTH_EIGHTS)
    at, words = head_at + 2 * side.bits * block + 4 * (lane & 3), (_four_bytes(values, 0), _four_bytes(values, 4))
    p.store_4_shorts(pages.layer_kv, at, words, live & (2 * (lane & 3) < side.bits))


@kernel(32 * HEADS_PER_BLOCK, lockstep=True)
def store_quantised(
    qkv: Floats,
    stride: int,
    heads: int,
    hadamard: Hadamard,
    rows: Ints,
    pages: Pages,
    keys: Side,
    values: Side,
    tail: Tail,
    exact: Keys,
) -> None:
    """Stores the keys and values that RoPE has left in `qkv`. Queries get the keys' Hadamard rotation in place."""
    p.follow_previous_kernel()
    row, head, channel = _place()
    live = channel < pages.head_size
    page, position = p.load_int(rows, row * ROW_FIELDS + PAGE), p.load_int(rows, row * ROW_FIELDS + POSITION)
    if head >= heads + 2 * pages.kv_heads or page < 0:
        return
    own, is_value = registers(8, ZERO), head >= heads + pages.kv_heads
    at = row * stride + head * pages.head_size + channel
    side, token = values if is_value else keys, position & PAGE_TOKENS - 1
    _load_head(own, qkv, at, live)
    if side.scheme >= BLOCKS:
        _rotate(own, hadamard)
    if head < heads:
        p.store_4_floats(qkv, at, (own[0], own[1], own[2], own[3]), live)
        p.store_4_floats(qkv, at + 4, (own[4], own[5], own[6], own[7]), live)
        return
    if tail.tokens:
        at = (
            tail_page(tail, row, position) * exact.page_stride
            + ((head - heads) * PAGE_TOKENS + token) * exact.head_size
        )
        _store_floats(exact.layer_kv, at + channel, own, tail.is_bf16, live)
    at = page * pages.page_stride + side.start + (head - heads - is_value * pages.kv_heads) * side.head_stride
    if side.scheme == BLOCKS:
        _store_blocks(pages, side, at, token, channel, own)
    elif side.scheme != GROUPS:
        _store_floats(pages.layer_kv, at + token * pages.head_size + channel, own, side.scheme == BF16_ROWS, live)


@kernel(32 * HEADS_PER_BLOCK, lockstep=True)
def undo_hadamard(attended: Floats, heads: int, head_size: int, hadamard: Hadamard, out: Target) -> None:
    """Rotates attention's results again, which undoes the Hadamard rotation of the values."""
    p.follow_previous_kernel()
    (row, head, channel), own = _place(), registers(8, ZERO)
    column, live = head * head_size + channel, (channel < head_size) & (head < heads)
    _load_head(own, attended, row * out.stride + column, live)
    _rotate(own, hadamard)
    put_4(out, row, column, (own[0], own[1], own[2], own[3]), live)
    put_4(out, row, column + 4, (own[4], own[5], own[6], own[7]), live)
