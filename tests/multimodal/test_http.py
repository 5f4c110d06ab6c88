"""Images over HTTP, on a tiny Qwen3.5 with its real template."""

import json

import anthropic
import openai
import pytest

from tests.multimodal.support import base64_of, file_of, noise, url_of
from tests.server import Server

pytestmark = pytest.mark.slow

A, B = noise(64, 48), noise(32, 32, 1)
TOKENS = {"A": 48, "B": 16}
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": True, "top_logprobs": 2}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    A.save((folder := tmp_path_factory.mktemp("media")) / "a.png")
    return folder


@pytest.fixture(scope="module")
def server(folders, media):
    with Server("-m", folders["qwen"], "-t", 1, "-np", 2, "-c", 4096, "--media-path", media, "--embeddings") as server:
        yield server
    assert not [line for line in server.log if "Traceback" in line]


def part(value):
    if isinstance(value, str):
        return {"type": "text", "text": value}
    return value if isinstance(value, dict) else {"type": "image_url", "image_url": {"url": url_of(value)}}


def message(*parts, role="user", **fields):
    return {"role": role, "content": [part(value) for value in parts]} | fields


def block(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64_of(image)}}


def chat(server, *messages, **fields):
    return server.json("/v1/chat/completions", {"messages": messages} | GREEDY | fields)


def drawn(answer):
    return [choice["logprobs"] for choice in answer["choices"]]


def rendered(server, *messages, **fields):
    return server.json("/apply-template", {"messages": messages} | fields)["prompt"]


def count(server, text):
    return len(server.json("/tokenize", {"content": text})["tokens"])


def test_the_server_says_that_it_sees(server):
    assert server.json("/props")["modalities"]["vision"]
    assert "multimodal" in server.json("/v1/models")["models"][0]["capabilities"]


def test_only_a_new_image_costs_time_to_encode(server):
    question = message(noise(64, 64, 77), "What is it?")
    first, again = (chat(server, question)["time_to_first_token"]["parts"]["images"] for _ in range(2))
    assert first > 0 == again


def test_the_dialects_agree(server):
    asked = message("hello", A, "the", "story", B)
    prompt, expected = rendered(server, asked), chat(server, asked)
    assert f"user\nhello{MARKER}the\nstory{MARKER}<|im_end|>" in prompt
    tokens = count(server, prompt) + sum(TOKENS.values()) - 2
    assert expected["usage"]["prompt_tokens"] == tokens
    text, extra = expected["choices"][0]["message"]["content"], {"ignore_eos": True, "temperature": 0}

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as gpt:
        texts = [{"type": "input_text", "text": text} for text in ("hello", "the", "story")]
        a, b = ({"type": "input_image", "image_url": url_of(image)} for image in (A, B))
        items = [{"role": "user", "content": [texts[0], a, *texts[1:], b]}]
        assert gpt.responses.input_tokens.count(model="m", input=items).input_tokens == tokens
        response = gpt.responses.create(model="m", input=items, max_output_tokens=4, extra_body=extra)
        assert (response.output_text, response.usage.input_tokens) == (text, tokens)
        later = gpt.responses.create(model="m", input="and", previous_response_id=response.id, max_output_tokens=1)
        assert later.usage.input_tokens > tokens

    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as claude:
        messages = [message("hello", block(A), "the", "story", block(B))]
        assert claude.messages.count_tokens(model="m", messages=messages).input_tokens == tokens
        assert (
            claude.messages.create(model="m", messages=messages, max_tokens=4, extra_body=extra).content[0].text == text
        )

    from_file = {"type": "image_url", "image_url": "file://a.png"}
    assert drawn(chat(server, message("hello", from_file, "the", "story", B))) == drawn(expected)
    assert drawn(chat(server, message("hello", noise(64, 48, 2), "the", "story", B))) != drawn(expected)


