"""RoPE kernels: one computes each row's angles, and one rotates the heads and stores K and V in their page."""

import math
from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels.cuda.attention.tiles import LATENT_CLASS, Keys
from warmslot.kernels.cuda.matmul.activations import (
    ONE,
    ZERO,
    ZEROS,
    Source,
    add_products,
    fetch,
    finite_f16,
    products,
    times,
)
from warmslot.kernels.cuda.rows import HEADS_PER_BLOCK, THREADS, add_squares, norm_factor, warp_sum
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, kernel
from warmslot.kernels.cuda.runtime.step_inputs import PAGE, POSITION, ROW_FIELDS
from warmslot.kernels.paging import PAGE_TOKENS

_TURNS_PER_RADIAN, _TURN = np.float32(1 / math.tau), np.float32(math.tau)
_TURN_REST = np.float32(math.tau - float(_TURN))
_PART_PAIRS = 128  # a warp takes a head in parts of four pairs of channels for each lane
_PARTS = -(-LATENT_CLASS.size // 2 // _PART_PAIRS)


class Positions(NamedTuple):
    """The rows' positions. Each frequency takes the element of a row that its axis names, or else the first."""

    rows: Ints
    stride: int
    axes: Floats = None
    has_axes: int = 0


@kernel(THREADS, lockstep=True)
def rope_angles(positions: Positions, frequencies: Floats, pairs: int, gain: float, out: Floats, stride: int) -> None:
    p.follow_previous_kernel()
    row, pair = p.block_index()[0], p.thread_index()
    live = pair < pairs
    axis = np.int64(p.load_float(positions.axes, pair, live & (positions.has_axes != 0)))
    position = np.float32(p.load_word(positions.rows, row * positions.stride + axis, live))
    angle = p.mul(position, p.load_float(frequencies, pair, live))
    turns = p.nearest(p.mul(angle, _TURNS_PER_RADIAN))
    angle = p.fma(-turns, _TURN_REST, p.fma(-turns, _TURN, angle))
    p.store_float(out, row * stride + pair, p.mul(p.small_cos(angle), gain), live)
    p.store_float(out, row * stride + pairs + pair, p.mul(p.small_sin(angle), gain), live)


class HeadNorms(NamedTuple):
    query: Floats
    has_query: int
    key: Floats
    has_key: int
    has_value: int  # that norm has no weight
    eps: float


class QueryScales(NamedTuple):
    table: Floats  # a scale for each period of positions
    period: int  # 0: there is no table


@device_function
def _channels(part: Any, pairs: Any, rotated: Any) -> Any:
    """Returns the first of the lane's four pairs in this part of a head, and the two channels of that pair."""
    pair = _PART_PAIRS * part + 4 * (p.thread_index() & 31)
    return pair, (pair + (pair >= rotated) * rotated, pair + pairs - (pair < rotated) * (pairs - rotated))


@device_function
def _cos_and_sin(angles: Any, at: Any, rotated: Any, turns: Any) -> Any:
    (a, b, c, d), sin = p.load_4_floats(angles, at, turns), p.load_4_floats(angles, at + rotated, turns)
    return (p.choose(turns, a, ONE), p.choose(turns, b, ONE), p.choose(turns, c, ONE), p.choose(turns, d, ONE)), sin


@device_function
def _store_f16(pool: Any, at: Any, four: Any, live: Any) -> None:
    p.store_4_shorts(pool, at, (finite_f16(four[0], four[1]), finite_f16(four[2], four[3])), live)


@kernel(32 * HEADS_PER_BLOCK, lockstep=True)
def rope_store(
    x: Source,
    qkv: Floats,
    angles: Floats,
    key_angles: Floats,
    angles_stride: int,
    heads: int,
    sides: int,
    rotated: int,
    norms: HeadNorms,
    scales: QueryScales,
    rows: Ints,
    keys: Keys,
) -> None:
    """A warp has one head of one row. A row whose page is negative only pads the batch.

    With a `page_stride` of 0, keys and values are left in `qkv` like the queries. With no KV heads, a row has only
    queries. The first `rotated` pairs of channels are rotated, and the rest are paired up too, with an angle of zero.
    `sides` is 1 for a layer without values.
    """
    p.follow_previous_kernel()
    (row, block, _), (layer_kv, page_stride, kv_heads, head_size, _) = p.block_index(), keys
    pairs, head = head_size >> 1, block * HEADS_PER_BLOCK + p.warp_index()
    if head >= heads + sides * kv_heads:
        return
    is_query, is_value, column = head < heads, head >= heads + kv_heads, head * head_size
    page, position = p.load_int(rows, row * ROW_FIELDS + PAGE), p.load_int(rows, row * ROW_FIELDS + POSITION)
    loaded, squares = registers(_PARTS, (ZEROS, ZEROS, ZEROS, ZEROS)), ZERO
    for part in range(_PARTS):
        if _PART_PAIRS * part < pairs:
            pair, channels = _channels(part, pairs, rotated)
            cos, sin = _cos_and_sin(
                angles if is_query else key_angles, row * angles_stride + pair, rotated, pair < rotated
            )
            low = fetch(x, row, column + channels[0], pair < pairs)
            high = fetch(x, row, column + channels[1], pair < pairs)
            loaded[part], squares = (low, high, cos, sin), add_squares(add_squares(squares, low), high)
    factor = norm_factor(warp_sum(squares), head_size, norms.eps)
    for part in range(_PARTS):
        if _PART_PAIRS * part < pairs:
            (pair, channels), (low, high, cos, sin) = _channels(part, pairs, rotated), loaded[part]
            live, weight = pair < pairs, norms.query if is_query else norms.key
            if is_value and norms.has_value:
                low, high = times(low, factor), times(high, factor)
            if not is_value:
                if norms.has_query if is_query else norms.has_key:
                    low = products(times(low, factor), p.load_4_floats(weight, channels[0], live))
                    high = products(times(high, factor), p.load_4_floats(weight, channels[1], live))
                turned = add_products(products(high, times(sin, -ONE)), low, cos)
                low, high = turned, add_products(products(low, sin), high, cos)
            if is_query and scales.period:
                scale = p.load_float(scales.table, p.quotient(position, scales.period), live)
                low, high = times(low, scale), times(high, scale)
            if is_query or not page_stride:
                p.store_4_floats(qkv, row * x.stride + column + channels[0], low, live)
                p.store_4_floats(qkv, row * x.stride + column + channels[1], high, live)
            elif page >= 0:
                at = page * page_stride + ((head - heads) * PAGE_TOKENS + position % PAGE_TOKENS) * head_size
                _store_f16(layer_kv, at + channels[0], low, live)
                _store_f16(layer_kv, at + channels[1], high, live)
