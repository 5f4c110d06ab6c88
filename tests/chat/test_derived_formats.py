"""Markup that is derived from templates: trl's real ones, and small ones for the shapes that those lack."""

import random
from dataclasses import replace
from functools import cache

import jsonschema
import numpy as np
import pytest

from benchmarks.peer_templates import Trial, check_template
from benchmarks.template_replies import CALLS, QUESTION, TOOLS, make_renderer, results, thinking_writer
from tests.families import real
from warmslot.chat import reader
from warmslot.chat.parser import ReplyParser
from warmslot.chat.parts import TextPart
from warmslot.chat.replay import ReplyStore
from warmslot.chat.tool_parsers.json_calls import JsonArguments
from warmslot.chat.turns import Call, Conversation, Tool, Turn, decode_arguments
from warmslot.errors import InvalidRequestError
from warmslot.structured.matcher import GrammarMatcher

LISTED = "{% if tools %}<|tools|>{{ tools | tojson }}<|im_end|>{% endif %}"


def small(calls, listing=LISTED):
    """A template in which `calls` writes the calls `cs` of a message."""
    return (
        f"{listing}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}:{{{{ m.content }}}}"
        f"{{% set cs = m.tool_calls | default([]) | map(attribute='function') | list %}}"
        f"{{% if cs %}}{calls}{{% endif %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
    )


def each(call, separator=""):
    return f"{{% for c in cs %}}{call}{{{{ '{separator}' if not loop.last }}}}{{% endfor %}}"


ARGUMENTS = "{% for k, v in c.arguments.items() %}ARGUMENT{% endfor %}"
CDATA = "{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else v }}"
QUEUED = each("{% set _ = names.append(c.name) %}<do>{{ c | tojson }}</do>")
QUEUED += "{% endif %}{% if m.role == 'tool' and names %} from {{ names.pop(0) }}"
UNESCAPED = '{{ k }}={{ v | tojson if v is not string else Q ~ v ~ Q }}{{ ", " if not loop.last }}'
UNESCAPED = "<go>[" + each("{{ c.name }}(" + ARGUMENTS.replace("ARGUMENT", UNESCAPED) + ")", ", ") + "]</go>"
TEMPLATES = {
    "queued": (small(QUEUED, LISTED + "{% set names = [] %}"), "json"),
    "bare-single-quotes": (small(UNESCAPED.replace("Q", repr("'"))), "python"),
    "bare-double-quotes": (small(UNESCAPED.replace("Q", repr('"'))), "python"),
    "name-as-key": (small("<go>[" + each("{{ {c.name: c.arguments} | tojson }}", ", ") + "]</go>"), "json"),
    "name-last": (small(each('<do>{"args": {{ c.arguments | tojson }}, "tool": "{{ c.name }}"}</do>')), "json"),
    "numbered": (small(each("<|c|>f.{{ c.name }}:{{ loop.index0 }}<|a|>{{ c.arguments | tojson }}<|e|>")), "json"),
    "name-in-tag": (small(each("<use={{ c.name }}>{{ c.arguments | tojson }}</use>")), "json"),
    "plain-words": (small(" calls[" + each("{{ c | tojson }}", ", ") + "]"), "json"),
    "cdata": (
        small(each('<f n="{{ c.name }}">' + ARGUMENTS.replace("ARGUMENT", f'<p n="{{{{ k }}}}">{CDATA}</p>') + "</f>")),
        "tagged",
    ),
    **{name: (real(name), "gemma4") for name in ("gemma4", "gemma4_v6", "gemma4_v10")},
    **{name: (real(name), "tagged") for name in ("glm4moe", "glm5_3", "deepseekv4_1_flash", "muse_glimmer")},
    **{name: (real(name), "qwen-xml") for name in ("qwen3_coder_v2", "nemotron_3_nano")},
    **{name: (real(name), "json") for name in ("inkling", "deepseekv3_v5", "phi4_mini")},
    "olmo3_instruct": (real("olmo3_instruct"), "python"),
    "qwen3_vl": (real("qwen3_vl"), "hermes"),
}
SYNTAXES = ["gemma4", "olmo3_instruct", "glm4moe", "deepseekv4_1_flash", "qwen3_coder_v2", "inkling", "cdata"]


@cache
def trial(name):
    writer = thinking_writer(make_renderer(TEMPLATES[name][0], {}))
    return Trial(TEMPLATES[name][0], writer.variables, writer.tags())


