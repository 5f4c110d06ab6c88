"""Kernels that work on one row of activations at a time. Their work units are rows."""

import math

import numpy as np

from warmslot.kernels.cpu.isa.emit import LANES, Value
from warmslot.kernels.cpu.isa.simd import (
    at,
    exp,
    fma,
    helper,
    is_given,
    load,
    maximum,
    minimum,
    row_at,
    splat,
    store,
    store_first,
    sum_lanes,
)
from warmslot.kernels.cpu.runtime.kernel import Floats, Ints, Kernel, Rows, Work
from warmslot.kernels.ops import ERFC_RATE, ERFC_TERMS


@helper
def silu(x: Value) -> Value:
    return x / (splat(1) + exp(splat(0) - x))


@helper
def gelu_tanh(x: Value) -> Value:
    """Uses (1 + tanh(u)) / 2 = sigmoid(2 u), where u = sqrt(2 / pi) * (x + 0.044715 x^3)."""
    return x / (splat(1) + exp(x * fma(x * x, splat(0.044715), splat(1)) * splat(-math.sqrt(8 / math.pi))))


@helper
def sigmoid(x: Value) -> Value:
    return splat(1) / (splat(1) + exp(splat(0) - x))


@helper
def capped(x: Value, cap: float) -> Value:
    """Returns cap * tanh(x / cap)."""
    decay = exp(x * splat(-2 / cap))
    below = (splat(1) - decay) / (splat(1) + decay) * splat(cap)
    return minimum(below, maximum(splat(0), x))  # keeps a NaN, which `exp` makes 0


@helper
def relu2(x: Value) -> Value:
    return maximum(splat(0), x) * maximum(splat(0), x)


@helper
def _gelu(x: Value) -> Value:
    """Uses gelu(x) = max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2."""
    size = maximum(splat(0) - x, x)
    t, series = splat(1) / fma(size, splat(ERFC_RATE / math.sqrt(2)), splat(1)), splat(0)
    for term in ERFC_TERMS:
        series = fma(series, t, splat(-term / 2))
    return fma(series * t * size, exp(size * size * splat(-0.5)), maximum(splat(0), x))


@helper
def normalise(x: Floats, weight: Floats, width: int, eps: float, out: Floats) -> None:
    squares = splat(0)
    for i in range(0, width, LANES):
        squares = fma(load(x, i), load(x, i), squares)
    inverse = splat(1 / math.sqrt(sum_lanes(squares) / width + eps))
    for i in range(0, width, LANES):
        store(out, i, load(x, i) * inverse * load(weight, i))


