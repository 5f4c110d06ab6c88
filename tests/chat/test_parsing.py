import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat.support import calls_of, parse
from tests.families import CONTROL_TOKENS, EDIT_CALL, FAMILIES, READ_CALL, TEXT_TOKENS
from warmslot.chat.turns import Tool

QWEN3, CODER, LLAMA, HARMONY = (FAMILIES[name] for name in ("qwen3", "qwen3-coder", "llama3.1", "gpt-oss"))
SEEDED = settings(derandomize=True, deadline=None, database=None)


def test_a_reply_is_split_into_its_parts_character_by_character(family):
    calls = [READ_CALL, EDIT_CALL] if family.tool_parser != "harmony" else [EDIT_CALL]
    content = "I will  look.\nNow." if family.has_preamble else ""
    text = family.write(content, calls, "First <this>,\n\nthen that.")
    parser, deltas = parse(family, text)
    assert parser.parts.reasoning.text == ("First <this>,\n\nthen that." if family.reasoning_tags else "")
    assert (parser.parts.content.text, calls_of(parser), parser.generated) == (content, calls, text)
    assert [kind for kind, _ in deltas][-3:] == ["call", "arguments", "call_end"]


def test_arguments_stream_before_the_call_ends(family):
    text = family.write(calls=[EDIT_CALL])
    parser, deltas = parse(family, [text[: text.index("say(")]], is_cut=True)
    assert "if a < b:" in parser.parts.calls[0].arguments
    assert isinstance(calls_of(parser)[0][1], str), "what was cut short must not pass for whole"
    assert deltas[-1][0] == "arguments"


def test_an_answer_keeps_its_text(family):
    parser, _ = parse(family, family.write('a < b, [x] and {"name": "Ann"} <tool '))
    assert (parser.parts.content.text, parser.parts.calls) == ('a < b, [x] and {"name": "Ann"} <tool ', [])


def test_without_tools_a_call_is_text():
    text = QWEN3.calls([READ_CALL])
    assert parse(QWEN3, text, tools=[])[1] == [("content", text)]


def test_a_second_call_halts_a_reply_that_may_make_one(family):
    parser, _ = parse(family, family.write(calls=[READ_CALL, EDIT_CALL]), parallel_calls=False)
    if family.tool_parser != "harmony":  # whose first call ends the reply anyway
        assert parser.is_halted
        assert (calls_of(parser), parser.generated) == ([READ_CALL], family.write(calls=[READ_CALL]))


def test_a_call_inside_reasoning_is_reasoning():
    reasoning = "I could write " + QWEN3.calls([READ_CALL])
    assert parse(QWEN3, QWEN3.write("No.", reasoning=reasoning))[1] == [("reasoning", reasoning), ("content", "No.")]


@pytest.mark.parametrize(("name", "reasoning"), [("qwen3.5", "Hm.\n\n"), ("mistral", "[THINK]Hm.")])
def test_in_some_syntaxes_a_call_ends_reasoning_that_was_not_closed(name, reasoning):
    parser, _ = parse(FAMILIES[name], reasoning + FAMILIES[name].calls([READ_CALL]))
    assert (parser.parts.reasoning.text, parser.parts.content.text, calls_of(parser)) == ("Hm.", "", [READ_CALL])


def test_reasoning_that_the_prompt_opened_is_shown_with_both_tags():
    parser, _ = parse(FAMILIES["qwen3.5"], "Hm.\n</think>\n\nYes.", reasoning_format="none")
    assert parser.parts.content.text == "<think>\nHm.\n</think>\n\nYes."


@pytest.mark.parametrize("text", ["<|channel|>analysis<|message|>hm<|end|>It is 4.", "<|channel|>final It is 4."])
def test_harmony_keeps_an_answer_that_lacks_its_header(text):
    assert parse(HARMONY, text)[0].parts.content.text == "It is 4."


@pytest.mark.parametrize("length", [-2, 8])
def test_markup_that_is_cut_after_a_call_is_no_content(length):
    call = QWEN3.calls([READ_CALL])
    parser, _ = parse(QWEN3, f"{call}\n{call}"[: len(call) + length], is_cut=True)
    assert (parser.parts.content.text, calls_of(parser)) == ("", [READ_CALL])


