"""`echo` with `logprobs`, and `prompt_logprobs`."""

import pytest

from tests.http.wire import HELLO, fresh_salt, stream

TEXT = "Naïve question: what is the capital of France? Paris."


def test_echo_scores_the_prompt_for_the_official_client(client, smol):
    (choice,) = client.completions.create(model="", prompt=TEXT, max_tokens=0, echo=True, logprobs=2).choices
    found, tokens = choice.logprobs, smol.json("/tokenize", {"content": TEXT})["tokens"]
    assert choice.text == TEXT and len(found.tokens) == len(found.token_logprobs) == len(tokens)
    assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
    assert all(2 <= len(top) <= 3 for top in found.top_logprobs[1:])
    assert TEXT[found.text_offset[-2] : found.text_offset[-1]] == found.tokens[-2] == " Paris"
    (choice,) = client.completions.create(model="", prompt="a<|im_end|> b", max_tokens=0, echo=True, logprobs=0).choices
    assert choice.logprobs.tokens == ["a", "<|im_end|>", " b"] and choice.logprobs.text_offset == [0, 1, 11]


def test_a_miss_of_a_scored_prompt_is_not_taken_for_an_eviction(smol):
    body, scored = {"max_tokens": 0} | fresh_salt(), {"echo": True, "logprobs": 0}
    asked = [(" Paris", {}), (" Rome", scored), (" Oslo", scored)]
    answers = [smol.json("/v1/completions", body | fields | {"prompt": f"{TEXT}{end}!"}) for end, fields in asked]
    assert [each["cache_miss"]["reason"] for each in answers] == ["new", "no_scores", "differs"]


def test_scores_are_the_same_as_generated_cold_and_warm(smol):
    body = {
        "prompt": [504, 3575],
        "max_tokens": 80,
        "logprobs": 2,
        "seed": 1,
        "ignore_eos": True,
        "return_tokens": True,
    }
    (made,) = smol.json("/v1/completions", body)["choices"]
    again = {"prompt": body["prompt"] + made["tokens"], "max_tokens": 0, "logprobs": 2, "echo": True} | fresh_salt()
    for cached_tokens in 0, 81:
        answer = smol.json("/v1/completions", again)
        assert answer["choices"][0]["logprobs"]["content"][1:] == made["logprobs"]["content"]
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached_tokens


def test_a_batch_of_choices_reads_its_question_once(smol):
    prompts = [f"{TEXT * 8} The answer is {letter}" for letter in "ABCD"]
    usage = smol.json(
        "/v1/completions", {"prompt": prompts, "max_tokens": 1, "logprobs": 1, "echo": True} | fresh_salt()
    )["usage"]
    assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] <= usage["prompt_tokens"] / 4 + 6


def test_a_stream_has_the_scores_with_its_first_text(smol):
    body = {"prompt": TEXT, "max_tokens": 3, "logprobs": 1, "echo": True, "temperature": 0, "prompt_logprobs": 2}
    (whole,) = smol.json("/v1/completions", body)["choices"]
    chunks = [chunk["choices"][0] for chunk in stream(smol, "/v1/completions", body)[:-1]]
    streamed = [value for chunk in chunks if chunk["logprobs"] for value in chunk["logprobs"]["token_logprobs"]]
    assert streamed == whole["logprobs"]["token_logprobs"] and chunks[0]["prompt_logprobs"] == whole["prompt_logprobs"]
    assert all(len(each["top_logprobs"]) == 1 for each in whole["logprobs"]["content"])


def test_vllms_field_in_a_completion_and_in_a_chat(smol):
    answer = smol.json("/v1/chat/completions", body := {"messages": HELLO, "max_tokens": 1, "prompt_logprobs": 2})
    text = smol.json("/apply-template", body)["prompt"]
    (choice,) = smol.json("/v1/completions", {"prompt": text, "max_tokens": 1, "prompt_logprobs": 2})["choices"]
    first, *rest = answer["prompt_logprobs"]
    assert choice["prompt_logprobs"] == answer["prompt_logprobs"] and choice["logprobs"] is None and first is None
    for token, entries in zip(smol.json("/tokenize", {"content": text})["tokens"][1:], rest, strict=True):
        assert str(token) in entries and sorted(each["rank"] for each in entries.values() if each["rank"]) == [1, 2]
    assert [
        each["prompt_logprobs"] for each in stream(smol, "/v1/chat/completions", body) if "prompt_logprobs" in each
    ] == [answer["prompt_logprobs"]]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": [5] * 2000, "prompt_logprobs": 1000}, "the limit is 1048576"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"echo": True, "logprobs": 1, "post_sampling_probs": True}, "post_sampling_probs"),
    ],
)
def test_refusals(smol, fields, words):
    status, answer = smol.call("/v1/completions", {"prompt": "a", "max_tokens": 0} | fields)
    assert status == 400 and words in answer["error"]["message"]
