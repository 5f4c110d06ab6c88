"""Builds the tools of all chat dialects as functions, which is all that a chat template knows."""

from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta

from warmslot.chat.turns import Tool, decode_arguments
from warmslot.errors import InvalidRequestError
from warmslot.text.template import to_json

MAX_TOOLS = 4096

ToolName = Annotated[str, Meta(min_length=1, max_length=256)]

_FREE_FORM_FIELDS = {"input": {"type": "string", "description": "The tool's whole input, as plain text."}}


def screen_line(width: int | None, height: int | None) -> str:
    """Returns the line of a computer tool's description that gives the screen's size, or "" if it has none."""
    return f"The screen is {width} by {height} pixels." if width and height else ""


def function_tool(name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None) -> Tool:
    function = {"name": name, "description": description or "", "parameters": parameters or object_schema({})}
    return Tool(function, bool(strict))


def object_schema(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def enum_schema(words: str) -> dict[str, Any]:
    return {"type": "string", "enum": words.split()}


def free_form_tool(name: str, description: str | None, text_format: dict[str, Any] | None) -> Tool:
    """Presents a free-form tool as a function of one string. Its grammar, if any, is described but not enforced."""
    grammar = (text_format or {}).get("grammar", text_format)
    if isinstance(grammar, dict) and (definition := grammar.get("definition")):
        description = f"{description or ''}\n\nThe input must match this {grammar.get('syntax')} grammar:\n{definition}"
    return function_tool(name, (description or "").strip(), object_schema(_FREE_FORM_FIELDS, "input"), strict=False)


def free_form_input(arguments: str) -> str:
    """Unwraps the input of a free-form call, even one that was cut short."""
    for whole in (arguments, f"{arguments}}}", f'{arguments}"}}', f'{arguments[:-1]}"}}'):
        if isinstance(decoded := decode_arguments(whole), dict) and isinstance(text := decoded.get("input"), str):
            return text
    return arguments


def distinct(tools: Iterable[Tool]) -> list[Tool]:
    """Drops each tool whose name an earlier tool has."""
    by_name: dict[str, Tool] = {}
    for tool in tools:
        by_name.setdefault(tool.name, tool)
    if len(by_name) > MAX_TOOLS:
        raise InvalidRequestError(f"invalid tools: there are {len(by_name)}; the limit is {MAX_TOOLS}")
    return list(by_name.values())


def described(tools: Iterable[Tool]) -> str:
    """Returns the text that introduces tools in mid-conversation."""
    return "\n".join(f"This tool is now available: {to_json(tool.function)}" for tool in tools)
