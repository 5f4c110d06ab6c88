"""Two front ends behave as one: whatever a request leaves with the first, the next one finds with the second."""

import json

import pytest

from tests.adapters.support import write_peft
from tests.http.wire import ENDLESS, HELLO, fresh_salt, key, post, wait_for_decoding, wait_for_idle, wait_for_log
from tests.server import Server, wait_until

pytestmark = pytest.mark.slow

SHORT = {"prompt": list(range(5, 205)), "n_predict": 8, "seed": 1, "ignore_eos": True, "return_tokens": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("shared")).joinpath("slots").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(model, folder):
    flags = ["--front-ends", 2, "--metrics", "--api-key", "one,two", "--trace", folder / "trace", "-t", 1]
    flags += ["--lora-scaled", f"{write_peft(model, folder / 'adapter')}:0", "--slot-save-path", folder / "slots"]
    with Server("-m", model, *flags, "--kv-disk-dir", folder / "disk", "--sse-ping-interval", 0.1) as server:
        server.headers = key("one")
        yield server
    assert not [line for line in server.log if "Traceback" in line]


@pytest.fixture
def lines(server, lines_to):
    return lines_to(server)


def test_a_tenant_has_one_cache_and_one_history_of_misses(server, lines, folder):
    first, second = lines
    cold = first.json("/completion", body := SHORT | fresh_salt())
    warm = second.json("/completion", body)
    assert warm["tokens"] == cold["tokens"] and (cold["timings"]["cache_n"], warm["timings"]["cache_n"]) == (0, 199)
    edited = second.json("/completion", body | {"prompt": [*range(5, 105), *range(50)]})
    assert (edited["cache_miss"]["reason"], edited["cache_miss"]["token"]) == ("differs", 100)
    _, foreign = second.call("/completion", body, headers=key("two"))
    assert (foreign["timings"]["cache_n"], foreign["cache_miss"]["reason"]) == (0, "new")
    assert first.call("/completion", body, headers=key("three"))[0] == 401
    wait_for_log(server, "the prompt differs from the closest earlier one at token 100", 0)
    assert any("text_earlier" in json.loads(line) for line in (folder / "trace").read_text().splitlines())


def test_metrics_and_the_overview_count_the_requests_of_both(server, lines):
    before, salt = server.metrics(), fresh_salt()
    for line in lines:
        line.json("/completion", SHORT | salt)
    assert lines[0].call("/completion", SHORT | salt | {"prompt": [10**6]})[0] == 400
    added = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert added["llamacpp:tokens_predicted_total"] == 16 and added["warmslot_requests_total finished 0"] == 2
    assert (added["warmslot_first_token_seconds_count 0"], added["warmslot_inter_token_seconds_count 0"]) == (2, 14)
    for line in lines:
        rows = line.json(f"/overview?cache_salt={salt['cache_salt']}")["requests"]
        assert [row["state"] for row in rows] == ["refused", "finished", "finished"]


def test_stored_responses_and_their_replies(server, lines, folder):
    (first, second), body = lines, {"input": "Hello", "max_output_tokens": 16, "temperature": 0}
    earlier = first.json("/v1/responses", body)
    later = second.json("/v1/responses", body | {"previous_response_id": earlier["id"]})
    last = first.json("/v1/responses", body | {"previous_response_id": later["id"]})
    assert earlier["usage"]["input_tokens"] < later["usage"]["input_tokens"] < last["usage"]["input_tokens"]
    assert second.json(f"/v1/responses/{earlier['id']}") == earlier
    assert "reply_state_lost" not in (folder / "trace").read_text()
    assert second.call(f"/v1/responses/{earlier['id']}", headers=key("two"))[0] == 404
    assert second.call(f"/v1/responses/{earlier['id']}", method="DELETE")[1]["deleted"]
    status, refusal = first.call("/v1/responses", body | {"previous_response_id": later["id"]})
    assert (status, refusal["error"]["code"]) == (400, "previous_response_not_found")
    assert first.json("/v1/responses", body | {"store": False})["status"] == "incomplete"

    call = {"id": f"call_ws{'0' * 24}0", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "", "tool_call_id": call["id"]},
    ]
    first.json("/v1/chat/completions", {"messages": turns, "max_tokens": 1})
    assert "reply_state_lost" in (folder / "trace").read_text()


