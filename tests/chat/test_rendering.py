from dataclasses import replace
from datetime import date

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.chat.support import QUESTION, TOOLS, calling, parse, render, renderer
from tests.families import EDIT, EDIT_CALL, FAMILIES, READ, READ_CALL, TEMPLATES, Family, real
from warmslot.chat.turns import Call, Conversation, Tool, Turn
from warmslot.errors import InvalidRequestError, StartupError

NATIVE = {name: family for name, family in FAMILIES.items() if family.tool_parser != "generic"}


def test_the_format_is_found_in_the_template(family):
    assert renderer(family.template).tool_parser.name == family.tool_parser


@pytest.mark.parametrize("name", ["gemma3", "phi4", "llama3", "mistral_v2"])
def test_a_template_without_calls_gets_the_generic_format(name):
    assert renderer(real(name)).tool_parser.name == "generic"


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize("family", NATIVE.values(), ids=NATIVE)
def test_rendering_equals_transformers(family, variables):
    calls = [READ_CALL, EDIT_CALL][: 1 + family.parallel]
    turns = [Turn("system", "Be brief."), Turn("user", "Hi <b>"), Turn("assistant", "Hello."), QUESTION]
    turns += calling(*calls, reasoning="Both files.")
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi <b>"},
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "Fix it."},
        {
            "role": "assistant",
            "content": "",
            "thinking" if family.tool_parser == "harmony" else "reasoning_content": "Both files.",
            "tool_calls": [{"id": f"callid{n:03}", "type": "function", "function": f} for n, f in enumerate(functions)],
        },
        *({"role": "tool", "content": f"Result-{n}", "tool_call_id": f"callid{n:03}"} for n in range(len(calls))),
    ]
    tools = [{"type": "function", "function": function} for function in (READ, EDIT)]
    special = {"bos_token": "<s>", "eos_token": "</s>", "date_string": date.today().strftime("%d %b %Y")}
    (expected,), _ = render_jinja_template(
        [messages], tools, chat_template=family.template, add_generation_prompt=True, **special, **variables
    )
    assert render(family, turns, variables=variables).prompt == expected


AGENT_HISTORY = [
    Turn("developer", "Word-0"),
    Turn("developer", "Word-1"),
    Turn("assistant", "Word-2"),
    Turn("user", "Word-3"),
    Turn("user", "Word-4"),
    Turn("system", "Word-5"),
    Turn("assistant", calls=(Call("toolu_a_long_id", "read", {"path": "Word-6"}), Call("", "gone", '{"Word-7'))),
    Turn("tool", "Word-8", call_id=""),
    Turn("tool", "Word-9", call_id="toolu_a_long_id"),
    Turn("user", "Word-10"),
    Turn("assistant"),
    Turn("user", "Word-11"),
    Turn("assistant", "Word-12"),
    Turn("assistant", "Word-13"),
    Turn("tool", "Word-14", call_id="of_no_call"),
    Turn("developer", "Word-15"),
    Turn("assistant", calls=(Call("unanswered", "read", {"path": "Word-16"}),)),
    Turn("user", "Word-17"),
]


def test_every_word_of_an_agents_untidy_history_reaches_the_model(family):
    prompt = render(family, AGENT_HISTORY).prompt
    assert [n for n in range(18) if f"Word-{n}" not in prompt] == []
    assert "Replaces text in a file." in prompt


def test_so_it_does_with_the_templates_of_other_families():
    names = [
        "gemma",
        "gemma3",
        "phi3",
        "phi4",
        "mistral",
        "llama3",
        "glm4moe",
        "deepseekv3",
        "nemotron_3_nano",
        "cohere",
    ]
    for name in names:
        prompt = render(Family(real(name), "", None), AGENT_HISTORY).prompt
        assert [n for n in range(18) if f"Word-{n}" not in prompt] == [], name


def test_a_template_that_shows_only_some_arguments_keeps_parallel_calls_and_their_ids():
    source = """{% for m in messages %}<{{ m.role }}>{{ m.tool_call_id }}{{ m.content }}
        {%- for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments.path }}]{% endfor %}
        {%- endfor %}"""
    calls = Call("a_long_first_id", "read", {"path": "a"}), Call("a_long_second_id", "edit", {"path": "b"})
    results = [Turn("tool", "!", call_id=call.id) for call in calls]
    prompt = render(Family(source, "", None), [QUESTION, Turn("assistant", calls=calls), *results], tools=[]).prompt
    assert prompt.endswith("<assistant>[read a][edit b]<tool>a_long_first_id!<tool>a_long_second_id!")


