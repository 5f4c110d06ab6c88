import json

import jsonschema
import openai
import pydantic
import pytest

from tests.families import EDIT, EDIT_CALL, FAMILIES, READ, READ_CALL, function
from tests.http.wire import stream

CHAT = "/v1/chat/completions"
ASK = {"model": "any", "messages": [{"role": "user", "content": "Fix it."}]}
TOOLS = [{"type": "function", "function": definition} for definition in (READ, EDIT)]
SWITCH = function("switch", "Sets a lamp.", {"on": {"type": "boolean"}, "room": {"enum": ["hall", "den"]}}, ["on"])


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def streamed(gpt, **fields):
    state, chunks = openai.lib.streaming.chat.ChatCompletionStreamState(), []
    for chunk in gpt.chat.completions.create(**ASK | fields, stream=True):
        state.handle_chunk(chunk)
        chunks.append(chunk)
    return state.current_completion_snapshot.choices, chunks


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_and_reasoning_whole_and_streamed(server, gpt, family):
    server.use(family)
    content, calls = "On it." * server.family.has_preamble, [EDIT_CALL, READ_CALL][: 1 + server.family.parallel]
    for _ in range(2):
        server.say(content, calls, "Two files.")
    (whole,) = gpt.chat.completions.create(**ASK, tools=TOOLS).choices
    (joined,), chunks = streamed(gpt, tools=TOOLS)
    for choice in (whole, joined):
        assert (choice.message.content, calls_of(choice.message)) == (content or None, calls)
        assert getattr(choice.message, "reasoning_content", None) == (
            "Two files." if server.family.reasoning_tags else None
        )
        assert choice.finish_reason == "tool_calls"
    assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) > 10
    assert len({call.id for choice in (whole, joined) for call in choice.message.tool_calls}) == 2 * len(calls)


def test_the_streaming_helper_parses_strict_tools_for_several_choices(server, gpt):
    class Lamp(pydantic.BaseModel):
        on: bool

    options = {"tools": [openai.pydantic_function_tool(Lamp)], "tool_choice": "required", "parallel_tool_calls": False}
    with gpt.chat.completions.stream(**ASK, **options, n=2, reasoning_effort="none", seed=1) as stream:
        choices = stream.get_final_completion().choices
    assert [type(call.function.parsed_arguments) for c in choices for call in c.message.tool_calls] == [Lamp, Lamp]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_is_held_to_its_budget_and_then_to_the_named_call(server, gpt, family):
    server.use(family, "--reasoning-budget", 5)
    tools = [*TOOLS, {"type": "function", "function": SWITCH}]
    named = {"type": "function", "function": {"name": "switch"}}
    for seed in range(3):
        answer = gpt.chat.completions.create(
            **ASK, tools=tools, tool_choice=named, parallel_tool_calls=False, seed=seed
        )
        ((name, arguments),) = calls_of(answer.choices[0].message)
        assert (name, answer.choices[0].finish_reason) == ("switch", "tool_calls")
        jsonschema.validate(arguments, SWITCH["parameters"])


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gpt-oss", "smollm2"])
def test_a_response_format_applies_to_the_content(server, gpt, family):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    server.use(family, "--reasoning-budget", 4, "--reasoning-budget-message", " Enough.")
    message = gpt.chat.completions.parse(**ASK, response_format=Verdict, seed=2).choices[0].message
    assert isinstance(message.parsed, Verdict)
    assert family != "qwen3.5" or message.reasoning_content.endswith(" Enough.")


def test_one_call_where_they_may_not_be_parallel(server, gpt):
    server.say("", [READ_CALL, EDIT_CALL])
    answer = gpt.chat.completions.create(**ASK, tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(answer.choices[0].message), answer.choices[0].finish_reason) == ([READ_CALL], "tool_calls")


def test_no_call_keeps_the_tools_in_the_prompt_and_forbids_calls(server):
    body = ASK | {"tools": TOOLS}
    assert server.json("/apply-template", body | {"tool_choice": "none"}) == server.json("/apply-template", body)
    server.say("", [READ_CALL])
    assert "does not match the grammar" in server.call(CHAT, body | {"tool_choice": "none"})[1]["error"]["message"]


def test_a_call_that_is_cut_short_says_so_and_can_be_sent_back(server, gpt):
    server.use("qwen3.5")
    server.say("", [EDIT_CALL])
    (choice,) = gpt.chat.completions.create(**ASK, tools=TOOLS, max_tokens=40).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments[:13]) == ("length", '{"path": "42"')
    history = [*ASK["messages"], choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "?"}]
    assert "INVALID_JSON" in server.json("/apply-template", {"messages": history})["prompt"]


def test_so_does_one_that_the_model_breaks_off(server):
    server.sample('<tool_call>\n{"name": "edit", "arguments": {"path": "a", "text": "one')
    assert server.json(CHAT, ASK | {"tools": TOOLS})["choices"][0]["finish_reason"] == "length"


def test_a_budget_does_not_cut_into_a_call_that_has_ended_the_reasoning(server, gpt):
    server.use("qwen3.5", "--reasoning-budget", 6)
    server.sample("Hm.\n" + server.family.calls([EDIT_CALL]))
    assert calls_of(gpt.chat.completions.create(**ASK, tools=TOOLS).choices[0].message) == [EDIT_CALL]


def test_an_image_is_refused_only_in_the_users_newest_message(server):
    shown = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "read"}}]}
    moved = [*ASK["messages"], call, {"role": "tool", "tool_call_id": "a", "content": "See below."}, shown]
    answers = [server.call("/apply-template", {"messages": m}) for m in (moved, [shown, *ASK["messages"]], [shown])]
    assert [status for status, _ in answers] == [200, 200, 400]
    assert "[image omitted" in answers[0][1]["prompt"]


