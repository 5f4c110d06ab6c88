"""A mixture of experts in five launches: route and group, gate and up, the activation, down, and the weighted sum.

The host learns nothing of the routes. Rows that only pad a graph choose no expert, and so cost no weights.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.matmul import ordering
from warmslot.kernels.cuda.matmul.activations import (
    INPUT_SCALE,
    LOG2_E,
    ONE,
    ZERO,
    ZEROS,
    Source,
    Target,
    add_partials,
    add_times,
    fetch_one,
    put_4,
)
from warmslot.kernels.cuda.matmul.gemm import Operands
from warmslot.kernels.cuda.matmul.packing import Packed, input_form, stacks
from warmslot.kernels.cuda.matmul.slabs import TILE_ROWS
from warmslot.kernels.cuda.moe import expert_matmul
from warmslot.kernels.cuda.moe.expert_matmul import SMALL_TILE, Groups, most_tiles, tile_pairs_for
from warmslot.kernels.cuda.rows import THREADS, by_parts, gelu, place, relu2, sigmoid, tanh, warp_sum
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, Words, kernel
from warmslot.kernels.cuda.runtime.storage import Storage, stride_of
from warmslot.kernels.ops import Experts
from warmslot.kernels.ranks.spans import EXPERT_SPANS

MAX_EXPERTS = 1024
SUM_BATCH = 4  # the results whose loads are in flight together
_GAIN, _LARGEST, _ABSENT = ONE / INPUT_SCALE, np.float32(1e38), np.float32(-np.inf)
_TWO, _LEAST_MASS = np.float32(2), np.float32(1e-20)


class Routes(NamedTuple):
    """The experts that each row chose, and their weights in its result."""

    real_rows: Ints  # points to the number of rows without padding
    used: int
    experts: Ints  # the expert of each pair
    weights: Floats
    total: int  # the experts of all ranks
    first: int  # this rank has `held` of them, from this one on
    held: int


@device_function
def _own_expert(routes: Any, pair: Any) -> Any:
    """Returns the pair's expert among those of this rank. It is negative for another rank's, and for padding."""
    is_real = pair < p.load_int(routes.real_rows, 0) * routes.used
    own = p.load_int(routes.experts, pair) - routes.first
    return own if is_real and own < routes.held else -1


@device_function
def _rank(score: Any, expert: Any, scores: Any, experts: Any) -> Any:
    rank, first = ZERO, 0
    while first < experts:
        others = p.shared_4_floats(scores + 4 * first)
        for i in range(4):
            rank = rank + p.choose((others[i] > score) | (others[i] == score) & (first + i < expert), ONE, ZERO)
        first += 4
    return np.int64(rank)


class Sigmoids(NamedTuple):
    """The fields of `ops.SigmoidRouting`. There are no groups under a softmax."""

    bias: Floats = None
    groups: int = 0
    used_groups: int = 0


@device_function
def _is_in_used_group(key: Any, expert: Any, live: Any, how: Any, size: Any, keys: Any) -> Any:
    """Shared memory has all experts' `keys`, and after them room for the best two of each group."""
    group, best, rank, index = p.quotient(expert, size) * live, keys + 4 * p.block_size(), ZERO, 0
    while index < size:
        other, index = group * size + index, index + 1
        its = p.shared_float(keys + 4 * other)
        rank = rank + p.choose((its > key) | (its == key) & (other < expert), ONE, ZERO)
    p.share_float(best + 8 * group + 4 * np.int64(rank), key, live & (rank < _TWO))
    p.sync_block()
    own, rank, index = p.shared_float(best + 8 * group) + p.shared_float(best + 8 * group + 4), ZERO, 0
    while index < how.groups:
        its = p.shared_float(best + 8 * index) + p.shared_float(best + 8 * index + 4)
        rank, index = rank + p.choose((its > own) | (its == own) & (index < group), ONE, ZERO), index + 1
    p.sync_block()
    return rank < np.float32(how.used_groups)


