"""Every response splits its time to first token, and refused requests are listed."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.http.wire import (
    CRAMPED_POOL_TOKENS,
    ENDLESS,
    fresh_salt,
    post,
    random_tokens,
    wait_for_decoding,
    wait_for_idle,
    wait_for_log,
)
from tests.server import wait_until

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]


def split(server, route, body):
    started_at = time.perf_counter()
    found = server.json(route, body)["time_to_first_token"]
    assert 0 < found["ms"] < (time.perf_counter() - started_at) * 1000
    assert sum(found["parts"].values()) == pytest.approx(found["ms"], abs=1e-6)
    assert found["parts"][found["largest"]] == max(found["parts"].values())
    return found


@pytest.mark.parametrize("route", ["/completion", "/v1/completions", "/v1/chat/completions", "/v1/messages"])
def test_the_response_the_log_and_the_overview_agree(cramped, route):
    salt, log_start = fresh_salt(), len(cramped.log)
    text = {"messages": HELLO} if route.endswith(("chat/completions", "messages")) else {"prompt": "Hello"}
    found = split(cramped, route, text | salt | {"max_tokens": 2})
    wait_for_log(cramped, found["explanation"], log_start)
    (row,) = cramped.json(f"/overview?cache_salt={salt['cache_salt']}")["requests"]
    assert row["time_to_first_token"] == found and found["ms"] == pytest.approx(row["first_token_ms"], abs=0.01)


def test_a_lone_cold_prompt_is_mostly_prefill(cramped):
    prompt = random_tokens("cold", CRAMPED_POOL_TOKENS // 2)
    found = split(cramped, "/completion", {"prompt": prompt, "n_predict": 1} | fresh_salt())
    assert found["explanation"].endswith("spent reading the prompt")
    assert found["parts"]["images"] == found["parts"]["preemption"] == 0 < found["parts"]["restoring"]


def test_a_wait_for_a_slot_is_named(pinged):
    with ThreadPoolExecutor() as pool:
        with post(pinged, "/completion", ENDLESS):
            wait_for_decoding(pinged)
            waiting = pool.submit(split, pinged, "/completion", {"prompt": "Hello", "n_predict": 1})
            wait_until(lambda: pinged.json("/overview")["queued"])
            time.sleep(1)
        found = waiting.result()
    assert found["parts"]["queue"] >= 1000 and found["explanation"].endswith("spent waiting for a slot")
    wait_for_idle(pinged)


def test_a_refused_request_is_listed_for_its_tenant_alone_and_without_its_text(cramped):
    salt, unsalted = fresh_salt(), cramped.json("/overview")["requests"]
    assert cramped.call("/completion", {"prompt": [5] * 99_999} | salt)[0] == 400
    assert cramped.call("/v1/chat/completions", {"messages": HELLO, "grammar": "secret"} | salt)[0] == 400
    assert cramped.call("/v1/completions", {"prompt": "a", "temperature": "hot"} | salt)[0] == 400
    assert cramped.call("/v1/completions", json.dumps(salt).encode()[:-1])[0] == 400
    rows = cramped.json(f"/overview?cache_salt={salt['cache_salt']}")["requests"]
    assert [(row["state"], row["route"], row["error"]["type"]) for row in rows] == [
        ("refused", "/v1/completions", "invalid_request_error"),
        ("refused", "/v1/chat/completions", "invalid_request_error"),
        ("refused", "/completion", "exceed_context_size_error"),
    ]
    assert "secret" not in str(rows) and cramped.json("/overview")["requests"] == unsalted
