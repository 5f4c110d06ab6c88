import itertools

import openai
import pytest

from tests.dialects.conftest import CONTEXT_TOKENS
from tests.dialects.test_responses import FUNCTION, prompt_of

pytestmark = pytest.mark.slow

AUTO = {"truncation": "auto", "instructions": "Be brief."}
FILLER = " word" * (CONTEXT_TOKENS // 40)


def chat(questions):
    turns = ([("user", f"Question {n}.{FILLER}"), ("assistant", f"Answer {n}.")] for n in range(questions))
    return [{"role": role, "content": text} for pair in turns for role, text in pair][:-1]


def test_a_conversation_that_fits_is_left_whole(server):
    assert prompt_of(server, AUTO | {"input": chat(3)}) == prompt_of(
        server, AUTO | {"input": chat(3), "truncation": None}
    )


@pytest.mark.parametrize("questions", [45, 400])
def test_the_oldest_turns_go_and_the_instructions_stay(server, gpt, questions):
    history = [{"role": "developer", "content": "Be kind."}, *chat(questions)]
    with pytest.raises(openai.BadRequestError, match="context size"):
        gpt.responses.create(model="any", input=history)
    response = gpt.responses.create(model="any", input=history, max_output_tokens=1, **AUTO)
    prompt = server.json("/prompt")
    assert response.truncation == "auto"
    assert 0.7 * CONTEXT_TOKENS < response.usage.input_tokens < CONTEXT_TOKENS
    dropped = int(response.warnings[0].rpartition(" ")[2])
    assert history[1 + dropped]["role"] == "user"
    kept = [history[0], *history[1 + dropped :]]
    assert prompt == prompt_of(server, {"input": kept, "instructions": "Be brief."})


def test_room_is_left_for_the_reply_and_the_cut_seldom_moves(gpt):
    counts = [gpt.responses.input_tokens.count(input=chat(n), **AUTO).input_tokens for n in range(33, 50)]
    assert max(counts) <= CONTEXT_TOKENS * 7 // 8
    assert 1 <= sum(later <= earlier for earlier, later in itertools.pairwise(counts)) <= 3


def test_a_long_loop_of_calls_keeps_its_question_its_tools_and_whole_calls(server):
    found = {"type": "tool_search_output", "call_id": "s", "tools": [FUNCTION]}
    history = [*chat(2), {"type": "tool_search_call", "call_id": "s", "arguments": {}}, found]
    for n in range(50):
        history += [{"type": "function_call", "call_id": f"{n}{c}", "name": "read", "arguments": "{}"} for c in "ab"]
        history += [{"type": "function_call_output", "call_id": f"{n}{c}", "output": FILLER[:1200]} for c in "ab"]
    prompt = prompt_of(server, AUTO | {"input": history})
    assert "Question 0." not in prompt and "Question 1." in prompt and FUNCTION["description"] in prompt
    assert 20 < prompt.count('{"name": "read", "arguments": {}}') == prompt.count("<tool_response>") < 100


@pytest.mark.parametrize("place", [2, 3, 4])
def test_an_encrypted_reply_among_the_results_does_not_part_them_from_their_calls(server, place):
    ids = [f"call_ws{'0' * 24}{n}" for n in range(2)]
    items = [{"type": "function_call", "call_id": id, "name": "read", "arguments": "{}"} for id in ids]
    items += [{"type": "function_call_output", "call_id": id, "output": FILLER * 21} for id in ids]
    items.insert(place, {"type": "reasoning", "summary": [], "encrypted_content": f"sealed1.x.rs_ws{'0' * 24}2"})
    status, answer = server.call("/v1/responses", AUTO | {"input": [*chat(1), *items], "max_output_tokens": 0})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")


def test_a_loop_of_calls_is_cut_wherever_its_encrypted_replies_stand(server):
    def prompt(order):
        history = chat(1)
        for reply_id in (f"ws{n:024}" for n in range(12)):
            items = {
                "c": {"type": "function_call", "call_id": f"call_{reply_id}0", "name": "read", "arguments": "{}"},
                "r": {"type": "function_call_output", "call_id": f"call_{reply_id}0", "output": FILLER * 9},
                "s": {"type": "reasoning", "summary": [], "encrypted_content": f"sealed1.x.rs_{reply_id}1"},
            }
            history += [items[letter] for letter in order]
        return prompt_of(server, AUTO | {"input": history})

    assert prompt("cr") == prompt("scr") == prompt("csr") == prompt("crs")


def test_a_last_message_that_is_too_long_by_itself_is_an_overflow(gpt):
    with pytest.raises(openai.BadRequestError) as caught:
        gpt.responses.create(model="any", input=[*chat(2), {"role": "user", "content": FILLER * 41}], **AUTO)
    assert caught.value.code == "context_length_exceeded"