def test_a_prompt_begins_with_the_last_one_and_its_reply_as_generated(family):
    turns = [Turn("system", "Be brief."), QUESTION]
    for step, calls in enumerate([[READ_CALL], [READ_CALL, EDIT_CALL][: 1 + family.parallel], [], [EDIT_CALL], []]):
        before = render(family, turns, variables={"enable_thinking": step != 3})
        content = "On it." if family.has_preamble or not calls else ""
        text = family.write(content, calls)
        reply, *results = calling(*calls, content=content)
        turns += [replace(reply, generated=before.reply_prefix + text), *results]
        turns += [Turn("system", "A reminder."), Turn("user", "Go on.")] if step % 2 == 0 else []
        after = render(family, turns, variables={"enable_thinking": step != 3}).prompt
        assert after.startswith(before.prompt + text), step


@pytest.mark.parametrize("family", NATIVE.values(), ids=NATIVE)
def test_a_frozen_turn_is_the_templates_own_and_stays_so(family):
    reply, *results = calling(*[READ_CALL, EDIT_CALL][: 1 + family.parallel], reasoning="Both files.")
    turns = [QUESTION, renderer(family.template).freeze_turn(reply, {}), *results]
    before = render(family, turns, opens_reply=False).prompt
    assert before == render(family, [QUESTION, reply, *results], opens_reply=False).prompt
    assert turns[1].generated
    assert render(family, [*turns, Turn("assistant", "Done."), Turn("user", "More.")]).prompt.startswith(before)


def test_replaying_loses_no_turn_with_any_template():
    turns = [Turn("user", "Word-0")]
    for n in (1, 3):
        turns += [Turn("assistant", "Plain", generated=f"Word-{n}"), Turn("user", f"Word-{n + 1}")]
    for path in sorted(TEMPLATES.glob("*.jinja"))[::5]:
        try:
            family = Family(path.read_text(), "", None)
            plain = render(family, [replace(turn, generated=None) for turn in turns]).prompt
        except (StartupError, InvalidRequestError):
            continue
        if "Word-0" in plain:  # if not, it wants content as parts
            for thinks in (False, True):
                prompt = render(family, turns, variables={"enable_thinking": thinks}).prompt
                assert all(prompt.count(f"Word-{n}") == 1 for n in range(5)), path.name


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.reasoning_tags])
def test_a_continued_turn_resumes_what_the_model_wrote(name):
    family = FAMILIES[name]
    opening = render(family, [QUESTION]).prompt
    whole = family.write("It is fi", reasoning="Let me see.")
    in_content = render(family, [QUESTION, Turn("assistant", "It is fi", "Let me see.")], continues="content")
    in_reasoning = render(family, [QUESTION, Turn("assistant", "", "Let me ")], continues="reasoning")
    assert (in_content.prompt, in_content.phase) == (opening + whole, "answering")
    assert (in_reasoning.prompt, in_reasoning.phase) == (opening + whole.partition("see.")[0], "thinking")
    assert render(family, [QUESTION, Turn("assistant", "It is")], continues="content").phase == "answering"


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_a_prefill_whose_reasoning_stayed_in_the_content_resumes_too(name):
    family = FAMILIES[name]
    whole = family.write("It is fi")
    parser, _ = parse(family, [whole], is_cut=True, reasoning_format="none")
    continued = render(family, [QUESTION, Turn("assistant", parser.parts.content.text)], continues="content")
    assert (continued.prompt, continued.phase) == (render(family, [QUESTION]).prompt + whole, "answering")


def test_an_effort_that_the_template_refuses_becomes_the_nearest():
    assert [renderer(real("qwen3_8")).nearest_effort(level) for level in ("minimal", "high", "max")] == [
        "low",
        "xhigh",
        "xhigh",
    ]
    assert renderer(real("gptoss")).nearest_effort("high") == "high"


def test_harmony_takes_the_schemas_that_its_template_trips_over():
    level = {"type": "integer", "enum": [1, 2], "default": 1}
    tool = Tool({"name": "bare", "parameters": {"type": "object", "properties": {"level": level}}})
    assert "type bare" in render(FAMILIES["gpt-oss"], [QUESTION], tools=[tool]).prompt


def test_a_template_that_needs_a_list_of_tools_gets_an_empty_one():
    source = "{{ tools | length }}{% for m in messages %}{{ m.content }}{% endfor %}"
    assert renderer(source).render(Conversation([QUESTION])).prompt == "0Fix it."


def test_an_unlisted_tool_leaves_the_prompt_as_it_was(family):
    late = Tool({"name": "late"}, is_listed=False)
    assert render(family, [QUESTION], tools=[*TOOLS, late]) == render(family, [QUESTION])