def parsed(name, pieces, tools=TOOLS, is_cut=False, **options):
    conversation = Conversation([QUESTION], tools, **options)
    parser = ReplyParser(trial(name).renderer.tool_parser, conversation, trial(name).phase)
    for piece in pieces:
        parser.feed(piece)
    parser.feed("", last=True, is_cut=is_cut)
    parts = parser.parts
    return parts.reasoning.text, parts.content.text, [(c.name, decode_arguments(c.arguments)) for c in parts.calls]


def written(name, *calls):
    return trial(name).writer.write(Turn("assistant", "", "Hm.", tuple(Call("callid000", *call) for call in calls)))


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_templates_own_reply_parses_streams_is_forced_and_replays(name):
    outcome = check_template(TEMPLATES[name][0])
    assert (outcome.chat_format, outcome.failed) == (TEMPLATES[name][1], [])
    assert "two calls" not in outcome.lacks
    assert not outcome.misses_later or name == "deepseekv3_v5"  # which opens only its first series of calls


def test_those_checks_can_fail():
    altering = small(each("<do>{{ c | tojson | replace('&', 'and') }}</do>"))
    assert check_template(altering).failed == ["parse"]
    moving = small(each("<do>{{ c | tojson }}</do>"), LISTED + "{{ messages | length }}")
    assert "replay" in check_template(moving).failed


@pytest.mark.parametrize(
    ("check", "owner", "name", "damaged"),
    [
        ("parse", TextPart, "meet_markup", lambda part: part.add_verbatim("?")),
        ("stream", reader, "partial_match_start", lambda text, markers: len(text)),
        ("grammar", JsonArguments, "grammar", lambda syntax, lark, tool: lark.rule('%json {"type": "object"}')),
        ("replay", ReplyStore, "put", lambda *_: None),
    ],
)
def test_each_check_notices_a_fault_of_the_server(monkeypatch, check, owner, name, damaged):
    own, reply = trial("inkling"), Turn("assistant", "", "Hm.", CALLS)
    assert own.failures(reply) == []
    monkeypatch.setattr(owner, name, damaged)
    assert check in own.failures(reply)


@pytest.mark.parametrize(
    "calls",
    [
        "{{ raise_exception('no calls') }}",
        "{{ 1 / 0 }}",
        each("{{ c.name }}"),
        each("{{ c.arguments | tojson }}"),
        each("{{ c.name }} " + ARGUMENTS.replace("ARGUMENT", "{{ k }} {{ v }} ")),
        each("<f>{{ c.name }}" + ARGUMENTS.replace("ARGUMENT", "<k>{{ k }}<v>{{ v | string | lower }}</v>") + "</f>"),
        each("{{ c.name }} {{ c.arguments | tojson }}"),
        each("<f>{{ c.arguments | tojson }}<for>{{ c.name }}</f>"),
        each("<f>{{ c.name }}" + ARGUMENTS.replace("ARGUMENT", "<k>{{ k }}<v>{{ v }}</v>")),
    ],
)
def test_calls_that_cannot_be_read_back_get_the_generic_format(calls):
    assert make_renderer(small(calls), {}).tool_parser.name == "generic"


@pytest.mark.parametrize(
    ("listing", "call"),
    [
        (LISTED + "Answer with <|tool_call|> and a list.", '<|tool_call|>[{"name": "wait", "arguments": {}}]'),
        (
            "{{ xml_tools }} Use <tool_call></tool_call>.",
            '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>',
        ),
        ("List of tools: " + LISTED, "<|tool_call_start|>[wait()]<|tool_call_end|>"),
    ],
)
def test_a_template_that_writes_no_calls_gets_those_of_its_family_as_content(listing, call):
    reply = Turn("assistant", calls=(Call("a", "wait", {}),))
    prompt = thinking_writer(make_renderer(small("", listing), {})).prompt(reply, *results(reply))
    assert f"assistant:{call}<|im_end|><|turn|>tool:Result-0" in prompt
    assert check_template(small("", listing)).failed == []


def test_tools_reach_a_template_that_takes_them_in_the_system_message_or_not_at_all():
    assert trial("phi4_mini").writer.prompt().startswith('<|system|><|tool|>[{"name": "edit", ')
    prompt = trial("deepseekv3_v5").writer.prompt()
    assert "It can edit_all." in prompt
    assert 'tool_name<\uff5ctool\u2581sep\uff5c>{"parameter": "value"}' in prompt


