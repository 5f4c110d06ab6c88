import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.http.wire import HELLO, fresh_salt, sampled, stream

STORY = "The lighthouse keeper counted the ships that passed, and wrote each name in a small green book. " * 8


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 7, "temperature": 1.2, "repeat_penalty": 1.1}])
def test_cold_cached_and_batched_answers_are_identical(smol, sampling):
    body = {"prompt": STORY + "One night", "id_slot": 0} | sampling | fresh_salt()
    cold, cached_tokens = sampled(smol, body)
    assert cached_tokens == 0

    warm, whole_prefix = sampled(smol, body)
    elsewhere = fresh_salt()
    sampled(smol, body | {"prompt": STORY[:333] + " elephants"} | elsewhere)
    rewound, part_of_it = sampled(smol, body | elsewhere)
    assert 0 < part_of_it < whole_prefix
    assert warm == rewound == cold

    others = [
        {"prompt": STORY[: 90 * slot], "id_slot": slot, "n_predict": 30, "ignore_eos": True} for slot in (1, 2, 3)
    ]
    with ThreadPoolExecutor(4) as pool:
        *_, (batched, _) = pool.map(lambda each: sampled(smol, each), [*others, body | {"cache_prompt": False}])
    assert batched == cold


def openai_parts(path, choice):
    message = choice.get("delta") or choice.get("message") or {}
    text = choice["text"] if path == "/v1/completions" else message.get("content") or ""
    return choice["index"], text, (choice["logprobs"] or {}).get("content", []), choice["finish_reason"]


def totals(path, answers):
    """Each choice's text, logprobs and finish, summed over chunks or whole answers."""
    if path == "/completion":
        parts = [(a["index"], a["content"], a.get("completion_probabilities", []), a.get("stop_type")) for a in answers]
    else:
        parts = [openai_parts(path, choice) for answer in answers if answer != "[DONE]" for choice in answer["choices"]]
    summed = {}
    for index, text, logprobs, finish in parts:
        so_far = summed.get(index, ("", [], None))
        assert so_far[2] is None
        summed[index] = (so_far[0] + text, so_far[1] + logprobs, finish)
    return summed


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_streams_add_up_to_the_unstreamed_answer(tiny, path):
    """The model is pushed to a few bytes, which make whole, split and invalid characters, and many near stops."""
    rng = random.Random(path)
    biases = [[token, 60] for token in tiny.json("/tokenize", {"content": "abé€"})["tokens"]]
    texts, finishes = "", set()
    for seed in range(12):
        stops = ["".join(rng.choices("abé\ufffd", k=rng.randint(3, 4))) for _ in range(2)]
        body = {"prompt": "x", "messages": HELLO, "seed": seed, "n": 3, "n_probs": 2, "stop": stops}
        body |= {"logit_bias": biases, "max_tokens": rng.randint(1, 40)}
        answer = tiny.json(path, body)
        whole = totals(path, answer if isinstance(answer, list) else [answer])
        assert totals(path, stream(tiny, path, body)) == whole
        for text, logprobs, finish in whole.values():
            generated = bytes(byte for entry in logprobs for byte in entry["bytes"]).decode(errors="replace")
            cut = min((generated.index(stop) for stop in stops if stop in generated), default=None)
            assert text == generated[:cut]
            assert (finish in ("limit", "length")) == (cut is None)
            texts += text
            finishes.add(finish)
    assert {"é", "\ufffd"} <= set(texts)
    assert len(finishes) == 2


@pytest.mark.parametrize("has_stop", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_tokens_that_come_in_runs_are_streamed_as_if_each_came_alone(tiny, path, has_stop):
    """A stream with `timings_per_token` takes each token by itself, and builds each chunk whole."""

    def choices(**fields):
        prompt = {"messages": HELLO} if "chat" in path else {"prompt": "Hello"}
        chunks = stream(tiny, path, prompt | {"seed": 3, "n": 2, "max_tokens": 24, "ignore_eos": True} | fields)[:-1]
        assert len({(chunk["id"], chunk["model"], chunk["object"]) for chunk in chunks}) == 1
        return sorted((choice for chunk in chunks for choice in chunk["choices"]), key=lambda each: each["index"])

    texts = [text for index, text, *_ in (openai_parts(path, choice) for choice in choices()) if text and not index]
    stop = {"stop": ["".join(texts[6:9])]} if has_stop else {}
    found = choices(**stop)
    assert found == choices(**stop, timings_per_token=True)
    assert ("stop" in [choice["finish_reason"] for choice in found]) == has_stop
