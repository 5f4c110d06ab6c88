"""Streams under an X-Conversation-Id, on a real model. test_recordings.py has their bounds."""

import json
import time
from urllib.parse import quote

import openai
import pytest

from tests.http.wire import (
    ENDLESS,
    HELLO,
    TINY_KEY,
    busy_slots,
    connect,
    fresh_salt,
    head,
    key,
    post,
    response,
    wait_for_decoding,
    wait_for_idle,
    wait_for_log,
)
from tests.server import wait_until

pytestmark = pytest.mark.slow

SHORT = {"prompt": "a", "messages": HELLO, "seed": 3, "n_predict": 300, "ignore_eos": True}


def start(server, name, body=ENDLESS, path="/v1/completions", headers=None):
    return post(server, path, body | {"stream": True}, headers={"X-Conversation-Id": name} | (headers or {}))


def ask(server, method, path, headers=None):
    with connect(server) as connection:
        connection.sendall(head(server, path, headers or {}, method))
        answer = response(connection)
        return answer.status, answer.read()


def lookup(server, name, **fields):
    return server.json("/v1/streams/lookup", {"conversation_ids": [name]} | fields)


def data(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_a_queued_request_outlives_its_connection_and_resumes_at_any_byte(pinged, path):
    name, logged = f"é{path}::model", len(pinged.log)
    with post(pinged, "/completions", ENDLESS):
        wait_for_decoding(pinged)
        with start(pinged, name, SHORT, path) as connection, response(connection) as answer:
            first = answer.read(11)  # a ping and a part of the next
        (running,) = lookup(pinged, f"é{path}")
        assert (running["conversation_id"], running["is_done"], running["completed_at"]) == (name, False, 0)
    wait_until(lambda: lookup(pinged, name)[0]["is_done"])

    status, whole = ask(pinged, "GET", f"/v1/stream/{quote(name)}")
    assert (status, whole) == (200, first + ask(pinged, "GET", f"/v1/stream?conv_id={quote(name)}&from=11")[1])
    (done,) = lookup(pinged, name)
    assert done["total_bytes"] == len(whole)
    assert time.time() - 600 < done["started_at"] <= done["completed_at"] <= time.time()
    assert ask(pinged, "GET", f"/v1/stream/{quote(name)}?from={len(whole)}") == (200, b"")

    def contents(stream):
        return [chunk.get("choices") or chunk["content"] for chunk in data(stream)]

    with post(pinged, path, SHORT | {"stream": True}) as connection:
        assert contents(whole) == contents(response(connection).read())
    wait_for_log(pinged, f"; conversation {name!a}; its client left", logged)
    assert any("300 generated" in line and "its client left" in line for line in pinged.log[logged:])


def test_the_official_client_resumes_a_running_stream(pinged):
    body = {"model": "any", "messages": HELLO, "seed": 1, "max_tokens": 1500, "extra_body": {"ignore_eos": True}}
    with openai.OpenAI(base_url=f"{pinged.url}/v1", api_key=TINY_KEY, max_retries=0) as client:
        with client.chat.completions.create(**body, stream=True, extra_headers={"X-Conversation-Id": "sdk"}) as chunks:
            next(chunks)
        chunk_type = openai.types.chat.ChatCompletionChunk
        resumed = client.get("/stream/sdk", cast_to=chunk_type, stream=True, stream_cls=openai.Stream[chunk_type])
        text = "".join(chunk.choices[0].delta.content or "" for chunk in resumed)
        assert text == client.chat.completions.create(**body).choices[0].message.content


@pytest.mark.parametrize("streamed", [True, False])
def test_a_valid_request_replaces_the_stream_and_finds_its_prompt_cached(pinged, streamed):
    name, salt = {"X-Conversation-Id": "turns"}, fresh_salt()
    prompt = {"prompt": list(range(40, 45))}
    with start(pinged, "turns", ENDLESS | prompt | salt | {"n_predict": 2000, "n": 128}) as connection:
        old = response(connection)
        while not old.readline().startswith(b"data: "):
            pass
        assert pinged.call("/completion", {"prompt": [10**6]} | salt, headers=pinged.headers | name)[0] == 400
        assert not lookup(pinged, "turns", **salt)[0]["is_done"]

        body = prompt | salt | {"n_predict": 1, "stream": streamed}
        with post(pinged, "/completion", body, headers=name) as replacing:
            new = response(replacing).read()
        error = data(old.read())[-1]["error"]
    assert error["code"] == 410
    assert "replaced" in error["message"]
    assert (data(new)[-1] if streamed else json.loads(new))["timings"]["cache_n"] == 4
    status, recorded = ask(pinged, "GET", f"/v1/stream/turns?cache_salt={salt['cache_salt']}")
    assert recorded == new if streamed else status == 404


def test_a_replaced_request_leaves_its_tokens_in_its_slot(smol):
    with start(smol, "kept", ENDLESS | {"id_slot": 0}) as connection, response(connection):
        body = {"prompt": "a", "n_predict": 1, "id_slot": 1}
        assert smol.call("/completion", body, headers={"X-Conversation-Id": "kept"})[0] == 200
        assert not busy_slots(smol)
    assert smol.json("/slots")[0]["n_prompt_tokens"] > 0


def test_only_its_tenant_can_see_replace_or_cancel_a_stream(pinged):
    with start(pinged, "mine") as connection:
        answer = response(connection)
        for headers, query in [(key("other"), ""), ({}, "?cache_salt=other")]:
            assert ask(pinged, "GET", f"/v1/stream/mine{query}", headers)[0] == 404
            assert ask(pinged, "DELETE", f"/v1/stream/mine{query}", headers)[0] == 204
            with start(pinged, "mine", path=f"/completion{query}", headers=headers) as other, response(other) as queued:
                assert queued.readline() == b": ping\n"
            assert ask(pinged, "DELETE", f"/v1/stream/mine{query}", headers)[0] == 204
            found = pinged.call(
                f"/v1/streams/lookup{query}", {"conversation_ids": ["mine"]}, headers=pinged.headers | headers
            )
            assert found == (200, [])
        assert not lookup(pinged, "mine")[0]["is_done"]
        assert lookup(pinged, "min") == []

        assert ask(pinged, "DELETE", "/v1/stream?conv_id=mine") == (204, b"")
        assert not busy_slots(pinged)
        assert data(answer.read())[-1]["error"]["message"] == "this stream was cancelled"
    assert ask(pinged, "GET", "/v1/stream/mine")[0] == 404


def test_an_unstreamed_request_still_ends_with_its_connection(pinged):
    with post(pinged, "/completion", ENDLESS, headers={"X-Conversation-Id": "whole"}):
        wait_for_decoding(pinged)
    wait_for_idle(pinged)


def test_bad_ids_and_offsets_are_refused(pinged):
    with start(pinged, "short", SHORT | {"n_predict": 1}) as connection:
        size = len(response(connection).read())
    for path in [
        "",
        "?conv_id=",
        "/a%09b",
        f"/{'a' * 257}",
        "/short?from=-1",
        "/short?from=x",
        f"/short?from={size + 1}",
    ]:
        assert ask(pinged, "GET", f"/v1/stream{path}")[0] == 400, path
    for name in ["a" * 257, "a\tb", "a\u2028b"]:
        with start(pinged, name) as connection:
            assert response(connection).status == 400
    assert pinged.call("/v1/streams/lookup", {"conversation_ids": "short"})[0] == 400
