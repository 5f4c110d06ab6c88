"""Compares the convolutions and the n-grams, which read a sequence's history, with their references."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import HistoryShape, KvShape
from warmslot.kernels.ops import Buffer
from warmslot.kernels.paging import pages_for
from warmslot.kernels.reference.comparisons.backend import Backend, floats, random_weight, require_close, require_equal


def looking_back(backend: Backend, width: int, steps: Sequence[Sequence[int]]) -> None:
    """Each step adds the given numbers of tokens to the sequences, whose states start as NaN.

    After each step, the first sequence goes on from a blob of its state, and the last one from a copy.
    """
    rng, x, outs = np.random.default_rng(0), Buffer(width + 64), [Buffer(width), Buffer(width + 32), Buffer(128)]
    hashing = ops.NgramHashing((2**50 + 1, 2**45 + 7, 12345), (7, 11, 13, 17), (0, 7, 18, 31), 2, 0)
    op_list = [
        ops.Convolve(x, floats(rng, 3, width), 0, outs[0], dilation=3, has_silu=True, residual=True),
        ops.Convolve(x, floats(rng, 4, width), width, outs[1], first=32, to=32, gain=0.4, heads=2),
        ops.LookUpNgrams(random_weight(rng, "q8_0", 48, 32), hashing, outs[2]),
    ]
    kv = replace(KvShape.uniform(1, 1, 16), history=HistoryShape(6, 2 * width, has_tokens=True))
    lengths, context = [0] * len(steps[0]), max(map(sum, zip(*steps, strict=True)))
    *states, spare = range(len(lengths) + 1)
    with backend.references(
        op_list, EngineLimits(max(map(sum, steps)) + 1, spare + 1, context, 1, spare + 1), kv
    ) as pair:
        unset = np.full((6, kv.history.row_floats), np.nan, np.float32)
        unset[:, 0] = 1
        for state in *states, spare:
            pair.tested.write_state(state, 9, unset.tobytes())
        for step in steps:
            batch = [
                SequenceChunk(rng.integers(6, size=count).tolist(), length, [0] * pages_for(context), state=state)
                for count, length, state in zip(step, lengths, states, strict=True)
            ]
            pair.run(batch, {each: floats(rng, sum(step), each.width) for each in (x, *outs)})
            for out in outs:
                require_close(pair.tested.read(out, sum(step)), pair.reference.read(out, sum(step)), 1e-4)
            lengths = [chunk.end for chunk in batch]
            found, expected = (each.read_state(states[0], lengths[0]) for each in pair)
            require_equal(found, expected, "a history and its reference's")
            for each in pair:
                each.write_state(spare, lengths[0], each.read_state(states[0], lengths[0]))
                each.copy_state(states[-1], states[0], lengths[-1])
            spare, states[0], states[-1] = states[-1], spare, states[0]
