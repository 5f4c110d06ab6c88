import random
from functools import cache

import jsonschema
import msgpack
import numpy as np
import pytest

from tests.chat.support import CONTROL_IDS, QUESTION, TOOLS, calls_of, parse, renderer
from tests.families import EDIT, FAMILIES, READ, READ_CALL
from warmslot.chat.turns import Conversation, Tool
from warmslot.errors import InvalidRequestError
from warmslot.kernels.sampler_io import mask_of
from warmslot.structured.matcher import GrammarError, GrammarMatcher, GrammarTokenizer
from warmslot.structured.rules import json_rule
from warmslot.structured.schemas import MAX_OPTIONAL_PROPERTIES
from warmslot.structured.vocabulary import Vocabulary

STRICT = [Tool(READ, is_strict=True), Tool(EDIT, is_strict=True)]
EDIT_CALL = ("edit", {"path": "a", "text": 'x = "<b>"\n', "mode": "append", "spans": [1, 2], "everywhere": True})
NUMBER = json_rule({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}, strict=True)
PIECES = [bytes([byte]) for byte in range(256)] + [text.encode() for text in CONTROL_IDS]
STOP_TOKEN = CONTROL_IDS["<|eot_id|>"]
STOP = mask_of(np.array([STOP_TOKEN]), len(PIECES))


@cache
def grammar_tokenizer():
    return GrammarTokenizer(Vocabulary(msgpack.packb(PIECES), frozenset(CONTROL_IDS.values())))


def grammar_of(family, answer=None, has_budget=False, **options):
    conversation, maker = Conversation([QUESTION], **{"tools": TOOLS} | options), renderer(family.template)
    return maker.grammar(conversation, maker.render(conversation).phase, answer, has_budget)


def allows(grammar, text):
    GrammarMatcher(grammar_tokenizer(), grammar).mask(STOP)  # a grammar that is broken must not pass for a strict one
    try:
        return GrammarMatcher(grammar_tokenizer(), grammar._replace(prefix=text)).is_complete
    except GrammarError:
        return False


def test_only_the_generic_format_needs_a_grammar_for_ordinary_tools(family):
    assert (grammar_of(family) is not None) == (family.tool_parser == "generic")
    assert grammar_of(family, tools=[]) is None


def test_a_required_call(family):
    grammar = grammar_of(family, tool_choice="required")
    assert allows(grammar, family.write(calls=[READ_CALL]))
    assert allows(grammar, family.write(calls=[EDIT_CALL]))
    assert allows(grammar, family.write(calls=[READ_CALL, EDIT_CALL])) == family.parallel
    assert not allows(grammar, family.write("No call."))
    for wrong in [("erase", {"path": "a"}), ("read", {}), ("read", {"path": "a", "lines": 0}), ("read", {"x": "a"})]:
        assert not allows(grammar, family.write(calls=[wrong])), wrong


def test_a_named_call_that_may_not_be_parallel(family):
    grammar = grammar_of(family, tool_choice="required", chosen_tools=frozenset(["read"]), parallel_calls=False)
    assert allows(grammar, family.write(calls=[READ_CALL]))
    assert not allows(grammar, family.write(calls=[EDIT_CALL]))
    assert not allows(grammar, family.write(calls=[READ_CALL, READ_CALL]))


def test_strict_tools_leave_the_text_free(family):
    grammar = grammar_of(family, tools=STRICT)
    assert allows(grammar, family.write("Any <text> at\nall, é."))
    assert allows(grammar, family.write("First this." * family.has_preamble, [EDIT_CALL]))
    assert not allows(grammar, family.write(calls=[("read", {})]))


def test_no_call(family):
    grammar = grammar_of(family, tool_choice="none")
    assert allows(grammar, family.write("Any <text>."))
    assert not allows(grammar, family.write(calls=[READ_CALL]))


def test_an_answers_rule_applies_after_the_reasoning_and_beside_calls(family):
    grammar = grammar_of(family, NUMBER)
    assert allows(grammar, family.write('{"n": 1}', reasoning="Not {JSON} <at> all"))
    assert allows(grammar, family.write(calls=[READ_CALL]))
    assert allows(grammar_of(family, json_rule({}, strict=True)), family.write('{"name": "Ann"}'))
    assert not allows(grammar, family.write("One."))
    assert not allows(grammar_of(family, NUMBER, tools=[]), family.write(calls=[READ_CALL]))


