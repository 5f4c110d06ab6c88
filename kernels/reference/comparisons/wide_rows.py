"""Compares the operations that build and read the layers' inputs, which lie side by side in a wide row."""

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import Inserted, SequenceChunk
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.ops import Buffer
from warmslot.kernels.reference.comparisons.backend import Backend, floats, random_weight
from warmslot.kernels.reference.comparisons.operations import blank_batch, room_for


def parts_of_rows(backend: Backend, size: int) -> None:
    """A row has three parts of very different lengths. Each is normalised, and the last two are used."""
    rng, wide, normed = np.random.default_rng(0), Buffer(3 * size), Buffer(3 * size)
    gate, gated, out = Buffer(size), Buffer(size), Buffer(2 * size)
    op_list = [
        ops.RmsNorm(wide, floats(rng, size), 1e-5, normed),
        ops.ActAndMul(gate, gated, "gelu_tanh", normed, 2 * size),
        ops.CopyColumns(gated, 0, out, size, size),
        ops.CopyColumns(normed, size, out, 0, size),
    ]
    lengths = np.array([1, 1e-3, 100], np.float32).repeat(size)
    with backend.references(op_list, room_for(3)) as pair:
        pair.compare(
            blank_batch(3), {wide: floats(rng, 3, wide.width) * lengths, gate: floats(rng, 3, size)}, out, 1e-5
        )


def stand_in(backend: Backend, kind: WeightType) -> None:
    rng, stream, out = np.random.default_rng(0), Buffer(32), Buffer(96)
    op_list = [
        ops.Embed(random_weight(rng, kind, 77, each.width), each, token) for each, token in [(stream, None), (out, 41)]
    ]
    chunk = SequenceChunk([3, 4, 5], 0, [0], inserted=Inserted(np.array([1], np.int32), floats(rng, 1, stream.width)))
    with backend.references(op_list, room_for(3)) as pair:
        for each in stream, out:
            pair.compare([chunk], {}, each, 5e-4 * backend.multiplies_f16)
