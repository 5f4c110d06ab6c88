"""Each sampler on a few logits, against values worked out from its definition."""

import math
import random
from dataclasses import astuple

import numpy as np
import pytest

from tests.sampling.cases import draws_ahead_and_after
from tests.sampling.harness import on_kernel, on_reference, request_draw
from warmslot.engine.sampling.sampler import MAX_SAMPLERS, RequestSampler
from warmslot.kernels.reference.sampling import completed
from warmslot.kernels.sampler_io import Purpose, SamplerInput, SamplerOutput, SamplerParams, Step
from warmslot.requests import SAMPLERS, EngineRequest, SamplingParams

PROBABILITIES = [0.1, 0.4, 0.05, 0.3, 0.15]  # entropy 1.3923; the logits' standard deviation is 0.7513
LOGITS = np.log(PROBABILITIES)
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
E = math.e
BAN = -math.inf


@pytest.fixture(params=[on_kernel, on_reference])
def backend(request):
    return request.param


def assert_leaves(backend, logits, weights, request=None, **settings):
    """`weights` is the expected distribution, up to a factor."""
    request = {"top_logprobs": 1024, "post_sampling": True} | (request or {})
    (drawn,) = backend([logits], [request_draw(len(logits), request=request, **NEUTRAL | settings)])
    expected = {token: weight / sum(weights) for token, weight in enumerate(weights) if weight}
    assert {token: math.exp(logprob) for token, logprob in drawn.top} == pytest.approx(expected, rel=1e-3)
    assert drawn.logprob == dict(drawn.top)[drawn.token]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"top_k": 2}, [1, 3]),
        ({"top_k": 2, "min_keep": 4}, [1, 3]),
        ({"top_k": 10**18}, [0, 1, 2, 3, 4]),
        ({"top_p": 0.69}, [1, 3]),
        ({"top_p": 0.71}, [1, 3, 4]),
        ({"top_p": 0.0}, [1]),
        ({"top_p": 0.1, "min_keep": 4}, [0, 1, 3, 4]),
        ({"min_p": 0.3}, [1, 3, 4]),
        ({"min_p": 0.9, "min_keep": 2}, [1, 3]),
        ({"typical_p": 0.25}, [3]),  # surprises are 2.30, 0.92, 3.00, 1.20, 1.90
        ({"typical_p": 0.75}, [1, 3, 4]),
        ({"typical_p": 0.25, "min_keep": 2}, [1, 3]),
        ({"top_n_sigma": 1.3}, [1, 3]),  # token 4 is 0.9808 below the peak, which is 1.3055 deviations
        ({"top_n_sigma": 1.31}, [1, 3, 4]),
        ({"xtc_probability": 1.0, "xtc_threshold": 0.12}, [0, 2, 4]),
        ({"xtc_probability": 1.0, "xtc_threshold": 0.12, "min_keep": 4}, [0, 1, 2, 3, 4]),
        ({"xtc_probability": 1.0, "xtc_threshold": 0.35}, [0, 1, 2, 3, 4]),
        ({"temperature": 0.0}, [1]),
        ({"temperature": -2.0}, [1]),
        ({"temperature": 1e-300}, [1]),
        ({"temperature": 0.0, "typical_p": 0.25}, [3]),
        ({"temperature": 0.0, "xtc_probability": 1.0, "xtc_threshold": 0.12}, [4]),
        ({"mirostat": 2, "mirostat_tau": 1.4, "top_k": 1}, [1, 3, 4]),  # 2 ** -2.8 is 0.144
        ({"mirostat": 2, "mirostat_tau": 0.1}, [1]),
        ({"mirostat": 1, "mirostat_tau": 1.0}, [1, 3]),  # the slope is 0.831, and k is 2.53
        ({"top_k": 3, "top_p": 0.8}, [1, 3]),
        ({"top_k": 3, "top_p": 0.8, "samplers": ("top_p", "top_k")}, [1, 3, 4]),
        ({"top_p": 0.8, "samplers": ("top_p", "top_p")}, [1, 3]),
        ({"top_k": 1, "temperature": 0.0, "samplers": ()}, [0, 1, 2, 3, 4]),
        ({"top_k": 2, "samplers": ("top_k",) * MAX_SAMPLERS, "logit_bias": ((1, BAN),)}, [3, 4]),
        ({"logit_bias": ((1, BAN), (1, math.inf)), "min_keep": 5, "top_p": 0.1}, [0, 2, 3, 4]),
        ({"logit_bias": tuple((token, BAN) for token in range(5))}, [0, 1, 2, 3, 4]),
        ({"logit_bias": ((-1, 9.0), (5, 9.0), (2**40, BAN))}, [0, 1, 2, 3, 4]),
        ({"logit_bias": ((2, 1e300),), "temperature": 0.01}, [2]),
        ({"ignore_eos": True, "request": {"stop_tokens": frozenset({1, 4})}}, [0, 2, 3]),
        ({"request": {"stop_tokens": frozenset({1, 4})}}, [0, 1, 2, 3, 4]),
    ],
    ids=str,
)
def test_filters(backend, settings, kept):
    assert_leaves(backend, LOGITS, [p * (token in kept) for token, p in enumerate(PROBABILITIES)], **settings)


