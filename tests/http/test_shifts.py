"""The two opt-in uses of shifted KV. They must be useful, be reported, and reach no other request."""

import itertools
import json

import pytest

from tests.http.wire import (
    CRAMPED_POOL_TOKENS,
    fresh_salt,
    post,
    response,
    sampled,
    stream,
    wait_for_idle,
)

pytestmark = pytest.mark.slow

OPENING = "Notes from the harbour office, kept by the clerk on duty.\n"
ASIDE = "It rained all morning, and nobody came to the window until the ferry had left for the islands.\n" * 2
NOTE = (
    "The captain of the red boat is called Marguerite Okonkwo, and her cargo is saffron.\n"
    "She sails at dawn with a crew of nine, and she has paid her fees for the whole of the year.\n"
    "Her boat lies at the north pier, between the old crane and the shed where the nets are mended.\n"
)
QUESTION = "As we said, the captain of the red boat is called"
GREEDY = {"temperature": 0, "ignore_eos": True}


def tokens_of(server, *texts):
    return [token for text in texts for token in server.json("/tokenize", {"content": text})["tokens"]]


@pytest.mark.parametrize(
    ("before", "after"),
    [((OPENING, ASIDE, NOTE), (OPENING, NOTE)), ((OPENING, NOTE), (OPENING, ASIDE, NOTE))],
    ids=["deletion", "insertion"],
)
def test_cache_reuse_survives_an_edit_beside_a_sharer(smol, before, after):
    salt = fresh_salt()
    original = GREEDY | salt | {"prompt": tokens_of(smol, *before), "n_predict": 40, "n_probs": 3}
    edited = GREEDY | salt | {"prompt": tokens_of(smol, *after, QUESTION), "n_predict": 6, "id_slot": 0}
    alone, _ = sampled(smol, original | {"id_slot": 0})

    with post(smol, "/completion", original | {"id_slot": 1, "stream": True}) as sharer, response(sharer) as answer:
        reused = smol.json("/completion", edited | {"n_cache_reuse": 16})
        chunks = [json.loads(line[6:]) for line in answer if line.strip()]
    assert reused["timings"]["cache_n"] == len(tokens_of(smol, OPENING, NOTE))
    assert (reused["approximate"], reused["truncated"]) == (True, False)
    assert reused["content"].startswith(" Marguerite Ok")
    assert [entry for chunk in chunks for entry in chunk.get("completion_probabilities", [])] == alone
    assert chunks[-1]["approximate"] is False

    assert sampled(smol, edited)[0] == sampled(smol, edited | fresh_salt())[0]
    assert sampled(smol, original)[0] == alone


@pytest.fixture(scope="module")
def counting(cramped):
    """Leaves room for 10 tokens."""
    tokens = tokens_of(cramped, " ".join(f"{number}," for number in range(100, 400)))
    return GREEDY | fresh_salt() | {"prompt": tokens[: CRAMPED_POOL_TOKENS - 10]}, tokens[CRAMPED_POOL_TOKENS - 10 :]


def test_a_reply_goes_on_past_the_context_and_spoils_no_cached_page(cramped, counting):
    body, continuation = counting
    short = cramped.json("/completion", body | {"n_predict": 8, "n_probs": 3})
    assert (short["truncated"], short["approximate"]) == (False, False)

    long = cramped.json("/completion", body | {"n_predict": 40, "n_probs": 3, "n_keep": 4, "n_discard": 100})
    assert (long["truncated"], long["approximate"], long["stop_type"]) == (True, True, "limit")
    assert [entry["id"] for entry in long["completion_probabilities"]] == continuation[:40]
    assert long["completion_probabilities"][:8] == short["completion_probabilities"]
    slots = cramped.json(f"/slots?cache_salt={body['cache_salt']}")
    assert long["tokens_cached"] == slots[long["id_slot"]]["n_prompt_tokens"] == len(body["prompt"]) + 39 - 100

    again = sampled(cramped, body | {"n_predict": 8})
    assert again == (short["completion_probabilities"], len(body["prompt"]) - 1)


def test_openai_choices_shift_alike_and_say_so(cramped, counting):
    body, continuation = counting
    body = body | {"max_tokens": 20, "n": 2, "return_tokens": True}
    answer = cramped.json("/v1/completions", body)
    assert [choice["tokens"] for choice in answer["choices"]] == [continuation[:20]] * 2
    assert answer["usage"]["total_tokens"] == len(body["prompt"]) + 40
    streamed = [chunk["choices"][0] for chunk in stream(cramped, "/v1/completions", body | {"n": 1})[:-1]]
    for choice in (*answer["choices"], streamed[-1]):
        assert (choice["finish_reason"], choice["approximate"], choice["truncated"]) == ("length", True, True)


def test_a_shift_that_moves_nothing_is_still_reported(cramped, counting):
    body = counting[0] | {"max_tokens": 12, "n_keep": 4, "n_discard": CRAMPED_POOL_TOKENS}
    (choice,) = cramped.json("/v1/completions", body)["choices"]
    assert (choice["approximate"], choice["truncated"]) == (False, True)


def test_a_reply_without_a_limit_outlasts_the_context(cramped, counting):
    body, continuation = counting
    with post(cramped, "/completion", body | {"stream": True}) as connection, response(connection) as answer:
        chunks = itertools.islice((json.loads(line[6:]) for line in answer if line.strip()), 20)
        assert [token for chunk in chunks for token in chunk["tokens"]] == continuation[:20]
    wait_for_idle(cramped)
