"""Compares each operation on its own with its reference."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, Inserted, ModelRunner, SequenceChunk, arrived
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.ops import Buffer, Op
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.reference.comparisons.backend import Backend, floats, random_weight, require_close, require_equal
from warmslot.kernels.sampler_io import NO_EDITS, Edits, SamplerInput, SamplerParams, Step, mask_of

F16_TOLERANCE = 4e-3
"""The tolerance wherever a value passes through f16."""


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    window: int = 0
    is_normed: bool = False
    sliding: bool = False
    has_sinks: bool = False
    rotated: int = 0  # how many channels RoPE rotates; 0 for all
    norms_values: bool = False

    def __str__(self) -> str:
        name = f"{self.queries} on {self.keys} heads of {self.size}" + f", window {self.window}" * bool(self.window)
        name += " in a sliding-window cache" * self.sliding + ", sinks" * self.has_sinks
        return name + f", {self.rotated} rotated" * bool(self.rotated)

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.keys) * self.size


def blank_batch(count: int, position: int = 0) -> list[SequenceChunk]:
    return [SequenceChunk([0] * count, position, [0] * pages_for(position + count))]


def room_for(rows: int) -> EngineLimits:
    return EngineLimits(rows, 1, rows, 1)


def read_pages(runner: ModelRunner, pages: Sequence[int], tokens: int) -> list[bytes]:
    """Returns the blobs of the pages that hold a sequence's first tokens."""
    return [runner.read_rows(pages[i], min(PAGE_TOKENS, tokens - i * PAGE_TOKENS)) for i in range(pages_for(tokens))]


def embed(backend: Backend, kind: WeightType, width: int) -> None:
    rng, out, tokens = np.random.default_rng(0), Buffer(width), [0, 7, 8, 29, 76]
    with backend.references([ops.Embed(random_weight(rng, kind, 77, width), out)], room_for(len(tokens))) as pair:
        pair.compare([SequenceChunk(tokens, 0, [0])], {}, out, 5e-4 * backend.multiplies_f16)


def inserted_rows(backend: Backend, kind: WeightType | None, width: int) -> None:
    rng, out = np.random.default_rng(0), Buffer(width)

    def chunk(length: int, indexes: Sequence[int]) -> SequenceChunk:
        indexes = indexes if kind else range(length)
        inserted = Inserted(np.array(indexes, np.int32), floats(rng, len(indexes), width)) if indexes else None
        return SequenceChunk(range(3, 3 + length), 0, [0], inserted=inserted)

    op_list = [ops.Embed(random_weight(rng, kind, 77, width) if kind else None, out)]
    with backend.references(op_list, EngineLimits(12, 3, 6, 1)) as pair:
        for batch in [chunk(2, []), chunk(6, [1, 2, 5]), chunk(3, [0])], [chunk(1, [0])], [chunk(3, [])]:
            pair.compare(batch, {}, out, 5e-4 * backend.multiplies_f16)


def inserted_columns(backend: Backend, width: int) -> None:
    """Rows that are wider than the embeddings fill further buffers, and leave nothing there for later steps."""
    rng, outs = np.random.default_rng(0), [Buffer(width) for _ in range(3)]
    op_list: list[Op] = [ops.Embed(random_weight(rng, "f16", 77, width), outs[0])]
    op_list += [ops.InsertedColumns(at * width, outs[at]) for at in (1, 2)]
    with backend.references(op_list, EngineLimits(6, 2, 4, 1)) as pair:
        for indexes in [0, 2, 3], [1], [], []:
            inserted = Inserted(np.array(indexes, np.int32), floats(rng, len(indexes), 3 * width)) if indexes else None
            pair.run([*blank_batch(2), SequenceChunk([5] * 4, 0, [0], inserted=inserted)], {})
            for out in outs:
                require_close(pair.tested.read(out, 6), pair.reference.read(out, 6), 5e-4 * backend.multiplies_f16)


def rms_norm(backend: Backend, width: int) -> None:
    rng, x, out = np.random.default_rng(0), Buffer(width), Buffer(width)
    with backend.references([ops.RmsNorm(x, floats(rng, width), 1e-5, out)], room_for(4)) as pair:
        pair.compare(blank_batch(4), {x: floats(rng, 4, width) * np.array([[0], [1e-3], [1], [1e4]], "f")}, out, 1e-5)


def act_and_mul(backend: Backend, width: int) -> None:
    rng, x, out = np.random.default_rng(0), Buffer(2 * width), Buffer(width)
    with backend.references([ops.ActAndMul(x, out)], room_for(4)) as pair:
        pair.compare(blank_batch(4), {x: floats(rng, 4, x.width) * np.array([[0], [1], [10], [200]], "f")}, out, 1e-5)


