"""Seeded batches of logits and draws, and what any backend's answers to them must satisfy."""

import math
import random
from dataclasses import replace

import msgpack
import numpy as np
import pytest

from tests.sampling.harness import on_reference, request_draw
from warmslot.engine.sampling.sampler import RequestSampler
from warmslot.kernels.sampler_io import Step, mask_of
from warmslot.requests import SAMPLERS, EngineRequest, Grammar, SamplingParams

ORDINARY = {
    "temperature": [0.0, -1.0, 0.3, 1.0, 1.7],
    "dynatemp_range": [0.4, 1.5],
    "dynatemp_exponent": [0.5, 2.0],
    "top_k": [0, 0, 0, 1, 3, 100, 3000, 10**9],
    "top_p": [0.0, 0.313, 0.871, 1.0, 1.0],
    "min_p": [0.0, 0.0, 0.002, 0.3, 1.0],
    "typical_p": [0.0, 0.217, 0.913],
    "top_n_sigma": [0.5, 2.5],
    "xtc_probability": [0.5, 1.0],
    "xtc_threshold": [0.0, 0.0113, 0.21, 0.6],
    "min_keep": [2, 7, 200],
    "repeat_last_n": [-1, 0, 5],
    "repeat_penalty": [0.7, 1.3],
    "presence_penalty": [-1.0, 0.6],
    "frequency_penalty": [-0.2, 0.4],
    "dry_multiplier": [0.8],
    "dry_allowed_length": [0, 1],
    "mirostat": [0, 0, 0, 1, 2],
    "mirostat_tau": [0.7, 3.1],
    "adaptive_target": [0.0, 0.13, 0.55, 1.0],
}
EXTREME = [0.0, 5e-324, 1e-30, 1e-9, 1.0, 1e9, 1e38, 1e308, -1.0, -1e308, math.inf, math.nan]
ODD_LOGITS = [math.nan, math.inf, -math.inf, 3e38, -3e38]
ARRANGEMENTS = [np.sort, lambda row: np.sort(row)[::-1].copy(), np.zeros_like]


def random_logits(rng, vocab_size):
    logits = np.random.default_rng(rng.getrandbits(32)).normal(rng.choice([-20, 0, 5]), rng.choice([2, 4]), vocab_size)
    return (logits.round() if rng.random() < 0.3 else logits).astype(np.float32)  # rounding makes many ties


def random_draw(rng, logits, **fixed):
    settings = {name: rng.choice(values) for name, values in ORDINARY.items() if rng.random() < 0.45}
    if rng.random() < 0.5:
        settings["samplers"] = tuple(rng.choices(SAMPLERS, k=rng.randrange(10)))
    likely = np.argsort(-logits)[:6].tolist()
    biased = rng.choices([*likely, rng.randrange(len(logits)), len(logits) - 1], k=rng.choice([0, 1, 5]))
    settings["logit_bias"] = tuple((token, rng.choice([-math.inf, -2.5, 4.0])) for token in biased)
    request = {"top_logprobs": rng.choice([None, 0, 1, 20, 1024]), "post_sampling": rng.random() < 0.6}
    history = rng.choices(likely, k=rng.randrange(1, 40))
    seed = rng.getrandbits(64)
    if (mask := random_mask(seed, len(logits))) is not None:
        request["grammar"] = Grammar("")
    return request_draw(len(logits), history, request, mask, seed=seed, **settings | fixed)


def random_mask(seed, vocab_size):
    """For one draw in three: a single token, a few, half or nearly all."""
    rng = np.random.default_rng(seed)
    allowed = np.flatnonzero(rng.random(vocab_size) < rng.choice([0, 0.02, 0.5, 0.99]))
    return None if seed % 3 else mask_of([*allowed, rng.integers(vocab_size)], vocab_size)


def random_batch(seed, vocab_size, count):
    rng = random.Random(seed)
    rows = [random_logits(rng, vocab_size) for _ in range(count)]
    return rows, [random_draw(rng, row) for row in rows]


def arranged_batch(arrange, vocab_size, count):
    rng = random.Random(0)
    rows = [arrange(random_logits(rng, vocab_size)) for _ in range(count)]
    return rows, [random_draw(rng, row) for row in rows]


def odd_batch(odd, share, vocab_size, count):
    """That share of each row's logits is `odd`."""
    rng = random.Random(0)
    rows = [random_logits(rng, vocab_size) for _ in range(count)]
    draws = [random_draw(rng, row) for row in rows]
    for row in rows:
        row[rng.sample(range(vocab_size), round(vocab_size * share))] = odd
    return rows, draws


