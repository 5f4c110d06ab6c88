"""Each CPU kernel against its torch reference, on awkward sizes."""

from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pytest

from tests.kernels.parts import floats
from tests.logits import any_draw
from warmslot.kernels import ops
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, Inserted, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Buffer
from warmslot.kernels.reference.comparisons import features_of
from warmslot.kernels.reference.comparisons.backend import Backend, random_weight
from warmslot.kernels.reference.comparisons.operations import general_ops
from warmslot.kernels.reference.runner import ReferenceRunner

ANY_KV = KvShape.uniform(1, 1, 16)
LIMITS = EngineLimits(batch_tokens=700, sequences=4, context_tokens=1024, pages=40)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@contextmanager
def references(runner, kv=ANY_KV):
    with closing(CpuRunner(runner, kv, LIMITS, threads=3)) as cpu:

        def compare(batch, inputs, out, tolerance=1e-5):
            rows = sum(bool(s.draw) if out.sampled_only else len(s.tokens) for s in batch)
            for backend in cpu, reference:
                for buffer, values in inputs.items():
                    backend.write(buffer, values)
                backend.run(batch)
            np.testing.assert_allclose(cpu.read(out, rows), reference.read(out, rows), rtol=tolerance, atol=tolerance)

        reference = ReferenceRunner(runner, kv, has_short_sums=cpu.has_short_sums)
        yield compare


def rows_of(count, position=0):
    return [SequenceChunk([0] * count, position, range(16))]


@pytest.mark.parametrize("has_table", [True, False])
def test_inserted_rows(rng, has_table):
    out, indexes = Buffer(96), np.int32([0, 3, 4] if has_table else range(6))
    with references([ops.Embed(random_weight(rng, "f16", 77, 96) if has_table else None, out)]) as compare:
        for _ in range(2):
            image = SequenceChunk(range(6), 0, [0], inserted=Inserted(indexes, floats(rng, len(indexes), 96)))
            compare(rows_of(2) * has_table + [image, image], {}, out, tolerance=0)
        if has_table:
            compare(rows_of(14), {}, out, tolerance=0)


def test_rms_norm(rng):
    x, out = Buffer(96), Buffer(96)
    with references([ops.RmsNorm(x, floats(rng, 96), 1e-5, out)]) as compare:
        compare(rows_of(4), {x: floats(rng, 4, 96) * np.float32([[0], [1e-3], [1], [1e4]])}, out)


@pytest.mark.parametrize("width", [7, 96, 1000])
def test_gelu_scale_add_and_soft_cap(width):
    general_ops(Backend(partial(CpuRunner, threads=3), "cpu"), width)


def test_a_soft_cap_bounds_infinities_and_keeps_nan():
    x = Buffer(5)
    with references([ops.SoftCap(x, 30.0, x)]) as compare:
        compare(rows_of(1), {x: np.float32([[np.inf, -np.inf, np.nan, 3e38, 1e-4]])}, x)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_act_and_mul(rng, activation):
    x, out = Buffer(192), Buffer(96)
    with references([ops.ActAndMul(x, out, activation)]) as compare:
        compare(rows_of(4), {x: floats(rng, 4, 192) * np.float32([[0], [1], [10], [200]])}, out)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("columns", [1, 96])
def test_sigmoid_gate(rng, columns, residual):
    x, gate, out = Buffer(96), Buffer(columns), Buffer(96)
    with references([ops.SigmoidGate(x, gate, out, residual)]) as compare:
        gates = floats(rng, 4, columns) * np.float32([[0], [1], [10], [200]])
        compare(rows_of(4), {x: floats(rng, 4, 96), gate: gates, out: floats(rng, 4, 96)}, out)


@pytest.mark.parametrize("axes", [(), (0, 1, 2) * 7 + (0, 0, 1)])
def test_rope_angles(rng, axes):
    out = Buffer(48)
    image = SequenceChunk([0] * 4, 9, [0], coordinates=rng.integers(99, size=(4, 3), dtype=np.int32))
    with references([ops.RopeAngles(rng.random(24, np.float32), 1.2, out, axes)]) as compare:
        compare([*rows_of(5), image, *rows_of(1, 1000)], {}, out)
        compare(rows_of(10, 3), {}, out)