def general_ops(backend: Backend, width: int) -> None:
    """Checks GELU, Scale, Add and SoftCap on all rows, on the sampled rows and inside HiddenStates."""

    def chain(x: Buffer) -> tuple[list[Op], list[Buffer]]:
        gated, summed, capped = (Buffer(width, x.sampled_only) for _ in range(3))
        sums: list[Op] = [ops.ActAndMul(x, gated, "gelu_tanh"), ops.Scale(gated, -2.5, summed), ops.Add(gated, summed)]
        return [*sums, ops.SoftCap(summed, 5.0, capped), ops.Scale(capped, 0.3, capped)], [summed, capped]

    x, sampled = Buffer(2 * width), Buffer(2 * width, sampled_only=True)
    (for_all, outs), (for_sampled, sampled_outs), (hidden, (_, hidden_out)) = chain(x), chain(sampled), chain(x)
    op_list = [*for_all, ops.SelectSampled(x, sampled), *for_sampled, ops.HiddenStates(x, tuple(hidden), hidden_out)]
    values = floats(np.random.default_rng(0), 5, x.width)
    values[:, :width] *= np.array([[0], [200], [10], [0.01], [1]], "f")
    batch = [SequenceChunk([0] * count, 0, [page], SamplerInput()) for page, count in enumerate((3, 2))]
    with backend.references(op_list, EngineLimits(5, 2, 3, 2)) as pair:
        for out in *outs, *sampled_outs:
            pair.compare(batch, {x: values}, out, 1e-5)
        tested, together = pair.tested, pair.tested.read(outs[-1], 5)[-1].tobytes()
        tested.write(x, values[-1:])
        tested.submit(blank_batch(1))
        read_hidden = tested.fetch_states()
        tested.collect()
        alone = tested.read(outs[-1], 1).tobytes(), read_hidden().tobytes()
    require_equal(alone, (together, together), "a row's results alone, as a hidden state and in a batch")


def sigmoid_gate(backend: Backend, width: int) -> None:
    rng, x, wide, narrow, out = np.random.default_rng(0), Buffer(width), Buffer(width), Buffer(1), Buffer(width)
    op_list = [ops.SigmoidGate(x, wide, out), ops.SigmoidGate(x, narrow, out, residual=True)]
    inputs = {each: floats(rng, 3, each.width) * np.array([[1], [10], [200]], "f") for each in (wide, narrow)}
    with backend.references(op_list, room_for(3)) as pair:
        pair.compare(blank_batch(3), inputs | {x: floats(rng, 3, width), out: floats(rng, 3, width)}, out, 1e-5)


