import json
import socket
import struct

import pytest

from tests.http.wire import (
    ENDLESS,
    HELLO,
    busy_slots,
    post,
    response,
    sampled,
    wait_for_decoding,
    wait_for_idle,
    wait_for_log,
)
from tests.server import wait_until

pytestmark = pytest.mark.slow

PROBE = {"prompt": "Once upon a time there was", "seed": 5, "n_predict": 4}
streamed_or_not = pytest.mark.parametrize("streamed", [True, False])


@pytest.fixture(scope="module")
def cold(smol):
    return sampled(smol, PROBE | {"cache_prompt": False})[0]


def assert_cleared(server, slots, cold):
    """The abandoned prompts begin like the probe's, which may read the pages that they left."""
    wait_for_idle(server)
    after = server.json("/slots")
    for slot in slots:
        assert after[slot["id"]]["n_prompt_tokens"] == 0
        assert sampled(server, PROBE | {"id_slot": slot["id"]})[0] == cold


@streamed_or_not
def test_leaving_while_decoding_without_reading_a_byte(smol, cold, streamed):
    with post(smol, "/completion", ENDLESS | {"stream": streamed}):
        slots = wait_for_decoding(smol)
    assert_cleared(smol, slots, cold)


def test_a_reset_in_mid_stream(smol, cold):
    body = ENDLESS | {"messages": HELLO, "stream": True}
    with post(smol, "/v1/chat/completions", body) as connection, response(connection) as answer:
        assert answer.readline().startswith(b"data: ")
        slots = busy_slots(smol)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert len(slots) == 1
    assert_cleared(smol, slots, cold)


@streamed_or_not
def test_leaving_during_prefill(smol, cold, streamed):
    body = {"prompt": ENDLESS["prompt"] + f" {streamed}" * 8000, "n_predict": 1, "stream": streamed}
    with post(smol, "/v1/completions", body):
        slots = wait_until(lambda: [slot for slot in busy_slots(smol) if 20 < slot["n_prompt_tokens"] < 8000])
    assert_cleared(smol, slots, cold)


@streamed_or_not
def test_leaving_while_queued(smol, cold, streamed):
    logged = len(smol.log)
    with post(smol, "/completion", ENDLESS | {"id_slot": 1}):
        slots = wait_for_decoding(smol)
        with post(smol, "/v1/completions", PROBE | {"id_slot": 1, "stream": streamed}):
            assert len(busy_slots(smol)) == 1  # a round trip through the scheduler, behind that request
        wait_for_log(smol, "/v1/completions cancelled", logged)
        assert len(busy_slots(smol)) == 1
    assert_cleared(smol, slots, cold)


def test_leaving_cancels_every_choice_running_or_queued(smol, cold):
    with post(smol, "/v1/completions", ENDLESS | {"n": 7, "stream": True}):
        slots = wait_for_decoding(smol, slots=4)
        assert smol.call("/slots?fail_on_no_slot=1")[0] == 503
    assert_cleared(smol, slots, cold)


def test_leaving_at_once_many_times_disturbs_no_neighbour(smol):
    body = PROBE | {"n_predict": 40, "ignore_eos": True, "n_probs": 3}
    alone, _ = sampled(smol, body)
    with post(smol, "/completion", body) as neighbour:
        for index in range(30):
            with post(smol, "/completion", ENDLESS | {"stream": index % 2 == 0, "n": 1 + index % 5}):
                if index % 3 == 0:
                    smol.json("/health")
        assert json.load(response(neighbour))["completion_probabilities"] == alone
    wait_for_idle(smol)


@pytest.mark.parametrize(("streamed", "choices"), [(True, 128), (False, 64)])
def test_a_client_that_stops_reading_is_dropped(tiny, streamed, choices):
    logged = len(tiny.log)
    body = ENDLESS | {"stream": streamed, "n": choices, "n_probs": 200, "n_predict": 100 if streamed else 20}
    with post(tiny, "/completion", body, receive_buffer_bytes=4096):
        wait_for_log(tiny, "read nothing for 3 s", logged)
        wait_for_idle(tiny)
        if streamed:
            assert [slot["n_prompt_tokens"] for slot in tiny.json("/slots")].count(0) >= 1
        assert tiny.json("/completion", {"prompt": "a", "n_predict": 1})["tokens_predicted"] == 1
