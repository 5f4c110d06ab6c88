"""/infill, `suffix`, and the limits that end a completion at a line."""

import pytest

from tests.http.wire import stream
from tests.server import Server
from warmslot.api.pipeline.line_limits import LineLimits

CODER = "ibm-granite/granite-4.0-350m"
CODE = {"input_prefix": "def add(a, b):\n    return ", "input_suffix": "\n\nprint(add(1, 2))\n", "temperature": 0}


@pytest.fixture(scope="module")
def coder():
    with Server("-m", CODER, "--quantize", "q8_0", "-c", 1024, "-b", 128, "-np", 1) as server:
        yield server


@pytest.mark.slow
def test_a_real_model_fills_the_gap_by_both_routes(coder):
    answer = coder.json("/infill", CODE | {"n_predict": 8})
    assert answer["content"].strip().startswith("a + b")
    assert answer["prompt"] == f"<|fim_prefix|>{CODE['input_prefix']}<|fim_suffix|>{CODE['input_suffix']}<|fim_middle|>"
    assert "".join(each["content"] for each in stream(coder, "/infill", CODE | {"n_predict": 8})) == answer["content"]
    body = {"prompt": CODE["input_prefix"], "suffix": CODE["input_suffix"], "temperature": 0, "max_tokens": 8}
    assert coder.json("/v1/completions", body)["choices"][0]["text"] == answer["content"]


@pytest.mark.slow
def test_the_two_requests_of_llama_vim(coder):
    shared = {"input_extra": [{"text": "import os\n" * 30, "time": [1, 2], "filename": "a.py"}], "t_max_prompt_ms": 500}
    warming = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "samplers": [], "temperature": 0}
    assert coder.json("/infill", shared | warming | {"t_max_predict_ms": 1, "response_fields": [""]}) == {}
    sampling = {"samplers": ["top_k", "top_p", "infill"], "top_p": 0.9, "n_predict": 8, "n_indent": 4, "id_slot": 0}
    answer = coder.json("/infill", shared | CODE | sampling)
    assert "a + b" in answer["content"] and answer["timings"]["cache_n"] > 90
    assert answer["generation_settings"]["min_p"] == 0.3


@pytest.mark.slow
def test_other_files_come_first_and_long_texts_are_cut_far_from_the_cursor(coder):
    extra = [{"filename": "a.py", "text": "far " * 2000 + "near <|fim_middle|>"}]
    body = {"input_prefix": "x = 1\n" * 500 + "last", "input_suffix": "first" + "\ny = 2" * 500, "input_extra": extra}
    answer = coder.json("/infill", body | {"prompt": "ly", "n_predict": 4})
    assert (
        "far near <|fim_middle|><|fim_prefix|>" in answer["prompt"] and "lastly<|fim_suffix|>first" in answer["prompt"]
    )
    assert 1000 < answer["tokens_evaluated"] <= 1024 - 4 and answer["tokens_predicted"] > 0
    tokens = coder.json("/tokenize", {"content": answer["prompt"]})["tokens"]
    assert len(tokens) < answer["tokens_evaluated"]  # the file's spelling of a control token stayed text


def test_a_model_without_the_tokens_says_so(smol):
    for path, body in ("/infill", CODE), ("/v1/completions", {"prompt": "a", "suffix": "b"}):
        status, answer = smol.call(path, body)
        assert status == 501 and "no prefix or suffix or middle token" in answer["error"]["message"]


@pytest.mark.parametrize("body", [{"input_prefix": "a"}, CODE | {"input_extra": [{"filename": "a"}]}])
def test_bad_input(smol, body):
    assert smol.call("/infill", body)[0] == 400


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"n_indent": 4}, "a\n    b\n\t\t\t\tc\n  "),
        ({"t_max_predict_ms": 1e-3}, "a\n"),
        ({"t_max_predict_ms": 1e6}, None),
    ],
)
def test_line_limits(tiny, limits, expected):
    body = {"prompt": "x", "n_predict": 40, "grammar": r'root ::= "a\n    b\n\t\t\t\tc\n  d\n    e"'} | limits
    answer = tiny.json("/completion", body)
    assert (answer["content"], answer["stop_type"]) == (
        (expected, "limit") if expected else ("a\n    b\n\t\t\t\tc\n  d\n    e", "eos")
    )


def test_an_indentation_may_span_pieces():
    limits = LineLimits(3, 0)
    assert [limits.end_in(piece, 0) for piece in ("if\n ", " ", " x\n ", " y")] == [None, None, None, 1]
