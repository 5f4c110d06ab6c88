"""Tests what all backends share: the codec, the rule for the tail, and the page tables of rings."""

import random
from typing import get_args

import numpy as np
import pytest

from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_codec import balance, decode, encode, hadamard
from warmslot.kernels.kv_format import GROUP_TOKENS, KvFormat, KvType, code_bits, is_grouped, row_bytes
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams
from warmslot.kernels.states.rings import Ring

KVARN4 = KvFormat.of("kvarn4", "kvarn4", 1024)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("is_key", [True, False])
@pytest.mark.parametrize("kind", get_args(KvType))
def test_each_bit_halves_the_error(kind, is_key):
    for head_size in (64, 80, 256) if is_grouped(kind) else (32, 96):
        heads = noise(2, GROUP_TOKENS, head_size)
        rows = encode(kind, heads, is_key)
        assert rows.shape == (2, GROUP_TOKENS, row_bytes(kind, head_size, is_key))
        error = (decode(kind, rows, head_size, is_key) - heads).std()
        bits = {"f16": 13, "bf16": 10}.get(kind, code_bits(kind))
        assert 1 < error * (2**bits - 1) < 1.9
        assert not decode(kind, encode(kind, 0 * heads, is_key), head_size, is_key).any()


def test_kvarn_costs_three_eighths_of_a_bit_more_than_its_codes():
    assert [8 * row_bytes("kvarn4", 128, is_key) / 128 for is_key in (True, False)] == [4.375, 4.375]


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_long_sequence_in_kvarn4_takes_about_a_third_of_f16(head_size):
    tokens, kv = 32768, KvShape.uniform(4, 2, head_size, format=KVARN4)
    tail_bytes = kv.tail_ring.state_pages() * kv.tail_ring.pages.page_bytes
    assert tokens * kv.token_bytes + tail_bytes <= 0.34 * tokens * KvShape.uniform(4, 2, head_size).token_bytes


def test_the_hadamard_rotation_evens_out_an_outlier_and_undoes_itself():
    assert np.abs(hadamard(np.eye(64, dtype=np.float32))).tolist() == [[1 / 8] * 64] * 64
    np.testing.assert_allclose(hadamard(hadamard(heads := noise(3, 96))), heads, atol=1e-5)


def test_balancing_evens_out_rows_and_columns():
    tiles = noise(64, 128) * np.geomspace(1, 30, 64, dtype="f")[:, None] * np.geomspace(1, 9, 128, dtype="f")
    factors, gains = balance(tiles)
    for axis in 0, 1:
        deviations = (tiles / factors / gains).std(axis)
        assert deviations.max() < 2 * deviations.min()  # no factor goes below exp(-0.3)


@pytest.mark.parametrize("kv_format", [KVARN4, KvFormat.of("kvarn2", "f16"), KvFormat.of("q4_0", "q8_0", 64)], ids=str)
def test_a_token_sees_its_whole_tail_exactly_and_groups_only_in_finished_pages(kv_format):
    for position in range(3000):
        start = kv_format.tail_start(position)
        assert start == kv_format.tail_start(position - position % PAGE_TOKENS)
        if start > kv_format.first_tokens:
            assert kv_format.tail_tokens <= position - start < kv_format.tail_tokens + kv_format.grain
            assert start + PAGE_TOKENS <= position


@pytest.mark.parametrize("seed", range(6))
def test_states_share_finished_pages_of_a_ring_and_never_write_them(seed):
    kv = KvShape.uniform(1, 1, 64, 1, 70, format=KvFormat.of("kvarn4" if seed % 3 else "q4_0", "f16", 128))
    rng, shape, limits = random.Random(seed), kv.rings[seed % 2], EngineLimits(200, 2, 1 << 20, 0, 4, 9)
    pages = np.zeros((shape.pool_pages(limits), PAGE_TOKENS), int)
    ring, sequences = Ring(shape, limits, lambda a, b: pages.__setitem__(b, pages[a])), [[], [], [], []]
    for _ in range(400):
        batch = []
        for state in 0, 1:
            tokens = [rng.randrange(1 << 30) for _ in range(rng.choice([1, 10, 100]))]
            checks = [SamplerInput(SamplerParams())] * rng.randrange(min(10, len(tokens)))
            batch.append(
                SequenceChunk(tokens, len(sequences[state]), (), SamplerInput(SamplerParams()), state, checks=checks)
            )
        ring.begin_step(batch)
        for chunk in batch:
            for at, token in enumerate(chunk.tokens, chunk.position):
                pages[ring.page(chunk.state, at // PAGE_TOKENS), at % PAGE_TOKENS] = token
            sequences[chunk.state] += chunk.tokens[: len(chunk.tokens) - rng.randint(0, len(chunk.checks))]
        ring.end_step(batch)
        source, target, free_pages = rng.randrange(4), rng.randrange(4), len(ring._free)
        ring.share(source, target, len(sequences[source]))
        assert len(ring._free) >= free_pages
        sequences[target] = sequences[source][: rng.choice([0, *[None] * 30])]
        for state, tokens in enumerate(sequences):
            held = [pages[page, first : first + count] for page, first, count in ring.pieces(state, len(tokens))]
            assert [*np.concatenate([[], *held])] == [tokens[at] for kept in shape.kept(len(tokens)) for at in kept]
