"""Mistral: [TOOL_CALLS]name[ARGS]{...}, which may have a [CALL_ID]; or in older models [TOOL_CALLS] and a JSON list."""

from typing import Any

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReplyParser
from warmslot.chat.reader import Waiting
from warmslot.chat.tool_parsers.base import GrammarSpec, ToolParser, arguments_grammar
from warmslot.chat.tool_parsers.json_calls import json_call_grammar, read_json_call
from warmslot.chat.turns import Turn
from warmslot.structured.gbnf import quoted

_ID, _ARGUMENTS = "[CALL_ID]", "[ARGS]"
_ID_GRAMMAR = "/[a-zA-Z0-9]{9}/"


class MistralParser(ToolParser):
    name = "mistral"
    opening, closing = "[TOOL_CALLS]", '"}'
    call_in_reasoning = opening
    other_markers = (_ID, _ARGUMENTS)

    def __init__(self, template_source: str) -> None:
        super().__init__(template_source)
        self._has_ids = _ID in template_source
        self._wants_blocks = "reasoning_content" not in template_source

    def message(self, turn: Turn) -> dict[str, Any]:
        message = super().message(turn)
        if self.reasoning_tags and turn.reasoning and self._wants_blocks:
            del message["reasoning_content"]
            message["content"] = [
                {"type": "thinking", "thinking": turn.reasoning},
                {"type": "text", "text": turn.content},
            ]
        return message

    def read_calls(self, reply: ReplyParser, opening: str) -> Waiting[None]:
        reader, parts, own_id = reply.reader, reply.parts, ""
        name, marker = yield from reader.text_until(_ID, _ARGUMENTS)
        if marker == _ID:
            own_id, marker = yield from reader.text_until(_ARGUMENTS)
        if not marker or len(name.split()) != 1:
            return
        parts.open_call(name.strip())
        parts.calls[-1].own_id = own_id
        yield from reader.skip_space()
        if (yield from reader.json_value(parts.add_arguments)):
            reply.close_call()

    def calls_grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        own_id = f"{lark.markup(_ID)} {_ID_GRAMMAR}" if self._has_ids else ""
        call = lark.either(
            f"{quoted(tool.name)} {own_id} {lark.markup(_ARGUMENTS)} {arguments_grammar(lark, tool)}"
            for tool in spec.tools
        )
        return self.repeated(lark, spec, call, self.opening)


class MistralListParser(ToolParser):
    """The syntax of Mistral's older models, which write all their calls as one JSON list."""

    name = "mistral-list"
    opening, closing = "[TOOL_CALLS]", "}]"
    list_closing = "]"

    def read_calls(self, reply: ReplyParser, opening: str) -> Waiting[None]:
        goes_on = yield from reply.reader.accept_after_space("[")
        while goes_on and (yield from read_json_call(reply)):
            reply.close_call()
            goes_on = yield from reply.reader.accept_after_space(",")
        yield from reply.reader.accept_after_space(self.list_closing)

    def calls_grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        own_id = f"""({quoted(', "id": "')} {_ID_GRAMMAR} {quoted('"')})?"""
        call = lark.rule(f'{json_call_grammar(lark, spec.tools, "arguments")} {own_id} "}}"')
        return f'"[" {self.repeated(lark, spec, call, ", ")} "]"'
