"""A decoder with Gemma's kind of block, whose layers differ in their KV, as the CUDA backend fuses it."""

from collections import Counter
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from tests.cuda.parts import CUDA, FAST
from warmslot.kernels import ops
from warmslot.kernels.cuda import fast_prefill
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.cuda.runtime import device, step_inputs
from warmslot.kernels.cuda.runtime.kernel import Kernel
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvHeads, KvShape
from warmslot.kernels.ops import Buffer
from warmslot.kernels.reference.comparisons import mixed_kv, operations
from warmslot.kernels.reference.comparisons.backend import floats, random_weight, require_close
from warmslot.kernels.reference.comparisons.operations import F16_TOLERANCE, Heads, attention_ops
from warmslot.kernels.sampler_io import SamplerInput

pytestmark = pytest.mark.slow

HIDDEN_SIZE, WINDOW, TEXT = 32, 2, [7, 30, 2, 11]


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    rotated: int
    sliding: bool = False
    shares: int | None = None  # the index of its source among the paged or the sliding layers


# The group of 18 needs two decode work items for each token, and the others one.
MIXED = [
    Layer(2, 2, 32, 32),
    Layer(2, 1, 16, 8, sliding=True),
    Layer(1, 1, 96, 16),
    Layer(18, 1, 16, 16, sliding=True, shares=0),
    Layer(4, 2, 32, 32, shares=0),
]


