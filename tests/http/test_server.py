import contextlib
import json
import re
import select

import aiohttp
import psutil
import pytest

import warmslot
from tests.http.wire import (
    ENDLESS,
    HELLO,
    TINY_KEY,
    events,
    post,
    response,
    wait_for_idle,
    wait_for_log,
)
from tests.server import Server, wait_until
from warmslot.api.http.routes import ROUTES
from warmslot.api.http.server import HttpServer
from warmslot.api.pipeline.fields import MAX_CHOICES
from warmslot.errors import StartupError
from warmslot.scheduler.queue import Queue
from warmslot.settings import Settings


async def test_every_route_answers_503_while_loading_and_the_port_is_taken():
    server = await HttpServer.bind(Settings.of(port=0))
    try:
        async with aiohttp.ClientSession(server.url) as session:
            for method, path in [("GET", "/health"), ("GET", "/v1/models"), ("POST", "/completion")]:
                async with session.request(method, path) as answer:
                    error = {"code": 503, "message": "Loading model", "type": "unavailable_error"}
                    assert (answer.status, await answer.json()) == (503, {"error": error})
        port = int(server.url.rpartition(":")[2])
        with pytest.raises(StartupError, match=f"127.0.0.1:{port}: Address already in use"):
            await HttpServer.bind(Settings.of(port=port))
    finally:
        await server.close()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {TINY_KEY}"}, 200),
        ({"Authorization": "bearer other"}, 200),
        ({"Authorization": TINY_KEY}, 200),
        ({"X-Api-Key": TINY_KEY}, 200),
        ({"Authorization": f"Basic {TINY_KEY}"}, 401),
        ({}, 401),
        ({"Authorization": "Bearer "}, 401),
        ({"Authorization": f"Bearer {TINY_KEY[:-1]}"}, 401),
        ({"X-Api-Key": "clé"}, 401),
    ],
)
def test_the_ways_to_give_a_key(tiny, headers, status):
    for path, body in [("/v1/models", None), ("/props", None), ("/slots", None), ("/completion", {"prompt": "a"})]:
        code, answer = tiny.call(path, body, headers=headers)
        assert code == status
        assert code == 200 or answer["error"]["type"] == "authentication_error"
    assert tiny.call("/health", headers=headers)[0] == 200


def test_every_route_but_health_and_the_page_needs_a_key(tiny):
    opened = {
        path
        for path in [*ROUTES, "/unknown"]
        for method in ["GET", "POST", "DELETE", "OPTIONS"]
        if tiny.status(re.sub("{.*?}", "0", path), method, headers={}) != 401
    }
    assert opened == {"/health", "/v1/health", "/", "/index.html", "/web/{name}"}


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(tiny):
    logged = len(tiny.log)
    tiny.json("/v1/completions?q=secret", {"prompt": "secret", "n_predict": 2, "ignore_eos": True})
    tiny.call("/completions", {"prompt": "secret", "samplers": ["secret"]})
    wait_for_log(tiny, "POST /completions 400", logged)
    (line,) = [line for line in tiny.log[logged:] if "POST /v1/completions 200" in line]
    assert "2 generated" in line
    assert not any("secret" in line or TINY_KEY in line for line in tiny.log)


def test_a_full_queue_answers_429(smol):
    body = ENDLESS | {"n": MAX_CHOICES}
    with contextlib.ExitStack() as stack:
        count = Queue.max_requests // MAX_CHOICES + 1
        connections = [stack.enter_context(post(smol, "/completion", body)) for _ in range(count)]
        (refused,), _, _ = select.select(connections, [], [], 120)
        answer = response(refused)
        assert (answer.status, answer.getheader("Retry-After")) == (429, "1")
        assert "queue is full" in json.load(answer)["error"]["message"]
    wait_for_idle(smol)


@pytest.fixture(scope="module")
def templated(tiny_model):
    template = (
        "{% if mood == 'bad' %}{{ raise_exception('no bad moods') }}{% endif %}{{ mood }} {{ place }} "
        "{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.x }}){% endfor %};"
        "{% endfor %}"
    )
    flags = ["--chat-template", template, "--chat-template-kwargs", '{"mood": "calm", "place": "here"}']
    with Server("-m", tiny_model, "-np", 1, "-c", 256, "-t", 1, "--no-slots", "--context-shift", *flags) as server:
        yield server


@pytest.mark.slow
def test_template_variables_come_from_the_request_and_then_the_flags(templated):
    body = {"messages": HELLO, "chat_template_kwargs": {"mood": "glad"}}
    assert templated.json("/apply-template", body) == {"prompt": "glad here user:Hello!;"}
    status, refusal = templated.call("/v1/chat/completions", body | {"chat_template_kwargs": {"mood": "bad"}})
    assert status == 400
    assert "no bad moods" in refusal["error"]["message"]


def test_earlier_tool_calls_reach_the_template_decoded(templated):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 7}'}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "8"}]
    assert templated.json("/apply-template", {"messages": messages}) == {"prompt": "calm here assistant:f(7);tool:8;"}


async def test_the_python_client_reads_a_reply_of_several_contexts(templated):
    async with warmslot.connect(templated.url) as client:
        chunks = [chunk async for chunk in client.generate("a", max_tokens=700, ignore_eos=True, n_keep=-1)]
    assert sum(len(chunk.tokens) for chunk in chunks) == chunks[-1].usage.completion_tokens == 700
    assert (chunks[-1].finish_reason, chunks[-1].approximate) == ("length", True)


def test_slots_can_be_hidden(templated):
    assert templated.call("/slots")[1]["error"]["type"] == "not_supported_error"
    assert templated.json("/props")["endpoint_slots"] is False


def test_a_lost_slot_ends_a_stream_that_cannot_resume_with_an_error(templated):
    family = psutil.Process(templated.process.pid).children(recursive=True)
    (slot,) = [process for process in family if "ray::Slot" in " ".join(process.cmdline())]
    with post(templated, "/v1/completions", ENDLESS | {"stream": True}) as connection:
        answer = response(connection)
        for _ in range(2 * 300):  # an event has two lines, and the context 256 tokens
            answer.readline()
        slot.kill()
        error = json.loads(answer.read().rpartition(b"data: ")[2])["error"]
    assert (error["code"], error["type"]) == (500, "server_error") and "shifted its context" in error["message"]
    assert templated.json("/completion", {"prompt": "a", "n_predict": 1})["tokens_predicted"] == 1


def test_stopping_the_server_ends_open_requests_with_an_error_and_leaves_no_process(templated):
    family = psutil.Process(templated.process.pid).children(recursive=True)
    body = ENDLESS | {"n": MAX_CHOICES}
    recorded = {"X-Conversation-Id": "left"}
    with post(templated, "/v1/completions", body | {"stream": True}) as running:
        answer = response(running)
        with post(templated, "/completions", body | {"stream": True}, headers=recorded):
            wait_until(lambda: templated.json("/v1/streams/lookup", {"conversation_ids": ["left"]}))
        with post(templated, "/completion", body) as queued:
            templated.json("/health")  # answered only after that request has been taken in
            templated.process.terminate()
            error = {"error": {"code": 503, "message": "the server is shutting down", "type": "unavailable_error"}}
            assert events(answer)[-1] == error
            assert json.load(response(queued)) == error
    assert templated.process.wait(60) == 0
    assert [process for process in family if process.is_running()] == []
    wait_for_log(templated, "POST /completions 503", 0)
    assert not any("Traceback" in line for line in templated.log)