def test_select_sampled(rng):
    x, out, draw = Buffer(96), Buffer(96, sampled_only=True), any_draw(8)
    batch = [SequenceChunk([0] * 3, 0, [0], draw), SequenceChunk([0] * 2, 0, [1]), SequenceChunk([0], 0, [2], draw)]
    with references([ops.SelectSampled(x, out)]) as compare:
        compare(batch, {x: floats(rng, 6, 96)}, out, tolerance=0)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "rotated", "window", "normed", "has_sinks"),
    [
        (9, 3, 64, 64, 0, False, False),
        (2, 2, 16, 16, 0, True, False),
        (7, 1, 80, 80, 100, False, False),
        (4, 2, 128, 128, 300, True, False),
        (2, 1, 48, 48, 1, False, False),
        (4, 1, 256, 64, 0, True, False),
        (4, 2, 32, 10, 128, False, True),
    ],
)
def test_rope_and_paged_attention(rng, heads, kv_heads, head_size, rotated, window, normed, has_sinks):
    qkv, angles, out = Buffer((heads + 2 * kv_heads) * head_size), Buffer(rotated), Buffer(heads * head_size)
    norms = [1 + floats(rng, head_size) / 4 if normed else None for _ in "qk"]
    op_list = [
        ops.RopeAngles(rng.random(rotated // 2, np.float32), 1.0, angles),
        ops.RopeStore(qkv, angles, 1, heads, *norms, 1e-6),
        ops.Attention(qkv, 1, heads, out, window, sinks=3 * floats(rng, heads) if has_sinks else None),
    ]
    pages, lengths = rng.permutation(40).reshape(4, 10).tolist(), [0, 0, 0, 0]
    with references(op_list, KvShape.uniform(2, kv_heads, head_size)) as compare:
        for step in [(1, 63, 255, 300), (1, 1, 1, 1), (17, 1, 1, 211), (1, 2, 270, 1), (1, 1, 1, 1)]:
            batch = [SequenceChunk([0] * count, *where) for count, *where in zip(step, lengths, pages, strict=True)]
            # A key that differs in its last bit may round to the other f16.
            compare(batch, {qkv: floats(rng, sum(step), qkv.width)}, out, tolerance=2e-3)
            lengths = [length + count for length, count in zip(lengths, step, strict=True)]


def test_values_round_to_f16_as_torch_rounds_them(rng):
    """With a window of one, attention returns the token's own value."""
    qkv, angles, out = Buffer(48), Buffer(16), Buffer(16)
    op_list = [ops.RopeStore(qkv, angles, 0, 1), ops.Attention(qkv, 0, 1, out, window=1)]
    values = np.zeros((200, 48), np.float32)
    values[:, 32:] = floats(rng, 200, 16) * np.logspace(-9, 6, 200, dtype=np.float32)[:, None]
    values[0, 32:36] = 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25
    with references(op_list) as compare:
        compare(rows_of(200), {qkv: values, angles: np.zeros((200, 16), np.float32)}, out, tolerance=0)


def test_the_doctor_compares_the_general_operations_and_mixed_kv_only_for_models_that_have_them():
    x, qkv, angles = Buffer(32), Buffer(48), Buffer(16)
    plain = [ops.ActAndMul(x, Buffer(16)), ops.RopeStore(qkv, angles, 0, 1), ops.RopeStore(qkv, angles, 1, 1)]
    assert features_of(plain) == {"core"}
    for op in ops.Add(x, x), ops.Scale(x, 2, x), ops.SoftCap(x, 2, x), ops.ActAndMul(x, Buffer(16), "gelu_tanh"):
        assert features_of([*plain, op]) == features_of([ops.HiddenStates(x, (op,), x)]) == {"core", "general"}
    for op in ops.RopeStore(Buffer(96), angles, 2, 1), ops.RopeStore(qkv, angles, 0, 3, queries_only=True):
        assert features_of([*plain, op]) == {"core", "mixed kv"}
