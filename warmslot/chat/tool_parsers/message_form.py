"""Gives a template the turns and the tools in the form that it expects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from warmslot.chat.tool_parsers.schema_types import types_of
from warmslot.chat.turns import Call, Tool, Turn
from warmslot.structured.schemas import as_list
from warmslot.text.template import to_json

Message = dict[str, Any]
ToolPlace = Literal["tools", "xml_tools", "functions", "system_field", "system_text"]
"""Where a template takes the tools: in one of three variables, in a field of the system message, or in its text."""

THINKING_BLOCK = "content"  # as a `reasoning_key`, it makes the content a list of blocks

_TYPES = ("array", "boolean", "integer", "number", "object", "string")
_LISTING = """You can use these tools, each given as a line of JSON:

{tools}

To use one, write exactly this, with the tool's name and arguments, and then wait for the result:
{example}
If you need no tool, just answer."""


@dataclass(frozen=True)
class MessageForm:
    reasoning_key: str = "reasoning_content"
    needs_reasoning: bool = False  # a reply has that key even if it is empty
    tool_place: ToolPlace = "tools"
    example_call: str = ""  # shown with the tools in the system message's text
    arguments_as_text: bool = False
    bare_quote: str = ""  # the template puts a string argument between two of these as Python's, but escapes nothing
    null_content: bool = False  # the template writes calls only if the content is null
    write_calls: Callable[[Sequence[Call]], str] | None = None  # for a template that expects them in the content

    def inputs(self, turns: Sequence[Turn], tools: Sequence[Tool]) -> tuple[list[Message], dict[str, Any]]:
        """Returns the template's messages, and the variables that hold the tools."""
        messages = [message for turn in turns for message in self._messages(turn)]
        if not tools:
            return messages, {}
        if self.tool_place == "tools":
            return messages, {"tools": [{"type": "function", "function": self.function(tool)} for tool in tools]}
        functions = [self.function(tool) for tool in tools]
        if self.tool_place == "xml_tools":  # as SmolLM3's template has it
            return messages, {"xml_tools": functions}
        if self.tool_place == "functions":
            return messages, {"functions": to_json(functions, indent=2)}
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        if self.tool_place == "system_field":
            messages[0]["tools"] = to_json(functions)
        else:
            listing = _LISTING.format(tools="\n".join(map(to_json, functions)), example=self.example_call)
            messages[0]["content"] = "\n\n".join(filter(None, [messages[0]["content"], listing]))
        return messages, {}

    def function(self, tool: Tool) -> dict[str, Any]:
        return tool.function

    def message(self, turn: Turn) -> Message:
        calls = [{"id": call.id, "type": "function", "function": self._called(call)} for call in turn.calls]
        content: Any = turn.content
        if calls and self.write_calls:
            content, calls = content + self.write_calls(turn.calls), []
        optional = {"name": turn.name, self.reasoning_key: turn.reasoning, "tool_call_id": turn.call_id}
        if turn.reasoning and self.reasoning_key == THINKING_BLOCK:
            optional[THINKING_BLOCK] = ""
            content = [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": content}]
        fields = {key: value for key, value in (optional | {"tool_calls": calls}).items() if value}
        if self.needs_reasoning and turn.role == "assistant":
            fields.setdefault(self.reasoning_key, "")
        return {"role": turn.role, "content": content} | fields

    def _messages(self, turn: Turn) -> list[Message]:
        message = self.message(turn)
        if not (self.null_content and turn.calls):
            return [message]
        return [*[{"role": turn.role, "content": turn.content}] * bool(turn.content), message | {"content": None}]

    def _called(self, call: Call) -> dict[str, Any]:
        arguments = call.argument_object
        if quote := self.bare_quote:
            escapes = str.maketrans({"\\": "\\\\", quote: f"\\{quote}", "\n": "\\n", "\r": "\\r"})
            arguments = {
                key: value.translate(escapes) if isinstance(value, str) else value for key, value in arguments.items()
            }
        return {"name": call.name, "arguments": to_json(arguments) if self.arguments_as_text else arguments}


def simplified(tool: Tool) -> Tool:
    """Returns the tool for a template that fails on it. It has every optional field, and one type for each value."""
    properties = {key: _simplified(schema, tool.parameters) for key, schema in tool.properties.items()}
    parameters = {"type": "object", "properties": properties, "required": as_list(tool.parameters.get("required"))}
    description = tool.function.get("description") or ""
    return replace(tool, function={"name": tool.name, "description": description, "parameters": parameters})


def _simplified(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """What the one type does not say about the value goes into its description."""
    rest = dict(schema) if isinstance(schema, dict) else {}
    kind = rest.pop("type") if rest.get("type") in _TYPES else min(types_of(schema, root) & {*_TYPES} or {"string"})
    words = [str(rest.pop("description", None) or ""), to_json(rest) if rest else ""]
    return {"type": kind, "description": " ".join(filter(None, words))}