@kernel(MAX_EXPERTS, lockstep=True)
def route(
    scores: Source, summed: int, scales: Floats, has_scales: int, by: Sigmoids, routes: Routes, groups: Groups
) -> None:
    """A thread has one expert of one row. The `summed` best weights add up to 1. Even NaN gets a rank of its own."""
    p.follow_previous_kernel()
    row, expert, unranked = p.block_index()[0], p.thread_index(), shared_start()
    if row >= p.load_int(routes.real_rows, 0):
        return
    live, ranked = expert < routes.total, unranked + 4 * p.block_size()
    score = p.choose(live, p.minimum(p.maximum(fetch_one(scores, row, expert, live), -_LARGEST), _LARGEST), _ABSENT)
    key = score
    if by.groups:
        score = sigmoid(score)
        key = p.choose(live, p.maximum(score + p.load_float(by.bias, expert, live), -_LARGEST), _ABSENT)
    p.share_float(unranked + 4 * expert, key, True)
    p.sync_block()
    if by.used_groups < by.groups:
        is_used = _is_in_used_group(key, expert, live, by, p.quotient(routes.total, by.groups), unranked)
        key = p.choose(is_used | (expert >= routes.total), key, -_LARGEST)
        p.share_float(unranked + 4 * expert, key, True)
        p.sync_block()
    rank = _rank(key, expert, unranked, routes.total)
    p.share_float(ranked + 4 * rank, score, live)
    p.sync_block()

    peak, mass, first = p.shared_float(ranked), ZERO, 0
    while first < summed:
        other, first = first + (expert & 31), first + 32
        its = p.shared_float(ranked + 4 * other)
        mass = mass + p.choose(other < summed, its if by.groups else p.exp2(p.mul(its - peak, LOG2_E)), ZERO)
    weight = score if by.groups else p.exp2(p.mul(score - peak, LOG2_E))
    if summed:
        weight = p.mul(weight, p.reciprocal(warp_sum(mass) + _LEAST_MASS))
    weight = p.mul(weight, p.choose(has_scales, p.load_float(scales, expert, live & (has_scales != 0)), ONE))

    pair, is_chosen = row * routes.used + rank, rank < routes.used
    p.store_word(routes.experts, pair, expert, is_chosen)
    p.store_float(routes.weights, pair, weight, is_chosen)
    own = expert - routes.first
    is_held = is_chosen & (own >= 0) & (own < routes.held)
    index = np.int64(p.count_up(groups.counts, 1 + own, is_held))
    p.store_word(groups.members, own * groups.room + index, pair, is_held)
    opens_tile = is_held & (index & (groups.tile_pairs - 1) == 0)
    number = np.int64(p.count_up(groups.counts, 0, opens_tile))
    p.store_2_words(groups.tiles, 2 * number, (own, index), opens_tile)


@kernel(THREADS, lockstep=True)
def order_for_experts(
    x: Words, x_stride: int, row_pairs: int, routes: Routes, orders: Words, width: int, out: Words
) -> None:
    """Gives each pair a row of `out`, in its expert's order of columns. `row_pairs` pairs share a row of `x`."""
    p.follow_previous_kernel()
    pair = p.block_index()[0]
    expert = _own_expert(routes, pair)
    if expert < 0:
        return
    ordering.put_in_order(x, p.quotient(pair, row_pairs) * x_stride, orders, expert, width, out)


class Biases(NamedTuple):
    gate: Floats = None
    up: Floats = None
    down: Floats = None
    are_there: int = 0


class Activation(NamedTuple):
    alpha: float
    limit: float
    lift: float  # added to `up` after clamping
    is_gelu: int
    has_gate: int
    gate_cap: float  # 0 without caps
    up_cap: float


@device_function
def _activated(gate: Any, up: Any, how: Any) -> Any:
    """Without a gate, `gate` has the up projection."""
    if not how.has_gate:
        return relu2(gate)
    if how.gate_cap > ZERO:
        capped = p.mul(p.mul(tanh(p.divide(gate, how.gate_cap)), how.gate_cap), sigmoid(gate))
        return p.mul(capped, p.mul(tanh(p.divide(up, how.up_cap)), how.up_cap))
    gate, up = p.minimum(gate, how.limit), p.minimum(p.maximum(up, -how.limit), how.limit) + how.lift
    return p.mul(gelu(gate) if how.is_gelu else p.mul(gate, sigmoid(p.mul(gate, how.alpha))), up)


