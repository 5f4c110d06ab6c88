"""Kernels that gate, compare and mix the equal parts of a row, such as heads and residual streams."""

import math

import numpy as np

from warmslot.kernels.cpu.isa.emit import LANES
from warmslot.kernels.cpu.isa.simd import at, exp, fma, helper, load, row_at, splat, store, sum_lanes
from warmslot.kernels.cpu.rows import capped, fill_floats
from warmslot.kernels.cpu.runtime.kernel import Floats, Ints, Kernel, Rows, Work


@helper
def _dot(a: Floats, b: Floats, width: int) -> float:
    """Keeps two sums, since each product waits for the one before it in the same sum."""
    even = odd = splat(0)
    for i in range(0, width, LANES):
        even, odd = odd, fma(load(a, i), load(b, i), even)
    return sum_lanes(even + odd)


@Kernel
def sigmoid_gate(
    work: Work, x: Rows, x_width: int, gates: Rows, span: int, gain: Floats, residual: int, width: int, out: Rows
) -> None:
    size = min(x_width, width, span if span > 1 else width)
    for row in range(work.first, work.last):
        for start in range(0, max(x_width, width), size):
            source, target = at(row_at(x, row), start % x_width), at(row_at(out, row), start % width)
            own_gates, adds = at(row_at(gates, row), start // span), residual or start >= width
            divisor = splat(1) + exp(splat(0) - splat(own_gates[0]))
            for i in range(0, size, LANES):
                if span == 1:
                    divisor = splat(1) + exp(splat(0) - load(own_gates, i))
                gated = load(source, i) * splat(gain[0]) / divisor
                store(target, i, gated + load(target, i) if adds else gated)


@Kernel
def tanh_gates(work: Work, x: Rows, gates: Rows, width: int, out: Rows) -> None:
    for row in range(work.first, work.last):
        own, own_gates = row_at(x, row), row_at(gates, row)
        for i in range(0, width, LANES):
            kept = (splat(1) - capped(load(own_gates, i), 1)) * load(own, i)
            store(row_at(out, row), i, fma(capped(load(own_gates, width + i), 1), load(own, width + i), kept))


@Kernel
def clip_length(
    work: Work, x: Rows, weight: Floats, size: int, width: int, limits: Floats, positions: Ints, out: Rows
) -> None:
    """`limits` has the limit, the growth and the period."""
    for row in range(work.first, work.last):
        growth = 1 + limits[1] * math.log(max(1, (positions[row] + 1) / limits[2]))
        for first in range(0, width, size):
            target = at(row_at(out, row), first)
            for i in range(0, size, LANES):
                store(target, i, load(row_at(x, row), first + i) * load(weight, first + i))
            factor = splat(growth * min(1, limits[0] / (math.sqrt(_dot(target, target, size)) + 1e-6)))
            for i in range(0, size, LANES):
                store(target, i, load(target, i) * factor)


@Kernel
def compare_parts(work: Work, x: Rows, y: Rows, size: int, width: int, out: Rows) -> None:
    for row in range(work.first, work.last):
        for part in range(width):
            product = _dot(at(row_at(x, row), part * size), at(row_at(y, row), part * size), size) / math.sqrt(size)
            row_at(out, row)[part] = np.sign(product) * math.sqrt(max(abs(product), 1e-6))


@Kernel
def attend_to_parts(
    work: Work, x: Rows, parts: int, query: Floats, width: int, eps: Floats, scratch: Rows, out: Rows
) -> None:
    """A thread's scratch has each part's score, and then the factor of its norm."""
    scores = row_at(scratch, work.thread)
    for row in range(work.first, work.last):
        top, total, target = -math.inf, 0.0, row_at(out, row)
        for part in range(parts):
            own = at(row_at(x, row), part * width)
            scores[parts + part] = 1 / math.sqrt(_dot(own, own, width) / width + eps[0])
            scores[part] = _dot(own, query, width) * scores[parts + part] / math.sqrt(width)
            top = max(top, scores[part])
        for part in range(parts):
            scores[part] = math.exp(scores[part] - top)
            total += scores[part]
        fill_floats(target, width, 0)
        for part in range(parts):
            own, share = at(row_at(x, row), part * width), splat(scores[part] * scores[parts + part] / total)
            for i in range(0, width, LANES):
                store(target, i, fma(load(own, i), share, load(target, i)))
