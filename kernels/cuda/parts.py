"""Kernels that gate, compare and mix the equal parts of a row, such as heads and residual streams."""

import math
from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels.cuda.matmul.activations import (
    LOG2_E,
    ONE,
    ZERO,
    ZEROS,
    Source,
    Target,
    add_products,
    add_times,
    fetch,
    fetch_one,
    products,
    put_4,
    times,
)
from warmslot.kernels.cuda.rows import (
    HEADS_PER_BLOCK,
    NORM_THREADS,
    THREADS,
    add_squares,
    block_sum,
    norm_factor,
    place,
    sigmoids,
    tanhs,
    warp_sum,
)
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, shared_start
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, kernel
from warmslot.kernels.cuda.runtime.step_inputs import POSITION, ROW_FIELDS

MOST_PARTS = 64
"""The most that `attend_to_parts` mixes."""

_EPS, _LN_2, _SUM_BYTES = np.float32(1e-6), np.float32(math.log(2)), 4 * 32


@device_function
def add_dot(total: Any, a: Any, b: Any) -> Any:
    for i in range(4):
        total = p.fma(a[i], b[i], total)
    return total


class Gates(NamedTuple):
    """How `ops.SigmoidGate` reads its gates."""

    start: int
    span: int
    gain: float


@kernel(THREADS, lockstep=True)
def sigmoid_gate(
    x: Source, x_width: int, gates: Source, how: Gates, width: int, residual: Floats, adds: int, out: Target
) -> None:
    p.follow_previous_kernel()
    row, column, live = place(width)
    total, first = p.load_4_floats(residual, row * out.stride + column, live & (adds != 0)), 0
    while first < max(x_width, width):
        own, first = first + column, first + width
        values = fetch(x, row, own - p.quotient(own, x_width) * x_width, live)
        if how.span == 1:
            four = fetch(gates, row, how.start + own, live)
        else:
            one = fetch_one(gates, row, how.start + p.quotient(own, how.span), live)
            four = one, one, one, one
        total = add_times(total, products(values, sigmoids(four)), how.gain)
    put_4(out, row, column, total, live)


@kernel(THREADS, lockstep=True)
def tanh_gates(x: Source, gates: Source, width: int, out: Target) -> None:
    p.follow_previous_kernel()
    row, column, live = place(width)
    a, b = fetch(x, row, column, live), fetch(x, row, width + column, live)
    f, g = tanhs(fetch(gates, row, column, live)), tanhs(fetch(gates, row, width + column, live))
    put_4(out, row, column, add_products(add_products(a, times(f, -ONE), a), g, b), live)


class Clipping(NamedTuple):
    limit: float
    growth: float
    period: float


@kernel(32 * HEADS_PER_BLOCK, lockstep=True)
def clip_length(x: Source, weight: Floats, size: int, width: int, how: Clipping, rows: Ints, out: Target) -> None:
    """A warp has one part of one row."""
    p.follow_previous_kernel()
    (row, block, _), own = p.block_index(), 4 * (p.thread_index() & 31)
    start, squares, first = (block * HEADS_PER_BLOCK + p.warp_index()) * size, ZERO, 0
    if start >= width:
        return
    while first < size:
        column, live, first = start + first + own, first + own < size, first + 128
        squares = add_squares(squares, products(fetch(x, row, column, live), p.load_4_floats(weight, column, live)))
    squares, periods = (
        warp_sum(squares),
        p.divide(np.float32(p.load_int(rows, row * ROW_FIELDS + POSITION) + 1), how.period),
    )
    length = p.choose(squares > ZERO, p.mul(squares, p.inverse_root(squares)), ZERO)
    growth = p.fma(p.mul(p.log2(p.maximum(periods, ONE)), _LN_2), how.growth, ONE)
    factor, first = p.mul(p.minimum(p.divide(how.limit, length + _EPS), ONE), growth), 0
    while first < size:
        column, live, first = start + first + own, first + own < size, first + 128
        four = products(fetch(x, row, column, live), p.load_4_floats(weight, column, live))
        put_4(out, row, column, times(four, factor), live)


@kernel(THREADS, lockstep=True, shared_bytes=_SUM_BYTES)
def compare_parts(x: Source, y: Source, size: int, out: Floats, stride: int) -> None:
    """A block has one part of one row."""
    p.follow_previous_kernel()
    (row, part, _), own, total, first = p.block_index(), 4 * p.thread_index(), ZERO, 0
    while first < size:
        column, live, first = part * size + first + own, first + own < size, first + 4 * p.block_size()
        total = add_dot(total, fetch(x, row, column, live), fetch(y, row, column, live))
    product = p.mul(block_sum(total, shared_start()), p.inverse_root(np.float32(size)))
    magnitude = p.maximum(p.maximum(product, -product), _EPS)
    root = p.mul(magnitude, p.inverse_root(magnitude))
    signed = p.choose(product > ZERO, root, p.choose(product < ZERO, -root, product))
    p.store_float(out, row * stride + part, signed, own == 0)


@kernel(NORM_THREADS, lockstep=True, shared_bytes=2 * _SUM_BYTES + 8 * MOST_PARTS)
def attend_to_parts(x: Source, parts: int, query: Floats, width: int, eps: float, out: Target) -> None:
    """A block has one row. Shared memory holds each part's score and the factor of its norm."""
    p.follow_previous_kernel()
    row, own, step, shared = p.block_index()[0], 4 * p.thread_index(), 4 * p.block_size(), shared_start()
    kept, scale, part = shared + 2 * _SUM_BYTES, p.mul(p.inverse_root(np.float32(width)), LOG2_E), 0
    while part < parts:
        squares, product, first = ZERO, ZERO, 0
        while first < width:
            column, live, first = first + own, first + own < width, first + step
            four = fetch(x, row, part * width + column, live)
            squares, product = add_squares(squares, four), add_dot(product, four, p.load_4_floats(query, column, live))
        factor = norm_factor(block_sum(squares, shared), width, eps)
        p.share_float(kept + 8 * part, p.mul(p.mul(block_sum(product, shared + _SUM_BYTES), factor), scale), own == 0)
        p.share_float(kept + 8 * part + 4, factor, own == 0)
        part += 1
    p.sync_block()
    peak, part, first = p.shared_float(kept), 1, 0
    while part < parts:
        peak, part = p.maximum(peak, p.shared_float(kept + 8 * part)), part + 1
    while first < width:
        column, live, first = first + own, first + own < width, first + step
        total, mass, part = ZEROS, ZERO, 0
        while part < parts:
            share, four = p.exp2(p.shared_float(kept + 8 * part) - peak), fetch(x, row, part * width + column, live)
            total = add_times(total, four, p.mul(share, p.shared_float(kept + 8 * part + 4)))
            mass, part = mass + share, part + 1
        put_4(out, row, column, times(total, p.reciprocal(mass)), live)
