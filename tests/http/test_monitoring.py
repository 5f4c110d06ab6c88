"""What answers, the log, the trace, /metrics and /overview say of the cache."""

import json

import pytest

from tests.http.wire import (
    CRAMPED_KEYS,
    CRAMPED_POOL_TOKENS,
    ENDLESS,
    fresh_salt,
    key,
    post,
    random_tokens,
    response,
    stream,
    wait_for_decoding,
    wait_for_idle,
    wait_for_log,
)
from tests.server import wait_until

pytestmark = pytest.mark.slow

SYSTEM = "You are a patient teacher who answers in plain words."


def explained(answer):
    sources = {source: tokens for source, tokens in answer["cache_sources"].items() if tokens}
    assert sum(sources.values()) == answer["timings"]["cache_n"]
    return sources, answer["cache_miss"]["reason"], answer["cache_miss"]["token"]


def ask(server, prompt, salt, **fields):
    return explained(server.json("/completion", {"prompt": prompt, "n_predict": 1} | salt | fields))


def test_hits_name_their_source_and_misses_their_reason(cramped):
    prompt, salt = random_tokens("sources", 100), fresh_salt()
    assert ask(cramped, prompt, salt, id_slot=0) == ({}, "new", 0)
    assert ask(cramped, prompt, salt, id_slot=0) == ({"slot": 99}, "none", 99)
    assert ask(cramped, [*prompt[:70], 5, 6], salt, id_slot=1) == ({"shared": 70}, "differs", 70)
    assert ask(cramped, [*prompt, 5, 6], salt, id_slot=1) == ({"slot": 70, "shared": 30}, "new", 100)
    assert ask(cramped, prompt, salt, cache_prompt=False) == ({}, "disabled", 0)
    assert ask(cramped, [*prompt[:70], 5, 7], fresh_salt()) == ({}, "new", 0)  # and nothing of the other tenant

    ask(cramped, random_tokens("flood", CRAMPED_POOL_TOKENS - 2), fresh_salt())
    assert ask(cramped, prompt, salt) == ({"ram": 99}, "none", 99)


def test_evicted_and_cancelled_tokens_are_told_from_new_ones(cramped):
    prompt, salt = random_tokens("evicted", 100), fresh_salt()
    ask(cramped, prompt, salt, id_slot=0)
    cramped.json("/slots/0?action=erase", salt)
    assert ask(cramped, prompt, salt) == ({}, "evicted", 0)

    prompt = random_tokens("cancelled", 130)
    for _ in range(5):  # a reply that fills the prompt's last page before the cancel arrives leaves nothing uncached
        with post(
            cramped, "/completion", ENDLESS | (salt := fresh_salt()) | {"prompt": prompt, "stream": True}
        ) as open_:
            response(open_).readline()
        wait_for_idle(cramped)
        if (found := ask(cramped, [*prompt, 5], salt))[0] != {"shared": 130}:
            break
    assert found[1:] == ("cancelled", 128)


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (
            "/v1/chat/completions",
            lambda turns: {"messages": [{"role": "system", "content": SYSTEM}, *turns]},
            "messages[3]",
        ),
        ("/v1/messages", lambda turns: {"system": SYSTEM, "messages": turns}, "messages[2]"),
        ("/v1/responses", lambda turns: {"instructions": SYSTEM, "input": turns}, "input[2]"),
    ],
)
def test_an_edit_is_named_in_the_answer_and_the_log_and_quoted_in_the_trace_alone(
    cramped, trace_file, route, body, message
):
    def chat(question):
        said = zip(("user", "assistant", "user"), ("Hello", "Hi!", question), strict=True)
        return body([{"role": role, "content": text} for role, text in said]) | {"max_tokens": 2} | salt

    salt, log_start = fresh_salt(), len(cramped.log)
    cramped.json(route, chat("Tell me about zebras."))
    answer = cramped.json(route, chat("Tell me about volcanoes."))
    miss = answer["cache_miss"]
    assert (miss["reason"], miss["message"], miss["message_token"]) == ("differs", message, 3)
    assert miss["explanation"].endswith(f"at token {answer['timings']['cache_n']} (token 3 of {message})")

    request_id = answer["id"].replace("-", "_").partition("_")[2]
    wait_for_log(cramped, f"{miss['explanation']}; {answer['time_to_first_token']['explanation']}", log_start)
    wait_for_log(cramped, f"; id {request_id}", log_start)
    assert not any(word in line for line in cramped.log[log_start:] for word in ("zebra", "volcano", "teacher"))
    events = [event for event in map(json.loads, trace_file.read_text().splitlines()) if event["request"] == request_id]
    assert [event["event"] for event in events] == ["received", "started", "prompt_read", "reply", "ended"]
    read = events[2]
    assert read["text_before"].endswith("Tell me about") and read["cache_miss"] == miss
    assert read["text_now"].startswith(" volcanoes.") and read["text_earlier"].startswith(" zebras.")


def test_a_stream_is_explained_in_its_last_chunk(cramped):
    *_, last, _ = stream(cramped, "/v1/completions", {"prompt": "One two", "max_tokens": 3} | fresh_salt())
    assert explained(last) == ({}, "new", 0)


