"""Compares the layers that keep a state with their references, and checks that states can be copied and restored."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape, RecurrentShape
from warmslot.kernels.ops import Buffer
from warmslot.kernels.paging import pages_for
from warmslot.kernels.reference.comparisons.backend import Backend, floats, require_close, require_equal
from warmslot.kernels.reference.comparisons.operations import F16_TOLERANCE, Heads, attention_ops, random_state


def linear_attention_op(rng: np.random.Generator, shape: RecurrentShape, layer: int) -> ops.LinearAttention:
    """Returns a layer in which some heads forget at once, and some hardly at all."""
    heads, width = shape.value_heads, shape.value_heads * shape.value_size
    op = ops.LinearAttention(
        Buffer(shape.input_floats),
        layer,
        floats(rng, shape.taps, shape.channels, deviation=0.5),
        -np.exp(floats(rng, heads)),
        rng.permutation(np.linspace(-7, 1, heads, dtype=np.float32)),
        floats(rng, shape.value_size, mean=1, deviation=0.25),
        1e-6,
        tuple(rng.permutation(np.arange(heads) % shape.key_heads).tolist()),
        Buffer(width),
    )
    if shape.is_mamba:
        return replace(op, norm=None, bias=floats(rng, shape.channels, deviation=0.25), skip=floats(rng, heads))
    return op


def linear_attention(
    backend: Backend, shape: RecurrentShape, steps: Sequence[Sequence[int]], has_sigmoid_gate: bool = False
) -> None:
    """Checks the last layer. Each step adds the given numbers of tokens to the sequences, whose states start as NaN.

    State 0 belongs to no sequence, so no row that pads a batch may change it.
    """
    rng, kv = np.random.default_rng(0), KvShape.uniform(1, 1, 16, recurrent=shape)
    op = replace(linear_attention_op(rng, shape, shape.layers - 1), has_sigmoid_gate=has_sigmoid_gate)
    lengths = [0] * len(steps[0])
    context, idle = max(map(sum, zip(*steps, strict=True))), random_state(rng, kv, 9)
    limits = EngineLimits(max(map(sum, steps)) + 1, len(lengths) + 1, context, 1, len(lengths) + 1)
    with backend.references([op], limits, kv) as pair:
        for state in range(limits.states):
            pair.tested.write_state(state, 9, b"\xff" * len(idle) if state else idle)
        for step in steps:
            batch = [
                SequenceChunk([0] * count, lengths[i], [0] * pages_for(context), state=len(step) - i)
                for i, count in enumerate(step)
                if count
            ]
            pair.compare(batch, {op.x: floats(rng, sum(step), op.x.width)}, op.out, 1e-3)
            lengths = [length + count for length, count in zip(lengths, step, strict=True)]
        for state, length in enumerate(reversed(lengths), 1):
            found, expected = (np.frombuffer(each.read_state(state, length), np.float32) for each in pair)
            require_close(found[-shape.layer_floats :], expected[-shape.layer_floats :], 1e-4)
        require_equal(pair.tested.read_state(0, 9), idle, "an idle state before and after the steps")


def moving_states(backend: Backend, heads: Heads, shape: RecurrentShape, positions: Sequence[int]) -> None:
    """A state that was written and copied reads back bit for bit, and goes on as the reference's does."""
    rng = np.random.default_rng(0)
    op_list, kv, qkv, out = attention_ops(rng, heads)
    kv, op = replace(kv, recurrent=shape), linear_attention_op(rng, shape, 0)
    context = max(positions) + 2
    with backend.references([*op_list, op], EngineLimits(2, 1, context, 1, 3), kv) as pair:
        for position in positions:
            blob = random_state(rng, kv, position)
            for each in pair:
                each.write_state(2, position, memoryview(blob))
                each.copy_state(2, 1, position)
            inputs = {qkv: floats(rng, 2, qkv.width), op.x: floats(rng, 2, op.x.width)}
            require_equal(pair.tested.read_state(1, position), blob, "a copied state and its source's blob")
            chunk = SequenceChunk([0, 0], position, [0] * pages_for(context), state=1)
            pair.compare([chunk], inputs, out, F16_TOLERANCE)
            require_close(pair.tested.read(op.out, 2), pair.reference.read(op.out, 2), 1e-3)
            require_equal(pair.tested.read_state(2, position), blob, "a state before and after its copy went on")
