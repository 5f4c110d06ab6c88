"""Hermes, Qwen2.5 and Qwen3: <tool_call>{"name": ..., "arguments": {...}}</tool_call>."""

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReplyParser
from warmslot.chat.reader import Waiting
from warmslot.chat.tool_parsers.base import GrammarSpec, ToolParser
from warmslot.chat.tool_parsers.json_calls import json_call_grammar, read_json_call


class HermesParser(ToolParser):
    name = "hermes"
    opening, closing = "<tool_call>", "</tool_call>"

    def read_calls(self, reply: ReplyParser, opening: str) -> Waiting[None]:
        calls = len(reply.parts.calls)
        is_whole = yield from read_json_call(reply)
        yield from reply.reader.accept_after_space("}")  # one too many is a common slip
        is_closed = yield from reply.reader.accept_after_space(self.closing)
        if is_whole or (is_closed and len(reply.parts.calls) > calls):
            reply.close_call()

    def calls_grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        ending = lark.markup(f"}}\n{self.closing}")
        call = lark.rule(f'"\\n" {json_call_grammar(lark, spec.tools, "arguments")} {ending}')
        return self.repeated(lark, spec, call, f"\n{self.opening}")
