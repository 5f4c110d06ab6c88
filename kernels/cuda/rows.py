"""Kernels that treat each row on its own. A thread handles four neighbouring values at a time."""

import math
from typing import Any

import numpy as np

from warmslot.kernels.cuda.matmul.activations import (
    ONE,
    ZERO,
    Source,
    Target,
    add_products,
    fetch,
    products,
    put_4,
    times,
)
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, shared_start
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, Words, kernel
from warmslot.kernels.ops import ERFC_RATE, ERFC_TERMS

THREADS, NORM_THREADS, HEADS_PER_BLOCK = 256, 1024, 4

_MINUS_LOG2_E = np.float32(-math.log2(math.e))
_GELU_LINEAR, _GELU_CUBIC = (np.float32(factor * math.sqrt(8 / math.pi)) for factor in (1, 0.044715))
_ERFC_RATE, _MINUS_HALF_LOG2_E = np.float32(ERFC_RATE / math.sqrt(2)), _MINUS_LOG2_E / 2
_ERFC_TERMS = tuple(np.float32(-term / 2) for term in ERFC_TERMS)
_TWO, _SERIES_BOUND, _MINUS_THIRD, _TWO_FIFTEENTHS = map(np.float32, (2, 1 / 8, -1 / 3, 2 / 15))


