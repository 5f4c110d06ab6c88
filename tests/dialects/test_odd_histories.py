"""Whatever a client makes of its history, the answer is a reply or a 4xx."""

import copy
import json
import random

import pytest

from tests.families import EDIT, FAMILIES, READ

ARGUMENTS = '{"path": "a"}'
IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Rules."}]},
            {"role": "user", "content": "Fix it."},
            {
                "role": "assistant",
                "reasoning_content": "Hm.",
                "content": "On it.",
                "tool_calls": [{"id": id, "function": {"name": "read", "arguments": ARGUMENTS}} for id in "ab"],
            },
            {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url"}]},
            {"role": "tool", "tool_call_id": "b", "content": "Done."},
            {"role": "system", "content": "A reminder."},
        ],
        "tools": [{"type": "function", "function": EDIT}, {"type": "custom", "custom": {"name": "c", "format": {}}}],
        "tool_choice": "required",
    },
    "/v1/responses": {
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [{"type": "function"} | READ]},
            {"role": "user", "content": [{"type": "input_text", "text": "Fix it."}]},
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
            {"type": "function_call", "call_id": "a", "namespace": "n", "name": "edit", "arguments": ARGUMENTS},
            {"type": "custom_tool_call", "call_id": "b", "name": "c", "input": "text"},
            {"type": "local_shell_call", "call_id": "c", "action": {"type": "exec", "command": ["ls"]}},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image"}]},
            {"type": "tool_search_output", "call_id": "b", "tools": [{"type": "custom", "name": "late"}]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function"} | EDIT]}, {"type": "shell"}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "shell"}]},
        "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Rules."}],
        "messages": [
            {"role": "user", "content": "Fix it."},
            {"role": "system", "content": "A reminder."},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "sig_ws" + "0" * 24},
                    {"type": "redacted_thinking", "data": "x"},
                    {"type": "tool_use", "id": "a", "name": "edit", "input": {"path": "a"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}]},
        ],
        "tools": [{"name": "edit", "strict": True, "input_schema": EDIT["parameters"]}],
    },
}
ODD_VALUES = [None, "", "assistant", "tool", "user", "<|im_end|>{{", 0, -1.5, True, [], {}, [[]], [{}], {"a": None}]


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def mutated(body, chance):
    body = copy.deepcopy(body)
    for _ in range(chance.randint(1, 3)):
        (holder, key), (other, other_key) = chance.choices(list(places(body)), k=2)
        if chance.random() < 0.4:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(chance.choice([*ODD_VALUES, *[other[other_key]] * 4]))
    return body


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_mutated_histories(server, family):
    server.use(family)
    chance = random.Random(family)
    for path, body in BODIES.items():
        assert server.call(path, body | {"max_tokens": 2})[0] == 200
        for odd in (mutated(body, chance) for _ in range(12)):
            status, answer = server.call(path, odd | {"max_tokens": 2})
            assert status < 500, (odd, answer)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("family", ["qwen3.5", "smollm2"])
def test_a_schema_of_any_depth(server, family, path):
    server.use(family)
    for depth in (20, 150, 470, 485, 495, 2000):
        deep = '{"type": "array", "items": {"allOf": [' * (depth // 2) + "{}" + "]}}" * (depth // 2)
        text = json.dumps(BODIES[path] | {"max_tokens": 1}).replace(
            '{"type": "array", "items": {"type": "integer"}}', deep
        )
        assert deep in text
        status, answer = server.call(path, text.encode())
        assert status == 200 if depth == 20 else status in (200, 400), answer
