import asyncio
import itertools
import json

import openai
import pytest

from tests.http.wire import ENDLESS, HELLO, TINY_KEY, post, response, wait_for_decoding, wait_for_idle
from warmslot.api.http.errors import ApiError


def test_a_queued_stream_is_pinged_and_then_answered(pinged):
    body = {"model": "any", "messages": HELLO, "seed": 1, "max_tokens": 8}
    with openai.OpenAI(base_url=f"{pinged.url}/v1", api_key=TINY_KEY, max_retries=0, timeout=60) as client:
        expected = client.chat.completions.create(**body).choices[0].message.content
        with post(pinged, "/completion", ENDLESS):
            wait_for_decoding(pinged)
            unstreamed = post(pinged, "/v1/chat/completions", body)
            raw = post(pinged, "/v1/chat/completions", body | {"stream": True})
            chunks = client.chat.completions.create(**body, stream=True)  # returns with the headers
            with raw, response(raw) as answer:
                assert answer.read(16) == b": ping\n\n" * 2
            assert pinged.call("/completion", {"prompt": [10**6], "stream": True})[0] == 400
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    with unstreamed:
        assert json.load(response(unstreamed))["choices"][0]["message"]["content"] == expected


def test_a_stream_whose_tokens_have_no_text_is_pinged(pinged):
    (end,) = pinged.json("/tokenize", {"content": "<|im_start|>"})["tokens"]
    body = ENDLESS | {"logit_bias": [[end, 1000]], "stream": True}
    with post(pinged, "/v1/completions", body) as connection, response(connection) as answer:
        assert answer.readline() == b": ping\n"
        wait_for_decoding(pinged)
    wait_for_idle(pinged)


@pytest.mark.parametrize("interval_s", [0.001, 0, -1])
async def test_pings_events_and_a_failure_arrive_whole_and_in_the_order_in_which_they_were_made(scripted, interval_s):
    numbers = itertools.count()

    def event(kind, padding=0):
        return b"%d %b %b\n\n" % (next(numbers), kind, b"x" * padding)

    async def handler(app, ctx):
        ctx.failure = lambda error: event(b"failure")
        async with ctx.pinging(lambda: event(b"ping"), interval_s):
            for padding in [1, 2**23, 1, 2**23]:  # more than a socket takes at once
                await ctx.send_events(event(b"chunk", padding))
                await asyncio.sleep(0.02)
            await ctx.send_events(event(b"chunk"), more_ready=True)
            raise ApiError(500, "lost")

    server = await scripted(handler)
    async with server.request("POST", "/script") as answer:
        received = [block.split() for block in (await answer.read()).split(b"\n\n")[:-1]]
    assert [int(block[0]) for block in received] == list(range(next(numbers)))
    kinds = [block[1] for block in received]
    assert [kind for kind in kinds if kind != b"ping"] == [b"chunk"] * 5 + [b"failure"]
    assert (b"ping" in kinds) == (interval_s > 0)
