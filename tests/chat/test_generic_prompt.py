"""What a model whose template has no tools is told about calls and their results."""

import re

import pytest

from benchmarks.tool_loops import TASKS, run_loop
from tests.chat.support import QUESTION, calling, parse, render
from tests.families import EDIT_CALL, FAMILIES, READ_CALL
from tests.server import Server
from warmslot.bench.endpoint import Endpoint
from warmslot.chat.turns import Turn

GENERIC = FAMILIES["smollm2"]


def last_user_turn(turns):
    return render(GENERIC, turns).prompt.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]


def test_each_result_names_its_tool_and_one_request_follows_them():
    reply, *results = calling(READ_CALL, EDIT_CALL)
    text = last_user_turn([QUESTION, reply, *reversed(results)])
    shown = re.findall(r"The tool (\w+) returned this result:\n<tool_response>\n(.*)\n</tool_response>", text)
    assert shown == [("edit", "Result-1"), ("read", "Result-0")]
    assert text.count("answer my question") == 1 and "answer my question" in text.rpartition("</tool_response>")[2]


def test_a_result_without_its_call_is_still_explained():
    assert last_user_turn([QUESTION, Turn("tool", "42", call_id="lost")]).startswith("A tool returned this result:")


def test_a_later_call_with_the_same_id_leaves_the_earlier_prompt_as_it_was():
    turns = [QUESTION, *calling(READ_CALL)]
    assert render(GENERIC, [*turns, *calling(EDIT_CALL)]).prompt.startswith(render(GENERIC, turns).prompt)


def test_the_example_is_written_as_the_parser_reads_calls():
    [example] = re.findall(r"<tool_call>.*?</tool_call>", render(GENERIC, [QUESTION]).prompt, re.S)
    parser, _ = parse(GENERIC, [example.replace("get_height", "read")])
    assert [call.name for call in parser.parts.calls] == ["read"]


@pytest.mark.slow
def test_smollm2_calls_once_and_answers_from_the_result():
    with Server("-m", "HuggingFaceTB/SmolLM2-360M-Instruct", "-c", 2048, "-np", 1) as server:
        assert [run_loop(Endpoint(server.url), task) for task in (TASKS[0], TASKS[2])] == ["finished"] * 2
