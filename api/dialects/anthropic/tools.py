"""Translates tools, including the built-in ones, which a client runs but does not describe."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from warmslot.api.dialects.tools import ToolName, distinct, enum_schema, function_tool, object_schema, screen_line
from warmslot.api.dialects.translation import Word
from warmslot.api.pipeline.notes import Notes
from warmslot.chat.turns import Tool
from warmslot.errors import InvalidRequestError
from warmslot.text.template import to_json

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_PAIR = {"type": "array", "items": _INTEGER, "minItems": 2, "maxItems": 2}
_FILE_COMMANDS = "view create str_replace insert"
_FILE_FIELDS = {
    "path": _TEXT,
    "view_range": _PAIR,
    "file_text": _TEXT,
    "old_str": _TEXT,
    "new_str": _TEXT,
    "insert_line": _INTEGER,
    "insert_text": _TEXT,
}
_FILE_HELP = (
    "view shows path, create writes file_text, str_replace swaps the one old_str for new_str, insert adds a text."
)
_MEMORY_FIELDS = _FILE_FIELDS | {"old_path": _TEXT, "new_path": _TEXT}
_ACTIONS = "screenshot left_click right_click double_click mouse_move left_click_drag scroll type key wait"
_COMPUTER_FIELDS = {
    "action": enum_schema(_ACTIONS),
    "start_coordinate": _PAIR,
    "coordinate": _PAIR,
    "text": _TEXT,
    "scroll_direction": enum_schema("up down left right"),
    "scroll_amount": _INTEGER,
    "duration": {"type": "number"},
}

# Each tool's description and schema, by its type without the date.
_BUILT_IN = {
    "bash": (
        "Runs a command in a shell that lasts from call to call.",
        object_schema({"command": _TEXT, "restart": {"type": "boolean"}}),
    ),
    "text_editor": (
        f"Reads and edits files: {_FILE_HELP}",
        object_schema({"command": enum_schema(_FILE_COMMANDS)} | _FILE_FIELDS, "command", "path"),
    ),
    "memory": (
        f"Keeps notes for later conversations, in files under /memories: {_FILE_HELP}",
        object_schema({"command": enum_schema(f"{_FILE_COMMANDS} delete rename")} | _MEMORY_FIELDS, "command"),
    ),
    "computer": (
        "Uses a computer's mouse and keyboard. A coordinate is x and y in pixels.",
        object_schema(_COMPUTER_FIELDS, "action"),
    ),
}


class ToolParam(msgspec.Struct):
    type: Word | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: list[Any] | None = None
    display_width_px: int | None = None
    display_height_px: int | None = None

    def details(self) -> list[str]:
        """Returns lines for the description that say what a function's definition has no field for."""
        screen = screen_line(self.display_width_px, self.display_height_px)
        return [screen, *(f"Example input: {to_json(example)}" for example in self.input_examples or ())]


def to_tools(params: Sequence[ToolParam], notes: Notes) -> list[Tool]:
    """Leaves a deferred tool unlisted until a search finds it, unless that search was to be hosted."""
    can_search = not any((param.type or "").startswith("tool_search") for param in params)
    tools = []
    for index, param in enumerate(params):
        kind = param.type or "custom"
        known = (param.description, param.input_schema) if kind == "custom" else _BUILT_IN.get(kind.rpartition("_")[0])
        if known is None:
            notes.add("tools_skipped", kind)
        elif param.name is None:
            raise InvalidRequestError(f"invalid tools[{index}]: it has no name")
        else:
            description, schema = known
            description = "\n".join(filter(None, [description, *param.details()]))
            tool = function_tool(param.name, description, schema, param.strict)
            tools.append(replace(tool, is_listed=not (param.defer_loading and can_search)))
    return distinct(tools)
