"""The kernels of a mixture of experts, around the ordinary matmul.

Each row has `used` choices. They are sorted by expert, so that an expert's rows lie together and its weights are read
once. `groups` has the number of experts in use, and then for each (expert, its first sorted choice, how many).
"""

import math

import numpy as np

from warmslot.kernels.cpu.isa.emit import LANES
from warmslot.kernels.cpu.isa.simd import (
    at,
    exp,
    fma,
    is_given,
    keep_between,
    load,
    maximum,
    minimum,
    optional_at,
    row_at,
    splat,
    store,
    sum_lanes,
)
from warmslot.kernels.cpu.matmul.packing import PANEL_ROWS
from warmslot.kernels.cpu.rows import fill_floats, gelu_tanh
from warmslot.kernels.cpu.runtime.kernel import Bytes, Floats, Ints, Kernel, Longs, Rows, Work
from warmslot.kernels.cpu.runtime.native import call_address

GROUP_FIELDS = 3


@Kernel
def choose(
    work: Work,
    scores: Rows,
    experts: int,
    used: int,
    renormalises: int,
    scales: Floats,
    choices: Ints,
    routing_weights: Floats,
) -> None:
    """Work units are rows. Whatever the scores, NaN included, a row's choices are distinct experts."""
    for row in range(work.first, work.last):
        own, chosen, best = row_at(scores, row), at(choices, row * used), at(routing_weights, row * used)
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
            if is_given(scales):
                best[place] *= scales[chosen[place]]


@Kernel
def sort_by_expert(
    work: Work,
    row_count: Longs,
    experts: int,
    used: int,
    choices: Ints,
    counts: Ints,
    groups: Longs,
    places: Ints,
    sorted_rows: Ints,
    sorted_experts: Ints,
) -> None:
    """Gives each choice its place in the sorted order, by a counting sort. It has one work unit."""
    for expert in range(experts):
        counts[expert] = 0
    for choice in range(row_count[0] * used):
        counts[choices[choice]] += 1
    groups[0] = taken = 0
    for expert in range(experts):
        count = counts[expert]
        if count:
            group = at(groups, 1 + groups[0] * GROUP_FIELDS)
            group[0], group[1], group[2] = expert, taken, count
            groups[0] += 1
            counts[expert] = taken
            taken += count
    for choice in range(row_count[0] * used):
        expert = choices[choice]
        places[choice] = own = counts[expert]
        sorted_rows[own], sorted_experts[own] = choice // used, expert
        counts[expert] += 1


@Kernel
def multiply(
    work: Work,
    row_count: Longs,
    row_units: int,
    groups: Longs,
    matmul: int,
    weights: Bytes,
    factors: Floats,
    codebook: Ints,
    merges: Longs,
    panels: int,
    panel_bytes: int,
    columns: int,
    x: Bytes,
    x_stride: int,
    row_step: int,
    out: Rows,
) -> None:
    """Work units, `row_units` for each row, are equal parts of the panels in use. An expert has `panels`."""
    units, in_use = row_count[0] * row_units, groups[0] * panels
    start, end = in_use * work.first // units, in_use * work.last // units
    while start < end:
        group, panel = at(groups, 1 + start // panels * GROUP_FIELDS), start % panels
        count, first = min(panels - panel, end - start), group[0] * panels + panel
        own, own_factors = at(weights, first * panel_bytes), optional_at(factors, first * PANEL_ROWS)
        inputs, target = at(x, group[1] * row_step), at(row_at(out, group[1]), panel * PANEL_ROWS)
        matrix = own, own_factors, codebook, merges, columns
        call_address(matmul, (0, count, 0, *matrix, inputs, x_stride, at(group, 2), target, out[1], 0))
        start += count


@Kernel
def activate(
    work: Work,
    x: Rows,
    width: int,
    sorted_experts: Ints,
    gate_bias: Floats,
    up_bias: Floats,
    limit: Floats,
    alpha: Floats,
    is_gelu: int,
) -> None:
    """Work units are sorted choices. The result replaces the first half of the row, which held the gate."""
    for row in range(work.first, work.last):
        own, bias = row_at(x, row), sorted_experts[row] * width
        for i in range(0, width, LANES):
            gate, up = load(own, i), load(own, width + i)
            if is_given(gate_bias):
                gate, up = gate + load(gate_bias, bias + i), up + load(up_bias, bias + i)
            if limit[0]:
                gate = minimum(splat(limit[0]), gate)
                up = maximum(splat(-limit[0]), minimum(splat(limit[0]), up)) + splat(1)
            store(own, i, (gelu_tanh(gate) if is_gelu else gate / (splat(1) + exp(gate * splat(-alpha[0])))) * up)


@Kernel
def combine(
    work: Work,
    results: Rows,
    used: int,
    choices: Ints,
    places: Ints,
    routing_weights: Floats,
    bias: Floats,
    width: int,
    residual: int,
    out: Rows,
) -> None:
    """Work units are rows."""
    for row in range(work.first, work.last):
        own = row_at(out, row)
        if not residual:
            fill_floats(own, width, 0)
        for choice in range(row * used, (row + 1) * used):
            weight, result = splat(routing_weights[choice]), row_at(results, places[choice])
            own_bias = choices[choice] * width
            for i in range(0, width, LANES):
                term = load(result, i) + load(bias, own_bias + i) if is_given(bias) else load(result, i)
                store(own, i, fma(weight, term, load(own, i)))
