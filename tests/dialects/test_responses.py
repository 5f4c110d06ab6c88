import itertools
import json

import openai
import pydantic
import pytest

from tests.dialects.conftest import CONTEXT_TOKENS
from tests.families import READ, READ_CALL

ASK = {"model": "any", "input": "Fix it."}
FUNCTION = {"type": "function", "strict": False} | READ


def without_ids(output):
    return [
        {key: value for key, value in item.items() if "id" not in key and key != "encrypted_content"} for item in output
    ]


def prompt_of(server, body):
    server.json("/v1/responses", body | {"max_output_tokens": 0})
    return server.json("/prompt")


def test_the_whole_sequence_of_events(server, gpt):
    for _ in range(2):
        server.say("On it.", [READ_CALL], "Let me see.")
    with gpt.responses.stream(**ASK, tools=[FUNCTION]) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [name.removeprefix("response.") for name, _ in itertools.groupby(event.type for event in events)] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    reasoning, _, call = final.output
    deltas = ["".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == i.id) for i in final.output]
    assert deltas == [reasoning.content[0].text, final.output_text, call.arguments]
    assert (deltas[:2], call.name, json.loads(call.arguments)) == (["Let me see.", "On it."], *READ_CALL)
    whole = gpt.responses.create(**ASK, tools=[FUNCTION])
    done = [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
    assert without_ids(whole.to_dict()["output"]) == without_ids(done)
    assert whole.usage.input_tokens_details.cached_tokens == whole.usage.input_tokens - 1
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < 12


@pytest.mark.parametrize(("tokens", "last"), [(4, "reasoning"), (13, "message"), (36, "function_call")])
def test_a_reply_that_is_cut_short_is_incomplete(server, gpt, tokens, last):
    server.say("On it, at once.", [READ_CALL])
    *_, event = gpt.responses.create(**ASK, tools=[FUNCTION], max_output_tokens=tokens, stream=True)
    response = event.response
    assert (event.type, response.status) == ("response.incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    *whole, cut = response.output
    assert (cut.type, cut.status, {item.status for item in whole} - {"completed"}) == (last, "incomplete", set())


def test_an_incomplete_response_is_continued(server, gpt):
    server.say("One two three four")
    first = gpt.responses.create(**ASK, max_output_tokens=12)
    server.sample("One two three four".removeprefix(first.output_text))
    rest = gpt.responses.create(model="any", previous_response_id=first.id, input=[])
    assert first.output_text
    assert first.output_text + rest.output_text == "One two three four"
    assert rest.usage.input_tokens - rest.usage.input_tokens_details.cached_tokens == 1


def test_a_word_that_was_cut_twice_is_whole_in_the_next_turn(server, gpt):
    server.sample("Aust", by_character=True)
    response = gpt.responses.create(**ASK, max_output_tokens=2, reasoning={"effort": "none"})
    for rest, tokens in (("stralia", 3), ("alia.", 20)):
        server.sample(rest, by_character=True)
        options = {"previous_response_id": response.id, "max_output_tokens": tokens, "reasoning": {"effort": "none"}}
        response = gpt.responses.create(model="any", input=[], **options)
    prompt = prompt_of(server, {"input": "More.", "previous_response_id": response.id})
    assert "</think>\n\nAustralia.<|im_end|>" in prompt


def test_a_skipped_last_item_does_not_make_a_continuation(server):
    history = [{"role": "user", "content": "Hi"}, *[{"role": "assistant", "content": "Done."}] * 2, {"type": "novel"}]
    assert prompt_of(server, {"input": history}).endswith("Done.\nDone.<|im_end|>\n<|im_start|>assistant\n")


def test_a_messages_logprobs_are_those_of_its_text_streamed_or_not(server, gpt):
    for _ in range(2):
        server.say("It is", [READ_CALL])
    whole = gpt.responses.create(**ASK, tools=[FUNCTION], top_logprobs=1)
    *_, last = gpt.responses.create(**ASK, tools=[FUNCTION], top_logprobs=1, stream=True)
    logprobs = whole.output[1].content[0].logprobs
    assert [entry.token for entry in logprobs] == ["It", " is"]
    assert last.response.output[1].content[0].logprobs == logprobs


def test_stored_responses_belong_to_their_tenant(server, gpt):
    kept, unkept = (gpt.responses.create(**ASK, max_output_tokens=2, store=store) for store in (True, False))
    assert gpt.responses.retrieve(kept.id) == kept
    for response, salt in ((unkept, ""), (kept, "other")):
        with pytest.raises(openai.BadRequestError) as caught:
            gpt.responses.create(**ASK, previous_response_id=response.id, extra_body={"cache_salt": salt})
        assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")
        assert server.call(f"/v1/responses/{response.id}?cache_salt={salt}", method="DELETE")[0] == 404
    gpt.responses.delete(kept.id)
    with pytest.raises(openai.NotFoundError):
        gpt.responses.retrieve(kept.id)


def test_items_by_reference_equal_the_items_and_the_chain(server, gpt):
    server.say("Yes.")
    first = gpt.responses.create(**ASK, instructions="Not carried over.")
    question, more = {"role": "user", "content": "Fix it."}, {"role": "user", "content": "More."}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    prompts = [
        prompt_of(server, {"input": [question, *references, more]}),
        prompt_of(server, {"input": [question, *first.to_dict()["output"], more]}),
        prompt_of(server, {"input": [more], "previous_response_id": first.id}),
    ]
    assert set(prompts) == {
        "<|im_start|>user\nFix it.<|im_end|>\n<|im_start|>assistant\n<think>\nLet me see.\n</think>\n\nYes.<|im_end|>\n"
        "<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n"
    }
    assert server.call("/v1/responses", {"input": [question, {"id": "msg_gone"}, more]})[0] == 404
    assert server.call("/v1/responses", {"input": [question, *references * 2, more]})[0] == 400


SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": READ["parameters"]}
PATCH = {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"}
SHELL_OUTPUT = [{"stdout": "Result", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]


@pytest.mark.parametrize(
    ("tool", "call", "item", "result"),
    [
        (
            {"type": "namespace", "name": "mcp__files", "description": "Files.", "tools": [FUNCTION]},
            ("mcp__files__read", {"path": "a"}),
            {"type": "function_call", "namespace": "mcp__files", "name": "read"},
            {"output": [{"type": "input_text", "text": "Result"}]},
        ),
        (
            {
                "type": "custom",
                "name": "patch",
                "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
            },
            ("patch", {"input": '*** Begin "it"\n'}),
            {"type": "custom_tool_call", "name": "patch", "input": '*** Begin "it"\n'},
            {"output": "Result"},
        ),
        (
            {"type": "local_shell"},
            ("local_shell", {"command": ["ls"]}),
            {"type": "local_shell_call", "action": {"type": "exec", "env": {}, "command": ["ls"]}},
            {"output": "Result"},
        ),
        (
            {"type": "shell", "environment": {"type": "local"}},
            ("shell", {"commands": ["ls"]}),
            {"type": "shell_call", "action": {"commands": ["ls"]}},
            {"output": SHELL_OUTPUT},
        ),
        (
            {"type": "apply_patch"},
            ("apply_patch", PATCH),
            {"type": "apply_patch_call", "operation": PATCH},
            {"status": "failed", "output": "Result"},
        ),
        (
            {"type": "computer"},
            ("computer", {"type": "type", "text": "hi"}),
            {"type": "computer_call", "action": {"type": "type", "text": "hi"}},
            {"output": {"type": "computer_screenshot", "image_url": "data:,"}},
        ),
        (
            SEARCH,
            ("tool_search", {"path": "a"}),
            {"type": "tool_search_call", "execution": "client", "arguments": {"path": "a"}},
            {"type": "tool_search_output", "tools": [FUNCTION | {"name": "Result"}]},
        ),
    ],
)
def test_every_kind_of_tool_that_a_client_runs(server, gpt, tool, call, item, result):
    server.say("", [call])
    with gpt.responses.stream(**ASK, tools=[tool], tool_choice="required") as stream:
        first = stream.get_final_response()
    made = first.output[-1].to_dict()
    assert made | item == made
    answer = {"type": f"{item['type']}_output", "call_id": made["call_id"]} | result
    history = [{"role": "user", "content": "Fix it."}, *gpt.responses.retrieve(first.id).to_dict()["output"], answer]
    second = server.json("/v1/responses", {"input": history, "tools": [tool], "max_output_tokens": 0})
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= first.usage.total_tokens - 1
    assert ("[image omitted" if tool["type"] == "computer" else "Result") in server.json("/prompt")


def test_tools_that_arrive_in_the_input_can_be_called(server, gpt):
    group = {"type": "namespace", "name": "late", "description": "", "tools": [FUNCTION]}
    first = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}
    history = [first, {"role": "user", "content": "Fix it."}]
    before = prompt_of(server, {"input": history})
    assert before == prompt_of(server, ASK | {"tools": [FUNCTION]})
    server.say("", [("late__read", {"path": "a"})])
    call = gpt.responses.create(
        model="any", input=[*history, first | {"tools": [group]}], tool_choice="required"
    ).output[-1]
    assert (call.namespace, call.name) == ("late", "read")
    assert server.json("/prompt").startswith(before.removesuffix("assistant\n"))


def test_what_is_hosted_is_skipped_and_reported(server):
    hosted = [{"type": "web_search"}, {"type": "mcp", "server_label": "x"}, {"type": "tool_search"}]
    history = [{"role": "user", "content": "Hi"}, {"type": "web_search_call", "id": "ws_1", "action": {"query": "x"}}]
    answer = server.json("/v1/responses", {"input": history, "tools": [*hosted, FUNCTION], "max_output_tokens": 1})
    assert [text.partition(": ")[2] for text in answer["warnings"]] == [
        "web_search, mcp, tool_search",
        "web_search_call",
    ]
    assert "web_search" not in server.json("/prompt")


def test_structured_output_with_logprobs(server, gpt):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    options = {"reasoning": {"effort": "none"}, "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    answer = gpt.responses.parse(**ASK, text_format=Verdict, **options)
    assert isinstance(answer.output_parsed, Verdict)
    assert "".join(entry.token for entry in answer.output[0].content[0].logprobs) == answer.output_text


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_has_the_code_on_which_clients_compact(server, gpt, stream):
    text = "word " * CONTEXT_TOKENS
    with pytest.raises(openai.BadRequestError) as caught:
        gpt.responses.create(model="any", input=text, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    assert gpt.responses.input_tokens.count(input=text).input_tokens == caught.value.body["n_prompt_tokens"]
