"""Checks whole decoders, as a backend fuses them: against the reference, and for batch invariance."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvShape, RecurrentShape
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.ops import Buffer, Op
from warmslot.kernels.paging import pages_for
from warmslot.kernels.reference.comparisons.backend import Backend, floats, random_weight, require_equal
from warmslot.kernels.reference.comparisons.moe import Mixture, experts_op
from warmslot.kernels.reference.comparisons.operations import Heads, read_pages
from warmslot.kernels.reference.comparisons.states import linear_attention_op
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams, Step

VOCAB_SIZE = 77


class Shape(NamedTuple):
    kind: WeightType
    heads: Heads
    hidden_size: int
    ffn_size: int
    layers: int = 2  # the recurrent ones come first, and then one in the sliding-window cache if the heads say so
    recurrent: RecurrentShape = RecurrentShape()
    mixture: Mixture | None = None  # experts beside a gated feed-forward, as in Qwen3.5
    format: KvFormat = KvFormat()


def decoder_ops(shape: Shape) -> tuple[list[Op], KvShape, Buffer]:
    """Returns the operations, their KV shape, and the logits, which no operation samples."""
    rng, (kind, heads, hidden_size, ffn_size, layers, recurrent, mixture, _) = np.random.default_rng(0), shape
    stream, angles = Buffer(hidden_size), Buffer(heads.rotated or heads.size)
    op_list: list[Op] = [ops.Embed(random_weight(rng, kind, VOCAB_SIZE, hidden_size), stream)]
    op_list.append(ops.RopeAngles(rng.random(angles.width // 2, np.float32), 1.0, angles))

    def project(x: Buffer, width: int, onto: Buffer | None = None) -> Buffer:
        out, weight = onto or Buffer(width, x.sampled_only), random_weight(rng, kind, width, x.width)
        op_list.append(ops.Matmul(x, (weight,), out, None if onto else floats(rng, width, deviation=0.25), bool(onto)))
        return out

    def normed(x: Buffer) -> Buffer:
        weight = floats(rng, x.width, mean=1, deviation=0.25)
        op_list.append(ops.RmsNorm(x, weight, 1e-5, out := Buffer(x.width, x.sampled_only)))
        return out

    def attend(x: Buffer, layer: int, sliding: bool) -> Buffer:
        gate = project(x, heads.queries * heads.size) if recurrent.layers else None
        qkv, mixed = project(x, heads.qkv_width), Buffer(heads.queries * heads.size)
        sinks, window = floats(rng, heads.queries) if heads.has_sinks else None, heads.window
        op_list.append(ops.RopeStore(qkv, angles, layer, heads.queries, sliding=sliding))
        op_list.append(ops.Attention(qkv, layer, heads.queries, mixed, window, sliding, sinks))
        if gate:
            op_list.append(ops.SigmoidGate(mixed, gate, mixed := Buffer(mixed.width)))
        return mixed

    def recur(x: Buffer, layer: int) -> Buffer:
        op = linear_attention_op(rng, recurrent, layer)
        op_list.append(replace(op, x=project(x, op.x.width)))
        return op.out

    def feed_forward(x: Buffer, onto: Buffer) -> None:
        op_list.append(ops.ActAndMul(project(x, 2 * ffn_size), gated := Buffer(ffn_size, x.sampled_only)))
        if mixture:
            op_list.append(experts_op(rng, mixture, x, project(x, mixture.experts), onto))
            op_list.append(ops.SigmoidGate(project(gated, hidden_size), project(x, 1), onto, residual=True))
        else:
            project(gated, hidden_size, onto)

    for layer in range(layers):
        x, own = normed(stream), layer - recurrent.layers
        mixed = recur(x, layer) if own < 0 else attend(x, max(own - heads.sliding, 0), heads.sliding and not own)
        project(mixed, hidden_size, stream)
        if layer == layers - 1:
            op_list.append(ops.SelectSampled(stream, stream := Buffer(hidden_size, sampled_only=True)))
        feed_forward(normed(stream), stream)
    logits = project(normed(stream), VOCAB_SIZE)
    sliding = int(heads.sliding)
    paged = layers - recurrent.layers - sliding
    kv = KvShape.uniform(paged, heads.keys, heads.size, sliding, sliding * heads.window, recurrent, shape.format)
    return op_list, kv, logits


def _text(length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(VOCAB_SIZE, size=length).tolist()


def matches_reference(backend: Backend, shape: Shape, length: int) -> None:
    (op_list, kv, logits), pages = decoder_ops(shape), list(reversed(range(pages_for(length + 1))))
    tolerance = 0.05 if shape.kind == "bf16" else 0.01
    with backend.references(op_list, EngineLimits(length, 1, length + 1, len(pages), int(kv.has_state)), kv) as pair:
        pair.compare([SequenceChunk(_text(length), 0, pages, SamplerInput())], {}, logits, tolerance)
        pair.compare([SequenceChunk([5], length, pages, SamplerInput())], {}, logits, tolerance)


def is_exact(backend: Backend, shape: Shape, alone: Sequence[int], together: Sequence[tuple[int, int]]) -> None:
    """A text's KV and last logits have the same bits when it runs alone as in other pages beside another text.

    `alone` has the sizes of its chunks. `together` has each step's chunk size for both texts, and is repeated.
    """
    (op_list, kv, logits), text = decoder_ops(shape), _text(sum(alone))
    context = len(text) * max(other for _, other in together)
    tables = np.random.default_rng(0).permutation(3 * pages_for(context)).reshape(3, -1).tolist()
    limits = EngineLimits(max(*alone, *map(sum, together)), 2, context, 3 * pages_for(context), 3 * kv.has_state)
    with closing(backend.build(op_list, kv, limits)) as tested:

        def outcome(sizes: Sequence[tuple[int, int]], pages: list[int], state: int) -> tuple[bytes, list[bytes]]:
            done, others_done, steps = 0, 0, cycle(sizes)
            while done < len(text):
                size, other = next(steps)
                second = SequenceChunk(_text(other, done), others_done, tables[2], SamplerInput(), 2 * kv.has_state)
                beside = [second] if other else []
                tested.run([*beside, SequenceChunk(text[done : done + size], done, pages, SamplerInput(), state)])
                done, others_done = done + size, others_done + other
            blobs = read_pages(tested, pages, len(text))
            if kv.has_state:
                blobs.append(tested.read_state(state, len(text)))
            last_logits = tested.read(logits, len(beside) + 1)[-1]
            if not last_logits.std() > 0:
                raise AssertionError("the logits are all alike, or NaN")
            return last_logits.tobytes(), blobs

        lone = outcome([(size, 0) for size in alone], tables[0], 0)
        batched = outcome(together, tables[1], int(kv.has_state))
    require_equal(batched[1], lone[1], "the KV of a lone and of a batched sequence")
    require_equal(batched[0], lone[0], "the logits of a lone and of a batched sequence")


def passes_tokens_on(backend: Backend, shape: Shape, steps: int) -> None:
    """Submitting ahead, as far as the backend allows, changes no draw. Two sequences swap rows at every step."""
    op_list, kv, logits = decoder_ops(shape)
    params, starts = SamplerParams((Step.TEMPERATURE,), temperature=1.0, top_logprobs=1), (3, 50)
    limits = EngineLimits(2, 2, steps, 2, 2 * kv.has_state)
    with closing(backend.build([*op_list, ops.Sample(logits)], kv, limits)) as tested:

        def batch(step: int, tokens: Sequence[int]) -> list[SequenceChunk]:
            """`tokens` are in the order of the step before."""
            return [
                SequenceChunk([tokens[1 - i]], step, [own], SamplerInput(params, 2 * step + i), own * kv.has_state)
                for i, own in enumerate([step % 2, 1 - step % 2])
            ]

        expected = [tested.run(batch(0, starts))]
        for step in range(1, steps):
            expected.append(tested.run(batch(step, [drawn.token for drawn in expected[-1]])))

        found = []
        tested.submit(batch(0, starts))
        for step in range(1, steps):
            if tested.steps_in_flight > 1:
                tested.submit(batch(step, [~0, ~1]))
                found.append(tested.collect())
            else:
                found.append(tested.collect())
                tested.submit(batch(step, [drawn.token for drawn in found[-1]]))
        require_equal([*found, tested.collect()], expected, "the draws of overlapped and of separate steps")
