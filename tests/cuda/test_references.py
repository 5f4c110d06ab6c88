"""Each kernel against its torch reference, on awkward sizes. `warmslot doctor` adds large ones."""

import numpy as np
import pytest

from tests.cuda.parts import CUDA, KINDS
from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.reference.comparisons import operations
from warmslot.kernels.reference.comparisons.backend import floats, random_weight
from warmslot.kernels.reference.comparisons.operations import Heads


@pytest.mark.parametrize("width", [32, 160, 4128])
@pytest.mark.parametrize(
    "check", [operations.rms_norm, operations.act_and_mul, operations.sigmoid_gate, operations.select_sampled]
)
def test_quick_rows(check, width):
    check(CUDA, width)


@pytest.mark.parametrize("head_size", [16, 80, 256])
def test_quick_rope_angles(head_size):
    operations.rope_angles(CUDA, head_size)


def test_quick_rope_axes():
    operations.rope_axes(CUDA, 16)


@pytest.mark.parametrize("kind", [*KINDS, "fp8", "iq2_xxs"])
def test_quick_embedding(kind):
    operations.embed(CUDA, kind, 288 if kind in KINDS else 512)


@pytest.mark.parametrize("kind", ["q4_0", None])
def test_quick_inserted_rows(kind):
    operations.inserted_rows(CUDA, kind, 32)


@pytest.mark.parametrize("kind", KINDS)
def test_quick_matmul_in_each_tile(kind):
    operations.matmul(CUDA, [(kind, 19)], 96, [1, 9] if kind == "f32" else [1, 9, 65])


@pytest.mark.parametrize(
    ("kind", "rows", "columns"), [("f16", 1, 32), ("q8_0", 77, 544), ("q4_0", 16, 5152), ("iq3_s", 16, 4352)]
)
def test_matmul_over_several_blocks_and_splits(kind, rows, columns):
    operations.matmul(CUDA, [(kind, rows)], columns, [3])


def test_matmul_of_mixed_types_with_a_bias_and_a_residual():
    operations.matmul(CUDA, [("q8_0", 16), ("q8_0", 1), ("bf16", 7), ("q6_k", 21)], 512, [2], adds=True)


@pytest.mark.parametrize("kind", ["f16", "q4_0"])
def test_an_outlier_past_the_range_of_f16_is_multiplied(kind):
    rng, x, out = np.random.default_rng(0), ops.Buffer(32), ops.Buffer(16)
    values = floats(rng, 1, 32)
    values[0, 5] = 2.0**19
    with CUDA.references(
        [ops.Matmul(x, (random_weight(rng, kind, 16, 32),), out)], EngineLimits(1, 1, 1, 1)
    ) as references:
        references.compare([SequenceChunk([0], 0, [0])], {x: values}, out, operations.F16_TOLERANCE)


@pytest.mark.parametrize(
    ("heads", "steps"),
    [
        (Heads(3, 1, 64), [(1, 66), (7, 1), (1, 1)]),
        (Heads(4, 2, 16, is_normed=True), [(5,), (1,)]),
        (Heads(1, 1, 80, window=20), [(70,), (1,)]),
        (Heads(18, 1, 32, window=1), [(2,), (1,)]),
        (Heads(1, 1, 144), [(34,), (1,)]),
        (Heads(2, 1, 256, is_normed=True, rotated=64), [(2,), (1,)]),
        (Heads(9, 1, 512, is_normed=True), [(2,)]),
    ],
    ids=str,
)
def test_quick_attention(heads, steps):
    operations.attention(CUDA, heads, steps)


def test_quick_moving_pages():
    operations.moving_pages(CUDA, Heads(4, 2, 48))
    operations.moving_pages(CUDA, Heads(1, 1, 32, rotated=8))


@pytest.mark.parametrize("elements", [1 << 30, 1 << 31, 1 << 32], ids=["2^31 bytes", "2^31 elements", "2^32 elements"])
def test_quick_pages_on_both_sides_of_a_32_bit_limit(elements):
    heads = Heads(2, 1, 16)
    last_below = elements * 2 // KvShape.uniform(2, heads.keys, heads.size).page_bytes - 1
    operations.attention(CUDA, heads, [(1, 2, 65), (1, 1, 1)], first_page=last_below)
    operations.moving_pages(CUDA, heads, first_page=last_below)


def test_heads_that_are_too_large_are_refused():
    with pytest.raises(ValueError, match="heads of at most 512 values, not 528"):
        operations.attention(CUDA, Heads(1, 1, 528), [(1,)])