@helper
def copy_floats(source: Floats, target: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(target, i, load(source, i))


@helper
def fill_floats(target: Floats, count: int, value: float) -> None:
    for i in range(0, count, LANES):
        store(target, i, splat(value))


@Kernel
def rms_norm(work: Work, x: Rows, weight: Floats, is_wide: int, size: int, width: int, eps: Floats, out: Rows) -> None:
    """Normalises each `size` of a row's first `width` columns. The weight serves them all if it `is_wide`."""
    for row in range(work.first, work.last):
        for first in range(0, width, size):
            normalise(at(row_at(x, row), first), at(weight, first * is_wide), size, eps[0], at(row_at(out, row), first))


@Kernel
def layer_norm(work: Work, x: Rows, weight: Floats, bias: Floats, width: int, eps: Floats, out: Rows) -> None:
    for row in range(work.first, work.last):
        own, total, squares = row_at(x, row), splat(0), splat(0)
        for i in range(0, width, LANES):
            total = total + load(own, i)
        mean = splat(sum_lanes(total) / width)
        for i in range(0, width, LANES):
            squares = fma(load(own, i) - mean, load(own, i) - mean, squares)
        inverse = splat(1 / math.sqrt(sum_lanes(squares) / width + eps[0]))
        for i in range(0, width, LANES):
            store(row_at(out, row), i, fma((load(own, i) - mean) * inverse, load(weight, i), load(bias, i)))


@Kernel
def activate(work: Work, x: Rows, width: int, is_gelu: int, is_silu: int, out: Rows) -> None:
    for row in range(work.first, work.last):
        for i in range(0, width, LANES):
            value = load(row_at(x, row), i)
            store(row_at(out, row), i, _gelu(value) if is_gelu else silu(value) if is_silu else relu2(value))


@Kernel
def look_up(work: Work, table: Rows, coordinates: Ints, width: int, out: Rows) -> None:
    for row in range(work.first, work.last):
        copy_floats(row_at(table, coordinates[3 * row]), row_at(out, row), width)


@Kernel
def add_bias(work: Work, x: Rows, bias: Floats, width: int) -> None:
    for row in range(work.first, work.last):
        for i in range(width):
            row_at(x, row)[i] += bias[i]


@Kernel
def act_and_mul(work: Work, x: Rows, ups: Rows, width: int, is_gelu: int, out: Rows) -> None:
    for row in range(work.first, work.last):
        for i in range(0, width, LANES):
            gate, up = load(row_at(x, row), i), load(row_at(ups, row), i)
            store(row_at(out, row), i, (gelu_tanh(gate) if is_gelu else silu(gate)) * up)


@Kernel
def add(work: Work, x: Rows, width: int, out: Rows) -> None:
    for row in range(work.first, work.last):
        for i in range(0, width, LANES):
            store(row_at(out, row), i, load(row_at(out, row), i) + load(row_at(x, row), i))


@Kernel
def scale(work: Work, x: Rows, width: int, factor: Floats, out: Rows) -> None:
    for row in range(work.first, work.last):
        for i in range(0, width, LANES):
            store(row_at(out, row), i, load(row_at(x, row), i) * splat(factor[0]))


@Kernel
def scale_by_position(work: Work, x: Rows, width: int, positions: Ints, scales: Floats, period: int) -> None:
    for row in range(work.first, work.last):
        factor = splat(scales[positions[row] // period])
        for i in range(0, width, LANES):
            store(row_at(x, row), i, load(row_at(x, row), i) * factor)


@Kernel
def soft_cap(work: Work, x: Rows, width: int, cap: Floats, out: Rows) -> None:
    for row in range(work.first, work.last):
        for i in range(0, width, LANES):
            store(row_at(out, row), i, capped(load(row_at(x, row), i), cap[0]))


@Kernel
def pick_columns(work: Work, x: Rows, sources: Ints, targets: Ints, count: int, out: Rows) -> None:
    for row in range(work.first, work.last):
        source, target = row_at(x, row), row_at(out, row)
        for i in range(count):
            target[targets[i]] = source[sources[i]]


@Kernel
def select_rows(work: Work, x: Rows, sources: Ints, width: int, out: Rows) -> None:
    for row in range(work.first, work.last):
        copy_floats(row_at(x, sources[row]), row_at(out, row), width)


@Kernel
def rope_angles(work: Work, positions: Ints, axes: Ints, rates: Floats, pairs: int, gain: Floats, out: Rows) -> None:
    """`rates` are the frequencies. With `axes`, `positions` has three coordinates for each row."""
    for row in range(work.first, work.last):
        for i in range(pairs):
            position = positions[3 * row + axes[i]] if is_given(axes) else positions[row]
            angle = np.float64(np.float32(position) * rates[i])  # rounded to float32, as in training
            row_at(out, row)[i] = math.cos(angle) * gain[0]
            row_at(out, row)[pairs + i] = math.sin(angle) * gain[0]


@helper
def _rotate(head: Floats, angles: Floats, pairs: int) -> None:
    for i in range(0, pairs, LANES):
        a, b, cos, sin = load(head, i), load(head, pairs + i), load(angles, i), load(angles, pairs + i)
        store_first(head, i, a * cos - b * sin, pairs - i)
        store_first(head, pairs + i, b * cos + a * sin, pairs - i)


@Kernel
def rope(work: Work, x: Rows, angles: Rows, pairs: int, heads: int, head_size: int, norm: Floats, eps: Floats) -> None:
    """Normalises the first `heads` heads of each row if `norm` is given, and rotates them in place."""
    for row in range(work.first, work.last):
        for index in range(heads):
            head = at(row_at(x, row), index * head_size)
            if is_given(norm):
                normalise(head, norm, head_size, eps[0], head)
            _rotate(head, row_at(angles, row), pairs)
