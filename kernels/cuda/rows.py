"""Kernels that treat each row on its own. A thread has four neighbouring values at a time."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda import primitives as p
from warmslot.kernels.cuda.activations import ONE, ZERO, Source, Target, fetch, finite_f16, products, put_4, times
from warmslot.kernels.cuda.attention_tiles import Keys
from warmslot.kernels.cuda.compiler import device_function, shared_start
from warmslot.kernels.cuda.kernel import Floats, Ints, Words, kernel
from warmslot.kernels.cuda.step_inputs import PAGE, POSITION, ROW_FIELDS
from warmslot.kernels.paging import PAGE_TOKENS

THREADS, NORM_THREADS, HEADS_PER_BLOCK = 256, 1024, 4
NORM_SHARED_BYTES = NORM_THREADS // 32 * 4

_MINUS_LOG2_E = np.float32(-math.log2(math.e))
_TURNS_PER_RADIAN, _TURN = np.float32(1 / math.tau), np.float32(math.tau)
_TURN_REST = np.float32(math.tau - float(_TURN))


def threads_for(width: int, most: int = THREADS) -> int:
    return min(-(-width // 128) * 32, most)


def _by_parts(count: int, width: int) -> tuple[tuple[int, int], int]:
    """The grid and the block in which `_place` finds its place."""
    return (count, -(-width // (4 * THREADS))), threads_for(width)


@device_function
def _place(width: Any) -> Any:
    """In a grid of rows and of parts of a row."""
    row, part, _ = p.block_index()
    column = (part * p.block_size() + p.thread_index()) * 4
    return row, column, column < width


@kernel(THREADS, lockstep=True)
def copy_rows(x: Source, width: int, out: Target, chosen: Ints, chooses: int) -> None:
    p.follow_previous_kernel()
    row, column, live = _place(width)
    put_4(out, row, column, fetch(x, p.load_int(chosen, row) if chooses else row, column, live), live)


def copy(count: int, x: Source, width: int, out: Target, chosen: torch.Tensor | None = None) -> None:
    copy_rows.launch(
        *_by_parts(count, width), x=x, width=width, out=out, chosen=chosen, chooses=int(chosen is not None)
    )


@device_function
def _silu(value: Any) -> Any:
    return p.mul(value, p.reciprocal(ONE + p.exp2(p.mul(value, _MINUS_LOG2_E))))


@kernel(THREADS, lockstep=True)
def gate(x: Source, width: int, out: Target) -> None:
    p.follow_previous_kernel()
    row, column, live = _place(width)
    (a, b, c, d), values = fetch(x, row, column, live), fetch(x, row, width + column, live)
    put_4(out, row, column, products((_silu(a), _silu(b), _silu(c), _silu(d)), values), live)


def open_gates(count: int, x: Source, width: int, out: Target) -> None:
    gate.launch(*_by_parts(count, width), x=x, width=width, out=out)


@device_function
def _add_squares(total: Any, four: Any) -> Any:
    for i in range(4):
        total = p.fma(four[i], four[i], total)
    return total


@device_function
def _warp_sum(value: Any) -> Any:
    for bit in range(5):
        value = value + p.shuffle_xor(value, 1 << bit)
    return value


@device_function
def _norm_factor(squares: Any, count: Any, eps: Any) -> Any:
    return p.inverse_root(p.fma(squares, p.reciprocal(np.float32(count)), eps))


@kernel(NORM_THREADS, lockstep=True)
def rms_norm(x: Source, width: int, stream: Floats, weight: Floats, eps: float, out: Target) -> None:
    """Also leaves the rows of `x`, with their residual added, in `stream`."""
    p.follow_previous_kernel()
    row, lane, totals = p.block_index()[0], p.thread_index() & 31, shared_start()
    squares, first = ZERO, 0
    while first < width:
        column = first + 4 * p.thread_index()
        four = fetch(x, row, column, column < width)
        p.store_4_floats(stream, row * x.stride + column, four, column < width)
        squares, first = _add_squares(squares, four), first + 4 * p.block_size()
    p.share_float(totals + 4 * p.warp_index(), _warp_sum(squares), lane == 0)
    p.sync_block()
    squares = _warp_sum(p.choose(lane * 32 < p.block_size(), p.shared_float(totals + 4 * lane), ZERO))
    factor, first = _norm_factor(squares, width, eps), 0
    while first < width:
        column = first + 4 * p.thread_index()
        live, first = column < width, first + 4 * p.block_size()
        four, weights = p.load_4_floats(stream, row * x.stride + column, live), p.load_4_floats(weight, column, live)
        put_4(out, row, column, products(times(four, factor), weights), live)


def normalise(
    count: int, x: Source, width: int, stream: torch.Tensor, weight: torch.Tensor, eps: float, out: Target
) -> None:
    threads = threads_for(width, NORM_THREADS)  # it orders the sum, so it may not follow the batch
    rms_norm.launch(
        (count,), threads, NORM_SHARED_BYTES, x=x, width=width, stream=stream, weight=weight, eps=eps, out=out
    )


@kernel(THREADS, lockstep=True)
def rope_angles(rows: Ints, frequencies: Floats, pairs: int, gain: float, out: Floats, stride: int) -> None:
    p.follow_previous_kernel()
    row, pair = p.block_index()[0], p.thread_index()
    position, live = np.float32(p.load_int(rows, row * ROW_FIELDS + POSITION)), pair < pairs
    angle = p.mul(position, p.load_float(frequencies, pair, live))
    turns = p.nearest(p.mul(angle, _TURNS_PER_RADIAN))
    angle = p.fma(-turns, _TURN_REST, p.fma(-turns, _TURN, angle))
    p.store_float(out, row * stride + pair, p.mul(p.small_cos(angle), gain), live)
    p.store_float(out, row * stride + pairs + pair, p.mul(p.small_sin(angle), gain), live)


def find_angles(
    count: int, rows: torch.Tensor, frequencies: torch.Tensor, pairs: int, gain: float, out: torch.Tensor
) -> None:
    arguments: dict[str, Any] = {"rows": rows, "frequencies": frequencies, "pairs": pairs, "gain": gain}
    rope_angles.launch((count,), threads_for(4 * pairs), out=out, stride=out.shape[1], **arguments)


class HeadNorms(NamedTuple):
    query: Floats
    has_query: int
    key: Floats
    has_key: int
    eps: float

    @classmethod
    def of(cls, query: torch.Tensor | None, key: torch.Tensor | None, eps: float) -> "HeadNorms":
        return cls(query, int(query is not None), key, int(key is not None), eps)


@device_function
def _normed(low: Any, high: Any, weight: Any, pairs: Any, pair: Any, eps: Any) -> Any:
    factor = _norm_factor(_warp_sum(_add_squares(_add_squares(ZERO, low), high)), 2 * pairs, eps)
    return (
        products(times(low, factor), p.load_4_floats(weight, pair, pair < pairs)),
        products(times(high, factor), p.load_4_floats(weight, pairs + pair, pair < pairs)),
    )


@device_function
def _turned(own: Any, other: Any, cos: Any, sin: Any) -> Any:
    a, b, c, d = products(other, sin)
    return p.fma(own[0], cos[0], a), p.fma(own[1], cos[1], b), p.fma(own[2], cos[2], c), p.fma(own[3], cos[3], d)


@device_function
def _store_halves(pool: Any, at: Any, four: Any, live: Any) -> None:
    p.store_2_words(pool, at >> 1, (finite_f16(four[0], four[1]), finite_f16(four[2], four[3])), live)


@kernel(32 * HEADS_PER_BLOCK, lockstep=True)
def rope_store(
    x: Source,
    qkv: Floats,
    angles: Floats,
    angles_stride: int,
    heads: int,
    kv_heads: int,
    pairs: int,
    norms: HeadNorms,
    rows: Ints,
    layer_kv: Words,
    page_stride: int,
) -> None:
    """A warp has one head of one row. A row whose page is negative only pads the batch."""
    p.follow_previous_kernel()
    row, part, _ = p.block_index()
    head, pair = part * HEADS_PER_BLOCK + p.warp_index(), 4 * (p.thread_index() & 31)
    if head >= heads + 2 * kv_heads:
        return
    column, live, is_query, is_value = head * 2 * pairs + pair, pair < pairs, head < heads, head >= heads + kv_heads
    page, position = p.load_int(rows, row * ROW_FIELDS + PAGE), p.load_int(rows, row * ROW_FIELDS + POSITION)
    cos = p.load_4_floats(angles, row * angles_stride + pair, live)
    sin = p.load_4_floats(angles, row * angles_stride + pairs + pair, live)
    low, high = fetch(x, row, column, live), fetch(x, row, column + pairs, live)
    if not is_value:
        if norms.has_query if is_query else norms.has_key:
            low, high = _normed(low, high, norms.query if is_query else norms.key, pairs, pair, norms.eps)
        low, high = _turned(low, high, cos, times(sin, -ONE)), _turned(high, low, cos, sin)
    if is_query:
        p.store_4_floats(qkv, row * x.stride + column, low, live)
        p.store_4_floats(qkv, row * x.stride + column + pairs, high, live)
    elif page >= 0:
        at = page * page_stride + ((head - heads) * PAGE_TOKENS + position % PAGE_TOKENS) * 2 * pairs + pair
        _store_halves(layer_kv, at, low, live)
        _store_halves(layer_kv, at + pairs, high, live)


def rotate_and_store(
    count: int,
    x: Source,
    qkv: torch.Tensor,
    angles: torch.Tensor,
    heads: int,
    norms: HeadNorms,
    rows: torch.Tensor,
    keys: Keys,
) -> None:
    rope_store.launch(
        (count, -(-(heads + 2 * keys.kv_heads) // HEADS_PER_BLOCK)),
        x=x,
        qkv=qkv,
        angles=angles,
        angles_stride=angles.shape[1],
        heads=heads,
        kv_heads=keys.kv_heads,
        pairs=keys.head_size // 2,
        norms=norms,
        rows=rows,
        layer_kv=keys.layer_kv,
        page_stride=keys.page_stride,
    )
