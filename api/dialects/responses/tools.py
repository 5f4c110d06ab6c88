"""Presents every kind of tool that a client runs as a function, and maps its calls back to the client's items."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from warmslot.api.dialects.tools import ToolName, enum_schema, free_form_tool, function_tool, object_schema, screen_line
from warmslot.api.dialects.translation import Word
from warmslot.api.pipeline.notes import Notes
from warmslot.chat.turns import Tool
from warmslot.errors import InvalidRequestError

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}
_PATCH_FIELDS = {"type": enum_schema("create_file update_file delete_file"), "path": _TEXT, "diff": _TEXT}
_POINT = {"x": _INTEGER, "y": _INTEGER}
_ACTION = object_schema(
    {"type": enum_schema("screenshot click double_click move drag scroll type keypress wait")}
    | _POINT
    | {"button": _TEXT, "scroll_x": _INTEGER, "scroll_y": _INTEGER, "text": _TEXT, "keys": _TEXTS}
    | {"path": {"type": "array", "items": object_schema(_POINT, "x", "y")}},
    "type",
)


class BuiltIn(NamedTuple):
    """A tool that OpenAI's models are trained on, so that a client does not describe it."""

    item_type: str
    field: str  # the item's field that holds the arguments
    description: str
    parameters: dict[str, Any]
    implied: dict[str, Any] | None = None  # arguments that the item must have


BUILT_IN = {
    "local_shell": BuiltIn(
        "local_shell_call",
        "action",
        "Runs a program, given as a list of its name and its arguments.",
        object_schema({"command": _TEXTS, "working_directory": _TEXT, "timeout_ms": _INTEGER}, "command"),
        {"type": "exec", "env": {}},
    ),
    "shell": BuiltIn(
        "shell_call",
        "action",
        "Runs shell commands, one after the other.",
        object_schema({"commands": _TEXTS, "timeout_ms": _INTEGER, "max_output_length": _INTEGER}, "commands"),
    ),
    "apply_patch": BuiltIn(
        "apply_patch_call",
        "operation",
        "Creates, updates or deletes a file. In the diff, @@ starts a hunk, and each line starts with +, - or a space.",
        object_schema(_PATCH_FIELDS, "type", "path"),
    ),
    "tool_search": BuiltIn(
        "tool_search_call", "arguments", "Finds more tools.", object_schema({"query": _TEXT}, "query")
    ),
    "computer": BuiltIn("computer_call", "action", "Uses a computer's mouse and keyboard.", _ACTION),
}


class ToolParam(msgspec.Struct, omit_defaults=True):
    type: Word
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    defer_loading: bool | None = None
    tools: "list[ToolParam] | None" = None  # the members of a namespace
    execution: Word | None = None
    environment: str | dict[str, Any] | None = None
    display_width: int | None = None
    display_height: int | None = None

    @property
    def kind(self) -> str | None:
        """Returns the kind of a tool that the client runs, or None for a hosted one."""
        is_in_container = isinstance(self.environment, dict) and self.environment.get("type") != "local"
        if is_in_container or (self.type == "tool_search" and self.execution != "client"):
            return None
        kind = "computer" if self.type == "computer_use_preview" else self.type
        return kind if kind in ("function", "custom", "namespace", *BUILT_IN) else None


class Target(NamedTuple):
    """The client's tool that a call is meant for."""

    kind: str  # "function", "custom" or a key of BUILT_IN
    name: str
    namespace: str | None = None


class Toolbox:
    """Collects a request's tools under flat names, and remembers which of the client's tools each name means."""

    def __init__(self, notes: Notes) -> None:
        self.tools: list[Tool] = []
        self._targets: dict[str, Target] = {}
        self._notes = notes

    def add(self, params: Iterable[ToolParam], *, is_listed: bool = True) -> list[Tool]:
        """Adds tools and returns them. A deferred one stays unlisted if the client has a search that can find it."""
        params = list(params)
        can_search = any(param.kind == "tool_search" for param in params)
        added = []
        for param in params:
            is_group = param.kind == "namespace"
            preface = f"{param.description}\n" if is_group and param.description else ""
            for member in (param.tools or ()) if is_group else (param,):
                if tool := self._tool(member, param.name if is_group else None, preface):
                    added.append(replace(tool, is_listed=is_listed and not (member.defer_loading and can_search)))
                    preface = ""
        self.tools += added
        return added

    def target(self, name: str) -> Target:
        """Takes an unknown name for a function. A model may invent a tool, and the client then tells it so."""
        return self._targets.get(name) or Target("function", name)

    def _tool(self, param: ToolParam, namespace: str | None, preface: str) -> Tool | None:
        if (kind := param.kind) is None or kind == "namespace":
            self._notes.add("tools_skipped", param.type)
            return None
        built_in = BUILT_IN.get(kind)
        if (name := kind if built_in else param.name) is None:
            raise InvalidRequestError(f"invalid tools: one of type {kind!r} has no name")
        flat, target = flat_name(namespace, name), Target(kind, name, namespace)
        if self._targets.setdefault(flat, target) != target:
            raise InvalidRequestError(f"invalid tools: two different ones are called {flat!r}")
        description = preface + (param.description or (built_in.description if built_in else ""))
        if screen := screen_line(param.display_width, param.display_height):
            description += f"\n{screen}"
        if kind == "custom":
            return free_form_tool(flat, description, param.format)
        return function_tool(flat, description, param.parameters or (built_in and built_in.parameters), param.strict)


def flat_name(namespace: str | None, name: str) -> str:
    """Returns a tool's name as the model sees it."""
    return name if namespace in (None, "", "functions") else f"{str(namespace).removesuffix('__')}__{name}"
