"""Compares products with weights that have their columns in an order of their own, and factors for their rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.ops import Buffer
from warmslot.kernels.reference.comparisons.backend import Backend, floats, random_weight, with_factors
from warmslot.kernels.reference.comparisons.operations import F16_TOLERANCE, blank_batch, room_for
from warmslot.kernels.weights import Weight


def in_act_order(rng: np.random.Generator, weight: Weight, experts: int = 1) -> Weight:
    order = np.stack([rng.permutation(weight.columns) for _ in range(experts)]).astype(np.int32)
    return replace(weight if weight.has_factors else with_factors(rng, weight), read_order=lambda: order)


def matmul(backend: Backend, kind: WeightType, columns: int, token_counts: Sequence[int]) -> None:
    """Two weights with different orders lie between others, of which the last two are multiplied as one."""
    rng, x, sizes = np.random.default_rng(0), Buffer(columns), (16, 32, 16, 16, 19)
    a, b, c, d, e = (random_weight(rng, kind, rows, columns) for rows in sizes)
    weights = a, in_act_order(rng, b), in_act_order(rng, c), d, e if e.has_factors else with_factors(rng, e)
    op = ops.Matmul(x, weights, out := Buffer(sum(sizes)), residual=True)
    with backend.references([op], room_for(max(token_counts))) as pair:
        for count in token_counts:
            inputs = {x: floats(rng, count, columns), out: floats(rng, count, out.width)}
            pair.compare(blank_batch(count), inputs, out, F16_TOLERANCE if backend.multiplies_f16 else 1e-4)
