"""Translates a request's input items to turns."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from warmslot.api.dialects.responses.tools import BUILT_IN, Toolbox, ToolParam, flat_name
from warmslot.api.dialects.tools import described
from warmslot.api.dialects.translation import Word, converted, file_text, with_replies_joined
from warmslot.api.pipeline.images import ImageInputs
from warmslot.chat.encryption import is_encrypted
from warmslot.chat.replay import reply_id_in
from warmslot.chat.turns import Call, Turn, decode_arguments
from warmslot.errors import InvalidRequestError
from warmslot.text.template import to_json

FOREIGN_REPLY = "foreign"
"""This id stands for a reply whose reasoning another server has encrypted."""

_TEXT_TYPES = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_BUILT_IN_NAMES = {built_in.item_type: name for name, built_in in BUILT_IN.items()}
_CALL_TYPES = ("function_call", "custom_tool_call", *_BUILT_IN_NAMES)
_RESULT_TYPES = {f"{kind}_output" for kind in _CALL_TYPES} | {"tool_search_output"}


class _Part(msgspec.Struct, omit_defaults=True):
    """A part of a message or of a tool result. The parts of a shell's result have no type."""

    type: Word | None = None
    text: str | None = None
    refusal: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    outcome: Any = None
    image_url: Any = None
    filename: Any = None
    file_data: Any = None


