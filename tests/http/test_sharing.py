"""A prefix is computed once, whichever slot asks, and reading it from the cache changes no logprob."""

import json

import pytest

from tests.http.wire import fresh_salt, post, random_tokens, response, sampled, stream, wait_for_idle
from warmslot.bench.session import together

pytestmark = pytest.mark.slow

SYSTEM_PROMPT = random_tokens("system", 1200)
QUESTION = {"prompt": SYSTEM_PROMPT + random_tokens("question", 20), "seed": 1, "n_predict": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def cold(smol):
    logprobs, cached_tokens = sampled(smol, QUESTION | fresh_salt())
    assert cached_tokens == 0
    return logprobs


def test_four_simultaneous_requests_compute_their_system_prompt_once(smol, cold):
    """Two ask the same, so at least one of those two reads what another is still computing."""
    others = [QUESTION | {"prompt": SYSTEM_PROMPT + random_tokens(name, 20)} for name in "ab"]
    salt = fresh_salt()
    results = together(lambda body: sampled(smol, body | salt), [QUESTION, *others, QUESTION])
    assert results[0][0] == results[3][0] == cold
    assert 1260 <= sum(1220 - cached_tokens for _, cached_tokens in results) <= 1280


def test_a_retry_resumes_where_the_abandoned_prefill_was(smol, cold):
    body = QUESTION | fresh_salt()
    watched = body | {"stream": True, "return_progress": True}
    with post(smol, "/completion", watched) as connection, response(connection) as answer:
        reports = (json.loads(line[6:])["prompt_progress"] for line in answer if line.strip())
        processed = next(report["processed"] for report in reports if report["processed"] >= 64)
    assert processed < 1220
    wait_for_idle(smol)
    logprobs, cached_tokens = sampled(smol, body)
    assert logprobs == cold
    assert cached_tokens >= processed // 64 * 64


def test_every_slot_reuses_a_prefix_to_the_token(smol):
    body = {"prompt": random_tokens("story", 150), "seed": 2} | fresh_salt()
    cold, _ = sampled(smol, body | {"id_slot": 0})
    assert [sampled(smol, body | {"id_slot": slot}) for slot in range(4)] == [(cold, 149)] * 4
    for length in (1, 64, 100, 140):
        branch = body | {"prompt": [*body["prompt"][:length], 7, 8], "id_slot": 3, "n_predict": 2}
        assert sampled(smol, branch) == (sampled(smol, branch | fresh_salt())[0], length)
    assert sampled(smol, body | {"id_slot": 3}) == (cold, 149)


def test_choices_share_one_prefill(smol):
    body = {"prompt": random_tokens("choices", 150), "seed": 3, "n_predict": 4, "n_probs": 3}
    answers = smol.json("/completion", body | {"n": 6} | fresh_salt())
    assert sorted(answer["timings"]["prompt_n"] for answer in answers) == [1] * 5 + [150]
    for index in (0, 5):
        assert answers[index]["completion_probabilities"] == sampled(smol, body | {"seed": 3 + index} | fresh_salt())[0]


def test_usage_counts_what_was_cached_before_the_request_and_not_what_its_choices_shared(smol):
    prompts = [random_tokens(name, 70) for name in "cd"]
    body = {"prompt": prompts, "n": 3, "max_tokens": 2, "ignore_eos": True, "stream_options": {"include_usage": True}}
    body |= fresh_salt()
    cold = smol.json("/v1/completions", body)
    warm = stream(smol, "/v1/completions", body)[-2]
    for answer, cached_tokens in ((cold, 0), (warm, 69)):
        usage, timings = answer["usage"], answer["timings"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (140, 12)
        assert usage["prompt_tokens_details"]["cached_tokens"] == 2 * cached_tokens
        assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (
            cached_tokens,
            70 - cached_tokens,
            2,
        )
