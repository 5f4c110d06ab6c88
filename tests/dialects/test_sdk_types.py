"""Requests made from the official clients' own types. The clients validate each answer strictly."""

import base64
import json

import anthropic
import openai
import pytest
from anthropic.types import beta
from openai.types import chat, completion_create_params, responses

from tests.dialects.conftest import CONTEXT_TOKENS
from tests.dialects.sdk_examples import examples, fields, with_distinct_names
from tests.dialects.test_chat import streamed
from tests.families import READ, READ_CALL
from warmslot.api.dialects.translation import file_text

pytestmark = pytest.mark.slow

USER = {"role": "user", "content": "Fix it."}
ROUTES = {
    "/v1/completions": (completion_create_params.CompletionCreateParamsBase, openai.types.Completion),
    "/v1/chat/completions": (chat.completion_create_params.CompletionCreateParamsBase, chat.ChatCompletion),
    "/v1/responses": (responses.response_create_params.ResponseCreateParamsBase, responses.Response),
    "/v1/messages": (beta.message_create_params.MessageCreateParamsBase, beta.BetaMessage),
}
REFUSED = {
    "/v1/completions": {"suffix"},
    "/v1/chat/completions": {"top_logprobs"},
    "/v1/responses": {"conversation", "prompt", "previous_response_id"},
    "/v1/messages": {"compaction"},
}


@pytest.mark.parametrize("path", ROUTES)
def test_every_field_is_served_but_those_that_need_what_this_server_lacks(server, path):
    request_type, answer_type = ROUTES[path]
    least = {"prompt": "a"} if path == "/v1/completions" else {"input" if "responses" in path else "messages": [USER]}
    refused = set()
    for name, (kind, _) in fields(request_type).items():
        status, answer = server.call(path, {name: next(examples(kind))} | least | {"max_tokens": 1})
        if status == 200:
            answer_type.model_validate(answer)
        else:
            assert status == (501 if name == "suffix" else 400), answer
            refused.add(name)
    assert refused == REFUSED[path]


@pytest.mark.parametrize(
    ("path", "field", "kind"),
    [
        ("/v1/chat/completions/input_tokens", "messages", chat.ChatCompletionMessageParam),
        ("/v1/responses/input_tokens", "input", responses.ResponseInputItemParam),
        ("/v1/messages/count_tokens", "messages", beta.BetaMessageParam),
    ],
)
def test_every_kind_of_history_is_taken(server, path, field, kind):
    given = with_distinct_names(list(examples(kind, 3)))
    history = [item for item in given if "role" in item or item.get("type") not in (None, "item_reference")]
    assert len(history) > 30
    assert server.json(path, {field: [USER, *history, USER]})["input_tokens"] > len(history)


def test_every_kind_of_tool_is_taken_and_a_response_repeats_it_whole(gpt, claude):
    tools = with_distinct_names(list(examples(responses.ToolParam, 1)))
    assert gpt.responses.create(model="any", input="a", tools=tools, max_output_tokens=0).to_dict()["tools"] == tools
    tools = with_distinct_names(list(examples(beta.BetaToolUnionParam, 1)))
    assert claude.beta.messages.count_tokens(model="any", messages=[USER], tools=tools).input_tokens > len(tools)


def test_both_clients_list_the_model(gpt, claude):
    (model,), (same,) = claude.models.list(), gpt.models.list()
    assert (model.id, model.max_input_tokens, model.created_at.timestamp()) == (
        same.id,
        CONTEXT_TOKENS - 1,
        same.created,
    )
    assert claude.models.retrieve(model.id) == model
    assert [each.id for each in claude.beta.models.list()] == [model.id]


def test_a_stored_input_is_listed_in_pages(gpt):
    call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "Done."}
    history = [USER, {"role": "assistant", "content": "On it."}, call, result, USER]
    response = gpt.responses.create(model="any", input=history, max_output_tokens=1)
    items = list(gpt.responses.input_items.list(response.id, limit=2, order="asc"))
    assert [item.type for item in items] == ["message", "message", "function_call", "function_call_output", "message"]
    assert (items[1].content[0].text, items[3].output) == ("On it.", "Done.")
    assert gpt.responses.input_items.list(response.id).data == items[::-1]
    with pytest.raises(openai.BadRequestError, match="invalid limit"):
        gpt.responses.input_items.list(response.id, limit=0)
    with pytest.raises(openai.BadRequestError, match="streaming a stored response"):
        gpt.responses.retrieve(response.id, stream=True)


def test_the_older_functions_are_called_and_answered_as_tools_are(server, gpt):
    for _ in range(2):
        server.say("", [READ_CALL])
    asked = {"functions": [READ], "function_call": {"name": "read"}}
    (whole,) = gpt.chat.completions.create(model="any", messages=[USER], **asked).choices
    (joined,), _ = streamed(gpt, **asked)
    for choice in (whole, joined):
        called = choice.message.function_call
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        assert (called.name, json.loads(called.arguments)) == READ_CALL
    older = [USER, whole.message.to_dict(), {"role": "function", "name": "read", "content": "Done."}]
    call = {"id": "a", "function": older[1]["function_call"]}
    newer = [USER, older[1] | {"tool_calls": [call], "function_call": None}, older[2] | {"role": "tool"}]
    prompt = server.json("/apply-template", {"messages": older, "functions": [READ]})
    assert prompt == server.json("/apply-template", {"messages": newer, "tools": [{"function": READ}]})


def test_a_refusal_is_history_and_two_replies_are_followed_by_a_new_one(server):
    messages = [USER, {"role": "assistant", "refusal": "No."}, {"role": "assistant", "content": "Yes."}]
    prompt = server.json("/apply-template", {"messages": messages})["prompt"]
    assert "No.<|im_end|>" in prompt and prompt.endswith("Yes.<|im_end|>\n<|im_start|>assistant\n")


