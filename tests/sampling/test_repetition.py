"""The edits that come from a request's history, against their definitions, as the history grows."""

import random
from collections import Counter

import pytest

from warmslot.engine.sampling.sampler import RequestSampler
from warmslot.kernels.sampler_io import LOGIT_LIMIT, Step
from warmslot.requests import EngineRequest, SamplingParams


def edits_at(sampler, tokens, step):
    edits = sampler.draw(tokens).edits[step]
    return dict(zip(edits.tokens.tolist(), edits.amounts.tolist(), strict=True))


def last(tokens, count):
    return tokens if count < 0 else tokens[max(0, len(tokens) - count) :]


def plain_dry(tokens, sampling, breakers):
    window, allowed = last(tokens, sampling.dry_penalty_last_n), sampling.dry_allowed_length
    found = [(at, len(b)) for at in range(len(window)) for b in breakers if tuple(window[at : at + len(b)]) == b]
    reach = len(window) - sum(max(found, default=()))
    amounts = {}
    for at in range(1, len(window)):
        length = max(n for n in range(min(at, reach) + 1) if window[at - n : at] == last(window, n))
        if length >= allowed and (window[at],) not in breakers:
            amount = -sampling.dry_multiplier * sampling.dry_base ** (length - allowed)
            amounts[window[at]] = min(amount, amounts.get(window[at], 0))
    return amounts


def growing(rng):
    """Mostly one token at a time, with a jump or a repeated call now and then."""
    alphabet = range(rng.choice([1, 2, 3, 6]))
    tokens = rng.choices(alphabet, k=rng.randrange(1, 25))
    for _ in range(25):
        yield tokens
        tokens += rng.choices(alphabet, k=rng.choice([1] * 8 + [0, 3]))


def test_dry_matches_its_definition():
    penalised = 0
    for seed in range(200):
        rng = random.Random(seed)
        window = rng.choice([-1, -1, 0, 1, 2, 9, 30, 10**18])
        sampling = SamplingParams(dry_multiplier=0.8, dry_allowed_length=rng.randrange(4), dry_penalty_last_n=window)
        breakers = tuple(tuple(rng.choices(range(4), k=rng.randint(1, 4))) for _ in range(rng.randrange(4)))
        sampler = RequestSampler(EngineRequest(0, [0], sampling, dry_breakers=breakers), 6)
        for tokens in growing(rng):
            expected = plain_dry(tokens, sampling, breakers)
            assert edits_at(sampler, tokens, Step.DRY) == pytest.approx(expected), (seed, tokens)
            penalised += bool(expected)
    assert penalised > 1000


@pytest.mark.parametrize(("length", "penalised"), [(64, [3]), (65, [])])
def test_dry_looks_back_64_tokens_by_default(length, penalised):
    tokens = [1, 2, 3, *range(10, 5 + length), 1, 2]
    sampler = RequestSampler(EngineRequest(0, tokens, SamplingParams(dry_multiplier=1.0)), 100)
    assert list(edits_at(sampler, tokens, Step.DRY)) == penalised


@pytest.mark.parametrize("window", [-1, 0, 1, 7, 10**18])
def test_penalties_count_the_window(window):
    sampling = SamplingParams(frequency_penalty=0.25, presence_penalty=2.0, repeat_last_n=window)
    sampler = RequestSampler(EngineRequest(0, [0], sampling), 6)
    for tokens in growing(random.Random(5)):
        expected = {token: -2 - count / 4 for token, count in Counter(last(tokens, window)).items()}
        assert edits_at(sampler, tokens, Step.PENALTIES) == expected


@pytest.mark.parametrize("period", [1, 2, 1000])
def test_a_long_repetitive_history(period):
    tokens = [index % period for index in range(100_000)]
    sampling = SamplingParams(dry_multiplier=1.0, dry_penalty_last_n=-1, frequency_penalty=1.0, repeat_last_n=-1)
    sampler = RequestSampler(EngineRequest(0, tokens, sampling), 1000)
    for _ in range(10):
        following = len(tokens) % period
        assert edits_at(sampler, tokens, Step.DRY) == {following: -LOGIT_LIMIT}
        assert edits_at(sampler, tokens, Step.PENALTIES)[following] == -(len(tokens) // period)
        tokens.append(following)
