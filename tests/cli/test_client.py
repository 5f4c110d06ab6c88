import asyncio
import gc
import math
import socket
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import pytest

import warmslot
from tests.cli.conftest import API_KEY
from tests.server import wait_until

ENDLESS = {"ignore_eos": True}
SHORT = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
MESSAGES = [{"role": "user", "content": "hello world"}]


@pytest.fixture
async def client(server):
    gc.disable()  # a dropped generation must not need the cycle collector
    try:
        async with warmslot.connect(server.url, api_key=API_KEY) as client:
            yield client
    finally:
        gc.enable()


async def read(generation):
    async with asyncio.timeout(60):
        return [chunk async for chunk in generation]


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


async def slot_becomes(server, *, busy):
    await asyncio.to_thread(wait_until, lambda: server.json("/slots")[0]["is_processing"] == busy, 20)


def test_every_public_name_resolves():
    assert all(getattr(warmslot, name).__name__ == name for name in warmslot.__all__)


@pytest.mark.parametrize("prompt", ["once upon a time", [40, 41, 42]])
async def test_a_prompt_gives_what_the_http_route_gives(client, server, prompt):
    *chunks, last = await read(client.generate(prompt, logprobs=2, cache_prompt=False, **SHORT))
    whole = server.json("/completion", {"prompt": prompt, "n_probs": 2, "return_tokens": True} | SHORT)
    entries = whole["completion_probabilities"]
    assert (text_of([*chunks, last]), tokens_of(chunks)) == (whole["content"], whole["tokens"])
    assert [logprob for chunk in chunks for logprob in chunk.logprobs] == [entry["logprob"] for entry in entries]
    assert chunks[0].top_logprobs[0] == {top["id"]: top["logprob"] for top in entries[0]["top_logprobs"]}
    assert {chunk.finish_reason for chunk in chunks} == {None}
    usage = warmslot.Usage(prompt_tokens=whole["tokens_evaluated"], cached_tokens=0, completion_tokens=12)
    assert (last.finish_reason, last.usage) == ("length", usage)


async def test_messages_give_what_the_chat_route_gives(client, server):
    whole = server.json("/v1/chat/completions", {"messages": MESSAGES} | SHORT)
    messages = list(MESSAGES)
    generation = client.generate(messages, **SHORT)
    messages.clear()
    chunks = await read(generation)
    assert text_of(chunks) == whole["choices"][0]["message"]["content"]
    assert len(tokens_of(chunks)) == 12
    assert chunks[-1].usage.cached_tokens == whole["usage"]["prompt_tokens"] - 1


async def test_pythons_own_types_mean_the_same_as_plain_ones(client):
    options = SHORT | {"cache_prompt": False}
    (first, *_) = tokens_of(await read(client.generate([40, 41, 42], **options)))
    plain = await read(client.generate([40, 41, 42], logprobs=3, logit_bias={first: False}, stop=["zz"], **options))
    assert first not in tokens_of(plain)
    options |= {"logprobs": True, "top_logprobs": 3, "logit_bias": {np.int64(first): -math.inf}, "stop": {"zz"}}
    for prompt in (np.arange(40, 43), list(np.arange(40, 43)), range(40, 43)):
        assert await read(client.generate(prompt, **options)) == plain


@pytest.mark.parametrize(("field", "value"), [("prompt", b"hello"), ("top_p", math.nan), ("stop", object())])
async def test_a_value_that_json_cannot_hold_is_named_and_replaces_nothing(client, field, value):
    running = client.generate("hello", conversation=1, **SHORT)
    with pytest.raises(warmslot.InvalidRequestError, match=f"^invalid {field}: "):
        client.generate(conversation=1, **{"prompt": "hello", field: value})
    assert (await read(running))[-1].finish_reason == "length"


async def test_half_an_emoji_is_read_as_the_replacement_character(client):
    half, replaced = [await read(client.generate(text, logprobs=1, **SHORT)) for text in ("a \ud83d", "a \ufffd")]
    assert [each for chunk in half for each in chunk.logprobs] == [
        each for chunk in replaced for each in chunk.logprobs
    ]
    assert len(tokens_of(half)) == 12


async def test_tools_are_refused_since_their_calls_would_be_lost(client):
    with pytest.raises(warmslot.InvalidRequestError, match="tools"):
        client.generate(MESSAGES, tools=[{"type": "function", "function": {"name": "f"}}])


async def test_connect_asks_for_a_whole_url():
    with pytest.raises(warmslot.WarmslotError, match="expected a URL such as http://"):
        await warmslot.connect("127.0.0.1:8080")


async def test_choices_are_told_apart(client):
    chunks = await read(client.generate("hello", n=2, **SHORT))
    second = await read(client.generate("hello", **SHORT | {"seed": 2}))
    assert tokens_of(chunk for chunk in chunks if chunk.index == 1) == tokens_of(second)


async def test_break_stops_the_work_even_if_a_variable_holds_the_generation(client, server):
    generation = client.generate("hello", **ENDLESS)
    async for _ in generation:
        await slot_becomes(server, busy=True)
        break
    await slot_becomes(server, busy=False)
    assert await read(generation) == []


