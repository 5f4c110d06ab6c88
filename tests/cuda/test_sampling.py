"""The GPU sampler against its torch reference. A real device gets more cases, and vocabularies of real sizes."""

import math
import random

import numpy as np
import pytest
import torch

from tests.cuda.parts import CUDA
from tests.sampling import test_samplers as definitions
from tests.sampling.cases import (
    ARRANGEMENTS,
    ODD_LOGITS,
    arranged_batch,
    assert_agree,
    assert_allowed_and_finite,
    draws_ahead_and_after,
    extreme_batch,
    odd_batch,
    random_batch,
)
from tests.sampling.harness import padded, request_draw
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime.compiler import SIMULATED
from warmslot.kernels.cuda.sampling import sampler as sampling
from warmslot.kernels.cuda.sampling.sampler import Sampler
from warmslot.kernels.reference.comparisons import overlap
from warmslot.kernels.sampler_io import NO_EDITS, Edits, SamplerInput, SamplerParams, Step
from warmslot.requests import MAX_TOP_LOGPROBS, SAMPLERS

pytestmark = pytest.mark.slow

REPEATS = 1 if SIMULATED else 10
LARGE = 151936


def to_device(rows):
    values = torch.from_numpy(padded(rows))
    return device.zeros(*values.shape).copy_(values)  # the emulator knows no other memory


def on_gpu(rows, draws):
    logits = to_device(rows)
    sampler = Sampler(logits, len(rows[0]))
    sampler.load(draws)
    sampler.launch(len(draws))
    read = sampler.fetch()
    device.Event().wait()
    assert logits.cpu().numpy().tobytes() == padded(rows).tobytes()
    assert sampler.tokens.tolist() == [drawn.token for drawn in read()]
    return read()


def draws_with_every_step(vocab_size):
    edits = {"logit_bias": ((0, -math.inf),), "presence_penalty": 0.5, "dry_multiplier": 1.0}
    filters = {"top_k": 200, "top_n_sigma": 4.0, "typical_p": 0.99, "min_p": 1e-4, "xtc_probability": 1.0}
    request = {"top_logprobs": 100, "post_sampling": True}
    return [
        request_draw(
            vocab_size, [*range(50), 0, 1], request, dynatemp_range=0.3, xtc_threshold=0.01, **edits, **filters
        ),
        request_draw(vocab_size, request={"top_logprobs": 3}, samplers=("temperature",)),
        request_draw(vocab_size, mirostat=1),
        request_draw(vocab_size, request=request, samplers=SAMPLERS, adaptive_target=0.1),
        request_draw(vocab_size, samplers=("adaptive_p",), adaptive_target=0.3),
    ]


@pytest.fixture
def backend():
    return on_gpu


test_filters = definitions.test_filters
test_temperature = definitions.test_temperature
test_penalties = definitions.test_penalties
test_penalties_after_a_filter = definitions.test_penalties_after_a_filter_touch_only_what_is_left
test_dry = definitions.test_dry
test_dry_with_a_huge_exponent = definitions.test_dry_with_a_huge_exponent_is_no_ban
test_ties = definitions.test_ties_go_to_the_lowest_token
test_nan_and_infinity = definitions.test_nan_is_never_sampled_and_infinity_always
test_infinite_logits = definitions.test_thresholds_hold_among_infinite_logits
test_raw_logprobs = definitions.test_logprobs_are_the_models_own
test_the_default_draw = definitions.test_the_default_draw_is_greedy_without_logprobs
test_mirostats_surprise = definitions.test_mirostat_learns_from_the_surprise_among_what_was_kept
test_adaptive_p = definitions.test_adaptive_p_favours_probabilities_near_its_target
test_adaptive_ps_average = definitions.test_adaptive_p_averages_the_probabilities_from_before_it


def test_quick_run_of_every_step():
    rows, _ = random_batch(0, 300 if SIMULATED else 9001, 5)
    assert_agree(on_gpu, rows, draws_with_every_step(len(rows[0])))


@pytest.mark.parametrize(("vocab_size", "count"), [(1, 6), (2, 6), (33, 20), (128, 12), (129, 12), (259, 12)])
def test_random_settings(vocab_size, count):
    assert_agree(on_gpu, *random_batch(vocab_size, vocab_size, count * REPEATS))


@pytest.mark.skipif(SIMULATED, reason="too slow in the simulator")
@pytest.mark.parametrize("vocab_size", [4097, 32003, 151936])
def test_real_vocabulary_sizes(vocab_size):
    assert_agree(on_gpu, *random_batch(vocab_size, vocab_size, 48))


@pytest.mark.parametrize("arrange", ARRANGEMENTS)
def test_ordered_and_equal_logits(arrange):
    assert_agree(on_gpu, *arranged_batch(arrange, 150 if SIMULATED else 5003, 5 * REPEATS))


