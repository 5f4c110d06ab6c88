import itertools
import json
import re

import anthropic
import pydantic
import pytest

from tests.dialects.conftest import CONTEXT_TOKENS
from tests.families import EDIT_CALL, READ, READ_CALL

QUESTION = {"role": "user", "content": "Fix it."}
ASK = {"model": "any", "max_tokens": 1000, "messages": [QUESTION]}
THINKING = {"thinking": {"type": "adaptive"}}
TOOL = {"name": "read", "description": READ["description"], "input_schema": READ["parameters"]}


def prompt_of(server, body):
    server.json("/v1/messages", ASK | body | {"max_tokens": 0})
    return server.json("/prompt")


def ctx(result, name="read"):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": name, "input": {}}]}
    return [QUESTION, call, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1"} | result]}]


def test_blocks_whole_and_streamed(server, claude):
    for _ in range(2):
        server.say("On it.", [READ_CALL, EDIT_CALL])
    with claude.messages.stream(**ASK, **THINKING, tools=[TOOL]) as stream:
        names = [event.type for event in stream if event.type.startswith(("message", "content_block"))]
        joined = stream.get_final_message()
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert [name for name, _ in itertools.groupby(names)] == [
        "message_start",
        *block * 4,
        "message_delta",
        "message_stop",
    ]
    whole = claude.messages.create(**ASK, **THINKING, tools=[TOOL])
    for message in (joined, whole):
        thought, text, *calls = message.content
        assert (thought.thinking, bool(thought.signature), text.text) == ("Let me see.", True, "On it.")
        assert ([(call.name, call.input) for call in calls], message.stop_reason) == (
            [READ_CALL, EDIT_CALL],
            "tool_use",
        )
    counted = claude.messages.count_tokens(model="any", messages=[QUESTION], tools=[TOOL], **THINKING).input_tokens
    assert joined.usage.input_tokens + joined.usage.cache_read_input_tokens == counted
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (1, counted - 1)
    assert whole.usage.output_tokens == joined.usage.output_tokens > 50


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "One two three", "end_turn", None),
        ({"max_tokens": 2}, "One two", "max_tokens", None),
        ({"max_tokens": 2**53}, "One two three", "end_turn", None),
        ({"stop_sequences": ["thr"]}, "One two ", "stop_sequence", "thr"),
    ],
)
def test_stop_reasons(server, claude, fields, text, reason, sequence):
    server.sample("One two three")
    with claude.messages.stream(**ASK | fields) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)


def test_max_tokens_beyond_the_context_ends_there(server, claude):
    messages = [{"role": "user", "content": "word " * (CONTEXT_TOKENS - 40)}]
    message = claude.messages.create(model="any", max_tokens=128000, messages=messages, extra_body={"ignore_eos": True})
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == CONTEXT_TOKENS
    assert message.stop_reason == "max_tokens"


def test_thinking_is_off_unless_it_is_asked_for_and_keeps_to_its_budget(server, claude):
    server.use("qwen3.5")
    assert prompt_of(server, {}).endswith("</think>\n\n")
    message = claude.messages.create(**ASK | {"max_tokens": 30}, thinking={"type": "enabled", "budget_tokens": 8})
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert 8 <= message.usage.output_tokens_details.thinking_tokens <= 12
    server.use("qwen3.5", "--reasoning", "on")
    assert prompt_of(server, {}).endswith("<think>\n")


def test_forced_tools_and_structured_output(server, claude):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    judge = {"name": "judge", "input_schema": Verdict.model_json_schema()}
    choice = {"type": "tool", "name": "judge", "disable_parallel_tool_use": True}
    (call,) = claude.messages.create(**ASK, tools=[TOOL, judge], tool_choice=choice).content
    assert (call.name, list(call.input)) == ("judge", ["guilty"])
    assert isinstance(claude.messages.parse(**ASK, output_format=Verdict).parsed_output, Verdict)


def test_the_billing_stamp_never_reaches_the_prompt(server):
    stamp = "x-anthropic-billing-header: cc_version=2.1.358.05d; cc_entrypoint=cli; cch=a1b2c;"
    blocks = [
        {"type": "text", "text": stamp},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    prompts = {prompt_of(server, {"system": system}) for system in (blocks, f"{stamp}Be brief.", "Be brief.")}
    assert len(prompts) == 1


def test_a_final_assistant_message_is_continued(server, claude):
    server.sample(" is 4.")
    message = claude.messages.create(**ASK | {"messages": [QUESTION, {"role": "assistant", "content": "The sum"}]})
    assert (message.content[0].text, server.json("/prompt")[-9:]) == (" is 4.", "\n\nThe sum")


def test_what_a_result_may_hold(server):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Words"}}
    messages = ctx({"content": [{"type": "text", "text": "No."}, image, document], "is_error": True})
    answer = server.json("/v1/messages", ASK | {"messages": messages, "max_tokens": 1})
    assert answer["warnings"][0].endswith(": image")
    assert "Error: No.\n[image omitted: this model reads only text]\nNotes\nWords\n" in server.json("/prompt")
    status, refusal = server.call("/v1/messages", ASK | {"messages": [{"role": "user", "content": [image]}]})
    assert (status, refusal["error"]["message"][:38]) == (400, "messages[0].content[0] of type 'image'")


def test_a_deferred_tool_is_described_where_a_search_finds_it(server, claude):
    search = TOOL | {"name": "search", "description": "Finds tools."}
    found = ctx({"content": [{"type": "tool_reference", "tool_name": "read"}]}, "search")
    before = prompt_of(server, {"tools": [search]} | THINKING)
    server.say("", [READ_CALL])
    body = ASK | THINKING | {"messages": found, "tools": [search, TOOL | {"defer_loading": True}]}
    assert claude.messages.create(**body, tool_choice={"type": "any"}).content[-1].input == READ_CALL[1]
    assert "Reads a file." in server.json("/prompt").removeprefix(before)
    assert server.json("/prompt").startswith(before)


def test_built_in_tools_are_described_and_hosted_ones_reported(server):
    tools = [{"type": "bash_20250124", "name": "bash"}, {"type": "web_search_20250305", "name": "web_search"}]
    server.say("", [("bash", {"command": "ls"})])
    answer = server.json("/v1/messages", ASK | THINKING | {"tools": tools, "tool_choice": {"type": "any"}})
    assert (answer["content"][-1]["input"], answer["warnings"][0][-19:]) == ({"command": "ls"}, "web_search_20250305")


def test_arguments_that_are_no_json_still_make_an_object(server, claude):
    server.sample('<tool_call>\n{"name": "read", "arguments": {"path": a}}\n</tool_call>')
    assert claude.messages.create(**ASK, tools=[TOOL]).content[0].input == {"INVALID_JSON": '{"path": a}'}


def test_errors_have_anthropics_form(server, claude):
    long = [{"role": "user", "content": "word " * CONTEXT_TOKENS}]
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.messages.create(**ASK | {"messages": long}, stream=True)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    tokens, most = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", body["error"]["message"]).groups()
    assert (int(tokens), int(most)) == (
        claude.messages.count_tokens(model="any", messages=long).input_tokens,
        CONTEXT_TOKENS - 1,
    )
    assert server.call("/v1/messages", b"{")[1]["type"] == server.call("/v1/messages")[1]["type"] == "error"
    assert json.dumps(server.call("/v1/messages", {})[1]).count("messages") == 1