def test_a_stream_is_resumed_listed_replaced_and_cancelled_through_the_other(server, lines_to):
    (first, second), named = lines_to(server), {"X-Conversation-Id": "chat"}
    whole = first.open("POST", "/completion", SHORT | {"stream": True}, named).read()
    assert second.open("GET", "/v1/stream/chat?from=7").read() == whole[7:]
    assert second.call("/v1/stream/chat?from=999999")[0] == 400
    assert second.call("/v1/stream/chat", headers=key("two"))[0] == 404
    (listed,) = second.json("/v1/streams/lookup", {"conversation_ids": ["chat"]})
    assert (listed["is_done"], listed["total_bytes"]) == (True, len(whole))

    queued = SHORT | {"stream": True, "id_slot": 0}  # it only pings, while a request that nobody reads has its slot
    with post(server, "/completion", ENDLESS | queued | {"n_predict": -1, "n_probs": 200}):
        wait_for_decoding(server)
        replaced = first.open("POST", "/completion", queued, named)
        running = second.open("POST", "/completion", queued, named)
        assert b"replaced by a newer request" in replaced.read()
        following = first.open("GET", "/v1/stream/chat")
        assert following.read(24) == running.read(24) == b": ping\n\n" * 3
        assert lines_to(server)[0].call("/v1/stream/chat", method="DELETE")[0] == 204
        assert b"this stream was cancelled" in following.read()
    wait_for_idle(server)


def test_a_client_that_leaves_frees_its_slot(server, lines):
    lines[0].open("POST", "/completion", ENDLESS | {"stream": True, "n_probs": 100}).readline()
    assert any(slot["is_processing"] for slot in lines[1].json("/slots"))
    lines[0].close()
    wait_for_idle(server)


def test_the_routes_that_the_driver_answers(lines):
    first, second = lines
    plain = first.json("/completion", body := SHORT | {"n_probs": 1, "id_slot": 0})
    assert second.json("/slots/0?action=save", {"filename": "a.bin"})["n_saved"] == 207
    assert first.json("/slots/1?action=restore", {"filename": "a.bin"})["n_restored"] == 207
    assert second.call("/slots/9?action=save", {})[0] == 400 and first.json("/props")["total_slots"] == 4
    second.json("/lora-adapters", [{"id": 0, "scale": 1}])
    adapted = first.json("/completion", body)
    second.json("/lora-adapters", [{"id": 0, "scale": 0}])
    assert adapted["completion_probabilities"] != plain["completion_probabilities"]
    assert b"model_status" in first.open("GET", "/models/sse").readline()


def test_a_route_that_takes_no_body_does_not_wait_for_one(lines):
    lines[0].connection.sock.settimeout(20)
    assert lines[0].call("/health", headers={"Content-Length": str(2**20)})[0] == 200


def test_a_router_loads_swaps_and_unloads_for_any_front_end(model, tmp_path, lines_to):
    for name in "ab":
        (tmp_path / name).symlink_to(model)
    with Server("--models-dir", tmp_path, "--models-max", 1, "--front-ends", 2, "-np", 1, "-t", 1) as server:
        first, second = lines_to(server)
        cold = first.json("/completion", SHORT | {"model": "a"})
        assert second.json("/completion", SHORT | {"model": "b"})["model"] == "b"
        woken = second.json("/completion", SHORT | {"model": "a"})
        assert (woken["tokens"], woken["timings"]["cache_n"]) == (cold["tokens"], 199)
        assert first.call("/completion", SHORT | {"model": "c"})[0] == 404
        second.json("/models/unload", {"model": "a"})
        assert first.call("/completion?autoload=false", SHORT | {"model": "a"})[0] == 400
        assert first.json("/completion", SHORT | {"model": "a"})["timings"]["cache_n"] == 0
        wait_until(
            lambda: [each["status"]["value"] for each in first.json("/models")["data"]] == ["loaded", "unloaded"]
        )
