"""Compares the operations that only encoders have with their references."""

from dataclasses import replace

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.ops import Buffer
from warmslot.kernels.paging import pages_for
from warmslot.kernels.reference.comparisons.backend import Backend, floats, random_weight
from warmslot.kernels.reference.comparisons.operations import (
    F16_TOLERANCE,
    Heads,
    attention_ops,
    blank_batch,
    room_for,
)


def rows(backend: Backend, width: int) -> None:
    rng, (x, looked_up, normed, activated) = np.random.default_rng(0), (Buffer(width) for _ in range(4))
    op_list = [
        ops.LookUp(floats(rng, 5, width), 1, looked_up),
        ops.LayerNorm(x, floats(rng, width), floats(rng, width), 1e-12, normed),
        ops.Activate(x, "gelu", activated),
    ]
    chunk = SequenceChunk([0] * 4, 0, [0], coordinates=np.array([[0, 4, 0], [1, 0, 0], [2, 3, 0], [3, 3, 0]], np.int32))
    values = floats(rng, 4, width, mean=2) * np.array([[1e-3], [-1], [3], [200]], np.float32)
    with backend.references(op_list, room_for(4)) as pair:
        for out in looked_up, normed, activated:
            pair.compare([chunk], {x: values}, out, 1e-5)


def rounded_matmul(backend: Backend, columns: int, count: int) -> None:
    """One input is parallel to a row of the weights, which gives the largest sum. Another has a lone outlier."""
    rng, x, out = np.random.default_rng(0), Buffer(columns), Buffer(72)
    weights = random_weight(rng, "f16", 40, columns), random_weight(rng, "f16", 32, columns)
    op, values = (
        ops.Matmul(x, weights, out, floats(rng, 72), residual=True, may_round=True),
        floats(rng, count, columns),
    )
    values[0], values[1], values[2] = weights[0].read()[0].view(np.float16), 0, values[2] / 1000
    values[2, 5] = 1
    with backend.references([op], room_for(count)) as pair:
        pair.compare(blank_batch(count), {x: values, out: floats(rng, count, 72)}, out, F16_TOLERANCE)


def symmetric_window(backend: Backend, heads: Heads, length: int) -> None:
    rng = np.random.default_rng(0)
    (*before, attend), kv, qkv, out = attention_ops(rng, heads)
    assert isinstance(attend, ops.Attention)
    op_list = [*before, replace(attend, is_two_way=True, is_symmetric=True)]
    chunk = SequenceChunk([0] * length, 0, range(pages_for(length)), two_way_end=length)
    with backend.references(op_list, EngineLimits(length, 1, length, pages_for(length)), kv) as pair:
        pair.compare([chunk], {qkv: floats(rng, length, qkv.width)}, out, 2 * F16_TOLERANCE)