def test_a_negative_seed_is_a_seed(server):
    bodies = ({"prompt": "a", "max_tokens": 8, "seed": seed} for seed in (-5, -5, -6))
    first, again, other = (server.json("/v1/completions", body)["choices"] for body in bodies)
    assert first == again != other


@pytest.mark.parametrize("content", [b"one\ntw\xc3\xb6", b"\xef\xbb\xbfone\r\ntw\xc3\xb6", "one\ntwö".encode("utf-16")])
def test_an_inline_text_file_is_read_and_any_other_file_is_refused(server, gpt, content):
    def file(data):
        return {"filename": "a.txt", "file_data": f"data:text/plain;base64,{base64.b64encode(data).decode()}"}

    parts = [{"type": "input_file"} | file(content)]
    gpt.responses.create(model="any", input=[USER | {"content": parts}], max_output_tokens=0)
    messages = [USER | {"content": [{"type": "file", "file": file(content)}]}]
    assert server.json("/prompt") == server.json("/apply-template", {"messages": messages})["prompt"]
    assert "user\na.txt\none\ntwö<|im_end|>" in server.json("/prompt")
    for other in (b"%PDF-1.7", "one\ntwö".encode("latin-1")):
        with pytest.raises(openai.BadRequestError, match="input_file"):
            gpt.responses.create(model="any", input=[USER | {"content": [{"type": "input_file"} | file(other)]}])


def test_prewarming_reads_the_prompt_and_generates_nothing(gpt):
    ask = {"model": "any", "input": "Warm me. " * 30}
    assert gpt.responses.create(**ask, prompt_cache_options={"prewarm": True}).usage.output_tokens == 0
    usage = gpt.responses.create(**ask, max_output_tokens=1).usage
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1


def test_omitted_thinking_is_not_shown_and_is_found_again_by_its_signature(server, claude):
    ask = {"model": "any", "max_tokens": 100, "thinking": {"type": "adaptive", "display": "omitted"}}
    server.say("Yes.", reasoning="Hidden thought.")
    with claude.messages.stream(**ask, messages=[USER]) as stream:
        thinking, text = content = stream.get_final_message().content
    assert (thinking.thinking, text.text) == ("", "Yes.")
    claude.messages.create(**ask | {"max_tokens": 0}, messages=[USER, {"role": "assistant", "content": content}, USER])
    assert "Hidden thought." in server.json("/prompt")


def test_what_describes_a_tool_or_a_document_reaches_the_model(server, claude):
    example = {"name": "read", "input_schema": READ["parameters"], "input_examples": [{"path": "example.py"}]}
    computer = {"type": "computer_20250124", "name": "computer", "display_width_px": 1024, "display_height_px": 768}
    source = {"type": "text", "media_type": "text/plain", "data": "Text."}
    messages = [USER | {"content": [{"type": "document", "source": source, "context": "From 1999."}]}]
    claude.beta.messages.create(model="any", max_tokens=0, messages=messages, tools=[example, computer])
    assert all(text in server.json("/prompt") for text in ("example.py", "1024 by 768", "From 1999."))


def test_a_later_system_message_sets_the_effort(server, claude):
    server.use("gpt-oss")
    messages = [USER, {"role": "system", "output_config": {"effort": "high"}}]
    options = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}
    claude.beta.messages.create(model="any", max_tokens=0, messages=messages, **options)
    assert "Reasoning: high" in server.json("/prompt")
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content"):
        claude.messages.create(model="any", max_tokens=0, messages=[{"role": "user"}])


@pytest.mark.parametrize(
    ("path", "field", "harmless", "misleading"),
    [
        ("/v1/chat/completions", "moderation", {"input": {"mode": "score"}}, {"input": {"mode": "block"}}),
        ("/v1/responses", "moderation", None, {"input": None, "output": {"mode": "block"}}),
        ("/v1/messages", "thread", {"type": "create"}, {"type": "continue", "previous_message_id": "msg_1"}),
    ],
)
def test_a_missing_service_is_refused_only_if_the_answer_would_mislead(server, path, field, harmless, misleading):
    def call(value):
        value = {"model": "omni-moderation-latest", "policy": value} if field == "moderation" else value
        return server.call(path, {"messages": [USER], "input": [USER], "max_tokens": 1, field: value})

    assert call(harmless)[1]["warnings"] == [f"these fields have no effect on this server: {field}"]
    status, answer = call(misleading)
    assert status == 400 and field in answer["error"]["message"]


@pytest.mark.parametrize("empty", [{}, {"name": "", "arguments": ""}, {"name": None, "arguments": None}])
def test_an_empty_function_call_in_the_history_is_no_call(server, empty):
    reply = {"role": "assistant", "content": "Yes."}
    histories = [USER, reply, USER], [USER, reply | {"function_call": empty}, USER]
    assert len({server.json("/apply-template", {"messages": history})["prompt"] for history in histories}) == 1


def test_context_management_is_reported_as_ignored(gpt, claude):
    asked = [{"type": "compaction"}]
    (warning,) = gpt.responses.create(model="any", input="a", max_output_tokens=0, context_management=asked).warnings
    assert warning.endswith("no effect on this server: context_management")
    asked = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}, {"type": "clear_tool_uses_20250919"}]}
    (warning,) = claude.beta.messages.create(
        model="a", max_tokens=0, messages=[USER], context_management=asked
    ).warnings
    assert warning.endswith("server: context_management (clear_tool_uses_20250919)")


def test_a_lone_carriage_return_in_a_text_file_stays():
    assert file_text(None, base64.b64encode(b"a\rb\r\nc").decode()) == "a\rb\nc"
