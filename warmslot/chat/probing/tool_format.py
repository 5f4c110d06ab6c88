"""Chooses a template's tool parser: the first that reads back what the template writes, or else the generic one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import get_args

from warmslot.chat.parser import ReplyParser
from warmslot.chat.probing.call_markup import find_bare_quote, find_call_markup
from warmslot.chat.probing.prober import (
    CONTENT,
    DESCRIPTION,
    FOLLOW_UP,
    NAMES,
    QUESTION,
    RESULT,
    TOOLS,
    TYPED_ARGUMENTS,
    Prober,
    calling,
)
from warmslot.chat.probing.reply_markup import find_frame, find_reply_openings, with_reasoning_key
from warmslot.chat.tool_parsers.base import ToolParser
from warmslot.chat.tool_parsers.derived import DerivedParser
from warmslot.chat.tool_parsers.generic import GenericParser
from warmslot.chat.tool_parsers.harmony import HarmonyParser
from warmslot.chat.tool_parsers.known_formats import UNWRITTEN_FORMATS
from warmslot.chat.tool_parsers.markup import ReplyMarkup
from warmslot.chat.tool_parsers.message_form import ToolPlace
from warmslot.chat.turns import Call, Conversation, Turn, decode_arguments
from warmslot.chat.verbatim import own_rendering


def find_tool_parser(prober: Prober) -> ToolParser:
    if not prober.after_question(Turn("assistant", CONTENT), FOLLOW_UP):
        prober = prober._replace(form=replace(prober.form, needs_reasoning=True))
    for tool_parser in _candidates(_with_tools(prober)):
        if _reads_own_calls(prober._replace(form=tool_parser.form, tools=TOOLS), tool_parser):
            return _with_example(prober, tool_parser)
    prober = with_reasoning_key(prober)
    found = find_frame(prober).markup
    return GenericParser(prober.form, ReplyMarkup(found.reasoning, found.no_reasoning))


def _with_tools(prober: Prober) -> Prober:
    """Returns a prober that gives the template tools, in the first place that it does not ignore."""
    for place in get_args(ToolPlace):
        prober = prober._replace(form=replace(prober.form, tool_place=place), tools=TOOLS)
        if not (prompt := prober.render([QUESTION])) or DESCRIPTION in prompt:
            break
    return prober


def _candidates(prober: Prober) -> Iterator[ToolParser]:
    source, form = prober.template.source, prober.form
    if "<|channel|>" in source:
        yield HarmonyParser(parallel_calls=prober._replace(form=HarmonyParser.form).writes_two_calls())
    forms = [
        replace(form, arguments_as_text=text, null_content=null) for null in (False, True) for text in (False, True)
    ]
    if form.tool_place != "system_text":
        forms += [replace(form, write_calls=known.write) for known in UNWRITTEN_FORMATS if known.sign in source]
    for form in forms:
        shaped = prober._replace(form=form)
        texts = [shaped.after_question(*calling(content=text)).partition(RESULT)[0] for text in ("", CONTENT)]
        if all(NAMES[0] in text and "None" not in text for text in texts):  # that word would be the null content
            shaped = with_reasoning_key(shaped)
            if found := find_call_markup(shaped, find_frame(shaped)):
                markup, calls = found
                yield DerivedParser(replace(shaped.form, bare_quote=find_bare_quote(shaped, calls)), markup, calls)


def _reads_own_calls(prober: Prober, tool_parser: ToolParser) -> bool:
    """Returns whether tools and results reach the prompt, and the parser reads calls with values of each kind."""
    reply, *results = calling(1 + prober.writes_two_calls(), TYPED_ARGUMENTS)
    prompt, text = prober.render([QUESTION, reply, *results]), _written(prober, tool_parser, reply)
    if text is None or DESCRIPTION not in prompt or RESULT not in prompt:
        return False
    parser = ReplyParser(tool_parser, Conversation([], TOOLS), "undecided")
    parser.feed(text, last=True)
    found = [(call.name, decode_arguments(call.arguments)) for call in parser.parts.calls]
    return found == [(call.name, call.arguments) for call in reply.calls] and not parser.parts.content.text.strip()


def _with_example(prober: Prober, tool_parser: ToolParser) -> ToolParser:
    """Gives a form that describes the tools itself a call to show, as the template writes it."""
    if tool_parser.form.tool_place == "system_text":
        reply = Turn("assistant", calls=(Call("a1b2c3d4e", "tool_name", {"parameter": "value"}),))
        text = _written(prober._replace(form=tool_parser.form), tool_parser, reply) or ""
        tool_parser.form = replace(tool_parser.form, example_call=text[max(text.find(tool_parser.opening), 0) :])
    return tool_parser


def _written(prober: Prober, tool_parser: ToolParser, reply: Turn) -> str | None:
    openings = find_reply_openings(prober, tool_parser)
    return own_rendering(reply, partial(prober.render, enable_thinking=True), openings, tool_parser)