@kernel(THREADS, lockstep=True)
def activate_pairs(products: Floats, width: int, routes: Routes, biases: Biases, how: Activation, out: Target) -> None:
    p.follow_previous_kernel()
    pair, column, live = place(width)
    expert = _own_expert(routes, pair)
    if expert < 0:
        return
    at, own, is_biased = 2 * pair * width + column, expert * width, biases.are_there != 0
    gate, up = p.load_4_floats(products, at, live), p.load_4_floats(products, at + width, live)
    a, b, c, d = add_times(p.load_4_floats(biases.gate, own + column, live & is_biased), gate, _GAIN)
    w, x, y, z = add_times(p.load_4_floats(biases.up, own + column, live & is_biased), up, _GAIN)
    four = _activated(a, w, how), _activated(b, x, how), _activated(c, y, how), _activated(d, z, how)
    put_4(out, pair, column, four, live)


@kernel(THREADS, lockstep=True)
def add_experts(
    products: Floats, width: int, routes: Routes, biases: Biases, groups: Groups, out: Floats, stride: int, adds: int
) -> None:
    """Sums each row's weighted results, onto `out` if it `adds`, and empties the groups for the next operation."""
    p.follow_previous_kernel()
    row, column, live = place(width)
    if row >= p.load_int(routes.real_rows, 0):
        return
    first = 0
    while row == 0 and first <= groups.experts:
        p.store_word(groups.counts, first + p.thread_index(), 0, first + p.thread_index() <= groups.experts)
        first += p.block_size()

    residual = p.load_4_floats(out, row * stride + column, live & (adds != 0))
    pair, end, sums = row * routes.used, (row + 1) * routes.used, registers(EXPERT_SPANS, ZEROS)
    results, weights = registers(SUM_BATCH, ZEROS), registers(SUM_BATCH, ZERO)
    experts = registers(SUM_BATCH, 0)
    while pair < end:
        for i in range(SUM_BATCH):
            results[i] = p.load_4_floats(products, (pair + i) * width + column, live & (pair + i < end))
            weights[i] = p.load_float(routes.weights, pair + i, pair + i < end)
            experts[i] = p.load_int(routes.experts, min(pair + i, end - 1))
        for i in range(SUM_BATCH):
            expert = experts[i]
            is_held = (pair + i < end) & (expert >= routes.first) & (expert < routes.first + routes.held)
            if is_held:  # the product of another rank's expert was never written
                is_biased, span = live & (biases.are_there != 0), p.quotient(expert * EXPERT_SPANS, routes.total)
                bias = p.load_4_floats(biases.down, (expert - routes.first) * width + column, is_biased)
                term = add_times(bias, results[i], _GAIN)
                for each in range(EXPERT_SPANS):
                    if each == span:
                        sums[each] = add_times(sums[each], term, weights[i])
        pair += SUM_BATCH
    left = add_partials(add_partials(sums[0], sums[1]), add_partials(sums[2], sums[3]))
    right = add_partials(add_partials(sums[4], sums[5]), add_partials(sums[6], sums[7]))
    p.store_4_floats(out, row * stride + column, add_times(residual, add_partials(left, right), ONE), live)


