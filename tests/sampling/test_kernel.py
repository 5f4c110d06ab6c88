"""The CPU kernel against its torch reference."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sampling.cases import (
    ARRANGEMENTS,
    ODD_LOGITS,
    arranged_batch,
    assert_agree,
    assert_allowed_and_finite,
    extreme_batch,
    odd_batch,
    random_batch,
)
from tests.sampling.harness import on_kernel, padded, run_kernel
from warmslot.kernels.cpu.sampling.sampler import Sampler


@pytest.mark.parametrize("vocab_size", [1, 2, 15, 33, 64, 65, 259, 1000, 4097])
def test_random_settings(vocab_size):
    assert_agree(on_kernel, *random_batch(vocab_size, vocab_size, 200))


@pytest.mark.parametrize("vocab_size", [32003, 151936])
def test_real_vocabulary_sizes(vocab_size):
    assert_agree(on_kernel, *random_batch(vocab_size, vocab_size, 24))


@pytest.mark.parametrize("arrange", ARRANGEMENTS)
def test_ordered_and_equal_logits(arrange):
    assert_agree(on_kernel, *arranged_batch(arrange, 5003, 60))


@pytest.mark.parametrize("odd", ODD_LOGITS)
@pytest.mark.parametrize("share", [0.02, 0.9, 1.0])
def test_logits_that_are_no_ordinary_numbers(odd, share):
    assert_agree(on_kernel, *odd_batch(odd, share, 131, 30))


def test_extreme_settings_give_an_allowed_token_and_finite_plain_numbers():
    assert_allowed_and_finite(on_kernel, *extreme_batch(200, 2000))


def test_results_do_not_depend_on_row_batch_thread_or_earlier_steps():
    rows, draws = random_batch(0, 9001, 48)
    alone = [on_kernel([row], [draw])[0] for row, draw in zip(rows, draws, strict=True)]
    logits = padded(rows)
    sampler = Sampler(logits, 9001, threads=3)
    for per_thread in (16, 5, 11):
        order = random.Random(per_thread).sample(range(48), 3 * per_thread)
        logits[: len(order)] = padded(rows)[order]
        sampler.load([draws[index] for index in order])
        with ThreadPoolExecutor(3) as pool:
            runs = [pool.submit(run_kernel, sampler.kernel, n * per_thread, (n + 1) * per_thread, n) for n in range(3)]
        assert not any(run.exception() for run in runs)
        assert sampler.results(len(order)) == [alone[index] for index in order]
