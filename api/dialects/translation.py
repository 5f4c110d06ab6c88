"""Steps that the chat dialects share on their way to a `Conversation`."""

import base64
import io
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from warmslot.api.http.errors import validated
from warmslot.chat.turns import Tool, Turn, decode_arguments, merged
from warmslot.errors import InvalidRequestError
from warmslot.text.template import to_json

MAX_MESSAGES = 16384
MAX_TOOLS = 4096

Word = Annotated[str, Meta(min_length=1, max_length=64)]
ToolName = Annotated[str, Meta(min_length=1, max_length=256)]
Part = TypeVar("Part")

_FREE_FORM_FIELDS = {"input": {"type": "string", "description": "The tool's whole input, as plain text."}}


class _ModerationRule(msgspec.Struct):
    mode: Word | None = None


class Moderation(msgspec.Struct):
    """OpenAI's content check. Missing scores leave a response valid, but a block that never comes does not."""

    policy: dict[str, _ModerationRule | None] | None = None

    @property
    def blocks(self) -> bool:
        return any(rule and rule.mode == "block" for rule in (self.policy or {}).values())


def converted(values: Iterable[Any], kind: type[Part], field: str) -> list[Part]:
    """Checks the members of a list that was decoded as plain JSON, so that it can be sent back whole."""
    return [validated(value, kind, f"{field}[{index}]") for index, value in enumerate(values)]


def file_text(name: object, data: object) -> str | None:
    """Returns the name and the text of a file that is given inline in base64, or None if it is no text file."""
    if not isinstance(data, str):
        return None
    try:
        content = base64.b64decode(data.partition(",")[2] if data.startswith("data:") else data)
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except ValueError:
        return None
    if not content or "\0" in text or text.startswith("%PDF-"):
        return None
    return f"{name}\n{text}" if name and isinstance(name, str) else text


def screen_line(width: int | None, height: int | None) -> str:
    """Returns the line of a computer tool's description that gives the screen's size, or "" if it has none."""
    return f"The screen is {width} by {height} pixels." if width and height else ""


def function_tool(name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None) -> Tool:
    function = {"name": name, "description": description or "", "parameters": parameters or object_schema({})}
    return Tool(function, bool(strict))


def object_schema(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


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


def with_replies_joined(turns: Sequence[Turn]) -> list[Turn]:
    """Merges neighbouring assistant turns with no separator, since a later one may continue a word."""
    joined = []
    for is_reply, group in groupby(turns, lambda turn: turn.role == "assistant"):
        neighbours = list(group)
        joined += [merged(neighbours, "")] if is_reply else neighbours
    return joined


def continued_part(
    turns: Sequence[Turn], field: str, only_counts: bool = False
) -> Literal["content", "reasoning"] | None:
    last = turns[-1]
    if last.calls and only_counts:
        return None
    if last.role != "assistant" or last.calls:
        raise InvalidRequestError(f"invalid {field}: only an assistant message without tool calls can be continued")
    if len(turns) > 1 and turns[-2].role == "assistant":
        raise InvalidRequestError(f"invalid {field}: they end with two assistant messages")
    return "reasoning" if last.reasoning and not last.content else "content"
