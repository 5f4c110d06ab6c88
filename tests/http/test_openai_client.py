import asyncio
import math

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.http.wire import HELLO, SMOL

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's word on /v1/completions

CAPITAL = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
COUNTING = {"model": "any", "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 12}


def test_chat_answers_in_the_clients_own_schema(client):
    raw = client.chat.completions.with_raw_response.create(model="any", messages=CAPITAL, temperature=0, max_tokens=80)
    answer = ChatCompletion.model_validate_json(raw.text)  # the client itself does not validate
    assert "Paris" in answer.choices[0].message.content
    assert answer.choices[0].finish_reason == "stop"
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + answer.usage.completion_tokens
    assert answer.timings["predicted_n"] == answer.usage.completion_tokens
    assert answer.timings["cache_n"] + answer.timings["prompt_n"] == answer.usage.prompt_tokens


def test_the_streaming_helper_rebuilds_the_unstreamed_answer(client):
    request = {"model": "any", "messages": HELLO, "seed": 3, "n": 5, "max_tokens": 20, "logprobs": True}
    request["extra_body"] = {"return_progress": True}
    whole = client.chat.completions.create(**request, top_logprobs=2)
    with client.chat.completions.stream(**request, top_logprobs=2, stream_options={"include_usage": True}) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        rebuilt = stream.current_completion_snapshot
    for streamed, unstreamed in zip(rebuilt.choices, whole.choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == ("assistant", unstreamed.message.content)
        assert streamed.finish_reason == unstreamed.finish_reason
        assert streamed.logprobs.content == unstreamed.logprobs.content
        assert {len(entry.top_logprobs) for entry in streamed.logprobs.content} == {2}
    assert rebuilt.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in whole.choices)


async def test_async_streams_beyond_the_slots_equal_lone_answers(smol, client):
    requests = [{"model": "any", "messages": HELLO, "seed": seed, "max_tokens": 10} for seed in range(6)]

    async def streamed(request):
        chunks = await async_client.chat.completions.create(**request, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    async with openai.AsyncOpenAI(base_url=f"{smol.url}/v1", api_key="unused", max_retries=0) as async_client:
        texts = await asyncio.gather(*map(streamed, requests))
    assert texts == [client.chat.completions.create(**request).choices[0].message.content for request in requests]


def test_the_next_turn_finds_the_last_in_the_cache(client):
    question = [{"role": "system", "content": "You answer in one short sentence."}, *CAPITAL]
    first = client.chat.completions.create(model="any", messages=question, temperature=0, max_tokens=60)
    history = [*question, first.choices[0].message, {"role": "user", "content": "And of Italy?"}]
    second = client.chat.completions.create(model="any", messages=history, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_a_final_assistant_message_is_continued(client):
    request = {"model": "any", "temperature": 0, "max_tokens": 2}
    messages = [*CAPITAL, {"role": "assistant", "content": "The capital of France is"}]
    assert client.chat.completions.create(**request, messages=messages).choices[0].message.content == " Paris."
    echoed = client.chat.completions.create(**request, messages=messages, extra_body={"echo": True})
    assert echoed.choices[0].message.content == "The capital of France is Paris."


def test_completion_logprobs_serve_both_shapes(client):
    raw = client.completions.with_raw_response.create(**COUNTING, logprobs=2)
    choice = Completion.model_validate_json(raw.text).choices[0]
    logprobs = choice.logprobs
    assert (choice.text, choice.finish_reason) == (" 5, 6, 7, 8,", "length")
    assert "".join(logprobs.tokens) == choice.text
    assert logprobs.text_offset == [len("".join(logprobs.tokens[:index])) for index in range(12)]
    assert logprobs.token_logprobs == [entry["logprob"] for entry in logprobs.content]
    assert logprobs.token_logprobs == [max(top.values()) for top in logprobs.top_logprobs]
    assert all(len(top) == 2 and 0.3 < sum(map(math.exp, top.values())) <= 1.0001 for top in logprobs.top_logprobs)


@pytest.mark.parametrize(
    ("extra", "text", "finish_reason"),
    [
        ({"stop": "6, 7"}, " 5, ", "stop"),
        ({"stop": ["9", ", 8, 9"]}, " 5, 6, 7, 8,", "length"),
        ({"stop": [", 7", "5, 6, 9"], "echo": True}, "1, 2, 3, 4, 5, 6", "stop"),
        ({"max_tokens": 0, "echo": True}, "1, 2, 3, 4,", "length"),
    ],
)
def test_stop_strings_and_echo(client, extra, text, finish_reason):
    whole = client.completions.create(**COUNTING | extra)
    chunks = list(client.completions.create(**COUNTING | extra, stream=True))
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text, finish_reason)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [finish_reason]
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens


def test_choices_may_outnumber_the_slots_and_each_has_its_own_seed(client):
    request = {"model": "any", "max_tokens": 5, "temperature": 1.5, "extra_body": {"ignore_eos": True}}
    answer = client.completions.create(**request, prompt=["My dog", "The sea is"], n=3, seed=10)
    alone = [
        client.completions.create(**request, prompt=prompt, seed=seed).choices[0].text
        for prompt in ("My dog", "The sea is")
        for seed in (10, 11, 12)
    ]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(alone))
    assert len(set(alone)) == 6
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 30)


def test_models(client):
    (model,) = client.models.list()
    assert model.id == SMOL
    assert client.models.retrieve(SMOL) == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4")


def test_a_streamed_request_that_overflows_gets_a_plain_error(client):
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size") as caught:
        client.completions.create(model="any", prompt=[5] * 8192, stream=True)
    error = caught.value.body
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == ("exceed_context_size_error", 8192, 8192)
