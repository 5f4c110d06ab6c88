"""Parses the body of /v1/messages into a chat request."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from warmslot.api.app_state import AppState
from warmslot.api.dialects.anthropic.tools import ToolParam, to_tools
from warmslot.api.dialects.tools import described
from warmslot.api.dialects.translation import MAX_MESSAGES, Word, continued_part, with_replies_joined
from warmslot.api.pipeline.chats import ChatRequest, Thinking
from warmslot.api.pipeline.fields import GenerationFields, JsonSchemaFormat, ResponseFormat
from warmslot.api.pipeline.images import ImageInputs
from warmslot.api.pipeline.sampling import Count
from warmslot.chat.replay import reply_id_in
from warmslot.chat.turns import Call, Conversation, Tool, ToolChoice, Turn
from warmslot.errors import InvalidRequestError

_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_THINKS = {"enabled": True, "disabled": False}  # "adaptive" leaves it to the server
_READABLE = ("text", "image", "document", "search_result", "tool_reference", "container_upload")


class _Source(msgspec.Struct):
    type: Word | None = None
    data: str | None = None
    url: Any = None
    content: "str | list[_Block] | None" = None


class _Block(msgspec.Struct):
    type: Word
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: "str | list[_Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    title: str | None = None
    context: Any = None  # a document's context
    source: str | _Source | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct):
    type: Word
    budget_tokens: Count | None = None
    display: Word | None = None


class _OutputFormat(msgspec.Struct):
    schema: dict[str, Any]


class _OutputConfig(msgspec.Struct):
    effort: Word | None = None
    format: _OutputFormat | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Block] | None = None  # a system message may have only settings
    output_config: _OutputConfig | None = None


class _Edit(msgspec.Struct):
    type: Word


class _ContextManagement(msgspec.Struct):
    edits: list[_Edit] | None = None


class MessagesBody(GenerationFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[_Block] | None = None
    tools: list[ToolParam] | None = None
    tool_choice: _ToolChoice | None = None
    stop_sequences: Annotated[list[Annotated[str, Meta(max_length=1024)]], Meta(max_length=256)] | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _OutputFormat | None = None  # the older spelling of `output_config.format`
    mcp_servers: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    context_management: _ContextManagement | None = None

    compaction: dict[str, Any] | None = None
    thread: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.n = self.n_cmpl = self.echo = None
        self.stop = self.stop_sequences or self.stop
        if output := (self.output_config and self.output_config.format) or self.output_format:
            self.response_format = ResponseFormat("json_schema", json_schema=JsonSchemaFormat(schema=output.schema))

    def unsupported_features(self) -> dict[str, object]:
        """If these were ignored, a client would take a plain reply for a summary or an answer to unsent history."""
        return super().unsupported_features() | {
            "compaction": self.compaction is not None,
            "continuing a thread (send the whole conversation)": (self.thread or {}).get("previous_message_id"),
        }


def to_request(app: AppState, tenant: bytes, body: MessagesBody, *, only_counts: bool = False) -> ChatRequest:
    image_inputs = ImageInputs(app.images, app.model, tenant)
    notes = image_inputs.notes
    if body.mcp_servers:
        notes.add("tools_skipped", "mcp_servers")
    if body.thread:
        notes.add("fields_ignored", "thread")
    for edit in (body.context_management or _ContextManagement()).edits or ():
        if not edit.type.startswith("clear_thinking"):  # Claude Code always sends this one, to keep all thinking
            notes.add("fields_ignored", f"context_management ({edit.type})")
    tools = to_tools(body.tools or (), notes)
    history = _History(tools, image_inputs)
    turns = [Turn("system", history.text(body.system, "system"), origin="system")] if body.system else []
    for index, message in enumerate(body.messages):
        added = history.turns(message, f"messages[{index}].content", message is not body.messages[-1])
        turns += [replace(turn, origin=f"messages[{index}]") for turn in added]
    if not (turns := with_replies_joined(turns)):
        raise InvalidRequestError("invalid messages: none has content")
    is_continued = app.settings.chat.prefill_assistant and turns[-1].role == "assistant"
    choice = body.tool_choice or _ToolChoice()
    if choice.type == "tool" and not choice.name:
        raise InvalidRequestError("invalid tool_choice: it names no tool")
    conversation = Conversation(
        turns,
        tools,
        _CHOICES[choice.type],
        frozenset([choice.name]) if choice.type == "tool" and choice.name else None,
        parallel_calls=not choice.disable_parallel_tool_use,
        variables=body.chat_template_kwargs or {},
        continues=continued_part(turns, "messages", only_counts) if is_continued else None,
    )
    return ChatRequest(app, tenant, body, conversation, _thinking(app, body), image_inputs)


def _thinking(app: AppState, body: MessagesBody) -> Thinking:
    """Turns reasoning off unless the request or the server's flags ask for it, as Anthropic does."""
    configs = (body.output_config, *(message.output_config for message in body.messages))
    settings, effort = app.settings, next((c.effort for c in reversed(configs) if c and c.effort), None)
    if body.thinking:
        return Thinking(_THINKS.get(body.thinking.type), effort, body.thinking.budget_tokens)
    is_set = settings.chat.reasoning is not None or "enable_thinking" in settings.template.chat_template_kwargs
    return Thinking(None if is_set else False, effort)