def test_images_in_tool_results(server):
    """Each counts as an image, so the larger one adds the difference."""

    def in_chat(image):
        call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        turns = [
            message("go"),
            {"role": "assistant", "tool_calls": [call]},
            message(image, role="tool", tool_call_id="c"),
        ]
        tools = [{"type": "function", "function": {"name": "look"}}]
        assert f"<tool_response>\n{MARKER}\n</tool_response>" in rendered(server, *turns, tools=tools)
        return chat(server, *turns, tools=tools)["usage"]["prompt_tokens"]

    def in_messages(image):
        call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": [block(image)]}
        turns = [message("go"), message(call, role="assistant"), message(result)]
        return server.json("/v1/messages/count_tokens", {"messages": turns})["input_tokens"]

    def in_responses(call, result):
        items = [{"role": "user", "content": "go"}, call | {"call_id": "c"}, result | {"call_id": "c"}]
        return server.json("/v1/responses/input_tokens", {"input": items})["input_tokens"]

    def in_output(image):
        result = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": url_of(image)}]}
        return in_responses({"type": "function_call", "name": "look", "arguments": "{}"}, result)

    def in_screenshot(image):
        result = {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": url_of(image)}}
        return in_responses({"type": "computer_call", "action": {"type": "screenshot"}}, result)

    for tokens in (in_chat, in_messages, in_output, in_screenshot):
        assert tokens(A) - tokens(B) == TOKENS["A"] - TOKENS["B"], tokens.__name__


def test_text_cannot_pose_as_an_image(server):
    def used(*parts):
        return chat(server, message(*parts))["usage"]["prompt_tokens"]

    spelled = len(server.json("/tokenize", {"content": MARKER, "parse_special": False})["tokens"])
    assert spelled > count(server, MARKER)
    assert used(MARKER, A, MARKER, B, MARKER) == used(A, B) + 3 * spelled
    assert used(MARKER) == used("") + spelled
    for path, field in (("/completion", "prompt"), ("/detokenize", "tokens"), ("/v1/embeddings", "input")):
        status, answer = server.call(path, {field: [5, 2**30 + 2**28]})
        assert status == 400 and "outside the vocabulary" in answer["error"]["message"]


def test_the_template_numbers_images_and_a_system_prompt_may_have_one(server):
    turns = [message(B, role="system"), message(A, B)]
    prompt = rendered(server, *turns, chat_template_kwargs={"add_vision_id": True})
    assert f"system\n{MARKER}<|im_end|>" in prompt and f"Picture 1: {MARKER}Picture 2: {MARKER}" in prompt


def test_other_features_give_a_cold_runs_results(server):
    opening = [message(A, "hello world")]
    chat(server, *opening)
    sampled = {"temperature": 1, "seed": 3, "repeat_penalty": 1.3, "dry_multiplier": 1}
    for messages, fields in [
        (opening, sampled | {"n": 3}),
        ([*opening, message("once upon", role="assistant")], {}),
        ([*opening, message("once", role="assistant"), message(B, A, "and")], sampled),
        (opening, {"json_schema": SCHEMA, "max_tokens": 40, "ignore_eos": False}),
    ]:
        warm = chat(server, *messages, **fields)
        assert drawn(warm) == drawn(chat(server, *messages, **fields, cache_prompt=False, cache_salt=f"{fields}"[:50]))
    assert isinstance(json.loads(warm["choices"][0]["message"]["content"])["ok"], bool)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (message("a", file_of(A)[:900]), "invalid image in messages[0].content[1]: it is damaged"),
        (message({"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/"}}), "--media-allow-urls"),
        (message({"type": "image_url", "image_url": {}}), "needs a URL or data"),
        (message(A, role="assistant"), "cannot be the assistant's"),
        (message(*[noise(1, 1)] * 513), "content[512]: a request may have at most 512 images"),
        (message(*[A] * 90), "exceeds the available context size"),
        (message({"type": "file"}), "not supported"),
    ],
    ids=range(7),
)
def test_refusals(server, asked, words):
    status, answer = server.call("/v1/chat/completions", {"messages": [asked], "stream": True})
    assert status == 400 and words in answer["error"]["message"]