def test_metrics_count_what_was_done(cramped, trace_file):
    wait_for_idle(cramped)
    before, salt = cramped.metrics(), fresh_salt()
    options = {"n_predict": 24, "ignore_eos": True} | salt
    prompts = [random_tokens(name, CRAMPED_POOL_TOKENS // 2 - 2) for name in ("m", "n")]  # so that one is preempted
    cramped.json("/completion", options | {"prompt": prompts})
    ask(cramped, prompts[0][:10], salt)
    wait_for_idle(cramped)
    after = cramped.metrics()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert grown["llamacpp:prompt_tokens_total"] == grown["warmslot_computed_tokens_total 0"] == 2 * 254 + 1
    assert grown["llamacpp:tokens_predicted_total"] == 49 and grown["warmslot_inter_token_seconds_count 0"] == 46
    assert grown["warmslot_first_token_seconds_count 0"] == 3 and grown["warmslot_requests_total finished 0"] == 2
    assert sum(value for name, value in grown.items() if name.startswith("warmslot_cached_tokens_total")) == 9
    assert grown["llamacpp:prompt_tokens_cached_total"] == 9
    assert grown["warmslot_prompts_total new 0"] == 2 and grown["warmslot_pauses_total 0"] >= 1
    assert {"event": "resumed", "cause": "paused"}.items() <= json.loads(
        next(line for line in reversed(trace_file.read_text().splitlines()) if '"cause"' in line)
    ).items()
    assert 25 <= grown["llamacpp:n_decode_total"] <= grown["warmslot_stepped_slots_total 0"]
    rate = 46 / grown["llamacpp:tokens_predicted_seconds_total"]
    assert after["llamacpp:predicted_tokens_seconds"] == pytest.approx(rate) and after["llamacpp:n_tokens_max"] >= 277
    assert sum(value for name, value in after.items() if "pool_pages" in name) == CRAMPED_POOL_TOKENS // 64
    wait_until(lambda: cramped.metrics()["warmslot_pool_pages 0 held"] == 0)
    assert after["warmslot_tier_bytes 0 disk"] > 0 and after["warmslot_tier_limit_bytes 0 ram"] == 256 << 20


def test_what_choices_compute_for_each_other_is_no_hit(cramped):
    before = cramped.metrics()[name := "llamacpp:prompt_tokens_cached_total"]
    cramped.json("/completion", {"prompt": random_tokens("choices", 100), "n_predict": 1, "n": 6} | fresh_salt())
    assert cramped.metrics()[name] == before


def test_metrics_show_load_and_cancellations(cramped):
    def load():
        metrics = cramped.metrics()
        return metrics["llamacpp:requests_processing"], metrics["llamacpp:requests_deferred"]

    cancelled = cramped.metrics()[name := "warmslot_requests_total cancelled 0"]
    with post(cramped, "/completion", ENDLESS | {"n": 3}):
        wait_for_decoding(cramped, 2)
        assert load() == (2, 1)
    wait_until(lambda: load() == (0, 0) and cramped.metrics()[name] == cancelled + 1)


def test_metrics_need_their_flag_and_a_key_but_the_page_needs_neither(cramped, tiny):
    assert tiny.call("/metrics")[0] == 501 and cramped.call("/metrics", headers={})[0] == 401
    assert cramped.call("/overview", headers={})[0] == 401 and tiny.call("/web/nothing.js", headers={})[0] == 404
    assert tiny.call("/web/..%2Fserver.py")[0] == 404 and tiny.call("/", {})[0] == 405
    assert "<title>Warmslot</title>" in tiny.text("/", headers={})


def test_the_overview_shows_a_tenant_only_its_own(cramped):
    shared, salt = random_tokens("overview", 128), fresh_salt()
    for tail in ([1] * 10, [2] * 20):
        ask(cramped, shared + tail, salt, id_slot=0)
    path = f"/overview?cache_salt={salt['cache_salt']}"
    wait_until(lambda: [branch["holders"] for branch in cramped.json(path)["replicas"][0]["prefixes"]] == [0, 0, 0])
    overview = cramped.json(path)
    (replica,) = overview["replicas"]
    shape = [(branch["parent"], branch["start"], branch["tokens"]) for branch in replica["prefixes"]]
    assert shape[0] == (-1, 0, 128) and sorted(shape[1:]) == [(0, 128, 10), (0, 128, 20)]
    assert replica["slots"][0] == {"id": 0, "state": "idle", "tokens": 148}
    assert [(row["state"], row["cache_miss"]["reason"]) for row in overview["requests"]] == [
        ("finished", "differs"),
        ("finished", "new"),
    ]
    wait_until(lambda: sum(cramped.json(path)["throughput"]["computed"]) == 158)

    _, other = cramped.call(path, headers=key(CRAMPED_KEYS[1]))
    assert other["requests"] == other["replicas"][0]["prefixes"] == [] and not any(other["throughput"]["computed"])
    assert other["replicas"][0]["slots"][0] == {"id": 0, "state": "idle"}
