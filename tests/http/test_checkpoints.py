"""A hybrid and a window model, as clients use them. Each answer is compared with a cold one."""

import json
import random
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.families import READ, READ_CALL
from tests.http.wire import fresh_salt, post, response, sampled, wait_for_idle, wait_for_log
from tests.scripted import ScriptedServer, write_chat_model
from tests.server import Server
from tests.tiny_models import write_tiny_model
from warmslot.cache.checkpoints.keys import TRAIL_STEP_TOKENS as FEW

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
DISK_MIN_TOKENS = 400
REPLY = {"n_predict": 45, "ignore_eos": True, "seed": 3, "return_tokens": True}
SYSTEM = {"role": "system", "content": "You are careful and kind. " * 20}
THOUGHT, ANSWER = "I am thinking about water. " * 8 + "Done.", "Rivers flow and lakes stay. " * 8 + "That is all."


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


@pytest.fixture(scope="module", params=[("qwen3_5", "qwen3.5"), ("gpt_oss", "gpt-oss")], ids=lambda pair: pair[1])
def templated(request, tmp_path_factory):
    """With its family's real chat template."""
    folder, (architecture, family) = tmp_path_factory.mktemp("templated"), request.param
    words = write_chat_model(folder / "words")
    vocab_size = json.loads((words / "config.json").read_text())["vocab_size"]
    model = write_tiny_model(folder / "model", architecture, vocab_size=vocab_size, tied=True)
    shutil.copy(words / "tokenizer.json", model)
    with ScriptedServer("-m", model, "-np", 3, "-kvu", "-t", 1, "--ctx-checkpoints", 8) as server:
        server.use(family)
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


@pytest.mark.parametrize("stop_tokens", [5, 50])
def test_after_a_stop_string(server, stop_tokens):
    prompt, salt, letters = tokens(2, 100), fresh_salt(), {"grammar": "root ::= [A-Z]+", "n_predict": 300}
    text = server.json("/completion", REPLY | letters | {"prompt": prompt} | fresh_salt())["content"]
    whole = whole_reply(server, prompt, salt, **letters, stop=[text[70 : 70 + stop_tokens]])
    assert len(whole) == 170 + stop_tokens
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


def user(text):
    return {"role": "user", "content": text}


def chat(server, messages, salt, *script, **fields):
    """The reply, and the request's timings."""
    if script:
        server.say(*script)
    answer = server.json(CHAT, {"messages": messages, "max_tokens": 200 if script else 1} | salt | fields)
    return answer["choices"][0]["message"], answer["timings"]


def chat_computed(server, messages, salt):
    body = {"messages": messages, "max_tokens": 3, "seed": 1, "logprobs": True, "top_logprobs": 3}
    warm, cold = (server.json(CHAT, body | each) for each in (salt, fresh_salt()))
    assert warm["choices"][0]["logprobs"]["content"] and not cold["timings"]["cache_n"]
    assert warm["choices"][0]["logprobs"] == cold["choices"][0]["logprobs"]
    return warm["timings"]["prompt_n"]


@pytest.mark.parametrize("max_tokens", [30, 80, 200], ids=["cut in reasoning", "cut in the answer", "whole"])
def test_continue_and_regenerate_with_a_real_template(templated, max_tokens):
    messages, salt = [SYSTEM, user("Tell me about rivers.")], fresh_salt()
    reply, _ = chat(templated, messages, salt, ANSWER, (), THOUGHT, max_tokens=max_tokens)
    assert chat_computed(templated, [*messages, reply], salt) <= FEW + 1
    assert chat_computed(templated, messages, salt) <= FEW


def test_a_template_that_drops_reasoning_costs_only_the_last_answer_and_edits_their_turn(templated):
    messages, salt, prompt_tokens = [SYSTEM], fresh_salt(), []
    for turn in range(3):
        messages.append(user(f"This is question {turn}."))
        reply, timings = chat(templated, messages, salt, ANSWER, (), THOUGHT)
        assert timings["cache_n"] >= (prompt_tokens[-1] - FEW if turn else 0)
        prompt_tokens.append(timings["cache_n"] + timings["prompt_n"])
        messages.append(reply)
    assert "thinking about water" not in templated.json("/prompt")
    for turn in (5, 3, 1):
        assert chat_computed(templated, [*messages[:turn], user("Why?")], salt) <= 2 * FEW


def test_a_tool_result_follows_its_call(templated):
    messages, salt, held_tokens = [SYSTEM, user("Read it.")], fresh_salt(), 0
    for _ in range(3):
        tools = [{"type": "function", "function": READ}]
        reply, timings = chat(templated, messages, salt, "", [READ_CALL], THOUGHT, tools=tools)
        assert timings["cache_n"] >= held_tokens - FEW
        held_tokens = timings["cache_n"] + timings["prompt_n"] + timings["predicted_n"]
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Some lines."}]


def test_simultaneous_chats_compute_their_system_prompt_once(templated):
    salt = fresh_salt()
    with ThreadPoolExecutor(5) as pool:
        answers = pool.map(lambda number: chat(templated, [SYSTEM, user(f"{number} questions")], salt), range(5))
    *others, first = sorted(timings["prompt_n"] for _, timings in answers)
    assert max(others) <= 2 * FEW and first > 120


def test_a_system_prompt_outlasts_a_chat_that_is_thinned(templated):
    messages, salt = [SYSTEM], fresh_salt()
    for turn in range(12):
        messages.append(user(f"This is question {turn}, which is long enough for a checkpoint of its own to be taken."))
        messages.append(chat(templated, messages, salt, ANSWER, (), "Easy.")[0])
    assert chat_computed(templated, [SYSTEM, user("Why?")], salt) <= 2 * FEW