@pytest.mark.parametrize(
    ("settings", "temperature"),
    [
        ({"temperature": 0.5}, 0.5),
        ({"temperature": 2.0, "samplers": ("temperature", "temperature")}, 4.0),
        ({"dynatemp_range": 0.5}, 0.5 + 0.8651),  # the entropy is 0.8651 of its maximum
        ({"temperature": 0.0, "dynatemp_range": 2.0, "dynatemp_exponent": 2.0}, 2 * 0.8651**2),
        ({"temperature": 2.0, "dynatemp_range": 1.0, "mirostat": 2}, 2.0),
    ],
    ids=str,
)
def test_temperature(backend, settings, temperature):
    assert_leaves(backend, LOGITS, [p ** (1 / temperature) for p in PROBABILITIES], **settings)


def test_biases_of_one_token_add_up(backend):
    assert_leaves(backend, [0, 0, 0], [E**3, 1, 1 / E], logit_bias=((0, 1.0), (2, -1.0), (0, 2.0)))


def test_penalties(backend):
    settings = {"repeat_penalty": 2.0, "frequency_penalty": 0.25, "presence_penalty": 0.5, "repeat_last_n": 3}
    assert_leaves(backend, [2, -1, 1, 0], [E**0, E**-2.75, E, 1], tokens=[2, 0, 1, 0], **settings)


def test_penalties_after_a_filter_touch_only_what_is_left(backend):
    settings = {"presence_penalty": -5.0, "top_k": 2, "samplers": ("top_k", "penalties")}
    assert_leaves(backend, [0, 1, 0, 2], [0, E, 0, E**7], tokens=[0, 2, 3], **settings)


def test_dry(backend):
    history = [0, 1, 2, 3, 4, 1, 2, 4, 0, 1, 2]  # 3 would extend a repeat of three tokens, and 4 one of two
    assert_leaves(backend, [0] * 5, [1, 1, 1, E**-1.5, E**-0.5], tokens=history, dry_multiplier=0.5, dry_base=3.0)


def test_dry_with_a_huge_exponent_is_no_ban(backend):
    settings = {"tokens": [0] * 5000, "dry_multiplier": 1.0, "dry_base": 100.0, "dry_penalty_last_n": -1}
    assert_leaves(backend, [9, 0], [0, 1], **settings)
    assert_leaves(backend, [9, 0], [1, 0], logit_bias=((1, BAN),), **settings)


@pytest.mark.parametrize(("settings", "count"), [({"temperature": 0.0}, 1), ({"top_k": 3}, 3), ({"top_p": 0.5}, 2)])
def test_ties_go_to_the_lowest_token(backend, settings, count):
    logits = [-200, -0.0, 0, -0.0, 0]
    assert_leaves(backend, logits, [0] + [1] * count + [0] * (4 - count), **settings)


