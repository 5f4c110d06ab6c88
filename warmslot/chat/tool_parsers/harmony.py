"""GPT-OSS: a reply is a series of messages, each with a header that gives its channel and, for a call, its tool."""

import re
from dataclasses import replace
from typing import Any

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReasoningPhase, ReasoningTags, ReplyParser
from warmslot.chat.reader import Waiting
from warmslot.chat.tool_parsers.base import GrammarSpec, ToolParser
from warmslot.chat.tool_parsers.json_calls import JSON
from warmslot.chat.tool_parsers.markup import THINK
from warmslot.chat.tool_parsers.message_form import Message, MessageForm
from warmslot.chat.turns import Tool, Turn
from warmslot.structured.gbnf import quoted
from warmslot.text.template import to_json

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL = "<|end|>", "<|call|>"
_ENDS = (_END, _START, _CALL, "<|return|>")
_HEADS = (_CHANNEL, "to=", _MESSAGE, _START)  # a header may begin with any of these
_NEXT = f"{_END}{_START}assistant"
_ANALYSIS = f"{_CHANNEL}analysis{_MESSAGE}"
_HEADER = re.compile(r"<\|start\|>assistant|<\|channel\|>\w* ?|<\|\w+\|>")  # the rest of a header is content
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class HarmonyForm(MessageForm):
    def function(self, tool: Tool) -> dict[str, Any]:
        """Makes strings of a missing description and of an enum's default, which the template concatenates."""
        function = tool.function | {"description": tool.function.get("description") or ""}
        if tool.properties:
            printable = {key: _with_default_as_text(schema) for key, schema in tool.properties.items()}
            function["parameters"] = tool.parameters | {"properties": printable}
        return function

    def message(self, turn: Turn) -> Message:
        """Moves the content beside a call into the reasoning, since the template refuses to have both."""
        if turn.calls and turn.content and turn.reasoning:
            turn = replace(turn, content="", reasoning=f"{turn.reasoning}\n\n{turn.content}")
        return super().message(turn)


class HarmonyParser(ToolParser):
    name = "harmony"
    form = HarmonyForm(reasoning_key="thinking")
    reasoning_tags, shown_tags = ReasoningTags(_ANALYSIS, _END, _ANALYSIS, _NEXT), THINK
    opening, stub_endings = " to=", ('"}',)
    answer_opening = f"{_CHANNEL}final{_MESSAGE}"
    reasons_once = False

    def __init__(self, *, parallel_calls: bool) -> None:
        """Without `parallel_calls`, a call ends the reply, as it does for GPT-OSS itself."""
        self._parallel_calls = parallel_calls

    def markers(self, *, with_calls: bool) -> tuple[str, ...]:
        return (_CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS)

    def read(self, reply: ReplyParser, phase: ReasoningPhase) -> Waiting[None]:
        reader, content = reply.reader, reply.parts.content
        if phase == "thinking":
            yield from reply.read_reasoning(_ENDS, None)
        elif phase == "answering" or not ((yield from self._sees_header(reply)) or reply.drops_cut_markup(*_HEADS)):
            yield from reply.until(_ENDS, content.add_unheld)
        while (yield from reader.peek()):
            header, marker = yield from reader.text_until(_MESSAGE)
            recipient = _RECIPIENT.search(header)
            if not marker:
                content.add_unheld("" if reader.is_cut or recipient else _HEADER.sub("", header))
                break
            if recipient and recipient[1] != "assistant" and reply.tools:
                yield from self._read_call(reply, recipient[1])
            elif f"{_CHANNEL}analysis" in header:
                yield from reply.read_reasoning(_ENDS, THINK.opening)
            else:
                yield from reply.until(_ENDS, content.add_unheld)
                content.meet_markup()

    def _sees_header(self, reply: ReplyParser) -> Waiting[bool]:
        cursor = reply.reader.cursor()
        found = yield from reply.reader.accept_after_space(*_HEADS)
        reply.reader.put_back(cursor)
        return bool(found)

    def _read_call(self, reply: ReplyParser, recipient: str) -> Waiting[None]:
        reply.parts.open_call(recipient.removeprefix("functions."))
        if (yield from reply.reader.until(_ENDS, reply.parts.add_arguments)) or not reply.reader.is_cut:
            reply.close_call()

    def grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        text = spec.answer or "TEXT"
        if spec.phase == "answering":
            return text
        final = f"{lark.markup(f'{_CHANNEL}final')} {_header_end(lark)} {text}"
        choices = [] if spec.needs_call else [final]
        if spec.tools:
            preamble = f"{lark.markup(f'{_CHANNEL}commentary{_MESSAGE}')} {lark.text_through(_NEXT)}"
            choices.append(f"{'' if spec.needs_call else f'({preamble})?'} {self._calls_grammar(lark, spec)}")
        reasoning = lark.text_through(_NEXT)
        opened = reasoning if spec.phase == "thinking" else f"({lark.markup(_ANALYSIS)} {reasoning})?"
        return f"{opened} {lark.either(choices)}"

    def _calls_grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        """Matches the calls. The template names a tool before the channel, and the models after it."""
        channel = lark.markup(_CHANNEL)
        calls = []
        for tool in spec.tools:
            recipient = f" to=functions.{tool.name}"
            header = f'({quoted(recipient)} {channel} "commentary" | {channel} {quoted(f"commentary{recipient}")})'
            calls.append(f"{header} {_header_end(lark)} {JSON.grammar(lark, tool)}")
        call = lark.either(calls)
        return f"{call} ({lark.markup(_NEXT)} {call})*" if self._parallel_calls and spec.parallel_calls else call


def _header_end(lark: Lark) -> str:
    content_type = f'{lark.markup(f" {_CONSTRAIN}")} ("json" | " json") | " json"'
    return f"({content_type})? {lark.markup(_MESSAGE)}"


def _with_default_as_text(schema: Any) -> Any:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": to_json(schema["default"])} if schema.get("enum") or schema.get("oneOf") else schema