def test_a_free_form_tool(server, gpt):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[a-z ]+"}}
    tools = [{"type": "custom", "custom": {"name": "shout", "description": "Shouts.", "format": grammar}}]
    for _ in range(2):
        server.say("", [("shout", {"input": 'say "hi"\n'})])
    message = gpt.chat.completions.create(**ASK, tools=tools).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "shout", 'say "hi"\n')
    deltas = [chunk["choices"][0]["delta"] for chunk in stream(server, CHAT, ASK | {"tools": tools})[:-1]]
    assert [entry["custom"] for delta in deltas for entry in delta.get("tool_calls", ())] == [call.custom.to_dict()]
    history = [*ASK["messages"], message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
    prompt = server.json("/apply-template", {"messages": history, "tools": tools})["prompt"]
    assert "[a-z ]+" in prompt
    assert '{"input" : ' in prompt


def test_hosted_tools_and_images_in_results_are_reported(server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    call = {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": [image]}]
    body = {"messages": ASK["messages"] + history, "tools": [*TOOLS, {"type": "web_search"}], "max_tokens": 1}
    skipped, replaced = sorted(server.json(CHAT, body)["warnings"], reverse=True)
    assert (skipped.rpartition(" ")[2], replaced.rpartition(" ")[2]) == ("web_search", "image_url")
    assert "[image omitted" in server.json("/apply-template", body)["prompt"]


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_the_request_insists(server):
    server.use("smollm2")
    impossible = function("f", "", {"n": {"type": "integer", "minimum": 2, "maximum": 1}}, ["n"])
    body = ASK | {"tools": [{"type": "function", "function": impossible}]}
    server.say("", [("f", {"n": 1})])
    answer = server.json(CHAT, body)
    assert answer["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "f"
    assert "not enforced" in answer["warnings"][0]
    assert server.call(CHAT, body | {"tool_choice": "required"})[0] == 400


@pytest.mark.parametrize(
    ("flags", "fields", "thinks"),
    [
        ([], {}, True),
        (["--reasoning", "off"], {}, False),
        (["--reasoning-budget", 0], {}, False),
        (["--reasoning-budget", 0], {"reasoning_budget_tokens": 50}, True),
        (["--reasoning", "off"], {"chat_template_kwargs": {"enable_thinking": True}}, True),
        (["--chat-template-kwargs", '{"enable_thinking": true}'], {"reasoning_effort": "none"}, False),
    ],
)
def test_who_decides_whether_to_think(server, flags, fields, thinks):
    server.use("qwen3.5", *flags)
    assert server.json("/apply-template", ASK | fields)["prompt"].endswith("<think>\n" if thinks else "</think>\n\n")


def test_the_reasoning_format_of_the_request_beats_the_flags(server):
    server.use("qwen3", "--reasoning-format", "none")
    for _ in range(2):
        server.say("Yes.", reasoning="Hm.")
    assert server.json(CHAT, ASK)["choices"][0]["message"]["content"] == "<think>\nHm.\n</think>\n\nYes."
    message = server.json(CHAT, ASK | {"reasoning_format": "deepseek"})["choices"][0]["message"]
    assert message == {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes."}


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gpt-oss"])
@pytest.mark.parametrize("cut_after", ["first of", "done and"])
def test_a_reply_is_continued_in_place_from_the_cache(server, family, cut_after):
    server.use(family)
    whole = server.family.write("It is done and dusted.", reasoning="The first of all things.")
    start = whole[: whole.index(cut_after) + len(cut_after)]
    server.sample(whole)
    tokens = len(server.json("/tokenize", {"content": start})["tokens"])
    message = server.json(CHAT, ASK | {"max_tokens": tokens})["choices"][0]["message"]
    for _ in range(2):  # the second time, the prompt equals the cache exactly
        server.sample(whole.removeprefix(start))
        answer = server.json(CHAT, {"messages": [*ASK["messages"], message], "echo": True})
        assert answer["timings"]["prompt_n"] == 1
        assert answer["choices"][0]["message"] == {
            "role": "assistant",
            "reasoning_content": "The first of all things.",
            "content": "It is done and dusted.",
        }


def test_half_an_answer_is_continued_within_its_schema(server):
    messages = [*ASK["messages"], {"role": "assistant", "content": '{"on": tr'}]
    body = {"messages": messages, "echo": True, "json_schema": SWITCH["parameters"] | {"additionalProperties": False}}
    assert json.loads(server.json(CHAT, body)["choices"][0]["message"]["content"])["on"] is True


def test_a_final_assistant_message_can_be_taken_as_whole(server):
    server.use("qwen2.5", "--no-prefill-assistant")
    body = {"messages": [*ASK["messages"], {"role": "assistant", "content": "So"}]}
    assert server.json("/apply-template", body)["prompt"].endswith("So<|im_end|>\n<|im_start|>assistant\n")
    assert server.json("/apply-template", body | {"continue_final_message": True})["prompt"].endswith("\nSo")


def test_a_tool_reference_describes_its_tool(server):
    call = {"id": "c", "type": "function", "function": {"name": "edit", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": [{"type": "tool_reference", "name": "read"}]}
    messages = [*ASK["messages"], {"role": "assistant", "tool_calls": [call]}, result]
    prompt = server.json("/apply-template", {"messages": messages, "tools": TOOLS})["prompt"]
    assert READ["description"] in prompt.partition("This tool is now available")[2]