def threads_for(width: int, most: int = THREADS) -> int:
    return min(-(-width // 128) * 32, most)


def by_parts(count: int, width: int) -> tuple[tuple[int, int], int]:
    """Returns the grid and the block size in which each thread has four values of a row."""
    return (count, -(-width // (4 * THREADS))), threads_for(width)


def by_heads(count: int, heads: int) -> tuple[int, int]:
    """Returns the grid in which each warp has one head of one row."""
    return count, -(-heads // HEADS_PER_BLOCK)


@device_function
def place(width: Any) -> Any:
    """Returns the thread's row and first column in a grid from `by_parts`, and whether that column exists."""
    row, part, _ = p.block_index()
    column = (part * p.block_size() + p.thread_index()) * 4
    return row, column, column < width


@kernel(THREADS, lockstep=True)
def copy_rows(x: Source, width: int, out: Target, chosen: Ints, chooses: int) -> None:
    p.follow_previous_kernel()
    row, column, live = place(width)
    put_4(out, row, column, fetch(x, p.load_int(chosen, row) if chooses else row, column, live), live)


@device_function
def sigmoid(value: Any) -> Any:
    return p.reciprocal(ONE + p.exp2(p.mul(value, _MINUS_LOG2_E)))


@device_function
def sigmoids(four: Any) -> Any:
    return sigmoid(four[0]), sigmoid(four[1]), sigmoid(four[2]), sigmoid(four[3])


@device_function
def silu(four: Any) -> Any:
    return products(four, sigmoids(four))


@device_function
def gelu(value: Any) -> Any:
    """Uses 1 + tanh(y) = 2 sigmoid(2 y), which stays finite even if the cube overflows."""
    return p.mul(value, sigmoid(p.mul(value, p.fma(p.mul(value, _GELU_CUBIC), value, _GELU_LINEAR))))


@kernel(THREADS, lockstep=True)
def act_and_mul(x: Source, ups: Source, up_start: int, width: int, is_gelu: int, out: Target) -> None:
    p.follow_previous_kernel()
    row, column, live = place(width)
    (a, b, c, d), up = fetch(x, row, column, live), fetch(ups, row, up_start + column, live)
    activated = (gelu(a), gelu(b), gelu(c), gelu(d)) if is_gelu else silu((a, b, c, d))
    put_4(out, row, column, products(activated, up), live)


@device_function
def _exact_gelu(value: Any) -> Any:
    """Uses gelu(x) = max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2."""
    size = p.maximum(value, -value)
    t, series = p.reciprocal(p.fma(size, _ERFC_RATE, ONE)), ZERO
    for term in _ERFC_TERMS:
        series = p.fma(series, t, term)
    decay = p.exp2(p.mul(p.mul(size, size), _MINUS_HALF_LOG2_E))
    return p.fma(p.mul(p.mul(series, t), size), decay, p.maximum(value, ZERO))


@device_function
def relu2(value: Any) -> Any:
    return p.choose(value < ZERO, ZERO, p.mul(value, value))


@kernel(THREADS, lockstep=True)
def activate(x: Source, width: int, is_gelu: int, is_silu: int, out: Target) -> None:
    p.follow_previous_kernel()
    row, column, live = place(width)
    a, b, c, d = four = fetch(x, row, column, live)
    if is_gelu:
        four = _exact_gelu(a), _exact_gelu(b), _exact_gelu(c), _exact_gelu(d)
    else:
        four = silu(four) if is_silu else (relu2(a), relu2(b), relu2(c), relu2(d))
    put_4(out, row, column, four, live)


@kernel(THREADS, lockstep=True)
def pick_columns(
    x: Floats, x_stride: int, sources: Words, targets: Words, count: int, out: Floats, stride: int
) -> None:
    """A thread copies one value."""
    p.follow_previous_kernel()
    row, part, _ = p.block_index()
    index = part * p.block_size() + p.thread_index()
    live = index < count
    value = p.load_float(x, row * x_stride + np.int64(p.load_word(sources, index, live)), live)
    p.store_float(out, row * stride + np.int64(p.load_word(targets, index, live)), value, live)


@kernel(THREADS, lockstep=True)
def look_up(table: Floats, coordinates: Ints, width: int, out: Target) -> None:
    p.follow_previous_kernel()
    row, column, live = place(width)
    put_4(out, row, column, p.load_4_floats(table, p.load_int(coordinates, 3 * row) * width + column, live), live)


@device_function
def tanh(value: Any) -> Any:
    """Takes a series near zero, where 2 sigmoid(2 x) - 1 would cancel."""
    square = p.mul(value, value)
    series = p.mul(value, p.fma(square, p.fma(square, _TWO_FIFTEENTHS, _MINUS_THIRD), ONE))
    return p.choose(p.maximum(value, -value) < _SERIES_BOUND, series, p.fma(sigmoid(p.mul(value, _TWO)), _TWO, -ONE))


@device_function
def tanhs(four: Any) -> Any:
    return tanh(four[0]), tanh(four[1]), tanh(four[2]), tanh(four[3])


@kernel(THREADS, lockstep=True)
def soft_cap(x: Source, width: int, cap: float, out: Target) -> None:
    p.follow_previous_kernel()
    row, column, live = place(width)
    put_4(out, row, column, times(tanhs(times(fetch(x, row, column, live), p.divide(ONE, cap))), cap), live)


@device_function
def add_squares(total: Any, four: Any) -> Any:
    for i in range(4):
        total = p.fma(four[i], four[i], total)
    return total


@device_function
def warp_sum(value: Any) -> Any:
    for bit in range(5):
        value = value + p.shuffle_xor(value, 1 << bit)
    return value


@device_function
def norm_factor(squares: Any, count: Any, eps: Any) -> Any:
    return p.inverse_root(p.fma(squares, p.reciprocal(np.float32(count)), eps))


@device_function
def block_sum(value: Any, totals: Any) -> Any:
    """`totals` is shared memory with a float for each warp."""
    lane = p.thread_index() & 31
    p.share_float(totals + 4 * p.warp_index(), warp_sum(value), lane == 0)
    p.sync_block()
    return warp_sum(p.choose(lane * 32 < p.block_size(), p.shared_float(totals + 4 * lane), ZERO))


@kernel(NORM_THREADS, lockstep=True, shared_bytes=2 * 4 * 32)
def layer_norm(x: Source, width: int, stream: Floats, weight: Floats, bias: Floats, eps: float, out: Target) -> None:
    """A block normalises a row of `x`, which it first stores in `stream` as `rms_norm` does."""
    p.follow_previous_kernel()
    row, own, step, shared = p.block_index()[0], 4 * p.thread_index(), 4 * p.block_size(), shared_start()
    total, squares, first = ZERO, ZERO, 0
    while first < width:
        four = fetch(x, row, first + own, first + own < width)
        p.store_4_floats(stream, row * x.stride + first + own, four, first + own < width)
        total, first = total + (four[0] + four[1]) + (four[2] + four[3]), first + step
    mean, first = p.divide(block_sum(total, shared), np.float32(width)), 0
    while first < width:
        a, b, c, d = p.load_4_floats(stream, row * x.stride + first + own, first + own < width)
        squares = p.choose(first + own < width, add_squares(squares, (a - mean, b - mean, c - mean, d - mean)), squares)
        first += step
    factor, first = norm_factor(block_sum(squares, shared + 4 * 32), width, eps), 0
    while first < width:
        column = first + own
        live, first = column < width, first + step
        a, b, c, d = p.load_4_floats(stream, row * x.stride + column, live)
        normed, weights = times((a - mean, b - mean, c - mean, d - mean), factor), p.load_4_floats(weight, column, live)
        put_4(out, row, column, add_products(p.load_4_floats(bias, column, live), normed, weights), live)


@kernel(NORM_THREADS, lockstep=True, shared_bytes=NORM_THREADS // 32 * 4)
def rms_norm(x: Source, width: int, stream: Floats, weight: Floats, is_wide: int, eps: float, out: Target) -> None:
    """A block normalises `width` columns of `x`, and also stores them, with their residual added, in `stream`."""
    p.follow_previous_kernel()
    row, squares, first, start = p.block_index()[0], ZERO, 0, p.block_index()[1] * width
    while first < width:
        column = first + 4 * p.thread_index()
        four = fetch(x, row, start + column, column < width)
        p.store_4_floats(stream, row * x.stride + start + column, four, column < width)
        squares, first = add_squares(squares, four), first + 4 * p.block_size()
    factor, first = norm_factor(block_sum(squares, shared_start()), width, eps), 0
    while first < width:
        column = first + 4 * p.thread_index()
        live, first = column < width, first + 4 * p.block_size()
        four = p.load_4_floats(stream, row * x.stride + start + column, live)
        weights = p.load_4_floats(weight, start * is_wide + column, live)
        put_4(out, row, start + column, products(times(four, factor), weights), live)