def test_a_schema_on_which_the_template_fails_is_simplified():
    listing = "{% for t in tools or [] %}{{ t.function.description + ';' }}"
    listing += "{% for p in t.function.parameters.properties.values() %}{{ p.type + ':' + p.description }}{% endfor %}"
    renderer = make_renderer(small(each("<do>{{ c | tojson }}</do>"), listing + "{% endfor %}"), {})
    tool = Tool({"name": "f", "parameters": {"properties": {"n": {"type": ["integer", "null"]}}}})
    assert renderer.render(Conversation([QUESTION], [tool])).prompt.startswith(';number:{"type": ["integer", "null"]}')


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("gemma4", '<|tool_call>call:wait{ a : "x\\n", b:[1, 2,], c:word}', {"a": "x\n", "b": [1, 2], "c": "word"}),
        ("gemma4", '<|tool_call>call:wait{<|"|>a b<|"|>:<|"|>x<|"|>y\\n<|"|>}<tool_call|>', {"a b": 'x<|"|>y\\n'}),
        (
            "gemma4",
            "<|tool_call>call:wait{a:{},b:[],c:None,d:-1e3}<tool_call|>",
            {"a": {}, "b": [], "c": None, "d": -1e3},
        ),
        ("olmo3_instruct", "<function_calls>wait(a='it's', b=(1, True))", {"a": "it's", "b": [1, True]}),
        ("olmo3_instruct", r"<function_calls>wait(a='\x41\d\ud83d\ude42\U0001f642')", {"a": "A\\d🙂🙂"}),
        ("glm4moe", "<tool_call>wait<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", {"a": 1}),
        ("glm4moe", "<tool_call>wait</tool_call>", {}),
        ("cdata", '<f n="wait"><p n="a"><![CDATA[</p></f>]]></p></f>', {"a": "</p></f>"}),
    ],
)
def test_what_models_also_write(name, text, arguments):
    assert parsed(name, [text]) == parsed(name, text) == ("", "", [("wait", arguments)])


def test_a_template_that_escapes_nothing_writes_strings_as_its_makers_later_one_does():
    reply = Turn("assistant", calls=(Call("a", "edit", {"text": "a', code='\\n\r\n\t\"", "count": 2}),))
    for name in ("lfm2_2_5", "lfm2_2_5_v4"):
        prompt = thinking_writer(make_renderer(real(name), {})).prompt(reply, *results(reply))
        assert "[edit(text='a\\', code=\\'\\\\n\\r\\n\t\"', count=2)]" in prompt


def test_a_type_mark_overrules_the_schema():
    call = ("edit", {"code": 42, "other": "42"})
    assert parsed("deepseekv4_1_flash", written("deepseekv4_1_flash", call))[2] == [call]


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_loses_its_markup_and_a_call_needs_no_arguments(name):
    own = trial(name)
    answer = own.writer.write(Turn("assistant", "If a < b, then {c}.", "Hm."))
    assert parsed(name, own.decoded(answer))[1].strip() == "If a < b, then {c}."
    assert own.allows(answer)
    assert parsed(name, own.decoded(written(name, ("wait", {}))))[1:] == ("", [("wait", {})])
    assert own.allows(written(name, ("wait", {})), tool_choice="required")


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_damaged_or_cut_reply_does_not_depend_on_its_pieces(name):
    chance, whole = random.Random(0), written(name, ("edit", {"code": "a'\\"}), ("edit_all", CALLS[1].arguments))
    for _ in range(60):
        at, source = chance.randrange(len(whole)), chance.randrange(len(whole))
        text = whole[:at] + whole[source : source + chance.randrange(20)] + whole[at + chance.randrange(20) :]
        text, is_cut = text[: chance.randrange(2 * len(text))], chance.random() < 0.5
        assert parsed(name, [text], is_cut=is_cut) == parsed(name, text, is_cut=is_cut), text
    for end in range(len(whole)):
        assert not parsed(name, [whole[:end]], is_cut=True, tool_choice="required")[1].strip(), whole[:end]


NODE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2}}}
HARD_SCHEMA = {
    "$defs": {"node": NODE},
    "properties": {
        "a": {"type": "string", "minLength": 2, "maxLength": 4},
        "b": {"type": "string", "pattern": r"^[a-c]\d{2}$"},
        "c": {"enum": ["x", "xy", 3, None]},
        "d": {"type": "array", "items": {"type": ["boolean", "null"]}, "minItems": 1, "maxItems": 2},
        "e": {"$ref": "#/$defs/node"},
        "f": {"anyOf": [{"type": "integer", "minimum": 5, "maximum": 20}, {"type": "null"}]},
        "g": {"type": "array", "prefixItems": [{"const": {"k": [1, "v"]}}, {"enum": ["", "z"]}], "items": False},
    },
    "required": ["a", "d"],
}


