"""Describes how a kernel reads and writes its rows, so that the work before and after a matmul needs no launch."""

from typing import Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.cuda.runtime.kernel import Floats, Words

ZERO, ONE = np.float32(0), np.float32(1)
ZEROS = ZERO, ZERO, ZERO, ZERO
LARGEST_F16 = np.float32(65504)
INPUT_SCALE = np.float32(1 / 16)  # lets f16 hold outliers of up to a million
LOG2_E = np.float32(np.log2(np.e))

F32, F16, BF16 = range(3)
"""The forms of a row. The 16-bit ones feed a matmul, and hold each value times INPUT_SCALE."""


class Source(NamedTuple):
    """Rows that are computed as they are read: a tree of up to four partials, times `gain`, plus bias and residual."""

    partials: Floats
    stride: int  # also the residual's
    splits: int = 1
    partial_stride: int = 0
    gain: float = 1.0
    bias: Floats = None
    has_bias: int = 0
    residual: Floats = None
    has_residual: int = 0


class Target(NamedTuple):
    """Rows that a kernel writes, in one of the forms above."""

    data: Words
    stride: int  # in elements
    form: int


def saturated_f16(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-float(LARGEST_F16), float(LARGEST_F16)).half()


@device_function
def times(four: Any, factor: Any) -> Any:
    return p.mul(four[0], factor), p.mul(four[1], factor), p.mul(four[2], factor), p.mul(four[3], factor)


def _by_fours(operation: Any) -> Any:
    @device_function
    def apply(a: Any, b: Any) -> Any:
        return operation(a[0], b[0]), operation(a[1], b[1]), operation(a[2], b[2]), operation(a[3], b[3])

    return apply


products, add_partials = _by_fours(p.mul), _by_fours(p.add_flushing)


@device_function
def add_products(sums: Any, a: Any, b: Any) -> Any:
    w, x, y, z = sums
    return p.fma(a[0], b[0], w), p.fma(a[1], b[1], x), p.fma(a[2], b[2], y), p.fma(a[3], b[3], z)


@device_function
def add_times(sums: Any, four: Any, factor: Any) -> Any:
    return add_products(sums, four, (factor, factor, factor, factor))


@device_function
def _two_partials(source: Any, at: Any, first: Any, live: Any) -> Any:
    left = p.load_4_floats(source.partials, at + first * source.partial_stride, live & (first < source.splits))
    right = p.load_4_floats(
        source.partials, at + (first + 1) * source.partial_stride, live & (first + 1 < source.splits)
    )
    return add_partials(left, right)


@device_function
def fetch(source: Any, row: Any, column: Any, live: Any) -> Any:
    """Returns four neighbouring values of a row."""
    at = row * source.stride + column
    sums = add_partials(_two_partials(source, at, 0, live), _two_partials(source, at, 2, live))
    bias = p.load_4_floats(source.bias, column, live & (source.has_bias != 0))
    residual = p.load_4_floats(source.residual, at, live & (source.has_residual != 0))
    return add_times(residual, add_times(bias, sums, source.gain), ONE)


@device_function
def one_of(four: Any, column: Any) -> Any:
    a, b, c, d = four
    return p.choose(column & 2, p.choose(column & 1, d, c), p.choose(column & 1, b, a))


@device_function
def fetch_one(source: Any, row: Any, column: Any, live: Any) -> Any:
    return one_of(fetch(source, row, column & -4, live), column)


@device_function
def finite(value: Any) -> Any:
    """Clamps to f16's range. Even NaN becomes finite, so that a masked value times zero is zero."""
    return p.minimum(p.maximum(value, -LARGEST_F16), LARGEST_F16)


@device_function
def finite_f16(first: Any, second: Any) -> Any:
    return p.pack_f16(finite(first), finite(second))


@device_function
def unpack_bf16(word: Any) -> Any:
    return p.bits_float(word << 16), p.bits_float(p.and_or(word, 0xFFFF0000, 0))


@device_function
def bf16_to_f16(word: Any) -> Any:
    first, second = unpack_bf16(word)
    return finite_f16(first, second)


@device_function
def _to_16_bits(form: Any, first: Any, second: Any) -> Any:
    first, second = p.mul(first, INPUT_SCALE), p.mul(second, INPUT_SCALE)
    return p.pack_bf16(first, second) if form == BF16 else finite_f16(first, second)


@device_function
def put_2(target: Any, row: Any, column: Any, first: Any, second: Any, live: Any) -> None:
    at = row * target.stride + column
    if target.form == F32:
        p.store_2_floats(target.data, at, (first, second), live)
    else:
        p.store_word(target.data, at >> 1, _to_16_bits(target.form, first, second), live)


@device_function
def put_4(target: Any, row: Any, column: Any, four: Any, live: Any) -> None:
    at = row * target.stride + column
    if target.form == F32:
        p.store_4_floats(target.data, at, four, live)
    else:
        words = _to_16_bits(target.form, four[0], four[1]), _to_16_bits(target.form, four[2], four[3])
        p.store_2_words(target.data, at >> 1, words, live)
