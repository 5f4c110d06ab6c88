"""A hybrid and a window model, as clients use them. Each answer is compared with a cold one."""

import json
import random
import socket

import pytest

from tests.http.wire import fresh_salt, post, response, sampled, wait_for_idle, wait_for_log
from tests.server import Server
from tests.tiny_models import write_tiny_model
from warmslot.cache.resuming import TRAIL_STEP_TOKENS as FEW

CHAT = "/v1/chat/completions"
DISK_MIN_TOKENS = 400
REPLY = {"n_predict": 45, "ignore_eos": True, "seed": 3, "return_tokens": True}


@pytest.fixture(scope="module", params=["qwen3_5", "gpt_oss"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    flags = [
        "-m",
        write_tiny_model(folder / "model", request.param),
        "-np",
        2,
        "-kvu",
        "-t",
        1,
        "--slot-save-path",
        folder,
    ]
    flags += ["--kv-disk-dir", folder / "disk", "--kv-cache-min-tokens", DISK_MIN_TOKENS]
    with Server(*flags, "--context-shift", "--cache-reuse", 4) as server:
        server.folder = folder
        yield server


def tokens(seed, count):
    return random.Random(seed).choices(range(3, 300), k=count)


def computed(server, prompt, salt):
    probabilities, cached_tokens = sampled(server, {"prompt": prompt, "seed": 1} | salt)
    assert (probabilities, 0) == sampled(server, {"prompt": prompt, "seed": 1} | fresh_salt())
    return len(prompt) - cached_tokens


def whole_reply(server, prompt, salt, **fields):
    return prompt + server.json("/completion", REPLY | {"prompt": prompt} | salt | fields)["tokens"]


def test_continue_regenerate_and_the_next_turn(server):
    whole = whole_reply(server, prompt := tokens(0, 150), salt := fresh_salt())
    assert computed(server, whole + tokens(1, 30), salt) == 31
    assert computed(server, whole[:-1], salt) <= FEW
    assert computed(server, prompt, salt) == 1


def test_an_edit_resumes_at_the_end_of_the_message_before_it(server):
    def rendered(messages):
        text = server.json("/apply-template", {"messages": messages})["prompt"]
        return server.json("/tokenize", {"content": text})["tokens"]

    roles, salt = ["system", "user", "assistant", "user"], fresh_salt()
    messages = [{"role": role, "content": f"These are the words of turn {turn}."} for turn, role in enumerate(roles)]
    server.json(CHAT, {"messages": messages, "max_tokens": 5} | salt)
    for turn in (3, 1):
        edited = rendered([*messages[:turn], {"role": "user", "content": "These are other words."}])
        ends = [at + 1 for at, token in enumerate(edited) if token == 2]
        assert len(edited) - computed(server, edited, salt) == ends[turn - 1]


def test_after_a_stop_string(server):
    prompt, salt, letters = tokens(2, 100), fresh_salt(), {"grammar": "root ::= [A-Z]+", "n_predict": 300}
    text = server.json("/completion", REPLY | letters | {"prompt": prompt} | fresh_salt())["content"]
    whole = whole_reply(server, prompt, salt, **letters, stop=[text[70:75]])
    assert len(whole) == 175
    assert computed(server, whole[:170] + tokens(3, 10), salt) < 10 + FEW


def test_after_a_cancellation(server):
    prompt, salt = tokens(4, 100), fresh_salt()
    body = REPLY | {"prompt": prompt, "n_predict": 1900, "stream": True} | salt
    with post(server, "/completion", body) as connection, response(connection) as answer:
        lines = [answer.readline() for _ in range(60)]
        connection.shutdown(socket.SHUT_WR)  # it hangs up, but still reads what had been sent
        lines += answer.fp.read().split(b"\n")
    wait_for_idle(server)
    reply = [token for line in lines if line.startswith(b"data: ") for token in json.loads(line[6:])["tokens"]]
    assert 30 <= len(reply) < 1900
    assert computed(server, prompt + reply, salt) <= FEW + 1


def test_choices_share_their_prompt_and_a_miss_has_a_reason(server):
    prompt, salt, logged = tokens(5, 200), fresh_salt(), len(server.log)
    answers = server.json("/completion", REPLY | {"prompt": prompt, "n_cmpl": 3} | salt)
    assert sorted(answer["timings"]["prompt_n"] for answer in answers) == [1, 1, 200]
    timings = server.json("/completion", {"prompt": [*prompt[:120], 301], "n_predict": 1} | salt)["timings"]
    reason = "120 tokens are cached, but no checkpoint lies among them"
    assert (timings["cache_n"], timings["recompute_reason"]) == (0, reason)
    wait_for_log(server, reason, logged)
    assert computed(server, [*prompt[:120], 302], salt) == 1


def test_shifts_are_off_with_one_line(server):
    prompt, salt = tokens(6, 2040), fresh_salt()
    full = server.json("/completion", REPLY | {"prompt": prompt} | salt)
    shifted = server.json("/completion", {"prompt": prompt[1900:], "n_predict": 1, "n_cache_reuse": 4} | salt)
    assert (full["tokens_predicted"], shifted["timings"]["cache_n"], shifted["approximate"]) == (8, 0, False)
    assert sum("cannot be shifted" in line for line in server.log) == 1


def test_a_restart_resumes_from_the_disk_tier_and_from_a_slot_file(server):
    salt, damaged_salt = fresh_salt(), fresh_salt()
    damaged = whole_reply(server, tokens(7, DISK_MIN_TOKENS + 10), damaged_salt)
    long = whole_reply(server, tokens(8, DISK_MIN_TOKENS + 10), salt)
    short = whole_reply(server, tokens(9, 100), salt, id_slot=0)
    server.json("/slots/0?action=save", {"filename": "short"} | salt)
    server.restart()

    marker = b"".join(token.to_bytes(4, "little") for token in damaged[448:449])
    headers = {path: path.read_bytes() for path in (server.folder / "disk").rglob("*.kv")}
    (last,) = [
        path
        for path, data in headers.items()
        if data.startswith(b"WSLOTCHK") and data[68:72] == marker and data[48] == 7
    ]
    last.write_bytes(headers[last][:-1] + bytes([headers[last][-1] ^ 1]))
    assert computed(server, damaged, damaged_salt) == 46

    assert computed(server, long, salt) <= FEW + 1
    assert computed(server, long[:-45], salt) == 1
    server.json("/slots/1?action=restore", {"filename": "short"} | salt)
    assert computed(server, short, salt) == 1
    assert computed(server, short[:100], salt) == 1