@pytest.mark.parametrize("name", [name for name in SYNTAXES if name != "cdata"])
def test_whatever_the_grammar_allows_fits_the_schema(name):
    own, chance, tools = trial(name), random.Random(0), [Tool({"name": "f", "parameters": HARD_SCHEMA}, is_strict=True)]
    conversation = Conversation([QUESTION], tools, "required", parallel_calls=False)
    grammar, tags, keys = (
        own.renderer.grammar(conversation, own.phase, None, False),
        own.renderer.tool_parser.reasoning_tags,
        set(),
    )
    reasoning = tags.opened * (own.phase == "undecided") + "Hm." + tags.closed if tags else ""
    for _ in range(25):
        matcher, text = GrammarMatcher(own.tokenizer, grammar._replace(prefix=reasoning)), reasoning.encode()
        while not matcher.is_complete:
            bits = np.unpackbits(matcher.mask(own.stop_mask).view(np.uint8), bitorder="little")
            matcher.take(token := chance.choice(np.flatnonzero(bits).tolist()))
            text += own.pieces[token]
        ((_, arguments),) = parsed(name, [text.decode()], tools)[2]
        jsonschema.validate(arguments, {"type": "object"} | HARD_SCHEMA)
        keys |= arguments.keys()
    assert keys == HARD_SCHEMA["properties"].keys()


@pytest.mark.parametrize(
    ("name", "schema", "value"),
    [
        ("gemma4", {"type": "object", "additionalProperties": {"type": "string"}}, {"Which (of 2), then?": "a"}),
        ("gemma4", {"type": "string", "pattern": r"^[\w-.]+$"}, "a.b"),
        ("qwen3_coder_v2", {"type": "string", "pattern": r"^[\w-.]+$"}, "a.b"),
        ("qwen3_coder_v2", {"type": ["string", "null"], "pattern": r"^\d+$"}, None),
    ],
)
def test_the_grammar_allows_a_value_that_fits_the_schema(name, schema, value):
    own, tools = trial(name), [Tool({"name": "edit", "parameters": {"properties": {"a": schema}}}, is_strict=True)]
    grammar = own.renderer.grammar(Conversation([QUESTION], tools, "required"), own.phase, None, False)
    text = written(name, ("edit", {"a": value}))
    assert GrammarMatcher(own.tokenizer, grammar._replace(prefix=text)).mask(own.stop_mask).any()
    assert parsed(name, [text], tools)[2] == [("edit", {"a": value})]


def test_a_strict_schema_that_gemmas_syntax_cannot_enforce_is_refused():
    tool = Tool({"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}})
    grammar = trial("gemma4").renderer.grammar
    assert grammar(Conversation([QUESTION], [tool], "required"), "answering", None, False)
    with pytest.raises(InvalidRequestError, match="uniqueItems"):
        grammar(Conversation([QUESTION], [replace(tool, is_strict=True)]), "answering", None, False)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_gemma_keeps_content_before_its_calls_and_every_result_with_its_name(name):
    writer, first = trial(name).writer, Turn("assistant", "Let me look.", calls=CALLS)
    prompt = writer.prompt(first, *results(first))
    assert "<|turn>model\nLet me look.<|tool_call>call:edit{" in prompt
    assert "<turn|>" not in prompt.partition("Let me look.")[2]
    second = Turn("assistant", calls=CALLS, generated="Second")
    later = writer.prompt(first, *results(first), second, *results(second))
    assert later.partition("Second")[0] == prompt.removesuffix("<|channel>thought\n")
    assert (later.count("response:edit{"), later.count("response:edit_all{")) == (2, 2)


def test_a_reply_without_an_opening_of_its_own_never_replaces_the_turn_before_it():
    prompt = trial("gemma4").writer.prompt(Turn("assistant", "First"), Turn("assistant", "Second", generated="Second"))
    assert "First" in prompt and "Second" in prompt


def test_a_stored_reply_in_the_generic_format_is_rendered_in_the_models_own():
    stored = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
    reply = Turn("assistant", calls=(Call("a", "wait", {}),), generated=stored)
    assert "<tool_call>wait\n</tool_call>" in trial("glm4moe").writer.prompt(reply, *results(reply))
    assert "{}}\n</tool_call>" in trial("qwen3_vl").writer.prompt(reply, *results(reply))
