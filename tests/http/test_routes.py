import dataclasses
import json
import math

import pytest

from tests.http.wire import HELLO, SMOL, post, response, stream
from warmslot.api.pipeline.sampling import OptionFields
from warmslot.requests import SamplingParams

COUNTING = {"prompt": "1, 2, 3, 4,", "temperature": 0, "n_predict": 3}
COUNTING_TOKENS = [33, 28, 216, 34, 28, 216, 35, 28, 216, 36, 28]


def test_every_sampling_setting_is_a_request_field():
    sampling = {field.name for field in dataclasses.fields(SamplingParams)}
    assert set(OptionFields.__struct_encode_fields__) == sampling | {"cache_prompt", "n_cache_reuse", "n_keep"}


def test_completion(smol):
    answer = smol.json("/completion", COUNTING | {"return_tokens": True, "id_slot": 6, "cache_prompt": False})
    settings, timings = answer.pop("generation_settings"), answer.pop("timings")
    assert answer.pop("time_to_first_token")["ms"] >= timings["prompt_ms"]
    assert answer.pop("cache_miss")["reason"] == "disabled" and not any(answer.pop("cache_sources").values())
    assert answer == {
        "index": 0,
        "content": " 5,",
        "tokens": [216, 37, 28],
        "id_slot": 2,
        "stop": True,
        "model": SMOL,
        "tokens_predicted": 3,
        "tokens_evaluated": 11,
        "prompt": "1, 2, 3, 4,",
        "has_new_line": False,
        "truncated": False,
        "approximate": False,
        "stop_type": "limit",
        "stopping_word": "",
        "tokens_cached": 13,
    }
    assert (settings["temperature"], settings["n_predict"]) == (0, 3)
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (0, 11, 3)
    assert timings["predicted_per_second"] == pytest.approx(2000 / timings["predicted_ms"], rel=1e-3)
    assert smol.json("/slots")[2]["n_prompt_tokens"] == 13


def test_a_stop_string_leaves_the_cache_where_the_reply_ended(smol):
    answer = smol.json("/completions", COUNTING | {"n_predict": 500, "stop": ["7"]})
    assert (answer["content"], answer["stop_type"], answer["stopping_word"]) == (" 5, 6, ", "word", "7")
    assert smol.json("/slots")[answer["id_slot"]]["n_prompt_tokens"] == answer["tokens_cached"] == 18


@pytest.mark.parametrize("prompt", [COUNTING_TOKENS, ["1, 2,", 216, 35, ", 4,"], [COUNTING_TOKENS], ["1, 2, 3, 4,"]])
def test_forms_of_one_prompt(smol, prompt):
    answer = smol.json("/completion", COUNTING | {"prompt": prompt})
    assert (answer["prompt"], answer["content"]) == ("1, 2, 3, 4,", " 5,")


def test_several_prompts_give_an_array(smol):
    answers = smol.json("/completion", COUNTING | {"prompt": ["5, 6, 7,", COUNTING_TOKENS], "n_cmpl": 2})
    assert [(answer["index"], answer["content"]) for answer in answers] == list(enumerate([" 8,"] * 2 + [" 5,"] * 2))


@pytest.mark.parametrize(
    ("limits", "tokens"),
    [
        ({"n_predict": 1, "max_completion_tokens": 2, "max_tokens": 3}, 1),
        ({"n_predict": None, "max_completion_tokens": 2, "max_tokens": 3}, 2),
        ({"max_tokens": 30}, 30),
        ({"n_predict": 0}, 0),
        ({"n_predict": -1}, 24),
        ({}, 24),
    ],
)
def test_which_token_limit_wins(tiny, limits, tokens):
    assert tiny.json("/completion", {"prompt": "a", "ignore_eos": True} | limits)["tokens_predicted"] == tokens


def test_a_reply_ends_with_the_context(tiny):
    context = tiny.json("/props")["default_generation_settings"]["n_ctx"]
    answer = tiny.json("/completion", {"prompt": [70] * (context - 2), "ignore_eos": True})
    assert (answer["tokens_predicted"], answer["truncated"], answer["stop_type"]) == (2, True, "limit")


def test_a_request_beats_the_flags_which_beat_the_defaults(tiny):
    body = {"prompt": "a", "top_k": None, "temperature": 0.5, "samplers": "kt", "unknown": {"x": 1}}
    settings = tiny.json("/completion", body)["generation_settings"]
    assert (settings["temperature"], settings["top_k"], settings["min_p"]) == (0.5, 200, 0.05)
    assert settings["samplers"] == ["top_k", "temperature"]
    assert tiny.json("/props")["default_generation_settings"]["params"]["temperature"] == 5


