"""The conversation that every chat dialect is translated to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal

import msgspec

from warmslot.text import json_reader

ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Tool:
    function: dict[str, Any]  # OpenAI's name, description and parameters, in the client's order
    is_strict: bool = False
    is_listed: bool = True  # False if a turn describes it instead, which keeps the prompt's start cached

    @property
    def name(self) -> str:
        return self.function["name"]

    @property
    def parameters(self) -> dict[str, Any]:
        return self.function.get("parameters") or {"type": "object", "properties": {}}

    @property
    def properties(self) -> dict[str, Any]:
        properties = self.parameters.get("properties")
        return properties if isinstance(properties, dict) else {}


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any] | str  # a string only if they are not a JSON object

    @property
    def argument_object(self) -> dict[str, Any]:
        return self.arguments if isinstance(self.arguments, dict) else {"INVALID_JSON": self.arguments}


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # the call that a tool's result answers
    name: str = ""
    reply_id: str = ""  # the stored reply that the client says this is, unless the calls' ids tell
    generated: str | None = None  # escaped, and rendered in place of the content, the reasoning and the calls
    origin: str = field(default="", compare=False)  # where the request has it, such as "messages[2]"


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    chosen_tools: frozenset[str] | None = None  # if set, only these tools may be called
    parallel_calls: bool = True
    variables: dict[str, Any] = field(default_factory=dict)  # the chat template's variables
    opens_reply: bool = True  # the template's add_generation_prompt
    continues: Literal["content", "reasoning"] | None = None  # the part of the last turn that the reply continues
    day: date = field(default_factory=date.today)  # the date that the template is given

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        return [tool for tool in self.tools if self.chosen_tools is None or tool.name in self.chosen_tools]


def decode_arguments(text: str) -> dict[str, Any] | str:
    try:
        return json_reader.decode(text.strip() or "{}", dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return text


def merged(turns: Sequence[Turn], separator: str = "\n\n") -> Turn:
    """Joins turns into one that has the role of the first."""
    if len(turns) == 1:
        return turns[0]
    return replace(
        turns[0],
        content=separator.join(turn.content for turn in turns if turn.content),
        reasoning=separator.join(turn.reasoning for turn in turns if turn.reasoning),
        calls=tuple(call for turn in turns for call in turn.calls),
        reply_id=next((turn.reply_id for turn in reversed(turns) if turn.reply_id), ""),
        generated=None,
    )