class _History:
    """Translates messages to turns. A deferred tool is described where it is first referred to."""

    def __init__(self, tools: list[Tool], image_inputs: ImageInputs) -> None:
        self._undescribed = {tool.name: tool for tool in tools if not tool.is_listed}
        self._image_inputs, self._notes = image_inputs, image_inputs.notes

    def turns(self, message: _Message, field: str, is_settled: bool) -> list[Turn]:
        if message.content is None:
            if message.role != "system":
                raise InvalidRequestError(f"invalid {field}: it is missing")
            return []
        if isinstance(message.content, str):
            return [Turn(message.role, message.content)]
        blocks = {f"{field}[{index}]": block for index, block in enumerate(message.content)}
        is_reply = message.role == "assistant"
        turns = self._assistant_turns(blocks) if is_reply else self._input_turns(message.role, blocks, is_settled)
        return list(turns) or [Turn(message.role)]

    def text(self, content: str | list[_Block] | dict[str, Any] | None, field: str, is_settled: bool = False) -> str:
        if isinstance(content, list):
            texts = (self._block_text(block, f"{field}[{n}]", is_settled) for n, block in enumerate(content))
            return self._image_inputs.joined(texts)
        return msgspec.json.encode(content).decode() if isinstance(content, dict) else content or ""

    def _assistant_turns(self, blocks: dict[str, _Block]) -> Iterator[Turn]:
        for field, block in blocks.items():
            if block.type == "thinking":
                yield Turn("assistant", reasoning=block.thinking or "", reply_id=reply_id_in(block.signature))
            elif block.type == "tool_use":
                if not block.name:
                    raise InvalidRequestError(f"invalid {field}: it has no name")
                yield Turn("assistant", calls=(Call(block.id or "", block.name, _arguments(block.input)),))
            elif block.type == "text":
                yield Turn("assistant", block.text or "")
            else:
                self._notes.add("items_skipped", block.type)

    def _input_turns(self, role: str, blocks: dict[str, _Block], is_settled: bool) -> Iterator[Turn]:
        """Yields a message's tool results before its text, since templates want them right after their calls."""
        texts = []
        is_settled |= any(block.type == "tool_result" for block in blocks.values())
        for field, block in blocks.items():
            if block.type == "tool_result":
                content = "Error: " * bool(block.is_error) + self.text(block.content, f"{field}.content", True)
                yield Turn("tool", content, call_id=block.tool_use_id or "")
            elif block.type in _READABLE:
                texts.append(self._block_text(block, field, is_settled))
            else:
                self._notes.add("items_skipped", block.type)
        if texts:
            yield Turn(role, self._image_inputs.joined(texts))

    def _block_text(self, block: _Block, field: str, is_settled: bool) -> str:
        source = block.source if isinstance(block.source, _Source) else _Source()
        if block.type == "text":
            if block.text is None:
                raise InvalidRequestError(f"invalid {field}: it has no text")
            return block.text
        if block.type == "tool_reference":
            tool = self._undescribed.pop(block.tool_name or "", None)
            return described([tool]) if tool else f"Tool: {block.tool_name}"
        if block.type == "search_result" or (block.type == "document" and source.type in ("text", "content")):
            text = self.text(source.data or source.content or block.content, field, is_settled)
            lines = block.title, block.source, block.context, text
            return "\n".join(line for line in lines if line and isinstance(line, str))
        if block.type == "image":
            url = f"data:;base64,{source.data}" if source.type == "base64" and source.data else source.url
            return self._image_inputs.image(url, block.type, field, is_settled=is_settled)
        return self._image_inputs.attachment(block.type, field, is_settled=is_settled)


def _arguments(given: Any) -> dict[str, Any] | str:
    if isinstance(given, dict):
        unparsed = given.get("__unparsedToolInput")  # Claude Code's wrapping of what was no JSON
        return unparsed["raw"] if isinstance(unparsed, dict) and isinstance(unparsed.get("raw"), str) else given
    return {} if given is None else msgspec.json.encode(given).decode()