def test_a_random_seed_is_reported_and_repeats_the_reply(tiny):
    first, second = (tiny.json("/completion", {"prompt": "a", "ignore_eos": True, "seed": -1}) for _ in range(2))
    again = tiny.json("/completion", {"prompt": "a", "ignore_eos": True, "seed": first["generation_settings"]["seed"]})
    assert again["content"] == first["content"] != second["content"]


@pytest.mark.parametrize("bias", [[[7042, 100]], [[" Paris", 100]], {"7042": 100}, {" Paris": 50.5, "216": False}])
def test_forms_of_logit_bias(smol, bias):
    assert smol.json("/completion", COUNTING | {"logit_bias": bias})["content"] == " Paris" * 3


@pytest.mark.parametrize("text", [" 7", "1_0", "\u0667"])
def test_a_bias_key_is_an_id_only_if_it_is_plain_digits(smol, text):
    biases = smol.json("/completion", COUNTING | {"logit_bias": {text: 1}})["generation_settings"]["logit_bias"]
    assert [bias["token"] for bias in biases] == smol.json("/tokenize", {"content": text})["tokens"]


def test_reported_settings_can_be_sent_back(smol):
    first = smol.json("/completion", {"prompt": "1, 2,", "n_predict": 6, "logit_bias": [[216, False], [7042, 2]]})
    again = smol.json("/completion", first["generation_settings"] | {"prompt": "1, 2,"})
    assert (again["content"], again["generation_settings"]) == (first["content"], first["generation_settings"])


def test_logprobs_is_another_name_for_n_probs(smol):
    named, other = (smol.json("/completion", COUNTING | {field: 2}) for field in ("n_probs", "logprobs"))
    assert other["completion_probabilities"] == named["completion_probabilities"]


def test_false_bans_a_token(smol):
    assert (
        216 not in smol.json("/completion", COUNTING | {"logit_bias": [[216, False]], "return_tokens": True})["tokens"]
    )


def test_ignore_eos(smol):
    body = COUNTING | {"logit_bias": [[2, 100]]}
    answer = smol.json("/completion", body)
    assert (answer["content"], answer["stop_type"], answer["tokens_predicted"]) == ("", "eos", 1)
    assert smol.json("/completion", body | {"ignore_eos": True})["content"] == " 5,"


@pytest.mark.parametrize(("breakers", "repeats"), [([], False), (["ed"], True), (["d fish"], True), (["zebra"], False)])
def test_dry_spares_what_a_breaker_interrupts(smol, breakers, repeats):
    body = {"prompt": " one red fish" * 6 + " one red", "temperature": 0, "n_predict": 4, "dry_multiplier": 50}
    answer = smol.json("/completion", body | {"dry_sequence_breakers": breakers, "dry_allowed_length": 4})
    assert (answer["content"] == " fish one red fish") == repeats


def test_post_sampling_probabilities(smol):
    body = {"prompt": "My dog", "n_predict": 1, "n_probs": 5, "top_k": 2, "min_p": 0, "post_sampling_probs": True}
    (entry,) = smol.json("/completion", body)["completion_probabilities"]
    assert len(entry["top_probs"]) == 2
    assert math.fsum(top["prob"] for top in entry["top_probs"]) == pytest.approx(1, abs=1e-5)
    assert entry["prob"] in [top["prob"] for top in entry["top_probs"]]


def test_response_fields(smol):
    body = COUNTING | {"response_fields": ["content", "timings/predicted_n", "content/x", "nothing"]}
    assert smol.json("/completion", body) == {"content": " 5,", "timings/predicted_n": 3}


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/chat/completions"])
def test_progress_and_timings_in_streams(smol, path):
    text = "word " * 600
    body = {"prompt": text, "messages": [{"role": "user", "content": text}], "n_predict": 2, "logit_bias": [[33, 99]]}
    chunks = stream(smol, path, body | {"return_progress": True, "timings_per_token": True, "cache_prompt": False})
    chunks = chunks if path == "/completion" else chunks[:-1]
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    processed = [report["processed"] for report in progress]
    assert len(processed) > 2
    assert processed[0] == progress[-1]["cache"] == 0
    assert processed == sorted(set(processed))
    assert processed[-1] == progress[-1]["total"] > 600
    assert [chunk["timings"]["predicted_n"] for chunk in chunks if "timings" in chunk][-3:] == [1, 2, 2]