class MoeLayer:
    """Holds the weights of one `Experts` operation and launches its kernels."""

    def __init__(self, op: Experts, storage: Storage, real_rows: torch.Tensor) -> None:
        experts, width = len(op.held), op.down.columns
        if op.scores.width > MAX_EXPERTS:
            raise ValueError(f"the GPU kernels take at most {MAX_EXPERTS} experts, not {op.scores.width}")
        if op.out.width % TILE_ROWS:
            raise ValueError(f"on a GPU an expert must have a multiple of {TILE_ROWS} outputs, not {op.out.width}")
        self._op, self._storage, self._real_rows, self._out = op, storage, real_rows, storage.rows(op.out)
        *self._ups, self._down = (storage.packed(each, experts) for each in (*stacks(op.ups), (op.down,)))
        self._biases = Biases()
        if op.biases:
            gate, up, down = map(storage.vector, op.biases)
            self._biases = Biases(gate, up, down, 1)
        is_gelu = int(op.activation == "gelu_tanh")
        self._activation = Activation(
            op.alpha, op.limit or math.inf, float(bool(op.limit)), is_gelu, int(bool(op.gate)), *op.caps or (0, 0)
        )
        by = op.routing
        self._sigmoids = Sigmoids(storage.vector(by.bias), by.groups, by.used_groups) if by else Sigmoids()
        self._scales = None if op.scales is None else storage.vector(op.scales)
        self.input_forms = {input_form(part.type) for part in self._ups}

        self._room = storage.most_rows(op.x)
        pairs = self._room * op.used
        words = {"partials": pairs * max(2 * width, op.out.width), "activated": pairs * width // 2}
        words |= {"pair experts": pairs, "pair weights": pairs, "group counts": 1 + experts}
        words |= {"group tiles": 2 * most_tiles(pairs, experts, SMALL_TILE), "group members": experts * self._room}
        for name, count in words.items():
            storage.reserve(name, count)
        tiles = {tile_pairs_for(count, op.scores.width) for count in (op.used, pairs)}
        matmuls = [expert_matmul.KERNELS[part.type, tile] for part in (*self._ups, self._down) for tile in tiles]
        self.kernels = [route, activate_pairs, add_experts, *matmuls]
        if any(part.order is not None for part in (*self._ups, self._down)):
            storage.reserve(ordering.SCRATCH, pairs * max(op.x.width, width) // 2)
            self.kernels.append(order_for_experts)

    def launch(self, count: int, inputs: Mapping[int, torch.Tensor], scores: Source) -> None:
        """`inputs` has the rows of x in each of `input_forms`."""
        try:
            self._launch(count, inputs, scores)
        except Exception:
            self._storage.scratch["group counts"].zero_()  # or the next step would overfill the groups
            raise

    def _launch(self, count: int, inputs: Mapping[int, torch.Tensor], scores: Source) -> None:
        op, scratch, down = self._op, self._storage.scratch, self._down
        experts, width, pairs, products = op.scores.width, op.down.columns, count * op.used, scratch["partials"]
        routes = Routes(
            self._real_rows,
            op.used,
            scratch["pair experts"],
            scratch["pair weights"],
            experts,
            op.held.start,
            len(op.held),
        )
        tables = scratch["group counts"], scratch["group tiles"], scratch["group members"]
        groups = Groups(*tables, self._room, len(op.held), tile_pairs_for(pairs, experts))
        threads, summed = -(-experts // 32) * 32, op.used if op.renormalises else 0 if op.routing else experts
        weighing: dict[str, Any] = {"summed": summed, "scales": self._scales, "has_scales": int(op.scales is not None)}
        route.launch(
            (count,), threads, 8 * threads, scores=scores, by=self._sigmoids, routes=routes, groups=groups, **weighing
        )

        for index, part in enumerate(self._ups):
            x, out = inputs[input_form(part.type)], products[index * width :]
            operands = Operands.of(part, width, x, stride_of(op.x), pairs, out, 2 * width)
            self._multiply(part, operands, routes, groups, op.used)
        shared: dict[str, Any] = {"products": products, "routes": routes, "biases": self._biases}
        activated = Target(scratch["activated"], width, input_form(down.type))
        activate_pairs.launch(*by_parts(pairs, width), width=width, how=self._activation, out=activated, **shared)

        operands = Operands.of(down, op.out.width, activated.data, width, pairs, products, op.out.width)
        self._multiply(down, operands, routes, groups, 1)
        shared |= {"width": op.out.width, "groups": groups, "out": self._out, "stride": stride_of(op.out)}
        add_experts.launch(*by_parts(count, op.out.width), adds=int(op.residual), **shared)

    def _multiply(self, part: Packed, operands: Operands, routes: Routes, groups: Groups, row_pairs: int) -> None:
        if part.order is not None:
            width, out = part.order.shape[1], self._storage.scratch[ordering.SCRATCH]
            where = {"x": operands.x, "x_stride": operands.x_stride, "orders": part.order, "width": width, "out": out}
            order_for_experts.launch(*by_parts(operands.tokens, width), row_pairs=row_pairs, routes=routes, **where)
            operands, row_pairs = operands._replace(x=out, x_stride=width), 1
        expert_matmul.multiply(part, operands, groups, row_pairs)
