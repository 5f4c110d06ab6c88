import json
import math

import pytest

from tests.http.wire import ENDLESS, HELLO, connect, head, post, response, sampled, stream, wait_for_decoding
from warmslot.api.http.context import MAX_BODY_BYTES
from warmslot.api.pipeline.sampling import check_sampling
from warmslot.errors import InvalidRequestError
from warmslot.requests import MAX_FLOAT, MAX_INT32, MAX_SEED

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
VALID = {"prompt": "Hi", "messages": HELLO, "n_predict": 1}
TOOL = {"type": "function", "function": {"name": "f"}}

BAD_BODIES = [
    (b"", "not valid JSON"),
    (b'{"prompt": "a"', "not valid JSON"),
    (b'{"prompt": "a"} x', "not valid JSON"),
    (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
    (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
    (b'{"prompt": "a", "x": "\xff"}', "not UTF-8"),
    ('{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
    (b'{"prompt": "a", "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
    (b'{"prompt": [' + b"[]," * 3_000_000 + b"[]]}", "limit is 2097152"),
    (b"[]", "expected `object`"),
    (b"{}", "prompt"),
]
BAD_VALUES = {
    "temperature": ["hot", -1, 1e39, True],
    "top_k": [1.5, -2, 2**31],
    "top_p": [1.1, -0.1],
    "seed": [-(2**63) - 1, 2**63, 10**40],
    "repeat_penalty": [0],
    "repeat_last_n": [-2],
    "presence_penalty": [-1e39],
    "mirostat": [3],
    "adaptive_target": [1.1],
    "adaptive_decay": [-0.1],
    "moderation": [5, {"model": "any", "policy": {"input": {"mode": "block"}}}],
    "samplers": ["kz", ["top_k", "infill"], ["top_k"] * 64, [1]],
    "dry_sequence_breakers": ["a", ["x" * 41], ["x"] * 65],
    "logit_bias": [[[49152, 1]], {"-1": 1}, [[5]], [[5, True]], {"5": "x"}, [[5, 1e39]], [["x" * 70_000, 1]], 5],
    "stream": ["yes", 1],
    "stream_options": [{"include_usage": "yes"}],
    "max_tokens": [-2, 1.5, "10"],
    "n": [0, 129],
    "stop": [5, [5], ["a"] * 257, "a" * 1025],
    "id_slot": [-2],
    "cache_salt": [5, "x" * 1025],
    "n_cache_reuse": [-1],
    "n_keep": [-2],
    "n_discard": [-1, 2**31],
    "n_probs": [-1, 1025],
    "grammar": ['root ::= "a', "root ::= other"],
    "json_schema": [5],
    "response_format": [{"type": "yaml"}, "json"],
    "lora": [[{"id": 0, "scale": 1}]],
    "n_indent": [-1],
    "preserved_tokens": [["<|im_start|>"]],
    "function_call": [{"name": "f"}],
    "reasoning_format": ["other"],
    "thinking_budget_tokens": [-2],
    "tools": [{}, [{}], [{"function": {}}], [{"function": {"name": "f", "parameters": 5}}], [TOOL | {"type": 5}]],
    "tool_choice": ["required", "any", {}, TOOL],
}
BAD_PROMPTS = ["", [], [[]], ["a", ""], None, 5, {"a": 1}, [1.5], [-1], [49152], [2**70], [1, [2]], ["a"] * 129]
BAD_MESSAGES = [
    [],
    "hi",
    ["hi"],
    [{"content": "x"}],
    [{"role": "user"}],
    [{"role": "user", "content": 5}],
    [{"role": "user", "content": [{"type": "text"}]}],
    [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]}],
    [*HELLO, {"role": "assistant", "tool_calls": [TOOL]}],
    HELLO * 20_000,
]
BAD_REQUESTS = [
    *(("/completion", body, 400, words) for body, words in BAD_BODIES),
    *((CHAT, VALID | {name: value}, 400, name) for name, values in BAD_VALUES.items() for value in values),
    *(("/completion", {"prompt": prompt}, 400, "prompt") for prompt in BAD_PROMPTS),
    *((CHAT, {"messages": messages}, 400, "messages") for messages in BAD_MESSAGES),
    (CHAT, VALID | {"top_logprobs": 2}, 400, "top_logprobs"),
    (CHAT, VALID | {"chat_template_kwargs": []}, 400, "chat_template_kwargs"),
    (CHAT, {"messages": [{"role": "user", "content": "a " * 9000}]}, 400, "context size (8192 tokens)"),
    (CHAT, {"messages": [{"role": "user", "content": "a " * 15_000_000}]}, 400, "(about 14"),
    ("/completion", {"prompt": ["a" + " a" * 8191, "b"]}, 400, "(8192 tokens) exceeds"),
    ("/completion", {"prompt": ["a", "b"], "n": 65}, 400, "128 choices"),
    ("/completion", {"prompt": [1, *["a"] * 5000]}, 400, "5000 strings"),
    ("/completion", {"prompt": "a", "n": 100, "logit_bias": [[5, 1]] * 2000}, 400, "2000 tokens times 100 choices"),
    ("/v1/completions", VALID | {"suffix": "x"}, 501, "suffix"),
    ("/v1/completions", VALID | {"best_of": 2}, 400, "best_of"),
    ("/tokenize", {"content": 5}, 400, "content"),
    ("/tokenize", {"content": "a" * 5_000_000}, 400, "5000000 characters"),
    ("/detokenize", {"tokens": [49152]}, 400, "tokens"),
    ("/detokenize", {"tokens": ["a"]}, 400, "tokens"),
    ("/apply-template", {}, 400, "messages"),
    ("/v1/nothing", {}, 404, "/v1/nothing"),
    ("/a%0Ab", None, 404, "/a%0Ab"),
    ("/completion", None, 405, "POST"),
    ("/health", {}, 405, "GET"),
]


def test_bad_requests_get_a_4xx_that_names_the_cause_and_disturb_no_stream(smol):
    body = ENDLESS | {"seed": 1, "stream": True, "n_probs": 3}
    with post(smol, "/completion", body) as connection, response(connection) as answer:
        wait_for_decoding(smol)
        for path, bad, expected, words in BAD_REQUESTS:
            status, refusal = smol.call(path, bad)
            assert status == refusal["error"]["code"] == expected, (str(bad)[:200], refusal)
            assert words in refusal["error"]["message"], (str(bad)[:200], refusal)
            assert refusal["error"]["type"].endswith("_error")
        (slot,) = wait_for_decoding(smol)
        tokens = min(slot["next_token"][0]["n_decoded"], 150)
        chunks = [json.loads((answer.readline() + answer.readline())[6:]) for _ in range(tokens)]
    alone, _ = sampled(smol, body | {"stream": False, "n_predict": tokens})
    assert [chunk["completion_probabilities"][0] for chunk in chunks] == alone
    assert not any("Traceback" in line for line in smol.log)


def test_neutral_values_of_unsupported_fields_pass(smol):
    neutral = {
        "tools": [TOOL],
        "tool_choice": "none",
        "functions": [],
        "grammar": "",
        "json_schema": None,
        "response_format": {"type": "text"},
        "lora": [{"id": 0, "scale": 0}],
        "modalities": ["text"],
        "n_indent": 0,
        "preserved_tokens": [],
        "function_call": "auto",
        "reasoning_format": "auto",
        "t_max_predict_ms": -1,
        "adaptive_target": -1,
        "suffix": "",
        "best_of": 1,
        "top_logprobs": 0,
        "logprobs": False,
        "stop": [""],
    }
    for path in (CHAT, "/v1/completions"):
        assert smol.json(path, VALID | neutral)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    "extremes",
    [
        {"temperature": 1e-45, "seed": MAX_SEED, "n": 2, "top_k": MAX_INT32, "min_keep": MAX_INT32},
        {"temperature": MAX_FLOAT, "dynatemp_range": MAX_FLOAT, "dynatemp_exponent": MAX_FLOAT, "top_k": -1},
        {"repeat_penalty": MAX_FLOAT, "presence_penalty": -MAX_FLOAT, "frequency_penalty": -MAX_FLOAT},
        {"repeat_penalty": 1e-6, "repeat_last_n": MAX_INT32, "top_n_sigma": MAX_FLOAT, "top_p": 0, "typical_p": 0},
        {"dry_multiplier": MAX_FLOAT, "dry_base": MAX_FLOAT, "dry_allowed_length": 0, "dry_penalty_last_n": MAX_INT32},
        {"mirostat": 1, "mirostat_tau": MAX_FLOAT, "mirostat_eta": MAX_FLOAT},
        {"mirostat": 2, "mirostat_tau": 0, "mirostat_eta": MAX_FLOAT},
        {"logit_bias": [[70, MAX_FLOAT]] * 9, "temperature": 1e-20, "xtc_probability": 1, "xtc_threshold": 0},
        {"samplers": [], "min_p": 1},
    ],
)
@pytest.mark.parametrize("post_sampling", [False, True])
def test_the_ends_of_the_ranges_give_real_numbers(tiny, extremes, post_sampling):
    body = {"prompt": "aaaa", "n_predict": 6, "ignore_eos": True, "n_probs": 1024, "post_sampling_probs": post_sampling}
    chunks = stream(tiny, "/completion", body | extremes)
    entries = [chunk["completion_probabilities"][0] for chunk in chunks if not chunk["stop"]]
    assert len(entries) == 6 * extremes.get("n", 1)
    assert all(entry["logprob"] <= 1e-6 for entry in entries)


def test_a_byte_order_mark_and_any_content_type_are_accepted(smol):
    data = b"\xef\xbb\xbf" + b'{\r\n"content": "Hi"\r\n}\r\n'
    answer = smol.call("/tokenize", data, headers={"Content-Type": "text/plain; charset=nonsense"})
    assert answer == smol.call("/tokenize", {"content": "Hi"}) == (200, {"tokens": [26843]})


def test_an_oversized_body_is_refused_unread(smol):
    with connect(smol) as connection:
        connection.sendall(head(smol, CHAT, {"Content-Length": MAX_BODY_BYTES + 1}))
        error = json.load(response(connection))["error"]
    assert error["code"] == 413
    assert f"{MAX_BODY_BYTES + 1} bytes; the limit is {MAX_BODY_BYTES}" in error["message"]


def test_an_oversized_body_of_unknown_length_is_refused(smol):
    with connect(smol) as connection:
        connection.sendall(head(smol, CHAT, {"Transfer-Encoding": "chunked"}))
        connection.sendall(b"%x\r\n%b\r\n0\r\n\r\n" % (MAX_BODY_BYTES + 1, b" " * (MAX_BODY_BYTES + 1)))
        assert json.load(response(connection))["error"]["code"] == 413


def test_a_body_that_is_not_the_gzip_it_claims(smol):
    with connect(smol) as connection:
        connection.sendall(head(smol, CHAT, {"Content-Encoding": "gzip", "Content-Length": 12}) + b"private text")
        assert response(connection).status == 400
    assert not any("private text" in line or "Traceback" in line for line in smol.log)


def test_a_body_that_never_comes_times_out(tiny):
    with connect(tiny) as connection:
        connection.sendall(head(tiny, CHAT, {"Content-Length": 10}) + b"{")
        assert json.load(response(connection))["error"]["code"] == 408


def test_an_unstreamed_answer_holds_a_bounded_number_of_logprobs(smol):
    body = ENDLESS | {"n": 4, "n_predict": 130, "n_probs": 1024}
    status, refusal = smol.call("/completion", body)
    assert status == 400
    assert "set stream" in refusal["error"]["message"]


def test_flags_are_checked_like_requests():
    given = {"top_k": -1, "samplers": ("Top-K", "temp"), "logit_bias": ((3, -math.inf),), "seed": 2**32 - 1}
    assert check_sampling(given) == given | {"top_k": 0, "samplers": ("top_k", "temperature"), "seed": -1}
    for bad in ({"top_p": 2}, {"temperature": math.nan}, {"logit_bias": ((3, math.nan),)}, {"samplers": "q"}):
        with pytest.raises(InvalidRequestError, match=f"invalid {next(iter(bad))}"):
            check_sampling(bad)