def rope_axes(backend: Backend, width: int) -> None:
    rng, out = np.random.default_rng(0), Buffer(width)
    op_list = [ops.RopeAngles(rng.random(width // 2, np.float32), 1.0, out, tuple(i % 3 for i in range(width // 2)))]
    placed = SequenceChunk([0] * 3, 5, [0], coordinates=rng.integers(1000, size=(3, 3), dtype=np.int32))
    with backend.references(op_list, EngineLimits(6, 3, 64, 1)) as pair:
        pair.compare([*blank_batch(2, 7), placed, *blank_batch(1, 60)], {}, out, 1e-5)
        pair.compare(blank_batch(4, 9), {}, out, 1e-5)


def rope_angles(backend: Backend, head_size: int) -> None:
    rng, out = np.random.default_rng(0), Buffer(head_size)
    op_list = [ops.RopeAngles(rng.random(head_size // 2, np.float32), 1.2, out)]
    with backend.references(op_list, EngineLimits(4, 2, 1 << 18, 1)) as pair:
        pair.compare(blank_batch(2) + blank_batch(1, (1 << 18) - 1), {}, out, 1e-5)


def select_sampled(backend: Backend, width: int) -> None:
    x, out = Buffer(width), Buffer(width, sampled_only=True)
    batch = [
        SequenceChunk([0] * 3, 0, [0], SamplerInput()),
        SequenceChunk([0] * 2, 0, [1]),
        SequenceChunk([0], 0, [2], SamplerInput()),
    ]
    with backend.references([ops.SelectSampled(x, out)], EngineLimits(6, 3, 3, 3)) as pair:
        pair.compare(batch, {x: floats(np.random.default_rng(0), 6, width)}, out, 0)


def matmul(
    backend: Backend,
    parts: Sequence[tuple[WeightType, int]],
    columns: int,
    token_counts: Sequence[int],
    adds: bool = False,
) -> None:
    """`parts` has the type and the rows of each stacked weight. With `adds` there are a bias and a residual."""
    rng, x, out = np.random.default_rng(0), Buffer(columns), Buffer(sum(rows for _, rows in parts))
    weights = tuple(random_weight(rng, kind, rows, columns) for kind, rows in parts)
    op = ops.Matmul(x, weights, out, floats(rng, out.width) if adds else None, residual=adds)
    with backend.references([op], room_for(max(token_counts))) as pair:
        for count in token_counts:
            values = floats(rng, count, columns)
            if backend.multiplies_f16:  # so that bf16's coarse rounding cannot hide a fault
                values = torch.tensor(values).bfloat16().float().numpy()
            inputs = {x: values, out: floats(rng, count, out.width)}
            pair.compare(blank_batch(count), inputs, out, F16_TOLERANCE if backend.multiplies_f16 else 1e-4)


def attention_ops(rng: np.random.Generator, heads: Heads) -> tuple[list[Op], KvShape, Buffer, Buffer]:
    """Returns the operations of the second of two layers, their KV shape, their input and their output."""
    qkv, angles, out = Buffer(heads.qkv_width), Buffer(heads.rotated or heads.size), Buffer(heads.queries * heads.size)
    query_norm, key_norm = (floats(rng, heads.size, mean=1, deviation=0.25) if heads.is_normed else None for _ in "qk")
    sinks = floats(rng, heads.queries, mean=1, deviation=2) if heads.has_sinks else None
    op_list: list[Op] = [ops.RopeAngles(rng.random(angles.width // 2, np.float32), 1.1, angles)]
    store = ops.RopeStore(qkv, angles, 1, heads.queries, query_norm, key_norm, 1e-6, heads.sliding)
    op_list += [replace(store, norms_values=heads.norms_values)]
    op_list += [ops.Attention(qkv, 1, heads.queries, out, heads.window, heads.sliding, sinks)]
    ring = (2, heads.window) if heads.sliding else (0, 0)
    return op_list, KvShape.uniform(2, heads.keys, heads.size, *ring), qkv, out


def random_state(rng: np.random.Generator, kv: KvShape, position: int) -> bytes:
    window = floats(rng, (kv.state_blob_bytes(position) - kv.recurrent_bytes) // 2).astype(np.float16)
    return floats(rng, kv.recurrent_bytes // 4).tobytes() + window.tobytes()


def attention(backend: Backend, heads: Heads, steps: Sequence[Sequence[int]], first_page: int = 0) -> None:
    """Each step adds the given numbers of tokens to the sequences. Pages are shuffled, and windows start as NaN."""
    rng = np.random.default_rng(0)
    op_list, kv, qkv, out = attention_ops(rng, heads)
    lengths, context = [0] * len(steps[0]), max(map(sum, zip(*steps, strict=True)))
    tables = first_page + rng.permutation(len(lengths) * pages_for(context)).reshape(len(lengths), -1)
    states = len(lengths) * heads.sliding
    limits = EngineLimits(max(map(sum, steps)), len(lengths), context, first_page + tables.size, states)
    with backend.references(op_list, limits, kv) as pair:
        for state in range(states):
            for position in kv.window - 1, kv.window + PAGE_TOKENS - 2:
                pair.tested.write_state(state, position, b"\xff" * kv.state_blob_bytes(position))
        for step in steps:
            batch = [
                SequenceChunk([0] * count, lengths[i], tables[i].tolist(), state=(len(step) - 1 - i) * heads.sliding)
                for i, count in enumerate(step)
            ]
            pair.compare(batch, {qkv: floats(rng, sum(step), qkv.width)}, out, F16_TOLERANCE)
            lengths = [length + count for length, count in zip(lengths, step, strict=True)]


def query_scales(backend: Backend, heads: Heads) -> None:
    """The queries are scaled by their position up to the context's end, and the keys are not."""
    rng, scale = np.random.default_rng(0), ops.QueryScale(0.5, 0.7, 3)
    op_list, kv, qkv, out = attention_ops(rng, heads)
    op_list = [replace(op, query_scale=scale) if isinstance(op, ops.RopeStore) else op for op in op_list]
    with backend.references(op_list, EngineLimits(7, 2, 7, 2), kv) as pair:
        for batch in blank_batch(4), [*blank_batch(3, 4), SequenceChunk([0] * 4, 0, [1])]:
            rows = sum(len(chunk.tokens) for chunk in batch)
            pair.compare(batch, {qkv: floats(rng, rows, qkv.width)}, out, F16_TOLERANCE)


def moving_pages(backend: Backend, heads: Heads, first_page: int = 0) -> None:
    """Rows that were written, copied and shifted read back as the reference's do, and are attended to alike."""
    rng = np.random.default_rng(0)
    op_list, kv, qkv, out = attention_ops(rng, heads)
    op_list += [replace(op, qkv=Buffer(qkv.width), layer=0) for op in op_list if isinstance(op, ops.RopeStore)]
    blob = floats(rng, PAGE_TOKENS * kv.token_bytes // 2).astype(np.float16).tobytes()
    written, copied, shifted = first_page + 2, first_page, first_page + 1
    with backend.references(op_list, EngineLimits(1, 1, 3 * PAGE_TOKENS, first_page + 3), kv) as pair:
        for each in pair:
            each.write_rows(written, 0, blob[: 5 * kv.token_bytes])
            each.write_rows(written, 5, memoryview(blob)[5 * kv.token_bytes :])
            each.copy_page(written, copied)
            each.write_rows(shifted, 0, blob[: 3 * kv.token_bytes], 100_003)
            each.write_rows(shifted, 3, blob[: 4 * kv.token_bytes], -7)
        require_equal(pair.tested.read_rows(copied, PAGE_TOKENS), blob, "a page and the blob that it was made of")
        evicted = pair.tested.queue_read(copied, PAGE_TOKENS)
        pair.tested.write_rows(copied, 0, bytes(len(blob)))
        require_equal(bytes(arrived(evicted)), blob, "a page that was evicted and its blob")
        pair.tested.write_rows(copied, 0, blob)
        inputs = {op.qkv: floats(rng, 1, qkv.width) for op in op_list if isinstance(op, ops.RopeStore)}
        pair.compare([SequenceChunk([0], PAGE_TOKENS + 7, [copied, shifted])], inputs, out, F16_TOLERANCE)
        found, expected = (np.frombuffer(each.read_rows(shifted, 8), np.float16).astype(np.float32) for each in pair)
        require_close(found, expected, F16_TOLERANCE)


def sampling(backend: Backend, vocab_size: int) -> None:
    rng, logits = np.random.default_rng(0), Buffer(vocab_size, sampled_only=True)
    edited = rng.permutation(vocab_size)[:9].astype(np.int32)
    edits = Edits(edited[:2], np.array([-math.inf, 2], "f")), Edits(edited, floats(rng, 9)), NO_EDITS
    filters = Step.BIAS, Step.PENALTIES, Step.TOP_N_SIGMA, Step.TOP_K, Step.TYP_P, Step.TOP_P, Step.MIN_P, Step.XTC
    draws = [
        SamplerInput(SamplerParams(top_logprobs=5)),
        SamplerInput(SamplerParams((Step.TEMPERATURE,), 1, temperature=0.7, top_logprobs=0)),
        SamplerInput(SamplerParams((Step.MIROSTAT_2,), 2, top_logprobs=3, post_sampling=True), mu=7.0),
        SamplerInput(
            SamplerParams((Step.MIN_P, Step.ADAPTIVE_P), 5, min_p=0.05, top_logprobs=3, post_sampling=True),
            adapted_target=0.1,
        ),
        SamplerInput(SamplerParams((Step.ADAPTIVE_P,), 6, top_logprobs=3), adapted_target=0.4),
        SamplerInput(
            SamplerParams((Step.BIAS, Step.TOP_K), 4, top_k=9, top_logprobs=20, post_sampling=True),
            mask=mask_of([*range(32), *range(64, vocab_size, 3)][:vocab_size], vocab_size),
        ),
        SamplerInput(
            SamplerParams(filters, 3, 1.3, 4.0, 30, 0.99, 0.97, 1e-3, 1.0, 0.05, top_logprobs=20, post_sampling=True),
            1,
            edits,
        ),
    ]
    batch = [SequenceChunk([0], 0, [page], draw) for page, draw in enumerate(draws)]
    with backend.references([ops.Sample(logits)], EngineLimits(len(batch), len(batch), 1, len(batch))) as pair:
        for both in zip(*pair.run(batch, {logits: 3 * floats(rng, len(batch), vocab_size)}), strict=True):
            found, expected = (np.array([(drawn.token, drawn.logprob), *drawn.top]) for drawn in both)
            require_equal(found[:, 0].tolist(), expected[:, 0].tolist(), "the sampled or the likeliest tokens")
            require_close(found[:, 1], expected[:, 1], 1e-4)
            require_close(np.array([both[0].surprise]), np.array([both[1].surprise]), 1e-4)