@pytest.mark.parametrize("chunks_read", [0, 1])
async def test_dropping_stops_the_work(client, server, chunks_read):
    generation = client.generate("hello", **ENDLESS)
    for _ in range(chunks_read):
        await anext(generation)
    await slot_becomes(server, busy=True)
    del generation
    await slot_becomes(server, busy=False)


async def test_a_generation_dropped_at_once_leaves_the_slot_free(client):
    client.generate("hello", **ENDLESS)
    assert len(tokens_of(await read(client.generate("hello", **SHORT)))) == 12


async def test_aclose_stops_the_work(client, server):
    generation = client.generate(MESSAGES, **ENDLESS)
    await slot_becomes(server, busy=True)
    await generation.aclose()
    await slot_becomes(server, busy=False)
    assert await read(generation) == []


@pytest.mark.parametrize("pause_s", [None, 600])
async def test_cancelling_the_reader_stops_the_work(client, server, pause_s):
    generation = client.generate("hello", **ENDLESS)

    async def reader():
        async for _ in generation:
            if pause_s:
                await asyncio.sleep(pause_s)

    task = asyncio.create_task(reader())
    await slot_becomes(server, busy=True)
    task.cancel()
    await slot_becomes(server, busy=False)


async def test_a_new_generation_replaces_the_one_in_its_conversation(client, server):
    alone = await read(client.generate("second", **SHORT))
    first = asyncio.create_task(read(client.generate("first", conversation="a", **ENDLESS)))
    await slot_becomes(server, busy=True)
    never_started = client.generate("in between", conversation="a", **ENDLESS)
    second = client.generate("second", conversation="a", **SHORT)
    assert tokens_of(await read(second)) == tokens_of(alone)
    assert (await first)[-1] == warmslot.Chunk(finish_reason="replaced")
    assert await read(never_started) == [warmslot.Chunk(finish_reason="replaced")]


async def test_other_conversations_are_left_alone(client):
    generations = [client.generate("hello", conversation=name, **SHORT) for name in ("a", "b", None, None)]
    assert [(await read(generation))[-1].finish_reason for generation in generations] == ["length"] * 4


async def test_closing_the_client_fails_its_generations_and_spares_the_server(client, server):
    generation = client.generate("hello", **ENDLESS)
    await slot_becomes(server, busy=True)
    await client.close()
    with pytest.raises(warmslot.GenerationError, match="closed"):
        await read(generation)
    with pytest.raises(warmslot.GenerationError, match="closed"):
        client.generate("hello")
    await slot_becomes(server, busy=False)


async def test_a_bad_request_raises_with_the_servers_message(client):
    with pytest.raises(warmslot.InvalidRequestError, match="top_p"):
        await read(client.generate("hello", top_p=2))


async def test_connect_checks_the_key_and_the_address(server):
    with pytest.raises(warmslot.InvalidRequestError, match="API Key"):
        await warmslot.connect(server.url, api_key="wrong")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(warmslot.WarmslotError, match="cannot reach"):
            await warmslot.connect(f"http://127.0.0.1:{deaf.getsockname()[1]}")


async def test_start_raises_the_servers_own_error(tmp_path):
    with pytest.raises(warmslot.StartupError, match=r"^cannot load .*gone\.gguf"):
        await warmslot.start(tmp_path / "gone.gguf")
    with pytest.raises(warmslot.StartupError, match=r"^--control-vector"):
        await warmslot.start(None, "--control-vector", "vector.gguf")


@pytest.mark.parametrize("is_unix", [False, True])
@pytest.mark.slow
async def test_start_serves_until_the_block_ends(model, is_unix, request):
    others = set(psutil.Process().children(recursive=True))
    request.addfinalizer((folder := tempfile.TemporaryDirectory(dir="/tmp")).cleanup)  # a socket's path must be short
    path = f"{folder.name}/my llm.sock"
    async with warmslot.start(model, "-np", 1, "-t", 1, "--api-key", "other", *["--host", path] * is_unix) as client:
        assert client.url.startswith(f"unix://{path}" if is_unix else "http://127.0.0.1:")
        tokens = tokens_of(await read(client.generate(MESSAGES, **SHORT)))
        async with warmslot.connect(client.url, api_key="other") as second:
            assert tokens_of(await read(second.generate(MESSAGES, **SHORT))) == tokens and len(tokens) == 12
        family = set(psutil.Process().children(recursive=True)) - others
    assert family
    assert not any(process.is_running() for process in family)


async def test_cancelling_start_leaves_no_process(model):
    others = set(psutil.Process().children(recursive=True))

    def family():
        return set(psutil.Process().children(recursive=True)) - others

    starting = asyncio.ensure_future(warmslot.start(model))
    await asyncio.to_thread(wait_until, lambda: len(family()) > 1)
    started = family()
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert not any(process.is_running() for process in started)


PARENT = """
import asyncio, sys, warmslot

async def main():
    await warmslot.start(sys.argv[1], "-np", 1, "-t", 1)
    print("ray" in sys.modules, flush=True)
    sys.stdin.read()

asyncio.run(main())
"""


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_started_server_dies_with_its_parent(model):
    command = [sys.executable, "-c", PARENT, model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "False\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert family
    wait_until(lambda: not any(map(is_alive, family)))