def test_thresholds_hold_among_infinite_logits(backend):
    assert_leaves(backend, [math.inf] * 4, [1, 1, 1, 1], xtc_probability=1.0, xtc_threshold=0.3)
    assert_leaves(backend, [math.inf] * 4, [1, 0, 0, 0], mirostat=2, mirostat_tau=0.5)


def test_nan_is_never_sampled_and_infinity_always(backend):
    assert_leaves(backend, [math.nan, 0, -math.inf, 0], [0, 1, 0, 1], top_n_sigma=1.0)
    assert_leaves(backend, [math.nan, 0, math.inf, 0], [0, 0, 1, 0])


@pytest.mark.parametrize(("asked", "top"), [(0, []), (2, [1, 3]), (1024, [1, 3, 4, 0, 2])])
def test_logprobs_are_the_models_own(backend, asked, top):
    draw = request_draw(5, request={"top_logprobs": asked}, temperature=0.1, logit_bias=((2, 50.0), (1, BAN)))
    (drawn,) = backend([LOGITS + 7], [draw])
    assert (drawn.token, drawn.logprob) == (2, pytest.approx(LOGITS[2], abs=1e-5))
    assert list(drawn.top) == [(token, pytest.approx(LOGITS[token], abs=1e-5)) for token in top]


def test_the_default_draw_is_greedy_without_logprobs(backend):
    assert backend([LOGITS], [SamplerInput()])[0][:3] == (1, None, ())


def test_mirostat_learns_from_the_surprise_among_what_was_kept(backend):
    sampling = SamplingParams(seed=1, temperature=1.0, mirostat=2, mirostat_tau=1.4, mirostat_eta=0.5)
    sampler = RequestSampler(EngineRequest(0, [0], sampling), 5)
    (drawn,) = backend([LOGITS], [sampler.draw([0])])
    sampler.accept(drawn)
    surprise = -math.log2(PROBABILITIES[drawn.token] / 0.85)
    assert sampler.draw([0, drawn.token]).mu == pytest.approx(2.8 - 0.5 * (surprise - 1.4), abs=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_holds_the_surprise_at_tau(version):
    zipf = -1.1 * np.log(np.arange(1, 2001))
    sampler = RequestSampler(
        EngineRequest(0, [0], SamplingParams(seed=1, temperature=1.0, mirostat=version, mirostat_tau=3.0)), 2000
    )
    tokens, surprises = [0], []
    for _ in range(600):
        (drawn,) = on_kernel([zipf], [sampler.draw(tokens)])
        sampler.accept(drawn)
        tokens.append(drawn.token)
        surprises.append(drawn.surprise)
    assert np.mean(surprises) == pytest.approx(3.0, abs=0.1)


def favoured(probabilities, target):
    """Returns the weights that adaptive_p gives, written with llama.cpp's constants."""
    distances = [abs(p - target) / 0.3 for p in probabilities]
    return [math.exp(5 - 10 * d * d / (1 + d)) if p else 0 for p, d in zip(probabilities, distances, strict=True)]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"adaptive_target": 0.15}, favoured(PROBABILITIES, 0.15)),
        ({"adaptive_target": 0.0}, favoured(PROBABILITIES, 0.0)),
        ({"adaptive_target": 1.0, "logit_bias": ((1, BAN),)}, favoured([1 / 6, 0, 1 / 12, 1 / 2, 1 / 4], 1.0)),
        (
            {"adaptive_target": 0.4, "top_k": 2, "samplers": ("adaptive_p", "top_k", "adaptive_p")},
            favoured([0, 4 / 7, 0, 3 / 7, 0], 0.4),
        ),
        ({"adaptive_target": 0.1, "temperature": 0.0}, [0, 1, 0, 0, 0]),
        ({"adaptive_target": 0.1, "samplers": ("temperature",)}, PROBABILITIES),
        ({"adaptive_target": 0.1, "mirostat": 2}, PROBABILITIES),
        ({"adaptive_target": -0.01}, PROBABILITIES),
    ],
)
def test_adaptive_p_favours_probabilities_near_its_target(backend, settings, weights):
    assert_leaves(backend, LOGITS, weights, **{"samplers": SAMPLERS} | settings)