class Item(msgspec.Struct, omit_defaults=True):
    """An input item, with the fields of all kinds. Hosted tools' items put other things in some of them."""

    type: Word | None = None
    id: str | None = None
    role: Word | None = None
    content: str | list[_Part] | None = None
    summary: str | list[_Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    actions: Any = None
    operation: Any = None
    output: str | list[_Part] | dict[str, Any] | None = None
    status: str | None = None
    execution: str | None = None
    tools: Any = None

    @property
    def kind(self) -> str:
        return self.type or ("message" if self.role else "item_reference")

    @property
    def is_result(self) -> bool:
        return self.kind in _RESULT_TYPES

    @property
    def encrypted_reply_id(self) -> str:
        """Returns the id of the reply that its `encrypted_content` holds, or ""."""
        return reply_id_in(self.encrypted_content) if is_encrypted(self.encrypted_content) else ""


def reply_carriers(items: Sequence[Item]) -> set[int]:
    """Returns the indexes of the items that only carry an earlier reply, encrypted. They may follow its results."""
    found, reply_ids = set(), set()
    for index, item in enumerate(items):
        if item.encrypted_reply_id in reply_ids and not item.content:
            found.add(index)
        elif not item.is_result and (reply_id := reply_id_in(item.id, item.call_id)):
            reply_ids.add(reply_id)
    return found


class History:
    """Translates items to turns, and adds the tools that they bring to the toolbox."""

    def __init__(self, toolbox: Toolbox, image_inputs: ImageInputs) -> None:
        self.ends_with_reply = False
        self._toolbox = toolbox
        self._image_inputs, self._notes = image_inputs, image_inputs.notes

    def turns(self, items: Sequence[Item], dropped: Container[int] = ()) -> list[Turn]:
        """Returns the turns. A `dropped` item adds nothing but its tools, which are then listed with the rest."""
        turns: list[Turn] = []
        has_results = any(item.is_result for item in items[-2:])
        carriers = reply_carriers(items)
        for index, item in enumerate(items):
            if index in dropped:
                if item.kind in ("additional_tools", "tool_search_output") and item.execution != "server":
                    self._toolbox.add(_tool_params(item, f"input[{index}]"))
                continue
            if index in carriers:
                continue
            added = list(self._turns(item, f"input[{index}]", not turns, has_results or item is not items[-1]))
            if added and index and _is_another_message(items[index - 1], item):
                added[0] = replace(added[0], content=f"\n{added[0].content}")
            turns += [replace(turn, origin=f"input[{index}]") for turn in added]
            self.ends_with_reply = bool(added) and added[-1].role == "assistant"
        return with_replies_joined(turns)

    def _turns(self, item: Item, field: str, is_first: bool, is_settled: bool) -> Iterator[Turn]:
        kind = item.kind if item.execution != "server" else f"hosted {item.kind}"
        if kind == "message":
            if item.role is None or item.content is None:
                raise InvalidRequestError(f"invalid {field}: a message needs a role and content")
            text = self._text(item.content, f"{field}.content", is_settled, sees=item.role != "assistant")
            yield Turn(item.role, text, reply_id=reply_id_in(item.id))
        elif kind == "reasoning":
            text = self._text(item.content or item.summary, f"{field}.content", sees=False)
            is_hidden = not item.content and (item.encrypted_content or not text)
            reply_id = reply_id_in(item.id, item.encrypted_content) or (FOREIGN_REPLY if is_hidden else "")
            yield Turn("assistant", reasoning=text, reply_id=reply_id)
        elif kind in _CALL_TYPES:
            yield Turn("assistant", calls=(_call(item, field),))
        elif kind in _RESULT_TYPES:
            yield Turn("tool", self._result(item, field), call_id=item.call_id or item.id or "")
        elif kind == "additional_tools":
            tools = self._toolbox.add(_tool_params(item, field), is_listed=is_first)
            if tools and not is_first:
                yield Turn("developer", described(tools))
        else:
            self._notes.add("items_skipped", kind)

    def _result(self, item: Item, field: str) -> str:
        if item.kind == "tool_search_output":
            return described(self._toolbox.add(_tool_params(item, field), is_listed=False)) or "No tool was found."
        if isinstance(item.output, dict) and item.kind == "computer_call_output":
            return self._image_inputs.image(item.output.get("image_url"), "computer_screenshot", field, is_settled=True)
        if isinstance(item.output, dict):
            return to_json(item.output)
        text = self._text(item.output, f"{field}.output", is_settled=True)
        return f"{item.status}\n{text}".strip() if item.kind == "apply_patch_call_output" and item.status else text

    def _text(self, content: str | list[_Part] | None, field: str, is_settled: bool = False, sees: bool = True) -> str:
        if not isinstance(content, list):
            return content or ""
        texts = []
        for index, part in enumerate(content):
            if part.type in _TEXT_TYPES or (part.type is None and part.text is not None):
                texts.append(part.text or part.refusal or "")
            elif part.type is None:
                texts.append(msgspec.json.encode(part).decode())
            elif part.type in ("input_image", "computer_screenshot"):
                url = part.image_url if sees else None
                texts.append(self._image_inputs.image(url, part.type, f"{field}[{index}]", is_settled=is_settled))
            elif part.type == "input_file" and (text := file_text(part.filename, part.file_data)) is not None:
                texts.append(text)
            else:
                texts.append(self._image_inputs.attachment(part.type, f"{field}[{index}]", is_settled=is_settled))
        return self._image_inputs.joined(texts)


def _is_another_message(before: Item, item: Item) -> bool:
    """Says whether `item` is a second assistant message, rather than the rest of one that was cut short."""
    return before.role == item.role == "assistant" and before.status != "incomplete"


def _call(item: Item, field: str) -> Call:
    call_id = item.call_id or item.id or ""
    if name := _BUILT_IN_NAMES.get(item.kind):
        built_in = BUILT_IN[name]
        given, implied = getattr(item, built_in.field) or item.actions, built_in.implied or {}
        if isinstance(given, dict):
            given = {key: value for key, value in given.items() if value is not None and value != implied.get(key)}
        return Call(call_id, name, _arguments(given))
    if not item.name:
        raise InvalidRequestError(f"invalid {field}: it has no name")
    arguments = {"input": item.input or ""} if item.kind == "custom_tool_call" else _arguments(item.arguments)
    return Call(call_id, flat_name(item.namespace, item.name), arguments)


def _arguments(given: Any) -> dict[str, Any] | str:
    if isinstance(given, dict):
        return given
    return decode_arguments(given if isinstance(given, str) else to_json(given or {}))


def _tool_params(item: Item, field: str) -> list[ToolParam]:
    if not isinstance(item.tools, list | None):
        raise InvalidRequestError(f"invalid {field}.tools: expected an array")
    return converted(item.tools or [], ToolParam, f"{field}.tools")
