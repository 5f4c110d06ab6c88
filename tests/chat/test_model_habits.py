"""What the models of some families write, and how they are told to reason, although no probe of a template shows it."""

import pytest

from tests.chat.support import QUESTION, TOOLS, calls_of, renderer
from tests.families import real
from warmslot.chat.parser import ReplyParser
from warmslot.chat.turns import Conversation


def granite(instruction):
    """Like Granite 3's templates, it writes no calls, and asks for reasoning in its system message."""
    return (
        "{% if tools %}Call with <|tool_call|>: {{ tools | tojson }}{% elif thinking %}" + instruction + "{% endif %}"
        "{% for m in messages %}<|role|>{{ m.role }}<|text|>{{ m.content }}<|end_of_text|>{% endfor %}"
        "{% if add_generation_prompt %}<|role|>assistant<|text|>{% endif %}"
    )


GRANITE_3_2 = granite("Think after 'Here is my thought process:', and answer after 'Here is my response:'.")
GRANITE_3_3 = granite("Think in <think></think>, and answer in <response></response>.")
GEMMA, PHI = real("gemma4"), real("phi4_mini")
READ, READ_OBJECT = ("read", {"path": "a"}), '{"name": "read", "arguments": {"path": "a"}}'
GEMMA_READ = '<|tool_call>call:read{path:<|"|>a<|"|>}<tool_call|>'


def prompt(source, **variables):
    return renderer(source).render(Conversation([QUESTION], variables=variables)).prompt


def parsed(source, text, phase="undecided", tools=TOOLS, is_cut=False):
    """Returns the reasoning, the content and the calls, which must not depend on the pieces."""
    outcomes = []
    for pieces in ([text], text):
        parser = ReplyParser(renderer(source).tool_parser, Conversation([QUESTION], tools), phase)
        for piece in pieces:
            parser.feed(piece)
        parser.feed("", last=True, is_cut=is_cut)
        outcomes.append((parser.parts.reasoning.text, parser.parts.content.text, calls_of(parser)))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


@pytest.mark.parametrize("phase", ["undecided", "answering"])
@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"<|channel>thought\nHm.{GEMMA_READ}", ("Hm.", "", [READ])),
        (f"Wait.<|channel>thought\nHm.\n<channel|>{GEMMA_READ}", ("Hm.", "Wait.", [READ])),
        ("<|channel>thought\n<channel|>Yes.<|channel>thought\n<channel|>", ("", "Yes.", [])),
        ("<|channel>thought\nA<channel|><|channel>thought\nB<channel|>Yes.", ("A\nB", "Yes.", [])),
        ("<|channel><|channel>thought\nHm.<channel|>Yes.<channel|>", ("Hm.", "Yes.", [])),
    ],
)
def test_gemmas_reasoning_never_reaches_the_content_or_hides_a_call(text, parts, phase):
    assert parsed(GEMMA, text, phase) == parts
    assert parts[2] or parsed(GEMMA, text, phase, tools=[]) == parts


def test_gemmas_reply_may_be_cut_in_a_later_opening():
    assert parsed(GEMMA, "Yes.<|channel>tho", is_cut=True) == ("", "Yes.", [])


def test_gemma_reasons_unless_it_is_told_not_to_and_other_templates_decide_themselves():
    assert "<|think|>" in prompt(GEMMA)
    assert "<|think|>" not in prompt(GEMMA, enable_thinking=False)
    assert prompt(qwen := real("qwen3_5_nothink")) == prompt(qwen, enable_thinking=False)


def test_enable_thinking_sets_granites_own_variable():
    assert "Think in" in prompt(GRANITE_3_3, enable_thinking=True)
    for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True, "thinking": False}):
        assert "Think in" not in prompt(GRANITE_3_3, **variables)


@pytest.mark.parametrize(
    ("source", "text", "parts"),
    [
        (GRANITE_3_3, "<think>Hm.</think>\n<response>Yes.</response>", ("Hm.", "Yes.")),
        (GRANITE_3_3, "<think>Hm.</think>Close it with </response>.", ("Hm.", "Close it with </response>.")),
        (GRANITE_3_3, "<response>XML</response>", ("", "<response>XML</response>")),
        (GRANITE_3_2, "Here is my thought process:\nHm.\n\nHere is my response:\nYes.", ("Hm.", "Yes.")),
        (GRANITE_3_2, "Here is my list.", ("", "Here is my list.")),
    ],
    ids=["tags", "no-opening", "no-reasoning", "words", "other-words"],
)
def test_granites_answer_loses_only_the_markup_that_comes_with_reasoning(source, text, parts):
    assert parsed(source, text, tools=[]) == (*parts, [])


@pytest.mark.parametrize("source", [GRANITE_3_3, PHI], ids=["granite", "phi"])
def test_a_list_of_calls_may_have_another_marker_or_none(source):
    for marker in ("<|tool_call|>", "<tool_call>", "", "\n"):
        assert parsed(source, f"{marker}[{READ_OBJECT}, {READ_OBJECT}]") == ("", "", [READ, READ])
    assert parsed(source, f"<|tool_call|>{READ_OBJECT}") == ("", "", [READ])
    answers = ['[{"name": "read", "description": "Reads."}]', '[{"name": "Ann", "arguments": {}}]', "[1] Yes."]
    for answer in [*answers, f"For example: [{READ_OBJECT}]"]:
        assert parsed(source, answer) == ("", answer, [])