def test_a_call_that_ends_the_reasoning_is_held_to_its_schema():
    family = FAMILIES["qwen3.5"]
    grammar = grammar_of(family, tool_choice="required")
    assert allows(grammar, "Hm.\n" + family.calls([READ_CALL]))
    assert not allows(grammar, "Hm.\n" + family.calls([("read", {})]) + family.write(calls=[READ_CALL]))


def test_a_choice_in_xml_may_hold_a_delete_character():
    family = FAMILIES["qwen3.5"]
    tool = Tool({"name": "press", "parameters": {"properties": {"key": {"enum": ["\x7f"]}}}})
    grammar = grammar_of(family, tools=[tool], tool_choice="required")
    assert allows(grammar, family.write(calls=[("press", {"key": "\x7f"})]))
    assert not allows(grammar, family.write(calls=[("press", {"key": "a"})]))


def test_harmony_cannot_think_again_once_its_budget_is_spent():
    family = FAMILIES["gpt-oss"]
    grammar = grammar_of(family, has_budget=True)
    assert allows(grammar, family.write("Yes."))
    assert not allows(grammar, family.reasoning_tags.format("More.") + family.write("Yes."))


@pytest.mark.parametrize("seed", range(4))
def test_whatever_a_required_call_allows_is_parsed_into_valid_arguments(family, seed):
    chance, matcher = (
        random.Random(seed),
        GrammarMatcher(grammar_tokenizer(), grammar_of(family, tool_choice="required")),
    )
    script, written = grammar_tokenizer().spell(family.reasoning_tags.format("Hm.")), b""
    while not (matcher.is_complete and chance.random() < 0.5):
        bits = np.unpackbits(matcher.mask(STOP).view(np.uint8), bitorder="little")
        if not (allowed := [token for token in np.flatnonzero(bits).tolist() if token != STOP_TOKEN]):
            break
        if not script and len(allowed) > 100 and chance.random() < 0.2:
            script = [] if family.tool_parser != "qwen-xml" else grammar_tokenizer().spell("\n</parameter>\n")
        if script and script[0] not in allowed:
            script = []
        ends = [token for token in allowed if PIECES[token] in (b'"', b"}", b"]", b",")]
        token = script.pop(0) if script else chance.choice(ends if ends and chance.random() < 0.3 else allowed)
        matcher.take(token)
        written += PIECES[token]
    calls = calls_of(parse(family, [written.decode()])[0])
    assert calls, written
    for name, arguments in calls:
        jsonschema.validate(arguments, {"read": READ, "edit": EDIT}[name]["parameters"])


def walks(grammar, text):
    """Unlike `allows`, it makes every mask, as a reply does."""
    matcher = GrammarMatcher(grammar_tokenizer(), grammar)
    for token in grammar_tokenizer().spell(text):
        matcher.mask(STOP)
        matcher.take(token)
    return matcher.is_complete


def requiring(family, *schemas):
    tools = [Tool({"name": f"tool{n}", "parameters": {"properties": schema}}) for n, schema in enumerate(schemas)]
    conversation = Conversation([QUESTION], tools, "required")
    return renderer(family.template).grammar(conversation, "undecided", None, has_budget=False)


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3-coder"])
def test_schemas_as_large_as_the_stated_limits_work(name):
    family, names = FAMILIES[name], [f"option_{n}" for n in range(50_000)]
    optional = {key: {"type": "integer"} for key in names[:MAX_OPTIONAL_PROPERTIES]}
    assert walks(requiring(family, optional), family.calls([("tool0", {names[3]: 1, names[2047]: 2})]))
    assert walks(requiring(family, {"a": {"enum": names}}), family.calls([("tool0", {"a": names[-1]})]))
    with pytest.raises(InvalidRequestError, match="2049 optional properties; the limit is 2048"):
        requiring(family, optional | {"more": {}})


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3-coder", "llama3.1", "mistral", "gpt-oss"])
def test_so_do_a_thousand_tools(name):
    schemas = [EDIT["parameters"]["properties"] | {f"own{n}": {"type": "string"}} for n in range(1000)]
    assert walks(requiring(FAMILIES[name], *schemas), FAMILIES[name].calls([("tool999", {"own999": "a"})]))


def test_a_grammar_beyond_what_llguidance_can_number_is_refused_in_plain_words():
    schemas = [{f"key{n}_{k}": {"type": "null"} for k in range(100)} for n in range(200)]
    with pytest.raises(GrammarError, match="over 65,000 symbols; give fewer tools"):
        GrammarMatcher(grammar_tokenizer(), requiring(FAMILIES["qwen2.5"], *schemas))