def decoder(layers, kv_format=KvFormat(), embedding_scale=5.0):
    """Returns the operations, the KV shape, the residual stream and the logits."""
    rng, stream, stored = np.random.default_rng(0), Buffer(HIDDEN_SIZE), ([], [])
    op_list = [
        ops.Embed(random_weight(rng, "f16", 40, HIDDEN_SIZE), stream),
        ops.Scale(stream, embedding_scale, stream),
    ]

    def project(x, width):
        op_list.append(ops.Matmul(x, (random_weight(rng, "f16", width, x.width),), Buffer(width, x.sampled_only)))
        return op_list[-1].out

    def norm(x):
        return ops.RmsNorm(x, floats(rng, x.width, mean=1, deviation=0.25), 1e-6, Buffer(x.width, x.sampled_only))

    def normed(x):
        op_list.append(norm(x))
        return op_list[-1].out

    all_angles = [
        ops.RopeAngles(rng.random(each.rotated // 2, np.float32), 1.0, Buffer(each.rotated)) for each in layers
    ]
    op_list += all_angles
    for (heads, kv_heads, size, _, sliding, shares), angles in zip(layers, all_angles, strict=True):
        is_own, weight = shares is None, floats(rng, size, mean=1, deviation=0.25)
        index = len(stored[sliding]) if is_own else shares
        stored[sliding].extend([KvHeads(kv_heads, size)] * is_own)
        qkv = project(normed(stream), (heads + 2 * kv_heads * is_own) * size)
        op_list.append(ops.RopeStore(qkv, angles.out, index, heads, weight, weight, 1e-6, sliding, not is_own))
        op_list.append(ops.Attention(qkv, index, heads, mixed := Buffer(heads * size), WINDOW * sliding, sliding))
        op_list.append(ops.Add(normed(project(mixed, HIDDEN_SIZE)), stream))
        op_list.append(ops.ActAndMul(project(normed(stream), 64), gated := Buffer(32), "gelu_tanh"))
        op_list.append(ops.Add(normed(project(gated, HIDDEN_SIZE)), stream))
    op_list.append(ops.SelectSampled(stream, last := Buffer(HIDDEN_SIZE, sampled_only=True)))
    logits, hidden = project(normed(last), 40), norm(stream)
    op_list += ops.SoftCap(logits, 1.5, logits), ops.HiddenStates(stream, (hidden,), hidden.out)
    return op_list, KvShape(*map(tuple, stored), WINDOW * bool(stored[1]), format=kv_format), stream, logits


def chunk(start, end, page=0, state=0):
    return SequenceChunk(TEXT[start:end], start, [page], SamplerInput(), state)


@pytest.fixture
def short_prefill(monkeypatch):
    """Makes three tokens enough for the prefill kernel, and for torch under --fast-prefill."""
    monkeypatch.setattr(fast_prefill, "LEAST_ROWS", 3)
    monkeypatch.setattr(step_inputs, "MAX_DECODE_TOKENS", 2)


@pytest.mark.parametrize(
    ("backend", "kv_format"),
    [(CUDA, KvFormat()), (FAST, KvFormat()), (CUDA, KvFormat.of("q8_0", "q8_0", 1, "f16"))],
    ids=["exact", "fast-prefill", "quantised"],
)
def test_logits_and_hidden_states_match_the_reference(backend, kv_format, short_prefill):
    op_list, kv, _, logits = decoder(MIXED, kv_format)
    with backend.references(op_list, EngineLimits(3, 1, 64, 2, 1), kv) as references:
        references.compare([chunk(0, 3, page=1)], {}, logits, 0.01)
        states = []
        for runner in references:
            runner.submit([chunk(3, 4, page=1)])
            read = runner.fetch_states()
            runner.collect()
            states.append(read())
        require_close(*states, 0.01)
        require_close(*(runner.read(logits, 1) for runner in references), 0.01)


@pytest.mark.parametrize("kv_format", [KvFormat(), KvFormat.of("q4_0", "q8_0", 1)], ids=str)
def test_prefill_alone_gives_the_bits_of_decode_graphs_beside_another_sequence(kv_format, short_prefill):
    op_list, kv, _, logits = decoder(MIXED, kv_format)
    with closing(CudaRunner(op_list, kv, EngineLimits(4, 2, 64, 3, 3))) as runner:
        runner.run([chunk(0, 3)])
        alone = runner.read(logits, 1)[0].tobytes(), runner.read_rows(0, 3), runner.read_state(0, 3)
        for index, bounds in enumerate(pairwise([0, 2, 3])):
            runner.run([SequenceChunk([9], index, [1], SamplerInput(), 1), chunk(*bounds, page=2, state=2)])
        assert (runner.read(logits, 2)[1].tobytes(), runner.read_rows(2, 3), runner.read_state(2, 3)) == alone


@pytest.mark.parametrize("kv_format", [KvFormat(), KvFormat.of("q8_0", "q4_0")], ids=str)
def test_a_kv_shift_turns_each_layer_by_its_own_frequencies(kv_format):
    layers = [Layer(1, 1, 32, 32), Layer(1, 1, 32, 32), Layer(1, 1, 32, 8), Layer(2, 2, 64, 16)]
    op_list, kv, _, logits = decoder([*layers, Layer(1, 1, 32, 16, shares=0)], kv_format)
    with CUDA.references(op_list, EngineLimits(2, 1, 64, 2), kv) as references:
        references.reference.run([chunk(0, 3)])
        blob = references.reference.read_rows(0, 3)
        for runner in references:
            runner.write_rows(1, 0, blob, 1003)
        assert references.tested.read_rows(1, 3) != blob
        references.compare([chunk(3, 4, page=1)], {}, logits, 0.01 if kv_format == KvFormat() else 0.05)


@pytest.mark.parametrize("kv_format", [KvFormat(), KvFormat.of("q4_0", "q8_0"), KvFormat.of("kvarn4", "bf16")], ids=str)
def test_quick_mixed_and_shared_layers_give_the_bits_of_each_layer_alone(kv_format, short_prefill):
    layers = Heads(2, 1, 96), Heads(2, 1, 16, 2, sliding=True), Heads(2, 2, 64, is_normed=True, rotated=16)
    mixed_kv.matches_single_layers(CUDA, layers, kv_format, [3, 1])


@pytest.mark.parametrize("width", [32, 1056])
def test_quick_general_operations(width):
    operations.general_ops(CUDA, width)


def test_a_model_without_any_kv_runs():
    op_list, kv, _, logits = decoder([])
    with CUDA.references(op_list, EngineLimits(2, 1, 64, 1), kv) as references:
        references.compare([chunk(0, 2)], {}, logits, 0.01)
        assert references.tested.read_rows(0, 2) == b""


def test_a_block_is_twelve_launches_because_norms_do_the_additions(monkeypatch):
    launched = Counter()
    monkeypatch.setattr(Kernel, "launch", lambda kernel, *_, **__: launched.update([kernel.function.__name__]))
    monkeypatch.setattr(device, "capture", lambda launches: launches)
    op_list, kv, *_ = decoder([Layer(2, 1, 256, 256)] * 3)
    with closing(CudaRunner(op_list, kv, EngineLimits(1, 1, 64, 1))) as runner:
        runner.run([chunk(0, 1)])
    block = Counter(rms_norm=4, matmul=4, rope_store=1, attend=1, merge_partials=1, act_and_mul=1)
    # The copies are the scaled embeddings, the last sum, which the hidden states need, and the sampled rows.
    assert launched == sum(
        [block] * 3, Counter(list_work=1, embed=1, rope_angles=3, copy_rows=3, rms_norm=1, matmul=1, soft_cap=1)
    )


@pytest.mark.parametrize("backend", [CUDA, FAST], ids=["exact", "fast-prefill"])
def test_a_residual_stream_far_beyond_f16_keeps_its_precision(backend, short_prefill):
    op_list, kv, stream, logits = decoder([Layer(2, 1, 256, 256)], embedding_scale=1e8)
    with backend.references(op_list, EngineLimits(3, 1, 64, 1), kv) as references:
        references.compare([chunk(0, 3)], {}, stream, 1e-5)
        require_close(*(runner.read(logits, 1) for runner in references), 0.01)
        assert np.abs(references.tested.read(stream, 3)).max() > 1e7


@pytest.mark.parametrize("backend", [CUDA, FAST], ids=["exact", "fast-prefill"])
def test_ffn_activations_are_right_up_to_a_million_and_finite_beyond(backend, short_prefill):
    rng, gate_up, gated, down, out = np.random.default_rng(0), Buffer(64), Buffer(32), Buffer(32), Buffer(32)
    op_list = [
        ops.ActAndMul(gate_up, gated, "gelu_tanh"),
        ops.Matmul(gated, (random_weight(rng, "q8_0", 32, 32),), down),
    ]
    op_list.append(ops.RmsNorm(down, np.ones(32, np.float32), 1e-6, out))
    values = floats(rng, 3, 64)
    values[:, [5, 37]] = [1000, -1000], [1e5, 1e5], [-1e20, 1e5]
    with backend.references(op_list, EngineLimits(3, 1, 64, 1)) as references:
        references.run([SequenceChunk([0] * 3, 0, [0])], {gate_up: values})
        require_close(*(runner.read(down, 1) / 1e4 for runner in references), F16_TOLERANCE)
        # The second row saturates, but its outlier still decides its direction, which is all that the norm keeps.
        require_close(*(runner.read(out, 3) for runner in references), F16_TOLERANCE)


@pytest.mark.parametrize("backend", [CUDA, FAST], ids=["exact", "fast-prefill"])
def test_queries_keys_and_values_beyond_f16_give_finite_attention(backend, short_prefill):
    rng = np.random.default_rng(0)
    op_list, kv, qkv, out = attention_ops(rng, Heads(2, 1, 16))
    with closing(backend.build(op_list, kv, EngineLimits(3, 1, 64, 1))) as runner:
        runner.write(qkv, floats(rng, 3, qkv.width, deviation=1e6))
        runner.run([SequenceChunk([0] * 3, 0, [0])])
        assert np.isfinite(runner.read(out, 3)).all() and runner.read(out, 3).any()