def test_the_order_of_chat_chunks(smol):
    body = {"messages": HELLO, "max_tokens": 1, "temperature": 0, "stream_options": {"include_usage": True}}
    role, content, finish, usage, done = stream(smol, "/v1/chat/completions", body)
    deltas = [chunk["choices"][0]["delta"] for chunk in (role, content, finish)]
    assert deltas == [{"role": "assistant", "content": None}, {"content": "Hello"}, {}]
    assert finish["choices"][0]["finish_reason"] == "length"
    assert (usage["choices"], usage["usage"]["completion_tokens"], usage["timings"]["predicted_n"]) == ([], 1, 1)
    assert done == "[DONE]"


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_return_tokens_includes_those_without_text(smol, path):
    body = {"prompt": "Hi", "messages": HELLO, "max_tokens": 3, "logit_bias": [[1, 100]], "return_tokens": True}
    assert smol.json(path, body)["choices"][0]["tokens"] == [1, 1, 1]
    assert [token for chunk in stream(smol, path, body)[:-1] for token in chunk["choices"][0]["tokens"]] == [1, 1, 1]


def test_tokenize_and_detokenize(smol):
    body = {"content": "é😀<|im_end|>"}
    pieces = smol.json("/tokenize", body | {"with_pieces": True})["tokens"]
    assert [entry["piece"] for entry in pieces] == ["é", [240, 159], [152], [128], "<|im_end|>"]
    tokens = smol.json("/tokenize", body)["tokens"]
    assert tokens == [entry["id"] for entry in pieces] == [2756, 10813, 242, 218, 2]
    assert smol.json("/detokenize", {"tokens": tokens}) == body
    assert smol.json("/detokenize", {"tokens": tokens[:2]}) == {"content": "é\ufffd"}
    assert 2 not in smol.json("/tokenize", body | {"parse_special": False})["tokens"]
    assert smol.json("/tokenize", {}) == {"tokens": []}


def test_apply_template(smol):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "S"}, {"role": "user", "content": parts}]
    history = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na\nb<|im_end|>\n"
    prefilled = [*messages, {"role": "assistant", "content": "So "}]
    assert smol.json("/apply-template", {"messages": messages}) == {"prompt": history + "<|im_start|>assistant\n"}
    assert smol.json("/apply-template", {"messages": prefilled}) == {"prompt": history + "<|im_start|>assistant\nSo "}
    assert smol.json("/apply-template", {"messages": messages, "add_generation_prompt": False}) == {"prompt": history}


def test_the_server_describes_itself(smol, tiny):
    assert smol.json("/health") == smol.json("/v1/health") == {"status": "ok"}
    props = smol.json("/props")
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (4, 8192)
    assert (props["eos_token"], props["model_alias"]) == ("<|im_end|>", SMOL)
    assert "add_generation_prompt" in props["chat_template"]
    assert [(slot["id"], slot["n_ctx"]) for slot in smol.json("/slots")] == [(index, 8192) for index in range(4)]
    meta = smol.json("/models")["data"][0]["meta"]
    assert (meta["n_vocab"], meta["n_embd"], meta["n_ctx_train"], meta["n_params"]) == (49152, 576, 8192, 134515008)
    assert tiny.json("/v1/models/small") == tiny.json("/v1/models/team/tiny") == tiny.json("/v1/models")["data"][0]


def test_a_chats_tokens_are_counted(smol):
    counted = smol.json("/chat/completions/input_tokens", body := {"messages": HELLO, "max_tokens": 1})
    assert counted["input_tokens"] == smol.json("/chat/completions", body)["usage"]["prompt_tokens"]


def test_a_prompt_may_be_an_object(smol):
    wrapped = {"prompt_string": COUNTING["prompt"]}
    assert smol.json("/completion", COUNTING | {"prompt": wrapped})["content"] == " 5,"
    assert [
        each["content"] for each in smol.json("/completion", COUNTING | {"prompt": [COUNTING_TOKENS, wrapped]})
    ] == [" 5,"] * 2
    status, answer = smol.call("/completion", {"prompt": wrapped | {"multimodal_data": ["abcd"]}})
    assert status == 400 and "multimodal_data" in answer["error"]["message"]


def test_a_response_reports_progress_and_timings_on_request(smol):
    body = {
        "input": "Hello",
        "max_output_tokens": 3,
        "stream": True,
        "return_progress": True,
        "timings_per_token": True,
    }
    with post(smol, "/v1/responses", body) as connection:
        found = [json.loads(line[6:]) for line in response(connection) if line.startswith(b"data: ")]
    progress = [event["prompt_progress"] for event in found if "prompt_progress" in event]
    assert progress[-1]["processed"] == progress[-1]["total"] == found[-1]["response"]["usage"]["input_tokens"]
    assert [event["timings"]["predicted_n"] for event in found if event["type"].endswith(".delta")] == [1, 2, 3]


def test_choices_take_turns_in_a_pinned_slot(smol):
    answer = smol.json(
        "/chat/completions", {"messages": HELLO, "max_tokens": 4, "ignore_eos": True, "n": 2, "id_slot": 0}
    )
    assert answer["usage"]["completion_tokens"] == 8
