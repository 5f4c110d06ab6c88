"""Gemma 4's calls and reasoning, whose markup is control tokens, in each dialect."""

import json

import jsonschema
import pytest

from tests.families import READ, function, real

QUESTION = {"role": "user", "content": 'Fix <|"|> and <tool_call|>.'}
ARGUMENTS = [{"lines": 20, "path": 'a "b"\né'}, {"path": "42"}]
REPLY = (
    "<|channel>thought\nTwo files.\n<channel|>"
    '<|tool_call>call:read{lines:20,path:<|"|>a "b"\né<|"|>}<tool_call|>'
    '<|tool_call>call:read{path:<|"|>42<|"|>}<tool_call|>'
)


@pytest.fixture
def gemma(server):
    server.json("/flags", ["--chat-template", real("gemma4_v10"), "--reasoning", "on"])
    server.sample(REPLY)
    return server


def assert_replayed(server, ask_again):
    """The next prompt starts with the last one and the reply, and the question's markup is still text."""
    before = server.json("/prompt")
    server.sample("Hm.\n<channel|>Done.")
    assert ask_again() == "Done."
    assert server.json("/prompt").startswith(before + REPLY + "<|tool_response>response:read{")
    assert server.json("/control-tokens").count("<tool_call|>") == 2


def test_chat_completions(gemma, gpt):
    ask = {"model": "any", "tools": [{"type": "function", "function": READ}]}
    message = gpt.chat.completions.create(**ask, messages=[QUESTION], tool_choice="required").choices[0].message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
    assert (message.reasoning_content, message.content) == ("Two files.", None)
    history = [QUESTION, {"role": "assistant", "tool_calls": [call.model_dump() for call in message.tool_calls]}]
    history += [{"role": "tool", "tool_call_id": call.id, "content": "Text"} for call in message.tool_calls]
    assert_replayed(gemma, lambda: gpt.chat.completions.create(**ask, messages=history).choices[0].message.content)


def test_responses(gemma, gpt):
    ask = {"model": "any", "tools": [{"type": "function", **READ}]}
    with gpt.responses.stream(**ask, input=[QUESTION]) as stream:
        response = stream.get_final_response()
    reasoning, *calls = response.output
    assert (reasoning.type, [json.loads(call.arguments) for call in calls]) == ("reasoning", ARGUMENTS)
    outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": "Text"} for call in calls]
    assert_replayed(
        gemma, lambda: gpt.responses.create(**ask, input=outputs, previous_response_id=response.id).output_text
    )


def test_messages(gemma, claude):
    ask = {"model": "any", "max_tokens": 500, "tools": [{"name": "read", "input_schema": READ["parameters"]}]}
    with claude.messages.stream(**ask, messages=[QUESTION]) as stream:
        thinking, *calls = stream.get_final_message().content
    assert (thinking.thinking, [call.input for call in calls]) == ("Two files.", ARGUMENTS)
    uses = [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.input} for call in calls]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Text"} for call in calls]
    history = [QUESTION, {"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    assert_replayed(gemma, lambda: claude.messages.create(**ask, messages=history).content[-1].text)


def test_a_random_model_is_held_to_its_budget_and_to_the_schema(server, gpt):
    server.json("/flags", ["--chat-template", real("gemma4_v10"), "--reasoning", "on", "--reasoning-budget", "5"])
    lamp = function(
        "lamp", "Sets it.", {"on": {"type": "boolean"}, "room": {"type": "string", "maxLength": 9}}, ["room"]
    )
    options = {
        "tools": [{"type": "function", "function": lamp}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    for seed in range(3):
        (choice,) = gpt.chat.completions.create(model="any", messages=[QUESTION], seed=seed, **options).choices
        jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), lamp["parameters"])