def test_a_negative_adaptive_target_leaves_the_default_chain_with_its_drafts():
    named = RequestSampler(EngineRequest(0, [0], SamplingParams(seed=1, samplers=SAMPLERS, adaptive_target=-0.01)), 5)
    default = RequestSampler(EngineRequest(0, [0], SamplingParams(seed=1)), 5)
    assert astuple(named.draw([0]).params) == astuple(default.draw([0]).params)
    assert named.supports_drafts and not named.looks_back


@pytest.mark.parametrize(("decay", "clamped", "top_k"), [(0.0, 0.0, 0), (0.6, 0.6, 4), (1.0, 0.99, 0)])
def test_adaptive_p_averages_the_probabilities_from_before_it(backend, decay, clamped, top_k):
    settings = NEUTRAL | {"samplers": SAMPLERS, "adaptive_target": 0.18, "adaptive_decay": decay, "top_k": top_k}
    sampler = RequestSampler(
        EngineRequest(0, [0], SamplingParams(seed=1, **settings), top_logprobs=3, post_sampling=True), 5
    )
    tokens, weighted_sum, total_weight = [0], 0.18 / (1 - clamped), 1 / (1 - clamped)
    for _ in range(6):
        (drawn,) = backend([LOGITS], [sampler.draw(tokens)])
        sampler.accept(drawn)
        tokens.append(drawn.token)
        weighted_sum = PROBABILITIES[drawn.token] / (0.95 if top_k else 1) + clamped * weighted_sum
        total_weight = 1 + clamped * total_weight
        expected = max(0, 0.36 - weighted_sum / total_weight)
        assert sampler.draw(tokens).adapted_target == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, PROBABILITIES),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7, 0]),
        # A quarter of the time, token 1 is left out. That mixture arises only if the two chances are independent.
        ({"xtc_probability": 0.25, "xtc_threshold": 0.2}, np.multiply(PROBABILITIES, [7 / 6, 3 / 4, *[7 / 6] * 3])),
    ],
)
def test_frequencies_match_the_distribution(varied, settings, expected):
    count = 8000
    if varied == "seed":
        draws = [request_draw(5, seed=2**64 - 1 - index, **NEUTRAL | settings) for index in range(count)]
    else:
        params = request_draw(5, **NEUTRAL | settings).params
        draws = [SamplerInput(params, position) for position in range(count)]
    shares = np.bincount([drawn.token for drawn in on_kernel([LOGITS] * count, draws)], minlength=5) / count
    assert (np.abs(shares - expected) <= 4 * np.sqrt(np.multiply(expected, np.subtract(1, expected)) / count)).all()


def test_neighbouring_seeds_and_positions_share_no_chances():
    draws = [
        SamplerInput(SamplerParams(seed=seed), position) for seed in (0, 1, 2, 2**32, 2**63) for position in range(100)
    ]
    assert len({draw.chance(purpose) for draw in draws for purpose in Purpose}) == 2 * len(draws)


def test_a_draw_made_ahead_describes_the_edits_of_one_made_after():
    rng, edited = random.Random(0), 0
    for seed in range(300):
        for ahead, before, after in draws_ahead_and_after(
            seed, 40, lambda _: SamplerOutput(rng.randrange(4), surprise=2)
        ):
            found = completed(ahead, before)
            assert [part.tobytes() for each in found.edits for part in each] == [
                part.tobytes() for each in after.edits for part in each
            ], seed
            assert found._replace(params=None, edits=None) == after._replace(params=None, edits=None)
            edited += bool(len(after.edits[Step.DRY].tokens))
    assert edited > 300
