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
    splat,
    store,
    store_first,
    sum_lanes,
)
from warmslot.kernels.cpu.runtime.kernel import Floats, Ints, Kernel


@helper
def silu(x: Value) -> Value:
    return x / (splat(1) + exp(splat(0) - x))


@helper
def _gelu_tanh(x: Value) -> Value:
    """Uses (1 + tanh(u)) / 2 = sigmoid(2 u), where u = sqrt(2 / pi) * (x + 0.044715 x^3)."""
    return x / (splat(1) + exp(x * fma(x * x, splat(0.044715), splat(1)) * splat(-math.sqrt(8 / math.pi))))


@helper
def normalise(x: Floats, weight: Floats, width: int, eps: float, out: Floats) -> None:
    squares = splat(0)
    for i in range(0, width, LANES):
        squares = fma(load(x, i), load(x, i), squares)
    inverse = splat(1 / math.sqrt(sum_lanes(squares) / width + eps))
    for i in range(0, width, LANES):
        store(out, i, load(x, i) * inverse * load(weight, i))


@Kernel
def rms_norm(
    first: int, last: int, thread: int, x: Floats, weight: Floats, width: int, stride: int, eps: Floats, out: Floats
) -> None:
    for row in range(first, last):
        normalise(at(x, row * stride), weight, width, eps[0], at(out, row * stride))


@Kernel
def add_bias(first: int, last: int, thread: int, x: Floats, bias: Floats, width: int, stride: int) -> None:
    for row in range(first, last):
        for i in range(width):
            x[row * stride + i] += bias[i]


@Kernel
def act_and_mul(
    first: int, last: int, thread: int, x: Floats, x_stride: int, width: int, is_gelu: int, out: Floats, stride: int
) -> None:
    for row in range(first, last):
        for i in range(0, width, LANES):
            gate, up = load(x, row * x_stride + i), load(x, row * x_stride + width + i)
            store(out, row * stride + i, (_gelu_tanh(gate) if is_gelu else silu(gate)) * up)


@Kernel
def add(first: int, last: int, thread: int, x: Floats, width: int, stride: int, out: Floats) -> None:
    for row in range(first, last):
        for i in range(row * stride, row * stride + width, LANES):
            store(out, i, load(out, i) + load(x, i))


@Kernel
def scale(first: int, last: int, thread: int, x: Floats, width: int, stride: int, factor: Floats, out: Floats) -> None:
    for row in range(first, last):
        for i in range(row * stride, row * stride + width, LANES):
            store(out, i, load(x, i) * splat(factor[0]))


@Kernel
def soft_cap(first: int, last: int, thread: int, x: Floats, width: int, stride: int, cap: Floats, out: Floats) -> None:
    for row in range(first, last):
        for i in range(row * stride, row * stride + width, LANES):
            decay = exp(load(x, i) * splat(-2 / cap[0]))
            capped = (splat(1) - decay) / (splat(1) + decay) * splat(cap[0])
            store(out, i, minimum(capped, maximum(splat(0), load(x, i))))  # keeps a NaN, which `exp` turns into 0


@Kernel
def sigmoid_gate(
    first: int,
    last: int,
    thread: int,
    x: Floats,
    width: int,
    stride: int,
    gates: Floats,
    gates_stride: int,
    is_one_column: int,
    residual: int,
    out: Floats,
) -> None:
    for row in range(first, last):
        for i in range(0, width, LANES):
            gate = splat(gates[row * gates_stride]) if is_one_column else load(gates, row * gates_stride + i)
            gated = load(x, row * stride + i) / (splat(1) + exp(splat(0) - gate))
            store(out, row * stride + i, gated + load(out, row * stride + i) if residual else gated)


@Kernel
def select_rows(first: int, last: int, thread: int, x: Floats, sources: Ints, stride: int, out: Floats) -> None:
    for row in range(first, last):
        for i in range(0, stride, LANES):
            store(out, row * stride + i, load(x, sources[row] * stride + i))


@Kernel
def rope_angles(
    first: int,
    last: int,
    thread: int,
    positions: Ints,
    coordinates: Ints,
    axes: Ints,
    frequencies: Floats,
    pairs: int,
    gain: Floats,
    out: Floats,
    stride: int,
) -> None:
    for row in range(first, last):
        for i in range(pairs):
            position = coordinates[3 * row + axes[i]] if is_given(axes) else positions[row]
            angle = np.float64(np.float32(position) * frequencies[i])  # rounded as models were trained
            out[row * stride + i] = math.cos(angle) * gain[0]
            out[row * stride + pairs + i] = math.sin(angle) * gain[0]


@helper
def _rotate(head: Floats, angles: Floats, pairs: int) -> None:
    for i in range(0, pairs, LANES):
        a, b, cos, sin = load(head, i), load(head, pairs + i), load(angles, i), load(angles, pairs + i)
        store_first(head, i, a * cos - b * sin, pairs - i)
        store_first(head, pairs + i, b * cos + a * sin, pairs - i)


@Kernel
def rope(
    first: int,
    last: int,
    thread: int,
    qkv: Floats,
    qkv_stride: int,
    angles: Floats,
    angles_stride: int,
    pairs: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    query_norm: Floats,
    key_norm: Floats,
    eps: Floats,
) -> None:
    for row in range(first, last):
        for index in range(heads + kv_heads):
            head = at(qkv, row * qkv_stride + index * head_size)
            norm = query_norm if index < heads else key_norm
            if is_given(norm):
                normalise(head, norm, head_size, eps[0], head)
            _rotate(head, at(angles, row * angles_stride), pairs)