@pytest.mark.parametrize("odd", ODD_LOGITS)
@pytest.mark.parametrize("share", [0.02, 0.9, 1.0])
def test_logits_that_are_no_ordinary_numbers(odd, share):
    assert_agree(on_gpu, *odd_batch(odd, share, 51, 3 * REPEATS))


def test_extreme_settings_give_an_allowed_token_and_finite_plain_numbers():
    assert_allowed_and_finite(on_gpu, *extreme_batch(40, 30 * REPEATS))


def test_a_draw_from_the_whole_vocabulary():
    row = np.random.default_rng(0).normal(0, 0.5, 2500 if SIMULATED else LARGE).astype(np.float32)
    draws = [SamplerInput(SamplerParams((), seed)) for seed in range(3 * REPEATS)]
    assert_agree(on_gpu, [row] * len(draws), draws)


def test_the_longest_list_of_logprobs():
    row = np.random.default_rng(0).normal(0, 3, 1030 if SIMULATED else LARGE).astype(np.float32)
    assert_agree(on_gpu, [row], [SamplerInput(SamplerParams(top_logprobs=MAX_TOP_LOGPROBS))])
    with pytest.raises(ValueError, match="at most 1024 top logprobs"):
        on_gpu([row], [SamplerInput(SamplerParams(top_logprobs=MAX_TOP_LOGPROBS + 1))])


def test_every_step_may_edit_every_token():
    rng = np.random.default_rng(0)
    size = 70 if SIMULATED else LARGE
    edits = tuple(Edits(rng.permutation(size).astype(np.int32), rng.normal(0, 3, size).astype("f")) for _ in range(3))
    params = SamplerParams(
        (Step.BIAS, Step.PENALTIES, Step.DRY, Step.TOP_K), top_k=2, top_logprobs=2, post_sampling=True
    )
    assert_agree(on_gpu, rng.normal(0, 1, (2, size)), [SamplerInput(params, 0, edits)] * 2)


@pytest.mark.parametrize("steps", [(), (Step.TOP_P,), (Step.TOP_N_SIGMA, Step.MIROSTAT_1, Step.TEMPERATURE)])
def test_the_token_is_in_the_vocabulary_even_if_all_are_banned(steps):
    bans = Edits(np.arange(5, dtype=np.int32), np.full(5, -math.inf, np.float32))
    (drawn,) = on_gpu(
        [[0] * 5], [SamplerInput(SamplerParams((Step.BIAS, *steps), top_p=0.5), 0, (bans, NO_EDITS, NO_EDITS))]
    )
    assert drawn.token in range(5)


@pytest.mark.skipif(not SIMULATED, reason="a GPU has one size of block")
def test_results_do_not_depend_on_the_size_of_the_block(monkeypatch):
    rows, draws = random_batch(1, 520, 5)[0], draws_with_every_step(520)
    usual = on_gpu(rows, draws)
    monkeypatch.setattr(sampling, "block_threads", lambda _: 128)
    assert on_gpu(rows, draws) == usual


def test_steps_in_flight_through_one_graph_match_lone_draws():
    size, most = 100 if SIMULATED else LARGE, 5 * REPEATS
    rows, draws = random_batch(0, size, most)
    alone = [on_gpu([row], [draw])[0] for row, draw in zip(rows, draws, strict=True)]
    source = to_device(rows)
    logits = device.zeros(*source.shape)
    sampler = Sampler(logits, size)
    replay = device.capture(lambda: sampler.launch(most))
    orders = [random.Random(count).sample(range(most), count) for count in (most, 2, 0, most - 1)]
    reads = []
    for order in orders:
        for row, index in enumerate(order):
            logits[row] = source[index]
        sampler.load([draws[index] for index in order])
        replay()
        reads.append(sampler.fetch())
    device.Event().wait()
    assert [read() for read in reads] == [[alone[index] for index in order] for order in orders]


@pytest.mark.parametrize("seed", range(40 * REPEATS))
def test_the_device_finishes_a_draw_with_the_hosts_bits(seed):
    row = np.random.default_rng(seed).standard_normal(40, np.float32) + 6 * (np.arange(40) < 4)
    sampler = Sampler(to_device([row]), len(row))

    def drawn_by(draw):
        sampler.load([draw])
        sampler.launch(1)
        read = sampler.fetch()
        device.Event().wait()
        return read()[0]

    for ahead, _, after in draws_ahead_and_after(seed, len(row), drawn_by):
        assert drawn_by(ahead) == drawn_by(after)


def test_quick_sampling_ahead():
    overlap.sampling_ahead(CUDA, 600, 100)
