"""The kernels of a mixture of experts, around the ordinary matmul.

Each row has `used` choices. They are sorted by expert, so that an expert's rows lie together and its weights are read
once. `groups` has the number of experts in use, and then for each (expert, its first sorted choice, how many).
"""

import math
from typing import Any

import numpy as np

from warmslot.kernels.cpu.isa.emit import LANES
from warmslot.kernels.cpu.isa.simd import (
    at,
    exp,
    fma,
    helper,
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
from warmslot.kernels.cpu.rows import capped, fill_floats, gelu_tanh, relu2, sigmoid
from warmslot.kernels.cpu.runtime.kernel import Bytes, Floats, Ints, Kernel, Longs, Rows, Work
from warmslot.kernels.cpu.runtime.native import call_address
from warmslot.kernels.ranks.spans import EXPERT_SPANS

GROUP_FIELDS = 3


@helper
def _keep_best(keys: Floats, count: int, used: int, chosen: Ints, best: Floats) -> None:
    """Lists the highest keys and their indexes, in order. Whatever the keys, NaN included, the indexes are distinct."""
    for index in range(count):
        place = min(index, used)
        while place > 0 and keys[index] > best[place - 1]:
            if place < used:
                chosen[place], best[place] = chosen[place - 1], best[place - 1]
            place -= 1
        if place < used:
            chosen[place], best[place] = index, keys[index]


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
    """Work units are rows."""
    for row in range(work.first, work.last):
        own, chosen, best = row_at(scores, row), at(choices, row * used), at(routing_weights, row * used)
        _keep_best(own, experts, used, chosen, best)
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
def choose_by_sigmoid(
    work: Work,
    scores: Rows,
    experts: int,
    used: int,
    renormalises: int,
    scales: Floats,
    choices: Ints,
    routing_weights: Floats,
    bias: Floats,
    groups: int,
    used_groups: int,
    scratch: Rows,
) -> None:
    """Work units are rows. A thread's scratch has the sigmoids, the keys to choose by, and the groups' scores."""
    sigmoids, size = row_at(scratch, work.thread), experts // groups
    keys, of_groups = at(sigmoids, experts + LANES), at(sigmoids, 2 * experts + LANES)
    for row in range(work.first, work.last):
        chosen, best = at(choices, row * used), at(routing_weights, row * used)
        for i in range(0, experts, LANES):
            store(sigmoids, i, sigmoid(load(row_at(scores, row), i)))
        for expert in range(experts):
            keys[expert] = sigmoids[expert] + bias[expert]
        if used_groups < groups:
            _hide_worse_groups(keys, groups, size, used_groups, of_groups)
        _keep_best(keys, experts, used, chosen, best)
        total = np.float32(1e-20)
        for place in range(used):
            total += sigmoids[chosen[place]]
        for place in range(used):
            best[place] = sigmoids[chosen[place]] / (total if renormalises else 1)
            if is_given(scales):
                best[place] *= scales[chosen[place]]


@helper
def _hide_worse_groups(keys: Floats, groups: int, size: int, used_groups: int, of_groups: Floats) -> None:
    for group in range(groups):
        first = second = np.float32(-np.inf)
        for expert in range(group * size, (group + 1) * size):
            first, second = max(first, keys[expert]), max(second, min(first, keys[expert]))
        of_groups[group] = first + second
    for group in range(groups):
        rank = 0
        for other in range(groups):
            rank += of_groups[other] > of_groups[group] or (of_groups[other] == of_groups[group] and other < group)
        for expert in range(group * size, (group + (rank >= used_groups)) * size):
            keys[expert] = -np.inf


@Kernel
def sort_by_expert(
    work: Work,
    row_count: Longs,
    first: int,
    experts: int,
    used: int,
    choices: Ints,
    counts: Ints,
    groups: Longs,
    places: Ints,
    sorted_rows: Ints,
    sorted_experts: Ints,
) -> None:
    """Gives each choice its place in the sorted order, by a counting sort. It has one work unit.

    This rank has `experts` experts from `first` on, and numbers them from 0. A choice of another has the place -1.
    """
    for expert in range(experts):
        counts[expert] = 0
    for choice in range(row_count[0] * used):
        if 0 <= choices[choice] - first < experts:
            counts[choices[choice] - first] += 1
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
        expert = choices[choice] - first
        if 0 <= expert < experts:
            places[choice] = own = counts[expert]
            sorted_rows[own], sorted_experts[own] = choice // used, expert
            counts[expert] += 1
        else:  # the kernels that go by sorted rows still visit one for it
            places[choice], sorted_rows[taken], sorted_experts[taken] = -1, 0, 0
            taken += 1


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
    caps: Floats,
    has_gate: int,
) -> None:
    """Work units are sorted choices. The result replaces the first half of the row, which held the gate if any."""
    for row in range(work.first, work.last):
        own, bias = row_at(x, row), sorted_experts[row] * width
        for i in range(0, width, LANES):
            gate, up = load(own, i), load(own, width + i)
            if is_given(gate_bias):
                gate, up = gate + load(gate_bias, bias + i), up + load(up_bias, bias + i)
            if not has_gate:
                store(own, i, relu2(gate))
                continue
            if is_given(caps):
                store(own, i, capped(gate, caps[0]) * sigmoid(gate) * capped(up, caps[1]))
                continue
            if limit[0]:
                gate = minimum(splat(limit[0]), gate)
                up = maximum(splat(-limit[0]), minimum(splat(limit[0]), up)) + splat(1)
            store(own, i, (gelu_tanh(gate) if is_gelu else gate / (splat(1) + exp(gate * splat(-alpha[0])))) * up)


@helper
def _sum_of_four(sums: Floats, stride: int) -> Any:
    return (load(sums, 0) + load(sums, stride)) + (load(sums, 2 * stride) + load(sums, 3 * stride))


@Kernel
def combine(
    work: Work,
    results: Rows,
    experts: int,
    used: int,
    choices: Ints,
    places: Ints,
    sorted_experts: Ints,
    routing_weights: Floats,
    bias: Floats,
    width: int,
    residual: int,
    scratch: Rows,
    out: Rows,
) -> None:
    """Work units are rows. A thread's scratch holds the sum of each span."""
    sums = row_at(scratch, work.thread)
    for row in range(work.first, work.last):
        fill_floats(sums, EXPERT_SPANS * width, 0)
        for choice in range(row * used, (row + 1) * used):
            if places[choice] < 0:
                continue
            weight, result = splat(routing_weights[choice]), row_at(results, places[choice])
            span = at(sums, choices[choice] * EXPERT_SPANS // experts * width)
            own_bias = sorted_experts[places[choice]] * width
            for i in range(0, width, LANES):
                term = load(result, i) + load(bias, own_bias + i) if is_given(bias) else load(result, i)
                store(span, i, fma(weight, term, load(span, i)))
        own = row_at(out, row)
        for i in range(0, width, LANES):
            total = _sum_of_four(at(sums, i), width) + _sum_of_four(at(sums, 4 * width + i), width)
            store(own, i, total + load(own, i) if residual else total)