def extreme_batch(vocab_size, count):
    rng = random.Random(0)
    reals = [name for name, values in ORDINARY.items() if isinstance(values[0], float)] + ["dry_base"]
    rows = [random_logits(rng, vocab_size) for _ in range(count)]
    extremes = ({name: rng.choice(EXTREME) for name in rng.sample(reals, 5)} for _ in rows)
    return rows, [random_draw(rng, row, **fixed) for row, fixed in zip(rows, extremes, strict=True)]


def assert_allowed_and_finite(backend, rows, draws):
    for row, draw, drawn in zip(rows, draws, backend(rows, draws), strict=True):
        bias = draw.edits[0]
        assert 0 <= drawn.token < len(row) and drawn.token not in bias.tokens[np.isneginf(bias.amounts)], draw
        assert draw.mask is None or draw.mask[drawn.token // 32] >> drawn.token % 32 & 1, draw
        assert np.isfinite([drawn.logprob or 0, drawn.surprise, *dict(drawn.top).values()]).all(), draw
        assert msgpack.unpackb(msgpack.packb(drawn), use_list=False) == drawn


def _assert_same_top_but_for_ties(row, draw, actual, expected):
    """adaptive_p gives all unlikely tokens the same logit up to rounding, which then decides their order."""
    (whole,) = on_reference([row], [draw._replace(params=replace(draw.params, top_logprobs=len(row)))])
    by_token, logprobs = dict(whole.top), list(dict(actual).values())
    assert logprobs == pytest.approx([logprob for _, logprob in expected], abs=1e-4), draw
    assert logprobs == pytest.approx([by_token[token] for token, _ in actual], abs=1e-4), draw


def assert_agree(backend, rows, draws):
    for row, draw, actual, expected in zip(rows, draws, backend(rows, draws), on_reference(rows, draws), strict=True):
        assert actual.token == expected.token, draw
        assert actual.logprob == pytest.approx(expected.logprob, abs=1e-4), draw
        assert actual.surprise == pytest.approx(expected.surprise, abs=1e-4), draw
        if draw.params.post_sampling and Step.ADAPTIVE_P in draw.params.steps:
            _assert_same_top_but_for_ties(row, draw, actual.top, expected.top)
            continue
        assert [token for token, _ in actual.top] == [token for token, _ in expected.top], draw
        np.testing.assert_allclose(actual.top, expected.top, rtol=1e-6, atol=1e-4, err_msg=str(draw))


def draws_ahead_and_after(seed, vocab_size, drawn_by):
    """Yields each draw of a repetitive reply as made before its last token is seen, that token's output, and the
    draw as made afterwards. `drawn_by` samples a draw.
    """
    rng = random.Random(seed)
    sampling = SamplingParams(
        seed=seed,
        repeat_last_n=rng.choice([1, 2, 9, -1]),
        frequency_penalty=rng.choice([0, 0.3, -0.1, 1e300]),
        presence_penalty=rng.choice([0.7, -0.7]),
        dry_multiplier=rng.choice([0, 0.8, 0.8, 1e-60]),
        dry_base=rng.choice([1, 1.1, 1.75, 1e12]),
        dry_allowed_length=rng.choice([0, 1, 2, 3, 10**12]),
        dry_penalty_last_n=rng.choice([1, 2, 3, 12, -1, -1]),
        mirostat=rng.choice([0, 0, 0, 0, 0, 1, 2]),
        samplers=SAMPLERS,
        adaptive_target=rng.choice([-1, -1, 0.3]),
    )
    breakers = tuple(tuple(rng.choices(range(5), k=rng.choice([1, 2, 2, 3, 4]))) for _ in range(rng.randrange(4)))
    tokens = rng.choices(range(4), k=rng.randrange(1, 6)) * rng.randrange(1, 6)
    request = EngineRequest(0, tokens, sampling, top_logprobs=6, post_sampling=True, dry_breakers=breakers)
    early, late = RequestSampler(request, vocab_size), RequestSampler(request, vocab_size)
    draw = late.draw(tokens)
    for _ in range(12):
        ahead, before = early.draw_ahead(tokens, 0), drawn_by(draw)
        for sampler in early, late:
            sampler.accept(before)
        tokens = [*tokens, before.token]
        yield ahead, before, (draw := late.draw(tokens))
