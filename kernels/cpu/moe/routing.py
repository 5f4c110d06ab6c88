"""The kernels of a mixture of experts, around the ordinary matmul.

Each row has `used` choices. Sorted by expert they are *seats*, so that an expert's rows lie together and its weights
are read once. `groups` has the number of experts in use, and then for each (expert, first seat, seats).
"""

import math

import numpy as np
from llvmlite import ir
from numba import types

from warmslot.kernels.cpu.isa.emit import I64, LANES, Emitter, Value
from warmslot.kernels.cpu.isa.simd import (
    MEMORY,
    at,
    exp,
    fma,
    is_given,
    keep_between,
    load,
    maximum,
    minimum,
    operation,
    splat,
    store,
    sum_lanes,
)
from warmslot.kernels.cpu.matmul.panels import PANEL_ROWS
from warmslot.kernels.cpu.runtime.kernel import Bytes, Floats, Ints, Kernel, Longs

GROUP_FIELDS = 3
number = types.int64


@Kernel
def choose(
    first: int,
    last: int,
    thread: int,
    scores: Floats,
    stride: int,
    experts: int,
    used: int,
    renormalises: int,
    choices: Ints,
    shares: Floats,
) -> None:
    """Work units are rows. Whatever the scores, NaN included, a row's choices are distinct experts."""
    for row in range(first, last):
        own, chosen, best = at(scores, row * stride), at(choices, row * used), at(shares, row * used)
        for expert in range(experts):
            place = min(expert, used)
            while place > 0 and own[expert] > best[place - 1]:
                if place < used:
                    chosen[place], best[place] = chosen[place - 1], best[place - 1]
                place -= 1
            if place < used:
                chosen[place], best[place] = expert, own[expert]
        top, total = best[0], np.float32(0)
        for place in range(used):
            best[place] = math.exp(best[place] - top)
            total += best[place]
        if not renormalises:
            totals = splat(0)
            for i in range(0, experts, LANES):
                totals = totals + keep_between(exp(load(own, i) - splat(top)), 0, experts - i, 0)
            total = sum_lanes(totals)
        for place in range(used):
            best[place] /= total


@Kernel
def seat(
    first: int,
    last: int,
    thread: int,
    row_count: Longs,
    experts: int,
    used: int,
    choices: Ints,
    tallies: Ints,
    groups: Longs,
    seats: Ints,
    seat_rows: Ints,
    seat_experts: Ints,
) -> None:
    """One work unit: a counting sort, which gives each choice its seat."""
    for expert in range(experts):
        tallies[expert] = 0
    for choice in range(row_count[0] * used):
        tallies[choices[choice]] += 1
    groups[0] = taken = 0
    for expert in range(experts):
        count = tallies[expert]
        if count:
            group = at(groups, 1 + groups[0] * GROUP_FIELDS)
            group[0], group[1], group[2] = expert, taken, count
            groups[0] += 1
            tallies[expert] = taken
            taken += count
    for choice in range(row_count[0] * used):
        expert = choices[choice]
        seats[choice] = own = tallies[expert]
        seat_rows[own], seat_experts[own] = choice // used, expert
        tallies[expert] += 1


@operation(types.none, number, number, number, MEMORY, number, MEMORY, number, MEMORY, MEMORY, number)
def _call_matmul(
    e: Emitter,
    address: Value,
    first: Value,
    last: Value,
    weights: Value,
    columns: Value,
    x: Value,
    x_stride: Value,
    row_count: Value,
    out: Value,
    out_stride: Value,
) -> None:
    arguments = [first, last, I64(0), weights, columns, x, x_stride, row_count, out, out_stride, I64(0)]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    e.b.call(e.b.inttoptr(address, signature.as_pointer()), arguments)


@Kernel
def multiply(
    first: int,
    last: int,
    thread: int,
    row_count: Longs,
    row_units: int,
    groups: Longs,
    matmul: int,
    weights: Bytes,
    panels: int,
    panel_bytes: int,
    columns: int,
    x: Bytes,
    x_stride: int,
    row_step: int,
    out: Floats,
    out_stride: int,
) -> None:
    """Work units, `row_units` for each row, are equal parts of the panels in use. An expert has `panels`."""
    units, in_use = row_count[0] * row_units, groups[0] * panels
    start, end = in_use * first // units, in_use * last // units
    while start < end:
        group, panel = at(groups, 1 + start // panels * GROUP_FIELDS), start % panels
        count, own = min(panels - panel, end - start), at(weights, (group[0] * panels + panel) * panel_bytes)
        inputs, target = at(x, group[1] * row_step), at(out, group[1] * out_stride + panel * PANEL_ROWS)
        _call_matmul(matmul, 0, count, own, columns, inputs, x_stride, at(group, 2), target, out_stride)
        start += count


@Kernel
def activate(
    first: int,
    last: int,
    thread: int,
    x: Floats,
    stride: int,
    width: int,
    seat_experts: Ints,
    gate_bias: Floats,
    up_bias: Floats,
    limit: Floats,
    alpha: Floats,
) -> None:
    """Work units are seats. The result replaces the first half of the row, which held the gate."""
    for row in range(first, last):
        own, bias = at(x, row * stride), seat_experts[row] * width
        for i in range(0, width, LANES):
            gate, up = load(own, i), load(own, width + i)
            if is_given(gate_bias):
                gate, up = gate + load(gate_bias, bias + i), up + load(up_bias, bias + i)
            if limit[0]:
                gate = minimum(splat(limit[0]), gate)
                up = maximum(splat(-limit[0]), minimum(splat(limit[0]), up)) + splat(1)
            store(own, i, gate / (splat(1) + exp(gate * splat(-alpha[0]))) * up)


@Kernel
def combine(
    first: int,
    last: int,
    thread: int,
    results: Floats,
    results_stride: int,
    used: int,
    choices: Ints,
    seats: Ints,
    shares: Floats,
    bias: Floats,
    width: int,
    out: Floats,
    out_stride: int,
) -> None:
    """Work units are rows."""
    for row in range(first, last):
        own = at(out, row * out_stride)
        for choice in range(row * used, (row + 1) * used):
            share, result = splat(shares[choice]), at(results, seats[choice] * results_stride)
            own_bias = choices[choice] * width
            for i in range(0, width, LANES):
                term = load(result, i) + load(bias, own_bias + i) if is_given(bias) else load(result, i)
                store(own, i, fma(share, term, load(own, i)))