@pytest.mark.parametrize(
    ("reasoning_format", "reasoning", "content"),
    [("deepseek", "Hm.", "Yes."), ("none", "", "<think>\nHm.\n</think>\n\nYes."), ("deepseek-legacy", "Hm.", None)],
)
def test_reasoning_formats(reasoning_format, reasoning, content):
    parser, _ = parse(QWEN3, QWEN3.write("Yes.", [READ_CALL], "Hm."), reasoning_format=reasoning_format)
    assert parser.parts.reasoning.text == reasoning
    assert parser.parts.content.text == (content or "<think>\nHm.\n</think>\n\nYes.")
    assert calls_of(parser) == [READ_CALL]


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        (QWEN3, '<tool_call>{"arguments": {"path": "a"}, "name": "read"}</tool_call>', {"path": "a"}),
        (QWEN3, '<tool_call>{"name": "read", "arguments": "{\\"path\\": \\"a\\"}"}</tool_call>', {"path": "a"}),
        (QWEN3, '<tool_call>{"name": "read"}</tool_call>', {}),
        (QWEN3, '<tool_call>{"name": "read", "arguments": {"path": "a\nb"}\n</tool_call>', {"path": "a\nb"}),
        (QWEN3, '<tool_call>{"name": "read", "arguments": {"path": "</tool_call>"}}}', {"path": "</tool_call>"}),
        (QWEN3, '<tool_call>{"name": "read", "arguments": {"path": ["a"}\n</tool_call>', '{"path": ["a"}\n'),
        (CODER, "<function=read>\n<parameter=path>a</parameter></function>\n</tool_call>", {"path": "a"}),
        (QWEN3, r'<tool_call>{"name": "read", "arguments": {"path": "\d+\n"}}</tool_call>', {"path": "\\d+\n"}),
        (
            CODER,
            "<function=read>\n<parameter=path>\na\n<parameter=lines>\n3\n</function>\n</tool_call>",
            {"path": "a", "lines": 3},
        ),
        (CODER, "<tool_call>\n<function=read>\n</function>\n</tool_call>", {}),
        (CODER, "<function=read>\n<parameter=path>\n\n</parameter>\n", {"path": ""}),
        (CODER, "<function=read><parameter=lines>\nmany\n</parameter></function>", {"lines": "many"}),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "read", "parameters": {"path": "a"}}', {"path": "a"}),
        (HARMONY, ' to=functions.read<|channel|>commentary json<|message|>{"path": "a"}', {"path": "a"}),
        (HARMONY, "<|channel|>analysis to=functions.read<|constrain|>json<|message|>", {}),
    ],
)
def test_what_models_also_write(family, text, arguments):
    parser, _ = parse(family, text)
    assert (calls_of(parser), parser.parts.content.text) == ([("read", arguments)], "")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (QWEN3, "Write <tool_call> and </tool_call> around it."),
        (QWEN3, '<tool_call>{"name": 5}</tool_call>'),
        (CODER, "<tool_call>\nnothing\n</tool_call> <function=\n"),
        (CODER, "It writes `<function=name>` and more."),
        (LLAMA, '{"name": "Ann", "parameters": {"age": 3}}'),
        (LLAMA, ' {"path": "a"'),
    ],
)
def test_what_only_looks_like_a_call_is_content(family, text):
    assert parse(family, text)[1] == [("content", text)]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/name"}, '{"a": 1}', '{"a": 1}'),
        ({"$ref": "#/$defs/a~1b%20c"}, "12", "12"),
        ({"$ref": "urn:tool#/$defs/name"}, "12", "12"),
        ({"$ref": "urn:other#/$defs/name"}, "12", 12),
        ({"$ref": "#/properties/x"}, '{"a": 1}', {"a": 1}),
        (True, '"quoted"', '"quoted"'),
    ],
)
def test_an_xml_value_gets_its_type_from_the_schema(schema, written, value):
    definitions = {key: {"type": "string"} for key in ("name", "a/b c")}
    parameters = {"$id": "urn:tool", "properties": {"x": schema}, "$defs": definitions}
    text = f"<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>"
    parser, _ = parse(CODER, text, tools=[Tool({"name": "f", "parameters": parameters})])
    assert calls_of(parser) == [("f", {"x": value})]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


@settings(SEEDED, max_examples=150)
@given(st.sampled_from(list(FAMILIES.values())), st.text(max_size=30), st.lists(JSON, max_size=3))
def test_any_arguments_come_back(family, text, spans):
    call = ("edit", {"text": text, "spans": spans})
    assert calls_of(parse(family, family.write(calls=[call]))[0]) == [call]


FRAGMENTS = [*CONTROL_TOKENS, *TEXT_TOKENS, "<function=read>", "<parameter=path>", "</parameter>", "</function>"]
FRAGMENTS += ['{"name": "read"', ', "arguments": ', "read", "analysis", " to=functions.read", *'{}[]",:\\<\n a1']


@settings(SEEDED, max_examples=1500)
@given(st.sampled_from(list(FAMILIES.values())), st.data())
def test_the_parts_of_any_text_do_not_depend_on_its_pieces(family, data):
    text = family.write("Hi.", [READ_CALL, EDIT_CALL])
    for fragment in data.draw(st.lists(st.sampled_from(FRAGMENTS), max_size=5)):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + fragment + text[at + data.draw(st.integers(0, 30)) :]
    text, is_cut = text[: data.draw(st.integers(0, 2 * len(text)))], data.draw(st.booleans())
    parser, deltas = parse(family, [text], is_cut=is_cut)
    assert parse(family, text, is_cut=is_cut)[1] == deltas
    assert parser.generated == text


@pytest.mark.parametrize("tool_choice", ["required", "auto"])
@pytest.mark.parametrize("by_character", [False, True])
def test_wherever_a_reply_is_cut_no_markup_becomes_text(family, tool_choice, by_character):
    content = "On it." if tool_choice == "auto" and family.has_preamble else ""
    text = family.write(content, [READ_CALL, READ_CALL][: 1 + family.parallel], "Hm.")
    whole = parse(family, [text])[0].parts.calls[0].arguments
    for end in range(len(text)):
        parser, _ = parse(family, text[:end] if by_character else [text[:end]], is_cut=True, tool_choice=tool_choice)
        doubtful = "<[{" if tool_choice == "auto" else ""  # one character alone may as well be text
        assert content.startswith(parser.parts.content.text.strip().rstrip(doubtful).strip()), text[:end]
        assert "Hm.".startswith(parser.parts.reasoning.text.rstrip(doubtful).strip()), text[:end]
        assert all(whole.startswith(call.arguments.rstrip("\\n")) for call in parser.parts.calls), text[:end]


@pytest.mark.parametrize(
    ("family", "text"),
    [(QWEN3, "If a <"), (QWEN3, "Write <tool_call> and"), (LLAMA, '{"name": "An'), (LLAMA, '{"path": "a')],
)
def test_text_that_is_cut_is_still_content(family, text):
    assert parse(family, text, is_cut=True)[1] == [("content", text)]
